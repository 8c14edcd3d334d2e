"""A diagonal matrix plus one of low rank."""

from typing import final

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from .._batch import aligned, assemble, become, joint_shape, with_last_batch_axis
from .._checks import Faults, checked, not_finite, poison
from .._indices import Selection
from .._inputs import Shape, Values, as_arrays, check_event
from .._linalg import densities, factors, gram, refine
from .._linalg.library import matmul
from .base import AbstractMatrix, Mask, Scalar, Square, Vector
from .dense import Dense, from_packed
from .diagonal import Diagonal
from .elementwise import AbstractElementwise, to_log_scale
from .isotropic import Isotropic

Factor = Float[Array, "*#batch dim rank"]


@final
class LowRank(AbstractMatrix):
    """D + F Fᵀ, for a positive `diagonal` `(..., d)` or `()` and any `factor` `(..., d, r)`.

    Its operations cost O(dr²). They are written in U = D^-½ F and the factor C of the
    capacitance I + UᵀU.

    >>> gj.Gaussian([0, 0], gj.LowRank(diagonal=1, factor=[[1], [2]])).variance
    Array([2., 5.], dtype=float32)
    """

    diagonal: AbstractElementwise
    factor: Factor

    def __init__(self, *, diagonal: Values, factor: Values):
        values, factor = as_arrays(diagonal=diagonal, factor=factor)
        if factor.ndim < 2 or 0 in factor.shape[-2:]:
            raise ValueError(f"factor must have shape (..., d, r), not empty; got {factor.shape}.")
        dim, core_ndim = factor.shape[-2], min(values.ndim, 1)
        if core_ndim:
            check_event(values, dim, "diagonal, unless it is a scalar,")
            joint_shape(diagonal=values.shape[:-1], factor=factor.shape[:-2])
        log_scale = to_log_scale(values, kind="variance", name="diagonal", core_ndim=core_ndim)
        part = (
            assemble(Diagonal, log_scale=log_scale)
            if core_ndim
            else assemble(Isotropic, log_scale=log_scale, size=dim)
        )
        become(self, _checked(part, factor))

    @property
    def dim(self) -> int:
        return self.factor.shape[-2]

    @property
    def batch_shape(self) -> Shape:
        return jnp.broadcast_shapes(self.diagonal.batch_shape, self.factor.shape[:-2])

    @property
    def is_valid(self) -> Bool[Array, "*batch"]:
        return self.diagonal.is_valid & factors.all_finite(lax.collapse(self.factor, -2))

    def whitened_factor(self) -> Factor:
        """U."""
        return self.factor * jnp.exp(-self.diagonal.log_scales)[..., None]

    def _capacitance(self) -> Square:
        return gram.capacitance(self.whitened_factor())

    def _damped_factor(self) -> Factor:
        """U C⁻ᵀ, so that (I + U Uᵀ)⁻¹ is I minus its outer product."""
        return factors.solve_rows(self._capacitance(), self.whitened_factor())

    def log_capacitance(self) -> Scalar:
        """log det M − log det D."""
        return factors.log_determinant(self._capacitance())

    def leverages(self) -> Vector:
        """1 − Dᵢᵢ (M⁻¹)ᵢᵢ."""
        return factors.squared_norm(self._damped_factor())

    def as_inverse_terms(self) -> tuple[AbstractElementwise, Factor]:
        """E and G, where M⁻¹ = E − G Gᵀ."""
        inverse = self.diagonal.inverse()
        return inverse, self._damped_factor() * jnp.exp(inverse.log_scales)[..., None]

    def log_determinant(self) -> Scalar:
        return self.diagonal.log_determinant() + self.log_capacitance()

    def apply_root(self, x: Vector, *, transpose: bool = False, inverse: bool = False) -> Vector:
        # R = D^½ (I + U (I + C)⁻¹ Uᵀ), and R⁻¹ = (I − U (I + C)⁻ᵀ C⁻¹ Uᵀ) D^-½.
        whitened, packed = self.whitened_factor(), self._capacitance()
        is_diagonal = jnp.eye(packed.shape[-1], dtype=bool)
        shifted = jnp.where(is_diagonal, jax.nn.softplus(packed), packed)
        if inverse:
            left, right = (
                -factors.solve_rows(shifted, whitened),
                factors.solve_rows(packed, whitened),
            )
        else:
            left, right = factors.solve_rows(shifted, whitened, transpose=True), whitened
        if transpose:
            left, right = right, left
        if transpose != inverse:
            x = self.diagonal.apply_root(x, inverse=inverse)
        x = x + factors.matvec(left, factors.matvec(right.mT, x))
        return x if transpose != inverse else self.diagonal.apply_root(x, inverse=inverse)

    def _regress(self, x: Vector) -> gram.Ridge:
        """Minimises |D^-½ x − U w|² + |w|², whose minimum is xᵀM⁻¹x."""
        target = self.diagonal.apply_root(x, inverse=True)
        return gram.ridge(gram.Design(self.whitened_factor()), target)

    def inverse_form(self, x: Vector, origin: Vector, *, with_determinant: bool = False) -> Scalar:
        # Woodbury's formula is a difference, which a small diagonal leaves with no digits.
        packed, _, square = self._regress(x - origin)
        log_determinant = self.diagonal.log_determinant() + factors.log_determinant(packed)
        square = densities.restore_infinity(square, factors.squared_norm(x))
        valid = jnp.isfinite(log_determinant) & factors.all_finite(origin)
        return poison(square + log_determinant if with_determinant else square, valid)

    def matvec(self, x: Vector, *, inverse: bool = False) -> Vector:
        if not inverse:
            spread = factors.matvec(self.factor, factors.matvec(self.factor.mT, x))
            return self.diagonal.matvec(x) + spread
        (packed, weights, _), whitened = self._regress(x), self.whitened_factor()
        residual = self.diagonal.apply_root(x, inverse=True) - factors.matvec(whitened, weights)
        # Uᵀ residual = w but for rounding, which a small diagonal would magnify.
        error = factors.matvec(whitened.mT, residual) - weights
        residual -= factors.matvec(whitened, factors.apply_matrix(packed, error, inverse=True))
        return self.diagonal.apply_root(residual, inverse=True)

    def main_diagonal(self, *, inverse: bool = False) -> Vector:
        if not inverse:
            return self.diagonal.main_diagonal() + factors.squared_norm(self.factor)
        rest = 1 - self.leverages()
        value = refine.refined(rest, rest > 0.05, LowRank._unexplained, self)
        return refine.revalued(rest, value) * self.diagonal.main_diagonal(inverse=True)

    def _unexplained(self) -> Vector:
        """1 − `leverages` without the difference, where they are large. They sum to under r."""
        leverages, count = self.leverages(), min(self.dim, 2 * self.factor.shape[-1])
        units = jax.nn.one_hot(lax.top_k(leverages, count)[1], self.dim, dtype=self.dtype)
        shared = with_last_batch_axis(self)
        squares = shared.inverse_form(shared.diagonal.apply_root(units), jnp.zeros_like(units))
        return (units * squares[..., None]).sum(-2)

    def as_array(self, *, inverse: bool = False) -> Square:
        if inverse:
            return self.to_dense().as_array(inverse=True)
        return self.diagonal.as_array() + matmul(self.factor, self.factor.mT)

    def to_dense(self) -> Dense:
        return from_packed(factors.extend(self.diagonal.to_dense().packed, self.factor))

    def submatrix(self, kept: Selection) -> "LowRank":
        return from_parts(self.diagonal.submatrix(kept), kept.take(self.factor, -2))

    def masked(self, mask: Mask, *, inverse: bool = False) -> AbstractMatrix:
        factor = self.factor * mask[..., None]
        if not inverse:
            return from_parts(self.diagonal.masked(mask), factor)
        packed = gram.capacitance(self.whitened_factor() * ~mask[..., None])
        return from_parts(self.diagonal.masked(mask), factors.solve_rows(packed, factor)).inverse()

    def eliminate(self, dropped: Selection, kept: Selection, x: Vector) -> tuple["LowRank", Vector]:
        packed, weights, _ = self.submatrix(dropped)._regress(x)
        rest = self.submatrix(kept)
        shift = factors.matvec(rest.factor, weights)
        return from_parts(rest.diagonal, factors.solve_rows(packed, rest.factor)), shift


def from_parts(diagonal: AbstractElementwise, factor: Factor) -> LowRank:
    diagonal, factor = aligned((diagonal, len(diagonal.batch_shape)), (factor, factor.ndim - 2))
    return assemble(LowRank, diagonal=diagonal, factor=factor)


@checked
def _checked(diagonal: AbstractElementwise, factor: Factor) -> tuple[LowRank, Faults]:
    return from_parts(diagonal, factor), lambda: not_finite(factor, "factor", 2)
