"""The basis and the order in which to integrate over lower ≤ A z ≤ upper.

The rows of A have length 1 or 0. Each comes to bound one variable, given earlier ones.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..library import matmul
from . import interval

Vector = Float[Array, " dim"]
Square = Float[Array, "dim dim"]

# A row that leans on its own variable less than this, relative to the last, is steep.
_STEEP = 0.25


class Plan(NamedTuple):
    """lower[i] ≤ y[k] + gains[i] · y ≤ upper[i] for starts[k] ≤ i < starts[k + 1].

    Here y = basis z, of which `rank` are used, and gains are on variables before k.
    Variable k takes the coordinate `priority[k]` of the lattice.
    """

    starts: Int[Array, " dim+1"]
    gains: Square
    lower: Vector
    upper: Vector
    basis: Square
    priority: Int[Array, " dim"]
    rank: Int[Array, ""]


class _Sweep(NamedTuple):
    rest: Square  # What the basis leaves of each row.
    basis: Square
    centre: Vector  # Each row's value at the medians of the variables so far.
    bounded: Int[Array, " dim"]  # The variable that each row bounds, or d while it waits.
    free: Bool[Array, " dim"]  # Variables that no row bounds.
    host: Int[Array, ""]  # The last variable that is not free,
    lean: Vector  # and the size of each row's coefficient on it.


def negligible(rows: Array) -> float:
    """The length up to which what a projection leaves of a unit row is rounding error."""
    return float(jnp.finfo(rows.dtype).eps) ** (2 / 3)


def _lengths(rows: Array) -> Array:
    return jnp.sqrt((rows * rows).sum(-1))


def _step(k: Array, state: _Sweep, lower: Vector, upper: Vector) -> _Sweep:
    """Gram-Schmidt, on the row that is least likely to hold (Genz and Bretz).

    A steep row would make the integrand almost jump. It goes next, leaves its variable
    free, and bounds the host instead, as a dependent row does. That only makes a kink.
    """
    rest, basis, centre, bounded, free, host, lean = state
    waiting, scale = bounded == len(rest), _lengths(rest)
    low, high = interval.standardize(lower - centre, upper - centre, scale)
    parts = interval.split(low, high)
    steep = scale < _STEEP * lean
    pivot = jnp.argmin(jnp.where(waiting, parts.within - 2 * steep, 2))
    # A short remainder has lost its orthogonality to the basis.
    axis = rest[pivot] - matmul(matmul(basis, rest[pivot]), basis)
    axis = jnp.where(waiting.any(), axis / _lengths(axis), 0)
    column = matmul(rest, axis)
    rest = rest - column[:, None] * axis
    left = _lengths(rest)
    spent = waiting & (left <= negligible(rest))
    is_free = jnp.where(spent, 1 / lean - _STEEP / abs(column), 0).sum() < 0
    # A row that only a rare value of its own variable can satisfy must keep that variable.
    ends = centre + column * low[pivot], centre + column * high[pivot]
    in_reach = (jnp.minimum(*ends) < upper + 2 * left) & (jnp.maximum(*ends) > lower - 2 * left)
    median = interval.quantile(interval.Split(*(x[pivot] for x in parts)), 0.5, 0.5)
    host = jnp.where(is_free, host, k)
    return _Sweep(
        rest,
        basis.at[k].set(axis),
        jnp.where(is_free, centre, centre + column * median),
        jnp.where(spent, host, bounded),
        free.at[k].set(is_free),
        host,
        jnp.where(is_free, lean, jnp.where(in_reach, abs(column), 0)),
    )


def plan(rows: Square, lower: Vector, upper: Vector) -> Plan:
    dim, index, zeros = len(rows), jnp.arange(len(rows)), jnp.zeros_like(lower)
    constant = _lengths(rows) == 0
    start = _Sweep(rows, 0 * rows, zeros, jnp.where(constant, 0, dim), index < 0, index[0], zeros)
    done = lax.fori_loop(0, dim, lambda k, state: _step(k, state, lower, upper), start)
    rank = jnp.maximum((done.basis != 0).any(-1).sum(), 1)

    # Free variables are drawn first. The last is not drawn, so it needs no good coordinate.
    visit = jnp.argsort(~done.free)
    priority = jnp.where(index == rank - 1, index, visit - (visit > visit[rank - 1]))
    basis, bounded = done.basis[visit], (visit == done.bounded[:, None]).argmax(-1)
    factor = matmul(rows, basis.T)
    pivots = jnp.where(constant, 1, factor[index, bounded])
    gains = jnp.where(index < bounded[:, None], factor / pivots[:, None], 0)
    low, high = jnp.where(pivots < 0, upper, lower), jnp.where(pivots < 0, lower, upper)
    order, starts = jnp.argsort(bounded), (bounded < jnp.arange(dim + 1)[:, None]).sum(-1)
    return Plan(
        starts, gains[order], (low / pivots)[order], (high / pivots)[order], basis, priority, rank
    )
