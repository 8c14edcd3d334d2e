"""The rows for mixtures, state-space models, Gaussian processes and regression."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as numpyro
from jax.scipy import linalg, special

import gaussjax as gj

from .cases import HAND, OURS, case
from .peers import Lazy

gmmx, gpjax, tinygp = Lazy("gmmx"), Lazy("gpjax"), Lazy("tinygp")
dynamax = Lazy("dynamax.linear_gaussian_ssm.inference")
sklearn = Lazy("sklearn.mixture")
statsmodels = Lazy("statsmodels.tsa.statespace.kalman_smoother")

COMPONENTS, EM_STEPS, SERIES_LENGTH, OUTPUTS = 16, 10, 101, 2


def _em(inputs, count, dim, kind):
    """Ten steps from one start. Ours also scores its result, which takes an eleventh pass."""
    centres = inputs.normal(COMPONENTS, dim) * np.float32(4 / dim**0.5)
    x = centres[inputs.rng.integers(COMPONENTS, size=count)] + inputs.normal(count, dim)
    is_full, weights = kind == "full", np.full(COMPONENTS, 1 / COMPONENTS, np.float32)
    spread = np.ones((COMPONENTS, dim), np.float32)
    spread = spread[..., None] * np.eye(dim, dtype=np.float32) if is_full else spread
    their_kind = "full" if is_full else "diag"

    def ours(means, spread, x):
        components = gj.Gaussian(means, spread if is_full else gj.Diagonal(spread))
        options = {"init": gj.Mixture(components, weights=weights), "max_steps": EM_STEPS}
        key = jax.random.key(0)
        fit = gj.fit_mixture(key, x, COMPONENTS, covariance_type=kind, tolerance=0, **options)
        return fit.mixture.components.mean

    def by_gmmx(means, spread, x):
        start = gmmx.GaussianMixtureModelJax.from_squeezed(means, spread, weights, their_kind)
        return gmmx.EMFitter(max_iter=EM_STEPS, tol=0).fit(x, start).gmm.means.squeeze()

    def by_sklearn(means, spread, x):
        start = {"means_init": means, "precisions_init": spread, "weights_init": weights}
        options = {"covariance_type": their_kind, "init_params": "random_from_data", "tol": 0}
        model = sklearn.GaussianMixture(COMPONENTS, max_iter=EM_STEPS, **start, **options)
        with warnings.catch_warnings(action="ignore"):
            return model.fit(x).means_

    functions = {OURS: ours, "gmmx": by_gmmx, "scikit-learn": by_sklearn}
    return [centres + inputs.normal(COMPONENTS, dim) / 4, spread], [x], functions


@case((1_009, 3), (101_003, 8), (49_009, 32), floor=2)
def em_full(inputs, count, dim):
    return _em(inputs, count, dim, "full")


@case((101_003, 8), (20_011, 97))
def em_diagonal(inputs, count, dim):
    return _em(inputs, count, dim, "diagonal")


@case((50_021, 3), (20_011, 19), gradient=True)
def mixture_log_prob(inputs, count, dim):
    def ours(means, covariances, logits, x):
        return gj.Mixture(gj.Gaussian(means, covariances), logits=logits).log_prob(x)

    def by_numpyro(means, covariances, logits, x):
        parts = numpyro.MultivariateNormal(means, covariances, validate_args=False)
        return special.logsumexp(parts.log_prob(x[:, None]) + jax.nn.log_softmax(logits), -1)

    def by_gmmx(means, covariances, logits, x):
        build = gmmx.GaussianMixtureModelJax.from_squeezed
        return build(means, covariances, jax.nn.softmax(logits)).score_samples(x).reshape(-1)

    held = [*inputs.gaussian(dim, COMPONENTS), inputs.normal(COMPONENTS)]
    return held, [inputs.normal(count, dim)], {OURS: ours, "NumPyro": by_numpyro, "gmmx": by_gmmx}


def _state_space(inputs, dim, *batch):
    """The matrices and noises of a stable model."""
    transition = 0.95 * np.linalg.qr(inputs.normal(*batch, dim, dim)).Q
    noises = (inputs.gaussian(size, *batch)[1] for size in (dim, OUTPUTS))
    return [transition, inputs.normal(*batch, OUTPUTS, dim), *noises]


def _ours(smooths, f, h, q, r, y, parallel=False):
    run = gj.kalman.smooth if smooths else gj.kalman.filter
    states, log_likelihood = run(*_our_series(f, h, q, r, y), parallel=parallel)
    return log_likelihood, states.mean, states.covariance


def _dynamax(smooths, f, h, q, r, y):
    model = dynamax.make_lgssm_params(jnp.zeros(len(f)), jnp.eye(len(f)), f, q, h, r)
    with jax.default_matmul_precision("highest"):
        found = (dynamax.lgssm_smoother if smooths else dynamax.lgssm_filter)(model, y)
    if smooths:
        return found.marginal_loglik, found.smoothed_means, found.smoothed_covariances
    return found.marginal_loglik, found.filtered_means, found.filtered_covariances


def _statsmodels(smooths, f, h, q, r, y):
    matrices = {"transition": f, "state_cov": q, "obs_cov": r}
    model = statsmodels.KalmanSmoother(OUTPUTS, len(f), selection=np.eye(len(f)), **matrices)
    model.bind(np.float64(y))
    model["design"] = h if h.ndim == 2 else np.moveaxis(h, 0, -1)
    model.initialize_known(np.zeros(len(f)), np.eye(len(f)))
    if smooths:
        found = model.smooth(statsmodels.SMOOTHER_STATE | statsmodels.SMOOTHER_STATE_COV)
        return found.llf, found.smoothed_state.T, found.smoothed_state_cov.T
    found = model.filter()
    return found.llf, found.filtered_state.T, found.filtered_state_cov.T


def _one_series(inputs, count, dim, smooths, **options):
    functions = {OURS: functools.partial(_ours, **options), "dynamax": _dynamax}
    functions["statsmodels"] = _statsmodels
    functions = {name: functools.partial(f, smooths) for name, f in functions.items()}
    return _state_space(inputs, dim), [inputs.normal(count, OUTPUTS)], functions


def _likelihoods(in_axes=None):
    def likelihood(function):
        def one(*arguments):
            return function(False, *arguments)[0]

        return jax.vmap(one, in_axes) if in_axes else one

    return {OURS: likelihood(_ours), "dynamax": likelihood(_dynamax)}


@case((103, 2), (20_011, 4), (5_003, 9), (1_009, 37), floor=2)
def kalman_filter(inputs, count, dim):
    return _one_series(inputs, count, dim, smooths=False)


@case((20_011, 4), (5_003, 9), (1_009, 37), floor=2)
def kalman_filter_varying(inputs, count, dim):
    """The observation matrix changes at each step, so no filter reaches a steady state."""
    held, data, functions = _one_series(inputs, count, dim, smooths=False)
    held[1] = inputs.normal(count, OUTPUTS, dim)
    return held, data, functions


@case((20_011, 4))
def kalman_filter_parallel(inputs, count, dim):
    return _one_series(inputs, count, dim, smooths=False, parallel=True)


@case((103, 2), (20_011, 4), (1_009, 37))
def kalman_smoother(inputs, count, dim):
    return _one_series(inputs, count, dim, smooths=True)


@case((20_011, 4), (1_009, 37), floor=2, gradient=True)
def kalman_likelihood(inputs, count, dim):
    return _state_space(inputs, dim), [inputs.normal(count, OUTPUTS)], _likelihoods()


@case((211, 4), floor=2, gradient=True)
def kalman_many_models(inputs, count, dim):
    y = inputs.normal(count, SERIES_LENGTH, OUTPUTS)
    return _state_space(inputs, dim, count), [y], _likelihoods((0,) * 5)


@case((211, 4), floor=2, gradient=True)
def kalman_many_series(inputs, count, dim):
    y = inputs.normal(count, SERIES_LENGTH, OUTPUTS)
    return _state_space(inputs, dim), [y], _likelihoods((None,) * 4 + (0,))


def _our_series(f, h, q, r, y):
    model = gj.LinearGaussian(f, None, q), gj.LinearGaussian(h, None, r)
    return gj.Gaussian.standard(len(f)), *model, y


@case((5_003, 6))
def kalman_innovations(inputs, count, dim):
    def theirs(f, h, q, r, y):
        _, means, covariances = _dynamax(False, f, h, q, r, y)
        means = jnp.concatenate([jnp.zeros((1, dim)), means[:-1] @ f.T])
        covariances = jnp.concatenate([jnp.eye(dim)[None], f @ covariances[:-1] @ f.T + q])
        factors = jnp.linalg.cholesky(h @ covariances @ h.T + r)
        return linalg.solve_triangular(factors, (y - means @ h.T)[..., None], lower=True)[..., 0]

    def ours(*arguments):
        return gj.kalman.innovations(*_our_series(*arguments)).standardized

    functions = {OURS: ours, "dynamax": theirs}
    return _state_space(inputs, dim), [inputs.normal(count, OUTPUTS)], functions


@case((5_003, 6))
def kalman_forecast(inputs, count, dim):
    steps = 29

    def ours(*arguments):
        states = gj.kalman.forecast(*_our_series(*arguments), steps).states
        return states.mean, states.covariance

    def theirs(f, h, q, r, y):
        def step(state, _):
            return ((f @ state[0], f @ state[1] @ f.T + q),) * 2

        _, means, covariances = _dynamax(False, f, h, q, r, y)
        return jax.lax.scan(step, (means[-1], covariances[-1]), length=steps)[1]

    functions = {OURS: ours, "dynamax": theirs}
    return _state_space(inputs, dim), [inputs.normal(count, OUTPUTS)], functions


@case((5_003, 6))
def kalman_paths(inputs, count, dim):
    """The data are so large that a path is near its mean, and two samplers can agree."""

    def ours(f, h, q, r, y):
        return gj.kalman.sample(jax.random.key(0), *_our_series(f, h, q, r, y))

    def theirs(f, h, q, r, y):
        model = dynamax.make_lgssm_params(jnp.zeros(dim), jnp.eye(dim), f, q, h, r)
        return dynamax.lgssm_posterior_sample(jax.random.key(0), model, y)

    functions = {OURS: ours, "dynamax": theirs}
    return _state_space(inputs, dim), [1e5 * inputs.normal(count, OUTPUTS)], functions


def _gp_data(inputs, count, dim):
    """A length scale, a variance and a noise variance; then x and y."""
    x = inputs.normal(count, dim)
    y = np.sin(x).sum(1) + inputs.normal(count) / 2
    return list(np.float32([dim**0.5 / 3, 1.3, 0.4])), [x, y]


def _our_gp(scale, variance, noise, x, y, inducing=None):
    prior = gj.gp.GaussianProcess(gj.gp.RBF(scale, variance=variance))
    return prior.condition(x, y, noise_variance=noise, inducing=inducing)


def _tinygp(scale, variance, noise, x):
    return tinygp.GaussianProcess(variance * tinygp.kernels.ExpSquared(scale), x, diag=noise)


def _gpjax(scale, variance, noise, x, y):
    kernel = gpjax.kernels.RBF(lengthscale=scale, variance=variance)
    prior = gpjax.gps.Prior(kernel=kernel, mean_function=gpjax.mean_functions.Zero())
    with warnings.catch_warnings(action="ignore"):
        data = gpjax.Dataset(X=x, y=y[:, None])
    return prior * gpjax.likelihoods.Gaussian(obs_stddev=jnp.sqrt(noise)), data


@case((127, 1), (2_003, 3), gradient=True)
def gp_evidence(inputs, count, dim):
    functions = {
        OURS: lambda *a: _our_gp(*a).log_evidence,
        "tinygp": lambda *a: _tinygp(*a[:-1]).log_probability(a[-1]),
        "GPJax": lambda *a: gpjax.objectives.conjugate_mll(*_gpjax(*a)),
    }
    return *_gp_data(inputs, count, dim), functions


@case((10_007, 2))
def gp_marginals(inputs, count, dim):
    def ours(*arguments):
        found = _our_gp(*arguments[:-1]).marginals(arguments[-1])
        return found.mean, found.variance

    def theirs(scale, variance, noise, x, y, new):
        return _tinygp(scale, variance, noise, x).predict(y, new, return_var=True)

    held, data = _gp_data(inputs, 503, dim)
    return held, [*data, inputs.normal(count, dim)], {OURS: ours, "tinygp": theirs}


@case((100_003, 3), gradient=True)
def gp_inducing(inputs, count, dim):
    def theirs(*arguments):
        model, data = _gpjax(*arguments[:-1])
        family = gpjax.variational_families.CollapsedVariationalGaussian(model, arguments[-1])
        with jax.default_matmul_precision("highest"):
            return gpjax.objectives.collapsed_elbo(family, data)

    held, data = _gp_data(inputs, count, dim)
    functions = {OURS: lambda *a: _our_gp(*a).log_evidence, "GPJax": theirs}
    return held, [*data, inputs.normal(97, dim)], functions


@case((211, 5), (100_003, 23))
def least_squares(inputs, count, dim):
    def ours(x, y):
        return gj.regression.fit(x, y, noise_variance=1).posterior.mean

    def by_qr(x, y):
        r = jnp.linalg.qr(jnp.column_stack([x, y]), mode="r")
        return linalg.solve_triangular(r[:-1, :-1], r[:-1, -1])

    return [inputs.normal(count, dim)], [inputs.normal(count)], {OURS: ours, HAND: by_qr}
