"""Sheets of digits."""

import math
import pathlib
from collections.abc import Mapping

import numpy as np
from jaxtyping import Array, Float
from matplotlib.figure import Figure

COLUMNS = 20


def save_sheets(panels: Mapping[str, Float[Array, "images pixels"]], path: pathlib.Path) -> None:
    """Writes a PNG with a titled panel for each set of square images, with ink in [0, 1]."""
    rows = [len(images) // COLUMNS for images in panels.values()]
    figure = Figure(figsize=(10, 0.5 * sum(rows) + 0.35 * len(rows)), layout="constrained")
    axes = figure.subplots(len(panels), height_ratios=rows)
    for ax, (title, images) in zip(axes, panels.items(), strict=True):
        side = math.isqrt(images.shape[1])
        tiles = np.pad(images.reshape(-1, COLUMNS, side, side), [(0, 0), (0, 0), (1, 1), (1, 1)])
        sheet = tiles.swapaxes(1, 2).reshape(-1, COLUMNS * (side + 2))
        ax.imshow(sheet, cmap="gray_r", vmin=0, vmax=1)
        ax.set_title(title, loc="left")
        ax.set_axis_off()
    figure.savefig(path, format="png", dpi=120)
