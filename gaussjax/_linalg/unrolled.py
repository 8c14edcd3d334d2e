"""Small matrices as scalar arithmetic, which XLA fuses and vectorises over the batch.

Every step of a recurrence ends in a division. XLA never duplicates a division, so a
result with several users is stored once, where a product would be recomputed by each.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, DTypeLike

from .backend import Backend
from .underflow import lift


@jax.custom_jvp
def _divide(x: Array, y: Array) -> Array:
    # The signs keep XLA from rewriting a division by a root or an exponential as a product.
    return lax.div(lax.neg(x), lax.neg(y))


@_divide.defjvp
def _divide_jvp(primals: tuple, tangents: tuple) -> tuple:
    # One division here too, where JAX's rule has a product that would be recomputed.
    (x, y), (x_dot, y_dot) = primals, tangents
    quotient = _divide(x, y)
    return quotient, lax.div(quotient * y_dot - x_dot, lax.neg(y))


class Entry:
    """One entry of every member's matrix. Arithmetic with a literal zero is skipped."""

    __slots__ = ("value",)

    def __init__(self, value: Array) -> None:
        self.value = value

    def _apply(self, operation: Callable[..., Array], other: "Entry | float") -> "Entry":
        return Entry(operation(self.value, _value(other, self.value.dtype)))

    def __add__(self, other: "Entry | float") -> "Entry":
        return self if other == 0 else self._apply(lax.add, other)

    def __sub__(self, other: "Entry | float") -> "Entry":
        return self if other == 0 else self._apply(lax.sub, other)

    def __mul__(self, other: "Entry | float") -> "Entry | float":
        return 0.0 if other == 0 else self._apply(lax.mul, other)

    def __truediv__(self, other: "Entry | float") -> "Entry":
        return self._apply(_divide, other)

    def __neg__(self) -> "Entry":
        return Entry(lax.neg(self.value))

    def __rsub__(self, other: float) -> "Entry":
        return -self + other

    def __rtruediv__(self, other: float) -> "Entry | float":
        return 0.0 if other == 0 else self._apply(lambda x, y: _divide(y, x), other)

    __radd__ = __add__
    __rmul__ = __mul__


def _value(entry: Entry | float, dtype: DTypeLike) -> Any:
    return entry.value if isinstance(entry, Entry) else np.asarray(entry, dtype)


def to_entries(x: Array, batch_ndim: int) -> np.ndarray:
    """The entries of `x`, behind one axis of length 1 that stands for the batch."""
    batch, core = x.shape[:batch_ndim], x.shape[batch_ndim:]
    size = math.prod(core)
    # A split transposes to one concatenation; slices would give a sum of paddings.
    parts = lax.split(x.reshape(*batch, size), [1] * size, batch_ndim)
    return np.array([Entry(lax.reshape(p, batch)) for p in parts]).reshape(1, *core)


def _stored(entry: Entry | float) -> Entry | float:
    return Entry(lax.optimization_barrier(entry.value)) if isinstance(entry, Entry) else entry


def from_entries(
    entries: np.ndarray, batch: tuple[int, ...], dtype: DTypeLike, is_stored: bool
) -> Array:
    """The inverse of `to_entries`. XLA cancels the pair, so adjacent kernels fuse.

    Otherwise it works out each entry in the scalar loop that interleaves them, unless stored.
    """
    listed = map(_stored, entries.flat) if is_stored else entries.flat
    values = [jnp.broadcast_to(_value(entry, dtype), batch) for entry in listed]
    parts = [lax.reshape(value, (*batch, 1)) for value in values]
    return lax.concatenate(parts, len(batch)).reshape(batch + entries.shape[1:])


def _dot(x: np.ndarray, y: np.ndarray) -> Any:
    return (x * y).sum(-1)


def _lift(square: Array) -> Array:
    """`lift`, ending in a division."""
    return _divide(lax.full_like(square, 1), _divide(lax.full_like(square, 1), lift(square)))


def _reflect(kept: np.ndarray, cleared: np.ndarray, any_rank: bool = False) -> None:
    """Mixes two columns in place, so that `cleared` starts with a zero."""
    if isinstance(cleared[0], Entry):
        scale = Entry(_lift((kept[0] * kept[0] + cleared[0] * cleared[0]).value))
        x, y = kept[0] * scale, cleared[0] * scale
        length = Entry(lax.sqrt((x * x + y * y).value))
        empty = Entry((length.value == 0).astype(length.value.dtype)) if any_rank else 0.0
        cosine, sine = (x + empty) / (length + empty), y / (length + empty)
        left, right = kept[1:].copy(), cleared[1:].copy()
        kept[1:], cleared[1:] = left * cosine + right * sine, left * sine - right * cosine
        kept[0], cleared[0] = length / scale, 0.0


class Unrolled(Backend):
    """The `Backend` on NumPy arrays of `Entry` objects."""

    def __init__(self, dtype: DTypeLike) -> None:
        self.dtype = dtype

    def map(self, function: Callable[..., Array], *tensors: np.ndarray) -> np.ndarray:
        def apply(*entries: Entry | float) -> Entry:
            return Entry(function(*(_value(entry, self.dtype) for entry in entries)))

        return np.frompyfunc(apply, len(tensors), 1)(*tensors)

    def identity(self, like: np.ndarray) -> np.ndarray:
        return np.eye(like.shape[-1]).astype(object)[None]

    def zeros_like(self, like: np.ndarray) -> np.ndarray:
        return np.zeros_like(like)

    def transposed(self, matrix: np.ndarray) -> np.ndarray:
        return matrix.mT

    def diagonal(self, matrix: np.ndarray) -> np.ndarray:
        return matrix.diagonal(axis1=-2, axis2=-1)

    def lower(self, matrix: np.ndarray, diagonal: np.ndarray) -> np.ndarray:
        on_diagonal = np.eye(matrix.shape[-1], dtype=bool)
        return np.where(on_diagonal, diagonal[..., None], np.tril(matrix))

    def later_sums(self, x: np.ndarray) -> np.ndarray:
        sums = np.zeros_like(x)
        sums[..., :-1] = np.cumsum(x[..., :0:-1], -1)[..., ::-1]
        return sums

    def matvec(self, matrix: np.ndarray, x: np.ndarray) -> np.ndarray:
        return _dot(matrix, x[..., None, :])

    def solve(self, factor: np.ndarray, x: np.ndarray, transpose: bool = False) -> np.ndarray:
        if transpose:
            return self.solve(factor.mT[..., ::-1, ::-1], x[..., ::-1])[..., ::-1]
        result = x.copy()
        for i in range(x.shape[-1]):
            known = _dot(factor[..., i, :i], result[..., :i])
            result[..., i] = (x[..., i] - known) / factor[..., i, i]
        return result

    def cholesky(self, matrix: np.ndarray) -> np.ndarray:
        factor = np.zeros_like(matrix)
        for j in range(matrix.shape[-1]):
            column = matrix[:, j:, j] - self.matvec(factor[:, j:, :j], factor[:, j, :j])
            factor[:, j, j] = self.map(lax.sqrt, column[:, 0])
            factor[:, j + 1 :, j] = column[:, 1:] / factor[:, j, j]
        return factor

    def cholesky_tangent(self, factor: np.ndarray, tangent: np.ndarray) -> np.ndarray:
        result, tangent = np.zeros_like(factor), 0.5 * (tangent + tangent.mT)
        for j in range(factor.shape[-1]):
            pivot, below = factor[:, j, j], slice(j + 1, None)
            known = _dot(result[:, j, :j], factor[:, j, :j])
            result[:, j, j] = (0.5 * tangent[:, j, j] - known) / pivot
            known = self.matvec(result[:, below, :j], factor[:, j, :j])
            known += self.matvec(factor[:, below, : j + 1], result[:, j, : j + 1])
            result[:, below, j] = (tangent[:, below, j] - known) / pivot
        return result

    def reorder(self, factor: np.ndarray, rows: Sequence[int]) -> np.ndarray:
        # One reflection of two neighbouring columns for each pair of rows out of order.
        # Each row keeps a positive last entry, so no reflection is degenerate.
        result = factor[0, list(rows)]
        for i in range(len(rows)):
            for j in range(result.shape[1] - 1, i, -1):
                _reflect(result[i:, j - 1], result[i:, j])
        return result[None, :, : len(rows)]

    def triangularize(self, matrix: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        # Modified Gram-Schmidt: its factor is as accurate as Householder's, and it has
        # no branch and no root of a weight, so it can be differentiated as it stands.
        rows, dim = matrix.copy(), matrix.shape[-2]
        factor = np.zeros((1, dim, dim), object)
        for j in range(dim):
            shares = 1.0 if weights is None else weights
            scale = self.map(_lift, _dot(rows[:, j], rows[:, j] * shares))
            own = rows[:, j] * scale[:, None]
            weighted = own * shares
            length = self.map(lax.sqrt, _dot(own, weighted))
            factor[:, j, j] = length / scale
            below = factor[:, j + 1 :, j] = self.matvec(rows[:, j + 1 :], weighted) / length
            rows[:, j + 1 :] -= below[..., None] * (own[:, None] / length)
        return factor

    def extend(self, factor: np.ndarray, columns: np.ndarray) -> np.ndarray:
        result = factor[0].copy()
        for column in columns[0].T.copy():
            for j in range(len(result)):
                _reflect(result[j:, j], column[j:], any_rank=True)
        return result[None]

    def merge(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return self.triangularize(np.concatenate([first, second], -1))
