"""Quadratic forms and divergences, each as one kernel so that its gradient is too."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from .backend import Backend, Tensor
from .factors import (
    inverse_rows,
    log_determinant,
    squared_norm,
    unpacked,
    zero_if_finite,
    zero_or_nan,
)
from .program import kernel


def restore_infinity(
    square: Float[Array, "*batch"], size: Float[Array, "*batch"]
) -> Float[Array, "*batch"]:
    """Turns the NaN of ∞ − ∞ in a quadratic form into ∞, if its input's `size` is ∞."""
    return jnp.where(jnp.isnan(square) & (size == np.inf), np.inf, square)


def _score(
    ops: Backend, packed: Tensor, whitened: Tensor, x: Tensor, vector: Tensor, sign: int
) -> Tensor:
    log_det = log_determinant.formula(ops, packed)
    square = ops.map(restore_infinity, squared_norm(whitened), squared_norm(x))
    flaw = zero_if_finite.formula(ops, vector) + ops.map(zero_or_nan, log_det)
    return square + (flaw + sign * log_det)


@kernel(2, 1, 1, is_light=True, has_light_tangent=True)
def inverse_form(
    ops: Backend, packed: Tensor, x: Tensor, origin: Tensor, *, with_determinant: bool
) -> Tensor:
    """|L⁻¹(x − origin)|², plus log det L Lᵀ if asked."""
    whitened = ops.solve(unpacked(ops, packed), x - origin)
    return _score(ops, packed, whitened, x, origin, int(with_determinant))


@kernel(2, 1, 1, is_light=True)
def completed_square(
    ops: Backend, packed: Tensor, x: Tensor, linear: Tensor, *, with_determinant: bool
) -> Tensor:
    """|Lᵀx − L⁻¹ linear|², minus log det L Lᵀ if asked."""
    factor = unpacked(ops, packed)
    whitened = ops.vecmat(x, factor) - ops.solve(factor, linear)
    return _score(ops, packed, whitened, x, linear, -int(with_determinant))


@jax.custom_jvp
def exp_remainder(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """eˣ − 1 − x, never negative and without cancellation near zero."""
    terms = 4 if x.dtype == jnp.float32 else 10
    series: Array | float = 1 / math.factorial(terms + 1)
    for n in range(terms, 1, -1):
        series = series * x + 1 / math.factorial(n)
    return jnp.where(abs(x) < 0.125, series * x * x, lax.exp(x) - 1 - x)


@exp_remainder.defjvp
def _exp_remainder_jvp(primals: tuple, tangents: tuple) -> tuple:
    return exp_remainder(*primals), (lax.exp(*primals) - 1) * tangents[0]


@jax.custom_jvp
def summed_exp_remainder(x: Float[Array, "*batch dim"]) -> Float[Array, "*batch"]:
    """The sum of `exp_remainder`, in operations that XLA fuses with a sum.

    Each term is off by about an ulp of x, as x itself is.
    """
    return (abs(lax.expm1(x) - x) + 0 * x).sum(-1)


@summed_exp_remainder.defjvp
def _summed_exp_remainder_jvp(primals: tuple, tangents: tuple) -> tuple:
    return summed_exp_remainder(*primals), ((lax.exp(*primals) - 1) * tangents[0]).sum(-1)


def _mismatch(ops: Backend, relative: Tensor, log_ratio: Tensor) -> Tensor:
    """|M|² − d − log det M Mᵀ, as one term for each row that is never negative.

    M is triangular, with `relative` below its diagonal and e^`log_ratio` on it.
    """
    below = squared_norm(ops.lower(relative, ops.zeros_like(log_ratio)))
    return below + ops.map(exp_remainder, 2.0 * log_ratio)


@kernel(2, 2)
def mismatch_terms(ops: Backend, top: Tensor, bottom: Tensor) -> Tensor:
    """Those terms for M = B⁻¹T, from T − B so that near neighbours keep their digits."""
    factor = unpacked(ops, bottom)
    log_ratio = ops.diagonal(top) - ops.diagonal(bottom)
    diagonal = ops.diagonal(factor) * ops.map(lax.expm1, log_ratio)
    difference = ops.lower(top - bottom, diagonal)
    return _mismatch(ops, ops.divide(factor, difference), log_ratio)


def _factor_mismatch(ops: Backend, top: Tensor, bottom: Tensor) -> Tensor:
    return mismatch_terms.formula(ops, top, bottom).sum(-1)


mismatch = kernel(2, 2)(_factor_mismatch)


@kernel(2, 1, 2, 1)
def divergence(
    ops: Backend, p: Tensor, p_vector: Tensor, q: Tensor, q_vector: Tensor, *, inverse: bool
) -> Tensor:
    """KL(p ‖ q) from two pairs (L, μ) or, if `inverse`, two pairs (L, η)."""
    q_factor = unpacked(ops, q)
    flaw = zero_if_finite.formula(ops, p_vector - q_vector + ops.diagonal(p) + ops.diagonal(q))
    if not inverse:
        gap = ops.solve(q_factor, p_vector - q_vector)
        return 0.5 * (_factor_mismatch(ops, p, q) + squared_norm(gap)) + flaw
    p_factor = unpacked(ops, p)
    p_mean, q_mean = (
        ops.solve(factor, ops.solve(factor, vector), transpose=True)
        for factor, vector in ((p_factor, p_vector), (q_factor, q_vector))
    )
    gap = ops.vecmat(p_mean - q_mean, q_factor)
    return 0.5 * (_factor_mismatch(ops, q, p) + squared_norm(gap)) + flaw


@kernel(2, 1)
def mismatch_over_diagonal(ops: Backend, top: Tensor, log_scales: Tensor) -> Tensor:
    """The mismatch of M = diag(scales)⁻¹ T, in O(d²)."""
    weights = ops.map(lax.exp, -log_scales)
    return _mismatch(ops, top * weights[..., None], ops.diagonal(top) - log_scales).sum(-1)


@kernel(2, 1)
def mismatch_of_diagonal(ops: Backend, bottom: Tensor, log_scales: Tensor) -> Tensor:
    """The mismatch of M = B⁻¹ diag(scales), in O(d) for each member that shares B."""
    log_diagonal = ops.diagonal(bottom)
    inverse = inverse_rows(ops, unpacked(ops, bottom)).mT
    # Each column is measured against its diagonal entry, to keep the squares in range.
    scaled = inverse * ops.map(lax.exp, log_diagonal)[..., None, :]
    below = squared_norm(ops.lower(scaled, ops.zeros_like(log_diagonal)).mT)
    log_ratio = 2.0 * (log_scales - log_diagonal)
    return (below * ops.map(lax.exp, log_ratio) + ops.map(exp_remainder, log_ratio)).sum(-1)
