"""Scoring points, drawing them, and the closed forms of one Gaussian."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Complex, Float, PRNGKeyArray

from .._batch import joint_shape
from .._checks import Faults, checked, compiled
from .._indices import as_mask
from .._inputs import Shape, Values, as_array, as_shape
from .._linalg import factors, fusion, special
from .._matrices.base import Scalar, Square, Vector
from .parameters import AbstractParameters

LOG_TAU = math.log(math.tau)


class PrincipalAxes(NamedTuple):
    lengths: Vector
    directions: Square


class Draw(NamedTuple):
    sample: Vector
    log_prob: Scalar


class AbstractDensity(AbstractParameters):
    """The methods that return arrays. Leading axes of x broadcast with the batch."""

    def log_prob(self, x: Values, *, mask: Values | None = None) -> Scalar:
        """log N(x; μ, Σ) for x of shape `(..., d)`: NaN at NaN, and −∞ at infinity.

        With a `mask` `(..., d)`, or `(..., 1)` for whole rows, it is the density of the
        coordinates marked True. The others may hold NaN.

        >>> g = gj.Gaussian([0, 0], [[2, 1], [1, 2]])
        >>> g.log_prob([[0, 0], [1, -1]])
        Array([-2.387..., -3.387...], dtype=float32)
        >>> g.log_prob([1, jnp.nan], mask=[True, False]).item()
        -1.5155...
        """
        return self._score(x, None if mask is None else as_mask(mask, self.dim), as_density=True)

    def mahalanobis_squared(self, x: Values, *, mask: Values | None = None) -> Scalar:
        """(x − μ)ᵀ Σ⁻¹ (x − μ), with a `mask` as in `log_prob`.

        >>> gj.Gaussian.standard(2).mahalanobis_squared([3, 4]).item()
        25.0
        """
        return self._score(x, None if mask is None else as_mask(mask, self.dim), as_density=False)

    @compiled
    def _score(self, x: Values, mask: Array | None, *, as_density: bool) -> Scalar:
        if mask is not None:
            return self._masked_score(x, mask, as_density)
        form = self.matrix.completed_square if self.is_information else self.matrix.inverse_form
        score = form(self._points(x, "x"), self.vector, with_determinant=as_density)
        return -0.5 * (score + self._rank_times(LOG_TAU)) if as_density else score

    def _masked_score(self, x: Values, mask: Array, as_density: bool) -> Scalar:
        x, present = self._observed(x, mask)
        mean = jnp.where(present, self._mean(), 0)
        if mask.shape[-1] == 1:
            score = self._score(jnp.where(present, x, self._mean()), None, as_density=as_density)
            return self._guarded(jnp.where(present[..., 0], score, 0))
        matrix = self.matrix.masked(present, inverse=self.is_information)
        score = matrix.inverse_form(x, mean, with_determinant=as_density)
        rank = (matrix.rank - (~present).sum(-1)).astype(self.dtype)
        return self._guarded(-0.5 * (score + rank * LOG_TAU) if as_density else score)

    def _rank_times(self, constant: float) -> Scalar:
        return jnp.asarray(self.matrix.rank, self.dtype) * constant

    def _log_volume(self) -> Scalar:
        """log det 2πΣ."""
        sign = -1 if self.is_information else 1
        return self._guarded(sign * self.matrix.log_determinant() + self._rank_times(LOG_TAU))

    @compiled
    def whiten(self, x: Values) -> Vector:
        """The standard normal coordinates of x; the inverse of `colorize`.

        >>> gj.Gaussian.diagonal([1, 1], stddev=[1, 2]).whiten([2, 5])
        Array([1., 2.], dtype=float32)
        """
        x, apply = self._points(x, "x"), self.matrix.apply_root
        if self.is_information:
            return self._guarded(apply(x, transpose=True) - apply(self.vector, inverse=True), 1)
        return self._guarded(apply(x - self.vector, inverse=True), 1)

    @compiled
    def colorize(self, z: Values) -> Vector:
        """μ + C z with C Cᵀ = Σ. C depends on the form and structure, as draws do.

        >>> gj.Gaussian.diagonal([1, 1], stddev=[1, 2]).colorize([1, 2])
        Array([2., 5.], dtype=float32)
        """
        return self.mean + self._apply_covariance_root(self._points(z, "z"))

    def sample(self, key: PRNGKeyArray, sample_shape: int | Sequence[int] = ()) -> Vector:
        """Reparameterised draws, of shape `(*sample_shape, *batch_shape, d)`.

        >>> gj.Gaussian.standard(3).sample(jax.random.key(0), 5).shape
        (5, 3)
        """
        return self._sample(key, shape=as_shape(sample_shape, "sample_shape"))

    def sample_and_log_prob(
        self, key: PRNGKeyArray, sample_shape: int | Sequence[int] = ()
    ) -> Draw:
        """The draws of `sample` and their log-densities, which then need no solve.

        >>> x, log_prob = gj.Gaussian.standard(3).sample_and_log_prob(jax.random.key(0), 5)
        >>> x.shape, log_prob.shape
        ((5, 3), (5,))
        """
        return self._draw(key, shape=as_shape(sample_shape, "sample_shape"))

    @compiled
    def _sample(self, key: PRNGKeyArray, *, shape: Shape) -> Vector:
        return self._draw(key, shape=shape).sample

    @compiled
    def _draw(self, key: PRNGKeyArray, *, shape: Shape) -> Draw:
        z = fusion.standard_normal(key, (*shape, *self.batch_shape, self.dim), self.dtype)
        square = factors.squared_norm(self.matrix.drop_unused(z))
        return Draw(self.colorize(z), -0.5 * (square + self._log_volume()))

    @compiled
    def entropy(self) -> Scalar:
        """½ log det 2πeΣ, in nats.

        >>> gj.Gaussian.standard(2).entropy().item()
        2.8378...
        """
        return 0.5 * self._log_volume() + self._rank_times(0.5)

    @compiled
    def log_mgf(self, t: Values) -> Scalar:
        """log E exp(tᵀx) = tᵀμ + ½ tᵀΣt.

        >>> gj.Gaussian([1, 0], jnp.eye(2)).log_mgf([2, 0]).item()
        4.0
        """
        mean, variance = self._projected(t)
        return mean + variance / 2

    @compiled
    def characteristic_function(self, t: Values) -> Complex[Array, "*batch"]:
        """E exp(i tᵀx) = exp(i tᵀμ − ½ tᵀΣt).

        >>> gj.Gaussian.standard(2).characteristic_function([1, 1]).item()
        (0.3678...+0j)
        """
        mean, variance = self._projected(t)
        return jnp.exp(jax.lax.complex(-variance / 2, mean))

    def _projected(self, t: Values) -> tuple[Scalar, Scalar]:
        t = self._points(t, "t")
        half = self._apply_covariance_root(t, transpose=True)
        return self._guarded(factors.dot(t, self._mean())), self._guarded(factors.dot(half, half))

    @compiled
    def principal_axes(self) -> PrincipalAxes:
        """The half-axes of the 1σ ellipsoid, longest first, and their directions as columns.

        >>> gj.Gaussian.diagonal([0, 0], stddev=[1, 2]).principal_axes().lengths
        Array([2., 1.], dtype=float32)
        """
        lengths, directions = special.principal_axes(self.matrix.root(inverse=self.is_information))
        return PrincipalAxes(self._guarded(lengths, 1), self._guarded(directions, 2))

    @checked
    def confidence_radius(self, level: Values) -> tuple[Float[Array, "*batch"], Faults]:
        """The Mahalanobis radius that holds `level` of the mass; `level` may be batched.

        >>> gj.Gaussian.standard(1).confidence_radius(0.95).item()
        1.9599...
        """
        level = as_array(level, "level", self.dtype)
        joint_shape(**{"the Gaussian": self.batch_shape, "level": level.shape})
        radius = special.chi_quantile(*jnp.broadcast_arrays(level, self._rank_times(1)))
        return self._guarded(radius), lambda: {
            "level must be a probability between 0 and 1, such as 0.95.": jnp.isnan(radius)
        }
