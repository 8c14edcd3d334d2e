"""Steering XLA's CPU back end away from loops that it fails to vectorise."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import linear_call
from jax.experimental.layout import Layout, with_layout_constraint
from jax.experimental.xla_metadata import xla_metadata_call
from jaxtyping import Array, DTypeLike, PRNGKeyArray

from .tuning import count, of_default_device

Shape = tuple[int, ...]
Linear = Callable[[Array], Array]


def row_major(x: Array) -> Array:
    """Makes a transposition a pass of its own, by tiles. Fused, it is ten times slower."""
    return with_layout_constraint(x, Layout(tuple(range(x.ndim))))


def as_one[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Compiles many tiny steps into one function, where each would be scheduled by itself.

    XLA does that for a loop only if its body has few steps. It ignores the request if
    there is a library call among them.
    """
    return xla_metadata_call(function, xla_cpu_small_call=True, inlineable=False)


def loop_body[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """`as_one`, for a loop that is traced before the platform is known for sure."""
    return as_one(function) if jax.default_backend() == "cpu" else function


def flat_entries(x: Array, ndim: int) -> Array:
    """In the shape that unrolled code cuts up, so that XLA merges the cuts and copies nothing."""
    return lax.collapse(x, ndim) if x.ndim > ndim else x


def by_entries(x: Array, ndim: int) -> Array:
    """The same, with each entry stored as one run over the batch, for a loop that reads few."""
    flat = row_major(flat_entries(x, ndim))
    return jnp.moveaxis(row_major(jnp.moveaxis(flat, -1, 0)), 0, -1).reshape(x.shape)


def linear(function: Linear, transpose: Linear, x: Array) -> Array:
    """`function(x)`, with a transpose that takes fewer passes than JAX's own."""
    return linear_call(lambda _, x: function(x), lambda _, y: transpose(y), (), x)


def stored(x: Array) -> Array:
    """Works out each coordinate alone, not inside the loop that interleaves them."""
    parts = jnp.split(x, x.shape[-1], axis=-1)
    return jnp.concatenate([lax.optimization_barrier(part) for part in parts], axis=-1)


def standard_normal(key: PRNGKeyArray, shape: Shape, dtype: DTypeLike) -> Array:
    """The numbers of `jax.random.normal`, from one loop that the threads share evenly."""
    size = math.prod(shape)
    tuning = of_default_device()
    spare = -size % tuning.even_multiple if count(shape) >= tuning.threaded_members else 0
    flat = jax.random.normal(key, (size + spare,), dtype)
    return (lax.optimization_barrier(flat)[:size] if spare else flat).reshape(shape)
