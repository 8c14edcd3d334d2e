"""Expectation-maximisation for a mixture, on standardised rows."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._batch import assemble
from .._distributions import missing
from .._distributions.density import LOG_TAU
from .._distributions.gaussian import Gaussian
from .._linalg import chunks, factors, scatters
from .._linalg.library import matmul
from .._linalg.refine import anywhere
from .._matrices import dense
from .._matrices.base import AbstractMatrix
from .._matrices.diagonal import Diagonal
from .._matrices.isotropic import Isotropic
from .sample import Rows

Scalar = Float[Array, ""]

# Expanding a square costs two digits for a mean this many standard deviations from zero.
_MOST_EXPANDED_DISTANCE = 10.0


class Parameters(NamedTuple):
    weights: Float[Array, " components"]
    means: Float[Array, "components dim"]
    # `Dense`, `Diagonal` or `Isotropic`; a tied one has a batch of one.
    matrix: AbstractMatrix


class _Sums(NamedTuple):
    """Of log p(x), and of 1, z and z zᵀ under each component's responsibility."""

    log_likelihood: Scalar
    counts: Float[Array, " components"]
    first: Float[Array, "components dim"]
    second: Float[Array, "components dim ..."]


def _responsibilities(weights: Array, scores: Array, rows: Rows) -> tuple[Scalar, Array]:
    """From −2 log pₖ(x), of shape `(K, size)`. They include the weights of the rows."""
    exponents = jnp.log(weights)[:, None] - scores / 2
    top = exponents.max(0)
    terms = jnp.exp(exponents - top)
    total = terms.sum(0)
    shares = terms * (rows.shares / total)
    # Products that underflow would slow a matrix product down many times over.
    shares = jnp.where(shares < jnp.finfo(shares.dtype).tiny ** 0.5, 0, shares)
    return (rows.shares * (top + jnp.log(total))).sum(), shares


def _diagonal_sums(current: Parameters, expands: bool) -> Callable[[Rows], _Sums]:
    """If it `expands` (x − μ)², all the work is matrix products."""
    weights, means, matrix = current
    inverse = jnp.broadcast_to(matrix.scales(inverse=True), means.shape)
    precision, constants = inverse**2, LOG_TAU - 2 * jnp.log(inverse)
    constants += precision * means**2 if expands else 0

    def sums(rows: Rows) -> _Sums:
        x, present = rows.x, None if rows.present is None else rows.present.astype(rows.x.dtype)
        scores = constants.sum(1, keepdims=True) if present is None else matmul(constants, present)
        if expands:
            scores += matmul(precision, x * x) - matmul(2 * precision * means, x)
        else:
            squares = (x - means[..., None]) ** 2 * (1 if present is None else present)
            scores += (precision[..., None] * squares).sum(1)
        log_likelihood, r = _responsibilities(weights, scores, rows)
        counts, total = r.sum(-1, keepdims=True), matmul(r, x.T)
        seen = counts if present is None else matmul(r, present.T)
        first = total - seen * means
        if expands:
            second = matmul(r, (x * x).T) - means * (total + first)
        else:
            second = (r[:, None] * squares).sum(-1)
        # A gap is a standard normal variable, of mean 0 and mean square 1.
        second = second * precision + (counts - seen)
        return _Sums(log_likelihood, counts[:, 0], first * inverse, second)

    return sums


def _dense_sums(current: Parameters) -> Callable[[Rows], _Sums]:
    weights, means, matrix = current
    inverse, constants = matrix.root(inverse=True).mT, matrix.log_determinant()[:, None]
    shifts = factors.matvec(inverse, means)

    def complete(rows: Rows) -> _Sums:
        z = scatters.whiten(inverse, shifts, rows.x)
        scores = (z * z).sum(1) + constants + matrix.dim * LOG_TAU
        log_likelihood, r = _responsibilities(weights, scores, rows)
        weighted = z * r[:, None]
        return _Sums(log_likelihood, r.sum(-1), weighted.sum(-1), scatters.scatter(weighted, z))

    def incomplete(rows: Rows, present: Array) -> _Sums:
        each = Gaussian._of(means, matrix)[:, None]
        filled, unknown, _ = missing.fill(each.matrix, each.vector, rows.x.T, present.T)
        z = each.whiten(filled).mT
        volume = constants - unknown.log_determinant() + present.sum(0) * LOG_TAU
        log_likelihood, r = _responsibilities(weights, (z * z).sum(1) + volume, rows)
        # Exact EM: the scatter includes what is still unknown about the gaps.
        spread = each.matrix.apply_root_to_rows(unknown.root().mT, transpose=False, inverse=True)
        spread = lax.collapse(spread * jnp.sqrt(r)[..., None, None], 1, 3).mT
        weighted = z * r[:, None]
        second = scatters.scatter(weighted, z) + scatters.scatter(spread, spread)
        return _Sums(log_likelihood, r.sum(-1), weighted.sum(-1), second)

    return lambda rows: complete(rows) if rows.present is None else incomplete(rows, rows.present)


def _expect(current: Parameters, rows: Rows) -> _Sums:
    if isinstance(current.matrix, dense.Dense):
        return chunks.total(_dense_sums(current), rows)
    distances = current.matrix.apply_root(current.means, inverse=True)
    return lax.cond(
        anywhere((abs(distances) > _MOST_EXPANDED_DISTANCE).any()),
        lambda: chunks.total(_diagonal_sums(current, expands=False), rows),
        lambda: chunks.total(_diagonal_sums(current, expands=True), rows),
    )


def _maximize(current: Parameters, sums: _Sums, ridge: Scalar) -> Parameters:
    held, counts = current.matrix, sums.counts
    # A component that has lost all its rows stays where it is.
    is_empty = counts == 0
    divisor = jnp.where(is_empty, jnp.inf, counts)[:, None]
    shift, idle = sums.first / divisor, is_empty[:, None].astype(counts.dtype)
    matrix: AbstractMatrix
    if isinstance(held, dense.Dense):
        second = sums.second / divisor[..., None] + idle[..., None] * jnp.eye(
            held.dim, dtype=idle.dtype
        )
        pair = second - shift[:, :, None] * shift[:, None, :], second
        if held.batch_shape != counts.shape:
            pair = jax.tree.map(lambda y: (counts[:, None, None] * y).sum(0, keepdims=True), pair)
        rounding = jnp.diagonal(pair[1], axis1=1, axis2=2)
        matrix = dense.from_packed(scatters.refit(held.packed, pair[0], rounding, ridge))
    else:
        second = sums.second / divisor + idle
        # What has shrunk below the rounding of its sums takes another step to get there.
        ratio = jnp.maximum(second - shift**2, jnp.finfo(second.dtype).eps * second)
        variance = held.main_diagonal() * ratio + ridge
        matrix = assemble(Diagonal, log_scale=jnp.log(variance) / 2)
        if isinstance(held, Isotropic):
            matrix = assemble(Isotropic, log_scale=jnp.log(variance.mean(-1)) / 2, size=held.dim)
    return Parameters(counts / counts.sum(), current.means + held.apply_root(shift), matrix)


class Run(NamedTuple):
    parameters: Parameters
    # For each row.
    log_likelihood: Scalar
    converged: Bool[Array, ""]
    steps: Int[Array, ""]


def run(
    start: Parameters,
    rows: Rows,
    max_steps: int,
    tolerance: Scalar,
    ridge: Scalar,
    report: Callable[..., None],
) -> Run:
    def step(state: tuple[Run, Parameters, Array]) -> tuple[Run, Parameters, Array]:
        before, current, _ = state
        sums, steps = _expect(current, rows), before.steps + 1
        converged = abs(sums.log_likelihood - before.log_likelihood) < tolerance
        goes_on = ~converged & (steps < max_steps) & jnp.isfinite(sums.log_likelihood)
        report(steps, sums.log_likelihood, goes_on)
        result = Run(current, sums.log_likelihood, converged, steps)
        return result, _maximize(current, sums, ridge), goes_on

    unscored = Run(start, jnp.full_like(ridge, -jnp.inf), jnp.array(False), jnp.array(-1))
    return lax.while_loop(lambda state: state[2], step, (unscored, start, jnp.array(True)))[0]
