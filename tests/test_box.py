"""Box probabilities against SciPy, closed forms, and one-dimensional integrals."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, special, stats

import gaussjax as gj

from .helpers import KEY, assert_close, build, moments, parameters

INF = np.inf


@pytest.fixture(autouse=True, scope="module")
def _quick_compilation():
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


def pair(rho):
    rho = np.asarray(rho)[..., None, None]
    return rho + (1 - rho) * np.eye(2)


def by_scipy(mean, covariance, lower, upper):
    law = stats.multivariate_normal(mean, covariance, allow_singular=True, abseps=3e-5, seed=0)
    return law.cdf(upper, lower_limit=lower)


def normal_mass(lower, upper):
    flip = lower > 0
    ends = special.ndtr(np.where(flip, -lower, upper)), special.ndtr(np.where(flip, -upper, lower))
    return np.maximum(ends[0] - ends[1], 0)


def one_factor(loadings, lower, upper):
    """The probability for unit variances and correlations λᵢλⱼ: independent given a factor."""
    z, spread = np.linspace(-12, 12, 4001)[:, None], np.sqrt(1 - loadings**2)
    masses = normal_mass((lower - loadings * z) / spread, (upper - loadings * z) / spread)
    return integrate.trapezoid(masses.prod(-1) * stats.norm.pdf(z[:, 0]), z[:, 0])


def from_loadings(loadings):
    products = loadings[..., :, None] * loadings[..., None, :]
    covariance = np.where(np.eye(loadings.shape[-1], dtype=bool), 1, products)
    return gj.Gaussian(np.zeros(loadings.shape[-1], np.float32), np.float32(covariance))


def assert_derivatives(function, oracle, h=1e-3, tolerance=2e-5):
    """Both modes, to second order, along a line, against differences of the oracle."""
    far_left, left, middle, right, far_right = (oracle(i * h) for i in range(-2, 3))
    slope = (far_left - 8 * left + 8 * right - far_right) / (12 * h)
    bend = (16 * (left + right) - 30 * middle - far_left - far_right) / (12 * h * h)

    def forward(t):
        return jax.jvp(function, (t,), (jnp.ones_like(t),))[1]

    assert_close(jax.jit(jax.value_and_grad(forward))(0.0), (slope, bend), tolerance)


@pytest.mark.parametrize(
    ("form", "kind"),
    [
        ("moment", "diagonal"),
        ("moment", "singular"),
        ("information", "isotropic"),
        ("information", "outside"),
    ],
)
def test_forms_and_types_broadcast_and_stay_in_float32(form, kind, x64):
    rng = np.random.default_rng(0)
    vector, matrix = parameters(rng, (3,), 2, kind)
    lower, upper = np.float32([[[-1, -INF]], [[-2, -0.5]]]), np.float32([1.5, 1])
    actual = jax.jit(lambda *p: build(form, kind, *p).box_probability(lower, upper))(vector, matrix)
    laws = list(zip(*moments(form, vector, matrix), strict=True))
    assert actual.dtype == jnp.float32
    assert_close(actual, [[by_scipy(*law, low[0], upper) for law in laws] for low in lower], 2e-6)


def test_two_dimensions_at_any_correlation_and_in_any_units():
    rng, size = np.random.default_rng(1), 300
    rho = rng.choice([-1, 1], size) * (1 - 10 ** rng.uniform(-4, 0, size))
    units = 2.0 ** rng.integers(-40, 40, (size, 2))
    lower = np.float32(rng.normal(-1, 1.5, (size, 2)))
    upper = np.float32(lower + 10 ** rng.uniform(-2, 1.5, (size, 2)))
    lower[rng.random((size, 2)) < 0.4] = -INF
    correlation = np.float32(pair(rho))
    covariance = np.float32(correlation * units[:, None] * units[..., None])
    actual = gj.Gaussian([0, 0], covariance).box_probability(*np.float32([lower, upper] * units))
    boxes = zip(np.float64(correlation), lower, upper, strict=True)
    assert_close(actual, [by_scipy([0, 0], *box) for box in boxes], 1e-5)


def test_strong_correlations_of_both_signs():
    rng, dim = np.random.default_rng(10), 10
    rho = np.repeat([0.5, 0.9, 0.99, 0.999], 4)[:, None]
    loadings = np.sqrt(rho) * np.where(rng.random((16, dim)) < np.tile([0, 0.5], 8)[:, None], -1, 1)
    upper = np.float32(np.tile([0, 0.8, 1.5, 3], 4)[:, None] + rng.normal(0, 0.1, (16, dim)))
    lower = np.float32(np.where(rng.random((16, dim)) < 0.7, -INF, upper - 3))
    expected = [one_factor(*box) for box in zip(loadings, lower, upper, strict=True)]
    assert_close(from_loadings(loadings).box_probability(lower, upper), expected, 1e-4)


def test_random_covariances_of_any_rank():
    rng = np.random.default_rng(2)
    root = np.float32(rng.normal(size=(4, 4, 4)) * (np.arange(4) < np.c_[[4, 4, 3, 2]])[:, None])
    lower, upper = np.float32([-3, -INF, -2, -INF]), np.float32([2, 1, 3, 2])
    actual = gj.Gaussian([0] * 4, gj.Singular.from_factor(root)).box_probability(lower, upper)
    # SciPy gets a full rank, which moves no probability by as much as 1e-6.
    covariances = np.float64(root) @ np.float64(root).mT + 1e-7 * np.eye(4)
    assert_close(actual, [by_scipy([0] * 4, c, lower, upper) for c in covariances], 1e-4)


def test_an_orthant_in_fifty_dimensions():
    assert_close(from_loadings(np.full(50, 0.5**0.5)).cdf(np.zeros(50, np.float32)), 1 / 51, 1e-4)


def test_far_tails_keep_their_digits():
    loadings = np.sqrt([0, 0.3, 0.9, 0.99, 0.3])[:, None] * [
        [1, 1],
        [1, 1],
        [1, 1],
        [1, 1],
        [1, -1],
    ]
    expected = np.array([one_factor(row, 6, INF) for row in loadings])
    lower, upper = [[[6, 6]], [[-INF, -INF]]], [[[INF, INF]], [[-6, -6]]]
    ratio = from_loadings(loadings).box_probability(lower, upper) / np.float32(expected[None])
    assert_close(ratio, np.ones((2, 5)), 1e-4)


@pytest.mark.parametrize("kind", ["diagonal", "dense"])
def test_one_dimension_is_exact_also_when_narrow(kind):
    lower = np.float32([-1, 9, -INF, 0.5, -3, 0, -INF])[:, None]
    upper = np.float32([2, INF, -9, 0.5 + 2**-20, -2.99, 0.1, INF])[:, None]
    g = build("moment", kind, np.zeros(1, np.float32), np.ones((1, 1), np.float32))
    expected = normal_mass(np.float64(lower), np.float64(upper))[:, 0]
    assert_close(g.box_probability(lower, upper, num_points=1) / expected, np.ones(7), 1e-5)


def test_a_diagonal_matrix_is_never_made_dense():
    actual = gj.Gaussian.standard(200_000).cdf(np.repeat([1.0, INF], [2, 199_998]))
    assert_close(actual, special.ndtr(1) ** 2, 1e-6)


@pytest.mark.parametrize("kind", ["diagonal", "dense"])
def test_empty_boxes_nan_and_invalid_members(kind):
    lower = np.float32([[-INF, -INF], [1, 1], [INF, 0], [0, 0], [np.nan, 2], [0, 0], [0, 0]])
    upper = np.float32([[INF, INF], [0, 0], [INF, 1], [0, 1], [1, 1], [1, 1], [INF, 1e38]])
    matrix = np.float32(np.eye(2) * np.array([1, 1, 1, 1, 1, -1, 1])[:, None, None])

    def probability(matrix, lower, upper):
        return build("moment", kind, jnp.zeros(2), matrix).box_probability(lower, upper)

    actual, slopes = jax.jit(jax.vmap(jax.value_and_grad(probability, 1)))(matrix, lower, upper)
    np.testing.assert_allclose(actual, [1, 0, 0, 0, np.nan, np.nan, 0.25], rtol=1e-6)
    np.testing.assert_array_equal(np.isnan(slopes).all(-1), np.isnan(actual))
    assert_close(slopes[np.array([0, 1, 6])], [[0, 0], [0, 0], [-stats.norm.pdf(0) / 2] * 2])


def test_bad_arguments_are_named():
    g = gj.Gaussian(np.zeros((3, 2)), pair(0.3))
    with pytest.raises(ValueError, match=r"x must have shape \(..., 2\)"):
        g.cdf([0.0])
    with pytest.raises(ValueError, match=r"lower must have shape \(..., 2\)"):
        g.box_probability(0.0, [1, 1])
    with pytest.raises(ValueError, match="lower has .4, 1., upper has .5, 1."):
        g.box_probability(np.zeros((4, 1, 2)), np.ones((5, 1, 2)))
    for num_points in (0, 2.5, 2**40):
        with pytest.raises(ValueError, match="num_points must be"):
            g.cdf([0, 0], num_points=num_points)


def test_keys_give_unbiased_estimates():
    g = from_loadings(np.full(2, 0.5**0.5))
    draws = jax.vmap(lambda key: g.cdf([0, 0], key=key, num_points=7))(jax.random.split(KEY, 4001))
    assert 1e-3 < draws.std() < 0.03
    assert abs(draws.mean() - 1 / 3) < 4 * draws.std() / len(draws) ** 0.5


def test_memory_does_not_grow_with_points_times_boxes():
    g, x = from_loadings(np.full(2, 0.5)), jax.ShapeDtypeStruct((100_000, 2), jnp.float32)
    program = jax.jit(jax.vmap(g.cdf)).lower(x).compile()
    assert program.memory_analysis().temp_size_in_bytes < 20e6
    assert "callback" not in program.as_text()


def test_singular_covariances():
    half = 0.5**0.5
    cases = [
        # One variable three times over; constants inside, on a limit and outside.
        ([[1, 0], [-2, 0], [3, 0]], [1, 1, 6], normal_mass(-0.5, 1.0)),
        ([[1, 0], [0, 0], [0.6, 0.8]], [0, 1, 0], 0.25 + np.arcsin(0.6) / (2 * np.pi)),
        ([[1, 0], [0, 0], [0, 1]], [0, 0, 0], 0.25),
        ([[1, 0], [0, 0], [0, 1]], [0, -1e-9, 0], 0),
        ([[0, 0], [0, 0], [0, 0]], [0, 1, INF], 1),
        # A copy beside a third variable, a wedge, and a quadrant that loses its corner.
        ([[1, 0], [0.6, 0.8], [1, 0]], [2, 0, 0], 0.25 + np.arcsin(0.6) / (2 * np.pi)),
        ([[1, 0], [0, 1], [half, -half]], [0, 0, 0], 0.125),
        ([[1, 0], [0, 1], [half, half]], [1, 1, 0], 0.5 - special.ndtr(-1) ** 2),
    ]
    root, upper, expected = (np.float32(column) for column in zip(*cases, strict=True))
    g = gj.Gaussian([0, 0, 0], root @ root.mT, allow_singular=True)
    assert_close(g.cdf(upper), expected, 1e-5)


@pytest.mark.parametrize("kind", ["dense", "diagonal"])
def test_derivatives_at_the_identity_with_infinite_limits(kind, x64):
    change = np.array([[0.3, 0.2], [0.2, -0.4]]) * (np.eye(2) if kind == "diagonal" else 1)

    def line(t):
        lower, upper = np.array([-INF, -0.7]) + 0.5 * t, np.array([0.0, INF]) - 0.2 * t
        return t * np.array([0.3, -0.6]), np.eye(2) + t * change, lower, upper

    def probability(t):
        mean, covariance, lower, upper = line(t)
        return build("moment", kind, mean, covariance).box_probability(lower, upper)

    assert_derivatives(probability, lambda t: by_scipy(*line(t)))


def test_the_gradient_of_an_orthant():
    def probability(rho):
        matrix = jnp.zeros((3, 3)).at[np.triu_indices(3, 1)].set(rho)
        return gj.Gaussian(jnp.zeros(3), jnp.eye(3) + matrix + matrix.T).cdf(jnp.zeros(3))

    # The probability is ⅛ + Σ arcsin(ρᵢⱼ) / 4π.
    rho = np.float32([0.9, -0.3, -0.5])
    assert_close(jax.jit(jax.grad(probability))(rho), 1 / (4 * np.pi * np.sqrt(1 - rho**2)))


@pytest.mark.slow
def test_derivatives_at_fixed_rank(x64):
    # The first two rows start parallel and turn apart; the last two cross inside the box.
    root = np.array([[1, 0], [-2, 0], [0.6, 0.8], [-0.5, 1]])
    turn, upper = np.random.default_rng(3).normal(size=(4, 2)), np.array([1, 1.4, 0.7, 0.5])

    def probability(t):
        return gj.Gaussian(np.zeros(4), gj.Singular.from_factor(root + t * turn)).cdf(upper + t)

    def polygon(t):
        # Along each ray from the origin, which is inside, the mass is 1 − exp(−r²/2).
        angle = np.linspace(0, 2 * np.pi, 400_000, endpoint=False)
        nearness = (root + t * turn) @ [np.cos(angle), np.sin(angle)] / (upper + t)[:, None]
        return np.mean(-np.expm1(-0.5 / np.maximum(nearness.max(0), 1e-9) ** 2))

    assert_derivatives(probability, polygon, h=4e-3, tolerance=1e-4)


def test_coincident_faces_count_once():
    g = gj.Gaussian([0, 0], [[1, 3], [3, 9]], allow_singular=True)
    slope = jax.jit(jax.grad(lambda t: g.cdf(t * jnp.array([1.0, 3.0]))))(0.7)
    assert_close(slope, stats.norm.pdf(0.7))
