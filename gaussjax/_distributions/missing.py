"""The law of a whole vector, given whichever of its coordinates a mask marks as present."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from .._linalg import factors, semidefinite
from .._matrices import singular
from .._matrices.base import AbstractMatrix, Mask, Square, Vector
from .._matrices.elementwise import AbstractElementwise
from .._matrices.singular import Singular


def _take(x: Array, order: Int[Array, "*#batch dim"], axis: int) -> Array:
    """Reorders one axis; `order` has that axis, and the others broadcast."""
    ndim = max(x.ndim, order.ndim)
    x, order = (y.reshape((1,) * (ndim - y.ndim) + y.shape) for y in (x, order))
    return jnp.take_along_axis(x, order, axis, mode="promise_in_bounds")


def _of_gaps(factor: Square, gaps: Mask) -> Singular:
    pivots = jnp.where(gaps, jnp.diagonal(factor, axis1=-2, axis2=-1), 1)
    return singular.from_reduced(factor, 2 * jnp.log(pivots).sum(-1))


def fill(
    covariance: AbstractMatrix, mean: Vector, x: Vector, mask: Mask
) -> tuple[Vector, Singular, Bool[Array, "*batch"]]:
    """The conditional mean and covariance, and whether the present values can occur."""
    if isinstance(covariance, AbstractElementwise):
        factor = covariance.root() * ~mask[..., None]
        return jnp.where(mask, x, mean), _of_gaps(factor, ~mask), factors.all_finite(x)

    # With the present coordinates first, the conditional is the last block of a factor.
    count, ranks = mask.sum(-1, keepdims=True), jnp.arange(covariance.dim)
    earlier = jnp.cumsum(mask, -1) - mask
    place = jnp.where(mask, earlier, count + ranks - earlier)
    order = ((place[..., None, :] == ranks[:, None]) * ranks).sum(-1)
    leads, rows = ranks < count, _take(covariance.root(), order[..., None], -2)
    x_first, mean_first = (jnp.where(leads, _take(y, order, -1), 0) for y in (x, mean))

    possible = factors.all_finite(x)
    if isinstance(covariance, Singular):
        noise = factors.rounding_noise(rows)
        rank = singular.exactly(covariance.rank)
        factor = semidefinite.reduce(rows, noise, stage=1 - leads, **rank)
        head = singular.from_reduced(factor * (leads[..., None] & leads[..., None, :]))
        whitened = head.apply_root(x_first - mean_first, inverse=True)
        head = head.with_slack(_take(covariance.slack, order, -1))
        possible &= head.reaches(x_first, mean_first)
    else:
        packed = factors.triangularize(rows)
        factor = factors.root(packed, inverse=False)
        whitened = factors.apply_factor(packed, x_first - mean_first, transpose=False, inverse=True)
    shift = _take(factors.matvec(factor, whitened * leads), place, -1)

    tail = factor * ~(leads[..., None] | leads[..., None, :])
    tail = _take(_take(tail, place[..., None], -2), place[..., None, :], -1)
    if isinstance(covariance, Singular):
        rank = singular.exactly(covariance.rank - head.rank)
        matrix = singular.from_root(tail, _take(noise, place, -1), **rank)
        matrix = matrix.with_slack(covariance.conditional_slack() * ~mask)
    else:
        matrix = _of_gaps(tail, ~mask)
    return jnp.where(mask, x, mean + shift), matrix, possible
