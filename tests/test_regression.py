import json
import os
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import gaussjax as gj

from . import helpers
from .differences import check_derivatives
from .helpers import assert_close, law

RNG = np.random.default_rng(0)
FEATURES, TARGETS = np.float32(RNG.normal(size=(40, 3))), np.float32(RNG.normal(size=40))
NOISE, PRIOR = np.float32(RNG.uniform(0.2, 2, 40)), helpers.parameters(RNG, (), 3)


def by_normal_equations(features, targets, noise, prior=None):
    weighted = np.float64(features).T / noise
    precision = np.zeros((3, 3)) if prior is None else np.linalg.inv(np.float64(prior[1]))
    covariance = np.linalg.inv(precision + weighted @ features)
    return covariance @ (
        weighted @ targets + (0 if prior is None else precision @ prior[0])
    ), covariance


@pytest.mark.sampled(every=5)
@pytest.mark.parametrize("noise", [0.3, NOISE])
@pytest.mark.parametrize("form", [*helpers.FORMS, None])
def test_posterior_evidence_and_predictions(form, noise):
    prior = form and helpers.from_moments(form, *PRIOR)
    fit = gj.regression.fit(FEATURES, TARGETS, noise_variance=noise, prior=prior)
    mean, covariance = by_normal_equations(FEATURES, TARGETS, noise, form and PRIOR)
    assert_close(law(fit.posterior), (mean, covariance), 2e-6)
    if form:
        total = FEATURES @ np.float64(PRIOR[1]) @ FEATURES.T + noise * np.eye(40)
        assert_close(
            fit.log_evidence, stats.multivariate_normal.logpdf(TARGETS, FEATURES @ PRIOR[0], total)
        )
    else:
        assert fit.log_evidence is None
    new, options = FEATURES[:3], {"noise_variance": 0.3} if np.ndim(noise) else {}
    found = fit.predict(new, **options)
    assert_close(
        (found.mean, found.variance), (new @ mean, np.diag(new @ covariance @ new.T) + 0.3)
    )


def test_streaming_equals_one_batch():
    fit = gj.regression.fit(FEATURES[:4], TARGETS[:4], noise_variance=NOISE[:4])
    for rows in np.arange(4, 40).reshape(2, -1):
        fit = gj.regression.fit(
            FEATURES[rows], TARGETS[rows], noise_variance=NOISE[rows], prior=fit.posterior
        )
    assert_close(law(fit.posterior), by_normal_equations(FEATURES, TARGETS, NOISE), 2e-6)


def test_a_batch_of_targets_shares_its_matrix():
    targets, noises = np.stack([TARGETS, 2 * TARGETS, -TARGETS]), np.float32([1, 2, 3])
    assert gj.regression.fit(FEATURES, targets, noise_variance=1).posterior.matrix.batch_shape == (
        1,
    )
    mapped = jax.vmap(lambda y, noise: gj.regression.fit(FEATURES, y, noise_variance=noise))(
        targets, noises
    )
    mean, covariance = by_normal_equations(FEATURES, TARGETS, 1)
    new, found = FEATURES[:3], mapped.predict(FEATURES[:3])
    assert_close(found.mean, np.outer([1, 2, -1], new @ mean))
    assert_close(found.variance, np.outer(noises, np.diag(new @ covariance @ new.T) + 1))


@pytest.mark.slow
@pytest.mark.parametrize("is_flat", [False, True])
def test_derivatives(x64, is_flat):
    def results(features, targets, noise):
        prior = None if is_flat else gj.Gaussian.standard(3)
        fit = gj.regression.fit(features, targets, noise_variance=noise, prior=prior)
        return (
            law(fit.posterior),
            fit.log_evidence,
            fit.predict(features[0], noise_variance=0).stddev,
        )

    # With no residual, a factor of [Φ y] would have no derivative.
    check_derivatives(results, FEATURES, np.float64(FEATURES) @ np.ones(3), NOISE)


# The correct digits of a float64 QR decomposition.
NIST = {"filip": 7, "norris": 12, "pontius": 12, "wampler1": 9, "wampler3": 9, "wampler5": 5}


@pytest.mark.sampled(every=6)
@pytest.mark.skipif("GAUSSJAX_DATA" not in os.environ, reason="GAUSSJAX_DATA is not set")
@pytest.mark.parametrize("name", NIST)
def test_nist(x64, name):
    data = json.loads((pathlib.Path(os.environ["GAUSSJAX_DATA"]) / f"nist/{name}.json").read_text())
    certified, features = data["certified"], np.float64(data["x"]).reshape(-1, 1) ** data["powers"]
    noise = float(certified["residual_sd"]) ** 2
    posterior = gj.regression.fit(
        features, np.float64(data["y"]), noise_variance=noise or 1
    ).posterior
    tolerance = 10.0 ** (1 - NIST[name])
    np.testing.assert_allclose(posterior.mean, np.float64(certified["coefficients"]), tolerance)
    if noise:
        np.testing.assert_allclose(
            posterior.stddev, np.float64(certified["standard_deviations"]), tolerance
        )


def test_bad_input():
    dependent = np.c_[FEATURES[:, :2], FEATURES[:, :2].sum(1)]
    for features, targets, noise, message in [
        (dependent, TARGETS, 1, "Pass a prior"),
        (FEATURES[:2], TARGETS[:2], 1, "as many rows"),
        (FEATURES[:, 0], TARGETS, 1, r"x\[:, None\]"),
        (FEATURES, TARGETS[:, None], 1, r"\(\.\.\., 40\)"),
        (FEATURES, TARGETS, 0, "positive"),
        (FEATURES, TARGETS, -1, "positive"),
        (FEATURES, TARGETS, -NOISE, "positive"),
        (FEATURES, TARGETS * np.nan, 1, "targets holds NaN"),
    ]:
        with pytest.raises(ValueError, match=message):
            gj.regression.fit(features, targets, noise_variance=noise)
    with pytest.raises(ValueError, match="its own noise"):
        gj.regression.fit(FEATURES, TARGETS, noise_variance=NOISE).predict(FEATURES)
    traced = jax.vmap(lambda x: gj.regression.fit(x, TARGETS, noise_variance=1))(
        jnp.stack([FEATURES, dependent])
    )
    assert traced.posterior.is_valid.tolist() == [True, False]
