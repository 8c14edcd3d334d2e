"""Steering XLA's CPU back end away from loops that it fails to vectorise."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, DTypeLike, PRNGKeyArray

from .tuning import Tuning, count, of_default_device

Shape = tuple[int, ...]
Reshape = Callable[[Shape], Shape]
# Runs a program, with its shapes changed to suit these operands.
Run = Callable[[Reshape, Sequence[Array]], list[Array]]


def resized(axis: int, size: int) -> Reshape:
    """The change that cutting a batch makes to a shape; a shared axis stays shared."""
    return lambda s: s if s[axis] == 1 else (*s[:axis], size, *s[axis + 1 :])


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


def _members(x: Array, axis: int, start: int, stop: int) -> Array:
    if x.shape[axis] == 1:
        return x
    return lax.slice_in_dim(x, start, stop, axis=axis)


def in_even_parts(
    run: Run,
    operands: Sequence[Array],
    batch: Shape,
    shapes: Sequence[Shape],
    tuning: Tuning,
) -> list[Array]:
    """Runs the last few members apart, if threads cannot share the batch evenly.

    XLA gives each thread an equal part of a loop. If the length does not divide, it
    checks every index instead of vectorising, which is seven times slower.
    """
    if count(batch) < tuning.threaded_members:
        return run(lambda shape: shape, operands)
    axis = next(i for i, size in enumerate(batch) if size != 1)
    length, split = batch[axis], batch[axis] - batch[axis] % tuning.even_multiple
    # A long inner axis is vectorised whatever happens to the outer one.
    if split == length or count(batch[axis + 1 :]) >= 8:
        return run(lambda shape: shape, operands)

    def part(start: int, stop: int) -> list[Array]:
        return run(resized(axis, stop - start), [_members(x, axis, start, stop) for x in operands])

    # A stored scalar cannot be drawn into a caller's loop of the whole length. Matrices
    # are left free to fuse with the next kernel.
    most = [lax.optimization_barrier(x) if x.ndim == len(batch) else x for x in part(0, split)]
    parts = zip(most, part(split, length), shapes, strict=True)
    # A result of length 1 is the cotangent of a shared operand.
    return [a + b if s[axis] == 1 else jnp.concatenate([a, b], axis) for a, b, s in parts]
