"""Pictures of Gaussians, batches and mixtures, drawn with Matplotlib.

Each function draws on the axes or figure it is given, or else on a new or current one, and
returns it. Other keywords go to Matplotlib.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ._distributions.base import AbstractGaussian
from ._distributions.mixture import Mixture
from ._distributions.normal import Normal
from ._extras import require
from ._indices import Indices
from ._inputs import Values, as_scalar

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

__all__ = ["band", "ellipse", "pairplot"]

Law = AbstractGaussian | Mixture


def _matplotlib(module: str) -> Any:
    return require(f"matplotlib.{module}", "gj.plot", "plot")


def _members(law: Law) -> Iterator[tuple[float, AbstractGaussian]]:
    """Each Gaussian that can be drawn, beside its weight."""
    if not isinstance(law, Law):
        raise TypeError(f"Expected a Gaussian or a Mixture, got {type(law).__name__}.")
    if not np.all(law.is_valid):
        raise ValueError("A member is not valid, so it cannot be drawn; see is_valid.")
    gaussians = law.components if isinstance(law, Mixture) else law
    weights = np.asarray(law.weights) if isinstance(law, Mixture) else np.ones(law.batch_shape)
    gaussians = gaussians.broadcast_to(weights.shape)
    return ((weight, gaussians[index]) for index, weight in np.ndenumerate(weights) if weight > 0)


def ellipse(
    law: Law,
    *,
    level: float | Sequence[float] = 0.95,
    indices: Indices | None = None,
    ax: "Axes | None" = None,
    **style: Any,
) -> "Axes":
    """Outlines the region that holds `level` of each member's or component's mass.

    Beyond two dimensions, `indices` picks the two coordinates.
    """
    members = [g if indices is None else g.marginal(indices) for _, g in _members(law)]
    if any(g.dim != 2 for g in members):
        raise ValueError(f"An ellipse needs 2 coordinates, got {members[0].dim}. Pass indices.")
    ax = ax or _matplotlib("pyplot").gca()
    for g in members:
        lengths, directions = map(np.asarray, g.principal_axes())
        angle = math.degrees(math.atan2(directions[1, 0], directions[0, 0]))
        for radius in np.asarray(g.confidence_radius(level)).flat:
            centre, sizes = np.asarray(g.mean), 2 * radius * lengths
            options = {"angle": angle, "fill": False, **style}
            ax.add_patch(_matplotlib("patches").Ellipse(centre, *sizes, **options))
            style.pop("label", None)
    ax.autoscale_view()
    return ax


def band(
    x: Values,
    law: Law | Normal,
    *,
    level: float = 0.95,
    ax: "Axes | None" = None,
    **style: Any,
) -> "Axes":
    """Draws the mean against x `(n,)`, in a band that holds `level` of each value's mass.

    `law` is a `Normal` of n elements, a Gaussian of dimension n, or a batch of n Gaussians
    or mixtures, which gets a band for each coordinate.
    """
    places, level = np.asarray(x), float(as_scalar(level, "level", float))
    curves: tuple[Any, ...]
    if isinstance(law, Mixture):
        curves = law.mean, *_mixture_interval(law, level)
    else:
        each = law if isinstance(law, Normal) else law.marginals()
        curves = each.mean, *each.interval(level)
    if places.ndim != 1 or curves[0].ndim > 2 or curves[0].shape[:1] != places.shape:
        raise ValueError(
            f"x must have shape (n,), and the mean (n,) or (n, d); got {places.shape} and "
            f"{curves[0].shape}."
        )
    ax, order = ax or _matplotlib("pyplot").gca(), np.argsort(places)
    for mean, lower, upper in np.reshape(curves, (3, len(places), -1))[:, order].transpose(2, 0, 1):
        (line,) = ax.plot(places[order], mean, **style)
        ax.fill_between(places[order], lower, upper, color=line.get_color(), alpha=0.25, lw=0)
    return ax


def _mixture_interval(mixture: Mixture, level: float) -> list[np.ndarray]:
    """Each coordinate's central interval, by bisection between its components' own."""
    parts, weights = mixture.components.marginals(), np.asarray(mixture.weights)[..., None]
    ends = []
    for end, share in zip(parts.interval(level), ((1 - level) / 2, (1 + level) / 2), strict=True):
        low, high = np.min(end, -2, keepdims=True), np.max(end, -2, keepdims=True)
        for _ in range(30):
            middle = (low + high) / 2
            is_short = (weights * np.asarray(parts.cdf(middle))).sum(-2, keepdims=True) < share
            low, high = np.where(is_short, middle, low), np.where(is_short, high, middle)
        ends.append(high[..., 0, :])
    return ends


def _densities(ax: "Axes", law: Law, coordinate: int, limits: np.ndarray) -> None:
    grid = np.linspace(limits[0], limits[1], 400)
    curves = [w * np.exp(g.marginal(coordinate).log_prob(grid[:, None])) for w, g in _members(law)]
    is_one_mixture = isinstance(law, Mixture) and not law.batch_shape
    ax.plot(grid, np.transpose(curves), "k--" if is_one_mixture else "k", linewidth=0.8)
    if is_one_mixture:
        ax.plot(grid, np.sum(curves, 0), "k", linewidth=1.2)


def _verbatim(text: Any) -> str:
    # Matplotlib reads what stands between dollar signs as mathematics.
    return str(text).replace("$", r"\$")


def pairplot(
    law: Law,
    x: Values | None = None,
    *,
    groups: Values | None = None,
    names: Sequence[str] | None = None,
    level: float = 0.95,
    figure: "Figure | None" = None,
) -> "Figure":
    """A d × d grid: each pair's ellipses, and on the diagonal each coordinate's density.

    Rows of data x `(n, d)` appear as points and histograms, coloured by their `groups`.
    """
    edges = [np.asarray(g.marginals().interval(0.998)) for _, g in _members(law)]
    dim, rows = law.dim, np.empty((0, law.dim)) if x is None else np.asarray(x, float)
    tags = np.zeros(len(rows)) if groups is None else np.asarray(groups)
    names = [f"x[{i}]" for i in range(dim)] if names is None else list(names)
    if rows.shape[1:] != (dim,) or tags.shape != rows.shape[:1] or len(names) != dim:
        raise ValueError(
            f"x, groups and names must have shapes (n, {dim}), (n,) and ({dim},); got "
            f"{rows.shape}, {tags.shape} and ({len(names)},)."
        )
    extent = np.concatenate([rows, *edges])
    limits = np.stack([np.nanmin(extent, 0), np.nanmax(extent, 0)], -1)
    kinds, membership = np.unique(tags, return_inverse=True)
    clouds = [rows[membership == k] for k in range(len(kinds))]
    colors = [f"C{k}" for k in range(len(kinds))]

    figure = figure or _matplotlib("pyplot").figure(figsize=(2.2 * dim,) * 2, layout="constrained")
    grid = figure.subplots(dim, dim, sharex="col", squeeze=False)
    for i, j in itertools.product(range(dim), repeat=2):
        ax = grid[i, j]
        if i != j:
            for cloud, color in zip(clouds, colors, strict=True):
                ax.scatter(cloud[:, j], cloud[:, i], s=7, color=color, alpha=0.7, linewidth=0)
            ellipse(law, level=level, indices=[j, i], ax=ax, linewidth=0.8)
        else:
            if clouds:
                columns = [cloud[:, i] for cloud in clouds]
                bars: dict[str, Any] = {
                    "density": True,
                    "stacked": True,
                    "color": colors,
                    "alpha": 0.6,
                }
                ax.hist(columns, 20, range=tuple(limits[i]), **bars)
            _densities(ax, law, i, limits[i])
            ax.set_yticks([])
        ax.set(xlabel=_verbatim(names[j]), ylabel=_verbatim(names[i]))
        ax.label_outer()
    if groups is not None:
        handles = [_matplotlib("patches").Patch(color=color) for color in colors]
        figure.legend(handles, list(map(_verbatim, kinds)), loc="outside upper center", ncols=6)
    return figure
