import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import gaussjax as gj

from . import helpers
from .helpers import KEY, assert_close

MEAN, COVARIANCE = helpers.parameters(np.random.default_rng(0), (), 4)
CHAINS = 40_000


def moments(draws):
    return np.mean(np.float64(draws), 0), np.cov(np.transpose(draws))


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize("form", helpers.FORMS)
@pytest.mark.parametrize("bounds", [{}, {"lower": -np.inf}])
@pytest.mark.parametrize("blocks", [None, [[3, 0], [2], [1]]])
def test_one_sweep_has_the_textbook_law(blocks, bounds, form):
    start, precision = np.float32([5, -4, 3, 0]), np.linalg.inv(np.float64(COVARIANCE))
    gap, covariance = start - MEAN, np.zeros((4, 4))
    for block in blocks or [[i] for i in range(4)]:
        noise = np.zeros((4, 4))
        noise[np.ix_(block, block)] = np.linalg.inv(precision[np.ix_(block, block)])
        slope = np.eye(4) - noise @ precision
        gap, covariance = slope @ gap, slope @ covariance @ slope.T + noise
    g = helpers.from_moments(form, MEAN, COVARIANCE)
    draws = gj.gibbs(KEY, g, 1, blocks=blocks, init=np.tile(start, (CHAINS, 1)), **bounds)
    assert draws.shape == (1, CHAINS, 4)
    assert_close(moments(draws[0]), (MEAN + gap, covariance), 0.025)


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize("blocks", [[slice(0, 3), 3], None])
def test_a_box_matches_rejection_sampling(blocks):
    lower, upper = MEAN + np.float32([0, -np.inf, -1, 0.5]), MEAN + np.float32([1, 0, np.inf, 3])
    x = np.random.default_rng(1).multivariate_normal(MEAN, COVARIANCE, 1_000_000)
    g = gj.Gaussian(MEAN, COVARIANCE).broadcast_to(200)
    draws = gj.gibbs(KEY, g, 300, blocks=blocks, lower=lower, upper=upper, burn_in=30)
    assert ((np.asarray(draws) >= lower) & (np.asarray(draws) <= upper)).all()
    kept = x[((x > lower) & (x < upper)).all(1)]
    assert_close(moments(draws.reshape(-1, 4)), moments(kept), 0.025)


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_tails_and_slivers(x64, dtype):
    # Each row is a mean and its bounds.
    cases = np.array(
        [
            *([-a, 0, np.inf] for a in (-2, 0, 2.9, 3.1, 8, 40, 1000)),
            [50, -np.inf, 0],
            [-20, 0, 0.05],
            [-2, 0, 1e-6],
            [-500, 0, 1e-2],
            [0, -0.02, 0.02],
            [1, -0.5, 0.1],
        ]
    )
    mean, lower, upper = cases.T[..., None].astype(dtype)
    draws = gj.gibbs(KEY, gj.Gaussian.diagonal(mean, stddev=1), 20_000, lower=lower, upper=upper)
    assert draws.dtype == dtype
    for chain, (mean, lower, upper) in zip(np.float64(draws[..., 0]).T, cases, strict=True):
        exact = stats.truncnorm(lower - mean, upper - mean, mean)
        assert stats.kstest(exact.cdf(chain), "uniform").pvalue > 1e-4, mean


def test_bad_input():
    g = gj.Gaussian([0, 0], jnp.eye(2))
    for options, message in [
        ({"blocks": [[0]]}, "each of the 2"),
        ({"blocks": [[0, 1], [1]]}, "each of the 2"),
        ({"init": [0]}, r"\(\.\.\., 2\)"),
        ({"lower": 1, "upper": 0}, "below upper"),
        ({"lower": 1, "init": [0, 2]}, "between"),
    ]:
        with pytest.raises(ValueError, match=message):
            gj.gibbs(KEY, g, 3, **options)
    with pytest.raises(ValueError, match="singular"):
        gj.gibbs(KEY, gj.Gaussian([0, 0], gj.Singular(jnp.ones((2, 2)))), 3)
    draws = jax.vmap(lambda lower: gj.gibbs(KEY, g, 3, lower=lower, upper=1))(jnp.array([0.0, 2]))
    assert np.isfinite(draws[0]).all()
    assert np.isnan(draws[1]).all()
