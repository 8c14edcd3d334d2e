import jax
import numpy as np
import pytest
from scipy import stats

import gaussjax as gj

from .differences import check_derivatives
from .helpers import KEY, assert_close, law
from .operations import condition, kl, marginal


def on_plane(mean, factor):
    return gj.Gaussian(mean, gj.Singular.from_factor(factor))


def test_density_on_and_off_the_support():
    g = gj.Gaussian([0, 0], [[1, 2], [2, 4]], allow_singular=True)
    assert_close(g.log_prob([[1, 2], [2, -1], [1, 2.01], [np.inf, 0]]), [-2.2237] + [-np.inf] * 3)
    assert np.isnan(g.log_prob([1, np.nan]))
    assert_close(g.cholesky, [[1, 0], [2, 0]])
    assert_close(g.confidence_radius(0.95), stats.norm.ppf(0.975))


def test_zero_variance():
    g = gj.Gaussian([5, 0, 0], np.diag([0, 1, 9]), allow_singular=True)
    assert (g.sample(KEY, 100)[:, 0] == 5).all()
    assert_close(g.log_prob([[5, 0, 0], [5.001, 0, 0]]), [-np.log(6 * np.pi), -np.inf])
    assert_close(g.marginal(0).log_prob([5]), 0)


def test_smooth_kernel():
    t = np.linspace(0, 1, 60)
    covariance = np.exp(-2 * (t - t[:, None]) ** 2)
    with pytest.raises(ValueError, match="allow_singular"):
        gj.Gaussian(np.zeros(60), covariance)
    g = gj.Gaussian(np.zeros(60), covariance, allow_singular=True)
    assert_close(g.covariance, covariance)
    assert np.isfinite(g.log_prob(g.sample(KEY, 1000))).all()


@pytest.mark.parametrize(("dim", "rank"), [(3, 2), (6, 3), (40, 25)])
@pytest.mark.parametrize("given_as", ["entries", "factor", "affine"])
@pytest.mark.sampled(every=9)
def test_against_scipy(given_as, dim, rank):
    rng = np.random.default_rng(dim)
    mean, factor = 10 * rng.normal(size=dim), rng.normal(size=(dim, rank))
    covariance = factor @ factor.T
    g = {
        "entries": lambda: gj.Gaussian(mean, covariance, allow_singular=True),
        "factor": lambda: on_plane(mean, factor),
        "affine": lambda: gj.Gaussian.standard(rank).affine(factor, mean),
    }[given_as]()
    oracle = stats.multivariate_normal(mean, covariance, allow_singular=True)
    x = mean + rng.normal(size=(20, rank)) @ factor.T
    assert g.matrix.rank == rank
    assert_close((g.log_prob(x), g.entropy()), (oracle.logpdf(x), oracle.entropy()), 1e-4)
    assert_close(g.cholesky @ g.cholesky.T, covariance)
    draws, density = g.sample_and_log_prob(KEY, 500)
    assert_close(g.log_prob(draws), density, 1e-4)
    assert_close(law(g.marginal([2, 0])), marginal(mean, covariance, [2, 0]))
    conditional = g.condition([1], x[0, [1]])
    assert conditional.matrix.rank == rank - 1
    assert_close(law(conditional), condition(mean, covariance, [1], x[0, [1]]))


def test_conditioning_on_dependent_coordinates():
    g = on_plane([0, 0, 0, 0], [[1, 0], [0.1, 0], [1, 1], [3, 0]])
    result = g.condition([0, 1], [1, 0.1])
    assert_close(law(result), ([1, 3], [[1, 0], [0, 0]]))
    assert result.variance[1] == 0
    with pytest.raises(ValueError, match="off the support"):
        g.condition([0, 1], [1, 1])


def test_members_have_their_own_ranks():
    g = gj.Gaussian([0, 0], [np.zeros((2, 2)), np.ones((2, 2)), np.eye(2)], allow_singular=True)
    assert g.matrix.rank.tolist() == [0, 1, 2]
    assert_close(g.log_prob([0, 0]), [0, -np.log(4 * np.pi) / 2, -np.log(2 * np.pi)])
    assert jax.jit(lambda g: g.to_information())(g).is_valid.tolist() == [False, False, True]
    for needs_precision in (lambda: g.precision, g.to_information, lambda: gj.product(g, g)):
        with pytest.raises(ValueError, match=r"member \[0\] and 1 more: .* no precision"):
            needs_precision()


@pytest.mark.slow
def test_kl_needs_the_same_support():
    plane = np.array([[1, 0], [0, 1], [1, 2]])
    factor = np.array([[2, 0], [1, 0.5]])
    p, q = on_plane(plane @ [1, -1], plane @ factor), on_plane([0, 0, 0], plane)
    oracle = kl(np.array([1, -1]), factor @ factor.T, np.zeros(2), np.eye(2))
    assert_close(gj.kl_divergence(p, q), oracle)
    others = [
        on_plane([0, 0, 1], plane),
        on_plane([0, 0, 0], plane[::-1]),
        on_plane([0, 0, 0], plane[:, :1]),
        gj.Gaussian.standard(3),
    ]
    for other in others:
        assert gj.kl_divergence(q, other) == gj.kl_divergence(other, q) == np.inf


def test_tiny_noise_restores_rank():
    g = on_plane([0, 0], [[1], [1]]).convolve(gj.Gaussian.diagonal([0, 0], stddev=1e-9))
    assert g.matrix.rank == 2
    assert np.isfinite(g.entropy())


@pytest.mark.parametrize("dim", [2, 5, 30])
@pytest.mark.sampled(every=3)
def test_affine_does_not_pass_on_rounding_error(dim):
    rng = np.random.default_rng(dim)
    matrix = rng.normal(size=(200, dim, dim - 1)) @ rng.normal(size=(200, dim - 1, dim))
    g = gj.Gaussian.from_cholesky(np.zeros(dim), np.eye(dim) + np.tri(dim) / dim)
    assert not jax.jit(g.affine)(matrix).is_valid.any()
    with pytest.raises(ValueError, match="allow_singular"):
        g.affine(matrix[0])
    assert (g.affine(matrix, allow_singular=True).matrix.rank == dim - 1).all()


def test_rtol_truncates():
    assert gj.Singular([[1, 0.999], [0.999, 1]]).rank == 2
    assert gj.Singular([[1, 0.999], [0.999, 1]], rtol=1e-2).rank == 1


@pytest.mark.parametrize("matrix", [[[1, 3], [3, 1]], [[0, 1], [1, 1]], [[-1, 0], [0, 1]]])
def test_indefinite_is_still_refused(matrix):
    with pytest.raises(ValueError, match="not positive semidefinite"):
        gj.Singular(matrix)
    assert not jax.jit(gj.Singular)(np.float32(matrix)).is_valid


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("given_as", ["entries", "factor"])
@pytest.mark.slow
def test_derivatives_at_a_fixed_rank(given_as):
    def run(mean, factor, z):
        entries = given_as == "entries"
        matrix = gj.Singular(factor @ factor.T) if entries else gj.Singular.from_factor(factor)
        g = gj.Gaussian(mean, matrix)
        return g.log_prob(mean + factor @ z), g.sample(KEY), law(g.condition(2, z[0]))

    rng = np.random.default_rng(0)
    check_derivatives(run, np.ones(4), rng.normal(size=(4, 2)), rng.normal(size=2))


@pytest.mark.slow
def test_a_small_pivot_adds_no_rank_to_a_conditional():
    factor = np.float32([[2, -5, 5], [4, -3, -5], [9, -8, -9], [3, 9, -3], [5, -7, 4]])
    g = gj.Gaussian(np.zeros(5), gj.Singular.from_factor(np.tile(factor, (400, 1, 1))))
    rest = g.condition([0, 1, 2], [12, 2, 8])
    assert not rest.matrix.rank.any()
    assert_close(rest.mean, np.tile([-9, 16], (400, 1)), 1e-4)


def test_a_determined_coordinate_stays_on_its_support():
    g = gj.Gaussian([0, 0, 0], gj.Singular.from_factor([[1, 0], [0, 1], [1, 1]]))

    @jax.jit
    def scores(x):
        return (
            g.condition([1, 2], x[:, 1:]).log_prob(x[:, :1]),
            g.impute(x, [False, True, True]).log_prob(x),
            g.leave_one_out(x).log_prob(x).sum(-1),
        )

    x = g.sample(KEY, 50)
    assert_close(scores(x), (np.zeros(50),) * 3)
    assert np.isneginf(scores(x + np.float32([[0.01, 0, 0]]))).all()


def test_repeating_an_exact_observation_changes_nothing():
    factor = [[-8, -6, 3], [-2, -7, -7], [-8, 8, 3], [8, -5, -2], [0, 6, 5]]
    exact = gj.Singular(np.zeros((2, 2)))
    sensor = gj.LinearGaussian([[0, 0, -3, -3, 0], [-1, -3, -3, -1, -3]], None, exact)
    once, _ = sensor.update(gj.Gaussian(np.zeros(5), gj.Singular.from_factor(factor)), [6, 6])
    twice, log_evidence = sensor.update(once, [6, 6])
    assert_close((twice.mean, twice.covariance, log_evidence), (once.mean, once.covariance, 0))
