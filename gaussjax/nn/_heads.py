"""Gaussians from the outputs of a network."""

from typing import Literal, cast, final, get_args

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from .._batch import assemble
from .._checks import Faults, checked, compiled, not_finite
from .._distributions.gaussian import Gaussian
from .._inputs import Values, as_arrays, as_size, check_event, common_dtype
from .._linalg import factors
from .._linalg.library import matmul
from .._matrices import low_rank
from .._matrices.base import AbstractMatrix
from .._matrices.diagonal import Diagonal
from .._matrices.scaled_cholesky import ScaledCholesky

CovarianceType = Literal["diagonal", "full", "low_rank"]


def output_size(
    dim: int, *, covariance_type: CovarianceType = "diagonal", rank: int | None = None
) -> int:
    """How many outputs `from_outputs` needs for a Gaussian in `dim` dimensions.

    >>> gj.nn.output_size(4), gj.nn.output_size(4, covariance_type="full")
    (8, 14)
    """
    dim = as_size(dim, "dim")
    types = list(get_args(CovarianceType))
    if covariance_type not in types:
        raise ValueError(f"covariance_type must be one of {types}, got {covariance_type!r}.")
    if covariance_type == "low_rank":
        return (2 + as_size(rank, "The rank of a low_rank covariance")) * dim
    if rank is not None:
        raise ValueError(f"A {covariance_type} covariance takes no rank, got {rank!r}.")
    return 2 * dim + (dim * (dim - 1) // 2 if covariance_type == "full" else 0)


def from_outputs(
    raw: Values,
    dim: int,
    *,
    covariance_type: CovarianceType = "diagonal",
    rank: int | None = None,
) -> Gaussian:
    """A Gaussian from unconstrained outputs of shape `(..., output_size(dim, ...))`.

    The first `dim` are the mean and the next `dim` log variances v. For `"full"` the
    rest fill, row by row, a unit lower triangular U, and the covariance's factor is
    diag(exp(v/2)) U. For `"low_rank"` they fill, row by row, F of shape `(dim, rank)`,
    and the covariance is diag(exp(v)) + F Fᵀ. Zeros give N(0, I).

    >>> gj.nn.from_outputs(jnp.zeros((7, 5)), 2, covariance_type="full").batch_shape
    (7,)
    """
    (raw,) = as_arrays(raw=raw)
    check_event(raw, output_size(dim, covariance_type=covariance_type, rank=rank), "raw")
    return _from_outputs(raw, dim=dim, covariance_type=covariance_type)


@checked
def _from_outputs(
    raw: Array, *, dim: int, covariance_type: CovarianceType
) -> tuple[Gaussian, Faults]:
    mean, log_variance, rest = jnp.split(raw, [dim, 2 * dim], axis=-1)
    matrix: AbstractMatrix = assemble(Diagonal, log_scale=log_variance / 2)
    if covariance_type == "full":
        matrix = ScaledCholesky(log_variance / 2, rest)
    if covariance_type == "low_rank":
        factor = rest.reshape(*mean.shape, rest.shape[-1] // dim)
        matrix = low_rank.from_parts(cast(Diagonal, matrix), factor)
    return Gaussian._of(mean, matrix), lambda: not_finite(raw, "The network's raw output", 1)


@final
class GaussianHead(eqx.Module):
    """A linear layer from features `(..., in_size)` to a Gaussian, by `from_outputs`.

    >>> head = gj.nn.GaussianHead(8, 3, covariance_type="full", key=jax.random.key(0))
    >>> head(jnp.ones((5, 8))).batch_shape
    (5,)
    """

    weight: Float[Array, "in_size outputs"]
    bias: Float[Array, " outputs"]
    dim: int = eqx.field(static=True)
    covariance_type: CovarianceType = eqx.field(static=True)
    rank: int | None = eqx.field(static=True)

    def __init__(
        self,
        in_size: int,
        dim: int,
        *,
        covariance_type: CovarianceType = "diagonal",
        rank: int | None = None,
        key: PRNGKeyArray,
    ):
        size = output_size(dim, covariance_type=covariance_type, rank=rank)
        limit = as_size(in_size, "in_size") ** -0.5
        weight = jax.random.uniform(key, (in_size, size), minval=-limit, maxval=limit)
        # Correlations start small: a random triangular factor is very ill-conditioned.
        self.weight = weight.at[:, 2 * dim :].divide(dim)
        self.bias = jnp.zeros(size)
        self.dim, self.covariance_type, self.rank = dim, covariance_type, rank

    def __call__(self, features: Values, *, key: PRNGKeyArray | None = None) -> Gaussian:
        """`key` is unused; it lets the head end an `eqx.nn.Sequential`."""
        (features,) = as_arrays(features=features)
        check_event(features, self.weight.shape[0], "features")
        dtype = common_dtype(features)
        raw = _layer(*(x.astype(dtype) for x in (features, self.weight, self.bias)))
        return from_outputs(raw, self.dim, covariance_type=self.covariance_type, rank=self.rank)


@compiled
def _layer(features: Array, weight: Array, bias: Array) -> Array:
    # An absent example may hold NaN. Its own result is NaN, but it adds none to the gradient.
    flaw = factors.zero_if_finite(jax.lax.stop_gradient(features))[..., None]
    return matmul(jnp.where(flaw == 0, features, 0), weight) + bias + flaw
