"""Ordinary inputs on which Gaussian libraries are known to fail. All are float32."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gaussjax as gj

from .helpers import FORMS, KEY, assert_close, build, from_moments, law, moments, parameters
from .operations import kl


@pytest.mark.parametrize("form", FORMS)
def test_batch_as_long_as_the_event(form):
    g = from_moments(form, np.zeros(2), [np.eye(2), 4 * np.eye(2)])
    assert_close(g.log_prob(np.zeros(2)), [-1.8379, -3.2242])


@pytest.mark.parametrize("form", FORMS)
def test_factor_is_not_transposed(form):
    draws = from_moments(form, [0, 0], [[1, 0.9], [0.9, 1]]).sample(KEY, 50_000)
    assert_close(np.cov(draws.T), [[1, 0.9], [0.9, 1]], 0.03)


def test_integers():
    assert_close(gj.Gaussian.diagonal([3], stddev=0.25).log_prob([3]), 0.4674, 1e-4)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("allow_singular", [False, True])
def test_units_in_float64(allow_singular):
    g = gj.Gaussian([0, 0], np.diag([1e-8, 1e4]), allow_singular=allow_singular)
    assert_close(g.log_prob([0, 0]), 2.7673)


@pytest.mark.parametrize("members", [(), (70,)])
@pytest.mark.parametrize("how", [*FORMS, "singular"])
@pytest.mark.sampled(every=3)
def test_units_in_float32(how, members):
    stddev, correlation = np.array([1e-10, 1, 1e10]), (np.eye(3) + 1) / 2
    covariance = np.broadcast_to(correlation * np.outer(stddev, stddev), (*members, 3, 3))
    if how == "information":
        precision = np.linalg.inv(correlation) / np.outer(stddev, stddev)
        g = gj.InformationGaussian([0, 0, 0], np.broadcast_to(precision, covariance.shape))
    else:
        g = gj.Gaussian([0, 0, 0], covariance, allow_singular=how == "singular")
    assert_close(g.log_prob(stddev * [1, -1, 0.5]), np.full(members, -4.59774))
    assert_close(g.correlation, np.broadcast_to(correlation, covariance.shape))
    assert_close(
        np.asarray(g.condition(2, 0).stddev) / stddev[:2], np.full((*members, 2), 0.75**0.5)
    )


def test_given_factor_keeps_its_digits():
    g = gj.Gaussian.from_cholesky([0, 0], [[1, 0], [1, 1e-5]])
    assert_close(g.log_prob([0, 0]), 9.6750)
    assert_close(g.condition(0, 1).stddev * 1e5, [1])
    assert_close(g.affine([[1, 0], [0, 1]]).entropy(), 1 - 9.6750)


@pytest.mark.parametrize("members", [5, 70])
@pytest.mark.parametrize("dim", [3, 12])
def test_kl_of_near_neighbours(dim, members):
    rng = np.random.default_rng(dim)
    mean, covariance = parameters(rng, (members,), dim)
    factor = np.linalg.cholesky(covariance)
    near = [np.float32(x + 1e-4 * rng.normal(size=x.shape) * (x != 0)) for x in (mean, factor)]
    pairs = [(np.float64(m), np.float64(f) @ np.float64(f).mT) for m, f in ((mean, factor), near)]
    oracle = [kl(*member) for member in zip(*pairs[0], *pairs[1], strict=True)]
    p, q = gj.Gaussian.from_cholesky(mean, factor), gj.Gaussian.from_cholesky(*near)
    np.testing.assert_allclose(gj.kl_divergence(p, q), oracle, rtol=1e-3)
    assert not gj.kl_divergence(p, p).any()


def test_kl_of_near_diagonal_neighbours():
    stddev = np.float32([1.0001, 0.9999])
    oracle = kl(np.zeros(2), np.diag(np.float64(stddev) ** 2), np.zeros(2), np.eye(2))
    p, q = gj.Gaussian.diagonal([0, 0], stddev=stddev), gj.Gaussian.standard(2)
    for a, b in [(p, q), (p.to_dense(), q), (p, q.to_dense()), (p.to_information(), q.to_dense())]:
        np.testing.assert_allclose(gj.kl_divergence(a, b), oracle, rtol=1e-3)


@pytest.mark.parametrize("kind", ["diagonal", "dense", "outside"])
@pytest.mark.parametrize("form", FORMS)
def test_infinite_and_nan_points(form, kind):
    g = build(form, kind, *parameters(np.random.default_rng(0), (), 3, kind))
    x = [[np.inf, 0, 0], [np.inf, -np.inf, 0], [1e30, 1e30, 0], [np.nan, np.inf, 0]]
    np.testing.assert_array_equal(g.log_prob(x), [-np.inf, -np.inf, -np.inf, np.nan])


@pytest.mark.parametrize("kind", ["diagonal", "dense"])
def test_zero_weight_removes_an_invalid_expert(kind):
    held = parameters(np.random.default_rng(1), (), 2, kind)

    def run(good, bad):
        experts = build("moment", kind, *good), build("moment", kind, *bad)
        return gj.product(*experts, weights=[[1, 0], [1, 1]])

    bad = jax.tree.map(lambda x: x * np.nan, held)
    result, log_normalizer = jax.jit(run)(held, bad)
    assert result.is_valid.tolist() == [True, False]
    assert_close((*law(result[0]), log_normalizer[0]), (*moments("moment", *held), 0))
    assert np.isnan(log_normalizer[1])

    def mean(good, bad):
        experts = build("moment", kind, *good), build("moment", kind, *bad)
        return gj.product(*experts, weights=[1, 0]).gaussian.mean.sum()

    assert_close(jax.jit(jax.grad(mean))(held, bad)[0], [1, 1])


def test_product_with_a_vague_expert_and_at_a_tiny_scale():
    vague = gj.product(gj.Gaussian([0], [[1e8]]), gj.Gaussian([1], [[0.01]])).gaussian
    np.testing.assert_allclose(vague.variance, [0.01], rtol=1e-5)
    tiny = gj.product(gj.Gaussian([0], [[1e-10]]), gj.Gaussian([1e-5], [[1e-10]])).gaussian
    np.testing.assert_allclose([tiny.mean, tiny.variance], [[5e-6], [5e-11]], rtol=1e-5)


def temporary_bytes(function, *shapes):
    # A GPU's figure would include the workspace that its libraries reserve.
    cpu = jax.sharding.make_single_device_sharding(jax.devices("cpu")[0])
    arguments = [jax.ShapeDtypeStruct(shape, jnp.float32, sharding=cpu) for shape in shapes]
    return jax.jit(function).lower(*arguments).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_shared_matrix_is_not_copied(form, mapped):
    def score(vectors, matrix, x):
        return build(form, "dense", vectors, matrix).log_prob(x)

    function = jax.vmap(score, (0, None, None)) if mapped else score
    used = temporary_bytes(function, (200, 512), (512, 512), (64, 1, 512))
    assert used < 3 * (4 * 64 * 200 * 512)


def test_diagonal_never_builds_a_square():
    def run(mean, variance):
        g = gj.Gaussian.diagonal(mean, variance=variance)
        half = g.to_information().condition(slice(None, None, 2), mean[::2]).marginal(slice(9))
        both = gj.product(g, g.convolve(g)).gaussian
        return half.sample(KEY), gj.kl_divergence(both, gj.Gaussian.standard(g.dim)), g.entropy()

    assert temporary_bytes(run, (100_000,), (100_000,)) < 30 * 4 * 100_000


@pytest.mark.parametrize("dim", [4, 3, 8, 29])
@pytest.mark.sampled(every=4)
def test_states_that_die_away_leave_the_others_alone(dim):
    transition, noise = np.eye(dim), np.diag([0] * (dim - 1) + [0.01])
    transition[:2, :2] = [[0.8, 0.4], [-0.4, 0.8]]
    covariance, expected = np.eye(dim), []
    for _ in range(600):
        cross = covariance.sum(0)
        covariance = covariance - np.outer(cross, cross) / (cross.sum() + 1)
        expected.append(covariance.diagonal()[2:])
        covariance = transition @ covariance @ transition.T + noise
    step = gj.LinearGaussian(transition, None, gj.Singular(noise))
    sensor = gj.LinearGaussian(np.ones((1, dim)), None, [[1]])
    states, _ = gj.kalman.filter(gj.Gaussian.standard(dim), step, sensor, np.zeros((600, 1)))
    np.testing.assert_allclose(states.variance[:, 2:], expected, rtol=1e-4)


@pytest.mark.parametrize(("members", "dim"), [(1, 20), (1, 3), (1, 6), (70, 5), (1, 29)])
@pytest.mark.sampled(every=5)
def test_correlated_coordinates_at_the_least_scale(members, dim):
    factor = np.linalg.cholesky(0.999 + 0.001 * np.eye(dim))
    entropy = np.linalg.slogdet(2 * np.pi * np.e * 1e-36 * factor @ factor.T)[1] / 2
    origin, factors = np.zeros(dim), np.broadcast_to(factor, (members, dim, dim))
    turned = gj.Gaussian.from_cholesky(origin, 1e-18 * factors).marginal(slice(None, None, -1))
    mapped = gj.Gaussian.from_cholesky(origin, 1e-18 * np.eye(dim)).affine(factors)
    np.testing.assert_allclose([turned.entropy(), mapped.entropy()], entropy, rtol=1e-5)
