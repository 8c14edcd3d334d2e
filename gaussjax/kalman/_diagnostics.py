"""What the filter expects of observations: those it has seen, and those to come."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from .._checks import Faults, checked
from .._distributions.base import AbstractGaussian
from .._distributions.gaussian import Gaussian
from .._distributions.linear import LinearGaussian
from .._indices import observed
from .._inputs import Values, as_size
from .._linalg import recursions
from .._matrices import singular
from . import _filter
from ._series import Series, as_series, during, preceded


class Forecast(NamedTuple):
    states: Gaussian
    observations: AbstractGaussian


class Innovations(NamedTuple):
    residuals: Float[Array, "time outputs"]
    standardized: Float[Array, "time outputs"]
    predictions: AbstractGaussian


def forecast(
    initial: AbstractGaussian,
    transition: LinearGaussian,
    observation: LinearGaussian,
    y: Values,
    steps: int,
    *,
    mask: Values | None = None,
    parallel: bool = False,
) -> Forecast:
    """The next `steps` states and observations given y, each of batch shape `(steps,)`.

    A model that varies in time must cover those steps too.

    >>> walk, start = gj.LinearGaussian([[1]], None, [[1]]), gj.Gaussian.standard(1)
    >>> gj.kalman.forecast(start, walk, walk, [[2]], 2).observations.stddev
    Array([[1.581...],
           [1.870...]], dtype=float32)
    """
    steps = as_size(steps, "steps")
    series = as_series(initial, transition, observation, y, mask, ahead=steps)
    return _forecast(series, steps=steps, parallel=parallel)


@checked
def _forecast(series: Series, *, steps: int, parallel: bool) -> tuple[Forecast, Faults]:
    mask = jnp.ones((1, 1), bool) if series.mask is None else series.mask
    y, mask = (
        jnp.pad(jnp.broadcast_to(x, series.y.shape), [(0, steps), (0, 0)]) for x in (series.y, mask)
    )
    future = slice(len(series.y), None)
    states = _filter.run(series._replace(y=y, mask=mask), parallel=parallel).states[future]
    return Forecast(states, during(series.observation, future).predict(states)), series.faults


def innovations(
    initial: AbstractGaussian,
    transition: LinearGaussian,
    observation: LinearGaussian,
    y: Values,
    *,
    mask: Values | None = None,
    parallel: bool = False,
) -> Innovations:
    """The `predictions` p(yₜ | earlier y), and y less their means: as it is, and whitened.

    If the model is right, the `standardized` residuals are independent standard normals.
    Both arrays hold NaN where y is missing.

    >>> walk, start = gj.LinearGaussian([[1]], None, [[1]]), gj.Gaussian.standard(1)
    >>> gj.kalman.innovations(start, walk, walk, [[2], [4]]).standardized
    Array([[1.414...],
           [1.897...]], dtype=float32)
    """
    return _innovations(as_series(initial, transition, observation, y, mask), parallel=parallel)


@checked
def _innovations(series: Series, *, parallel: bool) -> tuple[Innovations, Faults]:
    filtered = _filter.run(series, parallel=parallel).states
    later = recursions.padded(series.transition).predict(filtered)[:-1]
    expected = series.observation.predict(preceded(_filter.first_state(series), later))
    predictions = series.guarded_states(expected)
    mask = jnp.ones((1, 1), bool) if series.mask is None else series.mask
    residuals, present = observed(series.y - predictions.vector, mask)
    matrix = predictions.matrix if series.mask is None else predictions.matrix.masked(present)
    # Each coordinate is whitened given those before it, whatever the structure.
    in_order = singular.from_reduced(matrix.cholesky()) if series.is_singular else matrix.to_dense()
    pair = residuals, in_order.apply_root(residuals, inverse=True)
    residuals, standardized = (jnp.where(present, x, jnp.nan) for x in pair)
    return Innovations(residuals, standardized, predictions), series.faults
