"""Scores the anomaly example on the Skoltech Anomaly Benchmark, beside Hotelling's T²."""

import argparse
import os
import pathlib

import jax
import numpy as np
import pandas as pd

import gaussjax as gj
from gaussjax.examples.anomaly import detector, recordings

NORMAL_ROWS = 400
# The benchmark's own limit for eight sensors and 400 rows.
T_SQUARED_THRESHOLD = 54.6908
GROUPS = {"valve1": ["valve1"], "others": ["valve2", "other"]}


def t_squared(readings):
    """Alarms where the trailing median of five squared distances passes the threshold."""
    with jax.enable_x64():
        fitted = gj.Gaussian.fit(readings[:NORMAL_ROWS], ddof=1)
        squares = np.asarray(fitted.mahalanobis_squared(readings[NORMAL_ROWS:]))
    return pd.Series(squares).rolling(5).median().to_numpy() > T_SQUARED_THRESHOLD


def without_network(readings):
    """The detector's first step alone, with one fixed Gaussian for each sensor's errors."""
    expected, spread = detector.drift(readings, NORMAL_ROWS)
    errors = (readings - expected) / spread
    errors = (errors - errors[:NORMAL_ROWS].mean(0)) / errors[:NORMAL_ROWS].std(0)
    window = pd.DataFrame(errors**2 - 1).rolling(detector.WINDOW, min_periods=1)
    drop = window.sum().to_numpy().max(1)
    return drop[NORMAL_ROWS:] > detector.MARGIN * drop[:NORMAL_ROWS].max()


def lstm_vae(readings, seed=0):
    return detector.detect(jax.random.key(seed), readings, NORMAL_ROWS).alarm[NORMAL_ROWS:]


def load(data, folders):
    """Each file's readings, and its labels after the normal rows."""
    for path in sorted(path for name in folders for path in data.glob(f"skab/data/{name}/*.csv")):
        table = recordings.read(path, ["changepoint"]).sensors
        labels = table.pop("anomaly").to_numpy()[NORMAL_ROWS:] == 1
        yield table.to_numpy(), labels


def confusion(alarms, labels):
    """TP, FP, FN and TN."""
    return np.array([(a & b).sum() for a in (alarms, ~alarms) for b in (labels, ~labels)])


def line(method, files, counts):
    tp, fp, fn, tn = counts
    f1, false, missed = 2 * tp / (2 * tp + fp + fn), 100 * fp / (fp + tn), 100 * fn / (tp + fn)
    cells = method, files, f"{f1:.3f}", f"{false:.2f}", f"{missed:.2f}", *map(str, counts)
    return f"| {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.skab", description=__doc__)
    data = os.environ.get("GAUSSJAX_DATA")
    about = "the folder that holds a clone of SKAB, named skab; by default $GAUSSJAX_DATA"
    parser.add_argument("--data", type=pathlib.Path, default=data, required=not data, help=about)
    parser.add_argument("--seed", type=int, default=0, help="of the LSTM-VAE")
    options = parser.parse_args()
    groups = {name: list(load(options.data, folders)) for name, folders in GROUPS.items()}
    if not all(groups.values()):
        parser.error(f"found no labelled files in {options.data / 'skab/data'}")

    lines = ["| Method | Files | F1 | False alarms, % | Missed, % | TP | FP | FN | TN |"]
    lines.append("|---" * 9 + "|")
    methods = {
        "T²": t_squared,
        "AR(1) alone": without_network,
        "LSTM-VAE": lambda readings: lstm_vae(readings, options.seed),
    }
    for method, predict in methods.items():
        counts = {
            name: sum(confusion(predict(readings), labels) for readings, labels in files)
            for name, files in groups.items()
        }
        counts["pooled"] = sum(counts.values())
        lines += [line(method, *entry) for entry in counts.items()]
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
