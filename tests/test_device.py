"""Agreement with float64 at sizes where a GPU's reduced precision would show."""

import jax
import numpy as np
import pytest

from .helpers import FORMS, assert_close, build, moments, parameters
from .operations import OPERATIONS, expected


@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.sampled(every=19)
def test_large_matrices_keep_float32_digits(form, name):
    rng = np.random.default_rng(0)
    p, q = (parameters(rng, (3,), 137) for _ in range(2))
    x = np.float32(rng.normal(size=(3, 137)))

    def run(p, q, x):
        return OPERATIONS[name][0](build(form, "dense", *p), build(form, "dense", *q), x)

    assert_close(jax.jit(run)(p, q, x), expected(name, *moments(form, *p), *moments(form, *q), x))
