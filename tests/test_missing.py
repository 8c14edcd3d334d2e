"""Masks and `impute`, beyond what the grid covers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import gaussjax as gj

from .differences import check_derivatives
from .helpers import FORMS, KEY, assert_close, build, from_moments, law, moments, parameters
from .operations import impute, masked_log_prob

PAIR = [0, 0], [[2, 1], [1, 2]]


@pytest.mark.parametrize("form", FORMS)
def test_one_gap_and_nothing_present(form):
    g, x = from_moments(form, *PAIR), [1, np.nan]
    assert_close(g.log_prob(x, mask=[True, False]), -1.515512)
    filled = g.impute(x, [True, False])
    assert_close(law(filled), ([1, 0.5], [[0, 0], [0, 1.5]]))
    assert (filled.sample(KEY, 5)[:, 0] == 1).all()
    assert_close(filled.log_prob([[1, 0], [2, 0]]), [stats.norm.logpdf(0, 0.5, 1.5**0.5), -np.inf])
    assert g.log_prob(x, mask=[False, False]) == 0
    assert_close(law(g.impute(x, [False, False])), PAIR)
    assert_close(law(g.impute([3, 4], [True])), ([3, 4], np.zeros((2, 2))))


@pytest.mark.parametrize(("members", "dim"), [(90, 5), (90, 12), (3, 30)])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.sampled(every=6)
def test_rows_with_their_own_masks_compile_once(form, members, dim):
    rng, traces = np.random.default_rng(dim), []
    held = parameters(rng, (), dim)
    g, twin = build(form, "dense", *held), moments(form, *held)

    @jax.jit
    def run(x, mask):
        traces.append(None)
        return g.log_prob(x, mask=mask), *law(g.impute(x, mask))

    for share in (0.3, 0.8):
        x, masks = np.float32(rng.normal(size=(members, dim))), rng.random((members, dim)) < share
        rows = [
            (masked_log_prob(*twin, *r), *impute(*twin, *r)) for r in zip(x, masks, strict=True)
        ]
        assert_close(run(np.where(masks, x, np.nan), masks), tuple(zip(*rows, strict=True)))
    assert len(traces) == 1


def test_a_mask_keeps_the_digits_of_a_given_factor():
    g = gj.Gaussian.from_cholesky([0, 0, 0], [[1, 0, 0], [1, 1e-5, 0], [1, 1, 1]])
    assert_close(g.log_prob([0, 0, np.nan], mask=[True, True, False]), 9.67505)


def test_whole_rows_and_numeric_masks():
    g, x = gj.Gaussian(*PAIR), np.array([[1, 0], [np.nan, np.inf]])
    assert_close(g.log_prob(x, mask=[[True], [False]]), [g.log_prob(x[0]), 0])
    assert_close(g.log_prob(x, mask=[[1, 0], [0, 0]]), [-1.515512, 0])
    traced = jax.jit(g.log_prob)(x[0], mask=jnp.array([[1, 0], [1, 0.5]]))
    assert np.isnan(traced).tolist() == [False, True]


@pytest.mark.parametrize("kind", ["diagonal", "dense", "low_rank", "singular"])
@pytest.mark.parametrize("mask", [[True, False, True], [False]])
@pytest.mark.sampled(every=8)
def test_gradients_are_finite_with_nan_in_the_gaps(kind, mask):
    def total(mean, covariance, x):
        g = build("moment", kind, mean, covariance)
        return g.log_prob(x, mask=mask) + g.impute(x, mask).mean.sum()

    held = parameters(np.random.default_rng(0), (), 3, kind)
    gradients = jax.jit(jax.grad(total, (0, 1, 2)))(*held, jnp.array([1, np.nan, 2]))
    assert all(np.isfinite(gradient).all() for gradient in gradients)
    assert gradients[2][1] == 0


@pytest.mark.slow
def test_singular_with_gaps():
    g = gj.Gaussian([0, 0, 0], [[1, 2, 0], [2, 4, 0], [0, 0, 9]], allow_singular=True)
    x = [[1, 2, np.nan], [2, -1, np.nan], [np.nan, 2, np.nan]]
    assert_close(g.log_prob(x, mask=~np.isnan(x)), [-2.223657, -np.inf, stats.norm.logpdf(2, 0, 2)])
    filled = g.impute(x[2], ~np.isnan(x[2]))
    assert_close(law(filled), ([1, 2, 0], np.diag([0, 0, 9])))
    assert filled.matrix.rank == 1
    with pytest.raises(ValueError, match=r"Batch member \[1\].*off the support"):
        g.impute(x, ~np.isnan(x))
    given_rest = g.leave_one_out([1, 2, 3])
    assert_close((given_rest.mean, given_rest.stddev), ([1, 2, 0], [0, 0, 3]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda g: g.log_prob([0, 0], mask=[True] * 3), "mask must have shape"),
        (lambda g: g.log_prob([0, 0], mask=True), "mask must have shape"),
        (lambda g: g.log_prob([0, 0], mask=[0, 2]), "mask must hold"),
        (lambda g: g.log_prob(np.zeros((3, 2)), mask=np.ones((4, 2), bool)), "must broadcast"),
        (lambda g: g.impute([np.nan, 0], [True, False]), "holds NaN"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call(gj.Gaussian(*PAIR))


@pytest.mark.usefixtures("x64")
@pytest.mark.slow
def test_second_derivatives_of_masked_scores_in_a_scan():
    def run(mean, covariance):
        def score(scale):
            return gj.Gaussian(mean, scale * covariance).log_prob(
                [1, 0, 2], mask=[True, False, True]
            )

        return jax.lax.map(score, jnp.array([1.0, 2.0]))

    check_derivatives(run, *parameters(np.random.default_rng(0), (), 3))
