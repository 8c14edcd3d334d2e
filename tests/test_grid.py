"""Form × matrix type × operation × transform, against SciPy in float64."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import gaussjax as gj

from .helpers import KEY, KINDS, assert_close, build, law, moments, parameters
from .operations import OPERATIONS, expected, fused, log_prob

# As many members as coordinates, so that a confusion of axes cannot pass as a broadcast.
DIM = 4
TRANSFORMS = {"eager": lambda f: f, "jit": jax.jit, "vmap": lambda f: jax.jit(jax.vmap(f))}


# A dense matrix meets every transform in every operation. The others take them in turns.
GRID = [
    (form, kind, name, transform)
    for i, (form, kind) in enumerate(KINDS)
    for j, name in enumerate(OPERATIONS)
    for k, transform in enumerate(TRANSFORMS)
    if kind == "dense" or (i + j + k) % len(TRANSFORMS) == 0
]


@pytest.mark.parametrize(("form", "kind", "name", "transform"), GRID)
@pytest.mark.sampled(every=29)
def test_operation(form, kind, name, transform):
    rng = np.random.default_rng(1)
    p, q = (parameters(rng, (DIM,), DIM, kind) for _ in range(2))
    x = rng.normal(size=(DIM, DIM)).astype(np.float32)
    operation = TRANSFORMS[transform](OPERATIONS[name][0])
    result = operation(build(form, kind, *p), build(form, kind, *q), x)
    assert_close(result, expected(name, *moments(form, *p), *moments(form, *q), x))
    assert {leaf.real.dtype for leaf in jax.tree.leaves(result)} == {np.dtype("float32")}


@pytest.mark.parametrize(("first", "second"), list(itertools.permutations(KINDS, 2)), ids="-".join)
@pytest.mark.sampled(every=53)
def test_mixed_pairs(first, second):
    rng = np.random.default_rng(2)
    p, q = parameters(rng, (2,), 3, first[1]), parameters(rng, (), 3, second[1])
    g, h = build(*first, *p), build(*second, *q)
    shared = [[x, x] for x in moments(second[0], *q)]
    names = "kl_divergence", "convolve", "product"
    results = jax.jit(lambda g, h: [OPERATIONS[name][0](g, h, None) for name in names])(g, h)
    for name, result in zip(names, results, strict=True):
        assert_close(result, expected(name, *moments(first[0], *p), *shared, np.zeros(2)))


@pytest.mark.parametrize(("form", "kind"), KINDS)
@pytest.mark.sampled(every=4)
def test_draws(form, kind):
    held = parameters(np.random.default_rng(3), (2,), 3, kind)
    g, count = build(form, kind, *held), 40_000
    x, density = g.sample_and_log_prob(KEY, count)
    assert_close(g.sample(KEY, (count,)), x, 1e-6)
    for i, (mean, covariance) in enumerate(zip(*moments(form, *held), strict=True)):
        draws = np.float64(x[:, i])
        assert_close((draws.mean(0), np.cov(draws.T)), (mean, covariance), 6 / count**0.5)
        assert_close(density[:, i], log_prob(mean, covariance, draws))


@pytest.mark.parametrize(("form", "kind"), KINDS)
@pytest.mark.sampled(every=8)
def test_traced_indices_agree_with_static_ones(form, kind):
    g = build(form, kind, *parameters(np.random.default_rng(4), (), 5, kind))

    def both(indices):
        return g.marginal(indices), g.condition(indices, [0.5, -1])

    rows = np.array([[3, 0], [-1, 2], [1, 1], [0, 5], [-6, 0]])
    marginals, conditionals = jax.vmap(both)(rows)
    for i in (0, 1):
        for traced, static in zip(
            (marginals[i], conditionals[i]), both(jnp.array(rows[i])), strict=True
        ):
            assert jax.tree.structure(traced) == jax.tree.structure(static)
            assert_close(law(traced), law(static))
    for result in (marginals, conditionals):
        assert result.is_valid.tolist() == [True, True, False, False, False]


@pytest.mark.parametrize(
    ("form", "kind"), [k for k in KINDS if k[1] not in ("kronecker", "blocks")]
)
@pytest.mark.sampled(every=4)
def test_form_and_structure_are_kept(form, kind):
    g = build(form, kind, *parameters(np.random.default_rng(5), (), 3, kind))
    for result in (g.marginal([2, 0]), g.condition(1, 0.0)):
        assert type(result) is type(g)
        assert type(result.matrix) is (gj.Dense if kind == "outside" else type(g.matrix))
    if kind in ("isotropic", "diagonal"):
        for result in (g.convolve(g), gj.product(g, g).gaussian, g.to_moment(), g.to_information()):
            assert type(result.matrix) is type(g.matrix)


@pytest.mark.parametrize(
    "indices", [slice(1, None, 2), [1, 3], (-3, -1), np.array([False, True, False, True])]
)
@pytest.mark.parametrize("form", ["moment", "information"])
def test_ways_to_name_coordinates(form, indices):
    held = parameters(np.random.default_rng(6), (), 4)
    mean, covariance = moments(form, *held)
    g = build(form, "dense", *held)
    assert_close(law(g.marginal(indices)), (mean[1::2], covariance[1::2, 1::2]))
    assert_close(law(g.marginal(slice(2))), (mean[:2], covariance[:2, :2]))
    assert_close(law(g.marginal(slice(None, None, -1))), (mean[::-1], covariance[::-1, ::-1]))
    assert_close(law(g.condition([], [])), (mean, covariance))


def test_product_of_one_is_itself():
    g = gj.Gaussian([1, 2], [[2, 1], [1, 2]])
    assert_close(fused(g), ([1, 2], [[2, 1], [1, 2]], 0))


@pytest.mark.parametrize("dim", [1, 2, 40, 5000])
@pytest.mark.sampled(every=3)
def test_confidence_radius_in_the_tails(dim):
    levels = np.float32([0, 1e-6, 0.01, 0.5, 0.999999, 1])
    radius = gj.Gaussian.standard(dim).confidence_radius(levels)
    np.testing.assert_allclose(radius, stats.chi.ppf(np.float64(levels), dim), rtol=2e-5)


def test_confidence_radius_where_its_square_underflows():
    levels = np.float32([1e-18, 1e-25, 1e-36])
    radius = gj.Gaussian.standard(1).confidence_radius(levels)
    np.testing.assert_allclose(radius, levels * np.sqrt(np.pi / 2), rtol=2e-5)


@pytest.mark.parametrize("dim", [100, 400])
def test_confidence_radius_at_the_smallest_levels(dim):
    levels = np.float32([2e-38, 1e-37, 1e-30])
    radius = gj.Gaussian.standard(dim).confidence_radius(levels)
    np.testing.assert_allclose(radius, stats.chi.ppf(np.float64(levels), dim), rtol=2e-5)


def test_correlations_at_extreme_scales():
    def correlations(factor):
        g = gj.Gaussian.from_cholesky(jnp.zeros(2), jnp.tril(factor))
        return jnp.stack([g.correlation[0, 1], g.partial_correlation[0, 1]])

    factor, slopes = np.float32([[1, 0], [0.6, 0.8]]), jax.jit(jax.jacrev(correlations))
    for scale in (1e-16, 1e16):
        assert_close(slopes(factor * scale) * scale, [[[0, 0], [0.64, -0.48]]] * 2)
    assert_close(correlations(factor * 1e19)[0], 0.6)
