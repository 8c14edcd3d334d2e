"""The conditional Gaussian whose mean is an affine function of its input."""

from typing import NamedTuple, final

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from .._batch import (
    AbstractBatch,
    aligned,
    assemble,
    become,
    concatenate_broadcast,
    joint_shape,
)
from .._checks import Faults, checked, compiled, not_finite, poison
from .._indices import as_mask, observed
from .._inputs import Shape, Values, as_array, check_event, common_dtype
from .._linalg import factors
from .._linalg.library import matmul
from .._matrices import singular
from .._matrices.base import AbstractMatrix, Scalar, Vector
from .._matrices.singular import Singular
from . import bayes, potential
from .base import AbstractGaussian
from .bayes import Matrix, Outputs
from .density import LOG_TAU
from .gaussian import Gaussian


class Update(NamedTuple):
    posterior: AbstractGaussian
    log_evidence: Scalar


@final
class LinearGaussian(AbstractBatch):
    """y | x ~ N(A x + b, noise), for A `(..., m, d)`, b `(..., m)` or `None`, and a covariance.

    >>> sensor = gj.LinearGaussian([[1, 0]], None, [[1]])
    >>> sensor.update(gj.Gaussian.standard(2), [2]).posterior.mean.round(3)
    Array([1., 0.], dtype=float32)
    """

    matrix: Matrix
    offset: Outputs | None
    noise: AbstractMatrix

    def __init__(self, matrix: Values, offset: Values | None, noise: Values | AbstractMatrix):
        dtype = common_dtype(matrix, offset, noise)
        matrix = as_array(matrix, "matrix", dtype)
        if matrix.ndim < 2 or 0 in matrix.shape[-2:]:
            raise ValueError(f"matrix must have shape (..., m, d), not empty; got {matrix.shape}.")
        noise, rows = singular.as_covariance(noise, "noise", dtype), matrix.shape[-2]
        if noise.dim != rows:
            raise ValueError(
                f"matrix of shape {matrix.shape} needs a noise of size {rows} × {rows}, "
                f"got {noise.dim} × {noise.dim}."
            )
        shapes = {"matrix": matrix.shape[:-2], "noise": noise.batch_shape}
        if offset is not None:
            offset = as_array(offset, "offset", dtype)
            check_event(offset, rows, "offset")
            shapes["offset"] = offset.shape[:-1]
        joint_shape(**shapes)
        matrix, offset = _finite(matrix, offset)
        become(self, from_parts(matrix, offset, noise))

    @property
    def batch_shape(self) -> Shape:
        """The shape of the batch, read from the leaves."""
        offset = () if self.offset is None else self.offset.shape[:-1]
        return jnp.broadcast_shapes(self.matrix.shape[:-2], offset, self.noise.batch_shape)

    @property
    @compiled
    def is_valid(self) -> Bool[Array, "*batch"]:
        """False for each member built from bad traced values; all its results are NaN."""
        finite = factors.all_finite(lax.collapse(self.matrix, -2))
        return finite & factors.all_finite(self._offset()) & self.noise.is_valid

    def _offset(self) -> Outputs:
        return jnp.zeros(self.noise.dim, self.dtype) if self.offset is None else self.offset

    def _mean_at(self, x: Vector) -> Outputs:
        mean = factors.matvec(self.matrix, x)
        return mean if self.offset is None else mean + self.offset

    def _points(self, x: Values, name: str, axis: int) -> Vector:
        x = as_array(x, name, self.dtype)
        check_event(x, self.matrix.shape[axis], name)
        joint_shape(**{"the LinearGaussian": self.batch_shape, name: x.shape[:-1]})
        return x

    def _check_prior(self, prior: AbstractGaussian) -> None:
        if not isinstance(prior, AbstractGaussian):
            raise TypeError(f"prior must be a Gaussian in either form, got {type(prior).__name__}.")
        if prior.dim != self.matrix.shape[-1]:
            raise ValueError(
                f"matrix of shape {self.matrix.shape} needs a prior of dimension "
                f"{self.matrix.shape[-1]}, got {prior.dim}."
            )
        joint_shape(**{"the LinearGaussian": self.batch_shape, "prior": prior.batch_shape})

    @checked
    def __call__(self, x: Values) -> tuple[Gaussian, Faults]:
        """p(y | x).

        >>> gj.LinearGaussian([[1, 2]], [10], [[1]])([1, 1]).mean
        Array([13.], dtype=float32)
        """
        x = self._points(x, "x", -1)
        return Gaussian._of(self._mean_at(x), self.noise), lambda: not_finite(x, "x", 1)

    @compiled
    def predict(self, prior: AbstractGaussian) -> AbstractGaussian:
        """p(y) = N(A μ + b, A Σ Aᵀ + noise), in the prior's form unless it is `Singular`.

        With diagonal noise and m > d the covariance is `LowRank`.

        >>> gj.LinearGaussian([[1, 2]], None, [[1]]).predict(gj.Gaussian.standard(2)).variance
        Array([6...], dtype=float32)
        """
        self._check_prior(prior)
        covariance = bayes.predicted_covariance(prior, self.matrix, self.noise)
        result = Gaussian._of(self._mean_at(prior.mean), covariance)
        keeps_form = prior.is_information and not isinstance(covariance, Singular)
        return result.to_information() if keeps_form else result

    @compiled
    def joint(self, prior: AbstractGaussian) -> Gaussian:
        """p(x, y), with x first, in moment form.

        >>> gj.LinearGaussian([[2]], None, [[1]]).joint(gj.Gaussian.standard(1)).covariance
        Array([[1., 2.],
               [2., 5.]], dtype=float32)
        """
        self._check_prior(prior)
        mean = concatenate_broadcast([prior.mean, self._mean_at(prior.mean)], -1, 1)
        return Gaussian._of(mean, bayes.joint_covariance(prior, self.matrix, self.noise))

    @compiled
    def reverse(self, prior: AbstractGaussian) -> "LinearGaussian":
        """p(x | y), as a function of y: its matrix is the Kalman gain.

        >>> gj.LinearGaussian([[1]], None, [[3]]).reverse(gj.Gaussian.standard(1)).matrix
        Array([[0.25...]], dtype=float32)
        """
        self._check_prior(prior)
        if self.noise.dim <= prior.dim or isinstance(self.noise, Singular):
            return self.joint(prior).regress_on(slice(prior.dim, None))
        # The gain is Σ' Aᵀ noise⁻¹, which needs no m × m matrix.
        predicted = self._mean_at(prior.mean)
        noise = self.update(prior, predicted).posterior._covariance_matrix()
        gain = noise.matvec_rows(self.noise.matvec_rows(self.matrix.mT, inverse=True).mT).mT
        return from_parts(gain, prior.mean - factors.matvec(gain, predicted), noise)

    def update(self, prior: AbstractGaussian, y: Values, *, mask: Values | None = None) -> Update:
        """Bayes' rule: the pair of p(x | y), in the prior's form, and log p(y).

        `mask` is True where y is present; the rest may hold NaN. With `Singular` noise the
        posterior is a `Singular` Gaussian, and a y that cannot occur gives evidence −∞
        and a posterior that is not valid.
        """
        self._check_prior(prior)
        y = as_array(y, "y", common_dtype(self, prior, y))
        return self._update(prior, y, None if mask is None else as_mask(mask, self.noise.dim))

    @checked
    def _update(
        self, prior: AbstractGaussian, y: Outputs, mask: Array | None
    ) -> tuple[Update, Faults]:
        y = self._points(y, "y", -2)
        shapes = {"the LinearGaussian": self.batch_shape, "prior": prior.batch_shape}
        joint_shape(**shapes, y=y.shape[:-1], **({} if mask is None else {"mask": mask.shape[:-1]}))
        seen, y, surplus = self._without_gaps(y, mask)
        posterior, log_evidence = bayes.update(prior, seen.matrix, seen.noise, y, seen._offset())
        valid = self.is_valid & prior.is_valid & factors.all_finite(y)
        posterior = posterior._of(poison(posterior.vector, valid, 1), posterior.matrix)
        return Update(posterior, poison(log_evidence + surplus, valid)), lambda: {
            "y holds NaN or infinity. Mark missing values with mask=~jnp.isnan(y).": (
                ~factors.all_finite(y)
            )
        }

    def _without_gaps(
        self, y: Outputs, mask: Array | None
    ) -> tuple["LinearGaussian", Outputs, Scalar]:
        """A gap becomes an observation of standard noise alone, and its log-density a surplus."""
        if mask is None:
            return self, y, jnp.zeros((), y.dtype)
        y, mask = observed(y, mask)
        offset = None if self.offset is None else self.offset * mask
        seen = from_parts(self.matrix * mask[..., None], offset, self.noise.masked(mask))
        return seen, y, (~mask).sum(-1).astype(y.dtype) * LOG_TAU / 2

    def then(self, other: "LinearGaussian") -> "LinearGaussian":
        """p(z | x), where this is p(y | x) and `other` is p(z | y).

        >>> double = gj.LinearGaussian([[2]], None, [[1]])
        >>> double.then(double)([1]).mean
        Array([4.], dtype=float32)
        """
        if not isinstance(other, LinearGaussian):
            raise TypeError(f"other must be a LinearGaussian, got {type(other).__name__}.")
        if other.matrix.shape[-1] != self.noise.dim:
            raise ValueError(f"other must take {self.noise.dim} inputs, got {other.matrix.shape}.")
        joint_shape(**{"the LinearGaussian": self.batch_shape, "other": other.batch_shape})
        return self._then(other)

    @compiled
    def _then(self, other: "LinearGaussian") -> "LinearGaussian":
        passed = other.predict(Gaussian._of(self._offset(), self.noise))
        offset = None if self.offset is None and other.offset is None else passed.vector
        return from_parts(matmul(other.matrix, self.matrix), offset, passed.matrix)

    @checked
    def likelihood(self, y: Values) -> tuple[potential.GaussianPotential, Faults]:
        """p(y | x) as a function of x.

        >>> gj.LinearGaussian([[2, 0]], None, [[1]]).likelihood([1]).precision
        Array([[4., 0.],
               [0., 0.]], dtype=float32)
        """
        y, at_zero = self._points(y, "y", -2), Gaussian._of(self._offset(), self.noise)
        rows, deficient = bayes.whitened(self.noise, self.matrix), at_zero._is_deficient()
        eta = factors.matvec(rows.mT, at_zero.whiten(y))
        constant = poison(at_zero.log_prob(y), ~deficient)
        return potential.from_parts(eta, matmul(rows.mT, rows), constant), lambda: {
            **not_finite(y, "y", 1),
            "The noise is singular, so the likelihood has no precision. Use update.": deficient,
        }


@compiled
def from_parts(matrix: Matrix, offset: Outputs | None, noise: AbstractMatrix) -> LinearGaussian:
    parts = aligned(
        (matrix, matrix.ndim - 2),
        (offset, 0 if offset is None else offset.ndim - 1),
        (noise, len(noise.batch_shape)),
    )
    return assemble(LinearGaussian, matrix=parts[0], offset=parts[1], noise=parts[2])


@checked
def _finite(matrix: Matrix, offset: Outputs | None) -> tuple[tuple[Matrix, Outputs | None], Faults]:
    return (matrix, offset), lambda: {
        **not_finite(matrix, "matrix", 2),
        **({} if offset is None else not_finite(offset, "offset", 1)),
    }
