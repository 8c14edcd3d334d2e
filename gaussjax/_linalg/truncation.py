"""Quantiles of a unit normal variable on an interval, however narrow or far out it is."""

import jax.numpy as jnp
from jax import lax
from jax.scipy import special
from jaxtyping import Array, Float

from .quadrature import interval

Each = Float[Array, "*#shape"]

# From here on the tail is measured from its near end, where its digits are.
_TAIL = 3.0


def _mills(x: Each) -> Each:
    """The tail beyond x over the density at x."""
    return special.erfcx(x * 0.5**0.5) * (jnp.pi / 2) ** 0.5


def _in_tail(start: Each, width: Each, level: Each) -> Each:
    first = _mills(start)

    def hazard(excess: Each) -> tuple[Each, Each]:
        """−log of the share of the tail that lies beyond `excess`, and 1 / its slope."""
        mills = _mills(start + excess)
        return excess * (start + excess / 2) - jnp.log(mills / first), mills

    target = -jnp.log1p(level * jnp.expm1(-hazard(jnp.minimum(width, interval.FAR))[0]))
    excess = 2 * target / (start * (1 + jnp.sqrt(1 + 2 * target / start / start)))
    # The hazard is convex and the start is above the root, so Newton's steps descend to it.
    for _ in range(2 if level.dtype == jnp.float32 else 4):
        value, mills = hazard(excess)
        excess -= (value - target) * mills
    return excess


def _in_sliver(start: Each, width: Each, level: Each) -> Each:
    """Over a sliver the log-density is a straight line."""
    drop = jnp.maximum(width * (start + width / 2), jnp.finfo(level.dtype).eps)
    return -jnp.log1p(level * jnp.expm1(-drop)) / drop * width


def quantile(centre: Each, lower: Each, upper: Each, level: Each) -> Each:
    """Of N(`centre`, 1) on [`lower`, `upper`], at a `level` in (0, 1) from the likelier end."""
    is_flipped = upper - centre < centre - lower
    sign = jnp.where(is_flipped, -1, 1).astype(level.dtype)
    near = jnp.where(is_flipped, upper, lower)
    start, width = sign * (near - centre), upper - lower
    far = jnp.where(is_flipped, lower, upper)
    ends = (jnp.clip(sign * (x - centre), -interval.FAR, interval.FAR) for x in (near, far))
    central = centre + sign * interval.quantile(interval.split(*ends), level, 1 - level)
    is_sliver = width < float(jnp.finfo(level.dtype).eps) ** 0.25
    excess = lax.select(is_sliver, _in_sliver(start, width, level), _in_tail(start, width, level))
    return jnp.clip(
        jnp.where(is_sliver | (start > _TAIL), near + sign * excess, central), lower, upper
    )
