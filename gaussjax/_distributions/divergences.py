"""How far one Gaussian is from another."""

from typing import Any

import jax.numpy as jnp

from .._batch import joint_shape
from .._checks import Faults, checked, compiled, poison
from .._indices import BAD_INDICES, Indices, Selection, not_all, some
from .._linalg import densities, factors, semidefinite, special
from .._matrices import dense, mismatch
from .._matrices.base import Scalar, Vector
from .._matrices.dense import Dense
from .._matrices.elementwise import AbstractElementwise
from .._matrices.singular import Singular, as_singular
from .base import AbstractGaussian, check_compatible, check_gaussians
from .gaussian import Gaussian
from .normal import Normal

Distribution = AbstractGaussian | Normal


def _check_pair(p: Any, q: Any) -> None:
    if not (isinstance(p, Normal) and isinstance(q, Normal)):
        return check_compatible(p=p, q=q)
    if p.event_shape != q.event_shape:
        raise ValueError(f"Event shapes must be equal, got {p.event_shape} and {q.event_shape}.")
    joint_shape(p=p.batch_shape, q=q.batch_shape)


def _any_singular(*gaussians: AbstractGaussian) -> bool:
    return any(isinstance(g.matrix, Singular) for g in gaussians)


@compiled
def _kl_divergence(p: Any, q: Any) -> Scalar:
    if isinstance(p, Normal):
        if p.is_singular or q.is_singular:
            return p._flat(_kl_terms(p, q)).sum(-1)
        return _kl_divergence(p.to_gaussian(), q.to_gaussian())
    if _any_singular(p, q):
        top, bottom = (as_singular(g._covariance_matrix()) for g in (p, q))
        gap = bottom.inverse_form(p._mean(), q._mean())
        return poison(mismatch.on_support(top, bottom) + gap, p.is_valid & q.is_valid) / 2

    # A diagonal matrix changes form for free, so the other one decides.
    structured = [g for g in (p, q) if not isinstance(g.matrix, AbstractElementwise)]
    inverse = bool(structured) and all(g.is_information for g in structured)
    pair = [g.to_information() if inverse else g.to_moment() for g in (p, q)]
    divergence = _in_one_form(*pair)
    # The formulas for two matrices of one kind see to invalid members themselves.
    alike = not structured or isinstance(p.matrix, Dense) and isinstance(q.matrix, Dense)
    return divergence if alike else poison(divergence, p.is_valid & q.is_valid)


def _in_one_form(p: AbstractGaussian, q: AbstractGaussian) -> Scalar:
    inverse = p.is_information
    if isinstance(p.matrix, Dense) and isinstance(q.matrix, Dense):
        operands = p.matrix.packed, p.vector, q.matrix.packed, q.vector
        return densities.divergence(*operands, inverse=inverse)
    shift = p._mean() - q._mean()
    top, bottom = (q.matrix, p.matrix) if inverse else (p.matrix, q.matrix)
    if inverse or isinstance(bottom, AbstractElementwise):
        gap = q.matrix.apply_root(shift, transpose=inverse, inverse=not inverse)
        square = (gap * gap + factors.zero_or_nan(shift)).sum(-1)
    else:
        square = bottom.inverse_form(p.vector, q.vector)
    return (mismatch.mismatch(top, bottom) + square) / 2


def kl_divergence(p: Distribution, q: Distribution) -> Scalar:
    """KL(p ‖ q) = E_p[log p − log q] in nats, for any two Gaussians or two `Normal`s.

    It is never negative, and keeps its digits when p is close to q. For singular
    Gaussians it is ∞ unless their supports coincide.

    >>> gj.kl_divergence(gj.Gaussian([1, 1], jnp.eye(2)), gj.Gaussian.standard(2)).item()
    1.0
    """
    _check_pair(p, q)
    return _kl_divergence(p, q)


def kl_terms(p: Distribution, q: Distribution) -> Vector:
    """The d terms E_p KL(p(xᵢ | x₁…xᵢ₋₁) ‖ q(xᵢ | x₁…xᵢ₋₁)) that sum to KL(p ‖ q).

    None is negative, as free bits needs. If the supports differ, all are ∞.

    >>> gj.kl_terms(gj.Gaussian([1, 2], jnp.eye(2)), gj.Gaussian.standard(2))
    Array([0.5, 2. ], dtype=float32)
    """
    _check_pair(p, q)
    return _kl_terms(p, q)


def _on_free_coordinates(g: AbstractGaussian, free: Any) -> Gaussian:
    """The law of the coordinates that earlier ones do not determine, among standard ones."""
    packed = semidefinite.free_factor(g._covariance_matrix().cholesky())
    return Gaussian._of(jnp.where(free, g._mean(), 0), dense.from_packed(packed))


@compiled
def _kl_terms(p: Any, q: Any) -> Vector:
    if isinstance(p, Normal):
        (g, own), (h, other) = ((n._regular(), n._point_masses()) for n in (p, q))
        apart = (own != other) | (own & (g.vector != h.vector))
        return p._shaped(_kl_terms(g, h) + jnp.where(apart, jnp.inf, 0).astype(g.dtype))
    if _any_singular(p, q):
        free = semidefinite.free_coordinates(p._covariance_matrix().cholesky())
        terms = _kl_terms(*(_on_free_coordinates(g, free) for g in (p, q)))
        total = _kl_divergence(p, q)[..., None]
        return jnp.where(jnp.isfinite(total), terms, total)
    top, bottom = p._covariance_matrix(), q._covariance_matrix()
    bottom = bottom if isinstance(bottom, AbstractElementwise) else bottom.to_dense()
    gap = bottom.apply_root(p._mean() - q._mean(), inverse=True)
    return poison(mismatch.terms(top, bottom) + gap * gap, p.is_valid & q.is_valid, 1) / 2


def cross_entropy(p: Distribution, q: Distribution) -> Scalar:
    """−E_p[log q] in nats. It is ∞ if p has mass off the support of q.

    >>> gj.cross_entropy(gj.Gaussian([1, 1], jnp.eye(2)), gj.Gaussian.standard(2)).item()
    3.8378...
    """
    _check_pair(p, q)
    return _cross_entropy(p, q)


@compiled
def _cross_entropy(p: Any, q: Any) -> Scalar:
    if isinstance(p, Normal):
        return _cross_entropy(p.to_gaussian(), q.to_gaussian())
    if not _any_singular(p, q):
        return p.entropy() + _kl_divergence(p, q)
    spread = mismatch.summed_forms(q._covariance_matrix(), p._covariance_matrix().root())
    return spread / 2 - q.log_prob(p.mean)


def wasserstein_squared(p: Distribution, q: Distribution) -> Scalar:
    """The squared 2-Wasserstein distance, |μ − μ′|² + tr(Σ + Σ′ − 2 (Σ^½ Σ′ Σ^½)^½).

    >>> gj.wasserstein_squared(gj.Gaussian([3], [[4]]), gj.Gaussian.standard(1)).item()
    10.0
    """
    _check_pair(p, q)
    return _wasserstein_squared(p, q)


@compiled
def _wasserstein_squared(p: Any, q: Any) -> Scalar:
    if isinstance(p, Normal):
        return p._flat((p.mean - q.mean) ** 2 + (p.stddev - q.stddev) ** 2).sum(-1)
    if all(isinstance(g.matrix, AbstractElementwise) for g in (p, q)):
        spread = factors.squared_norm(p._scales() - q._scales())
    else:
        spread = special.procrustes(*(g.matrix.root(inverse=g.is_information) for g in (p, q)))
    return factors.squared_norm(p.mean - q.mean) + spread


def mutual_information(g: AbstractGaussian, indices: Indices) -> Scalar:
    """I(x[indices]; the other coordinates) in nats; ∞ if they share an exact constraint.

    >>> gj.mutual_information(gj.Gaussian([0, 0], [[1, 0.6], [0.6, 1]]), 0).item()
    0.2231...
    """
    check_gaussians(g=g)
    return _mutual_information(g, some(not_all(g._select(indices))))


@checked
def _mutual_information(g: AbstractGaussian, part: Selection) -> tuple[Scalar, Faults]:
    # The formula is the same for a covariance and for a precision.
    value = mismatch.dependence(g.matrix, [part, part.rest()]) / 2
    return poison(value, g.is_valid & part.is_valid), lambda: {BAD_INDICES: ~part.is_valid}
