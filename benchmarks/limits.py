"""This machine's limits, and the least time in which they allow a compiled program to run."""

import functools
import statistics

import jax
import jax.numpy as jnp

from .timing import sample_times


def _seconds(function, x):
    compiled = jax.jit(function)
    return statistics.median(sample_times(lambda: compiled(x).block_until_ready(), 0.3))


@functools.cache
def rates():
    """Bytes read and written in a second by a copy, and operations by a matrix product."""
    scale = 1 if jax.default_backend() == "cpu" else 4
    vector, matrix = jnp.ones(4_000_000 * scale**3, jnp.float32), jnp.ones((1024 * scale,) * 2)
    copy = 2 * vector.nbytes / _seconds(jnp.negative, vector)
    return copy, 2 * len(matrix) ** 3 / _seconds(
        lambda a: jnp.matmul(a, a, precision="highest"), matrix
    )


def least_seconds(compiled):
    """From its inputs and outputs, and the operations that XLA counts.

    XLA counts none inside LAPACK, and a loop's only once, so the true limit may be higher.
    """
    memory, (copy, product) = compiled.memory_analysis(), rates()
    traffic = memory.argument_size_in_bytes + memory.output_size_in_bytes
    return max(traffic / copy, compiled.cost_analysis().get("flops", 0) / product)
