import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, stats

import gaussjax as gj

from .differences import check_derivatives
from .helpers import KEY, assert_close, law
from .operations import OPERATIONS, expected, kl, log_prob

TYPES = [("diagonal", None), ("full", None), ("low_rank", 2)]


def test_layout_of_outputs():
    raw = [1, 2, 3, 0, np.log(4), np.log(9), 0.5, -1, 2]
    assert_close(law(gj.nn.from_outputs(raw[:6], 3)), ([1, 2, 3], np.diag([1, 4, 9])))
    full = gj.nn.from_outputs(raw, 3, covariance_type="full")
    assert_close(full.cholesky, [[1, 0, 0], [1, 2, 0], [-3, 6, 3]])
    assert_close(law(gj.nn.from_outputs([1, 0], 1, covariance_type="full")), ([1], [[1]]))
    low_rank = gj.nn.from_outputs(
        [1, 2, 0, np.log(4), 1, 2, 0, 3], 2, covariance_type="low_rank", rank=2
    )
    assert_close(law(low_rank), ([1, 2], [[6, 6], [6, 13]]))


@pytest.mark.parametrize("name", ["kl_divergence", *sorted(OPERATIONS.keys() - {"kl_divergence"})])
@pytest.mark.sampled(every=7)
def test_a_full_output_in_every_operation(name):
    rng = np.random.default_rng(0)
    raw, (x, stddev) = np.float32(rng.normal(size=(3, 14)) / 2), rng.uniform(1, 2, (2, 3, 4))
    factor = np.tile(np.eye(4), (3, 1, 1))
    factor[:, *np.tril_indices(4, -1)] = raw[:, 8:]
    factor *= np.exp(raw[:, 4:8, None] / 2)
    twins = raw[:, :4].copy(), factor @ factor.mT, x, stddev[..., None] ** 2 * np.eye(4)
    raw[2, 9] = np.inf

    def run(raw, x):
        g = gj.nn.from_outputs(raw, 4, covariance_type="full")
        return OPERATIONS[name][0](g, gj.Gaussian.diagonal(x, stddev=stddev), x)

    results, oracle = map(jax.tree.leaves, (jax.jit(run)(raw, x), expected(name, *twins, x)))
    for result, value in zip(results, oracle, strict=True):
        assert_close(result[:2], value[:2])
        assert np.isnan(result[2]).all()


@pytest.mark.parametrize(("covariance_type", "rank"), TYPES)
@pytest.mark.sampled(every=2)
def test_head_maps_broadcasts_and_trains(covariance_type, rank):
    head = gj.nn.GaussianHead(6, 3, covariance_type=covariance_type, rank=rank, key=KEY)
    features = 10 * jax.random.normal(KEY, (4, 6))
    g = head(features)
    assert g.batch_shape == (4,)
    assert g.is_valid.all()
    assert_close(law(jax.vmap(eqx.nn.Sequential([head]))(features)), law(g))
    assert head(features.astype(jnp.bfloat16)).dtype == np.float32
    gradient = jax.grad(lambda head: head(features / 10).log_prob([1, 1, 1]).sum())(head)
    for leaf in jax.tree.leaves(gradient):
        assert np.isfinite(leaf).all()
        assert (leaf != 0).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gj.nn.from_outputs(np.zeros(5), 2), r"\(\.\.\., 4\), got \(5,\)"),
        (lambda: gj.nn.output_size(2, covariance_type="tied"), "one of"),
        (lambda: gj.nn.output_size(2, rank=1), "no rank"),
        (lambda: gj.nn.output_size(2, covariance_type="low_rank"), "rank.*got None"),
        (lambda: gj.nn.from_outputs([0, 0, np.nan], 1, covariance_type="low_rank", rank=1), "NaN"),
        (lambda: gj.nn.TanhGaussian(gj.Gaussian([0], [[0]], allow_singular=True)), "singular"),
        (lambda: gj.nn.TanhGaussian(gj.Gaussian.standard(2)).log_prob([0]), r"\(\.\.\., 2\)"),
        (lambda: gj.nn.GaussianHead(6, 3, key=KEY)(np.zeros(5)), r"\(\.\.\., 6\)"),
        (lambda: gj.nn.elbo(KEY, *[gj.Gaussian.standard(2)] * 2, lambda z: z), "per example"),
        (lambda: gj.nn.elbo(KEY, *[gj.Gaussian.standard(2)] * 2, sum, num_samples=0), "at least"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


class OpaquePrior:
    log_prob = staticmethod(gj.Gaussian.standard(2).log_prob)


@pytest.mark.parametrize(
    "prior",
    [gj.Gaussian.standard(2), gj.Normal([0, 0], stddev=1, event_ndims=1), OpaquePrior()],
    ids=["exact", "normal", "sampled"],
)
def test_elbo_of_the_exact_posterior_is_the_evidence(prior):
    x = np.float32([[1, -1], [0, 2], [3, 0]])
    posterior = gj.Gaussian.diagonal(x / 2, variance=0.5)

    def log_likelihood(z):
        assert z.shape == x.shape
        return gj.Gaussian.diagonal(z, variance=1).log_prob(x)

    value, reconstruction, divergence = gj.nn.elbo(
        KEY, posterior, prior, log_likelihood, num_samples=50_000
    )
    assert_close(value, log_prob(np.zeros(2), 2 * np.eye(2), x), 0.01)
    assert_close(value, reconstruction - divergence)
    oracle = [kl(row / 2, np.eye(2) / 2, np.zeros(2), np.eye(2)) for row in x]
    assert_close(divergence, oracle, 0.02 if isinstance(prior, OpaquePrior) else 1e-5)


def test_importance_weighted_bound_rises_to_the_evidence():
    x, prior = np.float32([[1, -1], [0, 2], [3, 0]]), gj.Gaussian.standard(2)
    evidence = log_prob(np.zeros(2), 2 * np.eye(2), x)

    def bound(key, posterior, count, offset=0):
        def log_likelihood(z):
            return gj.Gaussian.diagonal(z, variance=1).log_prob(x) + offset

        return gj.nn.importance_weighted_bound(
            key, posterior, prior, log_likelihood, num_samples=count
        )

    exact, wide = (gj.Gaussian.diagonal(x / 2, variance=v) for v in (0.5, 2))
    assert_close(bound(KEY, exact, 3), evidence)
    assert_close(bound(KEY, exact, 3, -1000), evidence - 1000, 1e-6)
    keys = jax.random.split(KEY, 4000)
    means = [jax.vmap(bound, (0, None, None))(keys, wide, count).mean(0) for count in (1, 5, 200)]
    assert_close(means[0], evidence - kl(0 * x[0], 2 * np.eye(2), 0 * x[0], np.eye(2) / 2), 0.03)
    assert (np.diff(means, axis=0) > 0.1).all()
    assert_close(means[2], evidence, 0.003)


@pytest.mark.parametrize("mean", [0.5, -9, 30])
def test_tanh_density_of_draws_also_in_saturation(mean):
    covariance = np.array([[1, 0.5], [0.5, 2]])

    def draw(mean):
        return gj.nn.TanhGaussian(gj.Gaussian(mean, covariance)).sample_and_log_prob(KEY, 50)

    mean = np.float32([mean, 0])
    u = np.float64(gj.Gaussian(mean, covariance).sample(KEY, 50))
    oracle = log_prob(mean, covariance, u) + 2 * np.log(np.cosh(u)).sum(-1)
    assert_close(tuple(draw(mean)), (np.tanh(u), oracle))
    assert_close(jax.grad(lambda mean: draw(mean).log_prob.mean())(mean), 2 * np.tanh(u).mean(0))


def test_tanh_density_of_points():
    policy = gj.nn.TanhGaussian(gj.Normal(0.5, stddev=0.7))
    grid = np.linspace(-1, 1, 2001, dtype=np.float32)
    assert_close(integrate.simpson(np.exp(policy.log_prob(grid)), x=grid), 1, 1e-4)

    edge = np.float64(np.nextafter(np.float32(1), 0))
    inside = stats.norm(0.5, 0.7).logpdf(np.arctanh([edge, -edge])) - np.log(1 - edge**2)
    points = jnp.array([1, -1, 1.001, -np.inf, np.nan])
    for score in (policy.log_prob, jax.jit(policy.log_prob)):
        np.testing.assert_allclose(score(points), [*inside, -np.inf, -np.inf, np.nan], rtol=1e-5)
    gradients = jax.grad(lambda p, x: p.log_prob(x).sum(), (0, 1))(policy, points[:2])
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))


@pytest.mark.usefixtures("x64")
def test_tanh_derivatives():
    def run(mean, stddev, x):
        policy = gj.nn.TanhGaussian(gj.Gaussian.diagonal(mean, stddev=stddev))
        return policy.log_prob(x), policy.sample_and_log_prob(KEY)

    check_derivatives(run, [0, 3], [1, 2], [0, -0.9])


def test_bounds_in_saturation_and_for_a_thin_posterior():
    def both(q, p):
        arguments = KEY, q, p, lambda z: 0 * z.sum(-1)
        return gj.nn.elbo(*arguments).value, gj.nn.importance_weighted_bound(*arguments)

    saturated = gj.nn.TanhGaussian(gj.Gaussian.diagonal([20], stddev=1))
    assert_close(both(saturated, saturated), (0, 0))
    thin = gj.Gaussian([0, 0], np.ones((2, 2)), allow_singular=True)
    assert np.isneginf(both(thin, OpaquePrior())).all()


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize(
    "options", [{}, {"covariance_type": "full"}, {"covariance_type": "low_rank", "rank": 1}]
)
def test_an_absent_expert_adds_nothing_to_the_gradient(options):
    head, prior = gj.nn.GaussianHead(3, 2, key=KEY, **options), gj.Gaussian.standard(2)

    @jax.jit
    @jax.grad
    def gradient(head, x, weights):
        fused = gj.product(prior, head(x), weights=weights).gaussian
        return gj.kl_divergence(fused, prior).sum()

    x, weights = np.float32([[1, 2, 3], [np.nan] * 3]), np.float32([[1, 1], [1, 0]])
    assert_close(gradient(head, x, weights).weight, gradient(head, x[:1], weights[:1]).weight)
    assert jax.jit(lambda x: head(x).is_valid)(x).tolist() == [True, False]
