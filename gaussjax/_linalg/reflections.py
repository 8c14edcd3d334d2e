"""Adding columns to a triangular factor, one Householder reflection for each row.

Both routines cost O(d²k) for k columns, and take a factor of any rank.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

Square = Float[Array, "*batch dim dim"]
Wide = Float[Array, "*batch dim columns"]


def _by_columns(step: Callable[..., tuple[Array, Array]], factor: Square, columns: Wide) -> Square:
    inputs = jnp.arange(factor.shape[-1]), jnp.moveaxis(factor, -1, 0)
    _, done = lax.scan(step, columns.mT, inputs)
    return jnp.tril(jnp.moveaxis(done, 0, -1))


def _entries(columns: Array, row: Array) -> Array:
    return lax.dynamic_index_in_dim(columns, row, -1)


def extend(factor: Square, columns: Wide) -> Square:
    """The factor of L Lᵀ + X Xᵀ, which keeps the digits of small columns beside large ones.

    Each reflection is about the column with the largest entry, which LAPACK's are not.
    """

    def step(rest: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        block = jnp.concatenate([inputs[1][..., None, :], rest], -2)
        row = _entries(block, inputs[0])
        position = lax.broadcasted_iota(jnp.int32, row.shape, row.ndim - 2)
        is_pivot = position == jnp.argmax(abs(row), -2, keepdims=True).astype(jnp.int32)
        square = (row * row).sum(-2, keepdims=True)
        # A row with nothing left in it keeps its column as it is.
        row = jnp.where(square == 0, is_pivot.astype(row.dtype), row)
        length = jnp.sqrt(jnp.where(square == 0, 1, square))
        merged = (block * (row / length)).sum(-2, keepdims=True)
        lead = (block * jnp.where(is_pivot, jnp.sign(row), 0)).sum(-2, keepdims=True)
        others = block - row / (length + abs(row).max(-2, keepdims=True)) * (merged + lead)
        rest = jnp.where(is_pivot[..., 1:, :], others[..., :1, :], others[..., 1:, :])
        return rest, merged[..., 0, :]

    return _by_columns(step, factor, columns)


def increment(factor: Square, columns: Wide) -> Square:
    """The D for which L + D is a factor of L Lᵀ + X Xᵀ, accurate however small X is."""

    def step(rest: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        column = inputs[1][..., None, :]
        pivot, row = _entries(column, inputs[0]), _entries(rest, inputs[0])
        added = (row * row).sum(-2, keepdims=True)
        length = jnp.sqrt(pivot * pivot + added)
        length = jnp.where(length == 0, 1, length)
        growth = added / (length + pivot) / length
        change = (rest * (row / length)).sum(-2, keepdims=True) - growth * column
        return rest - row / (length + pivot) * (2 * column + change), change[..., 0, :]

    return _by_columns(step, factor, columns)
