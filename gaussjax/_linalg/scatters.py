"""The two halves of an EM step, in each component's own whitened coordinates.

There a scatter matrix is near the identity, so it can be summed as ZZᵀ without squaring
a condition number. Points run along the last axis.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from . import factors
from .library import matmul

Points = Float[Array, "components dim points"]
Squares = Float[Array, "#components dim dim"]
Vectors = Float[Array, "#components dim"]


def whiten(inverse: Squares, shifts: Vectors, x: Float[Array, "dim points"]) -> Points:
    """Wₖ x − shiftₖ, by one matrix product for all the components."""
    stacked = matmul(lax.collapse(inverse, 0, 2), x)
    return stacked.reshape(len(inverse), *x.shape) - shifts[..., None]


def scatter(weighted: Points, z: Points) -> Squares:
    return matmul(weighted, z.mT)


def refit(packed: Squares, scatter: Squares, rounding: Vectors, ridge: Array) -> Squares:
    """The packed factor of L S Lᵀ + `ridge` I, where S is off by an ulp of `rounding`."""
    inverse = factors.root(packed, inverse=True).mT
    target = (scatter + scatter.mT) / 2 + ridge * matmul(inverse, inverse.mT)
    growth = factors.cholesky(target, None)
    # What has shrunk below the rounding of S takes two steps: this one goes part of the way.
    slack = jnp.finfo(packed.dtype).eps ** 0.5 * rounding.max(-1)[..., None, None]
    cautious = factors.cholesky(
        target + slack * jnp.eye(packed.shape[-1], dtype=packed.dtype), None
    )
    is_sound = (factors.zero_if_sound(growth) == 0)[..., None, None]
    return factors.compose(packed, jnp.where(is_sound, growth, cautious))
