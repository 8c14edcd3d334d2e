"""Gaussians from the outputs of a network, and the variational bounds that train them."""

from ._bounds import Elbo, elbo, importance_weighted_bound
from ._heads import CovarianceType, GaussianHead, from_outputs, output_size
from ._tanh import TanhGaussian

__all__ = [
    "CovarianceType",
    "Elbo",
    "GaussianHead",
    "TanhGaussian",
    "elbo",
    "from_outputs",
    "importance_weighted_bound",
    "output_size",
]
