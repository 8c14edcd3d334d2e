"""Turning what callers pass into arrays of one floating-point dtype."""

import operator
from collections.abc import Sequence
from typing import Any, TypeGuard, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, DTypeLike

# Arrays of any kind, numbers, and nested lists of them.
Values = ArrayLike | Sequence[Any]
Shape = tuple[int, ...]


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def _is_float(x: Any) -> bool:
    dtype = getattr(x, "dtype", None)
    return isinstance(dtype, np.dtype) and (dtype.kind == "f" or dtype == jnp.bfloat16)


def is_float_array(x: Any) -> TypeGuard[Array]:
    return isinstance(x, jax.Array | np.ndarray) and _is_float(x)


def common_dtype(*values: Any) -> np.dtype:
    """The widest float among the arrays and modules given, and at least float32.

    Lists, integers and Python numbers have no say, unless there is nothing else.
    """
    leaves = jax.tree.leaves(values, is_leaf=lambda x: isinstance(x, list))
    sizes = [
        x.dtype.itemsize for x in leaves if _is_float(x) and not getattr(x, "weak_type", False)
    ]
    return jax.dtypes.canonicalize_dtype("float64" if max(sizes, default=8) > 4 else "float32")


def promote[T](tree: T) -> T:
    """Casts every floating-point leaf to their common dtype."""
    # Under `jax.disable_jit` a Python number arrives as it is.
    tree = jax.tree.map(lambda x: jnp.asarray(x) if type(x) is float else x, tree)
    dtype = common_dtype(*jax.tree.leaves(tree))
    return jax.tree.map(lambda x: x.astype(dtype) if _is_float(x) and x.dtype != dtype else x, tree)


def as_array(values: Values, name: str, dtype: DTypeLike) -> Array:
    """An array of real numbers; `dtype` is for those that have no float dtype yet.

    Concrete values stay concrete, also inside `jit`, so that they can be checked.
    """
    if isinstance(values, np.ma.MaskedArray):
        raise ValueError(
            f"{name} is a masked array. Pass its data and, where there is a mask argument, "
            "mask=~np.ma.getmaskarray(x): here True means present."
        )
    if is_float_array(values):
        return values
    try:
        array = jnp.asarray(values) if is_traced(values) else np.asarray(values)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular array of numbers.") from error
    if array.dtype.kind not in "biuf" and not _is_float(array):
        raise ValueError(
            f"{name} must hold real numbers, got {type(values).__name__} of dtype {array.dtype}."
        )
    return cast(Array, array.astype(dtype))


def as_arrays(**named: Any) -> list[Array]:
    """Converts several arguments at once, so that lists follow the arrays' dtype."""
    dtype = common_dtype(*named.values())
    return [as_array(values, name, dtype) for name, values in named.items()]


def as_scalar(number: Values, name: str, dtype: DTypeLike) -> Array:
    """A setting, which may be traced and has no say in the dtype."""
    array = as_array(number, name, dtype).astype(dtype)
    if array.ndim:
        raise ValueError(f"{name} must be a scalar, got shape {array.shape}.")
    return array


def as_shape(shape: int | Sequence[int], name: str) -> Shape:
    sizes = tuple(shape) if isinstance(shape, Sequence | np.ndarray) else (shape,)
    return tuple(as_size(size, f"Each size in {name}", least=0) for size in sizes)


def as_size(size: Any, name: str, least: int = 1) -> int:
    if jax.export.is_symbolic_dim(size):
        return cast(int, size)
    try:
        if operator.index(size) >= least:
            return operator.index(size)
    except TypeError:
        pass
    raise ValueError(f"{name} must be a static integer of at least {least}, got {size!r}.")


def check_event(x: Array, dim: int, name: str) -> None:
    if x.shape[-1:] != (dim,):
        raise ValueError(
            f"{name} must have shape (..., {dim}), got {x.shape}. The event axis never broadcasts."
        )


def check_vector(x: Array, name: str, remedy: str) -> None:
    if x.ndim == 0 or x.shape[-1] == 0:
        raise ValueError(f"{name} must have shape (..., d) with d ≥ 1, got {x.shape}. {remedy}")


def check_square(matrix: Array, name: str) -> None:
    if matrix.ndim < 2 or matrix.shape[-1] != matrix.shape[-2] or matrix.shape[-1] == 0:
        raise ValueError(
            f"{name} must have shape (..., d, d) with d ≥ 1, got {matrix.shape}. "
            "For a vector of variances use Gaussian.diagonal or Diagonal."
        )
