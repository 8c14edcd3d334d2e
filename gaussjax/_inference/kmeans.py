"""Where EM starts: greedy k-means++ seeds, and a few of Lloyd's steps."""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from .._linalg import chunks
from .._linalg.library import matmul
from .sample import Rows

Centres = Float[Array, "centres dim"]

_LLOYD_STEPS = 10


def _distances(centres: Centres, rows: Rows) -> Float[Array, "centres size"]:
    """Squared distances over the coordinates that are present."""
    gaps = rows.x[None] - centres[..., None]
    return (gaps * gaps if rows.present is None else gaps * gaps * rows.present).sum(1)


def _draw(key: PRNGKeyArray, rows: Rows, mass: Float[Array, "chunks size"], count: int) -> Centres:
    """Rows in proportion to `mass`: first a position in the chunks, then a chunk."""
    position_key, chunk_key = jax.random.split(key)
    # Once every distinct row is a centre, any of them will do.
    mass = jnp.where(mass.sum() > 0, mass, rows.shares)
    position = jax.random.categorical(position_key, jnp.log(mass.sum(0)), shape=(count,))
    # A sum, not an index, reads from sharded rows without gathering them.
    is_chosen = (position[:, None] == jnp.arange(mass.shape[1])).astype(mass.dtype)
    chunk = jax.random.categorical(chunk_key, jnp.log(matmul(is_chosen, mass.T)))
    return (rows.x[chunk] * is_chosen[:, None]).sum(-1)


def _seeds(key: PRNGKeyArray, rows: Rows, count: int) -> Centres:
    trials = 2 + int(math.log(count))

    def add(nearest: Array, inputs: tuple) -> tuple[Array, Array]:
        key, is_first = inputs
        candidates = _draw(key, rows, rows.shares * jnp.where(is_first, 1, nearest), trials)
        distances = lax.map(lambda chunk: _distances(candidates, chunk), rows)
        options = jnp.minimum(nearest[:, None], distances)
        costs = (options * rows.shares[:, None]).sum(-1).sum(0)
        # The best first seed would always be near the mean, and the restarts alike.
        best = jnp.where(is_first, 0, jnp.argmin(costs))
        return options[:, best], candidates[best]

    inputs = jax.random.split(key, count), jnp.arange(count) == 0
    return lax.scan(add, jnp.full_like(rows.shares, jnp.inf), inputs)[1]


def _lloyd(key: PRNGKeyArray, rows: Rows, count: int) -> tuple[Centres, Float[Array, " dim"]]:
    def sums(centres: Centres, chunk: Rows) -> tuple[Array, Array, Array]:
        distances = _distances(centres, chunk)
        is_nearest = (distances == distances.min(0)).astype(centres.dtype)
        is_nearest /= is_nearest.sum(0)
        present = jnp.ones_like(chunk.x[:1]) if chunk.present is None else chunk.present
        weights = present * chunk.shares
        gaps = chunk.x - matmul(centres.T, is_nearest)
        sizes, pulls = (matmul(is_nearest, y.T) for y in (weights, weights * gaps))
        return sizes, pulls, (weights * gaps * gaps).sum(-1)

    def step(state: tuple) -> tuple:
        number, centres, variance, _ = state
        sizes, pulls, squares = chunks.total(lambda chunk: sums(centres, chunk), rows)
        moved = centres + pulls / jnp.where(sizes > 0, sizes, 1)
        return number + 1, moved, squares / sizes.sum(0), variance.sum()

    def improves(state: tuple) -> Array:
        number, _, variance, before = state
        return (number < 2) | (number < _LLOYD_STEPS) & (variance.sum() < 0.999 * before)

    seeds = _seeds(key, rows, count)
    unknown = jnp.zeros_like(seeds[0])
    return lax.while_loop(improves, step, (0, seeds, unknown, unknown[0]))[1:3]


def cluster(
    key: PRNGKeyArray, rows: Rows, count: int, by_range: Bool[Array, ""]
) -> tuple[Centres, Float[Array, " dim"]]:
    """The centres, and each column's variance within the clusters.

    Measuring `by_range` favours a column that falls into groups over one of plain noise.
    Measuring by the standard deviation, as the rows are, minds an outlier less.
    """
    spread = rows.x.max((0, 2)) - rows.x.min((0, 2))
    unit = jnp.where(by_range & (spread > 0), spread, 1)
    centres, variance = _lloyd(key, rows._replace(x=rows.x / unit[:, None]), count)
    return centres * unit, variance * unit**2
