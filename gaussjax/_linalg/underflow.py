"""Keeping the squares in a length from being flushed to zero.

If one of them were, a reflection would no longer be orthogonal, and would stretch every
other row, however large.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float


def lift(square: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """A power of two to multiply a vector by, given its squared length. Mostly it is 1."""
    info = jnp.finfo(square.dtype)
    least = np.asarray(info.tiny / info.eps**2, square.dtype)
    return lax.select(square < least, lax.full_like(square, 1 / least), lax.full_like(square, 1))
