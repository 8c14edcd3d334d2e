"""Unnormalised Gaussian functions, whose precision may be singular or indefinite."""

from typing import final

import jax.numpy as jnp
from jaxtyping import Array, Bool

from .._batch import AbstractBatch, aligned, assemble, become, joint_shape
from .._checks import Faults, checked, compiled, not_finite, poison
from .._indices import BAD_INDICES, Indices, Selection, given_values, select, some
from .._inputs import Shape, Values, as_array, as_size, check_event, check_square, common_dtype
from .._linalg import factors
from .._linalg.library import matmul
from .._matrices import dense
from .._matrices.base import AbstractMatrix, Scalar, Square, Vector
from .density import LOG_TAU
from .information import InformationGaussian
from .parameters import as_location

_IMPROPER = (
    "The precision is not positive definite on the coordinates to integrate, so the "
    "integral diverges. Multiply by a prior's to_potential() first."
)


@final
class GaussianPotential(AbstractBatch):
    """exp(log_scale + ηᵀx − ½ xᵀΛx) for any symmetric Λ: a flat prior, a likelihood, a message.

    `*`, `/` and `**` act on the function, constant included.

    >>> p = gj.Gaussian([0], [[1]]).to_potential()
    >>> (p * p / p**0.5).precision
    Array([[1.5]], dtype=float32)
    """

    vector: Vector
    entries: Square
    constant: Scalar

    def __init__(self, eta: Values, precision: Values | AbstractMatrix, log_scale: Values = 0):
        dtype = common_dtype(eta, precision, log_scale)
        eta, log_scale = as_location(eta, "eta", dtype), as_array(log_scale, "log_scale", dtype)
        if isinstance(precision, AbstractMatrix):
            precision = _entries(precision)
        precision = as_array(precision, "precision", dtype)
        check_square(precision, "precision")
        check_event(eta, precision.shape[-1], "eta")
        joint_shape(eta=eta.shape[:-1], precision=precision.shape[:-2], log_scale=log_scale.shape)
        tolerance = dense.asymmetry_tolerance(precision)
        become(self, _checked(eta, precision, log_scale, tolerance=tolerance))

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
        shapes = self.vector.shape[:-1], self.entries.shape[:-2], self.constant.shape
        return jnp.broadcast_shapes(*shapes)

    @property
    @compiled
    def is_valid(self) -> Bool[Array, "*batch"]:
        """False for each member built from bad traced values; all its results are NaN."""
        finite = factors.all_finite(self.vector) & factors.all_finite(self.entries).all(-1)
        return finite & jnp.isfinite(self.constant)

    @property
    @compiled
    def eta(self) -> Vector:
        """η, of shape `(*batch_shape, d)`."""
        return poison(self.vector, self.is_valid, 1)

    @property
    @compiled
    def precision(self) -> Square:
        """Λ, of shape `(*batch_shape, d, d)`."""
        return poison(self._symmetric(), self.is_valid, 2)

    @property
    @compiled
    def log_scale(self) -> Scalar:
        """The logarithm of the value at x = 0."""
        return poison(self.constant, self.is_valid)

    def _symmetric(self) -> Square:
        """Λ, whatever an optimiser has done to the leaf."""
        return (self.entries + self.entries.mT) / 2

    def _block(self, rows: Selection, columns: Selection) -> Square:
        return rows.take(columns.take(self._symmetric()), -2)

    def _points(self, x: Values, name: str, dim: int) -> Vector:
        x = as_array(x, name, self.dtype)
        check_event(x, dim, name)
        joint_shape(**{"the potential": self.batch_shape, name: x.shape[:-1]})
        return x

    @compiled
    def log_value(self, x: Values) -> Scalar:
        """log_scale + ηᵀx − ½ xᵀΛx.

        >>> gj.GaussianPotential([1], [[0]], 2).log_value([3]).item()
        5.0
        """
        x = self._points(x, "x", self.dim)
        return self.log_scale + _quadratic(self.vector, self.entries, x)

    def __mul__(self, other: "GaussianPotential") -> "GaussianPotential":
        return self._times(other, sign=1) if isinstance(other, type(self)) else NotImplemented

    def __truediv__(self, other: "GaussianPotential") -> "GaussianPotential":
        return self._times(other, sign=-1) if isinstance(other, type(self)) else NotImplemented

    @compiled
    def _times(self, other: "GaussianPotential", *, sign: int) -> "GaussianPotential":
        if self.dim != other.dim:
            raise ValueError(
                f"The potentials must have the same dimension, got {self.dim} and {other.dim}. "
                "Use embed to put them on common coordinates."
            )
        joint_shape(left=self.batch_shape, right=other.batch_shape)
        return from_parts(
            self.vector + sign * other.vector,
            self.entries + sign * other.entries,
            self.constant + sign * other.constant,
        )

    @checked
    def __pow__(self, exponent: Values) -> tuple["GaussianPotential", Faults]:
        power = as_array(exponent, "exponent", self.dtype)
        joint_shape(**{"the potential": self.batch_shape, "exponent": power.shape})
        scaled = self.vector * power[..., None], self.entries * power[..., None, None]
        return from_parts(*scaled, self.constant * power), lambda: not_finite(power, "exponent", 0)

    def condition(self, indices: Indices, values: Values) -> "GaussianPotential":
        """The function of the other coordinates, ascending, with `x[indices] = values`.

        >>> gj.GaussianPotential([1, 2], jnp.eye(2)).condition(1, 1.0).log_scale.item()
        1.5
        """
        given = select(indices, self.dim)
        return self._condition(given, given_values(given, values, common_dtype(self, values)))

    @checked
    def _condition(self, given: Selection, values: Values) -> tuple["GaussianPotential", Faults]:
        values, kept = self._points(values, "values", len(given)), given.rest()
        eta = kept.take(self.vector) - factors.matvec(self._block(kept, given), values)
        fixed = _quadratic(given.take(self.vector), self._block(given, given), values)
        result = from_parts(
            eta, self._block(kept, kept), poison(self.log_scale + fixed, given.is_valid)
        )
        return result, lambda: {BAD_INDICES: ~given.is_valid, **not_finite(values, "values", 1)}

    def marginal(self, indices: Indices) -> "GaussianPotential":
        """The integral over all coordinates but these, which stay in the order given.

        Λ must be positive definite on the coordinates that go.

        >>> gj.Gaussian([1, 2], jnp.eye(2)).to_potential().marginal(1).eta
        Array([2.], dtype=float32)
        """
        return self._marginal(some(select(indices, self.dim)))

    @checked
    def _marginal(self, kept: Selection) -> tuple["GaussianPotential", Faults]:
        eta, entries, log_scale = kept.take(self.vector), self._block(kept, kept), self.log_scale
        if len(dropped := kept.rest()):
            part = _normalized(dropped.take(self.vector), self._block(dropped, dropped))
            cross = self._block(kept, dropped)
            cross = part.matrix.apply_root_to_rows(cross, transpose=False, inverse=True)
            eta -= factors.matvec(cross, part.matrix.apply_root(part.vector, inverse=True))
            entries -= matmul(cross, cross.mT)
            log_scale += _log_integral(part)
        result = from_parts(eta, entries, poison(log_scale, kept.is_valid))
        return result, lambda: {
            BAD_INDICES: ~kept.is_valid,
            _IMPROPER: self.is_valid & ~result.is_valid,
        }

    def embed(self, indices: Indices, dim: int) -> "GaussianPotential":
        """The function x ↦ self(x[indices]) of `dim` coordinates, flat in the others.

        >>> gj.GaussianPotential([5], [[1]]).embed([1], 3).eta
        Array([0., 5., 0.], dtype=float32)
        """
        places = select(indices, as_size(dim, "dim"))
        if len(places) != self.dim:
            raise ValueError(f"indices must name {self.dim} coordinates, got {len(places)}.")
        return self._embed(places)

    @checked
    def _embed(self, places: Selection) -> tuple["GaussianPotential", Faults]:
        entries = places.spread(places.spread(self.entries).mT)
        constant = poison(self.constant, places.is_valid)
        result = from_parts(places.spread(self.vector), entries, constant)
        return result, lambda: {BAD_INDICES: ~places.is_valid}

    @checked
    def normalize(self) -> tuple[InformationGaussian, Faults]:
        """The distribution that is proportional to this; Λ must be positive definite.

        >>> gj.GaussianPotential([2], [[4]]).normalize().mean
        Array([0.5], dtype=float32)
        """
        result = _normalized(self.eta, self._symmetric())
        return result, lambda: {_IMPROPER: self.is_valid & ~result.is_valid}

    @checked
    def log_normalizer(self) -> tuple[Scalar, Faults]:
        """The logarithm of the integral over x; Λ must be positive definite.

        >>> gj.GaussianPotential([0, 0], jnp.eye(2)).log_normalizer().item()
        1.8378...
        """
        result = self.constant + _log_integral(_normalized(self.eta, self._symmetric()))
        return result, lambda: {_IMPROPER: self.is_valid & jnp.isnan(result)}


def _quadratic(eta: Vector, entries: Square, x: Vector) -> Scalar:
    return (x * (eta - factors.matvec(entries, x) / 2)).sum(-1)


def _normalized(eta: Vector, entries: Square) -> InformationGaussian:
    packed = factors.cholesky(entries, dense.asymmetry_tolerance(entries))
    return InformationGaussian._of(eta, dense.from_packed(packed))


def _log_integral(g: InformationGaussian) -> Scalar:
    square = g.matrix.inverse_form(g.vector, jnp.zeros(g.dim, g.dtype))
    return (square - g.matrix.log_determinant() + g.dim * LOG_TAU) / 2


def from_parts(eta: Vector, entries: Square, constant: Scalar) -> GaussianPotential:
    parts = aligned((eta, eta.ndim - 1), (entries, entries.ndim - 2), (constant, constant.ndim))
    return assemble(GaussianPotential, vector=parts[0], entries=parts[1], constant=parts[2])


@compiled
def _entries(matrix: AbstractMatrix) -> Square:
    return poison(matrix.as_array(), matrix.is_valid, 2)


@checked
def _checked(
    eta: Vector, entries: Square, constant: Scalar, *, tolerance: float
) -> tuple[GaussianPotential, Faults]:
    result = from_parts(eta, factors.symmetrize_indefinite(entries, tolerance), constant)
    return result, lambda: {
        **not_finite(eta, "eta", 1),
        **not_finite(entries, "precision", 2),
        **not_finite(constant, "log_scale", 0),
        "precision is not symmetric. If it has drifted, pass (A + Aᵀ)/2.": ~result.is_valid,
    }
