import collections

import jax
import jax.numpy as jnp
import pytest

import gaussjax as gj
from gaussjax._linalg import tuning

# The library must work for users who forbid implicit promotion.
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_num_cpu_devices", 4)


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="run every test and every case")
    parser.addoption("--left-out", action="store_true", help="run only what is usually left out")
    parser.addoption("--portable", action="store_true", help="choose kernels as a GPU does")


def pytest_configure(config):
    if config.getoption("portable"):
        tuning.CPU = tuning.SHARDED_CPU = tuning.PORTABLE


def pytest_collection_modifyitems(config, items):
    """Each case compiles its own programs, so all of them take well over half an hour."""
    if config.getoption("exhaustive"):
        return
    seen, kept, left_out = collections.Counter(), [], []
    for item in items:
        marker, test = item.get_closest_marker("sampled"), item.nodeid.partition("[")[0]
        is_skipped = marker and seen[test] % marker.kwargs["every"]
        (left_out if is_skipped or item.get_closest_marker("slow") else kept).append(item)
        seen[test] += 1
    if config.getoption("left_out"):
        kept, left_out = left_out, kept
    config.hook.pytest_deselected(items=left_out)
    items[:] = kept


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace.update(gj=gj, jax=jax, jnp=jnp)


@pytest.fixture(autouse=True, scope="module")
def _free_compiled_code():
    yield
    jax.clear_caches()


@pytest.fixture
def default_promotion():
    """For tests that run optax or the docs, which rely on it."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield
