import subprocess
import sys

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import optax
import pytest
from numpyro import infer
from scipy import stats
from sklearn.datasets import load_iris
from sklearn.mixture import GaussianMixture

import gaussjax as gj
from gaussjax.interop import from_scipy, from_sklearn, to_numpyro, to_scipy

from . import helpers
from .helpers import KEY, assert_close, law

pytestmark = pytest.mark.usefixtures("default_promotion")
RNG = np.random.default_rng(0)
MEAN, COVARIANCE = helpers.parameters(RNG, (), 2)
DATA, NOISE = np.float32(RNG.normal(size=(2, 2))), np.float32([[1, 0.5], [0.5, 2]])


def model():
    """As many rows as coordinates, so that a confusion of plate and event would show."""
    with numpyro.plate("rows", 2):
        z = numpyro.sample("z", to_numpyro(helpers.from_moments("information", MEAN, COVARIANCE)))
        numpyro.sample("x", to_numpyro(gj.Gaussian(z, NOISE)), obs=DATA)


def exact_posterior():
    gain = COVARIANCE @ np.linalg.inv(np.float64(COVARIANCE) + NOISE)
    return MEAN + (DATA - MEAN) @ gain.T, COVARIANCE - gain @ COVARIANCE


def test_numpyro_sites_in_a_plate():
    z = DATA[::-1]
    scores = (
        stats.multivariate_normal.logpdf(z, MEAN, COVARIANCE),
        stats.multivariate_normal.logpdf(DATA - z, cov=NOISE),
    )
    assert_close(infer.util.log_density(model, (), {}, {"z": z})[0], np.sum(scores))
    draws = infer.Predictive(model, num_samples=5000, parallel=True)(KEY)["z"]
    assert_close(np.cov(draws.reshape(-1, 4).T), np.kron(np.eye(2), COVARIANCE), 0.08)


@pytest.mark.slow
def test_nuts():
    chain = infer.MCMC(infer.NUTS(model), num_warmup=300, num_samples=4000, progress_bar=False)
    chain.run(KEY)
    draws = chain.get_samples()["z"]
    assert_close((draws.mean(0), np.cov(draws[:, 0].T)), exact_posterior(), 0.08)


@pytest.mark.slow
@pytest.mark.parametrize("loss", [infer.Trace_ELBO, infer.TraceMeanField_ELBO])
def test_svi_trains_a_gaussian_as_its_guide(loss):
    def guide():
        with numpyro.plate("rows", 2):
            numpyro.sample("z", to_numpyro(numpyro.param("q", gj.Gaussian(0 * DATA, np.eye(2)))))

    optimiser = optax.adam(optax.cosine_decay_schedule(0.05, 1500))
    found = (
        infer.SVI(model, guide, optimiser, loss(16)).run(KEY, 1500, progress_bar=False).params["q"]
    )
    assert_close((found.mean, found.covariance[0]), exact_posterior(), 0.04)


def test_numpyro_takes_mixtures_and_normals():
    mixture = to_numpyro(gj.Mixture(gj.Gaussian([[0], [2]], [[1]]), weights=[1, 1]))
    assert not mixture.has_rsample
    scalar = to_numpyro(gj.Normal(1, stddev=2))
    assert_close(
        (scalar.cdf(0.0), scalar.icdf(0.3)), (stats.norm.cdf(-0.5), stats.norm.ppf(0.3, 1, 2))
    )
    assert_close(mixture.log_prob(jnp.ones(1)), stats.norm.logpdf(1))
    images = jax.vmap(lambda x: to_numpyro(gj.Normal(x, stddev=1, event_ndims=2)))(
        jnp.zeros((5, 2, 3))
    )
    assert (images.batch_shape, images.support.event_dim) == ((5,), 2)


@pytest.mark.slow
def test_blackjax_target():
    nuts = blackjax.nuts(gj.Gaussian(MEAN, COVARIANCE).log_prob, 0.4, jnp.ones(2))

    def step(state, key):
        state = nuts.step(key, state)[0]
        return state, state.position

    draws = jax.lax.scan(step, nuts.init(jnp.zeros(2)), jax.random.split(KEY, 8000))[1]
    assert_close((draws.mean(0), np.cov(draws.T)), (MEAN, COVARIANCE), 0.1)


def test_scipy():
    frozen = stats.multivariate_normal(MEAN, COVARIANCE)
    assert_close(from_scipy(frozen).log_prob(DATA), frozen.logpdf(DATA))
    ours = to_scipy(helpers.from_moments("information", MEAN, COVARIANCE))
    assert_close((ours.logpdf(DATA), ours.cov), (frozen.logpdf(DATA), COVARIANCE))
    assert_close(law(from_scipy(ours)), (MEAN, COVARIANCE))

    line = from_scipy(stats.multivariate_normal([0, 0], [[1, 2], [2, 4]], allow_singular=True))
    assert_close(to_scipy(line).logpdf([[1, 2], [2, -1]]), [-2.22366, -np.inf])
    assert_close(to_scipy(from_scipy(stats.norm([1, 2], 3))).cdf(0), stats.norm.cdf(0, [1, 2], 3))
    with pytest.raises(ValueError, match="each member"):
        to_scipy(gj.Gaussian(DATA, NOISE))
    with pytest.raises(ValueError, match="to_gaussian"):
        to_scipy(gj.Normal(DATA, stddev=1, event_ndims=1))
    with pytest.raises(TypeError, match="multivariate_normal"):
        from_scipy(stats.t(3))


def test_a_float64_matrix_is_factorised_before_it_is_rounded():
    # In float32 this matrix is singular.
    frozen = stats.multivariate_normal([0, 0], [[1, 1], [1, 1 + 1e-8]])
    assert_close(from_scipy(frozen).log_prob([0, 0]), frozen.logpdf([0, 0]))


@pytest.mark.sampled(every=4)
@pytest.mark.parametrize("kind", ["tied", "full", "diag", "spherical"])
def test_sklearn(kind):
    x, fitted = load_iris().data, GaussianMixture(4, covariance_type=kind, random_state=0)
    with pytest.raises(ValueError, match="not been fitted"):
        from_sklearn(fitted)
    mixture = from_sklearn(fitted.fit(x))
    assert_close(mixture.log_prob(x), fitted.score_samples(x))
    assert_close(mixture.responsibilities(x), fitted.predict_proba(x))


def test_extras_are_imported_on_use(monkeypatch):
    extras = "{'numpyro', 'matplotlib', 'sklearn', 'tqdm', 'scipy.stats'}"
    script = f"import sys, gaussjax; sys.exit(len({extras} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
    monkeypatch.setitem(sys.modules, "numpyro", None)
    with pytest.raises(ModuleNotFoundError, match=r"pip install 'gaussjax\[numpyro\]'"):
        to_numpyro(gj.Gaussian.standard(1))
