"""The multivariate Gaussian for JAX, in moment form and in information form."""

from . import diffusion, gp, interop, kalman, nn, plot, regression
from ._checks import runtime_checks
from ._distributions.base import AbstractGaussian
from ._distributions.divergences import (
    cross_entropy,
    kl_divergence,
    kl_terms,
    mutual_information,
    wasserstein_squared,
)
from ._distributions.gaussian import Gaussian
from ._distributions.information import InformationGaussian
from ._distributions.joining import concatenate, stack
from ._distributions.linear import LinearGaussian
from ._distributions.mixture import Mixture
from ._distributions.moments import Moments
from ._distributions.normal import Normal
from ._distributions.potential import GaussianPotential
from ._distributions.product import product
from ._inference.gibbs import gibbs
from ._inference.laplace import laplace
from ._inference.mixtures import fit_mixture
from ._matrices.base import AbstractMatrix
from ._matrices.block_diagonal import BlockDiagonal
from ._matrices.dense import Dense
from ._matrices.diagonal import Diagonal
from ._matrices.inverse import Inverse
from ._matrices.isotropic import Isotropic
from ._matrices.kronecker import Kronecker
from ._matrices.low_rank import LowRank
from ._matrices.singular import Singular
from ._saving import load, save

__all__ = [
    "AbstractGaussian",
    "AbstractMatrix",
    "BlockDiagonal",
    "Dense",
    "Diagonal",
    "Gaussian",
    "GaussianPotential",
    "InformationGaussian",
    "Inverse",
    "Isotropic",
    "Kronecker",
    "LinearGaussian",
    "LowRank",
    "Mixture",
    "Moments",
    "Normal",
    "Singular",
    "concatenate",
    "cross_entropy",
    "diffusion",
    "fit_mixture",
    "gibbs",
    "gp",
    "interop",
    "kalman",
    "kl_divergence",
    "kl_terms",
    "laplace",
    "load",
    "mutual_information",
    "nn",
    "plot",
    "product",
    "regression",
    "runtime_checks",
    "save",
    "stack",
    "wasserstein_squared",
]
