"""The inverse of a structured matrix, which keeps that structure's costs."""

from typing import final

import jax.numpy as jnp
from jaxtyping import Array, Bool

from .._indices import Selection
from .._inputs import Shape
from .base import AbstractMatrix, Mask, Scalar, Square, Vector


@final
class Inverse(AbstractMatrix):
    """M⁻¹, held as M. A change of form gives it where the inverse has no type of its own.

    >>> g = gj.Gaussian([0, 0], gj.LowRank(diagonal=[1, 1], factor=[[1], [1]]))
    >>> type(g.to_information().matrix.inner).__name__
    'LowRank'
    """

    inner: AbstractMatrix

    @property
    def dim(self) -> int:
        return self.inner.dim

    @property
    def batch_shape(self) -> Shape:
        return self.inner.batch_shape

    @property
    def is_valid(self) -> Bool[Array, "*batch"]:
        return self.inner.is_valid

    def log_determinant(self) -> Scalar:
        return -self.inner.log_determinant()

    def apply_root(self, x: Vector, *, transpose: bool = False, inverse: bool = False) -> Vector:
        return self.inner.apply_root(x, transpose=not transpose, inverse=not inverse)

    def as_array(self, *, inverse: bool = False) -> Square:
        return self.inner.as_array(inverse=not inverse)

    def main_diagonal(self, *, inverse: bool = False) -> Vector:
        return self.inner.main_diagonal(inverse=not inverse)

    def matvec(self, x: Vector, *, inverse: bool = False) -> Vector:
        return self.inner.matvec(x, inverse=not inverse)

    def inverse(self) -> AbstractMatrix:
        return self.inner

    def masked(self, mask: Mask, *, inverse: bool = False) -> AbstractMatrix:
        return self.inner.masked(mask, inverse=not inverse)

    # A block of the inverse is the inverse of a Schur complement, and the reverse.

    def submatrix(self, kept: Selection) -> AbstractMatrix:
        if len(kept) == self.dim:
            return self.inner.submatrix(kept).inverse()
        nothing = jnp.zeros(self.dim - len(kept), self.dtype)
        return self.inner.eliminate(kept.rest(), kept, nothing)[0].inverse()

    def eliminate(
        self, dropped: Selection, kept: Selection, x: Vector
    ) -> tuple[AbstractMatrix, Vector]:
        block = self.inner.submatrix(kept)
        pull = self.inner.apply_block(kept, dropped, x)
        return block.inverse(), -block.matvec(pull, inverse=True)
