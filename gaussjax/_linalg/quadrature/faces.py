"""The probability of a box, and its derivatives as integrals over the faces.

Moving a face changes an integral by the integrand on it, times the distance moved. That
is an integral of the same kind in one dimension fewer, so one rule gives every order.
Differentiating the quadrature instead would magnify its error where correlations are
strong, and would miss the edges at which dependent rows take over from each other.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ..library import matmul
from . import interval, lattice, separation
from .interval import FAR
from .ordering import Square, Vector, negligible
from .separation import Shift


def probability(
    root: Square, lower: Vector, upper: Vector, shift: Shift, count: int | None
) -> Float[Array, ""]:
    """P(lower ≤ R z ≤ upper) for a standard normal z, from `count` = 2ᵐ points or the default."""
    # In these units no square overflows, nor any derivative of one.
    unit = lax.stop_gradient(abs(root).max(-1))
    unit = jnp.where(unit > 0, unit, 1)
    box = _standardize(root / unit[:, None], lower / unit, upper / unit)
    return _moments(*box, shift, count, 0)


def _standardize(rows: Square, lower: Vector, upper: Vector) -> tuple[Square, Vector, Vector]:
    squares = (rows * rows).sum(-1)
    varies = squares > negligible(rows) ** 2
    scale = jnp.sqrt(jnp.where(varies, squares, 1))
    limits = interval.standardize(lower, upper, jnp.where(varies, scale, 0))
    return jnp.where(varies[:, None], rows / scale[:, None], 0), *limits


@functools.partial(jax.custom_jvp, nondiff_argnums=(4, 5))
def _moments(
    rows: Square, lower: Vector, upper: Vector, shift: Shift, count: int | None, order: int
) -> Array:
    total = separation.moments(rows, lower, upper, shift, count, order)
    return total if order else jnp.minimum(total, 1)


@_moments.defjvp
@separation.usual_promotion()
def _moments_jvp(
    count: int | None, order: int, primals: tuple[Array, Array, Array, Array], tangents: tuple
) -> tuple:
    dim, (rows, lower, upper, _) = len(primals[0]), tangents
    # A face has a dimension fewer, and its error is multiplied by a density.
    points = count or lattice.default_count(dim)
    fewer = max(points // 4, min(points, 512))
    integrals = lax.map(lambda face: _face(*primals, face, fewer, order + 1), jnp.arange(2 * dim))
    # Face i moves outwards by motion[i] · (1, z).
    motion = jnp.block([[-lower[:, None], rows], [upper[:, None], -rows]])
    change = (jnp.moveaxis(integrals, 0, -2) * motion).sum((-2, -1))
    return _moments(*primals, count, order), change


def _face(
    rows: Square, lower: Vector, upper: Vector, shift: Shift, face: Array, count: int, order: int
) -> Array:
    """The moments on a face, density included. The d lower faces come first."""
    dim = len(rows)
    i, level = face % dim, jnp.concatenate([lower, upper])[face]
    normal, plane = rows[i], _orthogonal_to(rows[i])
    total = jnp.ones((1,) * order, rows.dtype)
    if dim > 1:
        others = _all_but(i, dim)
        within, offset = matmul(rows[others], plane), level * matmul(rows[others], normal)
        # Where parallel faces coincide, the first counts and the others do not.
        tolerance = negligible(rows)
        parallel = (within * within).sum(-1) <= tolerance**2
        margin = jnp.where(parallel, jnp.where(others > i, tolerance, -tolerance), 0)
        low = jnp.where(lower[others] > -FAR, lower[others] - offset - margin, -jnp.inf)
        high = jnp.where(upper[others] < FAR, upper[others] - offset + margin, jnp.inf)
        low = jnp.where(abs(level) < FAR, low, jnp.inf)
        total = _moments(*_standardize(within, low, high), shift[:-1], count, order)
    # From (1, coordinates in the plane) to (1, z), along each axis in turn.
    origin = jnp.eye(1, dim, dtype=rows.dtype)
    lift = jnp.concatenate([origin, jnp.concatenate([level * normal[:, None], plane], 1)])
    for _ in range(order):
        total = matmul(jnp.moveaxis(total, 0, -1), lift.T)
    return interval.density(level) * total


def _all_but(i: Array, dim: int) -> Array:
    index = jnp.arange(dim - 1)
    return jnp.where(index < i, index, index + 1)


def _orthogonal_to(normal: Vector) -> Float[Array, "dim dim-1"]:
    """A basis from the reflection onto the nearest axis, which keeps zero columns zero."""
    axis, identity = jnp.argmax(abs(normal)), jnp.eye(len(normal), dtype=normal.dtype)
    mirror = normal + jnp.where(normal[axis] < 0, -identity[axis], identity[axis])
    reflection = identity - mirror[:, None] * mirror / abs(mirror[axis])
    return reflection[:, _all_but(axis, len(normal))]
