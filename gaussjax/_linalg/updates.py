"""Bayes' rule on triangular factors, for observations r = W x + e with e ~ N(0, I).

Each routine also returns the score rᵀS⁻¹r + log det S, where S is the covariance of r.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from . import densities, factors, gram
from .backend import Backend, Tensor
from .program import kernel
from .tuning import PORTABLE

Square = Float[Array, "*#batch dim dim"]
Rows = Float[Array, "*#batch rows dim"]
Residual = Float[Array, "*#batch rows"]
Vector = Float[Array, "*batch dim"]
Score = Float[Array, "*batch"]


@kernel(2, 1)
def _absorb(ops: Backend, root: Tensor, row: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Carlson's update for one observation: the new root, the gain, and log √S.

    It is a sweep of Givens rotations in closed form, so a variance shrinks by a ratio
    and not by a difference.
    """
    loadings = ops.vecmat(row, root)
    shares = root * loadings[..., None, :]
    after = 1.0 + ops.later_sums(loadings * loadings)
    through = after + loadings * loadings
    moved = root - ops.later_sums(shares) * (loadings / after)[..., None, :]
    spread = ops.map(lax.sqrt, through[..., :1])
    return (
        moved * ops.map(lax.sqrt, after / through)[..., None, :],
        shares.sum(-1) / spread,
        ops.map(lax.log, spread).sum(-1),
    )


@kernel(2, 2, 1)
def innovation_factor(ops: Backend, rows: Tensor, gains: Tensor, log_spreads: Tensor) -> Tensor:
    """The packed factor of S, from what `absorb` found."""
    return ops.lower(ops.matvec(gains[..., None, :, :], rows), log_spreads)


def absorb(root: Square, rows: Rows) -> tuple[Square, Rows, Residual]:
    """Takes the rows in turn, for a root of any rank: the new root, each gain, each log √S."""

    def step(root: Square, row: Vector) -> tuple[Square, list[Array]]:
        root, *found = _absorb(root, row)
        return root, found

    if rows.shape[-2] > PORTABLE.inlined_observations:
        start = root + jnp.zeros_like(rows[..., :1, :])
        root, stacked = lax.scan(step, start, jnp.moveaxis(rows, -2, 0))
        return root, jnp.moveaxis(stacked[0], 0, -2), jnp.moveaxis(stacked[1], 0, -1)
    steps = []
    for row in jnp.unstack(rows, axis=-2):
        root, found = step(root, row)
        steps.append(found)
    return root, jnp.stack([s[0] for s in steps], -2), jnp.stack([s[1] for s in steps], -1)


def _one_by_one(root: Square, rows: Rows, residual: Residual) -> tuple[Square, Vector, Score]:
    root, gains, log_spreads = absorb(root, rows)
    packed = innovation_factor(rows, gains, log_spreads)
    innovations = factors.apply_factor(packed, residual, transpose=False, inverse=True)
    score = factors.squared_norm(innovations) + 2 * log_spreads.sum(-1)
    return root, factors.matvec(gains.mT, innovations), score


def _all_at_once(rows: Rows, root: Square, residual: Residual) -> tuple[Square, Vector, Score]:
    """The factor of the precision of u, and its mean, where x = `root` u."""
    packed, weights, minimum = gram.ridge(gram.Design(rows, root), residual)
    return packed, weights, minimum + factors.log_determinant(packed)


def of_covariance(root: Square, rows: Rows, residual: Residual) -> tuple[Square, Vector, Score]:
    """The posterior's root and mean for x ~ N(0, C Cᵀ). The root keeps the zeros of C."""
    count, dim = rows.shape[-2:]
    if count <= max(PORTABLE.serial_observations, dim // PORTABLE.dims_per_serial_observation):
        return _one_by_one(root, rows, residual)
    # In reverse order, the inverse of the factor of a precision is lower triangular.
    root = root[..., ::-1]
    packed, weights, score = _all_at_once(rows, root, residual)
    moved = factors.solve_rows(packed, root)
    return moved[..., ::-1], factors.matvec(root, weights), score


def of_precision(packed: Square, rows: Rows, residual: Residual) -> tuple[Square, Score]:
    """The packed factor of the posterior's precision, for x ~ N(0, (L Lᵀ)⁻¹)."""
    count, dim = rows.shape[-2:]
    if count > dim:
        growth, _, score = _all_at_once(rows, factors.root(packed, inverse=True), residual)
        return factors.compose(packed, growth), score
    design = factors.solve_rows(packed, rows)
    spread = factors.extend(jnp.zeros((count, count), rows.dtype), design)
    origin = jnp.zeros(count, rows.dtype)
    score = densities.inverse_form(spread, residual, origin, with_determinant=True)
    return factors.extend(packed, rows.mT), score
