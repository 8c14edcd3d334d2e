"""Sums over a short axis of arrays whose members lie in *lanes*: along an extra last axis.

They are written out term by term, since XLA's reductions are several times slower.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir
from jaxtyping import Array, Float

from .fusion import row_major

Matrix = Float[Array, "*#batch rows columns #lanes"]
Vector = Float[Array, "*#batch dim #lanes"]


def store(x: Array) -> Array:
    """Without it XLA would recompute a result inside each of its users."""
    return lax.optimization_barrier(row_major(x))


def positions(like: Array, axis: int) -> Array:
    shape = [1] * like.ndim
    shape[axis] = like.shape[axis]
    return lax.broadcasted_iota(np.int32, shape, axis % like.ndim)


def offsets(like: Matrix) -> Array:
    """Row minus column, for each entry."""
    return positions(like, -3) - positions(like, -2)


def _at(x: Array, index: int, axis: int) -> Array:
    return x if x.shape[axis] == 1 else lax.slice_in_dim(x, index, index + 1, axis=axis)


def fold(operation: Callable[[Array, Array], Array], x: Array, axis: int) -> Array:
    """A reduction that keeps its axis."""
    return functools.reduce(operation, (_at(x, i, axis) for i in range(x.shape[axis])))


def _terms(a: Array, b: Array, axis: int) -> Array:
    count = max(a.shape[axis], b.shape[axis])
    return functools.reduce(lax.add, (_at(a, i, axis) * _at(b, i, axis) for i in range(count)))


# A primitive, since JAX would transpose the slices of `_terms` into a sum of paddings.
_contract = Primitive("gaussjax_contract")


def contract(a: Array, b: Array, axis: int) -> Array:
    """The sum of a b over an axis, which is kept."""
    return _contract.bind(a, b, axis=axis % a.ndim)


@_contract.def_abstract_eval
def _contract_type(a: Any, b: Any, *, axis: int) -> Any:
    shape = jnp.broadcast_shapes(a.shape, b.shape)
    return jax.core.ShapedArray((*shape[:axis], 1, *shape[axis + 1 :]), a.dtype)


def _contract_transpose(cotangent: Array, moving: Any, fixed: Array) -> Array:
    shape = moving.aval.shape
    spread = [i for i, n in enumerate(cotangent.shape) if n > shape[i]]
    if len(spread) == 1 and spread[0] < len(shape) - 1:
        return jnp.broadcast_to(contract(cotangent, fixed, spread[0]), shape)
    return jnp.broadcast_to((cotangent * fixed).sum(spread, keepdims=True), shape)


ad.defbilinear(
    _contract,
    lambda cotangent, a, b, axis: _contract_transpose(cotangent, a, b),
    lambda cotangent, a, b, axis: _contract_transpose(cotangent, b, a),
)
mlir.register_lowering(
    _contract,
    mlir.lower_fun(
        lambda a, b, axis: store(_terms(store(a), store(b), axis)), multiple_results=False
    ),
)


def matvec(matrix: Matrix, x: Vector) -> Vector:
    return contract(matrix, x[..., None, :, :], -2)[..., 0, :]


def matmul(a: Matrix, b: Matrix) -> Matrix:
    return contract(a[..., None, :], b[..., None, :, :, :], -3).squeeze(-3)


def later_sums(x: Vector) -> Vector:
    """For each entry, the sum of those after it."""
    terms = jnp.moveaxis(x, -2, 0)
    zero = jnp.zeros_like(terms[0])
    return jnp.moveaxis(lax.scan(lambda a, b: (a + b, a), zero, terms, reverse=True)[1], 0, -2)
