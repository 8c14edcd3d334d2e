"""The forward process of Ho, Jain and Abbeel (2020)."""

import math
from collections.abc import Callable, Sequence
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, DTypeLike, Float, Int, PRNGKeyArray

from .._batch import joint_shape
from .._checks import compiled
from .._distributions.divergences import kl_divergence
from .._distributions.normal import Normal, from_log_scale
from .._distributions.parameters import finite_values
from .._inputs import Shape, Values, as_array, as_arrays, as_shape, as_size, common_dtype, is_traced
from .._linalg.fusion import standard_normal
from . import _schedule
from ._schedule import Coefficients

Data = Float[Array, "batch *event"]
Denoiser = Callable[[Data, Int[Array, " batch"]], Data]
LARGEST_BETA = 0.999


@final
class ForwardProcess(eqx.Module):
    """xₜ | xₜ₋₁ ~ N(√(1 − βₜ) xₜ₋₁, βₜ) for t in 1…T, from T concrete `betas` in (0, 1).

    The axes of `t` match the leading axes of the data, and the rest are the event.
    It has no leaves, so that no optimiser can change it.

    >>> process = gj.diffusion.ForwardProcess.linear(1000)
    >>> noisy = process.marginal(jnp.zeros((3, 8, 8)), jnp.array([1, 500, 1000]))
    >>> noisy.batch_shape, noisy.event_shape
    ((3,), (8, 8))
    """

    # In float64. Bytes are hashed once, and `jit` hashes static fields at every call.
    _betas: bytes = eqx.field(static=True, repr=False)
    _is_float32: bool = eqx.field(static=True, repr=False)
    steps: int = eqx.field(static=True)

    def __init__(self, betas: Values):
        if is_traced(betas):
            raise ValueError(
                "betas must be concrete, since a ForwardProcess is constant. "
                "Build it outside jit and pass it in, or make betas with NumPy."
            )
        values = np.asarray(as_array(betas, "betas", np.float64), np.float64)
        if values.ndim != 1 or not values.size:
            raise ValueError(f"betas must have shape (T,) with T ≥ 1, got {values.shape}.")
        for i in np.flatnonzero(~((values > 0) & (values < 1)))[:1]:
            raise ValueError(f"betas must lie strictly between 0 and 1; entry {i} is {values[i]}.")
        self._betas, self.steps = values.tobytes(), len(values)
        self._is_float32 = hasattr(betas, "dtype") and common_dtype(betas) == np.float32

    @staticmethod
    def linear(steps: int) -> "ForwardProcess":
        """β from 1e-4 to 0.02 in 1000 steps. For T steps it is 1000/T times that, so that
        x_T is still noise; the factor stops growing where β_T reaches 0.999.

        >>> gj.diffusion.ForwardProcess.linear(1000).alpha_bar(1000).item()
        4.0358...e-05
        """
        last = min(20 / as_size(steps, "steps"), LARGEST_BETA)
        return ForwardProcess(np.linspace(last, last / 200, steps)[::-1])

    @staticmethod
    def cosine(steps: int) -> "ForwardProcess":
        """ᾱₜ ∝ cos²(π/2 · (t/T + 0.008)/1.008), with β ≤ 0.999 (Nichol and Dhariwal, 2021).

        >>> gj.diffusion.ForwardProcess.cosine(1000).alpha_bar(500).item()
        0.4938...
        """
        fractions = np.linspace(0, 1, as_size(steps, "steps") + 1)
        curve = np.cos(np.pi / 2 * (fractions + 0.008) / 1.008) ** 2
        return ForwardProcess(np.minimum(1 - curve[1:] / curve[:-1], LARGEST_BETA))

    @property
    def dtype(self) -> np.dtype:
        """That of `betas`, `alpha_bar` and `sample`. Other results have the dtype of the data."""
        return jax.dtypes.canonicalize_dtype("float32" if self._is_float32 else "float64")

    @property
    def betas(self) -> Float[Array, " steps"]:
        """β₁…β_T."""
        return jnp.asarray(np.frombuffer(self._betas), self.dtype)

    def alpha_bar(self, t: Values) -> Float[Array, "*batch"]:
        """ᾱₜ = Π (1 − βₛ) over s ≤ t, in the shape of `t`."""
        times = _schedule.as_times(t, self.steps)
        return _schedule.look_up(self._betas, times, self.dtype).alpha_bar

    def _at(self, t: Values, **data: Values) -> tuple[Any, ...]:
        """The coefficients, shaped to broadcast with the data; the event's rank; the data."""
        times, arrays = _schedule.as_times(t, self.steps), as_arrays(**data)
        shapes = {name: x.shape for name, x in zip(data, arrays, strict=True)}
        if arrays[0].ndim < times.ndim or len({s[times.ndim :] for s in shapes.values()}) > 1:
            raise ValueError(
                f"The data must have the {times.ndim} axes of t first, and then one event "
                f"shape; got t of shape {times.shape} and {shapes}."
            )
        joint_shape(t=times.shape, **{name: s[: times.ndim] for name, s in shapes.items()})
        event_ndims = arrays[0].ndim - times.ndim
        found = _schedule.look_up(self._betas, times, common_dtype(*arrays))
        return _with_event_axes(found, count=event_ndims), event_ndims, *arrays

    def step(self, x: Values, t: Values) -> Normal:
        """q(xₜ | xₜ₋₁ = x) = N(√(1 − βₜ) x, βₜ).

        >>> gj.diffusion.ForwardProcess([0.36]).step(1.0, 1).mean.item()
        0.8...
        """
        c, ndims, x = self._at(t, x=x)
        return _normal(c.log_step_stddev, ndims, x=(c.kept, x))

    def marginal(self, x0: Values, t: Values) -> Normal:
        """q(xₜ | x₀) = N(√ᾱₜ x₀, 1 − ᾱₜ).

        >>> gj.diffusion.ForwardProcess([0.5, 0.5]).marginal(1.0, 2).mean.item()
        0.5
        """
        c, ndims, x0 = self._at(t, x0=x0)
        return _normal(c.log_noise, ndims, x0=(c.signal, x0))

    def posterior(self, xt: Values, x0: Values, t: Values) -> Normal:
        """q(xₜ₋₁ | xₜ, x₀), of variance βₜ (1 − ᾱₜ₋₁)/(1 − ᾱₜ): a point mass at t = 1.

        >>> gj.diffusion.ForwardProcess.linear(1000).posterior(0.0, 0.0, 2).variance.item()
        5.453...e-05
        """
        c, ndims, xt, x0 = self._at(t, xt=xt, x0=x0)
        terms = {"xt": (c.from_noisy, xt), "x0": (c.from_clean, x0)}
        return _normal(c.log_posterior_stddev, ndims, is_singular=True, **terms)

    def predict_x0(self, xt: Values, noise: Values, t: Values) -> Array:
        """(xₜ − √(1 − ᾱₜ) noise) / √ᾱₜ: the x₀ that this noise turns into xₜ.

        >>> gj.diffusion.ForwardProcess([0.75]).predict_x0(1.0, 0.0, 1).item()
        2.0
        """
        c, _, xt, noise = self._at(t, xt=xt, noise=noise)
        return _without_noise(xt, noise, c.noise, c.signal)

    def variational_bound(
        self, key: PRNGKeyArray, denoiser: Denoiser, x0: Values
    ) -> Float[Array, " batch"]:
        """A lower bound on log p(x₀) in nats, for each example along the first axis.

        It sums all T terms, with one draw of noise for each. The model steps back by
        `posterior` at the predicted x₀, and at t = 1 by N(predicted x₀, β₁).
        `denoiser(xt, t)` gets the whole batch and a `t` of shape `(batch,)`.

        >>> process = gj.diffusion.ForwardProcess.linear(100)
        >>> process.variational_bound(jax.random.key(0), lambda x, t: x, jnp.ones((5, 2))).shape
        (5,)
        """
        (x0,) = as_arrays(x0=x0)
        _check_batch(x0.shape, "x0")
        last = self.marginal(x0, np.full(1, self.steps))
        x0 = jnp.asarray(x0, last.dtype)

        def add_term(total: Array, step: tuple) -> tuple[Array, None]:
            key, t, c = step
            noise = standard_normal(key, x0.shape, x0.dtype)
            error = noise - _predicted(denoiser, c.signal * x0 + c.noise * noise, t)
            return total + c.weight * (error**2).sum(range(1, x0.ndim)), None

        standard = jax.tree.map(jnp.zeros_like, last)
        decoder_constant = last.dim * math.log(math.tau * np.frombuffer(self._betas)[0]) / 2
        steps = self._steps(key, np.arange(1, self.steps + 1), x0.dtype)
        total, _ = lax.scan(add_term, jnp.zeros(len(x0), x0.dtype), steps)
        return -(total + kl_divergence(last, standard) + decoder_constant)

    def sample(
        self,
        key: PRNGKeyArray,
        denoiser: Denoiser,
        shape: int | Sequence[int],
        *,
        steps: int | None = None,
        dtype: DTypeLike | None = None,
    ) -> Data:
        """Ancestral draws of x₀, of `shape` `(batch, *event)`, starting from N(0, I).

        With `steps` it visits only that many evenly spaced times, from T down to 1, and
        strides between them by the same posterior. Few steps give too little variance.
        With x64 on, a float32 denoiser needs `dtype=jnp.float32`.

        >>> process = gj.diffusion.ForwardProcess.linear(1000)
        >>> process.sample(jax.random.key(0), lambda x, t: x, (5, 2), steps=20).shape
        (5, 2)
        """
        shape, dtype = as_shape(shape, "shape"), common_dtype(np.zeros((), dtype or self.dtype))
        _check_batch(shape, "shape")
        count = self.steps if steps is None else as_size(steps, "steps")
        if count > self.steps:
            raise ValueError(f"steps must be at most T = {self.steps}, got {count}.")

        def step_back(x: Array, step: tuple) -> tuple[Array, None]:
            key, t, c = step
            mean = _without_noise(x, _predicted(denoiser, x, t), c.removed, c.kept)
            return mean + jnp.exp(c.log_posterior_stddev) * standard_normal(key, shape, dtype), None

        start_key, key = jax.random.split(key)
        times = np.linspace(self.steps, 1, count)[::-1].round().astype(int)
        start = standard_normal(start_key, shape, dtype)
        return lax.scan(step_back, start, self._steps(key, times, dtype), reverse=True)[0]

    def _steps(self, key: PRNGKeyArray, times: np.ndarray, dtype: np.dtype) -> tuple:
        """A key, the time and the coefficients for each stride up to one of `times`."""
        log_alphas = np.add.reduceat(np.log1p(-np.frombuffer(self._betas)), [0, *times[:-1]])
        columns = (column.astype(dtype) for column in _schedule.coefficients(log_alphas))
        return jax.random.split(key, len(times)), times.astype(np.int32), Coefficients(*columns)


def _check_batch(shape: Shape, name: str) -> None:
    if not shape:
        raise ValueError(f"{name} must have a batch axis first, (batch, *event); got shape ().")


def _predicted(denoiser: Denoiser, xt: Data, t: Int[Array, ""]) -> Data:
    noise = denoiser(xt, jnp.full(len(xt), t))
    if jnp.shape(noise) != xt.shape:
        raise ValueError(f"denoiser must return shape {xt.shape}, got {jnp.shape(noise)}.")
    return jnp.asarray(noise, xt.dtype)


@compiled
def _with_event_axes(found: Coefficients, *, count: int) -> Coefficients:
    return jax.tree.map(lambda x: x.reshape(x.shape + (1,) * count), found)


@compiled
def _without_noise(x: Array, noise: Array, share: Array, scale: Array) -> Array:
    return (x - share * noise) / scale


@compiled
def _combination(terms: list[tuple[Array, Array]]) -> Array:
    first, *rest = (weight * x for weight, x in terms)
    return sum(rest, first)


def _normal(log_stddev: Array, ndims: int, is_singular: bool = False, **terms: Any) -> Normal:
    """A `Normal` whose mean is a sum of weighted data."""
    checked = [(w, finite_values(x, name=name, core_ndim=ndims)) for name, (w, x) in terms.items()]
    mean = _combination(checked)
    return from_log_scale(mean, log_stddev, event_ndims=ndims, is_singular=is_singular)
