"""Running sums that keep what rounding takes from them.

A scatter matrix is held as L Lᵀ + E. The root L has no derivative, since it has none
while the rank is still growing. The symmetric E, whose value is of the size of L's
rounding, carries the derivative of the whole.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from . import factors, gram, reflections, semidefinite
from .library import matmul
from .refine import revalued

Square = Float[Array, "*batch dim dim"]
Wide = Float[Array, "*batch dim columns"]
Weights = Float[Array, "*#batch columns"]


def _exact_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """Knuth's two-sum: the rounded a + b, and what the rounding lost."""
    # The barrier keeps a product in b from being fused into some of the sums only.
    a, b = lax.optimization_barrier((a, b))
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def add(total: Array, error: Array, step: Array) -> tuple[Array, Array]:
    """`total + error + step`, again as a rounded sum and its error."""
    total, lost = _exact_sum(total, step)
    return _exact_sum(total, error + lost)


def _outer(columns: Wide, weights: Weights | None = None) -> Square:
    return matmul(columns if weights is None else columns * weights[..., None, :], columns.mT)


def scatter(
    rows: Float[Array, "*batch rows dim"], weights: Weights | None
) -> tuple[Square, Square]:
    """L and E for Xᵀ diag(w) X."""
    count, dim = rows.shape[-2:]
    scaled = rows if weights is None else rows * jnp.sqrt(lax.stop_gradient(weights))[..., None]
    scaled = jnp.pad(scaled, [*[(0, 0)] * (scaled.ndim - 2), (0, max(dim - count, 0)), (0, 0)])
    root = gram.short_root(scaled)
    root = jnp.where(jnp.diagonal(root, axis1=-2, axis2=-1)[..., None, :] < 0, -root, root)
    return root, revalued(_outer(rows.mT, weights), jnp.zeros_like(root))


def add_scatter(root: Square, columns: Wide, weights: Weights) -> tuple[Square, Square]:
    """L and E for `root` rootᵀ + X diag(w) Xᵀ."""
    whole = _outer(root) + _outer(columns, weights)
    root, columns = lax.stop_gradient(
        (root, columns * jnp.sqrt(lax.stop_gradient(weights))[..., None, :])
    )
    root, lost = _exact_sum(root, reflections.increment(root, columns))
    half = matmul(lost, root.mT)
    return root, revalued(whole, half + half.mT)


def _relative_factor(packed: Square, error: Square) -> Square:
    """The packed factor of I + L⁻¹ E L⁻ᵀ."""
    for _ in range(2):
        error = factors.solve_rows(packed, error).mT
    return factors.cholesky(jnp.eye(error.shape[-1], dtype=error.dtype) + (error + error.mT) / 2, 0)


def corrected(root: Square, error: Square) -> Square:
    """The packed factor of L Lᵀ + E."""
    packed = factors.pack(root)
    return factors.compose(packed, _relative_factor(packed, error))


def corrected_singular(root: Square, error: Square, noise: Float[Array, "*batch dim"]) -> Square:
    """The reduced factor of L Lᵀ + E, whose rank is that of L."""
    factor = semidefinite.reduce(root, noise)
    free, packed = semidefinite.free_coordinates(factor), semidefinite.free_factor(factor)
    # The free columns of the sum decide all of it: F′ = (F Fᵀ + E)[:, free] F′[free]⁻ᵀ.
    error = error * free[..., None, :]
    relative = _relative_factor(packed, error * free[..., None])
    factor += factors.solve_rows(packed, error)
    factor = factors.solve_rows(relative, factor)
    return jnp.where(free[..., None], jnp.tril(factor), factor)
