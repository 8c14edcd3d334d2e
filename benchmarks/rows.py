"""What is timed, on which inputs, and the least ratio that each row should reach."""

import dataclasses
import functools
import math

import numpy as np

from . import algebra, inference, models, operations, summaries  # noqa: F401  They fill CASES.
from .cases import CASES


@dataclasses.dataclass(frozen=True)
class Row:
    work: str
    count: int
    dim: int
    floor: float
    form: str = "moment"
    gradient: bool = False
    # Or "eager", outside `jit`; or "scan", one member at a time.
    way: str = "jit"
    float64: bool = False

    @property
    def name(self):
        marks = {"gradient": self.gradient, self.way: self.way != "jit", "float64": self.float64}
        kinds = [mark for mark, holds in marks.items() if holds]
        return " ".join([f"{self.work} {self.count} x {self.dim} {self.form}", *kinds])


# Work, count, dimensions, and the floors for the value and for value with gradient.
_TABLE = [
    ("batch", 1_000_003, (1, 3), 10, 8),
    ("batch", 61_003, (2, 3, 4), 10, 8),
    ("batch", 29_501, (5, 7, 8), 4, 3),
    ("batch", 8_111, (9, 14, 16), 2, 2),
    ("batch", 2_039, (23, 30, 61), 1, 1),
    ("batch", 101, (131,), 1, 1),
    ("batch", 23, (17,), 1, 1),
    ("points", 1, (5,), 1, 1),
    ("points", 903_001, (3,), 5, 3),
    ("points", 301_007, (8,), 2, 2),
    ("points", 99_013, (60,), 2, 2),
    ("points", 1, (1_907, 3_989), 1, 2),
    ("kl", 30_211, (6,), 4, 3),
    ("kl", 2_003, (19,), 1, 1),
    ("condition", 30_211, (6,), 4, 3),
    ("condition", 2_003, (19,), 1, 1),
    ("sample", 203_003, (3, 8, 61), 1 / 1.25, None),
    *(
        (f"diagonal_{term}", count, (dim,), 1 / 1.1, 1 / 1.1)
        for term in ("sample", "kl", "log_prob")
        for count, dim in ((250, 20), (8_210, 50))
    ),
    ("eager", 1, (3,), 5, None),
    ("scan", 211, (301,), 1, None),
    *(
        (work, count, (dim,), case.floor, case.floor if case.gradient else None)
        for work, case in CASES.items()
        for count, dim in case.sizes
    ),
]


def _forms(work):
    return (
        ("moment",) if work.startswith("diagonal") or work in CASES else ("moment", "information")
    )


# Work, count and dimension of the rows that are also timed in the other ways of calling.
_BATCHES = [
    ("batch", 9_001, 3),
    ("batch", 4_003, 6),
    ("batch", 1_511, 13),
    ("batch", 701, 26),
    ("kl", 3_001, 4),
]
_BATCHES += [("condition", 3_001, 5), ("update_batch", 3_001, 3)]
_OTHERS = [("points", 70_001, 41), ("em_full", 30_011, 6), ("kalman_likelihood", 3_001, 3)]


def _other_ways():
    def row(sizes, **way):
        return Row(*sizes, floor=1, **way)

    return [
        *(row(sizes, way="scan", gradient=g) for sizes in _BATCHES for g in (False, True)),
        *(row(sizes, way="eager") for sizes in _BATCHES + _OTHERS[:1]),
        *(row(sizes, float64=True) for sizes in _BATCHES + _OTHERS),
    ]


def _scaled(rows, scale):
    return [
        dataclasses.replace(row, count=math.ceil(row.count * scale)) if row.count > 1 else row
        for row in rows
    ]


def all_rows(scale=1.0):
    """Every row; `scale` changes the counts, to try sizes that nothing was tuned on."""
    return _scaled(_plain_rows() + _other_ways(), scale)


def _plain_rows():
    return [
        Row(work, count, dim, floor, form, gradient)
        for work, count, dims, *floors in _TABLE
        for dim in dims
        for form in _forms(work)
        for gradient, floor in zip((False, True), floors, strict=True)
        if floor is not None
    ]


# Work, dimension, and how many times the count a GPU takes.
_TYPICAL = [
    ("batch", 3, 33),
    ("batch", 7, 14),
    ("batch", 14, 12),
    ("batch", 30, 10),
    ("batch", 61, 4),
    ("points", 3, 10),
    ("points", 60, 10),
    ("points", 1_907, 1),
    ("kl", 6, 13),
    ("condition", 6, 13),
    ("diagonal_kl", 50, 50),
    ("em_full", 8, 20),
    ("kalman_many_models", 4, 100),
    ("gp_evidence", 3, 3),
]


def _typical_rows(scale):
    wanted = {(work, dim, "moment") for work, dim, _ in _TYPICAL}
    rows = [row for row in _scaled(_plain_rows(), scale) if (row.work, row.dim, row.form) in wanted]
    # Of two counts at one dimension, the later.
    return list({(row.work, row.dim, row.gradient): row for row in rows}.values())


def quick_rows(scale=1.0):
    """Without the gradients and the largest matrices, whose peers take longest."""
    return [row for row in _typical_rows(scale) if not row.gradient and row.dim < 61]


def device_rows(scale=1.0):
    """The floors are a CPU's, so these only have to keep up."""
    growth = {(work, dim): times for work, dim, times in _TYPICAL}
    return [
        dataclasses.replace(
            row, count=row.count * growth[row.work, row.dim], floor=min(row.floor, 1)
        )
        for row in _typical_rows(scale)
    ]


def given_coordinates(dim):
    """What a conditioning row observes: not a leading block, which needs no reordering."""
    return list(range(1, dim, 2))


class Inputs:
    """Seeded float32 arrays."""

    def __init__(self):
        self.rng = np.random.default_rng(0)

    def normal(self, *shape):
        return self.rng.standard_normal(shape, np.float32)

    def positive(self, *shape):
        return 0.5 + self.rng.random(shape, np.float32)

    def gaussian(self, dim, *batch):
        root = self.normal(*batch, dim, dim)
        matrix = root @ root.mT / dim + np.eye(dim, dtype=np.float32)
        return [self.normal(*batch, dim), (matrix + matrix.mT) / 2]

    def low_rank(self, dim, rank, *batch):
        return [
            self.normal(*batch, dim),
            self.positive(*batch, dim),
            self.normal(*batch, dim, rank),
        ]


def inputs(row):
    """The parameters, which a gradient row differentiates, and the data."""
    source, count, dim = Inputs(), row.count, row.dim
    if row.work in CASES:
        return CASES[row.work].make(source, count, dim)[:2]
    normal, gaussian = source.normal, functools.partial(source.gaussian, dim)
    match row.work:
        case "batch":
            return gaussian(count), [normal(count, dim)]
        case "points" | "scan":
            return gaussian(), [normal(count, dim)]
        case "eager":
            return gaussian(), [normal(dim)]
        case "kl":
            return gaussian(count) + gaussian(count), []
        case "condition":
            return gaussian(count), [normal(count, len(given_coordinates(dim)))]
        case "sample":
            return gaussian(), []
        case "diagonal_sample" | "diagonal_kl":
            return [normal(count, dim), normal(count, dim)], []
        case "diagonal_log_prob":
            return [normal(count, dim), normal(count, dim)], [normal(count, dim)]
    raise ValueError(row.work)
