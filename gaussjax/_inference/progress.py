"""A progress bar that compiled code drives through a callback."""

import dataclasses
from typing import Any

from .._extras import require


@dataclasses.dataclass(unsafe_hash=True)
class Progress:
    """One bar for each run of at most `max_steps`. It is a static argument of `jit`."""

    max_steps: int
    bar: Any = dataclasses.field(default=None, compare=False)

    def __post_init__(self) -> None:
        self.open = require("tqdm.auto", "progress=True", "progress").tqdm

    def __call__(self, step: Any, log_likelihood: Any, goes_on: Any) -> None:
        if self.bar is None:
            self.bar = self.open(total=self.max_steps, desc="EM", unit="step")
        self.bar.set_postfix(log_likelihood_per_row=float(log_likelihood), refresh=False)
        self.bar.update(int(step) - self.bar.n)
        if not goes_on:
            self.bar.close()
            self.bar = None
