"""Trains a denoising diffusion model on scikit-learn's 8 × 8 digits."""

import math
from collections.abc import Callable, Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray
from sklearn.datasets import load_digits

import gaussjax as gj

from ._options import new_file, parser_for, positive
from ._pictures import COLUMNS, save_sheets
from ._training import train

PIXELS = 64
LEVELS = 17
WIDTH = 256
FREQUENCIES = 16
PROCESS = gj.diffusion.ForwardProcess.cosine(1000)
Images = Float[Array, "images pixels"]
Times = Int[Array, " images"]
Denoiser = Callable[[Images, Times], Images]


class Network(eqx.Module):
    """A residual MLP that predicts the noise."""

    first: eqx.nn.Linear
    blocks: tuple[eqx.nn.MLP, ...]
    last: eqx.nn.Linear

    def __init__(self, key: PRNGKeyArray):
        first_key, last_key, *keys = jax.random.split(key, 4)
        self.first = eqx.nn.Linear(PIXELS + 2 * FREQUENCIES, WIDTH, key=first_key)
        self.blocks = tuple(
            eqx.nn.MLP(WIDTH, WIDTH, WIDTH, 1, jax.nn.silu, key=key) for key in keys
        )
        self.last = eqx.nn.Linear(WIDTH, PIXELS, key=last_key)

    def __call__(self, xt: Images, t: Times) -> Images:
        angles = jnp.outer(t / PROCESS.steps, jnp.geomspace(1, 100, FREQUENCIES))
        hidden = jax.vmap(self.first)(jnp.hstack([xt, jnp.sin(angles), jnp.cos(angles)]))
        for block in self.blocks:
            hidden += jax.vmap(block)(hidden)
        # Late in the process xₜ is nearly the noise itself, and the sampler magnifies errors.
        alpha_bar = PROCESS.alpha_bar(t)[:, None]
        return jnp.sqrt(1 - alpha_bar) * xt + jnp.sqrt(alpha_bar) * jax.vmap(self.last)(hidden)


class LinearDenoiser(eqx.Module):
    """E[noise | xₜ] if the data were Gaussian: the best linear denoiser at each time."""

    data: gj.Gaussian

    def __call__(self, xt: Images, t: Times) -> Images:
        # Along the principal axes the data are independent, and so is the noise.
        lengths, directions = self.data.principal_axes()
        noisy = PROCESS.marginal(self.data.mean[None], t)
        gain = noisy.stddev / (jnp.outer(PROCESS.alpha_bar(t), lengths**2) + noisy.variance)
        return (gain * ((xt - noisy.mean) @ directions)) @ directions.T


def dequantized(key: PRNGKeyArray, levels: Images) -> Images:
    """Spreads the grey levels evenly over [−1, 1], so that images have a density."""
    return (levels + jax.random.uniform(key, levels.shape)) * (2 / LEVELS) - 1


def loss(denoiser: Denoiser, key: PRNGKeyArray, levels: Images) -> Float[Array, ""]:
    """The mean squared error of the predicted noise, at random times."""
    data_key, time_key, noise_key = jax.random.split(key, 3)
    t = jax.random.randint(time_key, (len(levels),), 1, PROCESS.steps + 1)
    noisy = PROCESS.marginal(dequantized(data_key, levels), t)
    noise = jax.random.normal(noise_key, levels.shape)
    return jnp.mean((denoiser(noisy.mean + noisy.stddev * noise, t) - noise) ** 2)


@eqx.filter_jit
def evaluate(denoiser: Denoiser, key: PRNGKeyArray, levels: Images) -> tuple[Array, Array]:
    """The denoising loss, and the bound on the grey levels in bits per pixel."""
    loss_key, data_key, bound_key = jax.random.split(key, 3)
    losses = jax.lax.map(lambda key: loss(denoiser, key, levels), jax.random.split(loss_key, 30))
    nats = PROCESS.variational_bound(bound_key, denoiser, dequantized(data_key, levels)).mean()
    return losses.mean(), math.log2(LEVELS / 2) - nats / (PIXELS * math.log(2))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = parser_for("diffusion", __doc__, epochs=1500)
    add = parser.add_argument
    add("--steps", type=positive, default=PROCESS.steps, help="of the sampler; fewer take strides")
    add("--output", type=new_file, default="diffusion.png", help="the PNG file to write")
    options = parser.parse_args(arguments)
    if options.steps > PROCESS.steps:
        parser.error(f"--steps must be at most {PROCESS.steps}, got {options.steps}")

    levels = load_digits().data
    training, held_out = jnp.asarray(np.delete(levels, np.s_[::5], 0)), jnp.asarray(levels[::5])
    keys = jax.random.split(jax.random.key(options.seed), 6)
    settings = {"epochs": options.epochs, "batch_size": 128, "learning_rate": 2e-3}
    network = train(keys[0], Network(keys[1]), loss, training, **settings)

    fitted = gj.Gaussian.fit(dequantized(keys[2], jnp.tile(training, (20, 1))))
    denoisers: dict[str, Denoiser] = {"Network": network, "Best linear": LinearDenoiser(fitted)}
    for name, denoiser in denoisers.items():
        error, bits = evaluate(denoiser, keys[3], held_out)
        print(f"{name}: held-out denoising loss {error:.4f}, bound {bits:.3f} bits per pixel")

    digits = dequantized(keys[4], jnp.repeat(held_out[1:3], COLUMNS, 0))
    times = np.tile(np.linspace(1, PROCESS.steps, COLUMNS, dtype=int), 2)
    noised = PROCESS.marginal(digits, times).sample(keys[4])
    samples = PROCESS.sample(keys[5], network, (6 * COLUMNS, PIXELS), steps=options.steps)
    panels = {f"The forward process, t = 1 to {PROCESS.steps}": noised, "Samples": samples}
    save_sheets({title: (x + 1) / 2 for title, x in panels.items()}, options.output)
    print(f"Wrote {options.output}")


if __name__ == "__main__":
    main()
