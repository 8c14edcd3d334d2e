import jax
import numpy as np
import pytest

import gaussjax as gj

from .helpers import assert_close, law


@pytest.mark.parametrize("ddof", [0, 1])
@pytest.mark.parametrize("shape", [(3, 2), (50, 4), (300, 20)])
def test_against_numpy(shape, ddof):
    rng = np.random.default_rng(0)
    x, weights = np.float32(rng.normal(size=(2, *shape))), rng.integers(1, 4, shape[0])
    for counts in (None, weights):
        g = gj.Gaussian.fit(x, weights=counts, ddof=ddof)
        means = [np.average(np.float64(rows), 0, counts) for rows in x]
        covariances = [np.cov(rows.T, fweights=counts, ddof=ddof) for rows in x]
        assert_close(law(g), (means, covariances))


def test_batched_weights_and_nan_in_a_row_of_weight_zero():
    x = [[1], [3], [np.nan], [8]]
    g = gj.Gaussian.fit(x, weights=[[1, 1, 0, 0], [0, 1, 0, 1]])
    assert_close(law(g), ([[2], [5.5]], [[[1]], [[6.25]]]))


def test_far_from_zero():
    assert_close(gj.Gaussian.fit([[20000], [20001], [20002]]).variance, [2 / 3], 1e-6)
    x = np.float32(1000 + np.random.default_rng(1).normal(size=(1_000_000, 2)))
    g = gj.Gaussian.fit(x)
    assert_close(g.mean, np.float64(x).mean(0), 1e-7)
    assert_close(g.covariance, np.cov(x.T, ddof=0), 1e-5)


def test_nearly_collinear_columns_keep_their_digits():
    z = np.random.default_rng(2).normal(size=(500, 2))
    x = np.float32(z @ [[1, 1], [0, 1e-4]])
    oracle = np.linalg.cholesky(np.cov(x.T, ddof=0))
    np.testing.assert_allclose(gj.Gaussian.fit(x).cholesky, oracle, rtol=1e-3)


@pytest.mark.parametrize("rows", [10, 200_000])
@pytest.mark.parametrize("offset", [0, 1000])
@pytest.mark.parametrize("column", ["constant", "repeated", "sum"])
@pytest.mark.sampled(every=5)
def test_lost_rank(column, offset, rows):
    x = np.float32(offset + np.random.default_rng(3).normal(size=(rows, 3)))
    x[:, 2] = {"constant": 0.1, "repeated": x[:, 0], "sum": 0.3 * x[:, 0] + x[:, 1]}[column]
    with pytest.raises(ValueError, match="allow_singular"):
        gj.Gaussian.fit(x)
    assert not jax.jit(gj.Gaussian.fit)(x).is_valid
    g = gj.Gaussian.fit(x, allow_singular=True)
    assert g.matrix.rank == 2
    assert_close(g.covariance, np.cov(x.T, ddof=0))
    assert np.isfinite(g.log_prob(x)).all()


def test_fewer_rows_than_columns():
    x = np.float32(np.random.default_rng(4).normal(size=(5, 30)))
    with pytest.raises(ValueError, match="allow_singular"):
        gj.Gaussian.fit(x)
    g = gj.Gaussian.fit(x, allow_singular=True)
    assert g.matrix.rank == 4
    assert_close((g.covariance, g.mahalanobis_squared(x)), (np.cov(x.T, ddof=0), [4] * 5))
