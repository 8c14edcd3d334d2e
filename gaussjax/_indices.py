"""Choosing coordinates, by static or traced indices or by a mask."""

from collections.abc import Sequence
from typing import cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, DTypeLike, Float, Int

from ._inputs import Values, as_array, is_traced
from ._linalg import factors
from ._linalg.tuning import PORTABLE

Indices = int | slice | Sequence[int] | ArrayLike

BAD_INDICES = "indices are repeated or out of range. Name each coordinate at most once."


class Selection(eqx.Module):
    """Distinct coordinates out of `dim`, in order.

    Static ones are part of the pytree's structure, so a compiled function sees them.
    """

    dim: int = eqx.field(static=True)
    static: tuple[int, ...] | range | None = eqx.field(static=True)
    traced: Int[Array, " count"] | None = None

    @property
    def array(self) -> Int[Array | np.ndarray, " count"]:
        return np.asarray(self.static, np.int32) if self.traced is None else self.traced

    def __len__(self) -> int:
        return len(self.array if self.static is None else self.static)

    @property
    def members(self) -> Bool[Array, " dim"]:
        return jnp.zeros(self.dim, bool).at[self.array].set(True, wrap_negative_indices=False)

    @property
    def is_valid(self) -> Bool[Array, ""]:
        return jnp.asarray(self.traced is None or self.members.sum() == len(self))

    def rest(self) -> "Selection":
        """The other coordinates, ascending."""
        if self.traced is None:
            return _static(np.delete(np.arange(self.dim), self.array), self.dim)
        return Selection(self.dim, None, jnp.nonzero(~self.members, size=self.dim - len(self))[0])

    def as_traced(self) -> "Selection":
        return Selection(self.dim, None, jnp.asarray(self.array))

    def then(self, other: "Selection") -> "Selection":
        if self.traced is None:
            return _static(np.concatenate([self.array, other.array]), self.dim)
        return Selection(self.dim, None, jnp.concatenate([self.array, other.array]))

    def take(self, x: Array, axis: int = -1) -> Array:
        if isinstance(self.static, range):
            return jax.lax.slice_in_dim(
                x, self.static.start, self.static.stop, self.static.step, axis
            )
        if self.static and axis == -1 and self.dim <= 2 * PORTABLE.unrolled_dim:
            return factors.take(x, rows=self.static)
        return jnp.take(x, self.array, axis, mode="clip")

    def spread(self, x: Float[Array, "*batch count"]) -> Float[Array, "*batch dim"]:
        """Puts `x` at these coordinates, among zeros."""
        if isinstance(self.static, range):
            ends = self.static.start, self.dim - self.static.stop
            return jnp.pad(x, [*[(0, 0)] * (x.ndim - 1), ends])
        return jnp.zeros((*x.shape[:-1], self.dim), x.dtype).at[..., self.array].set(x)


def _static(indices: np.ndarray, dim: int) -> Selection:
    if len(indices) and (np.diff(indices) == 1).all():
        return Selection(dim, range(indices[0], indices[-1] + 1))
    return Selection(dim, tuple(indices.tolist()))


def select(indices: Indices, dim: int) -> Selection:
    """Checks what can be known of `indices` now; `is_valid` tells the rest."""
    if isinstance(indices, slice):
        ends = [end for end in (indices.start, indices.stop) if end is not None]
        if is_traced(ends):
            raise ValueError("A slice must be static; pass traced indices as an array.")
        return _static(np.arange(dim)[indices], dim)
    traced = is_traced(indices)
    array = (jnp if traced else np).asarray(indices)
    if array.dtype == bool and not traced and array.shape == (dim,):
        return _static(np.flatnonzero(array), dim)
    if array.ndim > 1 or array.size > dim or (array.size and array.dtype.kind not in "iu"):
        raise ValueError(
            f"indices must be at most {dim} integers in one axis, or a concrete boolean "
            f"mask of shape ({dim},); got {array.dtype} of shape {array.shape}."
        )
    flat = array.reshape(-1).astype(int)
    if traced:
        return Selection(dim, None, jnp.where(flat < 0, flat + dim, flat))
    if ((flat < -dim) | (flat >= dim)).any():
        raise ValueError(f"indices must lie in [{-dim}, {dim - 1}], got {flat}.")
    if len(np.unique(flat % dim)) < len(flat):
        raise ValueError(f"indices must not be repeated, got {flat} for {dim} coordinates.")
    return _static(np.asarray(flat % dim), dim)


def some(chosen: Selection) -> Selection:
    if len(chosen) == 0:
        raise ValueError("indices must name at least one coordinate, got none.")
    return chosen


def not_all(chosen: Selection) -> Selection:
    if len(chosen) == chosen.dim:
        raise ValueError(
            f"indices must leave at least one of the {chosen.dim} coordinates, got all."
        )
    return chosen


def given_values(given: Selection, values: Values, dtype: DTypeLike) -> Array:
    """The values of coordinates to condition on; one may be a scalar."""
    values = as_array(values, "values", dtype)
    return values.reshape(1) if len(not_all(given)) == 1 and values.ndim == 0 else values


def as_mask(mask: Values, dim: int | None) -> Array:
    """Booleans, or for traced numbers a code that `observed` reads."""
    array = (jnp if is_traced(mask) else np).asarray(mask)
    if dim is not None and array.shape[-1:] not in ((dim,), (1,)):
        raise ValueError(f"mask must have shape (..., {dim}) or (..., 1), got {array.shape}.")
    if array.dtype == bool:
        return cast(Array, array)
    if is_traced(array):
        return jnp.where((array == 0) | (array == 1), array, 2).astype(jnp.int8)
    if not np.isin(array, (0, 1)).all():
        raise ValueError("mask must hold True or 1 where a value is present, else False or 0.")
    return cast(Array, array == 1)


def observed(x: Array, mask: Array) -> tuple[Array, Bool[Array, "*batch dim"]]:
    """x with zeros in its gaps, and the mask as booleans of x's length."""
    present = jnp.broadcast_to(mask != 0, (*mask.shape[:-1], x.shape[-1]))
    x = x if mask.dtype == bool else jnp.where(mask > 1, jnp.nan, x)
    return jnp.where(present, x, 0), present
