"""The operations that turn one Gaussian into another."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._batch import joint_shape, with_last_batch_axis
from .._checks import Faults, checked, compiled, not_finite, poison
from .._indices import BAD_INDICES, Indices, Selection, as_mask, given_values, not_all, select, some
from .._inputs import Values, as_array, common_dtype
from .._linalg import factors, refine
from .._matrices import dense, singular, sums
from .._matrices.base import AbstractMatrix, Mask, Vector
from .._matrices.inverse import Inverse
from .._matrices.singular import Singular
from . import missing
from .box import AbstractBoxes
from .density import AbstractDensity
from .parameters import NO_PRECISION

_OFF_SUPPORT = (
    "lie off the support of this singular Gaussian, so they cannot occur. "
    "Convolve it with the noise of the measurement first."
)


class AbstractGaussian(AbstractDensity, AbstractBoxes):
    """A batch of multivariate Gaussians, in moment form or in information form.

    `vector` and `matrix` are the parameters as held: (μ, Σ) or (η, Λ). Their leaves
    are unconstrained, so an optimiser can update the object itself.
    """

    def marginal(self, indices: Indices) -> Self:
        """The law of `x[indices]`, in the order given and in the same form.

        `indices` is an int, a sequence, a slice, an integer array that may be traced,
        or a concrete boolean mask.

        >>> gj.Gaussian([1, 2, 3], jnp.eye(3)).marginal([2, 0]).mean
        Array([3., 1.], dtype=float32)
        """
        return self._marginal(some(self._select(indices)))

    def _select(self, indices: Indices) -> Selection:
        chosen = select(indices, self.dim)
        # Static indices can decide a structure, which must not change when they are traced.
        is_traceable = isinstance(indices, jax.Array) and indices.dtype != bool
        is_plain = isinstance(self.matrix, dense.Dense | Singular)
        return chosen.as_traced() if is_traceable and not is_plain else chosen

    @checked
    def _marginal(self, kept: Selection) -> tuple[Self, Faults]:
        vector = kept.take(self.vector)
        if self.is_information and len(kept) < self.dim:
            dropped = kept.rest()
            matrix, shift = self.matrix.eliminate(dropped, kept, dropped.take(self.vector))
            vector = vector - shift
        else:
            matrix = self.matrix.submatrix(kept)
        vector = poison(vector, self.is_valid & kept.is_valid, 1)
        return self._of(vector, matrix), lambda: {BAD_INDICES: ~kept.is_valid}

    def condition(self, indices: Indices, values: Values) -> Self:
        """The law of the other coordinates, ascending, given `x[indices] = values`.

        `values` has shape `(..., len(indices))`, or is a scalar for one coordinate. A
        batch of values shares one matrix. The form is kept.

        >>> g = gj.Gaussian([0, 0], [[4, 2], [2, 2]]).condition(0, 1.0)
        >>> g.mean, g.variance
        (Array([0.5], dtype=float32), Array([1.], dtype=float32))
        """
        given = self._select(indices)
        return self._condition(given, given_values(given, values, common_dtype(self, values)))

    @checked
    def _condition(self, given: Selection, values: Values) -> tuple[Self, Faults]:
        values, kept = self._points(values, "values", len(given)), given.rest()
        possible = factors.all_finite(values)
        if len(given) == 0:
            matrix, shift = self.matrix, jnp.zeros((), self.dtype)
        elif self.is_information:
            matrix = self.matrix.submatrix(kept)
            shift = -self.matrix.apply_block(kept, given, values)
        else:
            mean = given.take(self.vector)
            matrix, shift = self.matrix.eliminate(given, kept, values - mean)
            if isinstance(self.matrix, Singular):
                possible &= self.matrix.submatrix(given).inverse_form(values, mean) < jnp.inf
        valid = self.is_valid & given.is_valid & possible
        return self._of(poison(kept.take(self.vector) + shift, valid, 1), matrix), lambda: {
            BAD_INDICES: ~given.is_valid,
            **not_finite(values, "values", 1),
            f"values {_OFF_SUPPORT}": self.is_valid & ~possible,
        }

    def regress_on(self, indices: Indices) -> "linear.LinearGaussian":
        """`condition` as a function: the map from `x[indices]` to the other coordinates.

        >>> gj.Gaussian([0, 0], [[4, 2], [2, 2]]).regress_on(0).matrix
        Array([[0.5]], dtype=float32)
        """
        return self._regress_on(some(not_all(self._select(indices))))

    @checked
    def _regress_on(self, given: Selection) -> tuple["linear.LinearGaussian", Faults]:
        covariance = Inverse(self.matrix) if self.is_information else self.matrix
        kept, units = given.rest(), jnp.eye(len(given), dtype=self.dtype)
        noise, gain = covariance.eliminate_rows(given, kept, units)
        offset = kept.take(self._mean()) - factors.matvec(gain.mT, given.take(self._mean()))
        result = linear.from_parts(
            gain.mT, poison(offset, self.is_valid & given.is_valid, 1), noise
        )
        return result, lambda: {BAD_INDICES: ~given.is_valid}

    def impute(self, x: Values, mask: Values) -> "gaussian.Gaussian":
        """All d coordinates given those where `mask` is True, which are pinned to x.

        Its `mean` fills the gaps, which may hold NaN. The covariance is `Singular`.

        >>> gj.Gaussian([0, 0], [[4, 2], [2, 2]]).impute([1, jnp.nan], [True, False]).mean
        Array([1. , 0.5], dtype=float32)
        """
        return self._impute(x, as_mask(mask, self.dim))

    @checked
    def _impute(self, x: Values, mask: Array) -> tuple["gaussian.Gaussian", Faults]:
        x, present = self._observed(x, mask)
        result, possible = self._filled(x, present)
        return result, lambda: {
            **not_finite(x, "x, where the mask is True,", 1),
            f"The present values {_OFF_SUPPORT}": self.is_valid & ~possible,
        }

    def _filled(self, x: Vector, mask: Mask) -> tuple["gaussian.Gaussian", Array]:
        mean, matrix, possible = missing.fill(self._covariance_matrix(), self._mean(), x, mask)
        return gaussian.Gaussian._of(poison(mean, self.is_valid & possible, 1), matrix), possible

    @compiled
    def marginals(self) -> "normal.Normal":
        """Each coordinate's own law, as a `Normal` of batch shape `(*batch_shape, d)`.

        >>> gj.Gaussian([0, 0], [[4, 1], [1, 1]]).marginals().stddev
        Array([2., 1...], dtype=float32)
        """
        variance = self.matrix.main_diagonal(inverse=self.is_information)
        return normal.from_variance(self.mean, variance, isinstance(self.matrix, Singular))

    @checked
    def leave_one_out(self, x: Values) -> tuple["normal.Normal", Faults]:
        """Each coordinate's law given all the others in x, to find the one that is off.

        If the others cannot occur under a singular Gaussian, that member is not valid.

        >>> gj.Gaussian([0, 0], [[2, 1], [1, 2]]).leave_one_out([2, 4]).mean.round(3)
        Array([2., 1.], dtype=float32)
        """
        x = self._points(x, "x")
        if isinstance(self.matrix, Singular):
            others = ~jnp.eye(self.dim, dtype=bool)
            each = with_last_batch_axis(self)._filled(x[..., None, :], others)[0]
            pair = each.vector, each.matrix.main_diagonal()
            mean, variance = (jnp.diagonal(y, axis1=-2, axis2=-1) for y in pair)
            # A point mass holds x itself, if they differ only by rounding.
            is_held = (variance == 0) & self.matrix.reaches(x, self.vector)[..., None]
            mean = refine.revalued(mean, jnp.where(is_held & ~jnp.isnan(mean), x, mean))
        else:
            inverse = not self.is_information
            variance = 1 / self.matrix.main_diagonal(inverse=inverse)
            gap = x - self.vector if inverse else x
            if isinstance(self.matrix, dense.Dense):
                pull = factors.matvec(self.matrix.as_array(inverse=inverse), gap)
            else:
                pull = self.matrix.matvec(gap, inverse=inverse)
            mean = x - variance * (pull if inverse else pull - self.vector)
        mean = poison(mean, self.is_valid & factors.all_finite(x), 1)
        result = normal.from_variance(mean, variance, isinstance(self.matrix, Singular))
        return result, lambda: not_finite(x, "x", 1)

    def affine(
        self, matrix: Values, offset: Values | None = None, *, allow_singular: bool = False
    ) -> "gaussian.Gaussian":
        """The law of A x + b, in moment form, for A `(..., m, d)` and b `(..., m)`.

        The covariance is `Singular` if this one is, if m > d, or with `allow_singular`.
        Otherwise an A without full row rank is bad input.

        >>> gj.Gaussian([1, 2], jnp.eye(2)).affine([[1, 1]], [10]).mean
        Array([13.], dtype=float32)
        """
        dtype = common_dtype(self, matrix, offset)
        matrix = as_array(matrix, "matrix", dtype)
        if matrix.ndim < 2 or matrix.shape[-1] != self.dim or matrix.shape[-2] == 0:
            raise ValueError(f"matrix must have shape (..., m, {self.dim}), got {matrix.shape}.")
        if offset is not None:
            offset = as_array(offset, "offset", dtype)
        rows = matrix.shape[-2]
        allow_singular = allow_singular or rows > self.dim or isinstance(self.matrix, Singular)
        return self._affine(matrix, offset, allow_singular=allow_singular)

    @checked
    def _affine(
        self, matrix: Float[Array, "*#batch m d"], offset: Vector | None, *, allow_singular: bool
    ) -> tuple["gaussian.Gaussian", Faults]:
        joint_shape(**{"the Gaussian": self.batch_shape, "matrix": matrix.shape[:-2]})
        mean = factors.matvec(matrix, self.mean)
        if offset is not None:
            offset = self._points(offset, "offset", matrix.shape[-2])
            joint_shape(matrix=matrix.shape[:-2], offset=offset.shape[:-1])
            mean = mean + offset
        root = with_last_batch_axis(self)._apply_covariance_root(matrix, transpose=True)
        # A row that cancels is only as exact as the terms that went into it.
        noise = factors.rounding_noise(matrix * self._scales()[..., None, :])
        covariance: AbstractMatrix
        if allow_singular:
            covariance = singular.from_root(root, noise)
        else:
            covariance = dense.from_rounded_root(factors.triangularize(root), noise)
        return gaussian.Gaussian._of(mean, covariance), lambda: {
            **not_finite(matrix, "matrix", 2),
            **({} if offset is None else not_finite(offset, "offset", 1)),
            "The rows of matrix are linearly dependent to within rounding, so the "
            "covariance of the result is singular. Pass allow_singular=True.": (
                self.is_valid & ~covariance.is_valid
            ),
        }

    def convolve(self, other: "AbstractGaussian") -> "gaussian.Gaussian":
        """The law of the sum of this and an independent variable, in moment form.

        >>> gj.Gaussian.standard(1).convolve(gj.Gaussian([1], [[3]])).variance
        Array([4.], dtype=float32)
        """
        check_compatible(**{"the Gaussian": self, "other": other})
        return self._convolve(other)

    @compiled
    def _convolve(self, other: "AbstractGaussian") -> "gaussian.Gaussian":
        covariance = sums.add(self._covariance_matrix(), other._covariance_matrix())
        return gaussian.Gaussian._of(self.mean + other.mean, covariance)

    @compiled
    def to_moment(self) -> "gaussian.Gaussian":
        """The same law as (μ, Σ).

        >>> gj.InformationGaussian([2], [[4]]).to_moment().vector
        Array([0.5], dtype=float32)
        """
        return gaussian.Gaussian._of(self._mean(), self._covariance_matrix())

    @checked
    def to_information(self) -> tuple["information.InformationGaussian", Faults]:
        """The same law as (η, Λ).

        >>> gj.Gaussian([2], [[4]]).to_information().vector
        Array([0.5], dtype=float32)
        """
        result = information.InformationGaussian._of(self._eta(), self._precision_matrix())
        return result, lambda: {NO_PRECISION: self._is_deficient()}

    @compiled
    def to_dense(self) -> Self:
        """The same law and form with a `Dense` matrix, as a `scan` carry needs it.

        A `Singular` matrix is already dense, and stays as it is.

        >>> type(gj.Gaussian.standard(2).to_dense().matrix).__name__
        'Dense'
        """
        if isinstance(self.matrix, Singular):
            return self
        return self._of(self.vector, self.matrix.to_dense())

    @checked
    def to_potential(self) -> tuple["potential.GaussianPotential", Faults]:
        """The density as a `GaussianPotential`, whose integral is 1.

        >>> gj.Gaussian.standard(2).to_potential().log_scale.item()
        -1.8378...
        """
        deficient = self._is_deficient()
        constant = poison(self.log_prob(jnp.zeros(self.dim, self.dtype)), ~deficient)
        precision = self.matrix.as_array(inverse=not self.is_information)
        result = potential.from_parts(self._eta(), precision, constant)
        return result, lambda: {NO_PRECISION: deficient}


def check_gaussians(**gaussians: Any) -> None:
    """Checks that all are Gaussians, in batches that broadcast."""
    for name, g in gaussians.items():
        if not isinstance(g, AbstractGaussian):
            raise TypeError(f"{name} must be a Gaussian in either form, got {type(g).__name__}.")
    joint_shape(**{name: g.batch_shape for name, g in gaussians.items()})


def check_compatible(**gaussians: Any) -> None:
    """`check_gaussians`, and that they have one dimension."""
    check_gaussians(**gaussians)
    if len({g.dim for g in gaussians.values()}) > 1:
        listed = ", ".join(f"{name} has {g.dim}" for name, g in gaussians.items())
        raise ValueError(f"The Gaussians must have the same dimension, but {listed}.")


# The operations above return these classes, which need the class above.
from . import gaussian, information, linear, normal, potential  # noqa: E402
