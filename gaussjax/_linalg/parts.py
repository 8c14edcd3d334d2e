"""Running a program on its batch part by part, to suit a CPU's threads and cache."""

import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from .fusion import Shape, flat_entries, row_major
from .tuning import Tuning, count

Reshape = Callable[[Shape], Shape]
# Runs a program, with its shapes changed to suit these operands.
Run = Callable[[Reshape, Sequence[Array]], list[Array]]


def resized(axis: int, size: int) -> Reshape:
    """The change that cutting a batch makes to a shape; a shared axis stays shared."""
    return lambda s: s if s[axis] == 1 else (*s[:axis], size, *s[axis + 1 :])


def _members(x: Array, axis: int, start: int, stop: int, ndim: int) -> Array:
    if x.shape[axis] == 1:
        return x
    if x.ndim < ndim + 2 or start == 0:
        return lax.slice_in_dim(x, start, stop, axis=axis)
    # Entry by entry, as unrolled code reads them. XLA would copy a slice of whole matrices.
    flat = flat_entries(x, ndim)
    entries = lax.split(flat, [1] * flat.shape[-1], ndim)
    part = lax.concatenate([lax.slice_in_dim(e, start, stop, axis=axis) for e in entries], ndim)
    return part.reshape(part.shape[:ndim] + x.shape[ndim:])


def _joined(a: Array, b: Array, axis: int, ndim: int) -> Array:
    whole = jnp.concatenate([flat_entries(a, ndim), flat_entries(b, ndim)], axis)
    return whole.reshape(whole.shape[:ndim] + a.shape[ndim:])


def in_even_parts(
    run: Run,
    operands: Sequence[Array],
    batch: Shape,
    shapes: Sequence[Shape],
    tuning: Tuning,
) -> list[Array]:
    """Runs the first few members apart, if threads cannot share the batch evenly.

    XLA gives each thread an equal part of a loop. If the length does not divide, it
    checks every index instead of vectorising, which is seven times slower.
    """
    if count(batch) < tuning.threaded_members:
        return run(lambda shape: shape, operands)
    axis = next(i for i, size in enumerate(batch) if size != 1)
    length, split = batch[axis], batch[axis] % tuning.even_multiple
    # A long inner axis is vectorised whatever happens to the outer one.
    if split in (0, length) or count(batch[axis + 1 :]) >= 8:
        return run(lambda shape: shape, operands)

    def part(start: int, stop: int) -> list[Array]:
        return run(
            resized(axis, stop - start),
            [_members(x, axis, start, stop, len(batch)) for x in operands],
        )

    # A stored scalar cannot be drawn into a caller's loop of the whole length. Matrices
    # are left free to fuse with the next kernel.
    most = [lax.optimization_barrier(x) if x.ndim == len(batch) else x for x in part(split, length)]
    pairs = zip(part(0, split), most, shapes, strict=True)
    # A result of length 1 is the cotangent of a shared operand.
    return [a + b if s[axis] == 1 else _joined(a, b, axis, len(batch)) for a, b, s in pairs]


def in_chunks(
    run: Run,
    operands: Sequence[Array],
    lane_axes: Sequence[int],
    shapes: Sequence[Shape],
    tuning: Tuning,
) -> list[Array]:
    """Runs a batch that is too large for the cache in parts, the last two of which overlap."""
    axis = max(lane_axes, key=shapes[0].__getitem__)
    # The cotangent of a shared operand is a sum, which would count the overlap twice.
    if any(shape[axis] == 1 for shape in shapes):
        return run(lambda shape: shape, operands)
    length, entries = shapes[0][axis], max(map(math.prod, (*shapes, *(x.shape for x in operands))))
    members = math.prod(shapes[0][i] for i in lane_axes)
    lanes = max(tuning.fewest_lanes, tuning.cached_entries * members // entries // 16 * 16)
    size = -(-lanes * length // members)
    if entries <= tuning.unchunked_entries or size >= length:
        return run(lambda shape: shape, operands)

    def step(turn: Array, results: list[Array]) -> list[Array]:
        start = jnp.minimum(turn * size, length - size)
        pieces = [
            x if x.shape[axis] == 1 else row_major(lax.dynamic_slice_in_dim(x, start, size, axis))
            for x in operands
        ]
        pairs = zip(results, run(resized(axis, size), pieces), strict=True)
        return [lax.dynamic_update_slice_in_dim(x, row_major(y), start, axis) for x, y in pairs]

    results = [lax.empty(shape, operands[0].dtype) for shape in shapes]
    return lax.fori_loop(0, -(-length // size), step, results)
