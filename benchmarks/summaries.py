"""The rows for what is asked of a fitted model, and for `laplace`."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as numpyro
from jax.scipy import linalg, special, stats
from scipy import stats as scipy_stats

import gaussjax as gj

from .cases import HAND, OURS, case
from .inference import COMPONENTS


def _mixture(inputs, dim, *batch):
    return [*inputs.gaussian(dim, *batch, COMPONENTS), inputs.normal(*batch, COMPONENTS)]


def _our_mixture(means, covariances, logits):
    return gj.Mixture(gj.Gaussian(means, covariances), logits=logits)


@case((30_011, 5))
def responsibilities(inputs, count, dim):
    def theirs(means, covariances, logits, x):
        parts = numpyro.MultivariateNormal(means, covariances, validate_args=False)
        return jax.nn.softmax(parts.log_prob(x[:, None]) + logits)

    functions = {OURS: lambda *a: _our_mixture(*a[:-1]).responsibilities(a[-1]), "NumPyro": theirs}
    return _mixture(inputs, dim), [inputs.normal(count, dim)], functions


@case((1_511, 5), mapped=True)
def moment_match(inputs, count, dim):
    def ours(*held):
        g = _our_mixture(*held).moment_match()
        return g.mean, g.cholesky

    def by_hand(means, covariances, logits):
        weights = jax.nn.softmax(logits)[..., None]
        mean = (weights * means).sum(-2)
        gaps = means - mean[..., None, :]
        spreads = covariances + gaps[..., None] * gaps[..., None, :]
        return mean, jnp.linalg.cholesky((weights[..., None] * spreads).sum(-3))

    return _mixture(inputs, dim, count), [], {OURS: ours, HAND: by_hand}


@case((200_003, 5))
def mixture_draws(inputs, count, dim):
    """The mean square of draws far from zero, which is all that two samplers can agree on."""

    def ours(means, covariances, logits, key):
        return (_our_mixture(means, covariances, logits).sample(key, count) ** 2).mean(0)

    def theirs(means, covariances, logits, key):
        parts = numpyro.MultivariateNormal(means, covariances, validate_args=False)
        choice = numpyro.Categorical(logits=logits, validate_args=False)
        return (numpyro.MixtureSameFamily(choice, parts).sample(key, (count,)) ** 2).mean(0)

    means, *rest = _mixture(inputs, dim)
    return [means + 99, *rest], [jax.random.PRNGKey(0)], {OURS: ours, "NumPyro": theirs}


@case((20_011, 7))
def confidence_radius(inputs, count, dim):
    functions = {
        OURS: gj.Gaussian.standard(dim).confidence_radius,
        "SciPy": lambda level: scipy_stats.chi.ppf(level, dim),
    }
    return [], [0.9 * inputs.positive(count) - 0.4], functions


@case((11, 4))
def box_probability(inputs, count, dim):
    def theirs(mean, covariance, x):
        cdf = scipy_stats.multivariate_normal.cdf
        return cdf(x + 2, mean, covariance, abseps=1e-4, lower_limit=x - 2)

    def ours(mean, covariance, x):
        return gj.Gaussian(mean, covariance).box_probability(x - 2, x + 2)

    mean, covariance = inputs.gaussian(dim)
    return [mean, covariance], [mean + inputs.normal(count, dim) / 2], {OURS: ours, "SciPy": theirs}


@case((200_003, 1))
def normal_quantile(inputs, count, dim):
    functions = {
        OURS: lambda mean, stddev, p: gj.Normal(mean, stddev=stddev).quantile(p),
        "NumPyro": lambda mean, stddev, p: numpyro.Normal(mean, stddev, validate_args=False).icdf(
            p
        ),
    }
    level = 0.9 * inputs.positive(count) - 0.4
    return [inputs.normal(count), inputs.positive(count)], [level], functions


@case((5_003, 13))
def laplace(inputs, count, dim):
    """Of a logistic regression's posterior, on which Newton's method needs no safeguard."""

    def log_density(x, signs, w):
        return jax.nn.log_sigmoid(signs * (x @ w)).sum() - w @ w / 2

    def ours(x, signs):
        g = gj.laplace(lambda w: log_density(x, signs, w), jnp.zeros(dim))[0]
        return g.mean, g.covariance

    def by_hand(x, signs):
        def loss(w):
            return -log_density(x, signs, w)

        def newton(carry):
            covariance = jnp.linalg.inv(jax.hessian(loss)(carry[0]))
            step = covariance @ jax.grad(loss)(carry[0])
            return carry[0] - step, covariance, abs(step).max()

        start = jnp.zeros(dim), jnp.eye(dim), jnp.ones(())
        return jax.lax.while_loop(lambda carry: carry[2] > 1e-4, newton, start)[:2]

    x = inputs.normal(count, dim)
    signs = np.sign(x.sum(1) / dim**0.5 + inputs.normal(count))
    return [x], [signs], {OURS: ours, HAND: by_hand}


@case((257, 17), gradient=True)
def importance_weighted_bound(inputs, count, dim):
    draws = 23

    def log_likelihood(z):
        return -(jnp.tanh(z) ** 2).sum(-1)

    def ours(mean, log_stddev, key):
        pair = gj.Gaussian.diagonal(mean, log_stddev=log_stddev), gj.Gaussian.standard(dim)
        return gj.nn.importance_weighted_bound(key, *pair, log_likelihood, num_samples=draws)

    def by_hand(mean, log_stddev, key):
        noise = jax.random.normal(key, (draws, count, dim))
        z = mean + jnp.exp(log_stddev) * noise
        ratio = (stats.norm.logpdf(z) - stats.norm.logpdf(noise) + log_stddev).sum(-1)
        return special.logsumexp(log_likelihood(z) + ratio, 0) - np.log(draws).item()

    held = [inputs.normal(count, dim), inputs.normal(count, dim) / 4]
    return held, [jax.random.PRNGKey(0)], {OURS: ours, HAND: by_hand}


@case((50_021, 19))
def regression_predict(inputs, count, dim):
    def ours(x, y, new):
        found = gj.regression.fit(x, y, noise_variance=1).predict(new)
        return found.mean, found.variance

    def by_hand(x, y, new):
        factor = jnp.linalg.cholesky(x.T @ x)
        spread = linalg.solve_triangular(factor, new.T, lower=True)
        return new @ linalg.cho_solve((factor, True), y @ x), 1 + (spread**2).sum(0)

    data = [inputs.normal(307), inputs.normal(count, dim)]
    return [inputs.normal(307, dim)], data, {OURS: ours, HAND: by_hand}
