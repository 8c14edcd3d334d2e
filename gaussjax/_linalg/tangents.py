"""The derivatives of factorisations, for the back ends whose algorithms are opaque to JAX."""

import functools
from collections.abc import Callable
from typing import Protocol

import jax
import jax.numpy as jnp
from jax import lax

from .backend import Backend, Tensor

Method = Callable[[Tensor], Tensor]


class Products(Backend, Protocol):
    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        """A B."""
        ...

    def halved_lower(self, matrix: Tensor) -> Tensor:
        """The lower triangular X for which X + Xᵀ is the symmetric `matrix`."""
        ...


def symmetric_part(ops: Backend, matrix: Tensor) -> Tensor:
    return 0.5 * (matrix + ops.transposed(matrix))


def of_cholesky(ops: Products, factor: Tensor, tangent: Tensor) -> Tensor:
    shared, tangent = factor[..., None, :, :], symmetric_part(ops, tangent)
    whitened = ops.solve(shared, ops.solve(shared, tangent).mT)
    return ops.matmul(factor, ops.halved_lower(whitened))


def with_transpose(
    ops: Products, forward: Method, backward: Method, factor: Tensor, tangent: Tensor
) -> Tensor:
    """`forward(tangent)`, the tangent of the Cholesky `factor`, for a faster reverse mode."""

    def square_tangent(moved: Tensor) -> Tensor:
        half = ops.matmul(ops.lower(moved, ops.diagonal(moved)), factor.mT)
        return half + half.mT

    # This carries the higher derivatives.
    return lax.custom_linear_solve(
        square_tangent,
        tangent,
        lambda _, x: forward(x),
        lambda _, x: backward(x),
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def triangularize(ops: Products, method: Method, matrix: Tensor, weights: Tensor | None) -> Tensor:
    """The factor of A diag(w) Aᵀ, by a `method` that gives that of A Aᵀ."""
    if weights is None:
        return method(matrix)
    # A is often the transpose of some data, and the library wants that back.
    return method((matrix.mT * ops.map(jnp.sqrt, weights)[..., None]).mT)


@triangularize.defjvp
def _triangularize_jvp(ops: Products, method: Method, primals: tuple, tangents: tuple) -> tuple:
    # Written in w, not √w, and without QR's own rule, so that it holds at a zero weight.
    (matrix, weights), (matrix_dot, weights_dot) = primals, tangents
    factor = triangularize(ops, method, matrix, weights)
    basis, moved = (ops.solve(factor[..., None, :, :], x.mT) for x in (matrix, matrix_dot))
    if weights is not None:
        moved = moved * weights[..., None] + 0.5 * basis * weights_dot[..., None]
    return factor, _from_half(ops, factor, ops.matmul(basis.mT, moved))


def _from_half(ops: Products, factor: Tensor, half: Tensor) -> Tensor:
    """The tangent of L, where that of L Lᵀ is L (H + Hᵀ) Lᵀ."""
    return ops.matmul(factor, ops.halved_lower(half + half.mT))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def merge(ops: Products, method: Callable[..., Tensor], first: Tensor, second: Tensor) -> Tensor:
    """`triangularize` for two triangles side by side, whose zeros spare most of the solves."""
    return method(first, second)


@merge.defjvp
def _merge_jvp(
    ops: Products, method: Callable[..., Tensor], primals: tuple, tangents: tuple
) -> tuple:
    factor = merge(ops, method, *primals)
    first, second = (
        ops.matmul(ops.divide(factor, x), ops.divide(factor, moved).mT)
        for x, moved in zip(primals, tangents, strict=True)
    )
    return factor, _from_half(ops, factor, first + second)
