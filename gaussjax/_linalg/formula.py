"""A formula at one set of shapes, and the back end that suits them."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from . import fusion
from .arrays import Arrays
from .fusion import Shape
from .lanes import Lanes, from_stack, to_stack
from .parts import Reshape
from .tuning import Tuning, count, work
from .unrolled import Unrolled, from_entries, to_entries


def broadcast_each(arrays: Sequence[Array], shapes: Sequence[Shape]) -> list[Array]:
    return [jnp.broadcast_to(a, s) for a, s in zip(arrays, shapes, strict=True)]


@dataclasses.dataclass(frozen=True)
class Hints:
    # If not, the formula calls the library whatever the size.
    unrolls: bool = True
    # If not, one matrix and many vectors make a matrix product, however small it is.
    unroll_shared: bool = True
    # The last operand comes from the caller, not from another kernel.
    is_given: bool = False
    # The result goes to the caller.
    is_final: bool = False
    # It is no longer than a Cholesky factorisation, so it compiles at larger sizes.
    is_light: bool = False
    has_light_tangent: bool = False
    # Like a light formula, or one whose result is a number, it unrolls further when alone.
    is_short: bool = False
    # If not, it reads too little of its matrix to be worth laying that out in lanes.
    sweeps: bool = True
    # It multiplies or reflects whole matrices, which the library does better at some size.
    is_cubic: bool = False
    # A vector picks the rows of the matrix, so each member has a matrix of its own.
    masks: bool = False
    # Its result has many users, so unrolled code becomes a loop for each entry.
    is_split: bool = False


@dataclasses.dataclass(frozen=True)
class Formula:
    """A function of matrices and vectors that broadcasts over leading axes."""

    function: Callable[..., Any]
    options: tuple[tuple[str, Any], ...]
    batch: Shape
    cores: tuple[Shape, ...]
    hints: Hints

    def __repr__(self) -> str:
        return self.function.__name__

    @property
    def shapes(self) -> tuple[Shape, ...]:
        return tuple(self.batch + core for core in self.cores)

    def rebatched(self, change: Reshape) -> "Formula":
        return dataclasses.replace(self, batch=change(self.batch))

    def run(self, tuning: Tuning, operands: Sequence[Array]) -> list[Array]:
        function = functools.partial(self.function, **dict(self.options))
        ndim, dtype, hints = len(self.batch), operands[0].dtype, self.hints
        if self.unrolls(tuning, operands):
            first = operands[0]
            is_many = count(self.batch) >= tuning.threaded_members
            if hints.is_split and is_many and first.shape[-1] >= tuning.gathered_dim:
                first = fusion.by_entries(first, ndim)
            entries = (to_entries(x, ndim) for x in (first, *operands[1:]))
            results = jax.tree.leaves(function(Unrolled(dtype), *entries))
            is_stored = hints.is_cubic and is_many and tuning.guides_fusion
            return [from_entries(r, self.batch, dtype, is_stored) for r in results]
        if (axes := self.lane_axes(tuning, operands)) is not None:
            *others, last = operands
            stacks = [to_stack(x, axes, self.batch) for x in others]
            found = function(Lanes(), *stacks, to_stack(last, axes, self.batch, hints.is_given))
            stacks = list(found) if isinstance(found, tuple) else [found]
            arrays = [from_stack(x, axes, self.batch, hints.is_final) for x in stacks]
            return broadcast_each(arrays, self.shapes)
        return broadcast_each(jax.tree.leaves(function(Arrays(tuning), *operands)), self.shapes)

    def _fits(self, operands: Sequence[Array], dim: int) -> bool:
        # The first operand is the matrix. Two factors side by side still count as small.
        sizes = [size for x in operands for size in x.shape[len(self.batch) :]]
        return all(isinstance(n, int) and 0 < n <= 2 * dim for n in sizes) and sizes[0] <= dim

    def unrolls(self, tuning: Tuning, operands: Sequence[Array]) -> bool:
        batch = self.batch if self.hints.unroll_shared else operands[0].shape[: len(self.batch)]
        many = count(self.batch) >= tuning.unrolled_members
        if not self.hints.unrolls or many and count(batch) == 1:
            return False
        dim = tuning.unrolled_dim if many else tuning.always_unrolled_dim
        if self.hints.is_light or self.hints.is_short or self.cores == ((),):
            dim = max(dim, tuning.lone_dim)
        matrices = count(operands[0].shape[: len(self.batch)])
        if self.hints.is_light and matrices >= tuning.light_members:
            dim = max(dim, tuning.light_dim)
        return self._fits(operands, dim)

    def lane_axes(self, tuning: Tuning, operands: Sequence[Array]) -> list[int] | None:
        """The batch axes along which the matrices differ, if they are to lie in lanes."""
        ndim, hints = len(self.batch), self.hints
        matrices = [x for x in operands if x.ndim == ndim + 2 or hints.masks]
        if not (hints.unrolls and hints.sweeps and matrices and 0 < work(self.batch) < math.inf):
            return None
        axes = [i for i in range(ndim) if any(x.shape[i] != 1 for x in matrices)]
        members = count(tuple(self.batch[i] for i in axes))
        points = count(self.batch) // members
        dim = tuning.swept_dim if members >= tuning.swept_members else tuning.always_swept_dim
        if hints.is_cubic or points > tuning.swept_points:
            dim = min(dim, tuning.cubic_dim)
        return axes if self._fits(operands, dim) and points <= dim else None
