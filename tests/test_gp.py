import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import stats
from sklearn.gaussian_process import kernels as reference
from statsmodels.datasets import co2

import gaussjax as gj
from gaussjax import gp

from .differences import check_derivatives
from .helpers import KEY, assert_close, law

RNG = np.random.default_rng(0)
X, NEW = np.float32(RNG.uniform(0, 5, (30, 2))), np.float32(RNG.uniform(0, 5, (6, 2)))
Y, NOISE = np.sin(X).sum(1), np.float32(RNG.uniform(0.05, 0.2, 30))

# Ours, scikit-learn's, and the columns of the inputs.
KERNELS = {
    "rbf": (lambda: gp.RBF([1, 2], variance=3), 3 * reference.RBF([1, 2]), slice(None)),
    **{
        f"matern {nu}": (lambda nu=nu: gp.Matern(2, nu=nu), reference.Matern(2, nu=nu), slice(None))
        for nu in (0.5, 1.5, 2.5)
    },
    "combined": (
        lambda: 2 * gp.Periodic(1.3, period=3) * gp.RationalQuadratic(2, alpha=0.7) + 0.5,
        2 * reference.ExpSineSquared(1.3, 3) * reference.RationalQuadratic(2, 0.7) + 0.5,
        0,
    ),
    "linear": (
        lambda: sum([gp.Linear(variance=0.05)] * 2),
        0.1 * reference.DotProduct(0),
        slice(None),
    ),
    "function": (lambda: lambda a, b: jnp.exp(-((a - b) ** 2) / 2), reference.RBF(1), 0),
}


def matrix(kernel, a, b):
    return kernel(*(np.float64(x).reshape(len(x), -1) for x in (a, b)))


def check_predictions(posterior, new, mean, covariance):
    assert_close(law(posterior(new)), (mean, covariance), 5e-5)
    marginals = posterior.marginals(new)
    assert_close((marginals.mean, marginals.variance), (mean, covariance.diagonal()), 5e-5)


@pytest.mark.sampled(every=4)
@pytest.mark.parametrize("name", KERNELS)
def test_exact_posterior(name):
    ours, kernel, columns = KERNELS[name]
    x, new, prior = X[:, columns], NEW[:, columns], gp.GaussianProcess(ours(), 0.5)
    assert_close(law(prior(new)), (np.full(6, 0.5), matrix(kernel, new, new)))
    posterior = prior.condition(x, Y, noise_variance=NOISE)
    total, cross = matrix(kernel, x, x) + np.diag(NOISE), matrix(kernel, new, x)
    assert_close(posterior.log_evidence, stats.multivariate_normal.logpdf(Y - 0.5, cov=total))
    gain = cross @ np.linalg.inv(total)
    check_predictions(
        posterior, new, 0.5 + gain @ (Y - 0.5), matrix(kernel, new, new) - gain @ cross.T
    )


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize("repeats", [2, 1])
def test_titsias_bound(repeats):
    ours, kernel, _ = KERNELS["matern 1.5"]
    prior, z = gp.GaussianProcess(ours(), jnp.sum), X[:7]
    posterior = prior.condition(X, Y, noise_variance=NOISE, inducing=np.tile(z, (repeats, 1)))

    def through(a, b):
        return matrix(kernel, a, z) @ np.linalg.solve(matrix(kernel, z, z), matrix(kernel, z, b))

    total, gap = through(X, X) + np.diag(NOISE), Y - X.sum(1)
    lost = (1 - through(X, X).diagonal()) @ (1 / NOISE)
    assert_close(
        posterior.log_evidence, stats.multivariate_normal.logpdf(gap, cov=total) - lost / 2
    )
    gain = through(NEW, X) @ np.linalg.inv(total)
    check_predictions(
        posterior, NEW, NEW.sum(1) + gain @ gap, matrix(kernel, NEW, NEW) - gain @ through(X, NEW)
    )


@pytest.mark.slow
def test_100_000_rows_and_crowded_inducing_points():
    x = np.float32(RNG.uniform(0, 10, 100_000))
    y, new = np.sin(x) + np.float32(RNG.normal(0, 0.1, x.shape)), np.linspace(0, 10, 50, dtype="f4")

    def fit(kernel):
        return gp.GaussianProcess(kernel).condition(
            x, y, noise_variance=0.01, inducing=np.linspace(0, 10, 100, dtype="f4")
        )

    posterior = fit(gp.RBF())
    assert_close(posterior.marginals(new).mean, np.sin(new), 0.02)
    assert 0 < stats.norm.logpdf(y, np.sin(x), 0.1).sum() - posterior.log_evidence < 150
    # The data are smoother than this length scale.
    assert jax.grad(lambda kernel: fit(kernel).log_evidence)(gp.RBF()).log_length_scale > 0


@pytest.mark.slow
def test_mauna_loa(x64):
    monthly = co2.load().data["co2"].resample("MS").mean().dropna()
    x, y = np.float64(monthly.index.year + (monthly.index.month - 1) / 12), monthly.to_numpy()
    kernel = (
        66**2 * gp.RBF(67)
        + 2.4**2 * gp.RBF(90) * gp.Periodic(1.3, period=1)
        + 0.66**2 * gp.RationalQuadratic(1.2, alpha=0.78)
        + 0.18**2 * gp.RBF(0.134)
    )
    posterior = gp.GaussianProcess(kernel).condition(x, y - y.mean(), noise_variance=0.19**2)
    assert posterior.log_evidence == pytest.approx(-117.0226, abs=1e-4)


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize(("count", "noise"), [(60, 1e-4), (300, 1e-5), (200, 1.0)])
def test_draws_at_close_points(count, noise):
    x, prior = np.linspace(0, 1, count, dtype="f4"), gp.GaussianProcess(gp.RBF(0.5))
    draws = prior(x).sample(KEY, 4000)
    assert_close(np.cov(draws.T), matrix(reference.RBF(0.5), x, x), 0.1)
    posterior = prior.condition(x[::4], np.sin(3 * x[::4]), noise_variance=noise)
    for new in (x, 2 * x):
        draws, marginals = posterior(new).sample(KEY, 4000), posterior.marginals(new)
        np.testing.assert_allclose(draws.var(0), marginals.variance, rtol=0.15, atol=2e-5)


@pytest.mark.sampled(every=4)
@pytest.mark.parametrize(("nu", "inducing"), [(1.5, None), (2.5, 4), (2.5, None)])
def test_derivatives_at_a_training_input(x64, nu, inducing):
    def results(x, scale, noise):
        prior, z = gp.GaussianProcess(gp.Matern(scale, nu=nu)), inducing and x[:inducing]
        posterior = prior.condition(X[:8].astype(float), Y[:8], noise_variance=noise, inducing=z)
        marginals = posterior.marginals(x[:3])
        return posterior.log_evidence, marginals.mean, marginals.variance

    # The third derivative of Matérn 3/2 jumps there, which spoils the differences.
    if nu == 1.5:
        x, step = np.float64(X[:3]), np.full((3, 2), 1e-7)
        ahead, behind = (results(x + h, 2.0, 0.1)[1].sum() for h in (step, -step))
        slope = jax.grad(lambda x: results(x, 2.0, 0.1)[1].sum())(x).sum()
        assert slope == pytest.approx(float(ahead - behind) / 2e-7, abs=1e-6)
    else:
        check_derivatives(results, X[:8], np.array([2.0, 1.5]), 0.1)


def test_variances_take_linear_memory():
    posterior = gp.GaussianProcess(gp.RBF()).condition(X, Y, noise_variance=0.1)
    compiled = jax.jit(gp.Posterior.marginals).lower(posterior, jnp.zeros((100_000, 2))).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 6 * 4 * 100_000 * len(X)


@pytest.mark.slow
@pytest.mark.usefixtures("default_promotion")
def test_training_finds_the_length_scale_and_the_noise():
    x = np.linspace(0, 40, 300, dtype="f4")
    total = matrix(reference.RBF(0.7), x, x) + 0.04 * np.eye(300)
    y, optimiser = np.float32(RNG.multivariate_normal(np.full(300, 2), total)), optax.adam(0.1)

    def loss(model):
        return -model[0].condition(x, y, noise_variance=jnp.exp(model[1])).log_evidence

    def step(carry, _):
        updates, state = optimiser.update(jax.grad(loss)(carry[0]), carry[1])
        return (optax.apply_updates(carry[0], updates), state), None

    model = gp.GaussianProcess(gp.RBF(2.0) + (lambda a, b: 0.01), 0.0), jnp.zeros(())
    process, log_noise = jax.lax.scan(step, (model, optimiser.init(model)), length=200)[0][0]
    found = process.kernel.left.length_scale, jnp.exp(log_noise), process.mean
    np.testing.assert_allclose(found, [0.7, 0.04, 2], rtol=0.25)


def test_a_posterior_from_vmap_is_a_batch():
    def fit(scale):
        return gp.GaussianProcess(gp.RBF(scale)).condition(X, Y, noise_variance=0.1)

    batch = jax.vmap(fit)(jnp.array([1.0, 2.0]))
    assert_close(batch.marginals(NEW).mean[1], fit(2.0).marginals(NEW).mean)


def test_bad_input():
    prior = gp.GaussianProcess(gp.RBF())
    for call, message in [
        (lambda: gp.RBF(-1), "length_scale must be positive"),
        (lambda: gp.Matern(nu=2), "nu must"),
        (lambda: gp.GaussianProcess(gp.RBF([1, 1, 1]))(X), r"shape \(2,\)"),
        (lambda: gp.GaussianProcess(lambda a, b: a * b)(X), "one number"),
        (lambda: gp.GaussianProcess(lambda a, b: jnp.abs(a - b).sum() + 1)(NEW), "semidefinite"),
        (lambda: prior.condition(X, Y[:, None], noise_variance=1), r"\(30,\)"),
        (lambda: prior.condition(X, Y, noise_variance=-0.001), "not negative"),
        (lambda: prior.condition(X * 0, Y, noise_variance=0), "Raise noise_variance"),
        (lambda: prior.condition(X, Y * np.inf, noise_variance=1), "y holds"),
        (lambda: prior.condition(X, Y, noise_variance=1).marginals(NEW[:, 0]), "like x"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert isinstance(prior(NEW).matrix, gj.Singular)
