import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, special

import gaussjax as gj

from . import helpers
from .differences import check_derivatives
from .helpers import assert_close, law

pytestmark = pytest.mark.usefixtures("default_promotion")


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize("units", [np.geomspace(1e-5, 1e5, 5), np.ones(5)])
def test_exact_on_a_gaussian(units):
    mean, covariance = helpers.parameters(np.random.default_rng(0), (), 5)
    g = gj.Gaussian(mean * units + 100 * units, covariance * np.outer(units, units))
    fit = gj.laplace(lambda x: g.log_prob(x) + 7, np.zeros(5, np.float32))
    assert fit.converged
    found = fit.posterior.mean / units, fit.posterior.covariance / np.outer(units, units)
    assert_close((*found, fit.log_evidence), (mean + 100, covariance, 7.0))


def logistic(count):
    rng = np.random.default_rng(0)
    features = np.c_[np.ones(count), 2 + rng.normal(size=count)]
    return (
        np.where(rng.random(count) < special.expit(features @ [-1, 0.8]), 1, -1)[:, None] * features
    )


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize("count", [300, 200_000])
def test_logistic_regression(count):
    signed = logistic(count)
    fit = gj.laplace(lambda w: jax.nn.log_sigmoid(signed @ w).sum() - w @ w / 2, [3, 3])

    def slope(w):
        return signed.T @ special.expit(-signed @ w) - w

    mode = optimize.root(slope, [0, 0]).x
    p = special.expit(signed @ mode)
    covariance = np.linalg.inv(signed.T * (p * (1 - p)) @ signed + np.eye(2))
    assert fit.converged
    assert_close(fit.posterior.mean, mode)
    np.testing.assert_allclose(fit.posterior.covariance, covariance, rtol=1e-3)

    nodes, root = np.linspace(-6, 6, 17), np.linalg.cholesky(covariance)
    grid = mode + np.stack(np.meshgrid(nodes, nodes), -1).reshape(-1, 2) @ root.T
    heights = [special.log_expit(signed @ w).sum() - w @ w / 2 for w in grid]
    integral = special.logsumexp(heights) + np.log(0.75**2 * np.linalg.det(root))
    # The approximation is itself off by O(1/n).
    assert fit.log_evidence == pytest.approx(integral, abs=3 / count, rel=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("log_density", "init", "mode"),
    [
        (lambda x: -100 * (x[1] - x[0] ** 2) ** 2 - (1 - x[0]) ** 2, [-1.2, 1], [1, 1]),
        (lambda x: (2 * jnp.log(x) - 50 * x).sum(), [30], [0.04]),
        (lambda x: -jnp.log1p((x - 4) ** 2).sum(), [-300], [4]),
        (lambda x: (3 * x - jnp.exp(x)).sum(), [-20, 8], [np.log(3)] * 2),
    ],
)
def test_hard_climbs(log_density, init, mode):
    fit = gj.laplace(log_density, init)
    assert fit.converged
    assert_close(fit.posterior.mean, mode)


@pytest.mark.sampled(every=5)
@pytest.mark.parametrize(
    ("log_density", "init", "options"),
    [
        (lambda x: jax.nn.log_sigmoid(x).sum(), [0], {}),
        (lambda x: x.sum(), [0], {}),
        (lambda x: x[0] ** 2 - x[1] ** 2, [0, 1], {}),
        (lambda x: -(x**4).sum(), [1], {}),
        (lambda x: -jnp.cosh(x).sum(), [20], {"max_steps": 2}),
    ],
)
def test_no_mode_is_reported(log_density, init, options):
    assert not gj.laplace(log_density, init, **options).converged


@pytest.mark.slow
def test_vmap_and_a_saddle():
    fit = jax.vmap(lambda a: gj.laplace(lambda x: -a * x[0] ** 2 - x[1] ** 2, [0, 1]))(
        jnp.array([2.0, -1])
    )
    assert fit.converged.tolist() == fit.posterior.is_valid.tolist() == [True, False]
    assert_close(fit.posterior.variance[0], [0.25, 0.5])
    assert np.isnan(fit.log_evidence[1])


@pytest.mark.slow
def test_derivatives_follow_the_mode(x64):
    def results(signed, precision):
        fit = gj.laplace(lambda w: jax.nn.log_sigmoid(signed @ w).sum() - precision * w @ w, [0, 0])
        return law(fit.posterior), fit.log_evidence

    check_derivatives(results, logistic(20), 0.7)


def test_bad_input():
    for log_density, init, message in [
        (jnp.sum, 0.0, r"\(d,\)"),
        (jnp.negative, [0, 0], "scalar"),
        (lambda x: jnp.log(x).sum(), [-1], "inside the support"),
    ]:
        with pytest.raises(ValueError, match=message):
            gj.laplace(log_density, init)
