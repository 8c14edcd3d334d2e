"""The algebra of a Gaussian process, on kernel matrices that have been evaluated.

Both posteriors write f(x) = m(x) + φ(x)ᵀv + r(x). The features φ whiten the kernel at the
data or at the inducing points, v is standard normal a priori, and r is left as it was.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from .. import regression
from .._checks import Faults, checked, not_finite, poison
from .._distributions import normal
from .._distributions.base import AbstractGaussian
from .._distributions.gaussian import Gaussian
from .._distributions.normal import Normal
from .._linalg import factors, semidefinite
from .._linalg.library import matmul
from .._linalg.refine import not_negative
from .._matrices import dense, singular

Vector = Float[Array, " count"]
Matrix = Float[Array, "rows columns"]
Scalar = Float[Array, ""]

_NOT_FINITE = (
    "The kernel or the mean gives NaN or infinity. Check the inputs, and the kernel's parameters."
)
_NOT_A_KERNEL = "The kernel's matrix is not symmetric and positive semidefinite."


class Exact(NamedTuple):
    """Here v is the whitened data, which is known."""

    covariance: dense.Dense
    mean: Vector

    def features(self, cross: Matrix) -> Matrix:
        return self.covariance.apply_root(cross, inverse=True)

    def doubt(self, features: Matrix) -> Matrix:
        return features[:, :0]


class Sparse(NamedTuple):
    whitener: Matrix
    posterior: AbstractGaussian

    @property
    def mean(self) -> Vector:
        return self.posterior.mean

    def features(self, cross: Matrix) -> Matrix:
        return matmul(cross, self.whitener.T)

    def doubt(self, features: Matrix) -> Matrix:
        """A root of the covariance of φᵀv."""
        return self.posterior._apply_covariance_root(features, transpose=True)


Weights = Exact | Sparse


def _faults(y: Vector, *values: Array) -> dict[str, Array]:
    return {
        **not_finite(y, "y", 1),
        _NOT_FINITE: ~jnp.array([jnp.isfinite(x).all() for x in values]).all(),
    }


@checked
def exact(
    y: Vector, mean: Vector, noise: Array, kernel: Matrix, *, is_symmetric: bool
) -> tuple[tuple[Exact, Scalar], Faults]:
    is_noise = ((noise >= 0) & (noise < jnp.inf)).all()
    total = kernel + jnp.where(jnp.eye(len(y), dtype=bool), poison(noise, is_noise), 0)
    packed = factors.cholesky(total, None if is_symmetric else dense.asymmetry_tolerance(total))
    outputs = Gaussian._of(mean, dense.from_packed(packed))
    y = poison(y, jnp.isfinite(y).all())
    return (Exact(dense.from_packed(packed), outputs.whiten(y)), outputs.log_prob(y)), lambda: {
        **_faults(y, mean, kernel),
        "noise_variance must be finite and not negative.": ~is_noise,
        "The kernel's matrix plus the noise is not symmetric and positive definite to within "
        f"{y.dtype} rounding. Raise noise_variance, or use float64.": ~outputs.is_valid,
    }


@checked
def sparse(
    y: Vector, mean: Vector, noise: Array, inner: Matrix, cross: Matrix, variance: Vector
) -> tuple[tuple[Sparse, Scalar], Faults]:
    symmetric = factors.symmetrize(inner, tolerance=dense.asymmetry_tolerance(inner))
    whitener = semidefinite.whitener(symmetric)
    features = matmul(cross, whitener.T)
    prior = Gaussian.standard(len(inner))
    posterior, log_evidence, _ = regression.fit(
        features, y - mean, noise_variance=noise, prior=prior
    )
    assert log_evidence is not None
    unexplained = ((variance - factors.squared_norm(features)) / noise).sum()
    return (Sparse(whitener, posterior), log_evidence - not_negative(unexplained) / 2), lambda: {
        **_faults(y, mean, inner, cross),
        "With inducing points noise_variance must be positive and finite.": (
            ~jnp.isfinite(jnp.log(noise)).all()
        ),
        _NOT_A_KERNEL: ~jnp.isfinite(whitener).all(),
    }


@checked
def joint(
    mean: Vector, kernel: Matrix, cross: Matrix | None, weights: Weights | None
) -> tuple[Gaussian, Faults]:
    """The prior, or with `weights` the posterior."""
    center, covariance = (
        mean,
        factors.symmetrize(kernel, tolerance=dense.asymmetry_tolerance(kernel)),
    )
    if weights is not None and cross is not None:
        features = weights.features(cross)
        doubt, center = weights.doubt(features), mean + matmul(features, weights.mean)
        covariance += matmul(doubt, doubt.T) - matmul(features, features.T)
    result = Gaussian._of(center, singular.from_difference(covariance, kernel.diagonal()))
    return result, lambda: {
        _NOT_FINITE: ~jnp.isfinite(mean).all() | ~jnp.isfinite(kernel).all(),
        _NOT_A_KERNEL: jnp.isfinite(center).all() & ~result.is_valid,
    }


@checked
def marginals(
    mean: Vector, variance: Vector, cross: Matrix, weights: Weights
) -> tuple[Normal, Faults]:
    features = weights.features(cross)
    rest = not_negative(poison(variance, variance >= 0) - factors.squared_norm(features))
    spread = rest + factors.squared_norm(weights.doubt(features))
    result = normal.from_variance(mean + factors.matvec(features, weights.mean), spread, True)
    return result, lambda: {
        _NOT_FINITE: ~jnp.isfinite(mean + variance).all() | ~jnp.isfinite(cross).all(),
        _NOT_A_KERNEL: (variance < 0).any(),
    }
