"""The operations in which every formula is written, once for all sizes."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax.numpy as jnp
from jaxtyping import Array

# A JAX array for `Arrays`, a NumPy array of `Entry` objects for `Unrolled`. Both have
# arithmetic, indexing, `.sum`, `.mT` and `.diagonal`, and broadcast over leading axes.
Tensor = Any


def average_if_close(entry: Array, mirror: Array, allowed: Array) -> Array:
    return jnp.where(abs(entry - mirror) <= allowed, 0.5 * (entry + mirror), jnp.nan)


class Backend(Protocol):
    def map(self, function: Callable[..., Any], *tensors: Tensor) -> Tensor:
        """Applies an elementwise JAX function."""
        ...

    def identity(self, like: Tensor) -> Tensor:
        """The identity matrix, with the size, rank and dtype of `like`."""
        ...

    def zeros_like(self, like: Tensor) -> Tensor:
        """Zeros, which unrolled arithmetic skips."""
        ...

    def transposed(self, matrix: Tensor) -> Tensor:
        """Aᵀ, laid out for elementwise work beside A."""
        ...

    def diagonal(self, matrix: Tensor) -> Tensor:
        """The diagonal of a square matrix."""
        ...

    def lower(self, matrix: Tensor, diagonal: Tensor) -> Tensor:
        """The triangular matrix with this diagonal and `matrix`'s entries below it."""
        ...

    def later_sums(self, x: Tensor) -> Tensor:
        """For each entry of the last axis, the sum of those after it."""
        ...

    def matvec(self, matrix: Tensor, x: Tensor) -> Tensor:
        """A x."""
        ...

    def vecmat(self, x: Tensor, matrix: Tensor) -> Tensor:
        """Aᵀ x."""
        return self.matvec(matrix.mT, x)

    def solve(self, factor: Tensor, x: Tensor, transpose: bool = False) -> Tensor:
        """L⁻¹ x or L⁻ᵀ x, for a lower triangular L."""
        ...

    def divide(self, factor: Tensor, triangle: Tensor) -> Tensor:
        """L⁻¹ T, for two lower triangular matrices."""
        return self.solve(factor[..., None, :, :], triangle.mT).mT

    def square(self, triangle: Tensor, transpose: bool = False) -> Tensor:
        """L Lᵀ or Lᵀ L, for a lower triangular L."""
        rows = triangle.mT if transpose else triangle
        return self.matvec(rows[..., None, :, :], rows)

    def cholesky(self, matrix: Tensor) -> Tensor:
        """The factor L of a symmetric matrix, not finite unless that is positive."""
        ...

    def symmetrize(self, matrix: Tensor, scale: Tensor) -> Tensor:
        """(A + Aᵀ)/2, with NaN where the two differ by more than `scale`ᵢ `scale`ⱼ."""
        allowed = scale[..., :, None] * scale[..., None, :]
        return self.map(average_if_close, matrix, self.transposed(matrix), allowed)

    def symmetric_cholesky(self, matrix: Tensor, scale: Tensor) -> Tensor:
        return self.cholesky(self.symmetrize(matrix, scale))

    def cholesky_tangent(self, factor: Tensor, tangent: Tensor) -> Tensor:
        """The lower triangular dL for which dL Lᵀ + L dLᵀ is the `tangent`, symmetrised."""
        ...

    def reorder(self, factor: Tensor, rows: Sequence[int]) -> Tensor:
        """`triangularize` for the given rows of a lower triangular factor."""
        ...

    def triangularize(self, matrix: Tensor, weights: Tensor | None = None) -> Tensor:
        """The factor L of A diag(w) Aᵀ, by orthogonal transformations of a wide A."""
        ...

    def extend(self, factor: Tensor, columns: Tensor) -> Tensor:
        """The factor of L Lᵀ + X Xᵀ. It has a derivative only at full rank."""
        ...

    def merge(self, first: Tensor, second: Tensor) -> Tensor:
        """The factor of A Aᵀ + B Bᵀ, for two lower triangular matrices of full rank."""
        ...
