"""Adding columns to a triangular factor, one Householder reflection for each row.

Both routines cost O(d²k) for k columns, and take a factor of any rank.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .underflow import lift

Square = Float[Array, "*batch dim dim"]
Wide = Float[Array, "*batch dim columns"]
# Takes the rest of X as rows, a column of L, and the entries of both that are to be merged.
Step = Callable[[Array, Array, Array, Array], tuple[Array, Array]]


def _by_columns(step: Step, factor: Square, columns: Wide) -> Square:
    def body(rest: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        column = inputs[1][..., None, :]
        own = (
            lax.dynamic_index_in_dim(x, inputs[0], -1, allow_negative_indices=False)
            for x in (rest, column)
        )
        rest, done = step(rest, column, *own)
        return rest, done[..., 0, :]

    inputs = jnp.arange(factor.shape[-1]), jnp.moveaxis(factor, -1, 0)
    return jnp.tril(jnp.moveaxis(lax.scan(body, columns.mT, inputs)[1], 0, -1))


def _total(x: Array) -> Array:
    return x.sum(-2, keepdims=True)


def _reflect(rest: Array, column: Array, entries: Array, pivot: Array) -> tuple[Array, Array]:
    def combined(weights: Array) -> Array:
        return column * weights[..., :1, :] + _total(rest * weights[..., 1:, :])

    row = jnp.concatenate([pivot, entries], -2)
    row = row * lift(_total(row * row))
    place = lax.broadcasted_iota(jnp.int32, row.shape, row.ndim - 2)
    top, square = abs(row).max(-2, keepdims=True), _total(row * row)
    is_pivot = place == jnp.where(abs(row) == top, place, row.shape[-2]).min(-2, keepdims=True)
    # A row with nothing left in it keeps its column as it is.
    row = jnp.where(square == 0, is_pivot.astype(row.dtype), row)
    length, top = jnp.sqrt(jnp.where(square == 0, 1, square)), jnp.where(square == 0, 1, top)
    merged, pull = combined(row / length), row / (length + top)
    shift = merged + combined(jnp.where(is_pivot, jnp.sign(row), 0))
    first, others = column - pull[..., :1, :] * shift, rest - pull[..., 1:, :] * shift
    return jnp.where(is_pivot[..., 1:, :], first, others), merged


def extend(factor: Square, columns: Wide) -> Square:
    """The factor of L Lᵀ + X Xᵀ, which keeps the digits of small columns beside large ones.

    Each reflection is about the column with the largest entry, which LAPACK's are not.
    """
    return _by_columns(_reflect, factor, columns)


def increment(factor: Square, columns: Wide) -> Square:
    """The D for which L + D is a factor of L Lᵀ + X Xᵀ, accurate however small X is."""

    def step(rest: Array, column: Array, row: Array, pivot: Array) -> tuple[Array, Array]:
        scale = lift(pivot * pivot + _total(row * row))
        row, pivot = row * scale, pivot * scale
        added = _total(row * row)
        length = jnp.sqrt(pivot * pivot + added)
        length = jnp.where(length == 0, 1, length)
        growth = added / (length + pivot) / length
        change = _total(rest * (row / length)) - growth * column
        return rest - row / (length + pivot) * (2 * column + change), change

    return _by_columns(step, factor, columns)
