"""A multiple of the identity."""

from typing import Any, final

import equinox as eqx
from jaxtyping import Array, Float

from .._batch import assemble
from .._indices import Selection
from .._inputs import Shape, Values, as_arrays, as_size
from .base import Scalar
from .elementwise import AbstractElementwise, to_log_scale


@final
class Isotropic(AbstractElementwise):
    """value · I in `dim` dimensions; the shape of the positive `value` is the batch shape.

    The leaf `log_scale` is ½ log(value), one number for all coordinates.

    >>> gj.Gaussian([0, 0], gj.Isotropic(4.0, 2)).stddev
    Array([2., 2.], dtype=float32)
    """

    log_scale: Scalar
    size: int = eqx.field(static=True)

    def __init__(self, value: Values, dim: int):
        # A Python number stays weakly typed, and takes the dtype of the mean it meets.
        scale: Any = value
        scale = float(scale) if type(value) in (int, float) else as_arrays(value=value)[0]
        self.log_scale = to_log_scale(scale, kind="variance", name="value", core_ndim=0)
        self.size = as_size(dim, "dim")

    @property
    def dim(self) -> int:
        return self.size

    @property
    def batch_shape(self) -> Shape:
        return self.log_scale.shape

    @property
    def log_scales(self) -> Float[Array, "*batch 1"]:
        return self.log_scale[..., None]

    def log_determinant(self) -> Scalar:
        return 2 * self.size * self.log_scale

    def submatrix(self, kept: Selection) -> "Isotropic":
        return assemble(Isotropic, log_scale=self.log_scale, size=len(kept))
