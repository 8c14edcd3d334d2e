"""Genz's separation of variables, for the region lower ≤ A z ≤ upper of a standard normal z.

In a basis that makes A triangular, each variable has an interval given the earlier ones.
Drawing it from that interval leaves the product of the intervals' masses to be averaged
over the unit cube. The rows of A have length 1 or 0. Nothing here is differentiated.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, UInt32

from ..library import matmul
from . import interval, lattice, ordering
from .interval import FAR
from .ordering import Plan, Square, Vector

Shift = UInt32[Array, " dim"]
# Gives one coordinate of each lattice point in a block.
Points = Callable[[Array | int], UInt32[Array, " block"]]

# Points of one box that are in memory at once: they should stay in the cache.
_BLOCK = 2048
# Boxes with fewer points than this are taken several at a time.
_GROUP = 512


@contextlib.contextmanager
def usual_promotion() -> Iterator[None]:
    """For rules that JAX traces late, when the caller's strict settings are back in force."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def _univariate(row: Array, lower: Array, upper: Array, order: int) -> Array:
    """Exact moments in one dimension, by parts."""
    upper = jnp.maximum(lower, upper)
    powers = [interval.mass(lower, upper)]
    for k in range(order):
        ends = lower**k * interval.density(lower) - upper**k * interval.density(upper)
        powers.append(ends + k * powers[k - 1])
    signed = jnp.stack([row**k * power for k, power in enumerate(powers)])
    return signed[np.indices((2,) * order).sum(0)]


def _bivariate(rows: Square, lower: Vector, upper: Vector, points: Points, count: int) -> Array:
    """The probability in two dimensions, where a plan would cost more than the integral."""
    rho = rows[0, 0] * rows[1, 0] + rows[0, 1] * rows[1, 1]
    spread = abs(rows[0, 0] * rows[1, 1] - rows[0, 1] * rows[1, 0])
    # A constant row has limits at ±FAR, and may as well be independent of the other.
    spread = jnp.where(rho == 0, 1, jnp.maximum(spread, jnp.finfo(rho.dtype).eps ** 2))
    # The less likely interval goes first: the one that reaches less far past the mean.
    reach = jnp.minimum(upper, -lower)
    limits = jnp.stack([lower, upper], -1)
    (low, high), (a, b) = jnp.where(reach[0] <= reach[1], limits, limits[::-1])
    a, b, rho = jnp.where(rho < 0, -b, a), jnp.where(rho < 0, -a, b), abs(rho)
    # A strong correlation makes a steep step. Cutting off the range where the integrand
    # underflows puts the step at an end, where the points crowd.
    slack = math.sqrt(-2 * math.log(jnp.finfo(rho.dtype).tiny)) * spread
    first, last = interval.standardize(a - slack, b + slack, rho)
    low = jnp.maximum(low, first)
    high = jnp.maximum(low, jnp.minimum(high, last))
    parts, mass = interval.split(low, high), interval.mass(low, high)
    *levels, stretch = lattice.fold(points(0), count, 1, rho.dtype)
    # Fused into one loop, these stages take twice as long.
    levels, parts = lax.optimization_barrier((levels, parts))
    offset = lax.optimization_barrier(rho * interval.quantile(parts, *levels))
    within = interval.split((a - offset) / spread, (b - offset) / spread).within
    return mass * (stretch * within).sum()


def _block_sum(plan: Plan, points: Points, count: int, order: int) -> Array:
    """The integrand, summed over a block of points."""
    dim, dtype, block = len(plan.gains), plan.gains.dtype, len(points(plan.rank))
    # The probability needs only the mass of the last interval, not a point in it.
    skipped = 0 if order else 1
    # The first interval is the same at every point, so its rounding would not average out.
    leading = jnp.arange(dim) < plan.starts[1]
    low = jnp.where(leading, plan.lower, -FAR).max()
    first = interval.mass(low, jnp.maximum(low, jnp.where(leading, plan.upper, FAR).min()))

    def draw(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        (y, weight), far = state, jnp.full(block, FAR, dtype)

        def narrow(i: Array, limits: tuple[Array, Array]) -> tuple[Array, Array]:
            # A product with all of y does twice the work, and XLA does not vectorise it here.
            offset = lax.fori_loop(0, k, lambda j, sum_: sum_ + plan.gains[i, j] * y[j], 0 * far)
            low, high = plan.lower[i] - offset, plan.upper[i] - offset
            return jnp.maximum(limits[0], low), jnp.minimum(limits[1], high)

        limits = lax.fori_loop(plan.starts[k], plan.starts[k + 1], narrow, (-far, far))
        parts = interval.split(*limits)
        *levels, stretch = lattice.fold(points(plan.priority[k]), count, dim - skipped, dtype)
        y = lax.dynamic_update_index_in_dim(y, interval.quantile(parts, *levels), k, 0)
        stretch = jnp.where(k < plan.rank - skipped, stretch, 1)
        return y, weight * stretch * jnp.where(k == 0, first, parts.within)

    start = jnp.zeros((dim, block), dtype), jnp.ones(block, dtype)
    y, weight = lax.fori_loop(0, plan.rank, draw, start)
    if not order:
        return weight.sum()
    z = jnp.concatenate([jnp.ones_like(y[:1]), matmul(plan.basis.T, y)])
    for _ in range(order - 1):
        weight = weight[..., None, :] * z
    return matmul(weight, z.T)


def _piloted(average: Callable[[Array, Array, Array], Array], shift: Shift, zero: Array) -> Array:
    """The probability from as many points as the spread of a few small lattices calls for.

    In many dimensions a nearly singular matrix can need thirty times the usual number.
    The pilots do not depend on `shift`, so a random one still gives an unbiased result.
    """
    dim, pilots = len(shift), 8
    counts = [_BLOCK, *(2**m for m in range(15, 21 if dim <= 12 else 18))]
    generators = jnp.asarray(np.stack([lattice.generator(count, dim) for count in counts]))
    shifts = jnp.concatenate([lattice.shift(None, pilots * dim).reshape(pilots, dim), shift[None]])
    # The error falls about as n^−0.7, and the aim is well inside the promised 1e-4.
    enough = np.array([1.5e-5 * (count / counts[0]) ** 0.7 for count in counts[1:-1]], zero.dtype)

    def run(i: Array, results: Array) -> Array:
        level = jnp.where(i < pilots, 0, 1 + (results[:pilots].std(ddof=1) > enough).sum())
        return results.at[i].set(average(generators[level], shifts[i], jnp.array(counts)[level]))

    return lax.fori_loop(0, pilots + 1, run, jnp.full(pilots + 1, zero))[-1]


def _integrate(box: tuple[Array, ...], count: int, order: int, block: int, adapt: bool) -> Array:
    rows, lower, upper, shift = box
    dim, index = len(rows), jnp.arange(block, dtype=jnp.uint32)
    zero = jnp.zeros((dim + 1,) * order, rows.dtype)
    if dim == 2 and not order:
        block_sum = functools.partial(_bivariate, rows, lower, upper, count=count)
    else:
        plan = ordering.plan(rows, lower, upper)
        block_sum = functools.partial(_block_sum, plan, count=count, order=order)

    def average(generator: Array, shift: Array, size: Array | int) -> Array:
        def add(i: Array | int, total: Array) -> Array:
            numbers = index + jnp.asarray(i * block, jnp.uint32)
            return total + block_sum(lambda j: numbers * generator[j] + shift[j])

        if count == block:
            return add(0, zero) / size
        # Faces at infinity are empty, and cost nothing.
        blocks = jnp.where((lower < upper).all(), size // block, 0)
        return lax.fori_loop(0, blocks, add, zero) / size

    if not adapt or dim == 2:
        return average(jnp.asarray(lattice.generator(count, dim)), shift, count)
    if dim > 8:
        return _piloted(average, shift, zero)
    # Here a pilot would cost too much. What is hard is a row that the plan left steep.
    steep = abs(plan.gains).max() > 8
    generator = jnp.where(steep, lattice.generator(8 * count, dim), lattice.generator(count, dim))
    return average(generator, shift, jnp.where(steep, 8 * count, count))


@functools.partial(jax.jit, static_argnums=(4, 5))
def moments(
    rows: Square, lower: Vector, upper: Vector, shift: Shift, count: int | None, order: int
) -> Array:
    """The integral over the region of the `order`-fold outer product of (1, z)."""
    if len(rows) == 1:
        return _univariate(rows[0, 0], lower[0], upper[0], order)
    adapt, count = count is None, count or lattice.default_count(len(rows))
    block = min(count, _BLOCK)
    integrate = functools.partial(_integrate, count=count, order=order, block=block, adapt=adapt)

    @jax.custom_batching.custom_vmap
    def in_groups(*boxes: Array) -> Array:
        size, group = boxes[0].shape[0], max(_GROUP // block, 1)
        if size == 1:
            return integrate(tuple(x[0] for x in boxes))[None]
        if group == 1 or not isinstance(size, int) or size == 0:
            return lax.map(integrate, boxes)
        # Padded, since a remainder would be compiled separately.
        group = min(group, size)
        padded = tuple(x[jnp.arange(size + -size % group) % size] for x in boxes)
        return lax.map(integrate, padded, batch_size=group)[:size]

    # Every `vmap` joins one flat batch, so that memory does not grow with points × boxes.
    @in_groups.def_vmap
    def _(size: int, batched: list[bool], *boxes: Array) -> tuple[Array, bool]:
        pairs = zip(boxes, batched, strict=True)
        whole = [x if mapped else lax.broadcast(x, (size,)) for x, mapped in pairs]
        with usual_promotion():
            result = in_groups(*(lax.collapse(x, 0, 2) for x in whole))
        return result.reshape(*whole[0].shape[:2], *result.shape[1:]), True

    return in_groups(rows[None], lower[None], upper[None], shift[None])[0]
