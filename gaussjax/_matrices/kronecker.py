"""A Kronecker product."""

from typing import final

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from .._batch import become
from .._indices import Selection, select
from .._inputs import Values
from .._linalg import factors
from .base import AbstractMatrix, Scalar, Square, Vector
from .composite import AbstractComposite
from .dense import Dense, from_packed

Grid = Float[Array, "*batch rows columns"]


@final
class Kronecker(AbstractComposite):
    """A ⊗ B, as `jnp.kron` orders it; each is an array or a matrix type.

    It is the covariance of `x.ravel()`, where A couples the rows of x and B its columns.

    >>> gj.Gaussian(jnp.zeros(4), gj.Kronecker(gj.Diagonal([1, 4]), jnp.eye(2))).stddev
    Array([1., 1., 2., 2.], dtype=float32)
    """

    parts: tuple[AbstractMatrix, ...]

    def __init__(self, a: Values | AbstractMatrix, b: Values | AbstractMatrix):
        become(self, self._parse({"a": a, "b": b}))

    @property
    def a(self) -> AbstractMatrix:
        return self.parts[0]

    @property
    def b(self) -> AbstractMatrix:
        return self.parts[1]

    @property
    def dim(self) -> int:
        return self.a.dim * self.b.dim

    def _as_grid(self, x: Vector) -> Grid:
        return x.reshape(*x.shape[:-1], self.a.dim, self.b.dim)

    def log_determinant(self) -> Scalar:
        return self.b.dim * self.a.log_determinant() + self.a.dim * self.b.log_determinant()

    def apply_root(self, x: Vector, *, transpose: bool = False, inverse: bool = False) -> Vector:
        grid = self.b.apply_root_to_rows(self._as_grid(x), transpose=transpose, inverse=inverse)
        return _flat(self.a.apply_root_to_rows(grid.mT, transpose=transpose, inverse=inverse).mT)

    def main_diagonal(self, *, inverse: bool = False) -> Vector:
        a, b = (part.main_diagonal(inverse=inverse) for part in self.parts)
        return _flat(a[..., None] * b[..., None, :])

    def as_array(self, *, inverse: bool = False) -> Square:
        return _kron(*(part.as_array(inverse=inverse) for part in self.parts))

    def to_dense(self) -> Dense:
        return from_packed(factors.pack(_kron(*(part.cholesky() for part in self.parts))))

    def _axes(self, indices: np.ndarray) -> tuple[Selection, Selection] | None:
        """The rows and columns, if `indices` runs row by row through all their crossings."""
        rows, columns = np.divmod(indices, self.b.dim)
        width = np.count_nonzero(rows == rows[0])
        rows, columns = rows[::width], columns[:width]
        if not np.array_equal(np.add.outer(rows * self.b.dim, columns).ravel(), indices):
            return None
        return select(rows, self.a.dim), select(columns, self.b.dim)

    def submatrix(self, kept: Selection) -> AbstractMatrix:
        if kept.static is not None and (axes := self._axes(np.asarray(kept.array))):
            return self._of([self.a.restricted(axes[0]), self.b.restricted(axes[1])])
        return super().submatrix(kept)

    def _eliminate_in_parts(self, kept: np.ndarray, x: Vector) -> tuple["Kronecker", Vector] | None:
        if not (axes := self._axes(kept)):
            return None
        (rows, columns), grid = axes, self._as_grid(x)
        if len(columns) == self.b.dim:
            a, shift = self.a.eliminate_rows(rows.rest(), rows, rows.rest().take(grid.mT))
            return self._of([a, self.b]), _flat(shift.mT)
        if len(rows) == self.a.dim:
            b, shift = self.b.eliminate_rows(columns.rest(), columns, columns.rest().take(grid))
            return self._of([self.a, b]), _flat(shift)
        return None


def _flat(grid: Grid) -> Vector:
    return lax.collapse(grid, -2)


def _kron(a: Square, b: Square) -> Square:
    product = jnp.expand_dims(a, (-3, -1)) * jnp.expand_dims(b, (-4, -2))
    return lax.collapse(_flat(product), -3, -1)
