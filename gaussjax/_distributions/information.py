"""The information form."""

from typing import ClassVar, final

from .._batch import become
from .._checks import compiled
from .._inputs import Values, as_array, common_dtype
from .._matrices import dense
from .._matrices.base import AbstractMatrix, Vector
from .._matrices.singular import has_singular_part
from .base import AbstractGaussian
from .parameters import as_location, build


@final
class InformationGaussian(AbstractGaussian):
    """N(Λ⁻¹η, Λ⁻¹), from η `(..., d)` and a precision `(..., d, d)` or matrix type.

    It works on the factor of Λ throughout. Conditioning and products are its cheap
    operations, and keep a structured precision structured.

    >>> gj.InformationGaussian([4, 1], [[4, 0], [0, 1]]).mean
    Array([1., 1.], dtype=float32)
    """

    vector: Vector
    matrix: AbstractMatrix
    is_information: ClassVar[bool] = True

    def __init__(self, eta: Values, precision: Values | AbstractMatrix):
        become(self, _with_precision(eta, "eta", precision))

    @staticmethod
    def from_mean(mean: Values, precision: Values | AbstractMatrix) -> "InformationGaussian":
        """N(μ, Λ⁻¹), held as η = Λ μ.

        >>> gj.InformationGaussian.from_mean([1], [[4]]).eta
        Array([4.], dtype=float32)
        """
        return _mean_to_eta(_with_precision(mean, "mean", precision))


def _with_precision(
    vector: Values, name: str, precision: Values | AbstractMatrix
) -> InformationGaussian:
    if isinstance(precision, AbstractMatrix) and has_singular_part(precision):
        raise ValueError(
            "precision must be positive definite, got a Singular matrix: with a flat "
            "direction there is no distribution. Use GaussianPotential, or add a prior."
        )
    dtype = common_dtype(vector, precision)
    vector = as_location(vector, name, dtype)
    if not isinstance(precision, AbstractMatrix):
        precision = dense.from_entries(as_array(precision, "precision", dtype), "precision")
    return build(InformationGaussian, vector, precision, (name, "precision"))


@compiled
def _mean_to_eta(g: InformationGaussian) -> InformationGaussian:
    return g._of(g.matrix.matvec(g.vector), g.matrix)
