"""Batches of middling matrices, which a CPU sweeps with the members along the last axis."""

import jax
import numpy as np
import pytest
from scipy import linalg

import gaussjax as gj
from gaussjax._linalg.tuning import CPU

from .differences import check_derivatives
from .helpers import FORMS, assert_close, build, moments, parameters, positive_definite
from .operations import OPERATIONS, expected, log_prob

MEMBERS = CPU.swept_members + 1


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize(("form", "dim"), [("moment", 10), ("information", 13)])
@pytest.mark.sampled(every=17)
def test_every_operation(form, dim, name):
    rng = np.random.default_rng(dim)
    p, q = (parameters(rng, (MEMBERS,), dim) for _ in range(2))
    x = np.float32(rng.normal(size=(MEMBERS, dim)))

    def run(p, q, x):
        return OPERATIONS[name][0](build(form, "dense", *p), build(form, "dense", *q), x)

    assert_close(jax.jit(run)(p, q, x), expected(name, *moments(form, *p), *moments(form, *q), x))


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    "name", ["marginal", "convolve", "bayes", "product", "masked", "natural", "wasserstein"]
)
@pytest.mark.slow
def test_derivatives(name):
    def run(m, c, m2, c2):
        return OPERATIONS[name][0](gj.Gaussian(m, c), gj.Gaussian(m2, c2), m2)

    rng = np.random.default_rng(0)
    p, q = (parameters(rng, (MEMBERS,), 9) for _ in range(2))
    check_derivatives(run, *p, *q, second_order=name == "marginal")


@pytest.mark.parametrize(
    ("means", "matrices", "points"),
    [
        ((7, 1, 9), (7, 1, 9), (1, 3, 1)),
        ((1, 1, 9), (7, 1, 9), (7, 2, 1)),
        ((1, MEMBERS), (1, MEMBERS), (CPU.swept_points + 1, 1)),
    ],
)
def test_shared_axes_with_gradients(means, matrices, points):
    rng = np.random.default_rng(1)
    mean, x = (np.float32(rng.normal(size=(*shape, 10))) for shape in (means, points))
    covariance = parameters(rng, matrices, 10)[1]

    def total(mean, x):
        scores = gj.Gaussian(mean, covariance).log_prob(x)
        return scores.sum(), scores

    (for_mean, for_x), scores = jax.jit(jax.grad(total, (0, 1), has_aux=True))(mean, x)
    pull = np.linalg.solve(np.float64(covariance), (x - mean)[..., None])[..., 0]
    log_det = np.linalg.slogdet(2 * np.pi * np.float64(covariance))[1]

    def summed(shape):
        return pull.sum(tuple(i for i, n in enumerate(shape) if n == 1), keepdims=True)

    assert_close(scores, -((pull * (x - mean)).sum(-1) + log_det) / 2)
    assert_close((for_mean, for_x), (summed(means), -summed(points)))


@pytest.mark.parametrize("batch", [(10_501,), (3, 3_503)])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.sampled(every=4)
def test_a_batch_in_chunks(form, batch):
    vector, matrix = parameters(np.random.default_rng(2), batch, 20)
    assert matrix.size > CPU.unchunked_entries
    matrix[..., -2, 0, 0] = -1
    scores = np.array(jax.jit(lambda *p: build(form, "dense", *p).log_prob(p[0]))(vector, matrix))
    assert np.argwhere(np.isnan(scores))[:, -1].tolist() == [batch[-1] - 2] * (
        scores.size // batch[-1]
    )
    for index in [0, 1, 63, 64, 143, 144, 145, 1_777, -70, -3, -1]:
        member = (*[-1] * (len(batch) - 1), index)
        oracle = log_prob(*moments(form, vector[member], matrix[member]), vector[member])
        assert_close(scores[member], oracle)


@pytest.mark.slow
def test_a_gradient_in_chunks():
    mean, covariance = parameters(np.random.default_rng(2), (10_501,), 20)

    def total(covariance, shared):
        return gj.Gaussian(shared, covariance).log_prob(mean).sum()

    found = jax.jit(jax.grad(total, (0, 1)))(covariance, np.ones(20, np.float32))
    precision = np.linalg.inv(np.float64(covariance))
    pull = np.matvec(precision, mean - 1)
    assert_close(found, ((pull[:, None] * pull[..., None] - precision) / 2, pull.sum(0)))


@pytest.mark.parametrize(("members", "dim"), [(MEMBERS, 11), (CPU.threaded_members + 1, 3)])
@pytest.mark.sampled(every=2)
def test_the_gradient_of_a_sum_with_shared_noise(members, dim):
    rng = np.random.default_rng(dim)
    mean, covariance = parameters(rng, (members,), dim)
    variance = np.float32(rng.uniform(1, 2, dim))

    def total(covariance, variance):
        noise = gj.Gaussian.diagonal(mean[0], variance=variance)
        return gj.Gaussian(mean, covariance).convolve(noise).entropy().sum()

    slopes = np.linalg.inv(np.float64(covariance) + np.diag(variance)) / 2
    found = jax.jit(jax.grad(total, (0, 1)))(covariance, variance)
    assert_close(found, (slopes, slopes.sum(0).diagonal()))


@pytest.mark.parametrize(("members", "dim"), [(MEMBERS, 11), (CPU.unrolled_members, 3), (6, 70)])
def test_each_flaw_of_a_factor_marks_its_member(members, dim):
    factor = np.linalg.cholesky(parameters(np.random.default_rng(dim), (members,), dim)[1])
    factor[0, 0, -1], factor[1, -1, 0], factor[2, -1, 0], factor[3, 1, 1] = 1e-30, np.inf, np.nan, 0
    g = jax.jit(gj.Gaussian.from_cholesky)(np.zeros(dim, np.float32), factor)
    assert np.isnan(g.matrix.log_determinant()).tolist() == [True] * 4 + [False] * (members - 4)


@pytest.mark.parametrize("batch", [(), (MEMBERS,)])
@pytest.mark.sampled(every=2)
def test_a_thin_direction_survives_reordering(batch):
    factor = np.linalg.cholesky(positive_definite(np.random.default_rng(5), batch, 19))
    factor[..., -1, -1] = 1e-12
    g = gj.Gaussian.from_cholesky(np.zeros(19, np.float32), np.float32(factor))
    log_det = 2 * np.log(factor.diagonal(0, -2, -1)).sum(-1)
    assert_close(g.marginal(slice(None, None, -1)).matrix.log_determinant(), log_det, 1e-6)


@pytest.mark.parametrize(("members", "dim"), [(200, 13), (5, 21), (MEMBERS, CPU.cubic_dim)])
@pytest.mark.parametrize("name", ["affine", "marginal", "predict", "convolve"])
@pytest.mark.sampled(every=3)
def test_ill_conditioned_factor_is_like_lapack(name, members, dim):
    rng = np.random.default_rng(dim)
    covariances = positive_definite(rng, (2, members), dim, condition=1e6)
    g, noise = (gj.Gaussian(np.zeros(dim, np.float32), c) for c in np.float32(covariances))
    matrix = np.float32(np.linalg.qr(rng.normal(size=(dim, dim))).Q)
    if name == "affine":
        ours = g.affine(matrix)
    elif name == "marginal":
        order = rng.permutation(dim)
        ours, matrix = g.marginal(order), np.eye(dim)[order]
    elif name == "predict":
        ours = gj.LinearGaussian(matrix, None, noise.matrix).predict(g)
    else:
        ours, matrix = g.convolve(noise), np.eye(dim)

    def lapack(dtype):
        root = matrix.astype(dtype) @ np.asarray(g.cholesky, dtype)
        if name in ("predict", "convolve"):
            root = np.concatenate([root, np.asarray(noise.cholesky, dtype)], -1)
        factor = linalg.qr(root.mT, mode="r")[0][:, :dim].mT
        return factor * np.sign(factor.diagonal(0, -2, -1))[:, None]

    def error(factor):
        return np.linalg.norm(np.linalg.solve(lapack(np.float64), factor) - np.eye(dim))

    assert error(np.asarray(ours.cholesky)) < 4 * error(lapack(np.float32))


@pytest.mark.parametrize(("members", "dim"), [(200, 19), (4, 330), (MEMBERS, CPU.swept_dim)])
@pytest.mark.sampled(every=3)
def test_ill_conditioned_gradient_is_like_lapack(members, dim):
    rng = np.random.default_rng(dim)
    covariance = np.float32(positive_definite(rng, (members,), dim, condition=1e6))
    x = np.float32(rng.normal(size=(members, dim)))

    def lapack(dtype):
        inverse = linalg.cho_solve(
            (linalg.cholesky(covariance.astype(dtype)), False), np.eye(dim, dtype=dtype)
        )
        pull = np.matvec(inverse, x)
        return (pull[:, None] * pull[..., None] - inverse) / 2

    exact = lapack(np.float64)

    def error(gradient):
        gaps, sizes = (np.linalg.norm(a, axis=(1, 2)) for a in (gradient - exact, exact))
        return np.sqrt(np.mean((gaps / sizes) ** 2))

    ours = jax.jit(jax.grad(lambda c: gj.Gaussian(0 * x, c).log_prob(x).sum()))(covariance)
    assert error(np.asarray(ours)) < 4 * error(lapack(np.float32))


@pytest.mark.parametrize("dim", [5, 1, 2, 6, CPU.rotated_dim, CPU.rotated_dim + 1])
@pytest.mark.sampled(every=6)
def test_principal_axes_of_hard_members(dim):
    rng = np.random.default_rng(dim)
    factor = np.linalg.cholesky(positive_definite(rng, (700,), dim, condition=1e6))
    factor[0], factor[1] = np.eye(dim), np.diag(np.arange(dim) // 2 + 1)
    factor[2] *= 1e15
    factor[3] *= 1e-15
    factor[-1, -1] *= 1e-12
    g = gj.Gaussian.from_cholesky(np.zeros(dim, np.float32), np.float32(factor))
    lengths, directions = map(np.float64, g.principal_axes())
    factor = np.float64(g.cholesky)
    exact = np.linalg.svdvals(factor)
    size = exact[:, :1]
    assert_close(lengths / size, exact / size, 2e-6)
    assert_close(directions.mT @ directions, np.broadcast_to(np.eye(dim), factor.shape), 5e-6)
    root, factor = directions * (lengths / size)[:, None], factor / size[..., None]
    assert_close(root @ root.mT, factor @ factor.mT, 5e-6)


@pytest.mark.usefixtures("x64")
@pytest.mark.slow
def test_derivatives_of_principal_axes():
    rng = np.random.default_rng(4)
    turns = np.linalg.qr(rng.normal(size=(MEMBERS, 3, 3))).Q
    covariance = turns * [1, 4, 9] @ turns.mT
    check_derivatives(
        lambda c: gj.Gaussian([0, 0, 0], c).principal_axes(), (covariance + covariance.mT) / 2
    )


@pytest.mark.parametrize("members", [MEMBERS, 2])
@pytest.mark.slow
def test_tied_axes_have_no_derivative_on_either_path(members):
    def entry(covariance):
        lengths, directions = gj.Gaussian([0, 0], covariance).principal_axes()
        return (lengths**2 * directions[:, 0] * directions[:, 1]).sum()

    covariance = np.float32([np.eye(2), *[[[3, 1], [1, 2]]] * (members - 1)])
    gradient = jax.jit(jax.grad(entry))(covariance)
    assert np.isnan(gradient[0]).all()
    assert_close(gradient[-1], [[0, 0.5], [0.5, 0]])


def test_export_fixes_no_layout():
    def total(mean, covariance):
        return gj.Gaussian(mean, covariance).entropy().sum()

    mean, covariance = parameters(np.random.default_rng(3), (MEMBERS,), 10)
    exported = jax.export.export(jax.jit(jax.grad(total, 1)))(mean, covariance)
    assert_close(exported.call(mean, covariance), np.linalg.inv(np.float64(covariance)) / 2)
