import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate

import gaussjax as gj

from .differences import check_derivatives
from .helpers import assert_close, law, parameters
from .operations import condition, log_prob, marginal

SADDLE = np.array([0.5, -1, 2]), np.array([[2, 1, 0.5], [1, -1, 0], [0.5, 0, 0]]), 0.25


def log_value(eta, precision, log_scale, x):
    return log_scale + eta @ x - x @ precision @ x / 2


def test_arithmetic_tracks_the_constant():
    other, x = (*parameters(np.random.default_rng(0), (), 3), -3.0), np.array([1, -2, 0.5])
    a, b = gj.GaussianPotential(*SADDLE), gj.GaussianPotential(*other)
    at_a, at_b = log_value(*SADDLE, x), log_value(*other, x)
    assert_close((a * b).log_value(x), at_a + at_b)
    assert_close((a / b).log_value(x), at_a - at_b)
    assert_close((a ** np.array([0, -1.5])).log_value(x), [0, -1.5 * at_a])
    assert_close(a.condition([2, 0], x[[2, 0]]).log_value(x[1:2]), at_a)
    assert_close(a.embed([3, 0, 1], 5).log_value([x[1], x[2], 7, x[0], 9]), at_a)


def test_marginal_of_an_indefinite_potential_is_its_integral():
    integral, _ = integrate.quad(
        lambda t: np.exp(log_value(*SADDLE, np.array([t, 1, -2]))), -30, 30
    )
    assert_close(
        gj.GaussianPotential(*SADDLE).marginal([2, 1]).log_value([-2, 1]), np.log(integral)
    )


def test_belief_propagation_on_a_tree_equals_the_dense_joint():
    rng, parents, leaves = np.random.default_rng(1), {1: 0, 2: 0, 3: 1, 4: 1}, (2, 3, 4)
    root = parameters(rng, (), 2)
    links = {child: (rng.normal(size=(2, 2)), *parameters(rng, (), 2)) for child in parents}
    readings = {leaf: rng.normal(size=1) for leaf in leaves}
    sensor = gj.LinearGaussian([[1, -1]], None, [[0.3]])

    local = {node: gj.GaussianPotential(np.zeros(2), np.zeros((2, 2))) for node in range(5)}
    local[0] = gj.Gaussian(*root).to_potential()
    local |= {leaf: sensor.likelihood(y) for leaf, y in readings.items()}
    # p(child | parent) is the likelihood of child − A parent − b = 0, over (parent, child).
    edges = {
        (parents[child], child): gj.LinearGaussian(np.hstack([a, -np.eye(2)]), b, noise).likelihood(
            [0, 0]
        )
        for child, (a, b, noise) in links.items()
    }

    def belief(node, without=None):
        neighbours = [sum(edge) - node for edge in edges if node in edge]
        messages = [message(other, node) for other in neighbours if other != without]
        return functools.reduce(operator.mul, messages, local[node])

    def message(source, target):
        own, other = ([0, 1], [2, 3]) if source < target else ([2, 3], [0, 1])
        edge = edges[min(source, target), max(source, target)]
        return (edge * belief(source, target).embed(own, 4)).marginal(other)

    # Every variable, then every reading, as a linear function of independent parts.
    coupling, offsets, noises = np.zeros((13, 13)), np.zeros(13), 0.3 * np.eye(13)
    offsets[:2], noises[:2, :2] = root
    for child, (a, b, noise) in links.items():
        own, parent = (
            slice(2 * child, 2 * child + 2),
            slice(2 * parents[child], 2 * parents[child] + 2),
        )
        coupling[own, parent], offsets[own], noises[own, own] = a, b, noise
    for i, leaf in enumerate(leaves):
        coupling[10 + i, 2 * leaf : 2 * leaf + 2] = 1, -1
    mixing, y = np.linalg.inv(np.eye(13) - coupling), np.concatenate(list(readings.values()))
    joint = mixing @ offsets, mixing @ noises @ mixing.T
    posterior = condition(*joint, [10, 11, 12], y)

    for node in range(5):
        assert_close(law(belief(node).normalize()), marginal(*posterior, [2 * node, 2 * node + 1]))
        assert_close(belief(node).log_normalizer(), log_prob(*marginal(*joint, [10, 11, 12]), y))


def test_batches_traced_indices_and_bad_members():
    precisions = jnp.array([[[2.0, 1], [1, -2]], [[2, 1], [0, 2]], [[2, 1], [1, 2]]])

    def run(precision, index):
        return gj.GaussianPotential([1, 1], precision).marginal(index)

    result = jax.jit(run)(precisions, 0)
    assert result.is_valid.tolist() == [False, False, True]
    assert_close((result[2].eta, result[2].precision), ([0.5], [[1.5]]))


def test_an_asymmetric_update_leaves_it_consistent():
    p = jax.tree.map(lambda x: jnp.triu(x) if x.ndim == 2 else x, gj.GaussianPotential(*SADDLE))
    x = np.array([1, 2, 3])
    assert_close(p.precision, p.precision.T)
    assert_close(p.log_value(x), log_value(*map(np.float64, (p.eta, p.precision, p.log_scale)), x))


@pytest.mark.usefixtures("x64")
def test_derivatives():
    def run(eta, precision, power):
        p = gj.GaussianPotential(eta, precision) ** power
        proper = p.condition([1, 2], eta[:2])
        return (
            p.marginal([2, 1]).log_value(eta[1:]),
            proper.log_normalizer(),
            law(proper.normalize()),
        )

    check_derivatives(run, *SADDLE[:2], 0.7)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: gj.GaussianPotential([0, 0], [[0, 1], [2, 0]]), "not symmetric"),
        (lambda p: gj.GaussianPotential([0], [[1]], np.nan), "log_scale holds NaN"),
        (lambda p: gj.GaussianPotential([0], np.eye(2)), "eta must have shape"),
        (lambda p: p.normalize(), "diverges"),
        (lambda p: p.log_normalizer(), "diverges"),
        (lambda p: p.marginal([0, 1]), "diverges"),
        (lambda p: p * p.embed([0, 1, 2], 4), "embed"),
        (lambda p: p.embed([0, 1], 4), "must name 3"),
        (lambda p: gj.Gaussian([0], gj.Singular([[0]])).to_potential(), "no precision"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call(gj.GaussianPotential(*SADDLE))
