"""Calls into BLAS and LAPACK, or the device's own libraries."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from . import tuning

Matrix = Float[Array, "*#batch rows columns"]


def matmul(a: Matrix, b: Matrix) -> Matrix:
    """A B at full precision; a GPU would otherwise round the operands to TF32."""
    if a.ndim > 1 and tuning.count(a.shape[-1:]) >= tuning.LONG_SUM:
        few, most = sorted(map(tuning.count, (a.shape[-2:-1], b.shape[-1:])))
        if few == 1 or most <= 4:
            return (a.mT[..., None] * b[..., None, :]).sum(-3)
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def small_matmul(a: Matrix, b: Matrix) -> Matrix:
    """A B in a loop or a long batch, where a library call costs more than a small product."""
    if max(*a.shape[-2:], b.shape[-1]) > tuning.PORTABLE.unrolled_dim:
        return matmul(a, b)
    # Term by term, since XLA gives a long batch of short sums to a library too.
    columns, rows = jnp.split(a, a.shape[-1], -1), jnp.split(b, b.shape[-2], -2)
    return functools.reduce(jnp.add, map(jnp.multiply, columns, rows))


def solve_rows(factor: Matrix, rows: Matrix, transpose: bool = False) -> Matrix:
    """L⁻¹ x, or L⁻ᵀ x, for each row x."""
    options = {"left_side": True, "lower": True, "transpose_a": transpose}
    return lax.linalg.triangular_solve(factor, rows.mT, **options).mT


def cholesky(matrix: Matrix) -> Matrix:
    # The matrix is symmetric, and its transpose is already in LAPACK's order.
    return lax.linalg.cholesky(matrix.mT, symmetrize_input=False)


def host_cholesky(
    matrix: Float[np.ndarray, "*batch dim dim"],
) -> Float[np.ndarray, "*batch dim dim"]:
    """In the matrix's own dtype. Without x64 a kernel would round float64 first, and lose rank."""
    return np.linalg.cholesky(matrix)


def _by_device(tall: Matrix, devices: int) -> Matrix | None:
    """The rows in one block for each device, if they are many and may be sharded so."""
    *batch, rows, columns = tall.shape
    if devices == 1 or tuning.count((rows,)) % devices or rows < 2 * devices * columns:
        return None
    return tall.reshape(*batch, devices, rows // devices, columns)


def triangular_part(tall: Matrix, devices: int = 1) -> Matrix:
    """R of the QR decomposition, by a tree of short ones: error grows with length."""
    if (local := _by_device(tall, devices)) is not None:
        return triangular_part(lax.collapse(triangular_part(local), -3, -1))
    *batch, rows, columns = tall.shape
    block = max(256, 8 * columns)
    if isinstance(rows, int) and rows > 2 * block:
        padded = jnp.pad(tall, [*[(0, 0)] * len(batch), (0, -rows % block), (0, 0)])
        blocks = padded.reshape(*batch, -(-rows // block), block, columns)
        return triangular_part(lax.collapse(triangular_part(blocks), -3, -1))
    return jnp.linalg.qr(tall, mode="r")


def orthonormal_basis(tall: Matrix, devices: int = 1) -> Matrix:
    if (local := _by_device(tall, devices)) is not None:
        bases = orthonormal_basis(local)
        parts = jnp.triu(matmul(bases.mT, local))
        turns = orthonormal_basis(lax.collapse(parts, -3, -1)).reshape(parts.shape)
        return matmul(bases, turns).reshape(tall.shape)
    return jnp.linalg.qr(tall).Q
