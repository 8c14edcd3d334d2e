"""The library's other decompositions, as kernels so that they see every batch axis."""

import jax.numpy as jnp

from . import library
from .backend import Backend, Tensor
from .program import kernel


def _finite(matrix: Tensor) -> Tensor:
    # LAPACK is not promised to return on NaN.
    return jnp.where(jnp.isfinite(matrix), matrix, 0)


@kernel(2, unrolls=False)
def singular_values(ops: Backend, matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """U, s and Vᵀ of a square matrix, with s descending."""
    return library.singular_values(_finite(matrix))


@kernel(2, unrolls=False)
def eigenvalues(ops: Backend, matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The ascending eigenvalues of a symmetric matrix, and its eigenvectors."""
    return library.eigenvalues(_finite(matrix))


@kernel(2, unrolls=False)
def orthonormal_basis(ops: Backend, tall: Tensor) -> Tensor:
    """Q of the thin QR decomposition, at any rank. It is not to be differentiated."""
    return library.orthonormal_basis(tall)


@kernel(2, unrolls=False)
def triangular_part(ops: Backend, tall: Tensor) -> Tensor:
    """R of the same."""
    return library.triangular_part(tall)
