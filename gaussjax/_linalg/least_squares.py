"""Least squares with the accuracy of a QR decomposition, which runs only where it is needed."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from . import decompositions, factors, gram
from .gram import Square, Tall
from .refine import refined, revalued

Target = Float[Array, "*#batch rows"]
Weights = Float[Array, "*batch size"]


def _by_reflections(tall: Tall, target: Target) -> Weights:
    basis = decompositions.orthonormal_basis(tall)
    factor = jnp.tril(factors.matvec(basis.mT[..., None, :, :], tall.mT))
    signs = jnp.sign(jnp.diagonal(factor, axis1=-2, axis2=-1))

    def solve(vector: Target) -> Weights:
        projection = factors.matvec(basis.mT, vector) * signs
        return factors.apply_factor(factors.pack(factor), projection, transpose=True, inverse=True)

    rough = solve(target)
    return rough + solve(target - factors.matvec(tall, rough))


def solve(tall: Tall, target: Target) -> tuple[Square, Weights]:
    """The packed factor of XᵀX, NaN unless X has full rank, and the w that minimises |y − X w|."""
    product, root, trusted = gram.tall_factor(tall)
    value = factors.pack(root)
    is_regular = factors.has_full_rank(value, factors.rounding_noise(root))
    packed = gram.factor_of(product, jnp.where(is_regular[..., None, None], value, jnp.nan))

    def newton_step(weights: Weights | None) -> Weights:
        residual = target if weights is None else target - factors.matvec(tall, weights)
        return factors.apply_matrix(packed, factors.matvec(tall.mT, residual), inverse=True)

    rough = lax.stop_gradient(newton_step(None))
    best = refined(rough + newton_step(rough), trusted[..., None], _by_reflections, tall, target)
    # A Newton step from the solution is exact, and meets only a small residual.
    return packed, revalued(newton_step(best), best)
