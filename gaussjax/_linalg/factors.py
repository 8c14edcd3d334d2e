"""Making and using Cholesky factors.

A factor L is held *packed*: L below the diagonal, log L on it, and anything above it.
Every finite array is therefore the factor of a positive definite matrix.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from .backend import Backend, Tensor, average_if_close
from .program import Kernel, kernel
from .tuning import SHORT_SUM

Rows = tuple[int, ...] | range

# A covariance whose correlation matrix has an eigenvalue below this many ulps cannot
# be told from a singular one. A condition number of 1e6 in float32 leaves 8.
_SINGULAR_ULPS = 2.5
_ROUNDING_ULPS = 8


def unpacked(ops: Backend, packed: Tensor) -> Tensor:
    return ops.lower(packed, ops.map(lax.exp, ops.diagonal(packed)))


def squared_norm(x: Tensor) -> Tensor:
    return (x * x).sum(-1)


def short_sum(x: Float[Array, " dim"]) -> Float[Array, ""]:
    """A sum that stays elementwise under `vmap`, where XLA reduces a short axis slowly."""
    return functools.reduce(jnp.add, jnp.unstack(x)) if len(x) <= SHORT_SUM else x.sum()


@kernel(2, sweeps=False)
def _row_lengths(ops: Backend, matrix: Tensor) -> Tensor:
    return ops.map(lax.sqrt, squared_norm(matrix))


def rounding_noise(root: Float[Array, "*batch dim columns"]) -> Float[Array, "*batch dim"]:
    """The error that making and triangularising a root may leave in each of its rows."""
    return _ROUNDING_ULPS * jnp.finfo(root.dtype).eps * _row_lengths(lax.stop_gradient(root))


def inverse_rows(ops: Backend, factor: Tensor) -> Tensor:
    """L⁻ᵀ, a square root of the inverse of L Lᵀ."""
    return ops.divide(factor, ops.identity(factor)).mT


def repacked(ops: Backend, factor: Tensor, health: Tensor | None = None) -> Tensor:
    """Packs L. A member whose `health` is not positive gets NaN on its diagonal."""
    diagonal = ops.diagonal(factor)
    if health is not None:
        flag = ops.map(lambda h: lax.select(h > 0, *_one_and_nan(h)), health)
        diagonal = diagonal * flag[..., None]
    return ops.lower(factor, ops.map(lax.log, diagonal))


def _one_and_nan(like: Array) -> tuple[Array, Array]:
    return lax.full_like(like, 1), lax.full_like(like, jnp.nan)


def _rank_margin(ops: Backend, factor: Tensor, variance: Tensor, tolerance: float) -> Tensor:
    """Not positive if L, with rows divided by √`variance`, has σ_min ≤ `tolerance`.

    A small pivot is not enough to go by, since rounding errors reach it multiplied by
    the regression coefficients. One step of inverse iteration, from a vector that leans
    on the small pivots, bounds σ_min from above: a sound matrix is never refused.
    """
    start = ops.map(lax.sqrt, variance) / ops.diagonal(factor)
    grown = tolerance * ops.solve(factor, start, transpose=True)
    return (start * start - grown * (grown * variance)).sum(-1)


def _slack(ops: Backend, variance: Tensor, tolerance: float) -> Tensor:
    return ops.map(lambda x: lax.sqrt(tolerance * abs(x)), variance)


@kernel(2)
def symmetrize(ops: Backend, matrix: Tensor, *, tolerance: float) -> Tensor:
    """(A + Aᵀ)/2, with NaN where the two differ by over `tolerance` in correlation."""
    return ops.symmetrize(matrix, _slack(ops, ops.diagonal(matrix), tolerance))


def symmetrize_indefinite(
    matrix: Float[Array, "*batch dim dim"], tolerance: float
) -> Float[Array, "*batch dim dim"]:
    """`symmetrize` where the diagonal may vanish, so each row's largest entry sets the scale."""
    scale = jnp.sqrt(tolerance * abs(lax.stop_gradient(matrix)).max(-1))
    return average_if_close(matrix, matrix.mT, scale[..., :, None] * scale[..., None, :])


def _checked_cholesky(
    ops: Backend, matrix: Tensor, *, asymmetry: float | None, eps: float
) -> Tensor:
    variance = ops.diagonal(matrix)
    if asymmetry is None:
        factor = ops.cholesky(matrix)
    else:
        factor = ops.symmetric_cholesky(matrix, _slack(ops, variance, asymmetry))
    margin = _rank_margin(ops, factor, variance, (_SINGULAR_ULPS * eps) ** 0.5)
    return repacked(ops, factor, margin)


_alone = kernel(2, is_light=True, is_given=True)(_checked_cholesky)
_beside_tangent = _alone.hinted(is_split=True)


@kernel(2, 2, is_light=True, has_light_tangent=True)
def cholesky_tangent(ops: Backend, packed: Tensor, tangent: Tensor) -> Tensor:
    factor = unpacked(ops, packed)
    moved = ops.cholesky_tangent(factor, tangent)
    return ops.lower(moved, ops.diagonal(moved) / ops.diagonal(factor))


_given_tangent = cholesky_tangent.hinted(is_given=True)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 2))
def _cholesky(method: Kernel, matrix: Array, asymmetry: float | None) -> Array:
    return method(matrix, asymmetry=asymmetry, eps=float(jnp.finfo(matrix.dtype).eps))


@_cholesky.defjvp
def _cholesky_jvp(
    method: Kernel, asymmetry: float | None, primals: tuple, tangents: tuple
) -> tuple:
    packed = _cholesky(_beside_tangent, *primals, asymmetry)
    return packed, _given_tangent(packed, *tangents)


def cholesky(
    matrix: Float[Array, "*batch dim dim"], asymmetry: float | None
) -> Float[Array, "*batch dim dim"]:
    """The packed factor; NaN if the matrix is not symmetric and positive definite.

    `asymmetry` is None for a matrix that is symmetric by construction.
    """
    return _cholesky(_alone, matrix, asymmetry)


def _flaw(entry: Array, is_above: Array) -> Array:
    return jnp.where(is_above != 0, abs(entry), zero_or_nan(entry))


@kernel(2)
def pack(ops: Backend, factor: Tensor) -> Tensor:
    """Packs L, negating columns with a negative diagonal; NaN unless L is a factor."""
    signs, identity = ops.map(lax.sign, ops.diagonal(factor)), ops.identity(factor)
    above = ops.lower(1.0 - identity, ops.zeros_like(ops.diagonal(identity))).mT
    flaws = ops.map(_flaw, factor, above).sum(-1).sum(-1)
    regular = ops.map(lax.abs, signs).sum(-1) - (factor.shape[-1] - 1.0)
    health = regular - ops.map(lax.sign, flaws)
    return repacked(ops, factor * signs[..., None, :], health)


pack_given = pack.hinted(is_given=True)


def zero_or_nan(x: Array) -> Array:
    """0, or NaN in place of NaN and ∞. Added to a result, it passes a flaw on."""
    return 0 * lax.stop_gradient(x)


@kernel(1, is_light=True)
def zero_if_finite(ops: Backend, x: Tensor) -> Tensor:
    """NaN if the vector holds NaN or ∞. A sum is faster than a reduction of booleans."""
    return ops.map(zero_or_nan, x).sum(-1)


@kernel(2, is_light=True)
def zero_if_sound(ops: Backend, packed: Tensor) -> Tensor:
    """NaN if the factor holds NaN or ∞."""
    return zero_if_finite.formula(ops, ops.lower(packed, ops.diagonal(packed))).sum(-1)


def all_finite(x: Float[Array, "*batch dim"]) -> Bool[Array, "*batch"]:
    return zero_if_finite(lax.stop_gradient(x)) == 0


@kernel(2)
def root(ops: Backend, packed: Tensor, *, inverse: bool) -> Tensor:
    """L, or L⁻ᵀ."""
    factor = unpacked(ops, packed)
    return inverse_rows(ops, factor) if inverse else factor


@kernel(2, is_cubic=True, is_short=True)
def expand(ops: Backend, packed: Tensor, *, inverse: bool) -> Tensor:
    """L Lᵀ, or its inverse."""
    factor = unpacked(ops, packed)
    return ops.square(ops.divide(factor, ops.identity(factor)) if inverse else factor, inverse)


@kernel(2)
def main_diagonal(ops: Backend, packed: Tensor, *, inverse: bool) -> Tensor:
    """The diagonal of `expand`."""
    return squared_norm(root.formula(ops, packed, inverse=inverse))


def _inverse_length(square: Array) -> Array:
    # The derivative of `rsqrt` would leave the range of floats long before its value.
    return 1 / lax.sqrt(jnp.where(square == 0, 1, square))


def _scaled(entry: Array, a: Array, b: Array) -> Array:
    """One factor at a time, as a b may underflow, and in an order that keeps the symmetry."""
    return entry * jnp.where(a > b, a, b) * jnp.where(a > b, b, a)


def _one_on_diagonal(entry: Array, identity: Array) -> Array:
    # A zero loses its sign too.
    return jnp.where((identity != 0) | (entry == 0), identity, entry)


@kernel(2, is_cubic=True)
def correlation(ops: Backend, matrix: Tensor, *, sign: float) -> Tensor:
    """±Mᵢⱼ / √(MᵢᵢMⱼⱼ), with 1 on the diagonal and 0 beside a zero there."""
    scale = ops.map(_inverse_length, ops.diagonal(matrix))
    cosines = sign * ops.map(_scaled, matrix, scale[..., :, None], scale[..., None, :])
    return ops.map(_one_on_diagonal, cosines, ops.identity(matrix))


@kernel(1, 1, is_light=True)
def dot(ops: Backend, x: Tensor, y: Tensor) -> Tensor:
    """xᵀy, where XLA would reduce a short axis slowly."""
    return (x * y).sum(-1)


@kernel(2, is_light=True, has_light_tangent=True, sweeps=False)
def log_determinant(ops: Backend, packed: Tensor) -> Tensor:
    """log det L Lᵀ."""
    return 2.0 * ops.diagonal(packed).sum(-1)


@kernel(2, 1, unroll_shared=False, is_light=True)
def apply_factor(
    ops: Backend, packed: Tensor, x: Tensor, *, transpose: bool, inverse: bool
) -> Tensor:
    """L x, Lᵀ x, L⁻¹ x or L⁻ᵀ x."""
    factor = unpacked(ops, packed)
    if inverse:
        return ops.solve(factor, x, transpose)
    return ops.vecmat(x, factor) if transpose else ops.matvec(factor, x)


def solve_rows(
    packed: Float[Array, "*#batch dim dim"],
    rows: Float[Array, "*#batch rows dim"],
    transpose: bool = False,
) -> Float[Array, "*batch rows dim"]:
    """L⁻¹ x, or L⁻ᵀ x, for each row x."""
    return apply_factor(packed[..., None, :, :], rows, transpose=transpose, inverse=True)


@kernel(2, 1, unroll_shared=False, is_light=True)
def apply_matrix(ops: Backend, packed: Tensor, x: Tensor, *, inverse: bool) -> Tensor:
    """L Lᵀ x, or (L Lᵀ)⁻¹ x."""
    apply = functools.partial(apply_factor.formula, ops, packed, inverse=inverse)
    return apply(apply(x, transpose=not inverse), transpose=inverse)


@kernel(2, 1, unroll_shared=False, sweeps=False)
def matvec(ops: Backend, matrix: Tensor, x: Tensor) -> Tensor:
    """A x, without copying an A that several vectors share."""
    return ops.matvec(matrix, x)


# For a matrix that no unrolled kernel has made, with which it could have fused.
plain_matvec = matvec.hinted(unrolls=False)


@kernel(2, is_cubic=True)
def triangularize(ops: Backend, matrix: Tensor) -> Tensor:
    """The packed factor of A Aᵀ, for a wide A of full rank."""
    return repacked(ops, ops.triangularize(matrix))


@kernel(2, 1, is_cubic=True)
def triangularize_weighted(ops: Backend, matrix: Tensor, weights: Tensor) -> Tensor:
    """The packed factor of A diag(w) Aᵀ."""
    return repacked(ops, ops.triangularize(matrix, weights))


@kernel(2, 2, is_cubic=True)
def extend(ops: Backend, packed: Tensor, columns: Tensor) -> Tensor:
    """The packed factor of L Lᵀ + X Xᵀ, in which a large X does not swamp L."""
    return repacked(ops, ops.extend(unpacked(ops, packed), columns))


@kernel(2, 2, is_cubic=True)
def merge(ops: Backend, first: Tensor, second: Tensor) -> Tensor:
    """The packed factor of the sum of two matrices, from their packed factors."""
    return repacked(ops, ops.merge(unpacked(ops, first), unpacked(ops, second)))


@kernel(2, 2, is_cubic=True)
def compose(ops: Backend, left: Tensor, right: Tensor) -> Tensor:
    """The product of two factors, packed."""
    product = ops.vecmat(unpacked(ops, left), unpacked(ops, right)[..., None, :, :])
    return ops.lower(product, ops.diagonal(left) + ops.diagonal(right))


@kernel(2, 1)
def _margin(ops: Backend, packed: Tensor, variance: Tensor, *, tolerance: float) -> Tensor:
    return _rank_margin(ops, unpacked(ops, packed), variance, tolerance)


def has_full_rank(
    packed: Float[Array, "*batch dim dim"], noise: Float[Array, "*batch dim"]
) -> Bool[Array, "*batch"]:
    """Whether errors of size `noise` in the rows of L cannot account for a pivot."""
    eps = float(jnp.finfo(noise.dtype).eps)
    return _margin(*lax.stop_gradient((packed, (noise / eps) ** 2)), tolerance=eps) > 0


def unless_rank_is_lost(
    packed: Float[Array, "*batch dim dim"], noise: Float[Array, "*batch dim"]
) -> Float[Array, "*batch dim dim"]:
    """The factor if it `has_full_rank`, and NaN if not."""
    flag = jnp.where(has_full_rank(packed, noise), 1.0, jnp.nan).astype(packed.dtype)
    return scale_matrix(packed, flag)


@kernel(2, 1, unroll_shared=False)
def apply_block(ops: Backend, packed: Tensor, x: Tensor, *, rows: Rows, columns: Rows) -> Tensor:
    """The block of L Lᵀ on `rows` and `columns`, times x."""
    factor = unpacked(ops, packed)
    half = ops.vecmat(x, factor[..., np.asarray(columns), :])
    return ops.matvec(factor[..., np.asarray(rows), :], half)


@kernel(2, 0)
def scale_matrix(ops: Backend, matrix: Tensor, factor: Tensor) -> Tensor:
    return matrix * factor[..., None, None]


scale_result = scale_matrix.hinted(is_final=True)


@kernel(1, 0, is_final=True, is_light=True)
def scale_vector(ops: Backend, x: Tensor, factor: Tensor) -> Tensor:
    return x * factor[..., None]


@kernel(1)
def take(ops: Backend, x: Tensor, *, rows: Rows) -> Tensor:
    return x[..., np.asarray(rows)]


@kernel(2, is_cubic=True, is_short=True)
def reorder(ops: Backend, packed: Tensor, *, rows: Rows) -> Tensor:
    """The packed factor of the submatrix on `rows`, in their order."""
    if rows == range(len(rows)):
        return packed[..., : len(rows), : len(rows)]
    return repacked(ops, ops.reorder(unpacked(ops, packed), rows))


@kernel(2, is_cubic=True, is_short=True)
def eliminate(ops: Backend, packed: Tensor, *, rows: Rows, count: int) -> tuple[Tensor, Tensor]:
    """The packed factor of C − B A⁻¹ Bᵀ, and B A⁻¹.

    In the order `rows`, L Lᵀ is [[A, Bᵀ], [B, C]], and A has `count` rows.
    """
    factor = unpacked(ops, packed)
    factor = factor if rows == range(len(rows)) else ops.reorder(factor, rows)
    head, below = factor[..., None, :count, :count], factor[..., count:, :count]
    return repacked(ops, factor[..., count:, count:]), ops.solve(head, below, transpose=True)
