"""The library's other decompositions, as kernels so that they see every batch axis."""

import jax.numpy as jnp

from . import library
from .arrays import Arrays
from .backend import Tensor
from .program import kernel


def _finite(matrix: Tensor) -> Tensor:
    # LAPACK is not promised to return on NaN.
    return jnp.where(jnp.isfinite(matrix), matrix, 0)


@kernel(2, unrolls=False)
def singular_values(ops: Arrays, matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """U, s and Vᵀ of a square matrix, with s descending."""
    left, values, right = jnp.linalg.svd(_finite(matrix), full_matrices=False)
    return left, values, right


@kernel(2, unrolls=False)
def eigenvalues(ops: Arrays, matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The ascending eigenvalues of a symmetric matrix, and its eigenvectors."""
    return jnp.linalg.eigh(_finite(matrix))[:]


@kernel(2, unrolls=False)
def orthonormal_basis(ops: Arrays, tall: Tensor) -> Tensor:
    """Q of the thin QR decomposition, at any rank. It is not to be differentiated."""
    return library.orthonormal_basis(tall, ops.tuning.devices)


@kernel(2, unrolls=False)
def triangular_part(ops: Arrays, tall: Tensor) -> Tensor:
    """R of the same."""
    return library.triangular_part(tall, ops.tuning.devices)
