"""The scores of a recording as text, as a CSV file and as a plot."""

import pathlib
from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from .detector import WINDOW, Scores
from .recordings import Recording

MOST_PANELS = 8


def _episodes(scores: Scores) -> np.ndarray:
    """The start and stop of each run of alarms."""
    return np.flatnonzero(np.diff(scores.alarm, prepend=False, append=False)).reshape(-1, 2)


def describe(recording: Recording, scores: Scores) -> Iterator[str]:
    yield f"{scores.alarm.sum()} rows raise the alarm, at a drop past {scores.threshold:.2f} nats."
    for start, stop in _episodes(scores):
        worst = pd.unique(scores.drops[start:stop].argmax(1))
        sensors = ", then ".join(recording.sensors.columns[worst])
        since = "".join(
            f", from {name} {time}" for name, time in recording.times.loc[start].items()
        )
        yield f"  Rows {start + 1}-{stop}{since}: {sensors}"
    for name, last in recording.sensors.apply(pd.Series.last_valid_index).items():
        if last + WINDOW < len(recording.sensors):
            yield f"{name} has no readings after row {last + 1}."


def _as_text(cell: str) -> str:
    """Keeps a spreadsheet from running the cell as a formula."""
    is_formula = cell.startswith(tuple("=+-@")) and pd.isna(pd.to_numeric(cell, errors="coerce"))
    return f"'{cell}" if is_formula else cell


def write_csv(recording: Recording, scores: Scores, path: pathlib.Path) -> None:
    names = recording.sensors.columns
    verdicts = {
        "drop": scores.drop,
        "threshold": scores.threshold,
        "alarm": scores.alarm.astype(int),
        "sensor": np.where(scores.alarm, names.map(_as_text)[scores.drops.argmax(1)], ""),
    }
    parts = [recording.times.map(_as_text), pd.DataFrame(verdicts)]
    for kind, values in {
        "drop": scores.drops,
        "mean": scores.mean,
        "stddev": scores.stddev,
    }.items():
        parts.append(pd.DataFrame(values, columns=f"{kind}: " + names))
    table = pd.concat(parts, axis=1).rename(columns=_as_text)
    table.set_axis(table.index + 1).to_csv(path, index_label="row")


def plot(recording: Recording, scores: Scores, normal_rows: int, path: pathlib.Path) -> None:
    """The drop, and below it the sensors that drop furthest, with the model's ±2σ band."""
    shown = np.argsort(-scores.drops.max(0))[:MOST_PANELS]
    figure = Figure(figsize=(10, 2 + 1.2 * len(shown)), layout="constrained")
    top, *axes = figure.subplots(1 + len(shown), sharex=True)
    rows = np.arange(1, len(scores.drop) + 1)
    top.plot(rows, scores.drop, color="black", linewidth=1)
    top.axhline(scores.threshold, color="C3", linestyle="--", linewidth=1)
    top.axvspan(1, normal_rows, color="0.9")
    top.set_yscale("symlog", linthresh=2 * scores.threshold)
    top.yaxis.set_major_formatter("{x:.3g}")
    top.set_title("Drop in log-likelihood, nats (grey: normal rows; red: alarm)", loc="left")
    for ax, i in zip(axes, shown, strict=True):
        mean, band = scores.mean[:, i], 2 * scores.stddev[:, i]
        ax.fill_between(rows, mean - band, mean + band, alpha=0.3, linewidth=0)
        ax.plot(rows, recording.sensors.iloc[:, i], ".", markersize=1.5)
        ax.set_title(recording.sensors.columns[i], loc="left", parse_math=False)
        is_blamed = scores.alarm & (scores.drops.argmax(1) == i)
        for panel in (top, ax):
            style = {"color": "C3", "alpha": 0.2, "transform": panel.get_xaxis_transform()}
            panel.fill_between(rows, 0, 1, where=is_blamed, linewidth=0, **style)
    axes[-1].set_xlabel("Row")
    figure.savefig(path, format="png", dpi=110)
