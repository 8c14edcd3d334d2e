"""The singular values of many small matrices, by Jacobi's rotations of their rows, in lanes."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from .contraction import contract, fold, offsets, positions, store

Rows = Float[Array, "dim columns lanes"]

# Five or six are usual.
_MOST_SWEEPS = 12


def _round(rows: Rows, dim: int) -> tuple[Rows, Array]:
    """Makes each row of the upper half orthogonal to one of the lower, then changes partners."""
    upper, lower = jnp.split(rows, 2)
    a, b = store(upper[:, :dim]), store(lower[:, :dim])
    first, second, cross = contract(a, a, 1), contract(b, b, 1), contract(a, b, 1)
    gap = (second - first) / 2
    reach = gap + jnp.copysign(jnp.sqrt(gap * gap + cross * cross), gap)
    tangent = store(jnp.where(reach == 0, 0, cross / reach))
    cosine = store(1 / jnp.sqrt(1 + tangent * tangent))
    upper, lower = cosine * (upper - tangent * lower), cosine * (lower + tangent * upper)
    turned = [upper[:1], lower[:1], upper[1:-1], lower[1:], upper[-1:]]
    # The squared cosine of the angle between the two rows, before the rotation, if both count.
    is_lost = jnp.minimum(first, second) < (jnp.finfo(rows.dtype).eps / 2) ** 2
    slant = jnp.where(is_lost, 0, (cross / first) * (cross / second))
    return jnp.concatenate(turned if len(upper) > 1 else turned[:2]), fold(jnp.maximum, slant, 0)


def singular_values(
    matrix: Float[Array, "dim dim lanes"],
) -> tuple[Rows, Float[Array, "dim lanes"], Rows, Bool[Array, " lanes"]]:
    """U, s and Vᵀ with s descending, and whether they can be trusted: at full rank only."""
    dim, eps = len(matrix), jnp.finfo(matrix.dtype).eps
    scale = store(fold(jnp.maximum, fold(jnp.maximum, abs(matrix), 0), 1))
    identity = jnp.broadcast_to(offsets(matrix) == 0, matrix.shape).astype(matrix.dtype)
    # An odd row out meets a row of zeros, which is last again after every sweep.
    rows = jnp.pad(jnp.concatenate([matrix / scale, identity], 1), [(0, dim % 2), (0, 0), (0, 0)])

    def step(_: int, carry: tuple[Rows, Array]) -> tuple[Rows, Array]:
        rows, slant = _round(carry[0], dim)
        return rows, jnp.maximum(slant, carry[1])

    def sweep(carry: tuple) -> tuple:
        start = carry[1], jnp.zeros_like(scale)
        return carry[0] + 1, *lax.fori_loop(0, len(rows) - 1, step, start)

    def is_open(carry: tuple) -> Array:
        return (carry[0] < _MOST_SWEEPS) & (carry[2] > (8 * eps) ** 2).any()

    _, rows, slant = lax.while_loop(is_open, sweep, (0, rows, jnp.ones_like(scale)))
    right, left = jnp.split(rows[:dim], 2, 1)
    # Rounding lets the rotations stretch a row and its left vector alike.
    lengths, stretch = (jnp.sqrt(contract(x, x, 1)) for x in (right, left))
    values = store(lengths / stretch)
    others = values.swapaxes(0, 1)
    is_ahead = (others > values) | (others == values) & (offsets(matrix) > 0)
    ranks = store(fold(jnp.add, is_ahead.astype(jnp.int32), 1))
    order = (ranks.swapaxes(0, 1) == positions(matrix, 0)).astype(matrix.dtype)

    def in_order(x: Array) -> Array:
        return contract(order[:, :, None], x[None], 1)[:, 0]

    trusted = (slant <= (8 * eps) ** 2) & (fold(jnp.minimum, values, 0) > eps)
    left, right = in_order(left / stretch).swapaxes(0, 1), in_order(right / lengths)
    return left, in_order(values * scale)[:, 0], right, trusted[0, 0]
