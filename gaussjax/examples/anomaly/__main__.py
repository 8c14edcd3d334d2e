"""Learns each recording's first rows with an LSTM-VAE, and finds anomalies in the rest."""

import pathlib
from collections.abc import Sequence

import jax

from .._options import parser_for, positive
from . import detector, report
from .recordings import Recording, read, simulate


def _check(recording: Recording, normal_rows: int) -> None:
    if len(recording.sensors) <= normal_rows:
        raise ValueError(
            f"It has {len(recording.sensors)} rows, so none is left to judge after the first "
            f"{normal_rows}. Lower --normal-rows."
        )
    for name, count in recording.sensors[:normal_rows].count().items():
        if count < detector.LEAST_READINGS:
            raise ValueError(
                f"Column {name!r} has {count} readings in the first {normal_rows} rows, and needs "
                f"{detector.LEAST_READINGS}. Raise --normal-rows, or pass the column to --ignore."
            )


def _stems(files: Sequence[pathlib.Path]) -> list[str]:
    """A name for the results of each file, numbered if two would be the same."""
    stems = [f"{file.stem}-scores" for file in files]
    is_unique = len({stem.lower() for stem in stems}) == len(stems)
    return stems if is_unique else [f"{i}-{stem}" for i, stem in enumerate(stems, 1)]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = parser_for("anomaly", __doc__, epochs=detector.EPOCHS)
    add = parser.add_argument
    add("files", nargs="*", type=pathlib.Path, metavar="FILE.csv", help="else a simulated rig")
    add("--normal-rows", type=positive, default=400, help="how many rows at the start are normal")
    labels = ["anomaly", "changepoint"]
    add("--ignore", action="append", default=labels, metavar="COLUMN", help="not a sensor")
    add("--output", type=pathlib.Path, default=".", help="the folder for the scores and plots")
    options = parser.parse_intermixed_args(arguments)
    if options.normal_rows < detector.LEAST_ROWS:
        parser.error(f"--normal-rows must be at least {detector.LEAST_ROWS}")

    # Every file is read before the first is learned, so that a bad one fails at once.
    jobs, files = [], options.files or [None]
    for file, stem in zip(files, _stems(options.files) or ["rig-scores"], strict=True):
        title = file or "No file was given, so this is a simulated pump rig"
        table, picture = (options.output / f"{stem}.{kind}" for kind in ("csv", "png"))
        try:
            if table.resolve() in map(pathlib.Path.resolve, options.files):
                raise ValueError(f"Its scores would replace {table}. Choose another --output.")
            recording = read(file, options.ignore) if file else simulate(options.seed)
            _check(recording, options.normal_rows)
            options.output.mkdir(parents=True, exist_ok=True)
        except (OSError, ValueError) as error:
            parser.exit(1, f"{title}: {error}\n")
        jobs.append((title, recording, table, picture))

    for title, recording, table, picture in jobs:
        print(f"{title}\nSensors: {list(recording.sensors)}")
        print(f"Time: {list(recording.times)}. Ignored: {recording.ignored}", flush=True)
        key, readings = jax.random.key(options.seed), recording.sensors.to_numpy()
        scores = detector.detect(key, readings, options.normal_rows, options.epochs)
        print(*report.describe(recording, scores), sep="\n")
        report.write_csv(recording, scores, table)
        report.plot(recording, scores, options.normal_rows, picture)
        print(f"Wrote {table} and {picture}")


if __name__ == "__main__":
    main()
