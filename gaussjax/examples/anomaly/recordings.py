"""Sensor readings, from a CSV file or from a simulated rig."""

import csv
import io
import pathlib
import re
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import pandas as pd

# Squares must not overflow.
LARGEST = 1e150
MISSING = ["", "na", "n/a", "#n/a", "nan", "null"]
# The whole name, so that "run time" and "leak index" stay sensors, as does T.
TIME_NAME = re.compile(
    r"(t|(?i:(time|stamp|date|elapsed|unix|epoch|ts|sec(ond)?s?|index|unnamed: 0|[ _])*))"
    r"( ?[(\[_](?i:[mun]?s|sec|min|h|utc)[)\]]?)?"
)
CLOCK_OR_DATE = r".*\d:\d\d.*|\d{1,4}([-/. ])(\d\d?|[A-Za-z]{3,9})\1\d{2,4}"
# 1,234 could be a thousand times 1.234, so it does not settle what a comma means.
DECIMAL_COMMA = r"(?![-+]?[1-9]\d{0,2},\d{3}$)[-+]?\d*,\d+([eE][-+]?\d+)?"


class Recording(NamedTuple):
    """Tables with the same rows. `times` holds text, and `sensors` NaN where one is missing."""

    times: pd.DataFrame
    sensors: pd.DataFrame
    ignored: list[str]


def simulate(seed: int, rows: int = 1200) -> Recording:
    """A pump whose flow sags in rows 601–750, and whose vibration triples in rows 901–1000."""
    rng, t = np.random.default_rng(seed), np.arange(rows)
    noise = rng.normal(size=(5, rows))
    sensors = {
        "flow": 32 + 0.4 * noise[0] - 1.5 * ((t >= 600) & (t < 750)),
        "vibration": 0.04 + 0.001 * noise[1] * np.where((t >= 900) & (t < 1000), 3, 1),
        "current": 1.2 + 0.3 * np.sin(t / 4) + 0.02 * noise[2],
        "temperature": 70 + 0.05 * noise[3].cumsum(),
        "pressure": 2 + 0.5 * np.cos(t / 4) + 0.03 * noise[4],
    }
    table = pd.DataFrame(sensors).mask(rng.random((rows, len(sensors))) < 0.02)
    return Recording(pd.DataFrame({"seconds": t.astype(str)}), table, [])


def _cells(path: pathlib.Path) -> pd.DataFrame:
    """The file's text, with the header's names for columns and line numbers for rows."""
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError("It is not UTF-8 text. Save it as CSV in UTF-8.") from None
    if not text.strip(',;" \t\n'):
        raise ValueError("It is empty.")
    text = re.sub(r"(?m)^ +$", "", text)
    blank_lines = len(text) - len(text := text.lstrip("\n"))
    header = re.sub(r'"[^"]*"', "", text[:100_000]).partition("\n")[0]
    separator = max("\t;,", key=lambda mark: re.sub(r"\(.*?\)", "", header).count(mark))
    separator = separator if separator in header else ","
    options = {"header": None, "dtype": str, "keep_default_na": False, "skip_blank_lines": False}
    try:
        cells = pd.read_csv(io.StringIO(text), sep=separator, engine="python", **options)
    except (pd.errors.ParserError, csv.Error) as error:
        raise ValueError(f"{error}. The first line must name every column.") from None
    cells.index += 1 + blank_lines

    # In a table of one column, a blank line is an empty cell.
    cells = cells.fillna("") if cells.shape[1] == 1 else cells.dropna(how="all")
    for line in cells.index[cells.isna().any(axis=1)][:1]:
        raise ValueError(f"Line {line} has fewer cells than the header.")
    cells = cells.map(str.strip)
    is_filled = cells != ""
    cells = cells.loc[: is_filled.any(axis=1).iloc[::-1].idxmax(), is_filled.any()]
    names = pd.Index(cells.iloc[0])
    is_number = pd.to_numeric(names.str.replace(",", "."), errors="coerce").notna()
    if (is_number | names.str.lower().isin(MISSING) | names.str.fullmatch(CLOCK_OR_DATE)).all():
        raise ValueError(f"The first line must name the columns, but holds {names.tolist()}.")
    for name in names[names.duplicated()][:1]:
        raise ValueError(f"Two columns are named {name!r}. The first line must name every column.")
    return cells.iloc[1:].set_axis(names, axis=1)


def _is_time(column: pd.Series, is_first: bool) -> bool:
    filled, is_named = column[column != ""], bool(TIME_NAME.fullmatch(str(column.name)))
    is_clock = filled.str.fullmatch(CLOCK_OR_DATE)
    if (is_named or is_first) and is_clock.mean() > 0.5:
        for line, cell in filled[~is_clock].head(1).items():
            raise ValueError(f"Column {column.name!r}, line {line}: {cell!r} is not a time.")
        options = {"format": "mixed", "errors": "coerce", "utc": True}
        orders = [pd.to_datetime(filled[:100], dayfirst=way, **options) for way in (False, True)]
    elif is_named and len(filled):
        orders = [pd.to_numeric(filled.str.replace(",", "."), errors="coerce")]
        # A reading with such a name would go both ways.
        steps = np.sign(orders[0].diff()[1:])
        if orders[0].isna().any() or (steps < 0).mean() > 0.05 and (steps > 0).any():
            return False
    else:
        return False
    if any(order.is_monotonic_increasing for order in orders):
        return True
    if any(order.is_monotonic_decreasing for order in orders):
        raise ValueError(f"Column {column.name!r} runs backward. Put the oldest row first.")
    return True


def _has_decimal_commas(cells: pd.DataFrame) -> bool:
    """The majority decides, so that an error points at the odd cell."""
    commas = points = 0
    for _, column in cells.items():
        # A comma in every cell of a column can at worst change its unit.
        is_uniform = column[column != ""].str.contains(",").all()
        commas += column.str.fullmatch(r".*\d,\d.*" if is_uniform else DECIMAL_COMMA).sum()
        points += column.str.fullmatch(r"[-+]?\d*\.\d+.*").sum()
    return commas > points


def _numbers(column: pd.Series, has_decimal_commas: bool) -> pd.Series:
    text = column.str.translate(str.maketrans(",.", ".,")) if has_decimal_commas else column
    numbers = pd.to_numeric(text.str.replace("−", "-"), errors="coerce").astype(float)
    is_bad = ~(abs(numbers) < LARGEST) & ~column.str.lower().isin(MISSING)
    for line, cell in column[is_bad].head(1).items():
        mark = "comma" if has_decimal_commas else "point"
        raise ValueError(
            f"Column {column.name!r}, line {line}: {cell!r} is not a number below {LARGEST} with a "
            f"decimal {mark}. Correct or empty the cell, or pass the column to --ignore."
        )
    return numbers


def read(path: pathlib.Path, ignore: Collection[str] = ()) -> Recording:
    """Every column is a sensor, unless it tells the time or is in `ignore`."""
    cells = _cells(path)
    ignored = [name for name in cells if name.lower() in map(str.lower, ignore)]
    cells = cells.drop(columns=ignored)
    times = cells[[name for name in cells if _is_time(cells[name], name == cells.columns[0])]]
    cells = cells.drop(columns=times.columns)
    if cells.empty:
        raise ValueError("It has no sensor readings.")
    commas = _has_decimal_commas(cells)
    sensors = pd.DataFrame({name: _numbers(cells[name], commas) for name in cells})
    return Recording(times.reset_index(drop=True), sensors.reset_index(drop=True), ignored)
