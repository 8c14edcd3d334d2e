import dataclasses
import fractions

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from statsmodels.datasets import nile

import gaussjax as gj
from gaussjax import kalman

from .differences import check_derivatives
from .helpers import KEY, assert_close, law
from .state_spaces import StateSpace, moments, random_model

MODELS = {
    "varying": lambda: random_model(7, 3, 2),
    "constant": lambda: random_model(9, 2, 3, varying=False, gaps=False),
    "one step": lambda: random_model(1, 3, 2, gaps=False),
    "two steps": lambda: random_model(2, 1, 1, gaps=False),
    "long": lambda: random_model(70, 3, 2),
    "large": lambda: random_model(5, 19, 6),
    "wide": lambda: random_model(4, 2, 19),
    "singular process": lambda: random_model(7, 3, 2, ranks=(None, 1, None)),
    "known start": lambda: random_model(6, 3, 2, ranks=(0, 1, None)),
    "no process noise": lambda: random_model(66, 3, 1, ranks=(2, 0, None)),
    "exact sensor": lambda: random_model(6, 3, 2, ranks=(None, None, 1)),
    "both singular": lambda: random_model(6, 3, 1, ranks=(None, 2, 0)),
    "one singular step": lambda: random_model(1, 3, 2, gaps=False, ranks=(2, 1, None)),
}


def summary(estimate):
    return *law(estimate.states), estimate.log_likelihood


def options(model, parallel=False):
    return {"mask": None if model.mask.all() else model.mask, "parallel": parallel}


@pytest.mark.sampled(every=14)
@pytest.mark.parametrize("parallel", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_filter_and_smoother_match_the_dense_joint(name, parallel):
    model = MODELS[name]()
    arguments, chosen = model.arguments(), options(model, parallel)
    filtered = kalman.filter(*arguments, **chosen)
    assert filtered.states.batch_shape == model.y.shape[:1]
    assert_close(summary(filtered), model.filtered(), 5e-5)
    assert_close(summary(kalman.smooth(*arguments, **chosen)), model.smoothed(), 5e-5)


@pytest.mark.sampled(every=4)
@pytest.mark.parametrize("name", ["varying", "one step", "singular process", "exact sensor"])
def test_paths_have_the_joint_posterior(name):
    model, count = MODELS[name](), 40_000
    paths = kalman.sample(KEY, *model.arguments(), (2, count // 2), **options(model))
    mean, loadings = model.given(len(model.y))[0]
    assert paths.shape == (2, count // 2, *mean.shape)
    paths, loadings = np.float64(paths).reshape(count, -1), loadings.reshape(mean.size, -1)
    assert_close(paths.mean(0), mean.ravel(), 5 / count**0.5)
    assert_close(np.cov(paths.T), loadings @ loadings.T, 7 / count**0.5)


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize("name", ["varying", "constant", "singular process"])
def test_forecast_and_innovations(name):
    model = MODELS[name]()
    *parts, y = model.arguments()
    ahead = kalman.forecast(*parts, y[:4], len(y) - 4, mask=model.mask[:4])
    for found, expected in zip(ahead, model.given(4)[:2], strict=True):
        assert_close(law(found), tuple(x[4:] for x in moments(expected)), 5e-5)

    found = kalman.innovations(*parts, y, **options(model))
    for t, present in enumerate(model.mask):
        mean, covariance = (x[t] for x in moments(model.given(t)[1]))
        assert_close(
            (found.predictions.mean[t], found.predictions.covariance[t]), (mean, covariance)
        )
        factor = np.linalg.cholesky(covariance[present][:, present])
        residuals = (y[t] - mean)[present]
        assert_close(np.asarray(found.residuals)[t, present], residuals, 5e-5)
        whitened = np.asarray(found.standardized)[t, present]
        assert_close(whitened, np.linalg.solve(factor, residuals), 5e-5)
    np.testing.assert_array_equal(np.isnan(found.standardized), ~model.mask)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "ranks", "parallel"),
    [
        (kalman.filter, (None, None, None), False),
        (kalman.filter, (None, None, None), True),
        (kalman.filter, (1, 1, None), False),
        (kalman.filter, (None, None, 1), False),
        (kalman.smooth, (None, None, None), False),
        (kalman.smooth, (None, 1, None), False),
    ],
)
def test_derivatives(x64, function, ranks, parallel):
    model = random_model(4, 3 if ranks[0] else 2, 2, ranks=ranks, dtype=float)

    def run(*arrays):
        moved = StateSpace(*arrays, model.mask)
        return summary(function(*moved.arguments(), **options(model, parallel)))

    arrays = [np.nan_to_num(x) for x in dataclasses.astuple(model)[:-1]]
    check_derivatives(run, *arrays, second_order=ranks == (None,) * 3)


def local_level(level, noise, prior=1e7):
    return (
        gj.Gaussian.diagonal(jnp.zeros(1), variance=prior),
        gj.LinearGaussian([[1]], None, gj.Isotropic(level, 1)),
        gj.LinearGaussian([[1]], None, gj.Isotropic(noise, 1)),
    )


def test_nile():
    flow = nile.load().data["volume"].to_numpy(np.float32)[:, None]

    def log_likelihood(log_variances):
        return kalman.filter(*local_level(*jnp.exp(log_variances)), flow).log_likelihood

    value, slope = jax.value_and_grad(log_likelihood)(jnp.log(jnp.array([1469.1, 15099])))
    assert value == pytest.approx(-641.5856, abs=3e-4)
    # These variances maximise the likelihood under a diffuse prior.
    assert abs(slope).max() < 0.01


def exact_tracking(prior, process, noise, y):
    """The filter and smoother in covariance form, in exact fractions."""
    exact = np.vectorize(lambda x: fractions.Fraction(float(x)), otypes=[object])
    f, q, r = exact([[1, 1], [0, 1]]), exact(process), exact(noise).item()
    laws = [(exact([0, 0]), exact(prior * np.eye(2)))]
    for value in exact(y):
        mean, covariance = laws.pop()
        gain = covariance[0] / (covariance[0, 0] + r)
        mean, covariance = (
            mean + gain * (value - mean[0]),
            covariance - np.outer(gain, covariance[0]),
        )
        laws += [(mean, covariance), (f @ mean, f @ covariance @ f.T + q)]
    filtered = laws[:-1]
    smoothed = filtered[-1:]
    for mean, covariance in filtered[-2::-1]:
        (a, b), (_, c) = predicted = f @ covariance @ f.T + q
        gain = covariance @ f.T @ np.array([[c, -b], [-b, a]]) / (a * c - b * b)
        later = smoothed[0]
        change = gain @ (later[0] - f @ mean), gain @ (later[1] - predicted) @ gain.T
        smoothed.insert(0, (mean + change[0], covariance + change[1]))
    return [
        (np.float64([m for m, _ in laws]), np.float64([c.diagonal() for _, c in laws]))
        for laws in (filtered, smoothed)
    ]


@pytest.mark.sampled(every=4)
@pytest.mark.parametrize(
    ("prior", "noise", "process", "parallel"),
    [
        (1e8, 1e-6, (1e-6, 1e-6), False),
        (1e6, 1e-4, (1e-4, 1e-6), False),
        (1e8, 1e-6, (1e-6, 1e-6), True),
        (1e8, 1e-6, (0, 1e-6), False),
    ],
)
def test_tracking_from_a_vague_prior(prior, noise, process, parallel):
    y = np.float32(0.5 * np.arange(50) + noise**0.5 * np.random.default_rng(0).normal(size=50))
    q = np.diag(np.float32(process))
    model = (
        gj.Gaussian.diagonal([0, 0], variance=prior),
        gj.LinearGaussian([[1, 1], [0, 1]], None, q if all(process) else gj.Singular(q)),
        gj.LinearGaussian([[1, 0]], None, [[noise]]),
    )
    expected = exact_tracking(prior, q, noise, y)
    for function, (mean, variance) in zip((kalman.filter, kalman.smooth), expected, strict=True):
        states = function(*model, y[:, None], parallel=parallel).states
        assert (abs(np.asarray(states.mean) - mean) / variance**0.5).max() < 0.05
        np.testing.assert_allclose(states.variance, variance, rtol=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_smoothing_a_direction_that_dies_away(x64, dtype):
    # ARMA(1, 1), observed exactly: the filter's variance falls by 0.16 at each step.
    y = np.random.default_rng(0).normal(size=(60, 1))
    arrays = [0, 0], np.eye(2), [[0.7, 1], [0, 0]], [0, 0], [[1], [0.4]], [[1, 0]], [0], [[]], y
    model = StateSpace(*(np.array(x, dtype) for x in arrays), np.ones(y.shape, bool))
    tolerance = 100 * np.finfo(dtype).eps
    assert_close(summary(kalman.smooth(*model.arguments())), model.smoothed(), tolerance)


@pytest.mark.parametrize("name", ["settles", "turns unobserved"])
def test_a_constant_model_over_many_steps(name):
    model = random_model(200, 2, 1, varying=False, gaps=False)
    if name == "turns unobserved":
        # Its covariance repeats every second step, and never settles.
        model.f, model.q, model.h = np.float32([[0, 1], [-1, 0]]), 1e-9 * model.q, 0 * model.h
    (means, loadings), _, evidence = model.given(200)
    result = kalman.filter(*model.arguments())
    expected = means[-1], loadings[-1] @ loadings[-1].T
    assert_close((*law(result.states[-1]), result.log_likelihood), (*expected, evidence), 5e-5)
    assert_close(result.states.covariance[-2], moments(model.given(199)[0])[1][-2], 5e-5)


def test_time_varying_noise_with_nothing_observed():
    model = local_level(jnp.array([1.0, 100]), 1.0, prior=1.0)
    result = kalman.filter(*model, jnp.full((3, 1), jnp.nan), mask=jnp.zeros((3, 1), bool))
    assert_close(result.states.variance[:, 0], [1, 2, 102])
    assert_close(result.log_likelihood, 0.0)


@pytest.mark.slow
@pytest.mark.parametrize("parallel", [False, True])
def test_a_slow_filter_far_from_zero(parallel):
    y = np.float32(1e4 + np.random.default_rng(0).normal(size=5000))
    mean, variance, expected = 0.0, 1e10, []
    for value in np.float64(y):
        gain = variance / (variance + 1)
        mean, variance = mean + gain * (value - mean), gain + 1e-4
        expected.append(mean)
    states = kalman.filter(*local_level(1e-4, 1.0, 1e10), y[:, None], parallel=parallel).states
    assert abs(np.asarray(states.mean)[:, 0] - expected).max() < 0.2 * variance**0.5


def test_many_series_and_a_bad_one():
    model = MODELS["constant"]()
    *parts, y = model.arguments()
    series = np.stack([y] * 70)
    series[1, 5] = np.nan
    result = jax.vmap(lambda y: kalman.filter(*parts, y))(series)
    assert result.states.batch_shape == (70, len(y))
    assert_close(tuple(x[0] for x in summary(result)), model.filtered())
    assert np.isnan(result.log_likelihood[1])
    np.testing.assert_array_equal(result.states.is_valid.any(1), np.arange(70) != 1)
    with pytest.raises(ValueError, match="Mark missing"):
        kalman.filter(*parts, series[1])


@pytest.mark.slow
def test_an_impossible_observation():
    exact = gj.LinearGaussian([[1]], None, gj.Singular([[0]]))
    result = kalman.filter(gj.Gaussian.standard(1), exact, exact, [[1], [1], [2], [2]])
    assert result.log_likelihood == -np.inf


def test_bad_shapes():
    initial, transition, observation = local_level(1.0, 1.0)
    y = np.zeros((5, 1))
    for arguments, message in [
        ((initial, transition, observation, y[:, 0]), r"y\[:, None\]"),
        ((initial, transition, observation, y[None]), "vmap"),
        ((initial.broadcast_to(5), transition, observation, y), "vmap"),
        ((initial, transition.broadcast_to(5), observation, y), r"\(4,\).*vmap"),
        ((initial, transition, observation.broadcast_to(4), y), r"\(5,\).*vmap"),
        ((initial, transition, observation, np.zeros((5, 2))), "2 × 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            kalman.filter(*arguments)
    with pytest.raises(ValueError, match="mask must"):
        kalman.filter(initial, transition, observation, y, mask=np.ones(5, bool))
