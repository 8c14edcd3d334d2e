import math
import os
import pathlib
import re
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import gaussjax as gj

from .helpers import assert_close
from .sharded_work import IN_TWO_PROCESSES, ROWS, WORK, rows


def sharded(x, axis_type):
    mesh = jax.make_mesh((4,), ("rows",), (axis_type,), devices=jax.devices("cpu"))
    return jax.device_put(x, NamedSharding(mesh, PartitionSpec("rows")))


def largest_exchange(compiled):
    """The most entries that any collective but a sum moves between devices."""
    lines = re.findall(
        r"= (.*?) (?:all-gather|all-to-all|collective-permute)\(", compiled.as_text()
    )
    shapes = re.findall(r"\[([\d,]+)\]", "".join(lines))
    return max((math.prod(map(int, shape.split(","))) for shape in shapes), default=0)


@pytest.mark.sampled(every=19)
@pytest.mark.parametrize(
    ("axis_type", "dim"), [(AxisType.Explicit, 12), (AxisType.Auto, 3)], ids=["explicit", "auto"]
)
@pytest.mark.parametrize("name", WORK)
def test_four_devices_give_one_answer_and_gather_nothing(name, axis_type, dim):
    x = sharded(rows(dim), axis_type)
    with jax.set_mesh(x.sharding.mesh):
        compiled = jax.jit(WORK[name]).lower(x).compile()
        found = compiled(x)
    assert largest_exchange(compiled) < ROWS / 4
    assert_close(found, jax.jit(WORK[name])(rows(dim)), 5e-5)


def test_the_search_for_gathers_finds_them():
    x = sharded(rows(3), AxisType.Auto)
    assert largest_exchange(jax.jit(lambda x: jax.numpy.linalg.qr(x).R).lower(x).compile()) >= ROWS


def test_outside_jit_the_results_stay_sharded():
    x = sharded(rows(3), AxisType.Explicit)
    scores = gj.Gaussian.fit(x).log_prob(x)
    assert scores.sharding.spec == PartitionSpec("rows")
    assert_close(scores, gj.Gaussian.fit(rows(3)).log_prob(rows(3)))
    with pytest.raises(ValueError, match="NaN"):
        gj.Gaussian.fit(x / 0)
    assert_close(gj.Gaussian(x, np.eye(3))[5].mean, rows(3)[5])
    with pytest.raises(ValueError, match="Batch member.*must be positive"):
        gj.Gaussian.diagonal(x, variance=x)


@pytest.mark.slow
def test_two_processes_over_loopback(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    environment = {name: x for name, x in os.environ.items() if "proxy" not in name.lower()}
    options = {
        "cwd": pathlib.Path(__file__).parents[1],
        "env": environment | {"JAX_PLATFORMS": "cpu"},
    }
    command = [sys.executable, "-m", "tests.sharded_work", address]
    pair = [subprocess.Popen([*command, str(i), tmp_path / f"{i}.npz"], **options) for i in (0, 1)]
    try:
        assert [process.wait(400) for process in pair] == [0, 0]
    finally:
        for process in pair:
            process.kill()
    expected = jax.tree.leaves([jax.jit(WORK[name])(rows(3)) for name in IN_TWO_PROCESSES])
    for i in (0, 1):
        assert_close(tuple(np.load(tmp_path / f"{i}.npz").values()), expected, 5e-5)
