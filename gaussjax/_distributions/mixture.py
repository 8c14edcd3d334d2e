"""A weighted sum of Gaussians."""

import math
from collections.abc import Sequence
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from .._batch import AbstractBatch, aligned, assemble, become, joint_shape
from .._checks import Faults, checked, compiled, not_finite, poison
from .._indices import BAD_INDICES, Indices, Selection, as_mask, given_values
from .._inputs import Shape, Values, as_array, as_shape, check_event, common_dtype
from .._linalg import factors, fusion, shares
from .._linalg.shares import Each
from .._matrices import sums
from .._matrices.base import Scalar, Square, Vector
from .base import AbstractGaussian, check_gaussians
from .gaussian import Gaussian


@final
class Mixture(AbstractBatch):
    """Σₖ wₖ N(μₖ, Σₖ), where k runs along the last batch axis of `components`.

    Give exactly one of `weights` and `logits`, of shape `(..., K)`. Either is normalised.
    A weight of zero stays zero in training.

    >>> pair = gj.Gaussian([[0], [4]], [[1]])
    >>> gj.Mixture(pair, weights=[1, 3]).mean.round()
    Array([3.], dtype=float32)
    """

    components: AbstractGaussian
    logits: Each

    def __init__(
        self,
        components: AbstractGaussian,
        *,
        weights: Values | None = None,
        logits: Values | None = None,
    ):
        check_gaussians(components=components)
        name, given = ("logits", logits) if weights is None else ("weights", weights)
        if given is None or weights is not None and logits is not None:
            raise ValueError("Give exactly one of weights and logits.")
        if components.batch_shape[-1:] in ((), (0,)):
            raise ValueError(
                "components must be a batch of Gaussians whose last axis is K ≥ 1, got batch "
                f"shape {components.batch_shape}. gj.stack makes one from a list."
            )
        given = as_array(given, name, common_dtype(components, given))
        check_event(given, components.batch_shape[-1], name)
        joint_shape(**{"components": components.batch_shape[:-1], name: given.shape[:-1]})
        become(self, from_parts(components, _as_logits(given, name=name)))

    def __repr__(self) -> str:
        return f"Mixture(components={self.components!r}, logits={eqx.tree_pformat(self.logits)})"

    @property
    def batch_shape(self) -> Shape:
        """The shape of the batch of mixtures, which leaves out K."""
        return jnp.broadcast_shapes(self.components.batch_shape, self.logits.shape)[:-1]

    @property
    def dim(self) -> int:
        """The number of coordinates, d."""
        return self.components.dim

    @property
    def event_shape(self) -> tuple[int]:
        """`(d,)`."""
        return (self.dim,)

    @property
    def num_components(self) -> int:
        """K."""
        return self.logits.shape[-1]

    @property
    @compiled
    def is_valid(self) -> Bool[Array, "*batch"]:
        """False for each member built from bad traced values; all its results are NaN."""
        valid = factors.all_finite(self.logits) & shares.any_positive(self.logits)
        return valid & self.components.is_valid.all(-1)

    @property
    @compiled
    def weights(self) -> Each:
        """The weights, which sum to 1, of shape `(*batch_shape, K)`."""
        return poison(shares.weigh(self.logits).shares, self.is_valid, 1)

    def _average(self, x: Float[Array, "*#batch components size"]) -> Array:
        return (self.weights[..., None] * x).sum(-2)

    def _gaps(self) -> Float[Array, "*batch components dim"]:
        gaps = self.components.mean - self.mean[..., None, :]
        return jnp.broadcast_to(gaps, (*self.batch_shape, self.num_components, self.dim))

    @property
    @compiled
    def mean(self) -> Vector:
        """Σ wₖ μₖ."""
        return self._average(self.components.mean)

    @property
    @compiled
    def variance(self) -> Vector:
        """The diagonal of `covariance`."""
        return self._average(self.components.variance + self._gaps() ** 2)

    @property
    @compiled
    def stddev(self) -> Vector:
        """The square root of `variance`."""
        return jnp.sqrt(self.variance)

    @property
    @compiled
    def covariance(self) -> Square:
        """Σ wₖ (Σₖ + (μₖ − μ)(μₖ − μ)ᵀ)."""
        gaps = self._gaps()
        terms = self.components.covariance + gaps[..., :, None] * gaps[..., None, :]
        return (self.weights[..., None, None] * terms).sum(-3)

    @compiled
    def moment_match(self) -> Gaussian:
        """The Gaussian with this mean and covariance; `Singular` if the components are.

        >>> gj.Mixture(gj.Gaussian([[-1], [1]], [[1]]), weights=[1, 1]).moment_match().stddev
        Array([1.414...], dtype=float32)
        """
        held = self.components._covariance_matrix()
        return Gaussian._of(self.mean, sums.average(held, self.weights, self._gaps()))

    def _points(self, x: Array, name: str, dim: int) -> Array:
        """`x`, with an axis that the components share."""
        check_event(x, dim, name)
        joint_shape(**{"the Mixture": self.batch_shape, name: x.shape[:-1]})
        return x[..., None, :]

    def _mask(self, mask: Values | None) -> Array | None:
        return None if mask is None else as_mask(mask, self.dim)

    @compiled
    def _weighed(self, x: Values, mask: Array | None) -> tuple[Scalar, Each]:
        x = as_array(x, "x", self.dtype)
        leading = [self.batch_shape, self._points(x, "x", self.dim).shape[:-2]]
        leading += [] if mask is None else [mask.shape[:-1]]
        # With K first, the sums over it run along the points, which XLA vectorises.
        ndim = max(map(len, leading))
        padded = aligned((self, len(self.batch_shape)), (None, ndim))[0]
        across = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, ndim, 0), padded)
        scores = across.components._score(x, mask, as_density=True)
        total, each, _ = shares.weigh(across.logits, scores, axis=0)
        total = poison(total - shares.weigh(self.logits).log_total, self.is_valid)
        return total, poison(jnp.moveaxis(each, 0, -1), self.is_valid, 1)

    def log_prob(self, x: Values, *, mask: Values | None = None) -> Scalar:
        """log Σ wₖ N(x; μₖ, Σₖ) for x of shape `(..., d)`; `mask` is as for a Gaussian.

        >>> gj.Mixture(gj.Gaussian([[0], [1]], [[1]]), weights=[0, 1]).log_prob([0]).item()
        -1.4189...
        """
        return self._log_prob(x, self._mask(mask))

    @compiled
    def _log_prob(self, x: Values, mask: Array | None) -> Scalar:
        return self._weighed(x, mask)[0]

    def responsibilities(self, x: Values, *, mask: Values | None = None) -> Each:
        """p(k | x), of shape `(..., K)`.

        >>> gj.Mixture(gj.Gaussian([[0], [2]], [[1]]), weights=[1, 1]).responsibilities([1])
        Array([0.5, 0.5], dtype=float32)
        """
        return self._weighed(x, self._mask(mask))[1]

    def sample(self, key: PRNGKeyArray, sample_shape: int | Sequence[int] = ()) -> Vector:
        """Draws of shape `(*sample_shape, *batch_shape, d)`; the weights get no gradient."""
        return self._sample(key, shape=as_shape(sample_shape, "sample_shape"))

    @compiled
    def _sample(self, key: PRNGKeyArray, *, shape: Shape) -> Vector:
        choice_key, noise_key = jax.random.split(key)
        count, axis, shape = self.num_components, len(self.batch_shape), shape + self.batch_shape
        chosen = _choose(choice_key, lax.stop_gradient(self.weights), shape)
        z = fusion.standard_normal(noise_key, (*shape, self.dim), self.dtype)

        def pick(leaf: Array) -> Array:
            leaf = leaf.reshape((1,) * (len(shape) - axis) + leaf.shape)
            if leaf.shape[len(shape)] > 1:
                index = chosen.reshape(shape + (1,) * (leaf.ndim - len(shape)))
                leaf = jnp.take_along_axis(leaf, index, len(shape), mode="clip")
            return leaf.squeeze(len(shape))

        own = [x for x in jax.tree.leaves(self.components) if x.shape[axis] > 1]
        if sum(math.prod(x.shape[axis + 1 :]) for x in own) <= count * self.dim:
            return poison(jax.tree.map(pick, self.components).colorize(z), self.is_valid, 1)
        # Copying a matrix for each draw would take more room than drawing from them all.
        axis = len(shape)
        return poison(pick(self.components.colorize(z[..., None, :])), self.is_valid, 1)

    def marginal(self, indices: Indices) -> "Mixture":
        """The law of `x[indices]`, in the order given."""
        return from_parts(self.components.marginal(indices), self.logits)

    def condition(self, indices: Indices, values: Values) -> "Mixture":
        """The law of the other coordinates given `x[indices] = values`: mixture regression.

        N rows of `values` give a batch of N mixtures, which share their matrices.

        >>> corners = gj.Mixture(gj.Gaussian([[0, 0], [9, 5]], jnp.eye(2)), weights=[1, 1])
        >>> corners.condition(0, [[0], [9]]).mean.round(3)
        Array([[0.],
               [5.]], dtype=float32)
        """
        given = self.components._select(indices)
        return self._condition(given, given_values(given, values, common_dtype(self, values)))

    @checked
    def _condition(self, given: Selection, values: Values) -> tuple["Mixture", Faults]:
        values = self._points(as_array(values, "values", self.dtype), "values", len(given))
        rest = self.components._condition(given, values)
        if len(given) == 0:
            return from_parts(rest, self.logits), lambda: {}
        scores = self.components._marginal(given).log_prob(values)
        total, _, logits = shares.weigh(self.logits, scores)
        # A singular component that cannot give these values is left with no weight.
        rest = rest._of(jnp.where((scores == -jnp.inf)[..., None], 0, rest.vector), rest.matrix)
        return from_parts(rest, poison(logits, jnp.isfinite(total), 1)), lambda: {
            BAD_INDICES: ~given.is_valid,
            **not_finite(values, "values", 2),
            "values lie off the support of every component.": total == -jnp.inf,
        }

    def affine(
        self, matrix: Values, offset: Values | None = None, *, allow_singular: bool = False
    ) -> "Mixture":
        """The law of A x + b, for A `(..., m, d)` and b `(..., m)`, as for a Gaussian."""
        dtype = common_dtype(self, matrix, offset)
        matrix = as_array(matrix, "matrix", dtype)
        joint_shape(**{"the Mixture": self.batch_shape, "matrix": matrix.shape[:-2]})
        matrix = matrix[..., None, :, :] if matrix.ndim > 2 else matrix
        if offset is not None:
            offset = as_array(offset, "offset", dtype)
            offset = offset[..., None, :] if offset.ndim > 1 else offset
        moved = self.components.affine(matrix, offset, allow_singular=allow_singular)
        return from_parts(moved, self.logits)


def _choose(key: PRNGKeyArray, weights: Each, shape: Shape) -> Array:
    """Categorical draws from one uniform number each, where Gumbel's trick takes K."""
    edges = jnp.where(weights > 0, jnp.cumsum(weights, -1), 0)
    # A running maximum gives a zero weight no width, however the sums were rounded.
    edges = lax.cummax(edges, edges.ndim - 1)
    levels = (1 - jax.random.uniform(key, shape, weights.dtype)) * edges[..., -1]
    return jnp.vectorize(jnp.searchsorted, signature="(k),()->()")(edges, levels)


@compiled
def from_parts(components: AbstractGaussian, logits: Each) -> Mixture:
    components, logits = aligned((components, len(components.batch_shape)), (logits, logits.ndim))
    return assemble(Mixture, components=components, logits=logits)


@checked
def _as_logits(given: Each, *, name: str) -> tuple[Each, Faults]:
    logits = (shares.from_weights if name == "weights" else shares.from_logits)(given)
    return poison(logits, shares.any_positive(logits), 1), lambda: {
        **not_finite(jnp.maximum(given, 0), name, 1),
        "weights must not be negative.": jnp.isnan(logits).any(-1),
        "At least one component must have a positive weight.": ~shares.any_positive(logits),
    }
