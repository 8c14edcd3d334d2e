"""Pushing a prior through y = A x + b + noise, and conditioning it on y."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._batch import concatenate_broadcast, with_last_batch_axis
from .._checks import poison
from .._linalg import factors, semidefinite, updates
from .._matrices import dense, singular, sums
from .._matrices.base import AbstractMatrix, Scalar, Square, Vector
from .._matrices.singular import Singular
from .base import AbstractGaussian
from .density import LOG_TAU
from .gaussian import Gaussian

Matrix = Float[Array, "*#batch outputs inputs"]
Outputs = Float[Array, "*#batch outputs"]


def whitened(noise: AbstractMatrix, matrix: Matrix) -> Matrix:
    """N⁻¹ A, for the root N of the noise."""
    return noise.apply_root_to_rows(matrix.mT, transpose=False, inverse=True).mT


def _rounding(prior: AbstractGaussian, matrix: Matrix, noise: AbstractMatrix) -> Outputs:
    """A row of [A C, N] that cancels is only as exact as the terms that went into it."""
    terms = [matrix * prior._scales()[..., None, :], noise.scales()[..., None]]
    return factors.rounding_noise(concatenate_broadcast(terms, -1, 2))


def predicted_covariance(
    prior: AbstractGaussian, matrix: Matrix, noise: AbstractMatrix
) -> AbstractMatrix:
    """A Σ Aᵀ + noise."""
    root = with_last_batch_axis(prior)._apply_covariance_root(matrix, transpose=True)
    if not isinstance(noise, Singular):
        if isinstance(prior.matrix, Singular):
            return singular.as_singular(sums.add_outer(noise.to_dense(), root))
        return sums.add_outer(noise, root)
    # Sylvester's inequality vouches for directions that are too thin to see.
    surviving = semidefinite.row_rank(matrix) + prior.matrix.rank - prior.dim
    return singular.from_root(
        concatenate_broadcast([root, noise.root()], -1, 2),
        _rounding(prior, matrix, noise),
        least_rank=jnp.maximum(surviving, noise.rank),
    )


def _lower_blocks(corner: Square, below: Matrix, last: Square) -> Square:
    above = jnp.zeros((corner.shape[-2], last.shape[-1]), corner.dtype)
    strips = [concatenate_broadcast(pair, -1, 2) for pair in ((corner, above), (below, last))]
    return concatenate_broadcast(strips, -2, 2)


def _singular_joint(
    prior: AbstractGaussian, matrix: Matrix, noise: AbstractMatrix
) -> tuple[Square, Vector, Array | int]:
    """A root of the covariance of (x, y), the rounding in its rows, and its rank."""
    root = prior._covariance_matrix().root()
    rows = _lower_blocks(root, factors.matvec(root.mT[..., None, :, :], matrix), noise.root())
    errors = [factors.rounding_noise(root), _rounding(prior, matrix, noise)]
    return rows, concatenate_broadcast(errors, -1, 1), prior.matrix.rank + noise.rank


def joint_covariance(
    prior: AbstractGaussian, matrix: Matrix, noise: AbstractMatrix
) -> AbstractMatrix:
    if isinstance(prior.matrix, Singular) or isinstance(noise, Singular):
        rows, errors, rank = _singular_joint(prior, matrix, noise)
        return singular.from_root(rows, errors, least_rank=rank)
    inputs = prior._covariance_matrix().to_dense()
    below = inputs.apply_root_to_rows(matrix, transpose=True, inverse=False)
    return dense.from_packed(_lower_blocks(inputs.packed, below, noise.to_dense().packed))


def _update_without_full_noise(
    prior: AbstractGaussian, matrix: Matrix, noise: Singular, y: Outputs, offset: Outputs
) -> tuple[Gaussian, Scalar]:
    rows, errors, rank = _singular_joint(prior, matrix, noise)
    y_first = jnp.roll(rows, -prior.dim, -2), jnp.roll(errors, -prior.dim, -1)
    spread, gain, covariance = singular.split(*y_first, noise.dim, rank)
    residual = y - offset - factors.matvec(matrix, prior._mean())
    # The support is tested as if the terms of A μ + b had not cancelled.
    size = abs(offset) + factors.matvec(abs(matrix), abs(prior._mean()) + prior._scales())
    possible = spread.reaches(*lax.stop_gradient((residual + size, size)))
    innovations = spread.apply_root(residual, inverse=True)
    score = factors.squared_norm(innovations) + spread.log_determinant() + spread.rank * LOG_TAU
    mean = poison(prior._mean() + factors.matvec(gain, innovations), possible, 1)

    def excess(errors: Matrix) -> Matrix:
        """For each row of errors in y, the change in x that causes what noise cannot."""
        shared_noise, shared_spread = map(with_last_batch_axis, (noise, spread))
        errors -= shared_noise.apply_root(shared_noise.apply_root(errors, inverse=True))
        change = factors.matvec(
            gain[..., None, :, :], shared_spread.apply_root(errors, inverse=True)
        )
        return lax.stop_gradient(change)

    # The constraints hold to the prior's rounding, which a later update would take for
    # spread. One step of refinement brings them to the posterior's.
    mean -= excess((factors.matvec(matrix, mean) + offset - y)[..., None, :])[..., 0, :]
    root = covariance.factor
    change = excess(factors.matvec(matrix[..., None, :, :], root.mT)).mT
    root -= jnp.where((root == 0).all(-1, keepdims=True), 0, change)
    covariance = singular.from_reduced(root, covariance.log_pseudo_determinant)
    return Gaussian._of(mean, covariance), jnp.where(possible, -score / 2, -jnp.inf)


def update(
    prior: AbstractGaussian, matrix: Matrix, noise: AbstractMatrix, y: Outputs, offset: Outputs
) -> tuple[AbstractGaussian, Scalar]:
    """The posterior, and log p(y)."""
    if isinstance(noise, Singular):
        return _update_without_full_noise(prior, matrix, noise, y, offset)
    rows, held = whitened(noise, matrix), prior.matrix
    residual = noise.apply_root(y - offset - factors.matvec(matrix, prior._mean()), inverse=True)
    if prior.is_information:
        packed, score = updates.of_precision(held.to_dense().packed, rows, residual)
        shift = factors.matvec(rows.mT, noise.apply_root(y - offset, inverse=True))
        held = dense.from_packed(packed)
    elif isinstance(held, Singular):
        root, shift, score = updates.of_covariance(held.root(), rows, residual)
        held = singular.from_reduced(root)
    else:
        root, shift, score = updates.of_covariance(held.cholesky(), rows, residual)
        held = dense.from_packed(factors.pack(root))
    log_evidence = -(score + noise.log_determinant() + noise.dim * LOG_TAU) / 2
    return prior._of(prior.vector + shift, held), log_evidence
