"""Exact inference in linear-Gaussian state-space models, in square-root form.

    x₀ ~ initial,    xₜ₊₁ ~ transition[t](xₜ),    yₜ ~ observation[t](xₜ)

Each function takes one series `y` of shape `(T, m)`; `jax.vmap` runs many. `transition`
and `observation` are `LinearGaussian`s of batch shape `()`, or `(T − 1,)` and `(T,)`.
A control input is an offset with a time axis. `mask` is True where y is present.
"""

from ._diagnostics import Forecast, Innovations, forecast, innovations
from ._filter import Estimate, filter
from ._smoother import sample, smooth

__all__ = [
    "Estimate",
    "Forecast",
    "Innovations",
    "filter",
    "forecast",
    "innovations",
    "sample",
    "smooth",
]
