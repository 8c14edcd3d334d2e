"""Mixture weights, held as finite logits that can also say "exactly zero".

A logarithm has no derivative at zero. So the logit of a zero weight is the mark `_ZERO`,
and its tangent is that of the weight itself. No optimiser's step can move the mark.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .refine import revalued

Each = Float[Array, "*#batch components"]

_ZERO = -1e30


def _is_zero(logits: Each) -> Array:
    # Weight decay shrinks the mark a little.
    return logits < 1e-10 * _ZERO


def _marked(logits: Each, is_zero: Array, weights: Each) -> Each:
    return revalued(jnp.where(is_zero, weights, logits), jnp.where(is_zero, _ZERO, logits))


def from_weights(weights: Each) -> Each:
    return _marked(jnp.log(jnp.where(weights == 0, 1, weights)), weights == 0, weights)


def from_logits(logits: Each) -> Each:
    return jnp.where(_is_zero(logits), _ZERO, logits)


def any_positive(logits: Each) -> Array:
    return ~_is_zero(logits).all(-1)


class Weighted(NamedTuple):
    """log Σ wₖpₖ, and each term's share of that sum: as it is, and as a logit."""

    log_total: Float[Array, "*batch"]
    shares: Each
    logits: Each


def weigh(logits: Each, log_values: Each | float = 0.0, axis: int = -1) -> Weighted:
    """For weights that are not normalised."""
    is_zero = _is_zero(logits)
    gate = jnp.where(is_zero, revalued(logits, jnp.zeros_like(logits)), 1)
    exponents = jnp.where(is_zero, 0, logits) + log_values
    top = lax.stop_gradient(jnp.where(is_zero, -jnp.inf, exponents).max(axis, keepdims=True))
    top = jnp.where(top == -jnp.inf, 0, top)
    exponents -= top
    # Only a term of weight zero can exceed the largest, and it must not overflow.
    limit = jnp.log(jnp.finfo(logits.dtype).max) / 3
    terms = gate * jnp.exp(jnp.where(exponents > limit, limit, exponents))
    total = terms.sum(axis, keepdims=True)
    shares, log_total = terms / total, jnp.log(total)
    logits = _marked(exponents - log_total, is_zero | _is_zero(exponents), shares)
    return Weighted((top + log_total).squeeze(axis), shares, logits)
