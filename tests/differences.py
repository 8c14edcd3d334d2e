"""Derivatives in both modes and to second order, against central differences."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from .helpers import assert_close


def direction(rng, x):
    """A random direction, symmetric where `x` is."""
    step = rng.normal(size=x.shape)
    symmetric = x.ndim > 1 and x.shape[-1] == x.shape[-2] and np.array_equal(x, x.mT)
    return (step + step.mT) / (2 * x.shape[-1] ** 0.5) if symmetric else step


def check_derivatives(function, *arguments, second_order=True):
    """Call it with x64 on. It tests a random sum of the results, along a random line."""
    rng = np.random.default_rng(7)
    arguments = [np.float64(x) for x in arguments]
    steps = [direction(rng, x) for x in arguments]

    def along(t):
        results = function(*(x + t * step for x, step in zip(arguments, steps, strict=True)))
        flat = ravel_pytree([(x.real, x.imag) for x in jax.tree.leaves(results)])[0]
        return flat @ jnp.cos(jnp.arange(len(flat), dtype=float))

    def forward(f):
        return lambda t: jax.jvp(f, (t,), (1.0,))[1]

    value, h = jax.jit(along), 2e-4
    far_left, left, middle, right, far_right = (float(value(i * h)) for i in range(-2, 3))
    slope = (far_left - 8 * left + 8 * right - far_right) / (12 * h)
    bend = (16 * (left + right) - 30 * middle - far_left - far_right) / (12 * h * h)
    assert np.isfinite(middle)

    if not second_order:
        slopes = jax.jit(lambda t: (forward(along)(t), jax.grad(along)(t)))(0.0)
        return assert_close(slopes, (slope, slope), 1e-7)

    def derivatives(t):
        reverse_slope, mixed_bend = jax.jvp(jax.grad(along), (t,), (1.0,))
        forward_slope, reverse_bend = jax.value_and_grad(forward(along))(t)
        return (reverse_slope, forward_slope), (mixed_bend, reverse_bend)

    slopes, bends = jax.jit(derivatives)(0.0)
    assert_close(slopes, (slope, slope), 1e-7)
    assert_close(bends, (bend, bend), 1e-4)
