"""The covariances and gains of a Kalman filter, which do not depend on the data.

Values come from triangular roots of any rank. Derivatives come from the linearised
recursion of the covariances, which is smooth where a root is not, and is cheap.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from . import factors, recursions, updates
from .backend import Backend, Tensor
from .library import small_matmul as times
from .program import kernel
from .recursions import congruence
from .refine import anywhere

Matrix = Float[Array, "*#time rows columns"]

# A drift of half an ulp a step is one that rounding would lose as well.
_WINDOW = 32
_STEADY_ULPS = 16


class Spread(NamedTuple):
    """A lower triangular root, which has no derivative, and its square, which has."""

    root: Matrix
    covariance: Matrix


class Model(NamedTuple):
    """x₀ ~ `initial`, xₜ₊₁ = F xₜ + `noise`, yₜ = H xₜ + a noise with the factor `packed`."""

    initial: Spread
    transition: Matrix
    noise: Spread
    observation: Matrix
    packed: Matrix


class Solution(NamedTuple):
    filtered: Spread
    gain: Matrix
    # The packed factor of the covariance S of the innovations.
    innovation: Matrix


@kernel(2, 2, 2, is_cubic=True)
def _push(ops: Backend, noise: Tensor, matrix: Tensor, root: Tensor) -> Tensor:
    """The lower triangular root of N Nᵀ + F C Cᵀ Fᵀ, for a lower triangular N."""
    noise = ops.lower(noise, ops.diagonal(noise))
    return ops.extend(noise, ops.vecmat(matrix, root[..., None, :, :]))


@kernel(2, 2, is_cubic=True)
def _widen(ops: Backend, root: Tensor, columns: Tensor) -> Tensor:
    return ops.extend(ops.lower(root, ops.diagonal(root)), columns)


def triangular_root(columns: Matrix) -> Matrix:
    """The lower triangular root of X Xᵀ, at any rank and with no derivative."""
    zeros = jnp.zeros((columns.shape[-2],) * 2, columns.dtype)
    return _widen(zeros, lax.stop_gradient(columns))


def _solve_columns(packed: Matrix, matrix: Matrix, transpose: bool = False) -> Matrix:
    return factors.solve_rows(packed, matrix.mT, transpose).mT


def _one_after_another(model: Model, rows: Matrix, length: int) -> tuple[Array, ...]:
    count, dim = rows.shape[-2:]

    def step(root: Matrix, now: tuple[Matrix, ...]) -> tuple[Matrix, Array]:
        found = updates.absorb(root, now[0])
        # XLA compiles a small loop as one function, unless it fills several arrays.
        return _push(*now[1:], found[0]), jnp.concatenate([x.ravel() for x in found])

    first, inputs = model.initial.root, (rows, model.noise.root, model.transition)
    if length > 4 * _WINDOW and all(len(x) == 1 for x in inputs):
        flat = _until_steady(lambda root, _: step(root, tuple(x[0] for x in inputs)), first, length)
    else:
        flat = recursions.scan(step, first, inputs, length)
    roots, gains, log_spreads = jnp.split(flat, [dim * dim, (dim + count) * dim], -1)
    return roots.reshape(length, dim, dim), gains.reshape(length, count, dim), log_spreads


def _until_steady(step: Callable[..., tuple[Matrix, Array]], first: Matrix, length: int) -> Array:
    """A scan that repeats its output once the root moves by no more than its own rounding."""
    dim = len(first)

    def window(carry: tuple) -> tuple:
        done, root, outputs, _ = carry
        root, found = lax.scan(step, root, length=_WINDOW)
        roots = found[:, : dim * dim].reshape(_WINDOW, dim, dim)
        # A thin direction shows in its pivot, however long the row is.
        sizes = abs(roots[:1])
        scale = jnp.where(jnp.eye(dim, dtype=bool)[None], sizes, sizes.max(-1, keepdims=True))
        moves = abs(roots - roots[:1]) > _STEADY_ULPS * jnp.finfo(first.dtype).eps * scale
        outputs = lax.dynamic_update_slice_in_dim(outputs, found, done, 0)
        return done + _WINDOW, root, outputs, anywhere(moves.any())

    size = jax.eval_shape(step, first, None)[1].size
    start = 0, first, jnp.zeros((length + -length % _WINDOW, size), first.dtype), True
    done, _, outputs, _ = lax.while_loop(lambda c: c[3] & (c[0] < length), window, start)
    return jnp.where(jnp.arange(length)[:, None] < done, outputs[:length], outputs[done - 1])


class _Span(NamedTuple):
    """Given the data of a span of time and the state x before it: the last state has the
    mean `slope` x + b and this `root`, and the data act on x as the unit-noise `rows`."""

    slope: Matrix
    root: Matrix
    rows: Matrix


def _observed(slope: Matrix, root: Matrix, rows: Matrix) -> _Span:
    root, gains, log_spreads = updates.absorb(root, rows)
    seen = _solve_columns(updates.innovation_factor(rows, gains, log_spreads), times(rows, slope))
    return _Span(slope - times(gains.mT, seen), root, seen)


def _join(early: _Span, late: _Span) -> _Span:
    middle = _observed(early.slope, early.root, late.rows)
    return _Span(
        times(late.slope, middle.slope),
        _push(late.root, late.slope, middle.root),
        _widen(early.rows.mT, middle.rows.mT).mT,
    )


def _in_parallel(model: Model, rows: Matrix, length: int) -> tuple[Array, ...]:
    first, delayed = model.initial.root, functools.partial(recursions.delayed, length=length)
    slopes = delayed(jnp.zeros_like(first), model.transition)
    steps = _observed(slopes, delayed(first, model.noise.root), rows)
    steps = steps._replace(rows=triangular_root(steps.rows.mT).mT)
    filtered = recursions.prefixes(_join, steps).root
    return updates.absorb(delayed(first, _push(model.noise.root, model.transition, filtered)), rows)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def solve(model: Model, length: int, parallel: bool) -> Solution:
    """The filtered covariances, gains K and innovation factors at `length` times."""
    rows = _solve_columns(model.packed, model.observation)
    roots, gains, log_spreads = (_in_parallel if parallel else _one_after_another)(
        model, rows, length
    )
    packed = factors.compose(model.packed, updates.innovation_factor(rows, gains, log_spreads))
    gain = _solve_columns(packed, gains, transpose=True).mT
    return Solution(Spread(roots, times(roots, roots.mT)), gain, packed)


def propagate(first: Spread, slopes: Matrix, noise: Spread, length: int, parallel: bool) -> Spread:
    """The covariances of xₜ₊₁ = Aₜ xₜ + noise, where nothing is observed."""
    sources = jnp.broadcast_to(noise.covariance, (length, *first.root.shape))
    covariances = recursions.linear(slopes, first.covariance, sources, parallel)
    start, steps = first.root, (noise.root, lax.stop_gradient(slopes))
    if not parallel:
        later = recursions.scan(lambda root, now: (_push(*now, root),) * 2, start, steps, length)
        return Spread(recursions.delayed(start, later, length), covariances)

    def combine(early: tuple, late: tuple) -> tuple:
        return _push(late[0], late[1], early[0]), times(late[1], early[1])

    spans = [recursions.delayed(*x, length) for x in zip((start, 0 * start), steps, strict=True)]
    return Spread(recursions.prefixes(combine, tuple(spans))[0], covariances)


def _with_transpose(matrix: Matrix) -> Matrix:
    return matrix + matrix.mT


def unexplained(gain: Matrix, observation: Matrix) -> Matrix:
    """I − K H."""
    return jnp.eye(gain.shape[-2], dtype=gain.dtype)[None] - times(gain, observation)


@solve.defjvp
def _solve_jvp(length: int, parallel: bool, primals: tuple, tangents: tuple) -> tuple:
    (model,), (change,) = primals, tangents
    (roots, filtered), gain, packed = solution = solve(model, length, parallel)
    f, h, kept = model.transition, model.observation, unexplained(gain, model.observation)
    square = functools.partial(factors.expand, inverse=False)
    noise_dot = jax.jvp(square, (model.packed,), (change.packed,))[1]

    # The gain minimises Joseph's form of the covariance, so its own change does not count.
    seen_dot, moved_dot = times(change.observation, filtered), times(change.observation, gain)
    by_update = congruence(gain, noise_dot) - _with_transpose(times(gain, seen_dot))
    by_step = _with_transpose(times(change.transition, times(filtered, f.mT)))
    sources = congruence(f, by_update) + by_step + change.noise.covariance
    predicted_dot = recursions.linear(times(f, kept), change.initial.covariance, sources, parallel)

    # These use P Hᵀ = K S, so that a vague P never meets a sum.
    cross_dot = times(h, predicted_dot)
    innovation_dot = times(cross_dot, h.mT) + noise_dot
    innovation_dot += _with_transpose(times(moved_dot, square(packed)))
    pull = times(kept, cross_dot.mT) + seen_dot.mT - times(gain, noise_dot)
    return solution, Solution(
        Spread(jnp.zeros_like(roots), congruence(kept, predicted_dot) + by_update),
        factors.apply_matrix(packed[:, None], pull, inverse=True) - times(gain, moved_dot),
        factors.cholesky_tangent(packed, innovation_dot),
    )
