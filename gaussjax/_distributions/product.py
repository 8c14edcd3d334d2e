"""Products of Gaussian densities."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._batch import joint_shape
from .._checks import Faults, checked, not_finite, poison
from .._inputs import Values, as_array, check_event, common_dtype
from .._matrices import sums
from .._matrices.base import Scalar
from .._matrices.singular import Singular
from .base import AbstractGaussian, check_compatible
from .information import InformationGaussian
from .parameters import NO_PRECISION


class Product(NamedTuple):
    gaussian: InformationGaussian
    log_normalizer: Scalar


def product(*gaussians: AbstractGaussian, weights: Values | None = None) -> Product:
    """Πᵢ pᵢ(x)^wᵢ = exp(log_normalizer) · gaussian(x), with Λ = Σ wᵢΛᵢ and η = Σ wᵢηᵢ.

    `weights` `(..., n)` are 1 by default. A zero removes its expert, even an invalid one.

    >>> fused, _ = gj.product(gj.Gaussian([0], [[1]]), gj.Gaussian([2], [[1]]))
    >>> fused.eta
    Array([2.], dtype=float32)
    """
    if not gaussians:
        raise ValueError("product needs at least one Gaussian, got none.")
    named = {f"gaussians[{i}]": g for i, g in enumerate(gaussians)}
    check_compatible(**named)
    if weights is not None:
        weights = as_array(weights, "weights", common_dtype(*gaussians, weights))
        check_event(weights, len(gaussians), "weights")
        joint_shape(weights=weights.shape[:-1], **{n: g.batch_shape for n, g in named.items()})
    return _product(gaussians, weights)


def _defused(g: AbstractGaussian) -> AbstractGaussian:
    """`g` with finite leaves, so that a zero weight clears its value and gradient."""
    if isinstance(g.matrix, Singular):
        g = g._of(g.vector, g.matrix.to_dense())
    return jax.tree.map(lambda leaf: jnp.where(jnp.isfinite(leaf), leaf, 0), g)


@checked
def _product(
    gaussians: tuple[AbstractGaussian, ...], given: Float[Array, "*#batch experts"] | None
) -> tuple[Product, Faults]:
    weights = jnp.ones(len(gaussians), gaussians[0].dtype) if given is None else given
    shares = jnp.unstack(weights, axis=-1)
    experts = [_defused(g) for g in gaussians]

    invalid = deficient = jnp.asarray(False)
    for share, g in zip(shares, gaussians, strict=True):
        invalid |= (share != 0) & ~g.is_valid
        deficient |= (share != 0) & g._is_deficient()
    negative, empty = (weights < 0).any(-1), (weights == 0).all(-1)
    valid = jnp.isfinite(weights).all(-1) & ~(invalid | deficient | negative | empty)

    eta = sum(w[..., None] * g._eta() for w, g in zip(shares, experts, strict=True))
    parts = [g._precision_matrix() for g in experts]
    precision = sums.add(*parts) if given is None else sums.weighted_sum(parts, weights)
    fused = InformationGaussian._of(poison(jnp.asarray(eta), valid, 1), precision)

    # The ratio is the same at every point. At the mean its terms are smallest.
    point = jax.lax.stop_gradient(fused.mean)
    log_normalizer = -fused.log_prob(point)
    for share, g in zip(shares, experts, strict=True):
        log_prob = g.log_prob(point)
        log_normalizer += share * jnp.where((share == 0) & jnp.isinf(log_prob), 0, log_prob)
    return Product(fused, log_normalizer), lambda: {
        **not_finite(weights, "weights", 1),
        "weights must not be negative: they are exponents of the densities.": negative,
        "weights are all zero, which leaves no distribution. Include a prior.": empty,
        NO_PRECISION: deficient,
    }
