import io

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import stats

import gaussjax as gj

from .helpers import assert_close

MEAN, COVARIANCE = (
    np.float32([[1, 2, 3], [-4, 0, 1]]),
    np.float32([[4, 0, -1], [0, 1, 0], [-1, 0, 1]]),
)
PAIR = gj.Gaussian(MEAN, COVARIANCE)


def test_ellipses_hold_their_level():
    ax = Figure().subplots()
    assert gj.plot.ellipse(gj.Mixture(PAIR, weights=[1, 1]), level=0.8, indices=[2, 0], ax=ax) is ax
    circle = np.c_[np.cos(np.arange(9)), np.sin(np.arange(9))]
    for patch, mean in zip(ax.patches, MEAN, strict=True):
        gaps = patch.get_patch_transform().transform(circle) - mean[::-2]
        squares = (gaps @ np.linalg.inv(COVARIANCE[::-2, ::-2]) * gaps).sum(1)
        assert_close(stats.chi2.cdf(squares, 2), np.full(9, 0.8))
    assert ax.get_ylim()[0] < -7
    with pytest.raises(ValueError, match="Pass indices"):
        gj.plot.ellipse(PAIR, ax=ax)


def edges(ax, x):
    vertices = ax.collections[0].get_paths()[0].vertices
    heights = vertices[vertices[:, 0] == x, 1]
    return np.array([heights.min(), heights.max()])


def test_bands():
    ax = gj.plot.band([2, 0, 1], PAIR[0], level=0.9, ax=Figure().subplots())
    assert_close(ax.lines[0].get_xydata(), [[0, 2], [1, 3], [2, 1]])
    assert_close(edges(ax, 2), np.array(stats.norm.interval(0.9, 1, 2)))
    assert len(gj.plot.band([0, 1], PAIR, ax=Figure().subplots()).lines) == 3

    with pytest.raises(ValueError, match="level must be a scalar"):
        gj.plot.band([0, 1], PAIR.marginal([0, 1])[0], level=[0.5, 0.9], ax=ax)

    mixtures = gj.Mixture(PAIR.marginal(0), weights=[[1, 1], [1, 9]])
    ends = edges(gj.plot.band([0, 1], mixtures, level=0.9, ax=Figure().subplots()), 1)
    assert_close(stats.norm.cdf(ends[:, None], MEAN[:, 0], 2) @ [0.1, 0.9], [0.05, 0.95])


def test_pairplot_keeps_text_as_text():
    x, names = np.r_[MEAN, [[np.nan, 0, 0]]], ["$ spent, $\\", "b", "c"]
    mixture = gj.Mixture(PAIR, weights=[1, 3])
    figure = gj.plot.pairplot(
        mixture, x, groups=["_a", "$^$", "_a"], names=names, figure=Figure(layout="constrained")
    )
    figure.savefig(io.BytesIO())
    assert len(figure.axes) == 9
    assert len(figure.legends[0].texts) == 2
    grid, density = figure.axes[0].lines[-1].get_data()
    assert_close(density, stats.norm.pdf(grid[:, None], MEAN[:, 0], 2) @ [0.25, 0.75])
