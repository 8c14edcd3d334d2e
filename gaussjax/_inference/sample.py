"""The rows that a mixture is fitted to: checked, standardised and cut into chunks."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .._checks import Faults, not_finite, poison
from .._indices import observed
from .._linalg import chunks

Columns = Float[Array, " dim"]


class Rows(NamedTuple):
    """One chunk, or all of them along a first axis. Gaps and padding hold zeros."""

    x: Float[Array, "*chunks dim size"]
    # The weights, which sum to 1 over all chunks.
    shares: Float[Array, "*chunks size"]
    present: Bool[Array, "*chunks dim size"] | None


class Sample(NamedTuple):
    rows: Rows
    centre: Columns
    scale: Columns
    # The sum of the weights; NaN if the input is bad.
    total: Float[Array, ""]
    # The share of it in which each column is present.
    coverage: Columns


def standardize(
    x: Float[Array, "rows dim"],
    given: Float[Array, " rows"] | None,
    mask: Array | None,
    entries_per_row: int,
    one_scale: bool,
) -> tuple[Sample, Faults]:
    weights, present = jnp.ones(len(x), x.dtype) if given is None else given, None
    if mask is not None:
        x, present = observed(x, jnp.broadcast_to(mask, x.shape))
        weights = weights * present.any(-1)
    x = x if given is None else jnp.where(weights[:, None] == 0, 0, x)
    count, negative = weights.sum(), jnp.asarray(given is not None and (given < 0).any())
    rows = chunks.split(Rows(x, weights / count, present), entries_per_row)
    shares = rows.shares[:, None] if rows.present is None else rows.shares[:, None] * rows.present
    coverage = shares.sum(-1).sum(0)

    def average(values: Array) -> Columns:
        return (shares * values).sum(-1).sum(0) / coverage

    # Measured from a value that occurs, a constant column is exactly zero.
    anchor = jnp.where(shares > 0, rows.x, -jnp.inf).max((0, 2))
    rough = anchor + average(rows.x - anchor[:, None])
    centre = rough + average(rows.x - rough[:, None])
    gaps = jnp.where(shares > 0, rows.x - centre[:, None], 0)
    # Squares are taken in units of the range, lest they overflow.
    reach = jnp.where(anchor > centre, anchor - centre, 1)
    scale = reach * jnp.sqrt(average((gaps / reach[:, None]) ** 2))
    if one_scale:
        scale = jnp.full_like(scale, jnp.linalg.norm(scale) / len(scale) ** 0.5)
    size = jnp.full_like(scale, abs(centre).max()) if one_scale else abs(centre)
    scale = jnp.where(scale == 0, jnp.where(size == 0, 1, size), scale)

    valid = ~negative & (count > 0) & jnp.isfinite(centre + scale).all()
    rows = rows._replace(x=poison(gaps / scale[:, None], valid))
    coverage = jnp.broadcast_to(coverage, centre.shape)
    return Sample(rows, centre, scale, poison(count, valid), coverage), lambda: {
        **not_finite(weights, "weights", 1),
        "weights must not be negative: they count how often each row occurs.": negative,
        "x holds NaN or infinity. Mark missing values with mask=~jnp.isnan(x).": (
            ~jnp.isfinite(x).all()
        ),
        "Each column of x must be present in at least one row of positive weight.": (
            ~(coverage > 0).all()
        ),
    }
