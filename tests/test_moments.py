import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gaussjax as gj

from .differences import check_derivatives
from .helpers import assert_close, law


def streamed(chunks, weights=None):
    def step(seen, chunk):
        return seen.update(chunk[0], weights=chunk[1]), None

    return jax.lax.scan(step, gj.Moments.empty(chunks.shape[-1]), (chunks, weights))[0]


def oracle(x, **options):
    x = np.float64(x).reshape(-1, x.shape[-1])
    return np.average(x, 0, options.get("fweights")), np.cov(x.T, **({"ddof": 0} | options))


def test_chunks_of_any_size_and_merges_in_any_order():
    rng = np.random.default_rng(0)
    x, weights = np.float32(rng.normal(size=(40, 3)) + 5), rng.integers(0, 4, 40)
    empty = gj.Moments.empty(3)
    a, b = (empty.update(x[part], weights=weights[part]) for part in (slice(2), slice(2, None)))
    for seen in (a.merge(b), empty.merge(empty).merge(b).merge(a).update(x[:0]).merge(empty)):
        assert float(seen.count) == weights.sum()
        assert_close(law(seen.to_gaussian(ddof=1)), oracle(x, fweights=weights, ddof=1))


@pytest.mark.parametrize(("chunks", "rows", "repeats"), [(100_000, 4, 2501), (300_000, 1, 1)])
def test_a_long_stream_far_from_zero(chunks, rows, repeats):
    rng = np.random.default_rng(1)
    x = np.float32(1000 + rng.normal(size=(chunks, rows, 2)) @ [[1, 0.5], [0, 0.7]])
    seen = streamed(x, jnp.full((chunks, rows), repeats))
    (mean, covariance), (exact_mean, exact_covariance) = law(seen.to_gaussian()), oracle(x)
    np.testing.assert_allclose(seen.count, chunks * rows * repeats, rtol=1e-7)
    np.testing.assert_allclose(mean, exact_mean, rtol=1e-7)
    np.testing.assert_allclose(covariance, exact_covariance, rtol=3e-6)


def test_nearly_collinear_columns_keep_their_digits():
    z = np.random.default_rng(2).normal(size=(200, 10, 2))
    x = np.float32(z @ [[1, 1], [0, 1e-4]])
    np.testing.assert_allclose(
        streamed(x).to_gaussian().cholesky, np.linalg.cholesky(oracle(x)[1]), rtol=1e-3
    )


def test_lost_rank():
    x = np.float32(
        np.random.default_rng(3).normal(size=(5, 4, 2)) @ [[1, 0, 2, 0], [0, 0, 0, 1]] + 7
    )
    with pytest.raises(ValueError, match="allow_singular"):
        streamed(x).to_gaussian()
    g = streamed(x).to_gaussian(allow_singular=True)
    assert g.matrix.rank == 2
    assert_close(law(g), oracle(x))


def test_batches_and_bad_members():
    x = np.float32(np.random.default_rng(4).normal(size=(3, 6, 2)))
    weights = np.ones((3, 6), np.float32)
    x[1, 0, 0], weights[2, 0] = np.nan, -1
    seen = jax.jit(gj.Moments.empty(2).update)(x, weights=weights)
    assert seen.is_valid.tolist() == seen.to_gaussian().is_valid.tolist() == [True, False, False]
    assert_close(law(seen[0].to_gaussian()), oracle(x[0]))


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("allow_singular", [False, True])
@pytest.mark.sampled(every=2)
def test_derivatives_while_the_rank_grows(allow_singular):
    def run(x, weights):
        x = jnp.concatenate([x, x.sum(-1, keepdims=True)], -1) if allow_singular else x
        return law(streamed(x, weights).to_gaussian(1, allow_singular=allow_singular))

    rng = np.random.default_rng(5)
    check_derivatives(run, rng.normal(size=(6, 1, 2)), rng.uniform(1, 2, (6, 1)))
    assert streamed(np.ones((2, 2, 2), np.float32)).dtype == np.float32


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.to_gaussian(), "must be positive"),
        (lambda m: m.update([1, 2]), r"\(\.\.\., n, d\)"),
        (lambda m: m.update([[1, 2, 3]]), r"\(\.\.\., 2\)"),
        (lambda m: m.update([[1, np.nan]]), "x holds NaN"),
        (lambda m: m.update([[1, 2]], weights=[-1]), "negative"),
        (lambda m: m.merge(gj.Moments.empty(3)), "dimension 2"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call(gj.Moments.empty(2))
