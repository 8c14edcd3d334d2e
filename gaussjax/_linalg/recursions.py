"""Recursions along a leading time axis, which has length 1 where it is shared."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from . import factors, fusion
from .library import small_matmul

Slopes = Float[Array, "#time dim dim"]


def scan[T](step: Callable[[T, Any], tuple[T, Any]], first: T, inputs: Any, length: int) -> Any:
    """The outputs of `lax.scan`, which leaves what is shared out of the loop."""
    leaves, structure = jax.tree.flatten(inputs)
    shared = [leaf[0] if len(leaf) == 1 else None for leaf in leaves]

    def body(carry: T, moving: list[Array | None]) -> tuple[T, Any]:
        now = [b if a is None else a for a, b in zip(shared, moving, strict=True)]
        return step(carry, jax.tree.unflatten(structure, now))

    return lax.scan(
        fusion.loop_body(body), first, [None if len(leaf) == 1 else leaf for leaf in leaves], length
    )[1]


def padded[T](steps: T) -> T:
    """Gives the steps between T states a last one of zeros, whose result nobody reads."""

    def pad(leaf: Array) -> Array:
        return leaf if len(leaf) == 1 else jnp.pad(leaf, [(0, 1), *[(0, 0)] * (leaf.ndim - 1)])

    return jax.tree.map(pad, steps)


def delayed(first: Array, later: Array, length: int) -> Array:
    """`first`, and then `later` one step late."""
    later = jnp.broadcast_to(later, (length, *later.shape[1:]))
    return jnp.concatenate([first[None], later[:-1]])


def prefixes[T](combine: Callable[[T, T], T], elements: T) -> T:
    """An associative scan by doubling: log₂ T rounds that share one compiled `combine`.

    `lax.associative_scan` does less work, but compiles `combine` twice for each round.
    """
    length = len(jax.tree.leaves(elements)[0])

    def double(round: Array, spans: T) -> T:
        reach = 1 << round
        joined = combine(jax.tree.map(lambda x: jnp.roll(x, reach, 0), spans), spans)

        def choose(new: Array, old: Array) -> Array:
            return jnp.where(lax.broadcasted_iota(reach.dtype, old.shape, 0) >= reach, new, old)

        return jax.tree.map(choose, joined, spans)

    return lax.fori_loop(0, (length - 1).bit_length(), double, elements)


def congruence(slope: Array, matrix: Array) -> Array:
    """A X Aᵀ."""
    return small_matmul(small_matmul(slope, matrix), slope.mT)


def linear(slopes: Slopes, first: Array, sources: Array, parallel: bool) -> Array:
    """x₀ = `first` and xₜ₊₁ = Aₜ xₜ + bₜ, or Aₜ Xₜ Aₜᵀ + Bₜ; as many as there are sources."""
    apply = factors.matvec if first.ndim == 1 else congruence
    length = len(sources)
    if not parallel:
        return scan(lambda x, now: (apply(now[0], x) + now[1], x), first, (slopes, sources), length)

    def combine(early: tuple, late: tuple) -> tuple:
        return small_matmul(late[0], early[0]), apply(late[0], early[1]) + late[1]

    slopes = delayed(jnp.zeros_like(slopes[0]), slopes, length)
    return prefixes(combine, (slopes, delayed(first, sources, length)))[1]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 4))
def affine(
    step: Callable[[Array, Any], Array],
    slopes: Slopes,
    first: Array,
    inputs: Any,
    parallel: bool,
) -> Array:
    """xₜ₊₁ = step(xₜ, inputsₜ), which has these slopes but rounds better than A x + b."""
    length = len(slopes)
    if not parallel:
        return scan(lambda x, now: (step(x, now), x), first, inputs, length)

    def correct(_: int, x: Array) -> Array:
        defects = step(x, inputs) - jnp.roll(x, -1, 0)
        return x + linear(slopes, first - x[0], defects, parallel)

    # The second round takes out what the first lost far from zero.
    return lax.fori_loop(0, 2, correct, jnp.zeros((length, *first.shape), first.dtype))


@affine.defjvp
def _affine_jvp(
    step: Callable[[Array, Any], Array], parallel: bool, primals: tuple, tangents: tuple
) -> tuple:
    # All but the bare recursion then runs for all times at once.
    slopes, first, inputs = primals
    x = affine(step, slopes, first, inputs, parallel)
    sources = jax.jvp(functools.partial(step, x), (inputs,), (tangents[2],))[1]
    return x, linear(slopes, tangents[1], sources, parallel)
