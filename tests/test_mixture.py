import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import special, stats

import gaussjax as gj

from . import helpers
from .differences import check_derivatives
from .helpers import KEY, KINDS, assert_close, law


def example(form="moment", kind="dense", batch=(), count=3, dim=4):
    """A mixture, and its weights, means and covariances in float64."""
    rng = np.random.default_rng(1)
    vector, matrix = helpers.parameters(rng, (*batch, count), dim, kind)
    weights = np.float32(rng.uniform(0.5, 2, (*batch, count)))
    mixture = gj.Mixture(helpers.build(form, kind, vector, matrix), weights=weights)
    return mixture, weights / weights.sum(-1, keepdims=True), *helpers.moments(form, vector, matrix)


def log_terms(weights, means, covariances, x):
    scores = [stats.multivariate_normal.logpdf(x, *p) for p in zip(means, covariances, strict=True)]
    return np.stack(scores, -1) + np.log(weights)


def overall(weights, means, covariances):
    mean = weights @ means
    second = covariances + means[:, :, None] * means[:, None]
    return mean, np.tensordot(weights, second, 1) - np.outer(mean, mean)


@pytest.mark.sampled(every=8)
@pytest.mark.parametrize(("form", "kind"), KINDS[2:] + KINDS[:2])
def test_operations(form, kind):
    mixture, weights, means, covariances = example(form, kind)
    # As many rows as components, so that a confusion of the two would show.
    x = np.float32(np.random.default_rng(2).normal(size=(3, 4)))
    terms = log_terms(weights, means, covariances, x)
    assert_close(mixture.log_prob(x), special.logsumexp(terms, -1))
    assert_close(mixture.responsibilities(x), special.softmax(terms, -1))
    mean, covariance = overall(weights, means, covariances)
    assert_close((*law(mixture), mixture.variance), (mean, covariance, covariance.diagonal()))
    assert_close(law(mixture.moment_match()), (mean, covariance))
    matrix = np.float32(x[:2])
    assert_close(
        law(mixture.affine(matrix, [1, 1])), (matrix @ mean + 1, matrix @ covariance @ matrix.T)
    )

    seen = special.logsumexp(log_terms(weights, means[:, 2:], covariances[:, 2:, 2:], x[:, 2:]), -1)
    assert_close(mixture.marginal([2, 3]).log_prob(x[:, 2:]), seen)
    gaps = np.where(np.arange(4) < 2, np.nan, x)
    assert_close(mixture.log_prob(gaps, mask=~np.isnan(gaps)), seen)
    given = mixture.condition([2, 3], x[:, 2:])
    assert given.batch_shape == (3,)
    assert_close(given.log_prob(x[:, :2]), special.logsumexp(terms, -1) - seen, 5e-5)


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize(("count", "form"), [(2, "moment"), (9, "information")])
def test_draws(count, form):
    mixture, *parts = example(form, batch=(2,), count=count, dim=3)
    draws = np.float64(mixture.sample(KEY, 50_000))
    assert draws.shape == (50_000, 2, 3)
    for i in range(2):
        assert_close(
            (draws[:, i].mean(0), np.cov(draws[:, i].T)), overall(*(p[i] for p in parts)), 0.03
        )


def test_batches_and_vmap():
    mixture, *parts = example(batch=(3,), dim=2)
    x = np.float32(np.random.default_rng(2).normal(size=(5, 3, 2)))
    expected = [special.logsumexp(log_terms(*(p[i] for p in parts), x[:, i]), -1) for i in range(3)]
    assert_close(mixture.log_prob(x), np.transpose(expected))
    assert_close(jax.vmap(gj.Mixture.log_prob, (0, 1))(mixture, x), expected)
    assert_close(mixture[1].log_prob(x[:, 1]), expected[1])


PAIR = [[0.0], [1.0]], [[1.0]]


def test_a_zero_weight():
    def score(weights, x=0.0):
        return gj.Mixture(gj.Gaussian(*PAIR), weights=weights).log_prob([x])

    weights, ratio = jnp.array([0.0, 1.0]), np.exp(0.5)
    assert score(weights) == pytest.approx(-1.4189, abs=1e-4)
    assert_close(jax.grad(score)(weights), [ratio - 1, 0])
    assert_close(jax.hessian(score)(weights), [[1 - ratio**2, 1 - ratio], [1 - ratio, 0]])
    # Far out, the absent component would outweigh the other by e²⁰⁰.
    assert score(weights, -200.0) == pytest.approx(stats.norm.logpdf(-201))
    apart = gj.Mixture(gj.Gaussian([[99], [0], [99]], [[1]]), logits=[-np.inf, 3, -np.inf])
    assert abs(apart.sample(KEY, 10_000)).max() < 6
    assert_close(apart.weights, [0, 1, 0])


@pytest.mark.slow
def test_derivatives(x64):
    _, weights, means, covariances = example(dim=2)

    def results(weights, means, covariances, x):
        mixture = gj.Mixture(gj.Gaussian(means, covariances), weights=weights)
        return mixture.log_prob(x), law(mixture.condition(0, x[:1]).moment_match())

    check_derivatives(results, weights, means, covariances, np.array([0.3, -0.2]))
    slope = jax.grad(lambda w: results(w, means, covariances, jnp.ones(2))[1][0][0])
    assert_close(slope(jnp.array([0, 1.0, 2])), slope(jnp.array([1e-10, 1, 2])), 1e-8)


@pytest.mark.usefixtures("default_promotion")
def test_it_trains_as_it_is():
    x = np.float32(
        np.random.default_rng(0).normal(size=(400, 1)) + 6 * (np.arange(400) < 100)[:, None]
    )
    mixture = gj.Mixture(
        gj.Gaussian.diagonal([[1], [4], [2]], stddev=np.ones((3, 1), "f4")), weights=[1, 1, 0]
    )
    optimiser = optax.adamw(0.05)

    def step(carry, _):
        mixture, state = carry
        updates, state = optimiser.update(
            jax.grad(lambda m: -m.log_prob(x).mean())(mixture), state, mixture
        )
        return (optax.apply_updates(mixture, updates), state), None

    trained = jax.lax.scan(step, (mixture, optimiser.init(mixture)), length=400)[0][0]
    assert_close(trained.weights, [0.75, 0.25, 0], 0.01)


@pytest.mark.slow
def test_conditioning_where_a_singular_component_cannot_reach():
    lines = gj.Gaussian([[0, 0], [1, 5]], gj.Singular([[0, 0], [0, 1]]))
    mixture = gj.Mixture(lines, weights=[1, 1])
    assert_close(law(mixture.condition(0, 1.0)), ([5], [[1]]))
    with pytest.raises(ValueError, match="every component"):
        mixture.condition(0, 2.0)


def test_bad_input():
    pair = gj.Gaussian(*PAIR)
    for options, message in [
        ({}, "exactly one"),
        ({"weights": [1, 1], "logits": [1, 1]}, "exactly one"),
        ({"weights": [1]}, r"\(\.\.\., 2\)"),
        ({"weights": [1, -1]}, "negative"),
        ({"weights": [0, 0]}, "positive weight"),
        ({"logits": [0, np.nan]}, "NaN"),
    ]:
        with pytest.raises(ValueError, match=message):
            gj.Mixture(pair, **options)
    with pytest.raises(ValueError, match="last axis is K"):
        gj.Mixture(pair[0], weights=[1])
    traced = jax.jit(lambda w: gj.Mixture(pair, weights=w))(jnp.array([[1.0, 1], [1, -1], [0, 0]]))
    np.testing.assert_array_equal(traced.is_valid, [True, False, False])
    np.testing.assert_array_equal(np.isnan(traced.log_prob([0])), [False, True, True])
    assert_close(traced[0].log_prob([[np.inf]]), [-np.inf])
