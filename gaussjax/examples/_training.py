"""The training loop of the examples."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray
from tqdm import trange

type Loss[Model] = Callable[[Model, PRNGKeyArray, Array], Float[Array, ""]]


@functools.cache
def make_step(loss: Loss, rest: Any, learning_rate: float, steps: int) -> tuple[Callable, Callable]:
    """Adam's `init` and a compiled step. Models of one shape share the compilation."""
    schedule = optax.warmup_cosine_decay_schedule(0, learning_rate, steps // 20, steps)
    optimiser = optax.adam(schedule)

    @jax.jit(donate_argnums=(0, 1))
    def step(parameters: Any, state: Any, key: PRNGKeyArray, batch: Array) -> tuple:
        value, gradient = eqx.filter_value_and_grad(loss)(eqx.combine(parameters, rest), key, batch)
        updates, state = optimiser.update(gradient, state)
        return optax.apply_updates(parameters, updates), state, value

    return optimiser.init, step


@jax.jit(static_argnames="batch_size")
def _batches(key: PRNGKeyArray, data: Array, batch_size: int) -> list[tuple[PRNGKeyArray, Array]]:
    steps = len(data) // batch_size
    order_key, *keys = jax.random.split(key, steps + 1)
    shuffled = jax.random.permutation(order_key, data)[: steps * batch_size]
    return list(zip(keys, jnp.split(shuffled, steps), strict=True))


def train[Model: eqx.Module](
    key: PRNGKeyArray,
    model: Model,
    loss: Loss[Model],
    data: Array,
    *,
    epochs: int,
    batch_size: int,
    learning_rate: float,
) -> Model:
    """Minimises `loss(model, key, batch)` by Adam, at a rate that warms up and decays."""
    steps = len(data) // batch_size
    parameters, rest = eqx.partition(model, eqx.is_inexact_array)
    init, step = make_step(loss, rest, learning_rate, steps * epochs)
    # The step reuses the memory of its arguments.
    parameters = jax.tree.map(jnp.copy, parameters)
    state = init(parameters)
    with trange(epochs, unit="epoch") as progress:
        for epoch in progress:
            values = []
            for step_key, batch in _batches(jax.random.fold_in(key, epoch), data, batch_size):
                parameters, state, value = step(parameters, state, step_key, batch)
                values.append(value)
            progress.set_postfix(loss=f"{sum(map(float, values)) / steps:.4g}", refresh=False)
    return eqx.combine(parameters, rest)
