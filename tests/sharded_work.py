"""Work on sharded rows. As a program it is one of two processes: `ADDRESS INDEX OUTPUT`."""

import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding, PartitionSpec

import gaussjax as gj
from gaussjax.examples import vae

ROWS = 4 * 1009


def rows(dim):
    rng = np.random.default_rng(0)
    # The columns are so correlated that the careful factorisations run.
    shared = rng.normal(size=(ROWS, 1)) + 8 * rng.integers(2, size=(ROWS, 1))
    return np.float32(shared + 0.5 * rng.normal(size=(ROWS, dim)))


def _prior(x):
    return gj.Gaussian(jnp.zeros(x.shape[1]), jnp.eye(x.shape[1]) + 0.5)


def _law(g):
    return g.mean, g.covariance


def _regression(x, prior):
    return _law(gj.regression.fit(x[:, 1:], x[:, 0], noise_variance=1, prior=prior).posterior)


def _vae_step(x):
    model = vae.VAE(x.shape[1], "full", 0, jax.random.key(0))
    grey = jax.nn.sigmoid(x[:, :1] - jnp.linspace(0, 8, vae.PIXELS)[None])
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        loss, gradient = eqx.filter_value_and_grad(vae.loss)(model, jax.random.key(1), grey)
    optimiser = optax.sgd(0.1)
    return loss, optimiser.update(gradient.head, optimiser.init(model.head))[0].weight


WORK = {
    "flat regression": lambda x: _regression(x, None),
    "log_prob": lambda x: _prior(x).log_prob(x),
    "sample": lambda x: gj.Gaussian(x, _prior(x).matrix).sample(jax.random.key(0), 2),
    "fit": lambda x: _law(gj.Gaussian.fit(x)),
    "singular fit": lambda x: _law(gj.Gaussian.fit(x, allow_singular=True)),
    "Moments": lambda x: _law(gj.Moments.empty(x.shape[1]).update(x).to_gaussian()),
    # The default tolerance is one ulp here, so rounding would decide the number of steps.
    "fit_mixture": lambda x: _law(
        gj.fit_mixture(
            jax.random.key(0), x, 2, restarts=1, tolerance=0, max_steps=5
        ).mixture.components
    ),
    "regression": lambda x: _regression(x, _prior(x[:, 1:])),
    "VAE step": _vae_step,
}
IN_TWO_PROCESSES = ["fit", "Moments", "fit_mixture", "regression", "VAE step"]

if __name__ == "__main__":
    address, index, output = sys.argv[1], int(sys.argv[2]), sys.argv[3]
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(address, 2, index, coordinator_bind_address=address)
    sharding = NamedSharding(jax.make_mesh((4,), ("rows",)), PartitionSpec("rows"))
    x = jax.make_array_from_process_local_data(sharding, np.split(rows(3), 2)[index])
    with jax.set_mesh(sharding.mesh):
        found = [jax.jit(WORK[name])(x) for name in IN_TWO_PROCESSES]
    np.savez(output, *jax.tree.leaves(found))
