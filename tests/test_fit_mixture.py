import jax
import numpy as np
import pytest
from scipy import special, stats
from sklearn.datasets import load_iris
from sklearn.metrics import adjusted_rand_score

import gaussjax as gj

from .helpers import KEY, assert_close, law, positive_definite

IRIS, SPECIES = np.float32(load_iris().data), load_iris().target
# The log-likelihoods that R's mclust reaches, and the numbers of free parameters.
MCLUST = {
    "full": (-180.1858, 44),
    "tied": (-256.3547, 24),
    "isotropic": (-384.3168, 17),
    "diagonal": (-307.1808, 26),
}


def labels(fit, x):
    return np.argmax(fit.mixture.responsibilities(x), -1)


@pytest.mark.sampled(every=4)
@pytest.mark.parametrize("kind", MCLUST)
def test_iris(kind):
    expected, size = MCLUST[kind]
    for seed in range(20):
        fit = gj.fit_mixture(jax.random.key(seed), IRIS, 3, covariance_type=kind)
        assert fit.converged
        assert not fit.collapsed
        assert (
            expected - 0.005 < fit.log_likelihood < expected + (1 if kind == "diagonal" else 0.005)
        )
    assert fit.log_likelihood == pytest.approx(float(fit.mixture.log_prob(IRIS).sum()), abs=1e-3)
    assert fit.bic == pytest.approx(size * np.log(150) - 2 * float(fit.log_likelihood))
    assert fit.aic == pytest.approx(2 * size - 2 * float(fit.log_likelihood))
    if kind == "full":
        assert adjusted_rand_score(SPECIES, labels(fit, IRIS)) == pytest.approx(0.904, abs=1e-3)


@pytest.mark.parametrize("scale", [[1e6, 1, 1, 1], [1e-4] * 4, [1e-12, 1e12, -1, 1]])
def test_units_change_nothing(scale):
    x = IRIS * np.float32(scale)
    plain, scaled = gj.fit_mixture(KEY, IRIS, 3), gj.fit_mixture(KEY, x, 3)
    assert adjusted_rand_score(labels(plain, IRIS), labels(scaled, x)) == 1


@pytest.mark.parametrize("noise_columns", [1, 3])
def test_groups_in_one_column_beside_plain_noise(noise_columns):
    group, x = np.arange(150) % 3, np.float32(np.random.default_rng(0).normal(size=(150, 4)))
    x[:, : 4 - noise_columns] += 12 * group[:, None]
    found = [labels(gj.fit_mixture(jax.random.key(seed), x, 3), x) for seed in range(20)]
    assert min(adjusted_rand_score(group, each) for each in found) == 1


def textbook_step(kind, x, frequencies, weights, means, covariances):
    """The log-likelihood, and the next parameters. Gaps hold NaN."""
    terms, filled = np.zeros((len(x), len(weights))), np.zeros((len(x), *means.shape))
    hidden = np.zeros((len(x), *covariances.shape))
    for (i, k), _ in np.ndenumerate(terms):
        seen, mean, covariance = ~np.isnan(x[i]), means[k], covariances[k]
        block = covariance[seen][:, seen]
        terms[i, k] = np.log(weights[k]) + stats.multivariate_normal.logpdf(
            x[i, seen], mean[seen], block
        )
        gain = covariance[:, seen] @ np.linalg.inv(block)
        filled[i, k], hidden[i, k] = (
            mean + gain @ (x[i] - mean)[seen],
            covariance - gain @ covariance[seen],
        )
    r = special.softmax(terms, 1) * frequencies[:, None]
    counts = r.sum(0)
    means = np.einsum("nk,nki->ki", r / counts, filled)
    gaps = filled - means
    full = np.einsum("nk,nkij->kij", r / counts, hidden + gaps[..., None] * gaps[..., None, :])
    identity = np.eye(x.shape[1])
    covariances = {
        "full": full,
        "tied": np.average(full, 0, counts) + 0 * full,
        "diagonal": full * identity,
        "isotropic": np.einsum("kii->k", full)[:, None, None] * identity / len(identity),
    }[kind]
    return frequencies @ special.logsumexp(terms, 1), (counts / counts.sum(), means, covariances)


@pytest.mark.sampled(every=7)
@pytest.mark.parametrize("gaps", [True, False])
@pytest.mark.parametrize("kind", MCLUST)
def test_steps_are_those_of_exact_em(kind, gaps):
    rng = np.random.default_rng(0)
    frequencies = np.float32(rng.integers(0, 4, 150))
    mask = rng.random(IRIS.shape) < (0.7 if gaps else 1)
    mask[~mask.any(1), 0] = True
    x = np.where(mask, IRIS, np.nan)
    structure = "dense" if kind in ("full", "tied") else kind
    covariances = positive_definite(rng, (1 if kind == "tied" else 3,), 4, structure)
    state = np.array([0.2, 0.3, 0.5]), np.float64(IRIS[::50]), covariances + np.zeros((3, 1, 1))
    init = gj.Mixture(gj.Gaussian(*map(np.float32, state[1:])), weights=np.float32(state[0]))
    options = {"weights": frequencies, "mask": mask if gaps else None, "regularization": 0}
    fit = gj.fit_mixture(
        KEY, x, 3, covariance_type=kind, init=init, max_steps=3, tolerance=0, **options
    )
    for _ in range(3):
        state = textbook_step(kind, x, frequencies, *state)[1]
    assert (fit.steps, fit.converged) == (3, False)
    assert_close((fit.mixture.weights, *law(fit.mixture.components)), state)
    assert_close(fit.log_likelihood, textbook_step(kind, x, frequencies, *state)[0])


@pytest.mark.slow
def test_missing_values_from_a_cold_start():
    mask = np.random.default_rng(0).random(IRIS.shape) < 0.85
    mask[7] = False
    x = np.where(mask, IRIS, np.nan)
    fit, complete = gj.fit_mixture(KEY, x, 3, mask=mask), gj.fit_mixture(KEY, IRIS, 3)
    assert fit.converged
    assert_close(fit.log_likelihood, fit.mixture.log_prob(x, mask=mask).sum(), 1e-5)
    assert fit.log_likelihood > complete.mixture.log_prob(x, mask=mask).sum()


DEGENERATE = {
    "constant column": np.c_[IRIS[:, :3], np.full(150, 1e4 / 3)],
    "repeated column": IRIS[:, [0, 1, 2, 2]],
    "two distinct rows": IRIS[np.arange(150) % 2 * 50],
    "one distinct row": IRIS[np.zeros(150, int)],
}


@pytest.mark.parametrize("name", DEGENERATE)
def test_collapse_is_reported(name):
    x = np.float32(DEGENERATE[name])
    fit = gj.fit_mixture(KEY, x, 3)
    assert fit.collapsed
    assert fit.mixture.is_valid
    assert np.isfinite(fit.log_likelihood)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["full", "diagonal"])
def test_a_point_mass(kind):
    x = np.float32([[1], [1], [1], [1], [4], [6]])
    fit = gj.fit_mixture(KEY, x, 2, covariance_type=kind)
    assert fit.collapsed
    assert_close(np.sort(fit.mixture.components.variance[:, 0]), [1e-6 * x.var(), 1], 1e-3)
    bare = jax.jit(lambda x: gj.fit_mixture(KEY, x, 2, covariance_type=kind, regularization=0))(x)
    assert bare.collapsed
    assert np.isfinite(bare.log_likelihood) or not bare.converged


@pytest.mark.slow
def test_many_rows_far_from_zero_in_bounded_memory():
    rng, count = np.random.default_rng(0), 200_003
    means = 1000 + 4 * rng.normal(size=(16, 12))
    x = np.float32(means[rng.integers(16, size=count)] + rng.normal(size=(count, 12)))
    compiled = jax.jit(lambda x: gj.fit_mixture(KEY, x, 16)).lower(x).compile()
    if jax.default_backend() == "cpu":
        assert compiled.memory_analysis().temp_size_in_bytes < 6 * x.nbytes
    fit = compiled(x)
    assert fit.converged
    assert (
        np.linalg.norm(means[:, None] - np.asarray(fit.mixture.components.mean), axis=-1)
        .min(1)
        .max()
        < 0.06
    )


@pytest.mark.slow
def test_vmap_leaves_the_sound_member_alone():
    pair = np.stack([IRIS, IRIS])
    pair[1, 3, 0] = np.nan
    fit = jax.vmap(lambda x: gj.fit_mixture(KEY, x, 3))(pair)
    assert fit.log_likelihood[0] == pytest.approx(MCLUST["full"][0], abs=0.005)
    assert np.isnan(fit.log_likelihood[1])
    assert fit.converged.tolist() == fit.mixture.is_valid.tolist() == [True, False]


@pytest.mark.slow
def test_progress_bar(capsys):
    gj.fit_mixture(KEY, IRIS, 3, restarts=1, max_steps=7, tolerance=0, progress=True)
    jax.effects_barrier()
    assert "7/7" in capsys.readouterr().err


def test_bad_input():
    for x, options, message in [
        (IRIS, {"covariance_type": "diag"}, "diagonal"),
        (IRIS[:2], {}, "n ≥ 3"),
        (IRIS[None], {}, "vmap"),
        (IRIS, {"restarts": 0}, "restarts"),
        (
            IRIS,
            {"init": gj.Mixture(gj.Gaussian(IRIS[:2], np.eye(4)), weights=[1, 1])},
            "3 components",
        ),
        (IRIS, {"regularization": -1}, "not negative"),
        (np.where(IRIS == 5, np.nan, IRIS), {}, "Mark missing"),
    ]:
        with pytest.raises(ValueError, match=message):
            gj.fit_mixture(KEY, x, 3, **options)
