"""The backward pass: states and whole paths given all the observations."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from .._checks import Faults, checked
from .._distributions import linear
from .._distributions.base import AbstractGaussian
from .._distributions.gaussian import Gaussian
from .._distributions.linear import LinearGaussian
from .._inputs import Shape, Values, as_shape
from .._linalg import factors, recursions, riccati
from .._linalg.library import small_matmul
from .._matrices import singular, spreads
from .._matrices.base import AbstractMatrix
from . import _filter
from ._filter import Estimate
from ._series import Series, as_series, during, preceded


def smooth(
    initial: AbstractGaussian,
    transition: LinearGaussian,
    observation: LinearGaussian,
    y: Values,
    *,
    mask: Values | None = None,
    parallel: bool = False,
) -> Estimate:
    """p(xₜ | all of y) as a Gaussian of batch shape `(T,)`, and log p(y); see `filter`.

    >>> walk = gj.LinearGaussian([[1]], None, [[1]])
    >>> gj.kalman.smooth(gj.Gaussian.standard(1), walk, walk, [[2], [1]]).states.variance.round(3)
    Array([[0.4],
           [0.6]], dtype=float32)
    """
    return _smooth(as_series(initial, transition, observation, y, mask), parallel=parallel)


def sample(
    key: PRNGKeyArray,
    initial: AbstractGaussian,
    transition: LinearGaussian,
    observation: LinearGaussian,
    y: Values,
    sample_shape: int | Sequence[int] = (),
    *,
    mask: Values | None = None,
    parallel: bool = False,
) -> Float[Array, "*sample time dim"]:
    """Reparameterised paths from p(x₀…x_{T−1} | y), of shape `(*sample_shape, T, d)`.

    >>> walk, start = gj.LinearGaussian([[1]], None, [[1]]), gj.Gaussian.standard(1)
    >>> gj.kalman.sample(jax.random.key(0), start, walk, walk, [[2], [1]], 5).shape
    (5, 2, 1)
    """
    series = as_series(initial, transition, observation, y, mask)
    return _sample(key, series, shape=as_shape(sample_shape, "sample_shape"), parallel=parallel)


class _Chain(NamedTuple):
    """The posterior as xₜ = meanₜ + basisₜ uₜ, where u is a Markov chain backward in time."""

    mean: Float[Array, "time dim"]
    basis: Float[Array, "time dim dim"] | None
    # The covariance of the last u, whose mean is zero.
    last: AbstractMatrix
    # Member t takes u at t + 1 to u at t. It is None for a series of one observation.
    steps: LinearGaussian | None
    log_likelihood: Float[Array, ""]

    def walk(self, last: Array, sources: Array | None, parallel: bool) -> Float[Array, "time dim"]:
        """The path of x, from the last u and what each step adds to u."""
        u = last[None]
        if self.steps is not None and sources is not None:
            slopes = recursions.padded(self.steps.matrix[::-1])
            sources = jnp.concatenate([sources[::-1], jnp.zeros_like(u)])
            u = recursions.linear(slopes, last, sources, parallel)[::-1]
        return self.mean + (u if self.basis is None else factors.matvec(self.basis, u))


def _regular_chain(series: Series, parallel: bool) -> _Chain:
    """Rauch, Tung and Striebel's, for the deviations from the filtered means."""
    states, log_likelihood = _filter.run(series, parallel=parallel)
    steps = None
    if len(series.y) > 1:
        reverse = series.transition.reverse(states[:-1])
        news = states.vector[1:] - series.transition._mean_at(states.vector[:-1])
        offset = factors.matvec(reverse.matrix, news)
        steps = linear.from_parts(reverse.matrix, offset, reverse.noise)
    return _Chain(states.vector, None, states.matrix[-1], steps, log_likelihood)


def _whitened_chain(series: Series) -> _Chain:
    """The same in each filtered state's standard coordinates, where every step contracts.

    Without full noise a direction may die away, and the usual gain would magnify its
    rounding error on the way back.
    """
    dim, dtype = series.initial.dim, series.y.dtype
    identity = singular.from_reduced(jnp.eye(dim, dtype=dtype))
    standard = Gaussian._of(jnp.zeros(dim, dtype), identity)

    def step(state: AbstractGaussian, now: tuple) -> tuple[AbstractGaussian, tuple]:
        transition, observation, y, mask = now
        slope = small_matmul(transition.matrix, state.matrix.root())
        onward = linear.from_parts(slope, transition._mean_at(state.vector), transition.noise)
        matrix = jnp.pad(observation.matrix, [(0, 0), (dim, 0)])
        sensor = linear.from_parts(matrix, observation.offset, observation.noise)
        pair, log_evidence = sensor.update(onward.joint(standard), y, mask=mask)
        rows = jnp.roll(pair.matrix.root(), dim, 0)
        spread, gain, rest = singular.split(
            rows, factors.rounding_noise(rows), dim, pair.matrix.rank
        )
        state = Gaussian._of(pair.vector[dim:], spread)
        return state, (state, linear.from_parts(gain, pair.vector[:dim], rest), log_evidence)

    first_mask = None if series.mask is None else series.mask[0]
    first, log_evidence = during(series.observation, 0).update(
        _filter.first_state(series), series.y[0], mask=first_mask
    )
    if len(series.y) == 1:
        total = _filter.total(series, log_evidence[None])
        return _Chain(first.vector[None], first.matrix.root()[None], identity, None, total)
    later = jax.tree.map(lambda x: x if len(x) == 1 else x[1:], series[2:])
    inputs = series.transition, *later
    states, steps, terms = recursions.scan(step, first, inputs, len(series.y) - 1)
    states, total = preceded(first, states), _filter.total(series, jnp.append(log_evidence, terms))
    return _Chain(states.vector, states.matrix.root(), identity, steps, total)


def _chain(series: Series, parallel: bool) -> _Chain:
    return _whitened_chain(series) if series.is_singular else _regular_chain(series, parallel)


@checked
def _smooth(series: Series, *, parallel: bool) -> tuple[Estimate, Faults]:
    if len(series.y) == 1:
        return _filter.run(series, parallel=False), series.faults
    chain = _chain(series, parallel)
    assert chain.steps is not None
    origin, backward = jnp.zeros_like(chain.mean[0]), recursions.padded(chain.steps[::-1])
    mean = chain.walk(origin, chain.steps._offset(), parallel)
    last, noise = spreads.of(chain.last), spreads.of(backward.noise)
    spread = riccati.propagate(last, backward.matrix, noise, len(mean), parallel)
    root, covariance = (x[::-1] for x in spread)
    if chain.basis is not None:
        root = small_matmul(chain.basis, root)
        covariance = recursions.congruence(chain.basis, covariance)
    matrix = spreads.as_matrix(riccati.Spread(root, covariance), series.is_singular)
    states = series.guarded_states(Gaussian._of(mean, matrix))
    return Estimate(states, chain.log_likelihood), series.faults


@checked
def _sample(
    key: PRNGKeyArray, series: Series, *, shape: Shape, parallel: bool
) -> tuple[Float[Array, "*sample time dim"], Faults]:
    chain, count = _chain(series, parallel), math.prod(shape)
    last_key, step_key = jax.random.split(key)
    origin = jnp.zeros_like(chain.mean[0])
    last = Gaussian._of(origin, chain.last).sample(last_key, count)
    sources = None if chain.steps is None else chain.steps(origin).sample(step_key, count)
    paths = jax.vmap(chain.walk, (0, 0, None))(last, sources, parallel)
    return series.guarded(paths.reshape(shape + chain.mean.shape)), series.faults
