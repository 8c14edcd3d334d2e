"""The register of rows that bring their own inputs and contenders.

A case takes random `inputs`, a count and a dimension. It returns the parameters, the data,
and every library's function of them.
"""

import dataclasses
from collections.abc import Callable

OURS, HAND = "gaussjax", "by hand"


@dataclasses.dataclass(frozen=True)
class Case:
    make: Callable
    sizes: tuple
    floor: float
    gradient: bool
    # Whether every argument starts with the count, so that `vmap` is timed too.
    mapped: bool


CASES = {}


def case(*sizes, floor=1, gradient=False, mapped=False):
    def register(make):
        CASES[make.__name__] = Case(make, sizes, floor, gradient, mapped)
        return make

    return register
