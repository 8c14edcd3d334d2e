"""`stack`, `concatenate`, and the functions of singular pairs."""

import numpy as np
import pytest

import gaussjax as gj

from .helpers import assert_close, build, law, moments, parameters
from .operations import kl

LINE = gj.Singular.from_factor([[1], [2], [0]])


@pytest.mark.parametrize(
    ("first", "second", "result"),
    [
        ("moment low_rank", "moment low_rank", gj.LowRank),
        ("information isotropic", "information diagonal", gj.Diagonal),
        ("information dense", "moment blocks", gj.Dense),
        ("information diagonal", "moment singular", gj.Singular),
    ],
)
@pytest.mark.sampled(every=3)
def test_stack(first, second, result):
    rng, kinds = np.random.default_rng(0), [first.split(), second.split()]
    held = [
        parameters(rng, batch, 3, kind) for batch, (_, kind) in zip([(2,), ()], kinds, strict=True)
    ]
    stacked = gj.stack(build(*kind, *p) for kind, p in zip(kinds, held, strict=True))
    assert (stacked.batch_shape, type(stacked.matrix)) == ((2, 2), result)
    assert stacked.is_information == (kinds[0][0] == kinds[1][0] == "information")
    assert_close(law(stacked[0]), moments(kinds[0][0], *held[0]))
    assert_close(law(stacked[1, 1]), moments(kinds[1][0], *held[1]))


def test_stack_of_maps_and_bad_input():
    f = gj.LinearGaussian([[1]], None, [[1]])
    assert gj.stack([f, f, f]).batch_shape == (3,)
    with pytest.raises(ValueError, match="one structure"):
        gj.stack([f, gj.LinearGaussian([[1]], [0], [[1]])])
    with pytest.raises(ValueError, match="same dimension"):
        gj.stack([gj.Gaussian.standard(1), gj.Gaussian.standard(2)])
    for join in (lambda: gj.stack([]), gj.concatenate):
        with pytest.raises(ValueError, match="at least one"):
            join()


@pytest.mark.slow
def test_functions_of_singular_gaussians():
    p, q = (
        gj.Gaussian([0, 0, 0], LINE),
        gj.Gaussian([1, 2, 0], LINE).convolve(gj.Gaussian([0, 0, 0], LINE)),
    )
    full, one = gj.Gaussian.standard(3), np.ones((1, 1))
    assert_close(gj.kl_terms(p, q), [kl(np.zeros(1), one, np.ones(1), 2 * one), 0, 0])
    assert np.isinf(gj.kl_terms(p, full)).all()
    assert_close(gj.cross_entropy(p, q), p.entropy() + gj.kl_divergence(p, q))
    assert_close(gj.cross_entropy(p, full), (5 + 3 * np.log(2 * np.pi)) / 2)
    assert gj.cross_entropy(full, p) == np.inf
    assert_close(gj.wasserstein_squared(p, full), (5**0.5 - 1) ** 2 + 2)
    assert gj.mutual_information(p, 0) == np.inf
    assert_close(gj.mutual_information(p, 2), 0)
    assert gj.concatenate(p, full).matrix.rank == 4
