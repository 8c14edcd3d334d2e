"""Batch axes, which lead every leaf of an object and have length 1 where it is shared."""

import abc
import functools
from collections.abc import Iterator, Sequence
from types import MethodType
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from . import _sharding
from ._inputs import Shape, as_shape, common_dtype, is_traced


class BatchIndexError(ValueError, IndexError):
    """A static index that is bad input, and also what NumPy would call an `IndexError`."""


def assemble[M: eqx.Module](cls: type[M], **fields: Any) -> M:
    """A module with exactly these fields, which its constructor would have checked."""
    module = object.__new__(cls)
    vars(module).update(fields)
    return module


def become[M: eqx.Module](module: M, built: M) -> None:
    """Completes an `__init__` whose work a compiled function has done."""
    vars(module).update(vars(built))


def joint_shape(**shapes: Shape) -> Shape:
    """The batch shape to which all these broadcast."""
    try:
        return jnp.broadcast_shapes(*shapes.values())
    except ValueError:
        listed = ", ".join(f"{name} has {shape}" for name, shape in shapes.items())
        raise ValueError(f"Batch shapes must broadcast, but {listed}.") from None


def with_leading_axes(tree: Any, count: int) -> Any:
    return jax.tree.map(lambda x: x.reshape((1,) * count + x.shape), tree)


def aligned(*parts: tuple[Any, int]) -> tuple[Any, ...]:
    """Pytrees, each beside its number of batch axes, given the same number of them."""
    most = max(count for _, count in parts)
    return tuple(with_leading_axes(tree, most - count) for tree, count in parts)


def with_last_batch_axis[B: "AbstractBatch"](batch: B) -> B:
    """Shares each member among the rows of a matrix."""
    return jax.tree.map(lambda x: jnp.expand_dims(x, len(batch.batch_shape)), batch)


def concatenate_broadcast(arrays: Sequence[Array], axis: int, core_ndim: int) -> Array:
    """Joins arrays along a core axis, after broadcasting their batch axes."""
    batch = jnp.broadcast_shapes(*(x.shape[:-core_ndim] for x in arrays))
    return jnp.concatenate(
        [jnp.broadcast_to(x, batch + x.shape[-core_ndim:]) for x in arrays], axis
    )


def _static(entry: Any) -> Any:
    """An index entry as NumPy takes it, or a traced integer array."""
    if entry is None or entry is Ellipsis or isinstance(entry, slice):
        return entry
    if not is_traced(entry):
        array = np.asarray(entry)
        return array if array.size or array.dtype == bool else array.astype(int)
    traced = jnp.asarray(entry)
    if not jnp.issubdtype(traced.dtype, jnp.integer):
        raise BatchIndexError(f"A traced index must hold integers, got {traced.dtype}.")
    return traced


def _expanded(index: Any, shape: Shape) -> list[Any]:
    """The checked index, in which each entry but `None` and `...` takes one axis."""
    given = [_static(entry) for entry in (index if isinstance(index, tuple) else (index,))]
    probe = tuple(np.zeros(e.shape, int) if is_traced(e) else e for e in given)
    try:
        np.broadcast_to(False, shape)[probe]
    except IndexError as error:
        raise BatchIndexError(f"Bad index for batch shape {shape}: {error}") from None
    entries: list[Any] = []
    for entry in given:
        is_mask = isinstance(entry, np.ndarray) and entry.dtype == bool and entry.ndim > 0
        entries.extend(entry.nonzero() if is_mask else [entry])
    return entries if any(e is Ellipsis for e in entries) else [*entries, Ellipsis]


def _takes_axis(entry: Any) -> bool:
    return isinstance(entry, slice) or getattr(entry, "dtype", np.dtype(bool)).kind != "b"


def _take(leaf: Array, entries: list[Any], shape: Shape) -> Array:
    skipped = len(shape) - sum(map(_takes_axis, entries))
    axis, index = 0, []
    for entry in entries:
        if _takes_axis(entry) and leaf.shape[axis] != shape[axis]:
            shared = slice(None) if isinstance(entry, slice) else None
            entry = shared or np.zeros((1,) * entry.ndim, int)
        axis += skipped if entry is Ellipsis else _takes_axis(entry)
        index.append(entry)
    index += [slice(None)] * (leaf.ndim - len(shape))
    return jnp.asarray(leaf).at[tuple(index)].get(mode="fill", fill_value=np.nan)


class AbstractBatch(eqx.Module):
    """An object whose leaves all start with the same number of batch axes."""

    def __getattribute__(self, name: str) -> Any:
        # Bound methods are pytrees, as in Equinox. Unlike its own, these can be hashed,
        # which `jax.jit(g.log_prob)` needs, and cost less than the call that follows.
        found = object.__getattribute__(self, name)
        if not isinstance(found, MethodType) or found.__self__ is not self:
            return found
        method = jax.tree_util.Partial(found.__func__, self)
        method.__doc__ = found.__doc__
        return method

    @property
    @abc.abstractmethod
    def batch_shape(self) -> Shape:
        """The shape of the batch, read from the leaves."""

    @property
    def dtype(self) -> np.dtype:
        """float32 or float64."""
        return common_dtype(self)

    def __getitem__(self, index: Any) -> Self:
        """The members at a NumPy index into the batch axes; what is shared stays shared.

        A traced index that is out of range gives an invalid member.

        >>> g = gj.Gaussian(jnp.zeros((5, 4, 2)), jnp.eye(2))
        >>> g[1:3, 0].batch_shape
        (2,)
        """
        shape = self.batch_shape
        take = functools.partial(_take, entries=_expanded(index, shape), shape=shape)
        return _sharding.call(lambda batch: jax.tree.map(take, batch), (self,))

    def __iter__(self) -> Iterator[Self]:
        if not self.batch_shape:
            raise TypeError(f"This {type(self).__name__} has no batch axis to iterate over.")
        return (self[i] for i in range(self.batch_shape[0]))

    def broadcast_to(self, batch_shape: int | Sequence[int]) -> Self:
        """Gives every leaf this batch shape, as `vmap` and `scan` need it.

        >>> g = gj.Gaussian(jnp.zeros((5, 2)), jnp.eye(2))
        >>> jax.vmap(lambda member: member.entropy())(g.broadcast_to(5)).shape
        (5,)
        """
        target, own = as_shape(batch_shape, "batch_shape"), self.batch_shape
        if joint_shape(this=own, batch_shape=target) != target:
            raise ValueError(f"Batch shape {own} cannot be broadcast to {target}.")
        return jax.tree.map(lambda x: jnp.broadcast_to(x, target + x.shape[len(own) :]), self)
