"""Bayesian linear regression: y = Φ w + noise, with a Gaussian or a flat prior on w."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from ._batch import assemble, joint_shape, with_last_batch_axis
from ._checks import Faults, checked, not_finite, poison
from ._distributions import linear, normal
from ._distributions.base import AbstractGaussian, check_gaussians
from ._distributions.gaussian import Gaussian
from ._distributions.normal import Normal
from ._inputs import Values, as_array, check_event, common_dtype
from ._linalg import factors, least_squares
from ._matrices import dense
from ._matrices.diagonal import Diagonal

__all__ = ["Regression", "fit"]

Features = Float[Array, "*#batch rows dim"]
PerRow = Float[Array, "*#batch #rows"]


class Regression(NamedTuple):
    posterior: AbstractGaussian
    # None under a flat prior.
    log_evidence: Float[Array, "*batch"] | None
    # Of shape `(*batch, 1)`, or None if each row had its own.
    noise_variance: PerRow | None

    def predict(self, features: Values, *, noise_variance: Values | None = None) -> Normal:
        """The law of each new target, noise included, for features `(..., n, d)` or `(d,)`.

        `noise_variance` replaces that of the fit, and 0 leaves the noise out. It is needed
        if each row of the fit had its own.
        """
        dtype = common_dtype(self, features, noise_variance)
        features = as_array(features, "features", dtype)
        check_event(features, self.posterior.dim, "features")
        if features.ndim == 1:
            return self.predict(features[None], noise_variance=noise_variance)[..., 0]
        noise = self.noise_variance if noise_variance is None else noise_variance
        if noise is None:
            raise ValueError(
                "Each row of the fit had its own noise, so pass noise_variance for the new rows."
            )
        noise = _per_row(noise, features, dtype)
        return _predict(self.posterior, features, noise, may_vanish=noise_variance is not None)


def fit(
    features: Values,
    targets: Values,
    *,
    noise_variance: Values,
    prior: AbstractGaussian | None = None,
) -> Regression:
    """The posterior of the weights, from features `(..., n, d)` and targets `(..., n)`.

    `noise_variance` is a scalar, or `(..., n)` for each row. With no `prior` the mean is the
    least-squares solution, and the features must have full rank. A posterior serves as the
    prior of more rows, and the `log_evidence`s then add up.

    >>> line = gj.regression.fit([[1, 0], [1, 1], [1, 2]], [1, 3, 5], noise_variance=0.01)
    >>> line.predict([[1, 10]]).mean.round()
    Array([21.], dtype=float32)
    """
    dtype = common_dtype(features, targets, noise_variance, prior)
    features, targets = as_array(features, "features", dtype), as_array(targets, "targets", dtype)
    if features.ndim < 2 or 0 in features.shape[-2:]:
        raise ValueError(
            f"features must have shape (..., n, d), not empty; got {features.shape}. "
            "For one feature pass x[:, None]."
        )
    rows, dim = features.shape[-2:]
    check_event(targets, rows, "targets")
    if prior is not None:
        check_gaussians(prior=prior)
        check_event(features, prior.dim, "features, to suit the prior,")
    elif rows < dim:
        raise ValueError(f"{dim} features need as many rows, or a prior; got {rows} rows.")
    return _fit(features, targets, _per_row(noise_variance, features, dtype), prior)


def _per_row(noise_variance: Values, features: Features, dtype: jnp.dtype) -> PerRow:
    noise, rows = as_array(noise_variance, "noise_variance", dtype), features.shape[-2]
    if noise.shape[-1:] not in ((), (1,), (rows,)):
        raise ValueError(
            f"noise_variance must be a scalar or have shape (..., {rows}), got {noise.shape}."
        )
    return noise if noise.ndim else noise.reshape(1)


@checked
def _fit(
    features: Features, targets: PerRow, noise: PerRow, prior: AbstractGaussian | None
) -> tuple[Regression, Faults]:
    shapes = {"features": features.shape[:-2], "targets": targets.shape[:-1]}
    shapes |= {
        "noise_variance": noise.shape[:-1],
        "prior": () if prior is None else prior.batch_shape,
    }
    batch = joint_shape(**shapes)
    log_scale = jnp.log(noise) / 2
    posterior: AbstractGaussian
    if prior is None:
        posterior, log_evidence = _flat_posterior(features, targets, noise), None
    else:
        each = jnp.broadcast_to(log_scale, (*noise.shape[:-1], targets.shape[-1]))
        likelihood = linear.from_parts(features, None, assemble(Diagonal, log_scale=each))
        posterior, log_evidence = likelihood.update(prior, targets)
    shared = jnp.broadcast_to(noise, (*batch, 1)) if noise.shape[-1] == 1 else None
    return Regression(posterior, log_evidence, shared), lambda: {
        **not_finite(features, "features", 2),
        **not_finite(targets, "targets", 1),
        "noise_variance must be positive and finite.": ~jnp.isfinite(log_scale).all(-1),
        "The features are linearly dependent to within rounding, so a flat prior leaves the "
        "weights undetermined. Pass a prior, drop a feature, or use float64.": (
            ~posterior.is_valid & (prior is None)
        ),
    }


def _flat_posterior(features: Features, targets: PerRow, noise: PerRow) -> Gaussian:
    # Rows are weighed only against each other, so that equal noises round nothing.
    least = noise.min(-1)
    if noise.shape[-1] > 1:
        weights = jnp.sqrt(least[..., None] / noise)
        features, targets = features * weights[..., None], targets * weights
    packed, mean = least_squares.solve(features, targets)
    covariance = dense.from_root(
        factors.root(packed, inverse=True) * jnp.sqrt(least)[..., None, None]
    )
    return Gaussian._of(poison(mean, factors.all_finite(noise), 1), covariance)


@checked
def _predict(
    posterior: AbstractGaussian, features: Features, noise: PerRow, *, may_vanish: bool
) -> tuple[Normal, Faults]:
    shapes = {"features": features.shape[:-2], "noise_variance": noise.shape[:-1]}
    joint_shape(posterior=posterior.batch_shape, **shapes)
    mean, variance = with_last_batch_axis(posterior)._projected(features)
    result = normal.from_variance(mean, variance + poison(noise, noise >= 0), may_vanish)
    return result, lambda: {
        **not_finite(features, "features", 2),
        "noise_variance must be finite and not negative.": ~((noise >= 0) & (noise < jnp.inf)).all(
            -1
        ),
    }
