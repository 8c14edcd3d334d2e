"""What needs singular values, and the quantiles of the chi distribution."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy import special
from jaxtyping import Array, Float

from .decompositions import singular_values
from .library import matmul

Square = Float[Array, "*#batch dim dim"]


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


@jax.custom_jvp
def chi_quantile(
    level: Float[Array, "*shape"], degrees: Float[Array, "*shape"]
) -> Float[Array, "*shape"]:
    """The radius within which a standard normal vector lies with probability `level`."""

    def halve(_: int, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bracket
        middle = jnp.sqrt(low) * jnp.sqrt(high)
        # Each tail is compared with its own function, which keeps its digits.
        short = jnp.where(
            level < 0.5,
            special.gammainc(degrees / 2, middle**2 / 2) < level,
            special.gammaincc(degrees / 2, middle**2 / 2) > 1 - level,
        )
        return jnp.where(short, middle, low), jnp.where(short, high, middle)

    info = jnp.finfo(level.dtype)
    bracket = jnp.full_like(level, info.tiny**0.5), jnp.sqrt(degrees) + 10
    radius = lax.fori_loop(0, info.nmant + info.nexp, halve, bracket)[1]
    radius = jnp.where(level == 1, jnp.inf, radius)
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
