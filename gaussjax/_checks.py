"""Compiling the library's operations, and reporting bad values in their inputs.

An operation marks a bad member with NaN, and that is all that compiled code does by
default. Its faults are worked out only when someone can be told: when a concrete
result is not finite, or inside `runtime_checks`.
"""

import collections
import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from . import _sharding
from ._inputs import Values, as_array, common_dtype, is_float_array, is_traced, promote
from ._linalg import factors

# Maps each message to the members that it applies to. The first that applies is raised.
Faults = Callable[[], Mapping[str, Bool[Array, "..."]]]

_enabled = jax.make_user_context(default_value=False)


@contextlib.contextmanager
def runtime_checks() -> Iterator[None]:
    """Makes compiled code raise the named errors, where it would otherwise give NaN.

    Functions are traced anew inside the block, with a host callback for each check.
    It is for debugging: callbacks are slow, and `jax.export` refuses them. JAX wraps
    the error in one of its own, whose text includes the message.

    >>> build = jax.jit(lambda variance: gj.Gaussian.diagonal([0.0], variance=variance))
    >>> bool(build(-1.0).is_valid)
    False
    >>> with gj.runtime_checks():
    ...     try:
    ...         jax.block_until_ready(build(-1.0))
    ...     except Exception as error:
    ...         print("must be positive" in str(error))
    True
    """
    with _enabled(True):
        yield


def _raise_first(faults: Mapping[str, Any]) -> None:
    for message, members in faults.items():
        bad = np.argwhere(np.asarray(members))
        if len(bad) and np.ndim(members):
            more = f" and {len(bad) - 1} more" if len(bad) > 1 else ""
            raise ValueError(f"Batch member {bad[0].tolist()}{more}: {message}")
        if len(bad):
            raise ValueError(message)


def _raise_when_run[T](result: T, faults: Mapping[str, Array]) -> T:
    """Makes `result` depend on a callback, so that the check cannot be optimised away."""

    def report(*members: np.ndarray) -> np.ndarray:
        _raise_first(dict(zip(faults, members, strict=True)))
        return np.asarray(members[0])

    members = list(faults.values())
    like = jax.ShapeDtypeStruct(members[0].shape, bool)
    failed = jax.pure_callback(report, like, *members, vmap_method="broadcast_all").any()
    return jax.tree.map(lambda x: jnp.where(failed, jnp.nan, x), result)


def _jit(function: Callable[..., Any], finish: Callable[[Any], Any]) -> Callable[..., Any]:
    """Compiles `finish(function(...))` in one dtype; keyword-only arguments are static."""
    parameters = inspect.signature(function).parameters.values()
    static = [p.name for p in parameters if p.kind == p.KEYWORD_ONLY]

    @functools.wraps(function)
    def run(*arguments: Any, **options: Any) -> Any:
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            return _sharding.call(lambda *xs: finish(function(*xs, **options)), promote(arguments))

    return jax.jit(run, static_argnames=static)


def _taking_values(function: Callable[..., Any], run: Callable[..., Any]) -> Any:
    """Calls `run` with positional arguments, and arrays for those annotated `Values`."""
    signature = inspect.signature(function)
    parameters = list(signature.parameters.values())
    positional = sum(p.kind != p.KEYWORD_ONLY for p in parameters)
    values = [(i, p.name) for i, p in enumerate(parameters) if p.annotation is Values]

    @functools.wraps(function)
    def call(*given: Any, **options: Any) -> Any:
        if len(given) != positional:
            bound = signature.bind(*given, **options)
            bound.apply_defaults()
            given, options = bound.args, bound.kwargs
        arguments = list(given)
        for i, name in values:
            if not is_float_array(given[i]):
                arguments[i] = as_array(given[i], name, common_dtype(*given))
        return run(*arguments, **options)

    return call


def compiled[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Compiles an operation whole, so that a call outside `jit` is one dispatch."""
    return _taking_values(function, _jit(function, lambda result: result))


def checked[**P, T](function: Callable[P, tuple[T, Faults]]) -> Callable[P, T]:
    """Like `compiled`, for an operation that also returns the faults it can meet."""

    def screen(outcome: tuple[T, Faults]) -> tuple[T, Array]:
        leaves = jax.tree.leaves(outcome[0])
        return outcome[0], jnp.stack([~jnp.isfinite(x).all() for x in leaves]).any()

    def guard(outcome: tuple[T, Faults]) -> T:
        result, faults = outcome
        return _raise_when_run(result, faults()) if _enabled.value else result

    screened, guarded = _jit(function, screen), _jit(function, guard)
    diagnosed = _jit(function, lambda outcome: collections.OrderedDict(outcome[1]()))

    def run(*arguments: Any, **options: Any) -> T:
        if is_traced(arguments):
            return guarded(*arguments, **options)
        # Constants inside someone's `jit` are concrete too, and are worked out now.
        with jax.core.eval_context():
            result, suspect = screened(*arguments, **options)
            if suspect:
                _raise_first(diagnosed(*arguments, **options))
        return result

    return _taking_values(function, run)


def not_finite(x: Array, name: str, core_ndim: int) -> dict[str, Bool[Array, "*batch"]]:
    """The fault of an argument that holds NaN or ∞."""
    members = ~jnp.isfinite(x).all(range(x.ndim - core_ndim, x.ndim))
    return {f"{name} holds NaN or infinity. Every entry must be finite.": members}


def poison(x: Array, valid: Bool[Array, "*#batch"], core_ndim: int = 0) -> Array:
    """NaN for each member that is not valid, in the value and in its derivatives."""
    flag = jnp.where(valid, 1.0, jnp.nan).astype(x.real.dtype)
    return (jnp.multiply, factors.scale_vector, factors.scale_result)[core_ndim](x, flag)
