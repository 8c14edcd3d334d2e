"""What matrices made of smaller matrices share."""

import abc
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from .._batch import aligned, assemble, joint_shape
from .._checks import compiled
from .._indices import Selection, select
from .._inputs import Shape, Values, as_array, common_dtype
from . import dense
from .base import AbstractMatrix, Vector


class AbstractComposite(AbstractMatrix):
    """A matrix whose inverse is made in the same way from the inverses of its `parts`."""

    parts: eqx.AbstractVar[tuple[AbstractMatrix, ...]]

    @classmethod
    def _of(cls, parts: Sequence[AbstractMatrix]) -> Self:
        return assemble(cls, parts=aligned(*((part, len(part.batch_shape)) for part in parts)))

    @classmethod
    def _parse(cls, named: dict[str, Values | AbstractMatrix]) -> Any:
        dtype = common_dtype(*named.values())
        parts = {
            name: part
            if isinstance(part, AbstractMatrix)
            else dense.from_entries(as_array(part, name, dtype), name)
            for name, part in named.items()
        }
        joint_shape(**{name: part.batch_shape for name, part in parts.items()})
        return _join(tuple(parts.values()), make=cls._of)

    @property
    def batch_shape(self) -> Shape:
        return jnp.broadcast_shapes(*(part.batch_shape for part in self.parts))

    @property
    def is_valid(self) -> Bool[Array, "*batch"]:
        return functools.reduce(operator.and_, (part.is_valid for part in self.parts))

    def inverse(self) -> Self:
        return self._of([part.inverse() for part in self.parts])

    @abc.abstractmethod
    def _eliminate_in_parts(
        self, kept: np.ndarray, x: Vector
    ) -> tuple[AbstractMatrix, Vector] | None:
        """`eliminate` for ascending `kept` and an x of length `dim`, if the structure lasts."""

    def eliminate(
        self, dropped: Selection, kept: Selection, x: Vector
    ) -> tuple[AbstractMatrix, Vector]:
        if kept.static is not None:
            ascending = np.sort(kept.array)
            if found := self._eliminate_in_parts(ascending, dropped.spread(x)):
                order = select(np.searchsorted(ascending, kept.array), len(kept))
                return found[0].restricted(order), order.take(found[1])
        return super().eliminate(dropped, kept, x)


@compiled
def _join(parts: tuple[AbstractMatrix, ...], *, make: Callable[..., Any]) -> Any:
    return make(parts)
