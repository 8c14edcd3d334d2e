"""Factors of matrices whose rank is known only at run time.

A *reduced* factor F is square. Some coordinates are *free*, and determine the others.
On the free rows and columns F is a Cholesky factor, and its other columns are zero.
Which are free is a discrete choice; given that, F is a smooth function of F Fᵀ.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from . import decompositions, factors, gram
from .library import matmul

Vector = Float[Array, "*#batch dim"]
Square = Float[Array, "*#batch dim dim"]
Wide = Float[Array, "*#batch dim columns"]


def free_coordinates(factor: Square) -> Bool[Array, "*batch dim"]:
    return jnp.diagonal(factor, axis1=-2, axis2=-1) != 0


def _on_diagonal(flags: Bool[Array, "*batch dim"], like: Array) -> Square:
    identity = lax.broadcast_to_rank(jnp.eye(flags.shape[-1], dtype=bool), flags.ndim + 1)
    return (identity & flags[..., None]).astype(like.dtype)


def _primal_zero(x: Array, where: Array) -> Array:
    """Clears rounding error from a value, whose derivative may still be real."""
    return x - lax.stop_gradient(jnp.where(where, x, 0))


@functools.partial(jnp.vectorize, signature="(d,k),(),(d),(),()->(d)")
def _choose_free(
    rows: Array, floor: Array, stage: Array, least_rank: Array, most_rank: Array
) -> Array:
    """Pivoted Gram-Schmidt on rows that each carry an error of length `floor`."""

    def candidates(rest: Array, free: Array) -> tuple[Array, Array]:
        squares = factors.squared_norm(rest)
        real = ~free & (squares > (1 + free.sum()).astype(rows.dtype) * floor**2)
        real &= free.sum() < most_rank
        first = real & (stage == jnp.where(real, stage, len(stage)).min())
        forced = ~free & (free.sum() < least_rank)
        return jnp.where(real.any(), first, forced), squares

    def step(state: tuple[Array, Array]) -> tuple[Array, Array]:
        rest, free = state
        allowed, squares = candidates(rest, free)
        # The first that is large enough, not the largest, so that ties do not matter.
        pivot = jnp.argmax(allowed & (squares >= 0.4 * jnp.where(allowed, squares, 0).max()))
        weights = (rest * rest[pivot]).sum(-1) / jnp.where(squares[pivot] > 0, squares[pivot], 1)
        return rest - weights[:, None] * rest[pivot], free.at[pivot].set(True)

    start = jnp.where(jnp.isfinite(rows), rows, 0), jnp.zeros_like(rows[:, 0], bool)
    return lax.while_loop(lambda state: candidates(*state)[0].any(), step, start)[1]


def row_rank(matrix: Wide) -> Int[Array, "*batch"]:
    """The number of rows that are independent beyond rounding."""
    noise, eps = factors.rounding_noise(matrix), jnp.finfo(matrix.dtype).eps
    rows = lax.stop_gradient(matrix) / jnp.where(noise > 0, noise / eps, 1)[..., None]
    return _choose_free(rows, eps, jnp.zeros(matrix.shape[-2], int), 0, matrix.shape[-1]).sum(-1)


def reduce(
    root: Wide,
    noise: Vector,
    weights: Float[Array, "*#batch columns"] | None = None,
    *,
    stage: Int[Array, "*#batch dim"] | None = None,
    least_rank: Int[Array, "*#batch"] | int = 0,
    most_rank: Int[Array, "*#batch"] | int | None = None,
) -> Square:
    """The reduced factor of A diag(w) Aᵀ, where row i of A has an error of `noise[i]`.

    Coordinates of a lower `stage` are made free first. What is known to be there is
    kept however small it is, up to `least_rank`. What a small pivot has magnified out of
    rounding is dropped however large it is, beyond `most_rank`.
    """
    dim, eps = root.shape[-2], jnp.finfo(root.dtype).eps
    weights = jnp.ones(root.shape[-1:], root.dtype) if weights is None else weights
    scale = lax.stop_gradient(jnp.where(noise > 0, noise / eps, 1))[..., None]
    rows = root / scale
    seen = lax.stop_gradient(rows * jnp.sqrt(weights)[..., None, :])
    stage = jnp.zeros(dim, int) if stage is None else stage
    free = _choose_free(seen, eps, stage, least_rank, dim if most_rank is None else most_rank)
    rows = _primal_zero(rows, (~free & (factors.squared_norm(seen) <= eps**2))[..., None])

    # With the free rows first, an independent part added to each of the others makes
    # the matrix regular, and leaves the free columns of its factor as they were.
    order = jnp.argsort(~free, stable=True)
    padded = jnp.concatenate([rows, _on_diagonal(~free, rows)], -1)
    weights = jnp.concatenate([weights, jnp.ones((*weights.shape[:-1], dim), rows.dtype)], -1)
    packed = factors.triangularize_weighted(
        jnp.take_along_axis(padded, order[..., None], -2), weights
    )
    back = jnp.argsort(order)
    factor = jnp.take_along_axis(factors.root(packed, inverse=False), back[..., None], -2)
    factor = jnp.take_along_axis(factor, back[..., None, :], -1)
    finite = jnp.isfinite(seen).all((-2, -1))[..., None, None]
    return jnp.where(free[..., None, :], factor, 0) * jnp.where(finite, scale, jnp.nan)


def _spectrum(correlation: Square, rtol: float, is_inexact: bool) -> tuple[Vector, Square]:
    """The eigenvalues, zero within `rtol` of the largest, and the eigenvectors.

    The vectors are NaN if an eigenvalue is negative beyond that and beyond rounding. A
    matrix that `is_inexact` may have lost half its digits, on a scale of at least 1.
    """
    finite = jnp.isfinite(correlation).all((-2, -1))[..., None, None]
    values, vectors = decompositions.eigenvalues(correlation)
    # Entries computed in several steps are off by more than one rounding.
    largest, slack = values[..., -1:], max(rtol, 16 * default_rtol(correlation))
    if is_inexact:
        largest, slack = jnp.maximum(largest, 1), (rtol * correlation.shape[-1]) ** 0.5
    positive = (values[..., :1] >= -slack * largest)[..., None]
    values = jnp.where(values > rtol * largest, values, 0)
    return values, jnp.where(finite & positive, vectors, jnp.nan)


def whitener(matrix: Square) -> Square:
    """A W for which W M Wᵀ is the identity, but with a zero row for each lost direction."""
    variance = lax.stop_gradient(jnp.diagonal(matrix, axis1=-2, axis2=-1))
    scale = jnp.sqrt(jnp.where(variance == 0, 1, variance))[..., None]
    correlation = lax.stop_gradient(matrix) / scale / scale.mT
    values, vectors = _spectrum(correlation, default_rtol(matrix), is_inexact=True)
    fixed = (vectors / scale * jnp.where(values > 0, lax.rsqrt(values), 0)[..., None, :]).mT
    # The directions stay put, and a factor that is now the identity follows the matrix.
    packed = gram.factor_of(matmul(matmul(fixed, matrix), fixed.mT), jnp.zeros_like(fixed))
    rows = factors.solve_rows(packed, fixed.mT)
    return rows.mT * (values > 0)[..., None]


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def spectral_root(correlation: Square, rtol: float, is_inexact: bool) -> Square:
    """A root with a zero column for each eigenvalue that `_spectrum` counts as zero."""
    values, vectors = _spectrum(correlation, rtol, is_inexact)
    is_constant = (correlation == 0).all(-1, keepdims=True)
    return vectors * jnp.where(is_constant, 0, jnp.sqrt(values)[..., None, :])


@spectral_root.defjvp
def _spectral_root_jvp(rtol: float, is_inexact: bool, primals: tuple, tangents: tuple) -> tuple:
    # The tangent of *a* root, not of the eigenvectors, so repeated eigenvalues do no
    # harm. It is exact for `reduce`, which gives the same result for every root.
    root = spectral_root(*primals, rtol, is_inexact)
    unused = _on_diagonal((root == 0).all(-2), root)
    packed = factors.triangularize(jnp.concatenate([root.mT, unused], -1))
    half = factors.root(packed, inverse=True)
    dual = matmul(matmul(root, half), half.mT)
    moved = matmul(tangents[0], dual)
    return root, moved - 0.5 * matmul(root, matmul(dual.mT, moved))


def default_rtol(matrix: Square) -> float:
    return (4 + matrix.shape[-1] ** 0.5) * float(jnp.finfo(matrix.dtype).eps)


def free_factor(factor: Square) -> Square:
    """The packed factor of the free coordinates, with the identity for the others."""
    free = free_coordinates(factor)
    return factors.pack(jnp.tril(factor * free[..., None]) + _on_diagonal(~free, factor))


def log_pseudo_determinant(factor: Square) -> Float[Array, "*batch"]:
    """log det FᵀF on the free columns: the free block's, times the support's stretch."""
    packed, free = free_factor(factor), free_coordinates(factor)
    gain = factors.solve_rows(packed, factor * ~free[..., None], transpose=True)
    identity = _on_diagonal(jnp.ones_like(free), factor)
    stretch = factors.triangularize(jnp.concatenate([gain.mT, identity], -1))
    return factors.log_determinant(packed) + factors.log_determinant(stretch)
