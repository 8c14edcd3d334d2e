import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gaussjax as gj

from .helpers import FORMS, KEY, KINDS, assert_close, build, parameters
from .operations import OPERATIONS

ZERO, EYE = np.zeros(2, np.float32), np.eye(2, dtype=np.float32)
G = gj.Gaussian(np.zeros(3), np.eye(3) + 1)
BATCH = G.broadcast_to(4)
ROWS = [[0, 0], [1, 0], [0, 1], [1, 2]]


def with_covariance(matrix):
    return gj.Gaussian(ZERO, matrix)


def with_factor(factor):
    return gj.Gaussian.from_cholesky(ZERO, factor)


# A function, a good argument, a bad one, and what the message names.
WRONG_VALUES = [
    (with_covariance, EYE, [[1, 3], [3, 1]], "covariance is not positive definite"),
    (with_covariance, EYE, [[1, 2], [2, 4]], "allow_singular"),
    (with_covariance, EYE, [[2, 0.9], [0.1, 2]], "covariance is not symmetric"),
    (with_covariance, EYE, [[1, 0], [0.5, 1]], "from_cholesky"),
    (with_covariance, EYE, [[1, np.nan], [0, 1]], "covariance holds NaN"),
    (with_covariance, EYE, [[np.inf, 0], [0, 1]], "covariance holds NaN or infinity"),
    (lambda m: gj.InformationGaussian(ZERO, m), EYE, -EYE, "precision is not positive"),
    (lambda m: gj.InformationGaussian.from_mean(m, EYE), ZERO, [np.nan, 0], "mean holds NaN"),
    (lambda m: gj.Gaussian(m, EYE), ZERO, [0, np.inf], "mean holds NaN or infinity"),
    (with_factor, EYE, [[2, 1], [1, 2]], "not lower triangular"),
    (with_factor, EYE, [[1, 0], [1, 0]], "zero on its diagonal"),
    (with_factor, EYE, [[1, 0], [np.inf, 1]], "factor holds NaN or infinity"),
    (lambda s: gj.Gaussian.diagonal(ZERO, stddev=s), [1, 1], [1, -1], "stddev must be positive"),
    (lambda s: gj.Gaussian.diagonal(ZERO, variance=s), [1, 1], [0, 1], "allow_singular"),
    (lambda s: gj.Gaussian.diagonal(ZERO, log_stddev=s), ZERO, [0, -np.inf], "infinity"),
    (lambda v: with_covariance(gj.Isotropic(v, 2)), 1, -1, "value must be positive"),
    (lambda v: with_covariance(gj.Diagonal(v)), [1, 1], [1, np.nan], "values holds NaN"),
    (lambda x: gj.Gaussian.fit(x), ROWS, [*ROWS[:3], [np.nan, 0]], "x holds NaN"),
    (lambda w: gj.Gaussian.fit(ROWS, weights=w), [1] * 4, [9, 9, 9, -1], "not be negative"),
    (lambda w: gj.Gaussian.fit(ROWS, weights=w, ddof=1), [1] * 4, [0.25] * 4, "exceed ddof"),
    (lambda v: G.condition([0], v), [1], [np.nan], "values holds NaN"),
    (lambda a: G.affine(a), [[1, 0, 0]], [[0, 0, 0]], "allow_singular"),
    (lambda b: G.affine([[1, 0, 0]], b), [1], [np.inf], "offset holds NaN or infinity"),
    (lambda w: gj.product(G, G, weights=w).gaussian, [1, 1], [2, -1], "not be negative"),
    (lambda w: gj.product(G, G, weights=w).gaussian, [1, 0], [0, 0], "all zero"),
    (lambda raw: gj.nn.from_outputs(raw, 1), [0, 0], [0, np.nan], "NaN"),
]


@pytest.mark.parametrize(("make", "good", "bad", "cause"), WRONG_VALUES)
@pytest.mark.sampled(every=2)
def test_wrong_values(make, good, bad, cause):
    batch = np.float32([good, bad, good])
    with pytest.raises(ValueError, match=rf"member \[1\]: .*{cause}"):
        make(batch)

    traced = jax.jit(jax.vmap(make))
    g, clean = traced(batch), make(batch[0])
    assert g.is_valid.tolist() == [True, False, True]
    density = g.log_prob(clean.mean + 1)
    assert np.isnan(density[1])
    assert_close(density[2], clean.log_prob(clean.mean + 1))

    with gj.runtime_checks():
        assert traced(np.float32([good] * 3)).is_valid.all()
        with pytest.raises(Exception, match=rf"member \[1\]: .*{cause}"):
            jax.block_until_ready(traced(batch))
    assert not traced(batch).is_valid[1]


@pytest.mark.parametrize("flaw", ["vector", "matrix"])
@pytest.mark.parametrize(("form", "kind"), KINDS)
@pytest.mark.sampled(every=30)
def test_an_invalid_member_is_nan_everywhere_and_alone(form, kind, flaw):
    rng = np.random.default_rng(1)
    (vector, matrix), other = (parameters(rng, (4,), 4, kind) for _ in range(2))
    x, h = np.ones((4, 4), np.float32), build(form, kind, *other)

    def everything(g):
        results = [operation(g, h, x) for operation, _ in OPERATIONS.values()]
        return jax.tree.leaves([results, gj.kl_divergence(h, g), g.sample_and_log_prob(KEY)])

    clean = everything(build(form, kind, vector, matrix))
    if flaw == "vector":
        vector[1, 2] = np.inf
    else:
        matrix[1, 0, 0] = -1
    results = everything(jax.jit(build, static_argnums=(0, 1))(form, kind, vector, matrix))
    for result, expected in zip(results, clean, strict=True):
        assert np.isnan(result[1]).all()
        assert_close(np.delete(result, 1, 0), np.delete(expected, 1, 0))


@pytest.mark.parametrize("form", FORMS)
def test_an_invalid_member_leaves_other_gradients_alone(form):
    def total(matrix):
        return build(form, "dense", ZERO, matrix).log_prob([1, 1]).sum()

    gradient = jax.grad(total)(np.float32([EYE * 2, -EYE]))
    assert_close(gradient[0], jax.grad(total)(EYE * 2))
    assert np.isnan(gradient[1]).all()


def test_constants_inside_jit_are_checked():
    with pytest.raises(ValueError, match="not positive definite"):
        jax.jit(lambda mean: gj.Gaussian(mean, [[1, 3], [3, 1]]))(ZERO)


def test_runtime_checks_reach_gradients_scans_and_traced_indices():
    def loss(variance):
        return gj.Gaussian.diagonal(ZERO, variance=variance).log_prob(ZERO)

    with gj.runtime_checks():
        assert_close(jax.jit(jax.grad(loss))(2.0), -0.5)
        with pytest.raises(Exception, match="variance must be positive"):
            jax.block_until_ready(jax.jit(jax.grad(loss))(-1.0))
        with pytest.raises(Exception, match="variance must be positive"):
            jax.block_until_ready(jax.lax.map(loss, jnp.array([1.0, -1.0])))
        with pytest.raises(Exception, match="repeated or out of range"):
            jax.block_until_ready(jax.jit(G.marginal)(jnp.array([1, 1])))


def test_rounding_asymmetry_is_accepted():
    matrix = np.float32([[2, 0.9], [0.9 * (1 + 5e-7), 2]])
    assert_close(with_covariance(matrix).covariance, [[2, 0.9], [0.9, 2]])


def test_level_must_be_a_probability():
    with pytest.raises(ValueError, match="between 0 and 1"):
        G.confidence_radius(95)
    assert np.isnan(jax.jit(G.confidence_radius)(-0.1))


WRONG_SHAPES = [
    (lambda: gj.Gaussian(0.0, 1.0), "Normal"),
    (lambda: gj.Gaussian(ZERO, [1, 1]), r"\(\.\.\., d, d\).*\(2,\)"),
    (lambda: gj.Gaussian(ZERO, np.eye(3)), "2 × 2, got 3 × 3"),
    (lambda: gj.Gaussian([0], gj.Isotropic(1, 2)), "1 × 1, got 2 × 2"),
    (lambda: gj.Gaussian(np.zeros((3, 2)), [EYE, EYE]), r"\(3,\).*\(2,\)"),
    (lambda: gj.Gaussian([[0, 0], [0]], EYE), "rectangular"),
    (lambda: gj.Gaussian([1j, 0], EYE), "real numbers"),
    (lambda: gj.Gaussian(["0", "0"], EYE), "real numbers"),
    (lambda: with_factor(np.ones((2, 1))), r"\(2, 1\)"),
    (lambda: gj.Gaussian.diagonal(ZERO), "exactly one"),
    (lambda: gj.Gaussian.diagonal(ZERO, stddev=1, variance=1), "exactly one"),
    (lambda: gj.Gaussian.diagonal(ZERO, stddev=[1]), r"\(\.\.\., 2\), got \(1,\)"),
    (lambda: gj.Gaussian.standard(0), "at least 1"),
    (lambda: gj.Gaussian.standard(2.0), "integer"),
    (lambda: gj.Gaussian.fit([1, 2, 3]), r"\(\.\.\., n, d\)"),
    (lambda: gj.Gaussian.fit(ROWS, weights=[1]), r"\(\.\.\., 4\)"),
    (lambda: gj.InformationGaussian(ZERO, gj.Singular(EYE)), "Singular"),
    (lambda: gj.Diagonal(1.0), "Isotropic"),
    *(
        (lambda method=method, shape=shape: method(np.ones(shape)), r"\(\.\.\., 3\), got")
        for method in (G.log_prob, G.whiten, G.colorize, G.log_mgf)
        for shape in [(), (1,), (5, 1)]
    ),
    (lambda: BATCH.log_prob(np.ones((5, 3))), r"\(4,\).*\(5,\)"),
    (lambda: G.sample(KEY, -1), "sample_shape"),
    (lambda: G.marginal([0, -3]), "repeated"),
    (lambda: G.marginal(3), r"\[-3, 2\]"),
    (lambda: G.marginal([]), "at least one"),
    (lambda: G.marginal([0.0]), "integers"),
    (lambda: G.marginal([True, False]), r"mask of shape \(3,\)"),
    (lambda: G.condition([0, 1], [1]), r"\(\.\.\., 2\)"),
    (lambda: G.condition([0, 1, 2], [1, 1, 1]), "leave at least one"),
    (lambda: G.affine(EYE), r"\(\.\.\., m, 3\)"),
    (lambda: G.affine(np.ones((2, 3)), [1]), r"offset must have shape \(\.\.\., 2\)"),
    (lambda: G.convolve(gj.Gaussian.standard(1)), "same dimension"),
    (lambda: gj.kl_divergence(BATCH, G.broadcast_to(5)), "must broadcast"),
    (lambda: gj.product(), "at least one"),
    (lambda: gj.product(G, G, weights=[1]), r"\(\.\.\., 2\)"),
    (lambda: BATCH[4], r"batch shape \(4,\)"),
    (lambda: BATCH[0, 0], r"batch shape \(4,\)"),
    (lambda: BATCH.broadcast_to(()), "cannot be broadcast"),
]


@pytest.mark.parametrize(("call", "message"), WRONG_SHAPES)
def test_wrong_shapes_always_raise(call, message):
    for run in (call, jax.jit(call)):
        with pytest.raises(ValueError, match=message):
            run()


def test_arithmetic_is_not_defined():
    for operation in (lambda: G + G, lambda: G * G, lambda: 2 * G):
        with pytest.raises(TypeError):
            operation()


@pytest.mark.parametrize("dtype", [int, float])
def test_a_masked_array_does_not_lose_its_mask(dtype):
    with pytest.raises(ValueError, match="masked array"):
        gj.Gaussian.fit(np.ma.masked_equal(np.array([[1], [2], [-99]], dtype), -99))
