"""Shifted rank-1 lattices of 2ᵐ points, in 32-bit fractions of the unit interval.

Point i is i·g + shift, and the overflow of unsigned integers takes its fractional part.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, DTypeLike, Float, PRNGKeyArray, UInt32

MOST_POINTS = 2**24


def default_count(dim: int) -> int:
    """The usual number of points; `separation` takes more for a hard box."""
    return 2 ** (9 if dim <= 2 else min(10 + dim, 17))


@functools.lru_cache(maxsize=64)
def generator(count: int, dim: int) -> UInt32[np.ndarray, " dim"]:
    """g, a component at a time, each with the least worst-case error given the others.

    The odd residues of 2ᵐ are ±5ᵃ. In that order the errors of all candidates are a
    circular correlation for each power of two that divides i (Cools, Kuo and Nuyens).
    """
    size = max(count, 8)
    powers = np.ones(1, np.int64)
    while len(powers) < size // 4:
        powers = np.concatenate([powers, powers * pow(5, len(powers), size) % size])
    periods = [2**level for level in range(3, size.bit_length())]
    fractions = [powers[: n // 4] % n / n for n in periods]
    kernels = [2 * np.pi**2 * (x * x - x + 1 / 6) for x in fractions]
    spectra = [np.fft.rfft(kernel) for kernel in kernels]
    products = [np.ones_like(kernel) for kernel in kernels]
    chosen: list[int] = []
    for j in range(dim):
        errors = np.zeros(1)
        for spectrum, product in zip(spectra, products, strict=True):
            errors = np.tile(errors, 2) + np.fft.irfft(spectrum * np.fft.rfft(product).conj())
        # Equal components would tie two coordinates together.
        errors[chosen[j - j % len(errors) :]] = np.inf
        # The first of those that tie, so that the FFT's rounding does not decide.
        chosen.append(int(np.argmax(errors <= errors.min() + 1e-14 * size)))
        # The integrand depends most on the first variables.
        weight = 0.5 / (j + 1)
        for product, kernel in zip(products, kernels, strict=True):
            product *= 1 + weight * np.roll(kernel, -chosen[-1])
    return (powers[chosen] * (2**32 // count) % 2**32).astype(np.uint32)


def shift(key: PRNGKeyArray | None, dim: int) -> UInt32[Array, " dim"]:
    """Uniformly random, which makes the rule unbiased; without a key, fixed and irregular."""
    if key is None:
        return jnp.asarray((np.sqrt(np.pi * np.arange(1, dim + 1)) % 1 * 2**32).astype(np.uint32))
    return jax.random.bits(key, (dim,), jnp.uint32)


def fold(
    points: UInt32[Array, "*shape"], count: int, dim: int, dtype: DTypeLike
) -> tuple[Float[Array, "*shape"], Float[Array, "*shape"], Float[Array, "*shape"] | float]:
    """u, 1 − u and du/dx, for a map of the unit interval that makes integrands periodic.

    A map with flat ends also smooths the tails, but each of the `dim` factors du/dx must
    then be integrated too. The more points there are to a dimension, the flatter it is.
    """

    def fraction(bits: Array) -> Array:
        return ((bits >> 1).astype(jnp.int32).astype(dtype) + 0.5) * 2.0**-31

    x, y = fraction(points), fraction(~points)
    if count >= 16 * 8**dim:
        return x**3 * (1 + 3 * y + 6 * y * y), y**3 * (1 + 3 * x + 6 * x * x), 30 * (x * y) ** 2
    if dim <= 7 and count >= 2 ** (8 + dim):
        return x * x * (1 + 2 * y), y * y * (1 + 2 * x), 6 * x * y
    tent = jnp.where(points >> 31 == 0, points << 1, ~(points << 1))
    return fraction(tent), fraction(~tent), 1.0
