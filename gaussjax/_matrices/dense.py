"""A matrix with no structure, held as its Cholesky factor."""

from typing import final

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from .._batch import assemble, become
from .._checks import Faults, checked, not_finite
from .._indices import Selection
from .._inputs import Shape, Values, as_arrays, check_square, common_dtype
from .._linalg import densities, factors, gram
from .base import AbstractMatrix, Mask, Scalar, Square, Vector


@final
class Dense(AbstractMatrix):
    """Any symmetric positive definite matrix, of shape `(..., d, d)`.

    It is factorised once, as L Lᵀ. The leaf `packed` holds L below the diagonal and
    log L on it, so every finite value of it is a valid matrix.

    >>> gj.Dense([[4.0, 2.0], [2.0, 2.0]]).root()
    Array([[2., 0.],
           [1., 1.]], dtype=float32)
    """

    packed: Square

    def __init__(self, matrix: Values):
        become(self, from_entries(matrix, "matrix"))

    @property
    def dim(self) -> int:
        return self.packed.shape[-1]

    @property
    def batch_shape(self) -> Shape:
        return self.packed.shape[:-2]

    @property
    def is_valid(self) -> Bool[Array, "*batch"]:
        return factors.zero_if_sound(lax.stop_gradient(self.packed)) == 0

    def log_determinant(self) -> Scalar:
        return factors.log_determinant(self.packed)

    def apply_root(self, x: Vector, *, transpose: bool = False, inverse: bool = False) -> Vector:
        return factors.apply_factor(self.packed, x, transpose=transpose, inverse=inverse)

    def root(self, *, inverse: bool = False) -> Square:
        return factors.root(self.packed, inverse=inverse)

    def as_array(self, *, inverse: bool = False) -> Square:
        return factors.expand(self.packed, inverse=inverse)

    def main_diagonal(self, *, inverse: bool = False) -> Vector:
        return factors.main_diagonal(self.packed, inverse=inverse)

    def matvec(self, x: Vector, *, inverse: bool = False) -> Vector:
        return factors.apply_matrix(self.packed, x, inverse=inverse)

    def inverse_form(self, x: Vector, origin: Vector, *, with_determinant: bool = False) -> Scalar:
        return densities.inverse_form(self.packed, x, origin, with_determinant=with_determinant)

    def completed_square(
        self, x: Vector, linear: Vector, *, with_determinant: bool = False
    ) -> Scalar:
        return densities.completed_square(self.packed, x, linear, with_determinant=with_determinant)

    def to_dense(self) -> "Dense":
        return self

    def inverse(self) -> "Dense":
        return from_root(self.root(inverse=True))

    def masked(self, mask: Mask, *, inverse: bool = False) -> "Dense":
        return from_packed(gram.masked((self.inverse() if inverse else self).packed, mask))

    def submatrix(self, kept: Selection) -> "Dense":
        if kept.static is None:
            return from_root(kept.take(self.root(), axis=-2))
        return from_packed(factors.reorder(self.packed, rows=kept.static))

    def apply_block(self, rows: Selection, columns: Selection, x: Vector) -> Vector:
        if rows.static is None:
            return super().apply_block(rows, columns, x)
        return factors.apply_block(self.packed, x, rows=rows.static, columns=columns.static)

    def eliminate(self, dropped: Selection, kept: Selection, x: Vector) -> tuple["Dense", Vector]:
        order, packed = dropped.then(kept), self.packed
        if order.static is None:
            packed = self.submatrix(order).packed
        rows = order.static or range(len(order))
        rest, gain = factors.eliminate(packed, rows=rows, count=len(dropped))
        shift = factors.matvec(gain, x)
        return from_packed(rest), shift


def from_packed(packed: Square) -> Dense:
    return assemble(Dense, packed=packed)


def from_root(root: Float[Array, "*batch dim columns"]) -> Dense:
    """A Aᵀ, for an A that is known to have full row rank."""
    return from_packed(factors.triangularize(root))


def from_rounded_root(packed: Square, noise: Vector) -> Dense:
    """The factor, or NaN if errors of size `noise` in its rows could explain a pivot."""
    return from_packed(factors.unless_rank_is_lost(packed, noise))


def asymmetry_tolerance(matrix: Array) -> float:
    """How far mirrored entries may differ, in units of correlation.

    Half the digits, since an inverse computed by LU is about that symmetric.
    """
    own, working = (float(jnp.finfo(dtype).eps) for dtype in (matrix.dtype, common_dtype(matrix)))
    return max(working**0.5, 4 * own)


def entry_faults(matrix: Square, name: str, tolerance: float) -> dict[str, Array]:
    symmetric = factors.symmetrize(matrix, tolerance=tolerance)
    return {
        **not_finite(matrix, name, 2),
        f"{name} is not symmetric. If it is a Cholesky factor, use "
        "Gaussian.from_cholesky; if it has drifted, pass (A + Aᵀ)/2.": (
            jnp.isnan(symmetric).any((-2, -1))
        ),
    }


def from_entries(matrix: Values, name: str) -> Dense:
    (matrix,) = as_arrays(**{name: matrix})
    check_square(matrix, name)
    return _factorize(matrix, name=name, tolerance=asymmetry_tolerance(matrix))


@checked
def _factorize(matrix: Square, *, name: str, tolerance: float) -> tuple[Dense, Faults]:
    result = from_packed(factors.cholesky(matrix, tolerance))
    return result, lambda: {
        **entry_faults(matrix, name, tolerance),
        f"{name} is not positive definite, or is singular to within {matrix.dtype} "
        "rounding. Add to its diagonal, or use float64. A semidefinite covariance needs "
        "allow_singular=True, or the type Singular.": ~result.is_valid,
    }


@checked
def from_cholesky(factor: Square) -> tuple[Dense, Faults]:
    check_square(factor, "factor")
    return from_packed(factors.pack_given(factor)), lambda: {
        **not_finite(factor, "factor", 2),
        "factor is not lower triangular. Transpose an upper factor, take jnp.tril of a "
        "free parameter, or pass a covariance to Gaussian(mean, covariance).": (
            (jnp.triu(factor, 1) != 0).any((-2, -1))
        ),
        "factor has a zero on its diagonal, so the covariance is not positive definite. "
        "Use Singular.from_factor(factor), or the covariance with allow_singular=True.": (
            (jnp.diagonal(factor, axis1=-2, axis2=-1) == 0).any(-1)
        ),
    }
