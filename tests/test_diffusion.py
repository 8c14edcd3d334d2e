import decimal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import stats

import gaussjax as gj
from gaussjax.diffusion import ForwardProcess

from .differences import check_derivatives
from .helpers import KEY, assert_close
from .operations import kl

LINEAR = ForwardProcess.linear(1000)
MEAN, COVARIANCE = np.float32([1, -2]), np.float32([[1, 0.6], [0.6, 0.5]])


def normal_law(normal):
    return normal.mean, normal.variance


def exact_denoiser(process):
    """E[noise | xₜ] for data from N(MEAN, COVARIANCE), by conditioning."""

    def denoiser(xt, t):
        alpha_bar = process.alpha_bar(t[0])
        channel = gj.LinearGaussian(
            (1 - alpha_bar) ** 0.5 * jnp.eye(2), alpha_bar**0.5 * MEAN, alpha_bar * COVARIANCE
        )
        return channel.update(gj.Gaussian.standard(2), xt).posterior.mean

    return denoiser


def test_published_constants():
    np.testing.assert_allclose(LINEAR.alpha_bar(1000), 4.03583e-5, rtol=2e-6)
    np.testing.assert_allclose(LINEAR.posterior(0.0, 0.0, 2).variance, 5.45319e-5, rtol=3e-6)
    curve = np.cos((np.array([0, 0.001, 0.5, 0.999]) + 0.008) / 1.008 * np.pi / 2) ** 2
    cosine = ForwardProcess.cosine(1000)
    np.testing.assert_allclose(cosine.alpha_bar([1, 500, 999]), curve[1:] / curve[0], rtol=1e-6)
    np.testing.assert_allclose(cosine.betas[-1], 0.999, rtol=1e-6)


@pytest.mark.parametrize("steps", [1, 7, 50, 4000])
def test_both_schedules_end_in_noise_for_any_length(steps):
    for process in (ForwardProcess.linear(steps), ForwardProcess.cosine(steps)):
        assert process.alpha_bar(steps) < 1.01e-3


def test_float32_keeps_its_digits_at_both_ends():
    betas = np.geomspace(1e-9, 0.9, 200)
    kept = np.cumprod([1 - decimal.Decimal(beta) for beta in betas])
    now, before = np.float64(1 - kept), np.float64(1 - np.append(1, kept[:-1]))
    process, t, ones = ForwardProcess(betas), np.arange(1, 201), np.ones(200, np.float32)
    marginal, posterior = process.marginal(ones, t), process.posterior(ones, 0 * ones, t)
    oracle = np.float64(kept) ** 0.5, now, (1 - betas) ** 0.5 * before / now, betas * before / now
    np.testing.assert_allclose([*normal_law(marginal), *normal_law(posterior)], oracle, rtol=3e-6)


def test_marginal_is_the_composed_steps_and_posterior_is_bayes_rule():
    process, (x0, xt) = ForwardProcess.cosine(6), np.float32([[1, -2, 3], [0.5, 0, -1]])

    def as_map(t):
        step = process.step(np.ones(3, np.float32), t)
        return gj.LinearGaussian(jnp.diag(step.mean), None, jnp.diag(step.variance))

    state = as_map(1)(x0)
    for t in range(2, 7):
        bayes, state = as_map(t).update(state, xt).posterior, as_map(t).predict(state)
        assert_close(normal_law(process.marginal(x0, t)), normal_law(state))
        assert_close(normal_law(process.posterior(xt, x0, t)), normal_law(bayes))
    first = process.posterior(xt, x0, 1)
    np.testing.assert_array_equal([first.sample(KEY), first.stddev], [x0, 0 * x0])


@pytest.mark.parametrize("t", [[1, 10, 900], [[1, 2, 3], [4, 5, 6], [7, 8, 900]], 5])
def test_times_match_the_leading_axes(t):
    t, (x0, noise) = np.array(t), np.float32(np.random.default_rng(0).normal(size=(2, 3, 3, 3)))
    kept = np.cumprod(1 - np.linspace(1e-4, 0.02, 1000))[t - 1]
    kept = kept.reshape(t.shape + (1,) * (3 - t.ndim))
    xt = np.float32(kept**0.5 * x0 + (1 - kept) ** 0.5 * noise)
    marginal = jax.jit(LINEAR.marginal)(x0, t)
    assert (marginal.batch_shape, marginal.event_shape) == (t.shape, x0.shape[t.ndim :])
    density = stats.norm(kept**0.5 * x0, (1 - kept) ** 0.5).logpdf(xt)
    assert_close(marginal.log_prob(xt), density.sum(tuple(range(t.ndim, 3))))
    assert_close(jax.jit(LINEAR.predict_x0)(xt, noise, t), x0)
    if t.ndim:
        mapped = jax.vmap(LINEAR.posterior)(xt, x0, t)
        assert_close(normal_law(mapped), normal_law(LINEAR.posterior(xt, x0, t)))


@pytest.mark.parametrize(
    ("process", "steps", "tolerance"),
    [(LINEAR, None, 0.025), (ForwardProcess.cosine(1000), 250, 0.05)],
)
def test_the_sampler_recovers_gaussian_data(process, steps, tolerance):
    draws = process.sample(KEY, exact_denoiser(process), (30_000, 2), steps=steps)
    assert_close((draws.mean(0), np.cov(draws.T)), (MEAN, COVARIANCE), tolerance)


def test_a_stride_is_a_step_of_the_thinned_process():
    def denoiser(times):
        return lambda x, t: x * jnp.sin(jnp.asarray(times, float)[t - 1])[:, None]

    betas, times = np.linspace(0.05, 0.3, 7), np.array([1, 4, 7])
    kept = np.cumprod(1 - betas)[times - 1]
    thinned = ForwardProcess(1 - kept / np.append(1, kept[:-1]))
    strided = ForwardProcess(betas).sample(KEY, denoiser(np.arange(1, 8)), (5, 2), steps=3)
    assert_close(strided, thinned.sample(KEY, denoiser(times), (5, 2)))


def test_variational_bound_against_its_definition():
    betas, x0, slope = np.array([0.1, 0.3, 0.6]), np.array([1.0, -2.0]), 0.4
    kept, identity = np.append(1, np.cumprod(1 - betas)), np.eye(2)
    oracle = -kl(kept[3] ** 0.5 * x0, (1 - kept[3]) * identity, 0 * x0, identity)
    for t, beta in enumerate(betas, 1):
        # The predicted x₀ is gain · xₜ, so its mean squared error is known.
        gain = (1 - (1 - kept[t]) ** 0.5 * slope * t) / kept[t] ** 0.5
        error = (((gain * kept[t] ** 0.5 - 1) * x0) ** 2 + gain**2 * (1 - kept[t])).sum()
        if t == 1:
            oracle -= error / (2 * beta) + np.log(2 * np.pi * beta)
        else:
            share = kept[t - 1] ** 0.5 * beta / (1 - kept[t])
            oracle -= share**2 * error / (2 * beta * (1 - kept[t - 1]) / (1 - kept[t]))

    def denoiser(x, t):
        return slope * t.astype(float)[:, None] * x

    bounds = ForwardProcess(betas).variational_bound(KEY, denoiser, np.tile(x0, (200_000, 1)))
    assert bounds.shape == (200_000,)
    assert abs(np.mean(np.float64(bounds)) - oracle) < 4 * bounds.std() / len(bounds) ** 0.5


def test_the_exact_denoiser_loses_only_what_its_fixed_variances_cost():
    betas, zero, identity = np.linspace(1e-4, 0.02, 1000), np.zeros(2), np.eye(2)
    kept = np.append(1, np.cumprod(1 - betas))
    spreads = [k * COVARIANCE + (1 - k) * identity for k in kept]
    gap = kl(kept[-1] ** 0.5 * MEAN, spreads[-1], zero, identity)
    for t, beta in enumerate(betas, 1):
        true = np.linalg.inv(np.linalg.inv(spreads[t - 1]) + (1 - beta) / beta * identity)
        variance = beta * (1 - kept[t - 1]) / (1 - kept[t]) or beta
        gap += kl(zero, true, zero, variance * identity)

    x0 = gj.Gaussian(MEAN, COVARIANCE).sample(KEY, 5000)
    bounds = LINEAR.variational_bound(jax.random.key(1), exact_denoiser(LINEAR), x0)
    gaps = stats.multivariate_normal(MEAN, COVARIANCE).logpdf(x0) - np.asarray(bounds)
    assert abs(gaps.mean() - gap) < 4 * gaps.std() / len(gaps) ** 0.5


@pytest.mark.usefixtures("x64")
def test_derivatives_and_dtypes():
    process, t = ForwardProcess.cosine(4), np.array([1, 4])

    def run(x, y):
        return (
            process.posterior(x, y, t).sample(KEY),
            process.marginal(x, t).log_prob(y),
            process.variational_bound(KEY, lambda xt, t: jnp.tanh(xt * y), x),
        )

    x, y = np.random.default_rng(0).normal(size=(2, 2, 3))
    check_derivatives(run, x, y)
    assert {leaf.dtype.name for leaf in run(np.float32(x), np.float32(y))} == {"float32"}
    assert process.sample(KEY, lambda x, t: x, 2, dtype=np.float32).dtype == np.float32
    assert ForwardProcess(np.float32([0.5])).alpha_bar(1).dtype == np.float32


@pytest.mark.usefixtures("default_promotion")
def test_weight_decay_leaves_it_alone():
    model, optimiser = (LINEAR, jnp.ones(2)), optax.adamw(0.1, weight_decay=0.5)
    gradient = jax.grad(lambda model: model[0].marginal(model[1], 9).mean.sum())(model)
    updates, _ = optimiser.update(gradient, optimiser.init(model), model)
    np.testing.assert_array_equal(optax.apply_updates(model, updates)[0].betas, LINEAR.betas)


@pytest.mark.parametrize("t", [0, -1, 1001, 2**32 + 1])
def test_a_time_out_of_range(t):
    x = np.ones((2, 3), np.float32)

    def everything(x, t):
        laws = LINEAR.step(x, t), LINEAR.marginal(x, t), LINEAR.posterior(x, x, t)
        return [LINEAR.alpha_bar(t), LINEAR.predict_x0(x, x, t), *(n.sample(KEY) for n in laws)]

    with pytest.raises(ValueError, match=r"member \[1\]: t must be in 1…1000"):
        jax.jit(lambda x: LINEAR.marginal(x, [5, t]))(x)
    for result in jax.jit(everything)(x, np.array([5, min(t, 2**31 - 1)])):
        assert np.isfinite(result[0]).all()
        assert np.isnan(result[1]).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ForwardProcess([0.1, 1]), "entry 1 is 1.0"),
        (lambda: ForwardProcess([np.nan]), "between 0 and 1"),
        (lambda: ForwardProcess(0.1), r"\(T,\)"),
        (lambda: ForwardProcess.linear(0), "at least 1"),
        (lambda: jax.jit(ForwardProcess)(jnp.full(3, 0.1)), "concrete"),
        (lambda: LINEAR.alpha_bar(0.5), "integers"),
        (lambda: LINEAR.marginal(np.ones((2, 3)), [1, 2, 3]), r"t has \(3,\)"),
        (lambda: LINEAR.marginal(1.0, [1]), "axes of t first"),
        (lambda: LINEAR.marginal([np.nan], 1), "x0 holds NaN"),
        (lambda: LINEAR.posterior(np.ones((2, 3)), np.ones((2, 1)), [1, 2]), "one event shape"),
        (lambda: LINEAR.sample(KEY, lambda x, t: x[0], (2, 2)), r"return shape \(2, 2\)"),
        (lambda: LINEAR.sample(KEY, lambda x, t: x, (2, 2), steps=1001), "at most"),
        (lambda: LINEAR.variational_bound(KEY, lambda x, t: x, 1.0), "batch axis"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
