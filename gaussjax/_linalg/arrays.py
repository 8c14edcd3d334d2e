"""Matrices as whole arrays: library calls, and the faster routes around them."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from . import blocked, fusion, library, reflections, tangents
from .backend import Backend
from .library import Matrix, matmul
from .tuning import CPU, Tuning, count, work

Vector = Float[Array, "*#batch dim"]
Linear = Callable[[Array], Array]


def _offsets(like: Matrix) -> Array:
    """Row minus column, for each entry."""
    shape = (1,) * (like.ndim - 2) + like.shape[-2:]
    row, column = (lax.broadcasted_iota(np.int32, shape, like.ndim - i) for i in (2, 1))
    return row - column


def _diagonal(matrix: Matrix) -> Vector:
    dim = matrix.shape[-1]
    flat = matrix.reshape(*matrix.shape[:-2], dim * dim)
    return lax.slice_in_dim(flat, 0, dim * dim, dim + 1, axis=-1)


def _on_diagonal(diagonal: Vector) -> Matrix:
    square = jnp.broadcast_to(diagonal[..., None], (*diagonal.shape, diagonal.shape[-1]))
    return jnp.where(_offsets(square) == 0, square, 0)


def _with_shared_axes_as_rows(
    function: Callable[[Matrix, Matrix], Matrix], matrix: Matrix, x: Vector
) -> Vector:
    """Calls `function(matrices, rows)` with all the vectors that share each matrix."""
    batch = jnp.broadcast_shapes(matrix.shape[:-2], x.shape[:-1])
    shared = [axis for axis in range(len(batch)) if matrix.shape[axis] == 1]
    last = range(len(batch) - len(shared), len(batch))
    matrix = jnp.squeeze(matrix, shared)
    x = jnp.moveaxis(jnp.broadcast_to(x, (*batch, x.shape[-1])), shared, last)
    points = functools.reduce(lambda n, axis: n * batch[axis], shared, 1)
    result = function(matrix, x.reshape(*matrix.shape[:-2], points, x.shape[-1]))
    return jnp.moveaxis(result.reshape(*x.shape[:-1], result.shape[-1]), last, shared)


@dataclasses.dataclass(frozen=True)
class Arrays(Backend):
    """The `Backend` on JAX arrays."""

    tuning: Tuning

    def map(self, function: Callable[..., Array], *tensors: Array) -> Array:
        return function(*tensors)

    def identity(self, like: Matrix) -> Matrix:
        return (_offsets(like) == 0).astype(like.dtype)

    def zeros_like(self, like: Array) -> Array:
        return jnp.zeros_like(like)

    def transposed(self, matrix: Matrix) -> Matrix:
        # Alone, a large transposition goes by tiles. Fused, it misses the cache.
        large = matrix.shape[-1] >= self.tuning.blocked_dim
        return lax.optimization_barrier(matrix.mT) if large else matrix.mT

    def _stored(self, matrix: Matrix) -> Matrix:
        return fusion.row_major(matrix) if self.tuning.guides_fusion else matrix

    def _linear(self, function: Linear, transpose: Linear, x: Array) -> Array:
        return fusion.linear(function, transpose, x) if self.tuning.guides_fusion else function(x)

    def diagonal(self, matrix: Matrix) -> Vector:
        return self._linear(_diagonal, _on_diagonal, matrix)

    def lower(self, matrix: Matrix, diagonal: Vector) -> Matrix:
        rest = self._linear(_on_diagonal, _diagonal, diagonal)
        return jnp.where(_offsets(matrix) > 0, matrix, rest)

    def halved_lower(self, matrix: Matrix) -> Matrix:
        return matrix * (0.5 + 0.5 * jnp.sign(_offsets(matrix)).astype(matrix.dtype))

    def matmul(self, a: Matrix, b: Matrix) -> Matrix:
        return matmul(a, b)

    def later_sums(self, x: Vector) -> Vector:
        if work((*x.shape, x.shape[-1])) <= self.tuning.summed_terms:
            terms = jnp.broadcast_to(x[..., None, :], (*x.shape, x.shape[-1]))
            return jnp.where(_offsets(terms) < 0, terms, 0).sum(-1)
        if count(x.shape[-1:]) <= self.tuning.multiplied_terms:
            return matmul(x, jnp.tri(x.shape[-1], k=-1, dtype=x.dtype))
        shifted = jnp.concatenate([x[..., 1:], jnp.zeros_like(x[..., :1])], -1)
        return lax.cumsum(shifted, x.ndim - 1, reverse=True)

    def matvec(self, matrix: Matrix, x: Vector) -> Vector:
        vectors = x[..., None, :]
        if work(jnp.broadcast_shapes(matrix.shape, vectors.shape)) <= self.tuning.summed_terms:
            return (matrix * vectors).sum(-1)
        is_alone = set(matrix.shape[:-2] + x.shape[:-1]) <= {1}
        rows, columns = (count((size,)) for size in matrix.shape[-2:])
        if is_alone and rows == columns >= self.tuning.paired_dim:
            return matmul(jnp.stack([x, x], -2), matrix.mT)[..., 0, :]
        return _with_shared_axes_as_rows(lambda a, rows: matmul(rows, a.mT), matrix, x)

    def gram(self, tall: Matrix) -> Matrix:
        """XᵀX, which only formulas that never unroll can ask for."""
        rows, columns = (count((size,)) for size in tall.shape[-2:])
        is_thin = 4 < columns <= self.tuning.chunked_columns and rows >= self.tuning.chunked_rows
        return _chunked_gram(tall) if is_thin else matmul(tall.mT, tall)

    def solve(self, factor: Matrix, x: Vector, transpose: bool = False) -> Vector:
        solve = functools.partial(self._solve_rows, transpose=transpose)
        return _with_shared_axes_as_rows(solve, factor, x)

    def _solve_rows(self, factor: Matrix, rows: Matrix, transpose: bool = False) -> Matrix:
        points, dim = count(rows.shape[-2:-1]), factor.shape[-1]
        if points < self.tuning.inverted_points_per_dim * dim:
            return library.solve_rows(factor, rows, transpose)
        identity = jnp.broadcast_to(self.identity(factor), factor.shape)
        inverse = library.solve_rows(factor, identity, transpose=True)
        return matmul(rows, inverse if transpose else inverse.mT)

    def cholesky(self, matrix: Matrix) -> Matrix:
        if matrix.shape[-1] >= self.tuning.blocked_dim:
            return blocked.cholesky(matrix, self._block_width(matrix))
        return library.cholesky(matrix)

    def _block_width(self, matrix: Matrix) -> int:
        return blocked.block_width(matrix.shape[-1], self.tuning.block_width)

    def cholesky_tangent(self, factor: Matrix, tangent: Matrix) -> Matrix:
        whole = functools.partial(tangents.of_cholesky, self)
        factor, tangent = jnp.broadcast_arrays(factor, tangent)
        if factor.shape[-1] < self.tuning.blocked_dim:
            return whole(factor, tangent)
        width = self._block_width(factor)

        def forward(x: Matrix) -> Matrix:
            return blocked.cholesky_tangent(factor, tangents.symmetric_part(self, x), width, whole)

        backward = functools.partial(self._blocked_cotangent, factor, width=width)
        return tangents.with_transpose(self, forward, backward, factor, tangent)

    def _cholesky_cotangent(self, factor: Matrix, cotangent: Matrix) -> Matrix:
        """The symmetric S for which 2 S L is the `cotangent` on and below the diagonal."""
        half = self.halved_lower(matmul(factor.mT, cotangent))
        half = self._solve_rows(factor, self._solve_rows(factor, half, True).mT, True)
        return self._stored(tangents.symmetric_part(self, self._stored(half)))

    def _blocked_cotangent(self, factor: Matrix, cotangent: Matrix, width: int) -> Matrix:
        """The same by Takahashi's recurrence on blocks, in a sixth of the work."""
        dim, result = factor.shape[-1], jnp.zeros_like(cotangent)
        for start in reversed(range(0, dim, width)):
            stop = min(start + width, dim)
            head, corner = (x[..., start:stop, start:stop] for x in (factor, cotangent))
            if stop < dim:
                tail = factor[..., stop:, start:stop]
                known = 2.0 * matmul(result[..., stop:, stop:], tail)
                rest = 0.5 * (cotangent[..., stop:, start:stop] - known)
                below = self._stored(self._solve_rows(head, rest, transpose=True))
                beside = self._stored(below.mT)
                result = blocked.placed(result, below, stop, start)
                result = blocked.placed(result, beside, start, stop)
                corner = corner - 2.0 * matmul(beside, tail)
            result = blocked.placed(result, self._cholesky_cotangent(head, corner), start, start)
        return result

    def reorder(self, factor: Matrix, rows: Sequence[int]) -> Matrix:
        chosen = factor[..., np.asarray(rows), : max(rows) + 1]
        if len(rows) <= self.tuning.pivoted_dim:
            return self.extend(jnp.zeros((len(rows), len(rows)), factor.dtype), chosen)
        return self.triangularize(chosen)

    def triangularize(self, matrix: Matrix, weights: Vector | None = None) -> Matrix:
        method = functools.partial(_by_library, devices=self.tuning.devices)
        return tangents.triangularize(self, method, matrix, weights)

    def extend(self, factor: Matrix, columns: Matrix) -> Matrix:
        dim, added = columns.shape[-2], count(columns.shape[-1:])
        small = max(dim, added // 4) <= self.tuning.pivoted_dim
        method = _by_reflections if small or 8 * added <= dim else _by_library
        batch = jnp.broadcast_shapes(factor.shape[:-2], columns.shape[:-2])
        # The library does best by a small L if the large columns come first.
        parts = [jnp.broadcast_to(x, batch + x.shape[-2:]) for x in (columns, factor)]
        return tangents.triangularize(self, method, jnp.concatenate(parts, -1), None)

    def merge(self, first: Matrix, second: Matrix) -> Matrix:
        return self.triangularize(jnp.concatenate(jnp.broadcast_arrays(first, second), -1))


@jax.custom_jvp
def _chunked_gram(tall: Matrix) -> Matrix:
    size = CPU.chunk_rows

    def add(i: Array, total: Matrix) -> Matrix:
        chunk = lax.dynamic_slice_in_dim(tall, i * size, size, tall.ndim - 2)
        return total + matmul(chunk.mT, chunk)

    chunks = tall.shape[-2] // size
    rest = tall[..., chunks * size :, :]
    return lax.fori_loop(0, chunks, add, matmul(rest.mT, rest))


@_chunked_gram.defjvp
def _chunked_gram_jvp(primals: tuple, tangents: tuple) -> tuple:
    half = matmul(primals[0].mT, tangents[0])
    return _chunked_gram(*primals), half + half.mT


def _by_library(matrix: Matrix, devices: int = 1) -> Matrix:
    factor = library.triangular_part(matrix.mT, devices).mT
    return jnp.where(_diagonal(factor)[..., None, :] < 0, -factor, factor)


def _by_reflections(matrix: Matrix) -> Matrix:
    dim = matrix.shape[-2]
    return reflections.extend(matrix[..., -dim:], matrix[..., :-dim])
