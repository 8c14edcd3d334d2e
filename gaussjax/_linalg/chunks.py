"""Passes over many rows in bounded memory, with the rows along the last axis.

Chunk i holds rows i, i + n, i + 2n… of n chunks, so rows that are sharded over devices
stay sharded within every chunk.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Shaped

from . import running, tuning


def split[T](rows: T, entries_per_row: int) -> T:
    """Arrays `(n, ...)` as `(chunks, ..., size)`, padded with zeros."""
    count = len(jax.tree.leaves(rows)[0])
    most = max(256, tuning.of_default_device().chunk_entries // entries_per_row)
    number = -(-count // most)
    # A multiple of 16 fills the vector registers, and splits evenly over devices.
    size = -(-count // (16 * number)) * 16

    def arrange(x: Shaped[Array, "rows ..."]) -> Shaped[Array, "chunks ... size"]:
        x = jnp.pad(x, [(0, number * size - count), *[(0, 0)] * (x.ndim - 1)])
        return jnp.moveaxis(x.reshape(size, number, *x.shape[1:]), 0, -1)

    return jax.tree.map(arrange, rows)


def total[T](function: Callable[[Any], T], chunks: Any) -> T:
    """The sum of `function` over the chunks, whose rounding does not grow with their number."""
    function = jax.jit(function)
    results = jax.eval_shape(function, jax.tree.map(lambda x: x[0], chunks))
    types, structure = jax.tree.flatten(results)

    def add(sums: list, chunk: Any) -> tuple[list, None]:
        terms = jax.tree.leaves(function(chunk))
        return [running.add(a, b, term) for (a, b), term in zip(sums, terms, strict=True)], None

    zeros = [(jnp.zeros(x.shape, x.dtype),) * 2 for x in types]
    return jax.tree.unflatten(structure, [pair[0] for pair in lax.scan(add, zeros, chunks)[0]])
