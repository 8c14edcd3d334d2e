"""Quick formulas, with a careful one behind each for the members that need it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Bool


@jax.custom_batching.custom_vmap
def anywhere(flag: Bool[Array, ""]) -> Bool[Array, ""]:
    """One answer for all members of a `vmap`, under which `cond` would run both branches."""
    return flag


@anywhere.def_vmap
def _anywhere_mapped(size: int, batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return anywhere(flags.any()), False


def refined(
    quick: Array, trusted: Bool[Array, "*#batch"], careful: Callable[..., Array], *operands: Any
) -> Array:
    """`quick` where it is `trusted`, else `careful(*operands)`, which runs only if need be.

    `trusted` has the rank of `quick`. The result has no derivative; see `revalued`.
    """
    quick, operands = lax.stop_gradient((quick, operands))
    return lax.cond(
        anywhere(~trusted.all()),
        lambda: jnp.where(trusted, quick, careful(*operands)),
        lambda: quick,
    )


# A primitive, since partial evaluation may drop a `custom_jvp` in a differentiated `scan`,
# and second derivatives would then be those of the bare value.
_stand_in = Primitive("gaussjax_stand_in")
_stand_in.def_impl(lambda source, value, *, tangent: value)
_stand_in.def_abstract_eval(lambda source, value, *, tangent: value)
mlir.register_lowering(_stand_in, lambda context, source, value, *, tangent: [value])


def _stand_in_jvp(primals: Any, tangents: Any, *, tangent: Callable[..., Array]) -> tuple:
    value = _stand_in.bind(*primals, tangent=tangent)
    return value, tangent(value, ad.instantiate_zeros(tangents[0]))


def _stand_in_batch(operands: Any, axes: Any, *, tangent: Callable[..., Array]) -> tuple:
    size = next(x.shape[a] for x, a in zip(operands, axes, strict=True) if a is not None)
    operands = [
        jnp.broadcast_to(x, (size, *x.shape)) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(operands, axes, strict=True)
    ]
    return _stand_in.bind(*operands, tangent=tangent), 0


ad.primitive_jvps[_stand_in] = _stand_in_jvp
batching.primitive_batchers[_stand_in] = _stand_in_batch


def stand_in(source: Array, value: Array, tangent: Callable[[Array, Array], Array]) -> Array:
    """`value`, whose tangent is `tangent(value, that of source)`. XLA drops the `source`."""
    return _stand_in.bind(*jnp.broadcast_arrays(source, value), tangent=tangent)


def _same_tangent(value: Array, tangent: Array) -> Array:
    return tangent


def revalued(formula: Array, value: Array) -> Array:
    """`value`, with the derivatives of a `formula` that equals it but for rounding."""
    return stand_in(formula, value, _same_tangent)


def not_negative(x: Array) -> Array:
    """Clears the rounding error that took a difference below zero."""
    return revalued(x, jnp.maximum(x, 0))
