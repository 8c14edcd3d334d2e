"""The moment form."""

from typing import ClassVar, final

import jax.numpy as jnp

from .._batch import assemble, become
from .._inputs import Values, as_arrays, as_size, check_event, common_dtype
from .._matrices import dense, singular
from .._matrices.base import AbstractMatrix, Vector
from .._matrices.diagonal import Diagonal
from .._matrices.elementwise import one_scale, to_log_scale
from .._matrices.isotropic import Isotropic
from .base import AbstractGaussian
from .fitting import estimate
from .parameters import as_location, build


@final
class Gaussian(AbstractGaussian):
    """N(μ, Σ), from a mean `(..., d)` and a covariance `(..., d, d)` or matrix type.

    An array is factorised once. It must be positive definite, or with `allow_singular`
    positive semidefinite; the density is then the one on the support.

    >>> g = gj.Gaussian([0, 1], [[2, 1], [1, 2]])
    >>> g.batch_shape, g.event_shape
    ((), (2,))
    """

    vector: Vector
    matrix: AbstractMatrix
    is_information: ClassVar[bool] = False

    def __init__(
        self, mean: Values, covariance: Values | AbstractMatrix, *, allow_singular: bool = False
    ):
        dtype = common_dtype(mean, covariance)
        mean = as_location(mean, "mean", dtype)
        covariance = singular.as_covariance(covariance, "covariance", dtype, allow_singular)
        become(self, build(Gaussian, mean, covariance, ("mean", "covariance")))

    @staticmethod
    def from_cholesky(mean: Values, factor: Values) -> "Gaussian":
        """N(μ, L Lᵀ) for a lower triangular L, which is used as it is.

        >>> gj.Gaussian.from_cholesky([0, 0], [[1, 0], [1, 1]]).variance
        Array([1., 2.], dtype=float32)
        """
        mean, factor = as_arrays(mean=mean, factor=factor)
        mean = as_location(mean, "mean", mean.dtype)
        return build(Gaussian, mean, dense.from_cholesky(factor), ("mean", "factor"))

    @staticmethod
    def diagonal(
        mean: Values,
        *,
        stddev: Values | None = None,
        variance: Values | None = None,
        log_stddev: Values | None = None,
        log_variance: Values | None = None,
    ) -> "Gaussian":
        """Independent coordinates, with exactly one scale of shape `(..., d)` or `()`.

        A scalar serves all coordinates, and trains as one number.

        >>> gj.Gaussian.diagonal([0, 0], variance=4).stddev
        Array([2., 2.], dtype=float32)
        """
        kind, given = one_scale(stddev, variance, log_stddev, log_variance)
        mean, scale = as_arrays(**{"mean": mean, kind: given})
        mean = as_location(mean, "mean", mean.dtype)
        log_scale = to_log_scale(scale, kind=kind, name=kind, core_ndim=min(scale.ndim, 1))
        matrix: AbstractMatrix
        if scale.ndim == 0:
            matrix = assemble(Isotropic, log_scale=log_scale, size=mean.shape[-1])
        else:
            check_event(scale, mean.shape[-1], f"{kind}, unless it is a scalar,")
            matrix = assemble(Diagonal, log_scale=log_scale)
        return build(Gaussian, mean, matrix, ("mean", kind))

    @staticmethod
    def standard(dim: int) -> "Gaussian":
        """N(0, I). Like a Python number, it takes the dtype of what it is used with.

        >>> gj.Gaussian.standard(2).mean
        Array([0., 0.], dtype=float32)
        """
        dim = as_size(dim, "dim")
        identity = assemble(Isotropic, log_scale=jnp.full((), 0.0), size=dim)
        return assemble(Gaussian, vector=jnp.full(dim, 0.0), matrix=identity)

    @staticmethod
    def fit(
        x: Values,
        *,
        weights: Values | None = None,
        ddof: float = 0,
        allow_singular: bool = False,
    ) -> "Gaussian":
        """The mean and covariance of the rows of x `(..., n, d)`, without forming XᵀX.

        `weights` `(..., n)` are frequencies, and the divisor is Σw − `ddof`. A row of
        weight zero is left out, even if it holds NaN.

        >>> gj.Gaussian.fit([[1], [2], [3]], ddof=1).mean
        Array([2.], dtype=float32)
        """
        return Gaussian._of(*estimate(x, weights, ddof, allow_singular))
