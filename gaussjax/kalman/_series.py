"""A state-space model beside its data, checked once for every algorithm."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .._batch import AbstractBatch, with_leading_axes
from .._checks import poison
from .._distributions.base import AbstractGaussian
from .._distributions.gaussian import Gaussian
from .._distributions.linear import LinearGaussian
from .._indices import as_mask, observed
from .._inputs import Values, as_array, common_dtype
from .._matrices.singular import Singular

_ONE_SERIES = "For several series or models use jax.vmap."


class Series(NamedTuple):
    initial: AbstractGaussian
    transition: LinearGaussian
    observation: LinearGaussian
    y: Float[Array, "time outputs"]
    mask: Array | None

    @property
    def is_singular(self) -> bool:
        parts = self.initial.matrix, self.transition.noise, self.observation.noise
        return any(isinstance(part, Singular) for part in parts)

    def _has_gaps(self) -> Bool[Array, ""]:
        y = self.y if self.mask is None else observed(self.y, self.mask)[0]
        return ~jnp.isfinite(y).all()

    def guarded(self, x: Array) -> Array:
        """x, or NaN throughout if any input is bad."""
        valid = self.initial.is_valid & self.transition.is_valid.all() & ~self._has_gaps()
        return poison(x, valid & self.observation.is_valid.all())

    def guarded_states(self, states: AbstractGaussian) -> Gaussian:
        return Gaussian._of(self.guarded(states.vector), states.matrix)

    def faults(self) -> dict[str, Array]:
        message = "y holds NaN or infinity. Mark missing values with mask=~jnp.isnan(y)."
        return {message: self._has_gaps()}


def with_time_axis[B: AbstractBatch](batch: B) -> B:
    return batch if batch.batch_shape else with_leading_axes(batch, 1)


def during[B: AbstractBatch](batch: B, times: slice | int) -> B:
    """The members at these times of what may be the same at all times."""
    if batch.batch_shape in ((), (1,)):
        return with_time_axis(batch)[0]
    return batch[times]


def preceded[B: AbstractBatch](first: B, later: B) -> B:
    """One member, and then a batch of the same structure in which nothing is shared."""
    return jax.tree.map(lambda a, b: jnp.concatenate([a[None], b]), first, later)


def _check_map(name: str, f: LinearGaussian, shape: tuple[int, int], times: int) -> None:
    if not isinstance(f, LinearGaussian):
        raise TypeError(f"{name} must be a LinearGaussian, got {type(f).__name__}.")
    if f.batch_shape not in ((), (times,)):
        raise ValueError(
            f"{name} must have batch shape (), or ({times},) if it varies in time; got "
            f"{f.batch_shape}. {_ONE_SERIES}"
        )
    if f.matrix.shape[-2:] != shape:
        raise ValueError(
            f"The matrix of {name} must be {shape[0]} × {shape[1]} to suit initial and y, "
            f"got shape {f.matrix.shape}."
        )


def as_series(
    initial: AbstractGaussian,
    transition: LinearGaussian,
    observation: LinearGaussian,
    y: Values,
    mask: Values | None,
    ahead: int = 0,
) -> Series:
    """The checked inputs, for a model that goes on for `ahead` steps after y."""
    if not isinstance(initial, AbstractGaussian):
        raise TypeError(f"initial must be a Gaussian in either form, got {type(initial).__name__}.")
    if initial.batch_shape:
        raise ValueError(
            f"initial must have batch shape (), got {initial.batch_shape}. {_ONE_SERIES}"
        )
    y = as_array(y, "y", common_dtype(initial, transition, observation, y))
    if y.ndim != 2 or len(y) == 0:
        raise ValueError(
            f"y must have shape (T, m) with T ≥ 1, got {y.shape}. For one output pass "
            f"y[:, None]. {_ONE_SERIES}"
        )
    _check_map("transition", transition, (initial.dim, initial.dim), len(y) + ahead - 1)
    _check_map("observation", observation, (y.shape[1], initial.dim), len(y) + ahead)
    present = None
    if mask is not None:
        present = as_mask(mask, None)
        if present.shape not in (y.shape, (len(y), 1), (1, y.shape[1]), y.shape[1:]):
            raise ValueError(
                f"mask must have shape (T, m) = {y.shape}, or (T, 1) for whole rows, as "
                f"mask[:, None] gives; got {present.shape}. {_ONE_SERIES}"
            )
        present = present.reshape(-1, present.shape[-1])
    return Series(initial, with_time_axis(transition), with_time_axis(observation), y, present)
