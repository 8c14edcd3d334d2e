"""Lower bounds on the evidence of a latent-variable model."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from .._distributions.base import AbstractGaussian
from .._distributions.density import Draw
from .._distributions.divergences import kl_divergence
from .._distributions.normal import Normal
from .._inputs import as_size, common_dtype, promote
from .._matrices.base import Scalar
from ._tanh import TanhGaussian

Posterior = AbstractGaussian | Normal | TanhGaussian
Score = Callable[[Array], Scalar]


class Elbo(NamedTuple):
    value: Scalar
    reconstruction: Scalar
    kl: Scalar


def _score_each(draws: Draw, function: Score, name: str) -> Float[Array, "draws *batch"]:
    # An axis of length 1 would reach the caller's network, and slow XLA's loops there.
    z = draws.sample
    values = jax.vmap(function)(z) if len(z) > 1 else jnp.asarray(function(z[0]))[None]
    if values.shape != draws.log_prob.shape:
        raise ValueError(
            f"{name} must return one value per example, shape {draws.log_prob.shape[1:]}, got "
            f"{values.shape[1:]}. Sum over the event axes, and not over the batch."
        )
    return values.astype(common_dtype(values, draws.sample))


def _rank(distribution: Any, dim: int) -> Array | int:
    if isinstance(distribution, Normal):
        distribution = distribution.to_gaussian()
    return distribution.matrix.rank if isinstance(distribution, AbstractGaussian) else dim


def _log_ratios(draws: Draw, posterior: Posterior, prior: Any) -> Float[Array, "draws *batch"]:
    """log q(z) − log p(z); ∞ for densities on supports of different dimension."""
    ratios = jnp.subtract(
        *promote((draws.log_prob, _score_each(draws, prior.log_prob, "prior.log_prob")))
    )
    dim = math.prod(draws.sample.shape[draws.log_prob.ndim :])
    is_apart = jnp.asarray(_rank(posterior, dim) < _rank(prior, dim))
    return ratios + jax.lax.broadcast_to_rank(jnp.where(is_apart, jnp.inf, 0), ratios.ndim).astype(
        ratios.dtype
    )


def _unsquashed(q: Posterior, p: Any, log_likelihood: Score) -> tuple[Posterior, Any, Score]:
    """The same model before tanh, which rounds away what a squashed prior must score."""
    if isinstance(q, TanhGaussian) and isinstance(p, TanhGaussian):
        return q.gaussian, p.gaussian, lambda u: log_likelihood(jnp.tanh(u))
    return q, p, log_likelihood


def _exact_kl(q: Any, p: Any) -> Scalar | None:
    if not all(isinstance(g, AbstractGaussian | Normal) for g in (q, p)):
        return None
    if isinstance(q, Normal) != isinstance(p, Normal) and q.event_shape == p.event_shape:
        q, p = (g.to_gaussian() if isinstance(g, Normal) else g for g in (q, p))
    if q.event_shape != p.event_shape:
        raise ValueError(
            f"prior must have the posterior's event shape {q.event_shape}, got {p.event_shape}."
        )
    return kl_divergence(q, p)


def elbo(
    key: PRNGKeyArray,
    posterior: Posterior,
    prior: Any,
    log_likelihood: Score,
    *,
    num_samples: int = 1,
) -> Elbo:
    """E_q[log p(x | z)] − KL(q ‖ prior) for each example, and its two terms.

    `log_likelihood` takes one draw per example, `(*batch_shape, d)`, and returns
    `batch_shape`. The KL is exact for a Gaussian prior, and sampled for any other
    object with a `log_prob`.

    >>> q, prior = gj.Gaussian(jnp.ones((5, 2)), jnp.eye(2)), gj.Gaussian.standard(2)
    >>> gj.nn.elbo(jax.random.key(0), q, prior, lambda z: -z.sum(-1)).kl
    Array([1., 1., 1., 1., 1.], dtype=float32)
    """
    posterior, prior, log_likelihood = _unsquashed(posterior, prior, log_likelihood)
    draws = posterior.sample_and_log_prob(key, as_size(num_samples, "num_samples"))
    reconstruction = _score_each(draws, log_likelihood, "log_likelihood").mean(0)
    kl = _exact_kl(posterior, prior)
    if kl is None:
        kl = _log_ratios(draws, posterior, prior).mean(0)
    reconstruction, kl = jnp.broadcast_arrays(*promote((reconstruction, kl)))
    return Elbo(reconstruction - kl, reconstruction, kl)


def importance_weighted_bound(
    key: PRNGKeyArray,
    posterior: Posterior,
    prior: Any,
    log_likelihood: Score,
    *,
    num_samples: int = 1,
) -> Scalar:
    """log (1/K) Σ p(x | z) p(z) / q(z) over K = `num_samples` draws, for each example.

    The arguments are those of `elbo`. The bound rises to log p(x) as K grows.

    >>> q = gj.Gaussian.standard(2)
    >>> gj.nn.importance_weighted_bound(
    ...     jax.random.key(0), q, q, lambda z: jnp.float32(-3), num_samples=100
    ... ).round(4).item()
    -3.0
    """
    posterior, prior, log_likelihood = _unsquashed(posterior, prior, log_likelihood)
    draws = posterior.sample_and_log_prob(key, as_size(num_samples, "num_samples"))
    terms = (
        _score_each(draws, log_likelihood, "log_likelihood"),
        _log_ratios(draws, posterior, prior),
    )
    return jax.nn.logsumexp(jnp.subtract(*promote(terms)), 0) - math.log(num_samples)
