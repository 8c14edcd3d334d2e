"""A standard normal variable on an interval, with relative accuracy in both tails."""

import math
import statistics
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import special
from jaxtyping import Array, Float

Each = Float[Array, "*#shape"]

# The density is zero here even in float64, so this stands in for infinity.
FAR = 40.0


def standardize(lower: Each, upper: Each, scale: Each) -> tuple[Each, Each]:
    """Centred limits over `scale`, within ±`FAR`. A constant on a limit is inside."""

    def divide(limit: Array, above: Array) -> Array:
        near = abs(limit) < FAR * scale
        # Neither ∞ nor 1/0 may meet a derivative, not even in the branch that is dropped.
        ratio = jnp.where(near, limit, 0) / jnp.where(near, scale, 1)
        return jnp.where(near, ratio, jnp.where(above, FAR, -FAR))

    return divide(lower, lower > 0), divide(upper, upper >= 0)


def density(x: Each) -> Each:
    return jnp.exp(-0.5 * x * x) / math.sqrt(math.tau)


def _tail(x: Each) -> Each:
    return 0.5 * lax.erfc(x * math.sqrt(0.5))


def mass(lower: Each, upper: Each) -> Each:
    """Φ(upper) − Φ(lower), for finite limits in order; a narrow interval keeps its digits."""
    middle, half = (lower + upper) / 2, (upper - lower) / 2
    wide = _tail(jnp.where(middle > 0, lower, -upper)) - _tail(jnp.where(middle > 0, upper, -lower))
    # The Taylor series about the middle, as far as its next term is below rounding.
    square = middle * middle
    terms = (square - 1) / 6 + half**2 * (square * (square - 6) + 3) / 120
    narrow = half * (2 + abs(middle)) < (1000 * float(jnp.finfo(half.dtype).eps)) ** (1 / 6)
    return jnp.where(narrow, 2 * half * density(middle) * (1 + half**2 * terms), wide)


def _fit(function: Callable[[float], float], low: float, high: float) -> Callable[[Each], Each]:
    """A polynomial in 1 / (x + 3) that matches `function` on a range, to float32 rounding."""
    first, last = 1 / (high + 3), 1 / (low + 3)
    gain, origin = 2 / (last - first), (last + first) / (last - first)
    nodes = np.polynomial.chebyshev.chebpts1(32)
    terms = np.polyfit(nodes, [function(gain / (t + origin) - 3) for t in nodes], 9).tolist()

    def polynomial(x: Array) -> Array:
        t, total = gain / (x + 3) - origin, jnp.full_like(x, terms[0])
        for term in terms[1:]:
            total = total * t + term
        return total

    return polynomial


# The integrator spends its time in Φ and Φ⁻¹, and these are some three times faster than
# JAX's piecewise forms. Beyond 13.3 a tail underflows in float32.
_scaled_tail = _fit(lambda x: math.erfc(x / 2**0.5) * math.exp(x * x / 2) * (x + 3) / 2, 0, 13.3)
_shortfall = _fit(
    lambda s: s + statistics.NormalDist().inv_cdf(math.exp(-s * s / 2)), math.log(4) ** 0.5, 13.3
)


def _quick_tail(x: Each) -> Each:
    if x.dtype != jnp.float32:
        return _tail(x)
    return jnp.exp(-0.5 * x * x) * _scaled_tail(x) / (x + 3)


def _quick_inverse(p: Each) -> Each:
    """Φ⁻¹(p), for p ≤ ½."""
    if p.dtype != jnp.float32:
        return special.ndtri(p)
    bound = jnp.sqrt(-2 * jnp.log(p))
    return _shortfall(bound) - bound


class Split(NamedTuple):
    """The probabilities below, within and above an interval."""

    below: Each
    within: Each
    above: Each


def split(lower: Each, upper: Each) -> Split:
    """Cheaper than `mass`, and not for differentiation. An empty interval holds nothing."""
    left, right = _quick_tail(abs(lower)), _quick_tail(abs(upper))
    below, above = jnp.where(lower < 0, left, 1 - left), jnp.where(upper > 0, right, 1 - right)
    within = jnp.where(lower > 0, left - above, jnp.where(upper > 0, 1 - right, right) - below)
    return Split(below, jnp.maximum(within, 0), above)


def quantile(parts: Split, level: Each | float, complement: Each | float) -> Each:
    """The point with a share `level` of the interval's mass below it; always finite."""
    below, above = parts.below + level * parts.within, parts.above + complement * parts.within
    x = _quick_inverse(jnp.clip(jnp.minimum(below, above), jnp.finfo(below.dtype).tiny, 0.5))
    return jnp.where(below < above, x, -x)
