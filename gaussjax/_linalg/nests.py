"""Nests of loops that read and write one array in place, an entry at a time.

XLA compiles a nest into one function, whose length does not depend on its bounds.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

Index = Array | int


@dataclasses.dataclass(frozen=True)
class Place:
    """An index into the leading axes. It is clamped, so an axis of length 1 is shared."""

    leading: tuple[Index, ...] = ()

    def _starts(self, x: Array, index: Sequence[Index]) -> list[Array]:
        starts = [*self.leading, *index]
        return [jnp.asarray(i, np.int32) for i in starts + [0] * (x.ndim - len(starts))]

    def get(self, x: Array, *index: Index) -> Array:
        taken = len(self.leading + index)
        starts, sizes = self._starts(x, index), (1,) * taken + x.shape[taken:]
        part = lax.dynamic_slice(x, starts, sizes, allow_negative_indices=False)
        return part.reshape(x.shape[taken:])

    def put(self, x: Array, value: Array, *index: Index) -> Array:
        value, starts = lax.broadcast_to_rank(value, x.ndim), self._starts(x, index)
        return lax.dynamic_update_slice(x, value, starts, allow_negative_indices=False)


# For an array that has no leading axes.
WHOLE = Place()


def loop[T](start: Index, stop: Index, body: Callable[[Array, T], T], first: T) -> T:
    def step(carry: tuple[Array, T]) -> tuple[Array, T]:
        return carry[0] + 1, body(*carry)

    return lax.while_loop(lambda carry: carry[0] < stop, step, (jnp.int32(start), first))[1]


def less(total: Array, start: Index, stop: Index, term: Callable[[Array], Array]) -> Array:
    """`total`, less each term."""
    return loop(start, stop, lambda k, total: total - term(k), total)


def total(like: Array, start: Index, stop: Index, term: Callable[[Array], Array]) -> Array:
    """The sum of terms that have the shape of `like`'s last axis."""
    return less(jnp.zeros(like.shape[-1], like.dtype), start, stop, lambda k: -term(k))


def everywhere[T](
    shape: Sequence[int], turns: int, body: Callable[[Place, Array, T], T], first: T
) -> T:
    """A loop of this many turns at each place in `shape`."""

    def nest(leading: tuple[Index, ...], carry: T) -> T:
        if len(leading) == len(shape):
            return loop(0, turns, functools.partial(body, Place(leading)), carry)
        if shape[len(leading)] == 1:
            return nest((*leading, 0), carry)
        return loop(0, shape[len(leading)], lambda i, carry: nest((*leading, i), carry), carry)

    return nest((), first)
