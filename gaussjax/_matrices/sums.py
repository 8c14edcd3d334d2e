"""Sums of matrices, each in the narrowest type that holds it."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._batch import assemble, concatenate_broadcast
from .._linalg import factors
from . import dense, low_rank, singular
from .base import AbstractMatrix
from .block_diagonal import BlockDiagonal, in_common_blocks
from .diagonal import Diagonal
from .elementwise import AbstractElementwise
from .isotropic import Isotropic
from .low_rank import LowRank
from .singular import Singular


def _elementwise(parts: Sequence[AbstractMatrix], log_scales: Array) -> AbstractElementwise:
    """The narrowest type that holds a combination of diagonal matrices."""
    if all(isinstance(part, Isotropic) for part in parts):
        return assemble(Isotropic, log_scale=log_scales[..., 0], size=parts[0].dim)
    return assemble(Diagonal, log_scale=log_scales)


def add(*parts: AbstractMatrix) -> AbstractMatrix:
    """Σ Mᵢ."""
    if blocks := in_common_blocks(*parts):
        return BlockDiagonal._of([add(*column) for column in blocks])
    bases = [part.diagonal if isinstance(part, LowRank) else part for part in parts]
    doubled = [2 * base.log_scales for base in bases if isinstance(base, AbstractElementwise)]
    if len(doubled) == len(parts):
        diagonal = _elementwise(bases, functools.reduce(jnp.logaddexp, doubled) / 2)
        if columns := [part.factor for part in parts if isinstance(part, LowRank)]:
            return low_rank.from_parts(diagonal, concatenate_broadcast(columns, -1, 2))
        return diagonal
    if len(parts) == 2 and all(isinstance(x, dense.Dense | AbstractElementwise) for x in parts):
        return dense.from_packed(factors.merge(*(part.to_dense().packed for part in parts)))
    root = concatenate_broadcast([part.root() for part in parts], -1, 2)
    if any(isinstance(part, Singular) for part in parts):
        least_rank = functools.reduce(jnp.maximum, (part.rank for part in parts))
        return singular.from_root(root, factors.rounding_noise(root), least_rank=least_rank)
    return dense.from_root(root)


def add_outer(matrix: AbstractMatrix, columns: Float[Array, "*#batch dim added"]) -> AbstractMatrix:
    """M + X Xᵀ, for a positive definite M."""
    if columns.shape[-1] < matrix.dim and isinstance(matrix, AbstractElementwise):
        return low_rank.from_parts(matrix, columns)
    if columns.shape[-1] < matrix.dim and isinstance(matrix, LowRank):
        factor = concatenate_broadcast([matrix.factor, columns], -1, 2)
        return low_rank.from_parts(matrix.diagonal, factor)
    return dense.from_packed(factors.extend(matrix.to_dense().packed, columns))


def weighted_sum(
    parts: Sequence[AbstractMatrix], weights: Float[Array, "*#batch parts"]
) -> AbstractMatrix:
    """Σ wᵢ Mᵢ, for weights that are not negative and not all zero.

    It is never `LowRank`, whose factor would hold √w and have no derivative at zero.
    """
    if blocks := in_common_blocks(*parts):
        return BlockDiagonal._of([weighted_sum(column, weights) for column in blocks])
    diagonals = [part for part in parts if isinstance(part, AbstractElementwise)]
    if len(diagonals) < len(parts):
        root = concatenate_broadcast([part.root() for part in parts], -1, 2)
        weights = jnp.repeat(weights, parts[0].dim, axis=-1)
        return dense.from_packed(factors.triangularize_weighted(root, weights))
    terms = [(weights[..., i, None], part.log_scales) for i, part in enumerate(diagonals)]
    present = (jnp.where(weight > 0, log_scale, -jnp.inf) for weight, log_scale in terms)
    largest = jax.lax.stop_gradient(functools.reduce(jnp.maximum, present))
    # Only a term of weight zero can exceed the largest, and it must not overflow.
    limit = jnp.log(jnp.finfo(weights.dtype).max) - 1
    total = sum(w * jnp.exp(jnp.minimum(2 * (s - largest), limit)) for w, s in terms)
    return _elementwise(parts, largest + jnp.log(total) / 2)


def average(
    parts: AbstractMatrix,
    weights: Float[Array, "*#batch parts"],
    gaps: Float[Array, "*#batch parts dim"] | None = None,
) -> AbstractMatrix:
    """Σ wᵢ (Mᵢ + gᵢgᵢᵀ) along the last batch axis, as a `Dense` or a `Singular`."""
    blocks = parts.root()
    blocks = blocks if gaps is None else concatenate_broadcast([blocks, gaps[..., None]], -1, 2)
    root = jax.lax.collapse(jnp.moveaxis(blocks, -3, -2), -2)
    weights = jnp.repeat(weights, blocks.shape[-1], -1)
    if isinstance(parts, Singular):
        noise = factors.rounding_noise(root * jnp.sqrt(weights)[..., None, :])
        return singular.from_root(root, noise, weights)
    return dense.from_packed(factors.triangularize_weighted(root, weights))
