"""The textbook loops over a matrix's entries, where an entry is one vector over the lanes.

At these sizes a LAPACK call for each member would be mostly overhead.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from .backend import average_if_close
from .contraction import Matrix, Vector, matmul, matvec, offsets, store
from .fusion import as_one
from .nests import WHOLE, Index, Place, everywhere, less, loop, total
from .underflow import lift

Entry = Float[Array, " #lanes"]
# A row, and two columns to mix so that the second has a zero there.
Pair = tuple[int, int, int]


def cholesky(matrix: Matrix, scale: Vector | None = None) -> Matrix:
    """The factor on and below the diagonal, with anything above it.

    Given a `scale`, it symmetrises each entry as it gets there, which spares a pass and a copy.
    """
    *batch, dim, _, lanes = matrix.shape

    def row(at: Place, i: Array, carry: tuple[Matrix, Vector]) -> tuple[Matrix, Vector]:
        def rest(a: Matrix, j: Array) -> Entry:
            entry = at.get(a, i, j)
            if scale is not None:
                entry = average_if_close(
                    entry, at.get(a, j, i), at.get(scale, i) * at.get(scale, j)
                )
            return less(entry, 0, j, lambda k: at.get(a, i, k) * at.get(a, j, k))

        a, inverses = carry
        a = loop(0, i, lambda j, a: at.put(a, rest(a, j) * WHOLE.get(inverses, j), i, j), a)
        pivot = store(jnp.sqrt(rest(a, i)))
        return at.put(a, pivot, i, i), WHOLE.put(inverses, 1 / pivot, i)

    return everywhere(batch, dim, row, (store(matrix), jnp.zeros((dim, lanes), matrix.dtype)))[0]


def cholesky_cotangent(factor: Matrix, cotangent: Matrix) -> Matrix:
    """The symmetric S for which 2 S L is the `cotangent` on and below the diagonal."""
    *batch, dim, _, _ = cotangent.shape
    factor = store(factor)

    def column(at: Place, turn: Array, s: Matrix) -> Matrix:
        j = dim - 1 - turn

        # The diagonal entry comes last, since it meets the rest of its own row.
        def entry(turn: Array, s: Matrix) -> Matrix:
            i = dim - 1 - turn
            wanted = 0.5 * at.get(s, i, j)
            rest = less(wanted, j + 1, dim, lambda k: at.get(s, i, k) * at.get(factor, k, j))
            found = store(rest / at.get(factor, j, j))
            return at.put(at.put(s, found, i, j), found, j, i)

        return loop(0, dim - j, entry, s)

    return everywhere(batch, dim, column, store(cotangent))


def _found(
    at: Place, factor: Matrix, pivots: Vector, x: Array, index: tuple, first: Index, transpose: bool
) -> Array:
    """Solves for one entry of x, whose column is zero above its `first` row."""
    i, *column = index

    def term(k: Array) -> Entry:
        return at.get(factor, *((k, i) if transpose else (i, k))) * at.get(x, k, *column)

    start, stop = (i + 1, factor.shape[-2]) if transpose else (first, i)
    return at.put(x, less(at.get(x, *index), start, stop, term) / at.get(pivots, i), *index)


def _substitute(factor: Matrix, pivots: Vector, x: Vector, transpose: bool) -> Vector:
    *batch, dim, _ = x.shape
    factor = store(lax.broadcast_to_rank(factor, x.ndim + 1))
    pivots = store(lax.broadcast_to_rank(pivots, x.ndim))

    def entry(at: Place, turn: Array, x: Vector) -> Vector:
        return _found(at, factor, pivots, x, (dim - 1 - turn if transpose else turn,), 0, transpose)

    return everywhere(batch, dim, entry, store(x))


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

    def row(at: Place, turn: Array, x: Matrix) -> Matrix:
        i = dim - 1 - turn if transpose else turn
        return loop(0, i + 1, lambda j, x: _found(at, factor, pivots, x, (i, j), j, transpose), x)

    first = store(jnp.where(offsets(x) >= 0, x, 0))
    return everywhere(batch, dim, row, first)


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
    *batch, dim, _, _ = triangle.shape
    triangle = store(triangle)

    def row(at: Place, i: Array, result: Matrix) -> Matrix:
        def entry(j: Array, result: Matrix) -> Matrix:
            def term(k: Array) -> Entry:
                a, b = (at.get(triangle, *((k, r) if transpose else (r, k))) for r in (i, j))
                return a * b

            found = total(triangle, i if transpose else 0, dim if transpose else j + 1, term)
            return at.put(at.put(result, found, i, j), found, j, i)

        return loop(0, i + 1, entry, result)

    first = jnp.zeros_like(triangle)
    return everywhere(batch, dim, row, first)


@square.defjvp
def _square_jvp(transpose: bool, primals: tuple, tangents: tuple) -> tuple:
    (triangle,), (moved,) = primals, tangents
    other = triangle.swapaxes(-2, -3)
    half = matmul(other, moved) if transpose else matmul(moved, other)
    return square(triangle, transpose), half + half.swapaxes(-2, -3)


def triangularize(matrix: Matrix, stride: int | None = None) -> Matrix:
    """The factor of A Aᵀ at full rank, by modified Gram-Schmidt.

    With a `stride`, each row has that many more entries before its zeros than the row above.
    """
    *batch, dim, columns, lanes = matrix.shape

    def column(at: Place, j: Array, carry: tuple[Matrix, Matrix]) -> tuple[Matrix, Matrix]:
        (a, factor), width = carry, columns if stride is None else stride * (j + 1)
        scale = store(lift(total(a, 0, width, lambda k: at.get(a, j, k) ** 2)))
        length = store(jnp.sqrt(total(a, 0, width, lambda k: (at.get(a, j, k) * scale) ** 2)))
        a = loop(0, width, lambda k, a: at.put(a, at.get(a, j, k) * scale / length, j, k), a)

        def entry(i: Array, carry: tuple[Matrix, Matrix]) -> tuple[Matrix, Matrix]:
            a, factor = carry
            found = total(a, 0, width, lambda k: at.get(a, i, k) * at.get(a, j, k))

            def take_out(k: Array, a: Matrix) -> Matrix:
                return at.put(a, store(at.get(a, i, k) - found * at.get(a, j, k)), i, k)

            return loop(0, width, take_out, a), at.put(factor, found, i, j)

        return loop(j + 1, dim, entry, (a, at.put(factor, length / scale, j, j)))

    first = store(matrix), jnp.zeros((*batch, dim, dim, lanes), matrix.dtype)
    return everywhere(batch, dim, column, first)[1]


def _plan(pattern: np.ndarray, pairs: Sequence[Pair]) -> tuple[Array, Array]:
    """Each pair with its span of one list, which holds the later rows that are not zero there."""
    pattern, steps, rows = pattern.copy(), [], [0]
    for i, *columns in pairs:
        mixed = i + 1 + np.flatnonzero(pattern[i + 1 :, columns].any(1))
        pattern[np.ix_(mixed, columns)] = True
        steps.append((i, *columns, len(rows), len(rows) + len(mixed)))
        rows.extend(mixed)
    return jnp.asarray(np.array(steps, np.int32)), jnp.asarray(np.array(rows, np.int32))


def by_pairs(matrix: Matrix, pattern: np.ndarray, pairs: Sequence[Pair]) -> Matrix:
    """The triangle that one reflection for each pair leaves. Off the `pattern` all are zeros."""
    *batch, dim, _, _ = matrix.shape
    steps, rows = _plan(pattern, pairs)

    def reflect(at: Place, turn: Array, a: Matrix) -> Matrix:
        i, kept, cleared, start, stop = (WHOLE.get(steps, turn, k) for k in range(5))
        x, y = at.get(a, i, kept), at.get(a, i, cleared)
        scale = store(lift(x * x + y * y))
        x, y = x * scale, y * scale
        length = store(jnp.sqrt(x * x + y * y))
        cosine = store(jnp.where(length == 0, 1, x / length))
        sine = store(jnp.where(length == 0, 0, y / length))

        def mix(k: Array, a: Matrix) -> Matrix:
            r = WHOLE.get(rows, k)
            x, y = at.get(a, r, kept), at.get(a, r, cleared)
            mixed, rest = lax.optimization_barrier((cosine * x + sine * y, sine * x - cosine * y))
            return at.put(at.put(a, mixed, r, kept), rest, r, cleared)

        return loop(start, stop, mix, at.put(a, length / scale, i, kept))

    def step(at: Place, turn: Array, a: Matrix) -> Matrix:
        return as_one(functools.partial(reflect, at))(turn, a)

    if pairs:
        matrix = everywhere(batch, len(pairs), step, store(matrix))
    left = matrix[..., :dim, :]
    return jnp.where(offsets(left) >= 0, left, 0)
