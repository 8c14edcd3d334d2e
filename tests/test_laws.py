"""The algebra's laws, on random Gaussians."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import gaussjax as gj

from .helpers import KINDS, assert_close, build, law, parameters

DIM = 4
quick = settings(max_examples=25, deadline=None, derandomize=True, database=None)


@st.composite
def gaussians(draw):
    form, kind = draw(st.sampled_from([pair for pair in KINDS if pair[1] in ("diagonal", "dense")]))
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    return build(form, kind, *parameters(rng, (), DIM, kind))


points = st.lists(st.floats(-3, 3, width=32), min_size=DIM, max_size=DIM).map(np.float32)
splits = st.sampled_from([([0], [1, 2, 3]), ([3, 1], [0, 2])])


@quick
@given(gaussians(), points, splits)
def test_marginal_times_conditional_is_the_joint(g, x, split):
    known, rest = split
    conditional = g.condition(known, x[known])
    total = g.marginal(known).log_prob(x[known]) + conditional.log_prob(x[rest])
    assert_close(total, g.log_prob(x))
    assert (conditional.variance <= g.marginal(rest).variance * (1 + 1e-5)).all()


@quick
@given(gaussians(), gaussians(), points)
def test_product_is_the_product_of_densities(p, q, x):
    fused, log_normalizer = gj.product(p, q)
    assert_close(fused.log_prob(x) + log_normalizer, p.log_prob(x) + q.log_prob(x))


@quick
@given(gaussians(), gaussians(), points)
def test_cumulants_add_under_convolution(p, q, t):
    assert_close(p.convolve(q).log_mgf(t), p.log_mgf(t) + q.log_mgf(t))


@quick
@given(gaussians(), gaussians(), points)
def test_kl_is_invariant_and_shrinks_with_a_marginal(p, q, offset):
    matrix, divergence = np.tri(DIM)[::-1], gj.kl_divergence(p, q)
    assert_close(gj.kl_divergence(p.affine(matrix, offset), q.affine(matrix, offset)), divergence)
    assert 0 <= gj.kl_divergence(p.marginal([3, 1]), q.marginal([3, 1])) <= divergence + 1e-5


@quick
@given(gaussians())
def test_the_forms_convert_both_ways(g):
    assert_close(law(g.to_information().to_moment().to_information()), law(g))


@quick
@given(gaussians(), gaussians(), points, points)
def test_prior_times_likelihood_is_posterior_times_evidence(prior, noise, x, y):
    sensor = gj.LinearGaussian(np.tri(DIM)[::-1], noise.mean, noise.to_moment().matrix)
    posterior, log_evidence = sensor.update(prior, y)
    joint = prior.log_prob(x) + sensor(x).log_prob(y)
    assert_close(posterior.log_prob(x) + log_evidence, joint)
    assert (posterior.variance <= prior.variance * (1 + 1e-5)).all()


@quick
@given(gaussians(), points, splits)
def test_both_forms_agree(g, x, split):
    def results(g):
        conditional = g.condition(split[0], x[split[0]])
        return g.log_prob(x), g.entropy(), *law(g.marginal(split[1])), *law(conditional)

    assert_close(results(g.to_information()), results(g.to_moment()))
