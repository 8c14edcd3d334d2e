"""Batches of middling matrices with the members along the last axis; see `sweeps`."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from . import contraction, fusion, sweeps, tangents
from .backend import Backend
from .fusion import Shape


def _elementwise(operation: Callable[[Any, Any], Array]) -> Callable[..., "Stack"]:
    return lambda self, other: Stack(operation(self.value, getattr(other, "value", other)))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stack:
    """An array whose last axis is hidden. Every index must start with an ellipsis."""

    value: Array

    __add__ = __radd__ = _elementwise(operator.add)
    __mul__ = __rmul__ = _elementwise(operator.mul)
    __sub__ = _elementwise(operator.sub)
    __rsub__ = _elementwise(lambda a, b: b - a)
    __truediv__ = _elementwise(operator.truediv)

    def __neg__(self) -> "Stack":
        return Stack(-self.value)

    def __getitem__(self, index: tuple) -> "Stack":
        return Stack(self.value[(*index, slice(None))])

    @property
    def shape(self) -> Shape:
        return self.value.shape[:-1]

    @property
    def mT(self) -> "Stack":  # noqa: N802
        return Stack(self.value.swapaxes(-2, -3))

    def sum(self, axis: int) -> "Stack":
        ones = lax.full((1,) * self.value.ndim, 1, self.value.dtype)
        return Stack(contraction.contract(self.value, ones, axis - 1).squeeze(axis - 1))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Triangle(Stack):
    """A lower triangular matrix that remembers its parts, so that it is seldom written out."""

    below: Stack
    pivots: Stack

    def __getitem__(self, index: tuple) -> Stack:
        whole = super().__getitem__(index)
        if not all(isinstance(i, slice) and i == slice(None) for i in index[-2:]):
            return whole
        return Triangle(whole.value, self.below[index], self.pivots[index[:-1]])


def _apart(flat: Array) -> Array:
    """Keeps a reshape out of a transposition, which XLA then does by tiles, three times faster."""
    # The layout is fixed on both sides, for the sake of the reverse pass.
    return fusion.row_major(contraction.store(flat)) if len(flat) > 1 else flat


def to_stack(x: Array, axes: Sequence[int], batch: Shape, is_given: bool = False) -> Stack:
    """Merges these batch axes into the lanes."""
    if any(x.shape[axis] > 1 for axis in axes):
        x = jnp.broadcast_to(x, [batch[i] if i in axes else n for i, n in enumerate(x.shape)])
    x = jnp.moveaxis(x, axes, range(len(axes)))
    shape = x.shape[len(axes) :]
    # XLA transposes a matrix several times faster than a stack of them.
    flat = x.reshape(-1, math.prod(shape))
    return Stack(fusion.row_major((_apart(flat) if is_given else flat).T).reshape(*shape, -1))


def from_stack(stack: Stack, axes: Sequence[int], batch: Shape, is_final: bool = False) -> Array:
    """The inverse of `to_stack`.

    XLA cancels the pair, so adjacent kernels stay in lanes, unless it `is_given` or `is_final`.
    """
    members = [batch[axis] for axis in axes]
    x = jnp.broadcast_to(stack.value, (*stack.shape, math.prod(members)))
    flat = fusion.row_major(lax.collapse(x[None], 0, -1)).T
    x = (_apart(flat) if is_final else flat).reshape(*members, *stack.shape)
    return jnp.moveaxis(x, range(len(axes)), axes)


def _diagonal(matrix: Array) -> Array:
    return lax.collapse(matrix, -3, -1)[..., :: matrix.shape[-2] + 1, :]


def _on_diagonal(diagonal: Array) -> Array:
    column = diagonal[..., None, :]
    square = jnp.broadcast_to(column, (*diagonal.shape[:-1], *diagonal.shape[-2:]))
    return jnp.where(contraction.offsets(square) == 0, square, 0)


def _below(matrix: Stack) -> Stack:
    return matrix.below if isinstance(matrix, Triangle) else matrix


@dataclasses.dataclass(frozen=True)
class Lanes(Backend):
    """The `Backend` on `Stack` objects."""

    def map(self, function: Callable[..., Array], *tensors: Stack) -> Stack:
        return Stack(function(*(x.value for x in tensors)))

    def identity(self, like: Stack) -> Stack:
        return Stack((contraction.offsets(like.value) == 0).astype(like.value.dtype))

    def zeros_like(self, like: Stack) -> Stack:
        return Stack(jnp.zeros_like(like.value))

    def transposed(self, matrix: Stack) -> Stack:
        return matrix.mT

    def diagonal(self, matrix: Stack) -> Stack:
        if isinstance(matrix, Triangle):
            return matrix.pivots
        # Stored, so that a loop may go on to overwrite the matrix.
        return Stack(contraction.store(fusion.linear(_diagonal, _on_diagonal, matrix.value)))

    def lower(self, matrix: Stack, diagonal: Stack) -> Stack:
        below, rest = _below(matrix), fusion.linear(_on_diagonal, _diagonal, diagonal.value)
        return Triangle(
            jnp.where(contraction.offsets(rest) > 0, below.value, rest), below, diagonal
        )

    def halved_lower(self, matrix: Stack) -> Stack:
        return matrix * (
            0.5 + 0.5 * jnp.sign(contraction.offsets(matrix.value)).astype(matrix.value.dtype)
        )

    def later_sums(self, x: Stack) -> Stack:
        return Stack(contraction.later_sums(x.value))

    def matvec(self, matrix: Stack, x: Stack) -> Stack:
        return Stack(contraction.matvec(matrix.value, x.value))

    def vecmat(self, x: Stack, matrix: Stack) -> Stack:
        return Stack(contraction.contract(matrix.value, x.value[..., None, :], -3).squeeze(-3))

    def matmul(self, a: Stack, b: Stack) -> Stack:
        return Stack(contraction.matmul(a.value, b.value))

    def solve(self, factor: Stack, x: Stack, transpose: bool = False) -> Stack:
        below, pivots = _below(factor), self.diagonal(factor)
        return Stack(sweeps.solve(below.value, pivots.value, x.value, transpose, factor.value))

    def divide(self, factor: Stack, triangle: Stack) -> Stack:
        below, pivots = _below(factor), self.diagonal(factor)
        return Stack(sweeps.divide(below.value, pivots.value, triangle.value, factor.value))

    def square(self, triangle: Stack, transpose: bool = False) -> Stack:
        return Stack(sweeps.square(triangle.value, transpose))

    def cholesky(self, matrix: Stack) -> Stack:
        return self._triangle(Stack(sweeps.cholesky(matrix.value)))

    def symmetric_cholesky(self, matrix: Stack, scale: Stack) -> Stack:
        return self._triangle(Stack(sweeps.cholesky(matrix.value, contraction.store(scale.value))))

    def _triangle(self, factor: Stack) -> Stack:
        return self.lower(factor, self.diagonal(factor))

    def cholesky_tangent(self, factor: Stack, tangent: Stack) -> Stack:
        forward = functools.partial(tangents.of_cholesky, self, factor)
        tangent = Stack(jnp.broadcast_arrays(tangent.value, factor.value)[0])

        def backward(cotangent: Stack) -> Stack:
            return Stack(sweeps.cholesky_cotangent(factor.value, cotangent.value))

        return tangents.with_transpose(self, forward, backward, factor, tangent)

    def reorder(self, factor: Stack, rows: Sequence[int]) -> Stack:
        # A reflection of two neighbouring columns for each pair of rows out of order.
        pairs = [
            (i, j - 1, j)
            for i, row in enumerate(rows)
            for j in range(row + sum(earlier > row for earlier in rows[:i]), i, -1)
        ]
        chosen, width = np.asarray(rows), max(rows) + 1
        return self._by_pairs(factor[..., chosen, :width], np.tri(width, dtype=bool)[chosen], pairs)

    def triangularize(self, matrix: Stack, weights: Stack | None = None) -> Stack:
        return tangents.triangularize(
            self, lambda x: Stack(sweeps.triangularize(x.value)), matrix, weights
        )

    def extend(self, factor: Stack, columns: Stack) -> Stack:
        batch = jnp.broadcast_shapes(*(x.value[..., :1, :].shape for x in (factor, columns)))
        parts = [
            jnp.broadcast_to(x.value, (*batch[:-2], x.shape[-1], batch[-1]))
            for x in (factor, columns)
        ]
        dim, added = columns.shape[-2:]
        pairs = [(i, i, dim + j) for j in range(added) for i in range(dim)]
        whole = Stack(jnp.concatenate(parts, -2))
        return self._by_pairs(whole, np.ones((dim, dim + added), bool), pairs)

    def merge(self, first: Stack, second: Stack) -> Stack:
        def method(*triangles: Stack) -> Stack:
            interleaved = jnp.stack(jnp.broadcast_arrays(*(x.value for x in triangles)), -2)
            return Stack(sweeps.triangularize(lax.collapse(interleaved, -3, -1), stride=2))

        return tangents.merge(self, method, Stack(first.value), Stack(second.value))

    def _by_pairs(self, matrix: Stack, pattern: np.ndarray, pairs: Sequence[sweeps.Pair]) -> Stack:
        return tangents.triangularize(
            self, lambda x: Stack(sweeps.by_pairs(x.value, pattern, pairs)), matrix, None
        )
