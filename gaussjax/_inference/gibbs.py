"""Gibbs sampling, of a Gaussian and of one truncated to a box.

A block is redrawn along the columns of a root of its conditional covariance, one after
another. Each is a unit normal variable that is independent of the block's others, so
without bounds this draws the block exactly, and with them it is still a Gibbs sweep.
"""

import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from .._batch import joint_shape
from .._checks import Faults, checked, not_finite, poison
from .._distributions.base import AbstractGaussian, check_gaussians
from .._distributions.parameters import NO_PRECISION
from .._indices import Indices, select
from .._inputs import Shape, Values, as_array, as_size, check_event, common_dtype, is_traced
from .._linalg import factors, fusion, truncation
from .._linalg.library import matmul
from .._matrices import dense
from .._matrices.base import Square, Vector

Blocks = tuple[tuple[int, ...], ...]
Sweep = Callable[[Vector, Vector], Vector]
Draw = Callable[[PRNGKeyArray, Shape], Array]


def gibbs(
    key: PRNGKeyArray,
    gaussian: AbstractGaussian,
    num_samples: int,
    *,
    blocks: Sequence[Indices] | None = None,
    init: Values | None = None,
    lower: Values | None = None,
    upper: Values | None = None,
    burn_in: int = 0,
) -> Float[Array, "samples *batch dim"]:
    """The state after each sweep, of shape `(num_samples, *batch_shape, d)`.

    `blocks` lists each coordinate once, in the order of a sweep; by default each is its own
    block. `lower` and `upper`, scalars or `(..., d)`, truncate the Gaussian. `init` is by
    default the mean, moved into that box. The batch axes of all these broadcast, and each
    member is an independent chain.

    >>> g = gj.Gaussian([0, 0], [[1, 0.9], [0.9, 1]])
    >>> draws = gj.gibbs(jax.random.key(0), g.broadcast_to(8), 100, lower=0)
    >>> draws.shape, bool(draws.min() >= 0)
    ((100, 8, 2), True)
    """
    check_gaussians(gaussian=gaussian)
    dtype, given = common_dtype(gaussian, init, lower, upper), {}
    for name, values in {"init": init, "lower": lower, "upper": upper}.items():
        if values is not None:
            given[name] = as_array(values, name, dtype)
            if name == "init" or given[name].ndim:
                check_event(given[name], gaussian.dim, name)
    return _gibbs(
        key,
        gaussian,
        given,
        count=as_size(num_samples, "num_samples", least=0),
        blocks=_as_blocks(blocks, gaussian.dim),
        burn_in=as_size(burn_in, "burn_in", least=0),
    )


def _as_blocks(blocks: Sequence[Indices] | None, dim: int) -> Blocks:
    if blocks is None:
        return tuple((i,) for i in range(dim))
    if is_traced(blocks):
        raise ValueError("blocks must be static: lists of integers, or slices.")
    chosen = tuple(tuple(select(block, dim).array.tolist()) for block in blocks)
    if sorted(itertools.chain(*chosen)) != list(range(dim)):
        raise ValueError(f"blocks must name each of the {dim} coordinates once, got {chosen}.")
    return tuple(filter(None, chosen))


def _directions(root: Square, blocks: Blocks) -> Square:
    """In rows, in the order of a sweep, from a root of the precision."""
    directions, starts = jnp.zeros_like(root), np.cumsum([0, *map(len, blocks)])
    for size in sorted(set(map(len, blocks))):
        alike = [i for i, block in enumerate(blocks) if len(block) == size]
        members, turns = np.array([blocks[i] for i in alike]), starts[alike, None] + np.arange(size)
        conditional = dense.from_root(root[..., members, :]).root(inverse=True)
        directions = directions.at[..., turns[:, :, None], members[:, None]].set(conditional.mT)
    return directions


def _free_sweep(directions: Square, probes: Square) -> tuple[Sweep, Draw]:
    """Without bounds a whole sweep is a linear map of the deviation from the mean, plus noise."""
    # A unit triangular solve lets each move see those before it.
    coupling = jnp.tril(matmul(probes, directions.mT), -1)
    gain = factors.solve_rows(coupling, directions.mT, transpose=True)
    slope = jnp.eye(gain.shape[-1], dtype=gain.dtype) - matmul(gain, probes)

    def noise(key: PRNGKeyArray, shape: Shape) -> Array:
        return factors.matvec(gain, fusion.standard_normal(key, shape, gain.dtype))

    return lambda gap, drawn: factors.plain_matvec(slope, gap) + drawn, noise


def _bounded_sweep(
    directions: Square, probes: Square, mean: Vector, lower: Vector, upper: Vector
) -> tuple[Sweep, Draw]:
    def move(x: Vector, inputs: tuple[Vector, Vector, Array]) -> tuple[Vector, None]:
        direction, probe, level = inputs
        behind, ahead = (lower - x) / direction, (upper - x) / direction
        least = jnp.where(direction == 0, -jnp.inf, jnp.minimum(behind, ahead)).max(-1)
        most = jnp.where(direction == 0, jnp.inf, jnp.maximum(behind, ahead)).min(-1)
        step = truncation.quantile((probe * (mean - x)).sum(-1), least, most, level)
        return jnp.clip(x + step[..., None] * direction, lower, upper), None

    def uniform(key: PRNGKeyArray, shape: Shape) -> Array:
        return jax.random.uniform(key, shape, mean.dtype) + jnp.finfo(mean.dtype).eps / 2

    rows = jnp.moveaxis(directions, -2, 0), jnp.moveaxis(probes, -2, 0)
    return lambda x, levels: lax.scan(move, x, (*rows, jnp.moveaxis(levels, -1, 0)))[0], uniform


def _chain(
    sweep: Sweep, draw: Draw, start: Vector, key: PRNGKeyArray, count: int, burn_in: int
) -> Array:
    warm_key, key = jax.random.split(key)
    if burn_in:
        start = lax.fori_loop(
            0, burn_in, lambda i, x: sweep(x, draw(jax.random.fold_in(warm_key, i), x.shape)), start
        )
    return lax.scan(lambda x, z: (sweep(x, z),) * 2, start, draw(key, (count, *start.shape)))[1]


@checked
def _gibbs(
    key: PRNGKeyArray,
    gaussian: AbstractGaussian,
    given: dict[str, Array],
    *,
    count: int,
    blocks: Blocks,
    burn_in: int,
) -> tuple[Array, Faults]:
    gaussian, given = lax.stop_gradient((gaussian, given))
    shapes = {name: x.shape[:-1] for name, x in given.items()}
    shape, dtype = (
        (*joint_shape(gaussian=gaussian.batch_shape, **shapes), gaussian.dim),
        gaussian.dtype,
    )
    root, mean = gaussian.matrix.root(inverse=not gaussian.is_information), gaussian.mean
    directions = _directions(root, blocks)
    # Row j reads the j-th unit normal variable from x − μ.
    probes = matmul(matmul(directions, root), root.mT)
    unbounded = jnp.full((), jnp.inf, dtype)
    lower, upper = given.get("lower", -unbounded), given.get("upper", unbounded)
    start = jnp.broadcast_to(given.get("init", jnp.clip(mean, lower, upper)), shape)

    if given.keys() <= {"init"}:
        draws = mean + _chain(*_free_sweep(directions, probes), start - mean, key, count, burn_in)
    else:
        sweep = _bounded_sweep(directions, probes, mean, lower, upper)
        draws = _chain(*sweep, start, key, count, burn_in)

    has_room = jnp.broadcast_to(lower < upper, shape).all(-1)
    is_inside = ((start >= lower) & (start <= upper) & jnp.isfinite(start)).all(-1)
    valid = gaussian.is_valid & ~gaussian._is_deficient() & has_room & is_inside
    return poison(draws, valid, 1), lambda: {
        NO_PRECISION: gaussian._is_deficient(),
        "lower must be below upper in every coordinate. To fix one, use condition.": ~has_room,
        **(not_finite(given["init"], "init", 1) if "init" in given else {}),
        "init must lie between lower and upper.": gaussian.is_valid & ~is_inside,
    }
