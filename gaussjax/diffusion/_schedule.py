"""The coefficients of a noise schedule, worked out in float64 and looked up by time."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .._checks import Faults, checked
from .._inputs import Values, is_traced


class Coefficients(NamedTuple):
    """For a step from time s to time t, with α = ᾱₜ/ᾱₛ and β = 1 − α.

    Each is a number of its own, since in float32 1 − ᾱ has no digits at the start.
    """

    alpha_bar: Any
    kept: Any  # √α
    log_step_stddev: Any  # log √β
    signal: Any  # √ᾱₜ
    noise: Any  # √(1 − ᾱₜ)
    log_noise: Any
    # q(xₛ | xₜ, x₀) = N(from_clean x₀ + from_noisy xₜ, exp(2 log_posterior_stddev))
    from_clean: Any
    from_noisy: Any
    log_posterior_stddev: Any
    # The same mean is (xₜ − removed ε) / kept.
    removed: Any
    # The bound loses weight · |ε − prediction|² at this step.
    weight: Any


def coefficients(log_alphas: Float[np.ndarray, " steps"]) -> Coefficients:
    log_now = np.cumsum(log_alphas)
    log_before = np.append(0, log_now[:-1])
    beta, now, before = (0 - np.expm1(x) for x in (log_alphas, log_now, log_before))
    with np.errstate(divide="ignore"):
        log_posterior_variance = np.log(beta) + np.log(before) - np.log(now)
    # The last step back has no posterior variance, so its decoder has variance β.
    decoder_share = np.append(1, beta[1:] / before[1:])
    return Coefficients(
        alpha_bar=np.exp(log_now),
        kept=np.exp(log_alphas / 2),
        log_step_stddev=np.log(beta) / 2,
        signal=np.exp(log_now / 2),
        noise=np.sqrt(now),
        log_noise=np.log(now) / 2,
        from_clean=np.exp(log_before / 2) * beta / now,
        from_noisy=np.exp(log_alphas / 2) * before / now,
        log_posterior_stddev=log_posterior_variance / 2,
        removed=beta / np.sqrt(now),
        weight=decoder_share * np.exp(-log_alphas) / 2,
    )


@functools.lru_cache(maxsize=16)
def table(betas: bytes, dtype: np.dtype) -> Float[np.ndarray, "steps columns"]:
    return np.stack(coefficients(np.log1p(-np.frombuffer(betas))), -1).astype(dtype)


def as_times(t: Values, steps: int) -> Int[Array, "*batch"]:
    times: Any = jnp.asarray(t) if is_traced(t) else np.asarray(t)
    if times.dtype.kind not in "iu":
        raise ValueError(f"t must hold integers in 1…{steps}, got dtype {times.dtype}.")
    # JAX would wrap a wide NumPy integer into range.
    if not is_traced(times):
        times = np.where(times > steps, 0, times.clip(0))
    return times


def look_up(betas: bytes, t: Int[Array, "*batch"], dtype: np.dtype) -> Coefficients:
    """The coefficients at each time; NaN at a traced one that is out of range."""
    return Coefficients(*jnp.unstack(_rows(table(betas, dtype), t), axis=-1))


@checked
def _rows(rows: Any, t: Array) -> tuple[Array, Faults]:
    index = t.astype(int) - 1
    is_bad = (index < 0) | (index >= len(rows))
    found = jnp.where(is_bad[..., None], jnp.nan, rows[index])
    return found, lambda: {f"t must be in 1…{len(rows)}. Times count from 1, not 0.": is_bad}
