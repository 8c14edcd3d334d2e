"""The rows for deep models."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as numpyro
import optax

import gaussjax as gj
from gaussjax.examples import vae

from .cases import HAND, OURS, case
from .peers import Lazy

distrax = Lazy("distrax")
RANK = 2


def _diagonal_by_hand(key, mean, log_variance, _):
    z = mean + jnp.exp(log_variance / 2) * jax.random.normal(key, mean.shape)
    return z, 0.5 * (jnp.exp(log_variance) + mean**2 - 1 - log_variance).sum(-1)


def _factor(log_variance, below):
    dim = log_variance.shape[-1]
    unit = numpyro.util.vec_to_tril_matrix(below, diagonal=-1) + jnp.eye(dim)
    return jnp.exp(log_variance / 2)[..., None] * unit


def _full_numpyro(key, mean, log_variance, below):
    dim, options = mean.shape[-1], {"validate_args": False}
    q = numpyro.MultivariateNormal(mean, scale_tril=_factor(log_variance, below), **options)
    p = numpyro.MultivariateNormal(jnp.zeros(dim), scale_tril=jnp.eye(dim), **options)
    return q.rsample(key), numpyro.kl_divergence(q, p)


def _full_distrax(key, mean, log_variance, below):
    q = distrax.MultivariateNormalTri(mean, _factor(log_variance, below))
    p = distrax.MultivariateNormalDiag(jnp.zeros(mean.shape[-1]), jnp.ones(mean.shape[-1]))
    return q.sample(seed=key), q.kl_divergence(p)


def _training_step(inputs, count, dim, covariance_type, peers):
    """The example's VAE, from grey pixels to Adam's update. Only the Gaussian differs."""
    model = vae.VAE(dim, covariance_type, RANK, jax.random.key(0))
    parameters, rest = eqx.partition(model, eqx.is_inexact_array)
    # A tiny rate, or the sign of a gradient near zero would decide whether answers agree.
    optimiser = optax.adam(1e-7)
    leaves, structure = jax.tree.flatten((parameters, optimiser.init(parameters)))

    def peer_loss(draw_and_kl, model, key, grey):
        pixel_key, latent_key = jax.random.split(key)
        images = vae.binarized(pixel_key, grey)
        raw = model.features(images) @ model.head.weight + model.head.bias
        z, kl = draw_and_kl(latent_key, *jnp.split(raw, [dim, 2 * dim], -1))
        return (kl - model.log_likelihood(images, z)).mean()

    def step(loss, *arguments):
        *leaves, key, grey = arguments
        parameters, state = jax.tree.unflatten(structure, leaves)
        value, gradient = eqx.filter_value_and_grad(loss)(eqx.combine(parameters, rest), key, grey)
        updates, state = optimiser.update(gradient, state)
        return value, optax.apply_updates(parameters, updates), state

    losses = {name: functools.partial(peer_loss, peer) for name, peer in peers.items()}
    steps = {name: functools.partial(step, f) for name, f in {OURS: vae.loss, **losses}.items()}
    return leaves, [jax.random.PRNGKey(1), inputs.positive(count, vae.PIXELS) - 0.5], steps


@case((100, 20), (509, 47), floor=1 / 1.05)
def vae_step_diagonal(inputs, count, dim):
    return _training_step(inputs, count, dim, "diagonal", {HAND: _diagonal_by_hand})


@case((100, 20), (509, 7), (251, 47))
def vae_step_full(inputs, count, dim):
    peers = {"NumPyro": _full_numpyro, "distrax": _full_distrax}
    return _training_step(inputs, count, dim, "full", peers)


@case((257, 6), (20_011, 17), gradient=True)
def tanh_policy(inputs, count, dim):
    def ours(mean, log_stddev, key):
        base = gj.Gaussian.diagonal(mean, log_stddev=log_stddev)
        return tuple(gj.nn.TanhGaussian(base).sample_and_log_prob(key))

    def theirs(mean, log_stddev, key):
        base = distrax.MultivariateNormalDiag(mean, jnp.exp(log_stddev))
        policy = distrax.Transformed(base, distrax.Block(distrax.Tanh(), 1))
        return policy.sample_and_log_prob(seed=key)

    held = [inputs.normal(count, dim), inputs.normal(count, dim) / 4]
    return held, [jax.random.PRNGKey(0)], {OURS: ours, "distrax": theirs}


BETAS = np.linspace(1e-4, 0.02, 1000)
ALPHA_BARS = np.cumprod(1 - BETAS)
PROCESS = gj.diffusion.ForwardProcess(BETAS)


@case((131, 64), (257, 3_072))
def diffusion_noising(inputs, count, dim):
    def by_hand(x0, t, key):
        kept = jnp.asarray(ALPHA_BARS)[t - 1, None]
        return jnp.sqrt(kept) * x0 + jnp.sqrt(1 - kept) * jax.random.normal(key, x0.shape)

    data = [inputs.rng.integers(1, 1001, count, np.int32), jax.random.PRNGKey(0)]
    functions = {OURS: lambda x0, t, key: PROCESS.marginal(x0, t).sample(key), HAND: by_hand}
    return [inputs.normal(count, dim)], data, functions


@case((131, 64))
def diffusion_sampler(inputs, count, dim):
    def denoiser(weight, x, t):
        return x * jnp.sqrt(1 - jnp.asarray(ALPHA_BARS)[t - 1, None]) + jnp.tanh(x @ weight) / 99

    def ours(weight, key):
        return PROCESS.sample(key, functools.partial(denoiser, weight), (count, dim))

    def by_hand(weight, key):
        def step(x, given):
            key, t, beta, now, before = given
            noise = denoiser(weight, x, jnp.full(count, t))
            mean = (x - beta / jnp.sqrt(now) * noise) / jnp.sqrt(1 - beta)
            return mean + jnp.sqrt(beta * before / now) * jax.random.normal(key, x.shape), None

        start_key, key = jax.random.split(key)
        given = np.arange(1, 1001), BETAS, 1 - ALPHA_BARS, 1 - np.append(1, ALPHA_BARS[:-1])
        start = jax.random.normal(start_key, (count, dim))
        return jax.lax.scan(step, start, (jax.random.split(key, 1000), *given), reverse=True)[0]

    return [inputs.normal(dim, dim) / dim], [jax.random.PRNGKey(0)], {OURS: ours, HAND: by_hand}
