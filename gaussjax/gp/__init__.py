"""Gaussian-process regression, exact or through inducing points."""

from ._kernels import RBF, AbstractKernel, Linear, Matern, Periodic, RationalQuadratic
from ._process import GaussianProcess, Posterior

__all__ = [
    "RBF",
    "AbstractKernel",
    "GaussianProcess",
    "Linear",
    "Matern",
    "Periodic",
    "Posterior",
    "RationalQuadratic",
]
