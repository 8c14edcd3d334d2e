import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import gaussjax as gj

from .helpers import assert_close, law


@pytest.mark.usefixtures("default_promotion")
@pytest.mark.parametrize(
    ("covariance_type", "rank"), [("low_rank", 2), ("full", None), ("diagonal", None)]
)
@pytest.mark.sampled(every=3)
def test_a_flax_model_learns_through_from_outputs(covariance_type, rank):
    options = {"covariance_type": covariance_type, "rank": rank}

    class Regressor(nnx.Module):
        def __init__(self, rngs):
            self.layer = nnx.Linear(1, gj.nn.output_size(2, **options), rngs=rngs)

        def __call__(self, x):
            return gj.nn.from_outputs(self.layer(x), 2, **options)

    rng, covariance = np.random.default_rng(0), np.array([[2, 0.8], [0.8, 0.5]])
    x = np.float32(rng.uniform(-1, 1, (4000, 1)))
    y = np.float32(x * [3, -1] + rng.multivariate_normal([0, 1], covariance, len(x)))
    model = Regressor(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(0.05), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: -model(x).log_prob(y).mean())(model))

    for _ in range(400):
        step(model, optimizer)
    best = np.diag(np.diag(covariance)) if covariance_type == "diagonal" else covariance
    assert_close(law(nnx.jit(Regressor.__call__)(model, jnp.zeros(1))), ([0, 1], best), 0.06)
