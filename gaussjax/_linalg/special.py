"""What needs singular values, and the quantiles of the chi distribution."""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy import special
from jaxtyping import Array, Float

from .decompositions import singular_values
from .library import matmul

Square = Float[Array, "*#batch dim dim"]

# Two or three are usual.
_MOST_STEPS = 20


def principal_axes(root: Square) -> tuple[Float[Array, "*batch dim"], Square]:
    """Singular values, descending, and left vectors whose largest entry is positive."""
    directions, lengths, _ = singular_values(root)
    largest = jnp.argmax(abs(directions), axis=-2, keepdims=True)
    flip = jnp.take_along_axis(directions, largest, axis=-2) < 0
    return lengths, jnp.where(flip, -directions, directions)


@jax.custom_jvp
def _nearest_orthogonal(matrix: Square) -> Square:
    left, _, right = singular_values(matrix)
    return matmul(left, right)


@_nearest_orthogonal.defjvp
def _nearest_orthogonal_jvp(primals: tuple, tangents: tuple) -> tuple:
    # It divides by sums of singular values, so repeated ones do no harm.
    left, values, right = singular_values(*primals)
    turned = matmul(matmul(left.mT, tangents[0]), right.mT)
    sums = values[..., None] + values[..., None, :]
    skew = (turned - turned.mT) / jnp.where(sums > 0, sums, jnp.inf)
    return _nearest_orthogonal(*primals), matmul(matmul(left, skew), right)


@jax.custom_jvp
def procrustes(a: Square, b: Square) -> Float[Array, "*batch"]:
    """The least |A − B Q|² over orthogonal Q: the squared Bures distance of AAᵀ and BBᵀ."""
    return ((a - matmul(b, _nearest_orthogonal(matmul(b.mT, a)))) ** 2).sum((-2, -1))


@procrustes.defjvp
def _procrustes_jvp(primals: tuple, tangents: tuple) -> tuple:
    # At a minimum over Q, the change in Q does not count.
    (a, b), (a_dot, b_dot) = primals, tangents
    turn = _nearest_orthogonal(matmul(b.mT, a))
    slopes = (a - matmul(b, turn)) * (a_dot - matmul(b_dot, turn))
    return procrustes(a, b), 2 * slopes.sum((-2, -1))


def _log_weight(half: Array, log_x: Array) -> Array:
    """The log-density of log x, for x ~ Gamma(`half`)."""
    return half * log_x - jnp.exp(log_x) - special.gammaln(half)


def _gamma_quantile(level: Array, half: Array) -> Array:
    """log x, by Newton's method on the logarithm of the smaller tail.

    That is concave in log x, so the steps overshoot at most once.
    """
    info, is_low = jnp.finfo(level.dtype), level < 0.5
    target = jnp.log(jnp.where(is_low, level, 1 - level))
    # The series' first term gives a lower bound, which is exact where x underflows.
    least = (jnp.log(level) + special.gammaln(half + 1)) / half
    cube_root = 1 - 1 / (9 * half) + special.ndtri(level) / jnp.sqrt(9 * half)
    start = jnp.maximum(least, jnp.log(half) + 3 * jnp.log(jnp.maximum(cube_root, 0)))

    def improve(carry: tuple) -> tuple:
        turn, log_x, is_open = carry
        x = jnp.exp(log_x)
        # At these other arguments a function returns at once.
        low = special.gammainc(half, jnp.where(is_open & is_low, x, 0))
        high = special.gammaincc(half, jnp.where(is_open & ~is_low, x, 0))
        log_weight = _log_weight(half, log_x)
        # Where the lower tail underflows, its series is nearly geometric.
        far = log_weight - jnp.log(half - x * half / (half + 1))
        log_tail = jnp.where(is_low & (low == 0), far, jnp.log(jnp.where(is_low, low, high)))
        step = (target - log_tail) * jnp.exp(log_tail - log_weight)
        step = jnp.where(is_open & jnp.isfinite(step), jnp.where(is_low, step, -step), 0)
        return turn + 1, log_x + step, step * step * (1 + half) ** 0.5 > info.eps

    def goes_on(carry: tuple) -> Array:
        return (carry[0] < _MOST_STEPS) & carry[2].any()

    return lax.while_loop(goes_on, improve, (0, start, start > jnp.log(info.eps)))[1]


@jax.custom_jvp
def chi_quantile(
    level: Float[Array, "*shape"], degrees: Float[Array, "*shape"]
) -> Float[Array, "*shape"]:
    """The radius within which a standard normal vector lies with probability `level`."""
    is_inside = (level > 0) & (level < 1)
    log_x = _gamma_quantile(jnp.where(is_inside, level, 0.5), jnp.maximum(degrees, 1) / 2)
    radius = jnp.where(level == 1, jnp.inf, jnp.exp((log_x + math.log(2)) / 2))
    radius = jnp.where((level == 0) | (degrees == 0), 0, radius)
    return jnp.where((level >= 0) & (level <= 1), radius, jnp.nan)


@chi_quantile.defjvp
def _chi_quantile_jvp(primals: tuple, tangents: tuple) -> tuple:
    radius, half = chi_quantile(*primals), primals[1] / 2
    log_density = (
        special.xlogy(2 * half - 1, radius)
        - radius**2 / 2
        - (half - 1) * jnp.log(2)
        - special.gammaln(half)
    )
    return radius, tangents[0] * jnp.where(half > 0, jnp.exp(-log_density), 0)
