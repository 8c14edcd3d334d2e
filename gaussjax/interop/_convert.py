"""The conversions. A matrix that arrives in float64 is factorised before it is rounded."""

from typing import Any

import numpy as np

from .._distributions.base import AbstractGaussian
from .._distributions.gaussian import Gaussian
from .._distributions.mixture import Mixture
from .._distributions.normal import Normal
from .._extras import require
from .._linalg.library import host_cholesky
from .._matrices.diagonal import Diagonal
from .._matrices.isotropic import Isotropic
from .._matrices.singular import Singular


def to_numpyro(law: AbstractGaussian | Normal | Mixture) -> Any:
    """A NumPyro distribution that scores and draws through `law`, so its structure is kept.

    >>> gj.interop.to_numpyro(gj.Gaussian(jnp.zeros((5, 2)), jnp.eye(2))).shape()
    (5, 2)
    """
    if not isinstance(law, AbstractGaussian | Normal | Mixture):
        raise TypeError(f"law must be a Gaussian, a Normal or a Mixture, got {type(law).__name__}.")
    require("numpyro", "to_numpyro", "numpyro")
    from ._numpyro import Adapter

    return Adapter(law)


def to_scipy(law: AbstractGaussian | Normal) -> Any:
    """SciPy's frozen `multivariate_normal` for one Gaussian, or its `norm` for a `Normal`.

    >>> gj.interop.to_scipy(gj.Gaussian([1, 2], jnp.eye(2))).mean
    array([1., 2.])
    """
    stats = require("scipy.stats", "to_scipy", "scipy")
    if isinstance(law, Normal):
        if law.event_ndims:
            raise ValueError("SciPy's norm has no event axes to sum over. Pass law.to_gaussian().")
        return stats.norm(np.asarray(law.mean, float), np.asarray(law.stddev, float))
    if not isinstance(law, AbstractGaussian):
        raise TypeError(f"law must be a Gaussian or a Normal, got {type(law).__name__}.")
    if law.batch_shape:
        raise ValueError(
            f"SciPy holds one Gaussian, got batch shape {law.batch_shape}. Convert each member."
        )
    mean, factor = np.asarray(law.mean, float), np.asarray(law.cholesky, float)
    if law.matrix.rank < law.dim:
        return stats.multivariate_normal(mean, factor @ factor.T, allow_singular=True)
    return stats.multivariate_normal(mean, stats.Covariance.from_cholesky(factor))


def from_scipy(frozen: Any) -> Gaussian | Normal:
    """A Gaussian from a frozen `multivariate_normal`, or a `Normal` from a frozen `norm`.

    The covariance is `Singular` if SciPy's lacks full rank.
    """
    stats = require("scipy.stats", "from_scipy", "scipy")
    if isinstance(getattr(frozen, "dist", None), type(stats.norm)):
        return Normal(frozen.mean(), stddev=frozen.std())
    if not isinstance(frozen, type(stats.multivariate_normal())):
        raise TypeError(
            "frozen must come from scipy.stats.multivariate_normal(mean, cov) or "
            f"scipy.stats.norm(loc, scale), got {type(frozen)}."
        )
    if frozen.cov_object.rank < frozen.dim:
        return Gaussian(frozen.mean, Singular(frozen.cov))
    return Gaussian.from_cholesky(frozen.mean, host_cholesky(frozen.cov))


def from_sklearn(model: Any) -> Mixture:
    """The `Mixture` of a fitted `GaussianMixture`, in the structure of its covariance type."""
    if not isinstance(model, require("sklearn.mixture", "from_sklearn", "sklearn").GaussianMixture):
        raise TypeError(f"model must be a GaussianMixture, got {type(model).__name__}.")
    if not hasattr(model, "covariances_"):
        raise ValueError("model has not been fitted. Call its fit method first.")
    means, spread = model.means_, model.covariances_
    match model.covariance_type:
        case "spherical":
            components = Gaussian(means, Isotropic(spread, means.shape[-1]))
        case "diag":
            components = Gaussian(means, Diagonal(spread))
        case _:
            components = Gaussian.from_cholesky(means, host_cholesky(spread))
    return Mixture(components, weights=model.weights_)
