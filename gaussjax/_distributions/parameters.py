"""What a Gaussian holds, and the parameters that can be read from it."""

from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, DTypeLike

from .._batch import AbstractBatch, aligned, assemble, joint_shape
from .._checks import Faults, checked, compiled, not_finite, poison
from .._indices import observed
from .._inputs import Shape, Values, as_array, check_event, check_vector
from .._linalg import factors
from .._matrices.base import AbstractMatrix, Mask, Square, Vector

NO_PRECISION = (
    "The covariance is singular, so it has no precision and no information form. "
    "Take a marginal of full rank, or convolve it with noise."
)


class AbstractParameters(AbstractBatch):
    """A vector and a matrix: (μ, Σ), or (η, Λ) if `is_information`."""

    vector: eqx.AbstractVar[Vector]
    matrix: eqx.AbstractVar[AbstractMatrix]
    is_information: eqx.AbstractClassVar[bool]

    def __repr__(self) -> str:
        names = ("eta", "precision") if self.is_information else ("mean", "covariance")
        vector, matrix = (eqx.tree_pformat(x, width=400) for x in (self.vector, self.matrix))
        return f"{type(self).__name__}({names[0]}={vector}, {names[1]}={matrix})"

    @property
    def dim(self) -> int:
        """The number of coordinates, d."""
        return self.vector.shape[-1]

    @property
    def event_shape(self) -> tuple[int]:
        """`(d,)`."""
        return (self.dim,)

    @property
    def batch_shape(self) -> Shape:
        """The shape of the batch, read from the leaves."""
        return jnp.broadcast_shapes(self.vector.shape[:-1], self.matrix.batch_shape)

    @property
    @compiled
    def is_valid(self) -> Bool[Array, "*batch"]:
        """False for each member built from bad traced values; all its results are NaN."""
        return self.matrix._is_valid_with(self.vector)

    @property
    @compiled
    def mean(self) -> Vector:
        """μ, of shape `(*batch_shape, d)`."""
        return self._guarded(self._mean(), 1)

    @property
    @compiled
    def covariance(self) -> Square:
        """Σ, of shape `(*batch_shape, d, d)`."""
        return self._guarded(self.matrix.as_array(inverse=self.is_information), 2)

    @property
    @compiled
    def cholesky(self) -> Square:
        """The lower triangular L with L Lᵀ = Σ and a positive diagonal."""
        return self._guarded(self._covariance_matrix().cholesky(), 2)

    @property
    @compiled
    def variance(self) -> Vector:
        """The diagonal of Σ."""
        return self._guarded(self.matrix.main_diagonal(inverse=self.is_information), 1)

    @property
    @compiled
    def stddev(self) -> Vector:
        """The square root of `variance`."""
        return self._guarded(self._scales(), 1)

    @property
    @compiled
    def correlation(self) -> Square:
        """Σᵢⱼ / σᵢσⱼ. A constant coordinate is uncorrelated with the others."""
        covariance = self.matrix.as_array(inverse=self.is_information)
        return self._guarded(factors.correlation(covariance, sign=1.0), 2)

    @property
    @checked
    def eta(self) -> tuple[Vector, Faults]:
        """η = Λ μ, of shape `(*batch_shape, d)`."""
        return self._needing_precision(self._eta(), 1)

    @property
    @checked
    def precision(self) -> tuple[Square, Faults]:
        """Λ = Σ⁻¹, of shape `(*batch_shape, d, d)`."""
        return self._needing_precision(self.matrix.as_array(inverse=not self.is_information), 2)

    @property
    @checked
    def partial_correlation(self) -> tuple[Square, Faults]:
        """−Λᵢⱼ / √(ΛᵢᵢΛⱼⱼ), each pair's correlation given the rest; 1 on the diagonal."""
        precision = self.matrix.as_array(inverse=not self.is_information)
        return self._needing_precision(factors.correlation(precision, sign=-1.0), 2)

    def _mean(self) -> Vector:
        return self.matrix.matvec(self.vector, inverse=True) if self.is_information else self.vector

    def _eta(self) -> Vector:
        return self.vector if self.is_information else self.matrix.matvec(self.vector, inverse=True)

    def _scales(self) -> Vector:
        return self.matrix.scales(inverse=self.is_information)

    def _covariance_matrix(self) -> AbstractMatrix:
        return self.matrix.inverse() if self.is_information else self.matrix

    def _precision_matrix(self) -> AbstractMatrix:
        return self.matrix if self.is_information else self.matrix.inverse()

    def _apply_covariance_root(self, x: Vector, transpose: bool = False) -> Vector:
        """C x or Cᵀ x, for the root C of Σ that `colorize` uses."""
        inverse = self.is_information
        return self.matrix.apply_root(x, transpose=transpose != inverse, inverse=inverse)

    def _guarded(self, x: Array, core_ndim: int = 0) -> Array:
        """A result with the whole batch shape, and NaN for each invalid member."""
        return poison(x, self.is_valid, core_ndim)

    def _is_deficient(self) -> Bool[Array, "*batch"]:
        return self.is_valid & (self.matrix.rank < self.dim)

    def _needing_precision(self, x: Array, core_ndim: int) -> tuple[Array, Faults]:
        deficient = self._is_deficient()
        result = poison(x, self.is_valid & ~deficient, core_ndim)
        return result, lambda: {NO_PRECISION: deficient}

    def _points(self, x: Values, name: str, dim: int | None = None) -> Vector:
        """`x`, checked to be vectors whose leading axes broadcast with the batch."""
        x = as_array(x, name, self.dtype)
        check_event(x, self.dim if dim is None else dim, name)
        joint_shape(**{"the Gaussian": self.batch_shape, name: x.shape[:-1]})
        return x

    def _observed(self, x: Values, mask: Array) -> tuple[Vector, Mask]:
        """`_points` with zeros in the gaps, and the mask as d booleans."""
        x = self._points(x, "x")
        joint_shape(**{"the Gaussian": self.batch_shape}, x=x.shape[:-1], mask=mask.shape[:-1])
        return observed(x, mask)

    @classmethod
    def _of(cls, vector: Vector, matrix: AbstractMatrix) -> Self:
        """A Gaussian from sound parts, given the same number of batch axes."""
        vector, matrix = aligned((vector, vector.ndim - 1), (matrix, len(matrix.batch_shape)))
        return assemble(cls, vector=vector, matrix=matrix)


def as_location(vector: Values, name: str, dtype: DTypeLike) -> Vector:
    vector = as_array(vector, name, dtype)
    check_vector(vector, name, f"For scalars use Normal, or a {name} of shape (1,).")
    return vector


def build[G: AbstractParameters](
    cls: type[G], vector: Vector, matrix: AbstractMatrix, names: tuple[str, str]
) -> G:
    """Joins a caller's vector to a matrix that has been checked."""
    if matrix.dim != vector.shape[-1]:
        raise ValueError(
            f"{names[0]} of shape {vector.shape} needs a {names[1]} of size "
            f"{vector.shape[-1]} × {vector.shape[-1]}, got {matrix.dim} × {matrix.dim}."
        )
    joint_shape(**{names[0]: vector.shape[:-1], names[1]: matrix.batch_shape})
    return _join(finite_values(vector, name=names[0], core_ndim=1), matrix, cls=cls)


@compiled
def _join(vector: Vector, matrix: AbstractMatrix, *, cls: Any) -> Any:
    """Compiled, so that the leaves are the Gaussian's own, with one dtype and one sharding."""
    return cls._of(vector, matrix)


@checked
def finite_values(values: Array, *, name: str, core_ndim: int) -> tuple[Array, Faults]:
    return values, lambda: not_finite(values, name, core_ndim)
