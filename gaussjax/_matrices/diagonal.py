"""A diagonal matrix."""

from typing import final

from .._batch import assemble
from .._indices import Selection
from .._inputs import Shape, Values, as_arrays, check_vector
from .base import Scalar, Vector
from .elementwise import AbstractElementwise, to_log_scale


@final
class Diagonal(AbstractElementwise):
    """diag(values), for positive `values` of shape `(..., d)`.

    The leaf `log_scale` is ½ log(values): as a covariance, the log standard deviations.

    >>> gj.Gaussian([0, 0], gj.Diagonal([1, 4])).stddev
    Array([1., 2.], dtype=float32)
    """

    log_scale: Vector

    def __init__(self, values: Values):
        (values,) = as_arrays(values=values)
        check_vector(values, "values", "For a multiple of the identity use Isotropic.")
        self.log_scale = to_log_scale(values, kind="variance", name="values", core_ndim=1)

    @property
    def dim(self) -> int:
        return self.log_scale.shape[-1]

    @property
    def batch_shape(self) -> Shape:
        return self.log_scale.shape[:-1]

    @property
    def log_scales(self) -> Vector:
        return self.log_scale

    def log_determinant(self) -> Scalar:
        return 2 * self.log_scale.sum(-1)

    def submatrix(self, kept: Selection) -> "Diagonal":
        return assemble(Diagonal, log_scale=kept.take(self.log_scale))
