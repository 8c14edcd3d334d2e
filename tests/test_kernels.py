"""Sizes on both sides of every threshold in the tuning table."""

import jax
import numpy as np
import pytest
from scipy import linalg

import gaussjax as gj
from gaussjax._linalg.tuning import CPU

from .differences import check_derivatives
from .helpers import FORMS, KEY, assert_close, build, moments, parameters, positive_definite
from .operations import OPERATIONS, expected, log_prob


def around(threshold):
    return threshold, threshold + 1


MANY = max(CPU.unrolled_members, CPU.swept_members)
# A batch that the threads cannot share evenly.
RAGGED = (CPU.threaded_members // CPU.even_multiple + 1) * CPU.even_multiple + 1
SIZES = [
    (1, 1),
    *((3, dim) for dim in (*around(CPU.always_unrolled_dim), *around(CPU.lone_dim))),
    *((members, dim) for members in (1, 3) for dim in around(CPU.always_swept_dim)),
    *((members, 4) for members in around(CPU.unrolled_members - 1)),
    *((MANY, dim) for dim in around(CPU.unrolled_dim)),
    *((members, CPU.always_swept_dim + 1) for members in around(CPU.swept_members - 1)),
    *((MANY, dim) for dim in (*around(CPU.cubic_dim), *around(CPU.swept_dim))),
    *((MANY, dim) for dim in around(CPU.unrolled_tangent_dim)),
    *((RAGGED, dim) for dim in around(int(CPU.gathered_dim) - 1)),
    *((members, 3) for members in (CPU.threaded_members - 1, *around(RAGGED - 1))),
    *((1, dim) for dim in around(int(CPU.blocked_dim) - 1)),
    (2, 421),
    *((members, 9) for members in around(CPU.light_members - 1)),
    *(
        pytest.param(CPU.light_members, dim, marks=pytest.mark.slow)
        for dim in around(CPU.light_dim)
    ),
]


@pytest.mark.parametrize(("members", "dim"), SIZES)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.sampled(every=7)
def test_values(form, members, dim):
    rng = np.random.default_rng(dim)
    p, q = (parameters(rng, (members,), dim) for _ in range(2))
    x = rng.normal(size=(members, dim)).astype(np.float32)
    names = ["log_prob", "kl_divergence", "natural", *(["condition"] if dim > 2 else [])]

    def run(p, q, x):
        g, h = build(form, "dense", *p), build(form, "dense", *q)
        return [OPERATIONS[name][0](g, h, x) for name in names]

    for name, result in zip(names, jax.jit(jax.vmap(run))(p, q, x), strict=True):
        assert_close(result, expected(name, *moments(form, *p), *moments(form, *q), x))


@pytest.mark.parametrize(("members", "dim"), SIZES)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.sampled(every=9)
def test_gradient_of_log_prob(form, members, dim):
    rng = np.random.default_rng(dim)
    vector, matrix = parameters(rng, (members,), dim)
    # The shared point's gradient is a sum over all members.
    x, weights = np.float32(rng.normal(size=dim)), np.float32(rng.uniform(1, 2, members))

    def total(vector, matrix, x):
        return build(form, "dense", vector, matrix).log_prob(x) @ weights

    def outer(a):
        return a[..., :, None] * a[..., None, :]

    mean, covariance = moments(form, vector, matrix)
    pull = np.linalg.solve(covariance, (x - mean)[..., None])[..., 0]
    if form == "moment":
        for_vector, for_matrix = pull, (outer(pull) - np.linalg.inv(covariance)) / 2
    else:
        for_vector, for_matrix = x - mean, (covariance + outer(mean) - outer(x)) / 2
    oracle = for_vector * weights[:, None], for_matrix * weights[:, None, None], -weights @ pull
    assert_close(jax.jit(jax.grad(total, (0, 1, 2)))(vector, matrix, x), oracle)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(("members", "dim"), [(RAGGED, 3), (MANY, 19), (1, 311)])
@pytest.mark.slow
def test_second_derivatives(members, dim):
    def run(mean, covariance, x):
        g = gj.Gaussian(mean, covariance)
        return g.log_prob(x), g.colorize(x)

    rng = np.random.default_rng(dim)
    check_derivatives(run, *parameters(rng, (members,), dim), rng.normal(size=dim))


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(("members", "dim"), [(RAGGED, 4), (MANY, 13)])
@pytest.mark.parametrize("name", ["kl_divergence", "condition"])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.sampled(every=8)
def test_derivatives_of_the_algebra(form, name, members, dim):
    def run(m, c, m2, c2):
        return OPERATIONS[name][0](build(form, "dense", m, c), build(form, "dense", m2, c2), m2)

    rng = np.random.default_rng(dim)
    p, q = parameters(rng, (members,), dim), parameters(rng, (), dim)
    check_derivatives(run, *p, *q, second_order=False)


@pytest.mark.parametrize("points", around(CPU.inverted_points_per_dim * 12 - 1))
@pytest.mark.parametrize("form", FORMS)
def test_many_points(form, points):
    rng = np.random.default_rng(points)
    held, x = parameters(rng, (3,), 12), np.float32(rng.normal(size=(points, 1, 12)))
    oracle = [log_prob(*member, x) for member in zip(*moments(form, *held), strict=True)]
    assert_close(build(form, "dense", *held).log_prob(x), np.transpose(oracle))


@pytest.mark.parametrize(
    ("members", "points", "dim"),
    [(500, 1, 6), (200, 1, 20), (3, 500, 40), (1, 20, 320), (CPU.light_members, 1, 11)],
)
@pytest.mark.parametrize("condition", [1e6, 1e3])
@pytest.mark.sampled(every=4)
def test_ill_conditioned_error_is_like_lapack(members, points, dim, condition):
    rng = np.random.default_rng(dim)
    covariance = np.float32(positive_definite(rng, (members,), dim, condition=condition))
    x = np.float32(rng.normal(size=(members, points, dim)))

    def lapack(dtype):
        factors = [linalg.cholesky(c, lower=True) for c in covariance.astype(dtype)]
        pairs = zip(factors, x.astype(dtype), strict=True)
        return np.array(
            [(linalg.solve_triangular(f, b.T, lower=True) ** 2).sum(0) for f, b in pairs]
        )

    def error(squares):
        return np.sqrt(np.mean((squares / lapack(np.float64) - 1) ** 2))

    ours = gj.Gaussian(np.zeros(dim, np.float32), covariance[:, None]).mahalanobis_squared(x)
    assert error(np.asarray(ours)) < 4 * error(lapack(np.float32))


@pytest.mark.parametrize(
    ("members", "dim"), [(5, 2), (5, 5), (MANY, 5), (MANY, 17), (5, 305), (CPU.light_members, 9)]
)
@pytest.mark.sampled(every=2)
def test_bad_members_are_nan_on_every_path(members, dim):
    rng = np.random.default_rng(dim)
    mean, covariance = parameters(rng, (members,), dim)
    clean = gj.Gaussian(mean, covariance).log_prob(mean + 1)
    covariance[0, -1, -1] *= -1
    covariance[1, 0, -1] += 0.5
    covariance[2, 0, -1] = np.nan
    thin = rng.normal(size=(dim, dim - 1))
    covariance[3] = thin @ thin.T
    g = jax.jit(gj.Gaussian)(mean, covariance)
    assert g.is_valid.tolist() == [False] * 4 + [True] * (members - 4)
    assert np.isnan(g.log_prob(mean + 1)[:4]).all()
    assert_close(g.log_prob(mean + 1)[4:], clean[4:], 1e-6)


@pytest.mark.parametrize("dim", around(int(CPU.paired_dim) - 1))
def test_a_lone_vector(dim):
    vector, matrix = parameters(np.random.default_rng(dim), (), dim)
    g = build("information", "dense", vector, matrix)
    assert_close(g.log_prob(vector), log_prob(*moments("information", vector, matrix), vector))


@pytest.mark.parametrize("dim", around(CPU.chunked_rows - 1))
def test_a_long_thin_factor(dim):
    factor = np.float32(np.random.default_rng(dim).normal(size=(dim, 5)))

    def entropy(factor):
        return gj.Gaussian(jax.numpy.zeros(dim), gj.LowRank(diagonal=1, factor=factor)).entropy()

    value, gradient = jax.jit(jax.value_and_grad(entropy))(factor)
    capacitance = np.eye(5) + np.float64(factor).T @ factor
    assert_close(
        value, (dim * np.log(2 * np.pi * np.e) + np.linalg.slogdet(capacitance)[1]) / 2, 1e-6
    )
    assert_close(dim * gradient, dim * factor @ np.linalg.inv(capacitance))


def test_a_ragged_draw_has_the_numbers_of_jax(monkeypatch):
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    draws = gj.Gaussian.standard(1).sample(KEY, RAGGED)
    assert_close(draws, jax.random.normal(KEY, (RAGGED, 1)), 1e-6)
