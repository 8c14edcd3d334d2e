import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import gaussjax as gj

from .differences import check_derivatives
from .helpers import KEY, assert_close, law


@pytest.mark.parametrize("event_ndims", [0, 1, 3])
@pytest.mark.parametrize("scale_shape", [(), (3, 1, 1, 1), (3, 3)])
@pytest.mark.sampled(every=4)
def test_against_scipy(scale_shape, event_ndims):
    rng, shape = np.random.default_rng(0), (3, 2, 3, 3)
    mean, x, stddev = *rng.normal(size=(2, *shape)), rng.uniform(0.5, 2, scale_shape)
    mask, event = rng.random(shape) < 0.6, tuple(range(4 - event_ndims, 4))
    n, oracle = gj.Normal(mean, stddev=stddev, event_ndims=event_ndims), stats.norm(mean, stddev)
    assert (n.batch_shape, n.event_shape) == (shape[: 4 - event_ndims], shape[4 - event_ndims :])

    @jax.jit
    def run(n):
        other = gj.Normal(x, variance=4, event_ndims=event_ndims)
        scores = n.log_prob(x), n.log_prob(np.where(mask, x, np.nan), mask=mask), n.entropy()
        elements = n.mean, n.variance, n.cdf(x), n.quantile(0.2), *n.interval(0.9)
        return (*scores, gj.kl_divergence(n, other)), elements, n.sample_and_log_prob(KEY, 2)

    scores, elements, (draws, densities) = run(n)
    kl = np.log(2 / stddev) + (stddev**2 + (mean - x) ** 2) / 8 - 0.5
    terms = oracle.logpdf(x), oracle.logpdf(x) * mask, oracle.entropy(), kl
    assert_close(scores, tuple(term.sum(event) for term in terms))
    assert_close(
        elements, (mean, oracle.var(), oracle.cdf(x), oracle.ppf(0.2), *oracle.interval(0.9))
    )
    assert_close(densities, oracle.logpdf(draws).sum(tuple(axis + 1 for axis in event)))


def test_integers_tails_and_the_gaussian_behind_it():
    assert_close(gj.Normal(3, stddev=0.25).log_prob(3), 0.467356)
    n = gj.Normal(0, log_variance=0)
    np.testing.assert_allclose(
        n.cdf([-10, -np.inf, np.inf]), [stats.norm.cdf(-10), 0, 1], rtol=1e-4
    )
    assert_close(n.quantile([0, 1e-20, 1]), [-np.inf, stats.norm.ppf(1e-20), np.inf])
    g = gj.Normal([[1, 2], [3, 4]], stddev=[1, 2], event_ndims=2).to_gaussian()
    assert_close(law(g), ([1, 2, 3, 4], np.diag([1, 4, 1, 4])))


def test_returned_from_vmap_indexed_and_trained_as_one_number():
    n = jax.vmap(lambda s: gj.Normal(jnp.zeros((2, 2)), stddev=s, event_ndims=1))(
        jnp.array([2.0, 3.0])
    )
    assert_close(n.entropy(), [[4.22417] * 2, [5.03510] * 2])
    assert n[1].log_scale.size == 1
    assert_close(np.corrcoef(n.sample(KEY, 20_000).reshape(-1, 8).T), np.eye(8), 0.04)


def test_point_masses():
    n = gj.Gaussian([5, 0], np.diag([0, 4]), allow_singular=True).marginals()
    assert n.is_valid.all()
    assert_close((n.stddev, n.entropy()), ([0, 2], [0, stats.norm(0, 2).entropy()]))
    assert (n.sample(KEY, 4)[:, 0] == 5).all()
    assert_close(n[0].log_prob([5, 6]), [0, -np.inf])
    assert_close(n[0].cdf([4, 5, 6]), [0, 1, 1])
    assert_close(tuple(n.interval(1)), ([5, -np.inf], [5, np.inf]))
    assert_close(gj.kl_divergence(n, n), [0, 0])
    assert_close(gj.kl_divergence(n, gj.Normal(0, stddev=2)), [np.inf, 0])
    assert n.to_gaussian().matrix.rank.tolist() == [0, 1]


@pytest.mark.usefixtures("x64")
def test_derivatives_and_dtype():
    def run(mean, stddev):
        n = gj.Normal(mean, stddev=stddev)
        return n.log_prob(1.0), n.cdf([[0.5], [np.inf]]), n.quantile(0.3), n.sample(KEY)

    check_derivatives(run, [0, 1], [1, 2])
    assert gj.Normal(0, stddev=1).log_prob(np.float32([1])).dtype == np.float32
    assert gj.Normal(np.float32([0]), stddev=1).sample(KEY).dtype == np.float32


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda n: gj.Normal(0), "exactly one"),
        (lambda n: gj.Normal([0, 0], stddev=[1, -1]), r"member \[1\].*positive"),
        (lambda n: gj.Normal(np.nan, stddev=1), "mean holds NaN"),
        (lambda n: gj.Normal([0, 0], stddev=[1, 1, 1]), "must broadcast"),
        (lambda n: gj.Normal(0, stddev=1, event_ndims=1), "event_ndims"),
        (lambda n: n.log_prob([0]), "event shape"),
        (lambda n: n.log_prob(0), "event shape"),
        (lambda n: n.quantile(1.5), "probability"),
        (lambda n: n.interval(-0.5), "probability"),
        (lambda n: gj.kl_divergence(n, gj.Normal(0, stddev=1)), "Event shapes"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call(gj.Normal([0, 0], stddev=1, event_ndims=1))


def test_python_numbers_without_jit():
    with jax.disable_jit():
        assert_close(gj.Normal(0.0, stddev=2.0).cdf(0.3), stats.norm.cdf(0.15))
        assert_close(gj.Isotropic(0.1, 2).log_determinant(), np.log(0.01))
