"""The textbook loops over a matrix's entries, where an entry is one vector over the lanes.

XLA compiles a nest of such loops into one function that works in place, whose length
does not depend on d. A LAPACK call for each member would be mostly overhead.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from .contraction import Matrix, Vector, matmul, matvec, offsets, store

Index = Array | int
Entry = Float[Array, " #lanes"]


def _starts(x: Array, index: Sequence[Index]) -> list[Array]:
    return [jnp.asarray(i, np.int32) for i in (*index, *[0] * (x.ndim - len(index)))]


@dataclasses.dataclass(frozen=True)
class _Place:
    """An index into the leading axes. It is clamped, so an axis of length 1 is shared."""

    leading: tuple[Index, ...] = ()

    def get(self, x: Array, *index: Index) -> Array:
        index = self.leading + index
        rest = x.shape[len(index) :]
        sizes = (1,) * len(index) + rest
        return lax.dynamic_slice(x, _starts(x, index), sizes, allow_negative_indices=False).reshape(
            rest
        )

    def put(self, x: Array, value: Array, *index: Index) -> Array:
        value, starts = lax.broadcast_to_rank(value, x.ndim), _starts(x, self.leading + index)
        return lax.dynamic_update_slice(x, value, starts, allow_negative_indices=False)


_WHOLE = _Place()


def _loop[T](start: Index, stop: Index, body: Callable[[Array, T], T], first: T) -> T:
    def step(carry: tuple[Array, T]) -> tuple[Array, T]:
        return carry[0] + 1, body(*carry)

    return lax.while_loop(lambda carry: carry[0] < stop, step, (jnp.int32(start), first))[1]


def _less(total: Entry, start: Index, stop: Index, term: Callable[[Array], Entry]) -> Entry:
    return _loop(start, stop, lambda k, total: total - term(k), total)


def _everywhere[T](shape: Sequence[int], body: Callable[[_Place, T], T], first: T) -> T:
    def nest(leading: tuple[Index, ...], carry: T) -> T:
        if len(leading) == len(shape):
            return body(_Place(leading), carry)
        if shape[len(leading)] == 1:
            return nest((*leading, 0), carry)
        return _loop(0, shape[len(leading)], lambda i, carry: nest((*leading, i), carry), carry)

    return nest((), first)


def cholesky(matrix: Matrix) -> Matrix:
    """The factor on and below the diagonal, with anything above it."""
    *batch, dim, _, lanes = matrix.shape

    def factorize(at: _Place, carry: tuple[Matrix, Vector]) -> tuple[Matrix, Vector]:
        def row(i: Array, carry: tuple[Matrix, Vector]) -> tuple[Matrix, Vector]:
            def rest(a: Matrix, j: Array) -> Entry:
                return _less(at.get(a, i, j), 0, j, lambda k: at.get(a, i, k) * at.get(a, j, k))

            a, inverses = carry
            a = _loop(0, i, lambda j, a: at.put(a, rest(a, j) * _WHOLE.get(inverses, j), i, j), a)
            pivot = store(jnp.sqrt(rest(a, i)))
            return at.put(a, pivot, i, i), _WHOLE.put(inverses, 1 / pivot, i)

        return _loop(0, dim, row, carry)

    return _everywhere(batch, factorize, (store(matrix), jnp.zeros((dim, lanes), matrix.dtype)))[0]


def cholesky_cotangent(factor: Matrix, cotangent: Matrix) -> Matrix:
    """The symmetric S for which 2 S L is the `cotangent` on and below the diagonal."""
    *batch, dim, _, _ = cotangent.shape
    factor = store(factor)

    def column(at: _Place, turn: Array, s: Matrix) -> Matrix:
        j = dim - 1 - turn

        # The diagonal entry comes last, since it meets the rest of its own row.
        def entry(turn: Array, s: Matrix) -> Matrix:
            i = dim - 1 - turn
            rest = _less(
                0.5 * at.get(s, i, j), j + 1, dim, lambda k: at.get(s, i, k) * at.get(factor, k, j)
            )
            found = store(rest / at.get(factor, j, j))
            return at.put(at.put(s, found, i, j), found, j, i)

        return _loop(0, dim - j, entry, s)

    return _everywhere(
        batch, lambda at, s: _loop(0, dim, functools.partial(column, at), s), store(cotangent)
    )


def _substitute(factor: Matrix, pivots: Vector, x: Vector, transpose: bool) -> Vector:
    *batch, dim, _ = x.shape
    factor = store(lax.broadcast_to_rank(factor, x.ndim + 1))
    pivots = store(lax.broadcast_to_rank(pivots, x.ndim))

    def entry(at: _Place, turn: Array, x: Vector) -> Vector:
        i = dim - 1 - turn if transpose else turn

        def term(k: Array) -> Entry:
            return at.get(factor, *((k, i) if transpose else (i, k))) * at.get(x, k)

        rest = _less(at.get(x, i), i + 1 if transpose else 0, dim if transpose else i, term)
        return at.put(x, rest / at.get(pivots, i), i)

    return _everywhere(
        batch, lambda at, x: _loop(0, dim, functools.partial(entry, at), x), store(x)
    )


def solve(factor: Matrix, pivots: Vector, x: Vector, transpose: bool, whole: Matrix) -> Vector:
    """L⁻¹ x or L⁻ᵀ x. Values read `factor` below its diagonal only; derivatives, the `whole` L."""
    whole = whole.swapaxes(-2, -3) if transpose else whole
    return lax.custom_linear_solve(
        functools.partial(matvec, whole),
        jnp.broadcast_to(x, jnp.broadcast_shapes(x.shape, factor.shape[:-2] + factor.shape[-1:])),
        lambda _, x: _substitute(factor, pivots, x, transpose),
        lambda _, x: _substitute(factor, pivots, x, not transpose),
    )


def _divide(factor: Matrix, pivots: Vector, x: Matrix, transpose: bool) -> Matrix:
    """The lower triangle of L⁻¹ X or L⁻ᵀ X, with zeros above it. X is lower triangular."""
    *batch, dim, _, _ = x.shape
    factor, pivots = store(factor), store(pivots)

    def row(at: _Place, turn: Array, x: Matrix) -> Matrix:
        i = dim - 1 - turn if transpose else turn

        def entry(j: Array, x: Matrix) -> Matrix:
            def term(k: Array) -> Entry:
                return at.get(factor, *((k, i) if transpose else (i, k))) * at.get(x, k, j)

            rest = _less(at.get(x, i, j), i + 1 if transpose else j, dim if transpose else i, term)
            return at.put(x, rest / at.get(pivots, i), i, j)

        return _loop(0, i + 1, entry, x)

    first = store(jnp.where(offsets(x) >= 0, x, 0))
    return _everywhere(batch, lambda at, x: _loop(0, dim, functools.partial(row, at), x), first)


def divide(factor: Matrix, pivots: Vector, x: Matrix, whole: Matrix) -> Matrix:
    """`solve` for the columns of a lower triangular matrix, in a third of the work."""
    return lax.custom_linear_solve(
        functools.partial(matmul, whole),
        jnp.broadcast_to(x, jnp.broadcast_shapes(x.shape, factor.shape)),
        lambda _, x: _divide(factor, pivots, x, False),
        lambda _, x: _divide(factor, pivots, x, True),
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def square(triangle: Matrix, transpose: bool) -> Matrix:
    """L Lᵀ or Lᵀ L, in a sixth of the work of a product."""
    *batch, dim, _, lanes = triangle.shape
    triangle, zero = store(triangle), jnp.zeros(lanes, triangle.dtype)

    def row(at: _Place, i: Array, result: Matrix) -> Matrix:
        def entry(j: Array, result: Matrix) -> Matrix:
            def add(k: Array, total: Entry) -> Entry:
                a, b = (at.get(triangle, *((k, r) if transpose else (r, k))) for r in (i, j))
                return total + a * b

            found = _loop(i if transpose else 0, dim if transpose else j + 1, add, zero)
            return at.put(at.put(result, found, i, j), found, j, i)

        return _loop(0, i + 1, entry, result)

    first = jnp.zeros_like(triangle)
    return _everywhere(batch, lambda at, x: _loop(0, dim, functools.partial(row, at), x), first)


@square.defjvp
def _square_jvp(transpose: bool, primals: tuple, tangents: tuple) -> tuple:
    (triangle,), (moved,) = primals, tangents
    other = triangle.swapaxes(-2, -3)
    half = matmul(other, moved) if transpose else matmul(moved, other)
    return square(triangle, transpose), half + half.swapaxes(-2, -3)


def triangularize(matrix: Matrix) -> Matrix:
    """The factor of A Aᵀ at full rank, by modified Gram-Schmidt."""
    *batch, dim, columns, lanes = matrix.shape
    zero = jnp.zeros(lanes, matrix.dtype)

    def column(at: _Place, j: Array, carry: tuple[Matrix, Matrix]) -> tuple[Matrix, Matrix]:
        def product(a: Matrix, i: Array, x: Vector) -> Entry:
            return _loop(
                0, columns, lambda k, total: total + at.get(a, i, k) * _WHOLE.get(x, k), zero
            )

        a, factor = carry
        own = store(at.get(a, j))
        pivot = store(jnp.sqrt(product(a, j, own)))
        unit = store(own / pivot[None])

        def entry(i: Array, carry: tuple[Matrix, Matrix]) -> tuple[Matrix, Matrix]:
            a, factor = carry
            found = product(a, i, unit)
            return at.put(a, at.get(a, i) - found[None] * unit, i), at.put(factor, found, i, j)

        return _loop(j + 1, dim, entry, (a, at.put(factor, pivot, j, j)))

    first = store(matrix), jnp.zeros((*batch, dim, dim, lanes), matrix.dtype)
    return _everywhere(batch, lambda at, x: _loop(0, dim, functools.partial(column, at), x), first)[
        1
    ]


def _reflect(at: _Place, a: Matrix, i: Array, kept: Array, cleared: Array) -> Matrix:
    """Mixes two columns from row i down, as if to make the second start with a zero."""
    x, y = at.get(a, i, kept), at.get(a, i, cleared)
    length = store(jnp.sqrt(x * x + y * y))
    is_empty = length == 0
    cosine, sine = (
        store(jnp.where(is_empty, 1, x / length)),
        store(jnp.where(is_empty, 0, y / length)),
    )

    def row(r: Array, a: Matrix) -> Matrix:
        x, y = at.get(a, r, kept), at.get(a, r, cleared)
        mixed, rest = lax.optimization_barrier((cosine * x + sine * y, sine * x - cosine * y))
        return at.put(at.put(a, mixed, r, kept), rest, r, cleared)

    return _loop(i + 1, a.shape[-3], row, at.put(a, length, i, kept))


def by_pairs(matrix: Matrix, pairs: Sequence[tuple[int, int, int]]) -> Matrix:
    """The triangle that is left by one reflection for each (row, kept column, cleared column)."""
    *batch, dim, _, _ = matrix.shape
    table = jnp.asarray(pairs, np.int32)

    def sweep(at: _Place, a: Matrix) -> Matrix:
        def step(turn: Array, a: Matrix) -> Matrix:
            return _reflect(at, a, *(_WHOLE.get(table, turn, i) for i in range(3)))

        return _loop(0, len(pairs), step, a)

    square = (_everywhere(batch, sweep, store(matrix)) if pairs else matrix)[..., :dim, :]
    return jnp.where(offsets(square) >= 0, square, 0)
