"""The forward pass: each state given the observations up to its own."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from .._checks import Faults, checked
from .._distributions.base import AbstractGaussian
from .._distributions.gaussian import Gaussian
from .._distributions.linear import LinearGaussian, Update
from .._inputs import Values
from .._linalg import factors, recursions, riccati
from .._linalg.library import small_matmul
from .._linalg.tuning import PORTABLE
from .._matrices import dense, singular, spreads
from .._matrices.singular import Singular
from ._series import Series, as_series


class Estimate(NamedTuple):
    states: Gaussian
    log_likelihood: Float[Array, ""]


def filter(
    initial: AbstractGaussian,
    transition: LinearGaussian,
    observation: LinearGaussian,
    y: Values,
    *,
    mask: Values | None = None,
    parallel: bool = False,
) -> Estimate:
    """p(xₜ | y₀…yₜ) as a Gaussian of batch shape `(T,)`, and log p(y).

    `initial` is the state at the first observation. `parallel` gives the same answers by
    an associative scan in log₂ T rounds, which suits a long series on a GPU.

    >>> walk = gj.LinearGaussian([[1]], None, [[1]])
    >>> gj.kalman.filter(gj.Gaussian.standard(1), walk, walk, [[2], [1]]).states.variance.round(3)
    Array([[0.5],
           [0.6]], dtype=float32)
    """
    return run(as_series(initial, transition, observation, y, mask), parallel=parallel)


@checked
def run(series: Series, *, parallel: bool) -> tuple[Estimate, Faults]:
    noise = series.observation.noise
    # Gains need a regular noise, and an m × m matrix for each time.
    is_wide = noise.dim > max(PORTABLE.serial_observations, series.initial.dim) and not parallel
    if isinstance(noise, Singular) or is_wide:
        states, terms = _step_by_step(series)
    else:
        states, terms = _by_gains(series, parallel)
    return Estimate(series.guarded_states(states), total(series, terms)), series.faults


def total(series: Series, log_evidence: Float[Array, " time"]) -> Float[Array, ""]:
    # Nothing is defined after an observation that cannot occur.
    is_impossible = (log_evidence == -jnp.inf).any()
    return series.guarded(jnp.where(is_impossible, -jnp.inf, log_evidence.sum()))


def first_state(series: Series) -> AbstractGaussian:
    """`initial`, in the structure that all later states have."""
    state = series.initial.to_moment().to_dense()
    return (
        state._of(state.vector, singular.as_singular(state.matrix)) if series.is_singular else state
    )


def _step_by_step(series: Series) -> Update:
    def step(state: AbstractGaussian, now: tuple) -> tuple[AbstractGaussian, Update]:
        transition, observation, y, mask = now
        update = observation.update(state, y, mask=mask)
        return transition.predict(update.posterior), update

    inputs = recursions.padded(series.transition), series.observation, series.y, series.mask
    return recursions.scan(step, first_state(series), inputs, len(series.y))


def _by_gains(series: Series, parallel: bool) -> Update:
    """Covariances first, so that series which share a model and a mask share them too."""
    initial, transition = series.initial.to_moment(), recursions.padded(series.transition)
    observation, y, surplus = series.observation._without_gaps(series.y, series.mask)
    model = riccati.Model(
        spreads.of(initial.matrix),
        transition.matrix,
        spreads.of(transition.noise),
        observation.matrix,
        observation.noise.to_dense().packed,
    )
    filtered, gain, innovation = riccati.solve(model, len(y), parallel)

    def corrected(mean: Array, observation: LinearGaussian, y: Array, gain: Array) -> Array:
        return mean + factors.matvec(gain, y - observation._mean_at(mean))

    predicted = recursions.affine(
        lambda mean, now: now[0]._mean_at(corrected(mean, *now[1:])),
        small_matmul(transition.matrix, riccati.unexplained(gain, observation.matrix)),
        initial.vector,
        (transition, observation, y, gain),
        parallel,
    )
    covariance = spreads.as_matrix(filtered, series.is_singular)
    outlook = Gaussian._of(observation._mean_at(predicted), dense.from_packed(innovation))
    states = Gaussian._of(corrected(predicted, observation, y, gain), covariance)
    return Update(states, outlook.log_prob(y) + surplus)
