"""Independent normals in an array of any shape."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, final

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jax.scipy import special
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from .._batch import AbstractBatch, aligned, assemble, become, joint_shape
from .._checks import Faults, checked, compiled, poison
from .._indices import as_mask, observed
from .._inputs import Shape, Values, as_array, as_arrays, as_shape, as_size
from .._matrices.base import AbstractMatrix, Scalar
from .._matrices.diagonal import Diagonal
from .._matrices.elementwise import one_scale, to_log_scale
from .._matrices.isotropic import Isotropic
from . import missing
from .density import Draw
from .gaussian import Gaussian
from .parameters import finite_values

Elements = Float[Array, "*shape"]


class Interval(NamedTuple):
    lower: Elements
    upper: Elements


@final
class Normal(AbstractBatch):
    """Independent normals, with exactly one scale; the mean and the scale broadcast.

    The last `event_ndims` axes are the event, over which `log_prob` sums. Results such as
    the `marginals()` of a singular Gaussian may hold point masses, of `stddev` zero.

    >>> images = gj.Normal(jnp.zeros((7, 8, 8, 3)), stddev=0.1, event_ndims=3)
    >>> images.log_prob(jnp.zeros((8, 8, 3))).shape
    (7,)
    """

    location: Float[Array, "*#shape"]
    log_scale: Float[Array, "*#shape"]
    event_ndims: int = eqx.field(static=True)
    # Whether `log_scale` may be −∞.
    is_singular: bool = eqx.field(static=True)

    def __init__(
        self,
        mean: Values,
        *,
        stddev: Values | None = None,
        variance: Values | None = None,
        log_stddev: Values | None = None,
        log_variance: Values | None = None,
        event_ndims: int = 0,
    ):
        kind, given = one_scale(stddev, variance, log_stddev, log_variance)
        # Python numbers stay weakly typed, and take the dtype of the points they meet.
        pair: list[Any] = [mean, given]
        weak = all(type(x) in (int, float) for x in pair)
        pair[:] = map(float, pair) if weak else as_arrays(**{"mean": mean, kind: given})
        location, scale = pair
        shape = joint_shape(**{"mean": jnp.shape(location), kind: jnp.shape(scale)})
        core = as_size(event_ndims, "event_ndims", least=0)
        if core > len(shape) or 0 in shape[len(shape) - core :]:
            raise ValueError(f"event_ndims={core} needs as many nonempty axes, got shape {shape}.")
        location = finite_values(location, name="mean", core_ndim=min(core, jnp.ndim(location)))
        log_scale = to_log_scale(scale, kind=kind, name=kind, core_ndim=min(core, jnp.ndim(scale)))
        become(self, from_log_scale(location, log_scale, event_ndims=core))

    @property
    def _shape(self) -> Shape:
        return jnp.broadcast_shapes(self.location.shape, self.log_scale.shape)

    @property
    def batch_shape(self) -> Shape:
        """The axes before the event."""
        return self._shape[: self.location.ndim - self.event_ndims]

    @property
    def event_shape(self) -> Shape:
        """The last `event_ndims` axes."""
        return self._shape[self.location.ndim - self.event_ndims :]

    @property
    def dim(self) -> int:
        """The number of elements in an event."""
        return math.prod(self.event_shape)

    @property
    @compiled
    def is_valid(self) -> Bool[Array, "*batch"]:
        """False for each member built from bad traced values; all its results are NaN."""
        return self._regular().is_valid

    @property
    @compiled
    def mean(self) -> Elements:
        """μ, of shape `batch_shape + event_shape`."""
        return self._guarded(self.location)

    @property
    @compiled
    def stddev(self) -> Elements:
        """σ, of that shape."""
        return self._guarded(jnp.exp(self.log_scale))

    @property
    @compiled
    def variance(self) -> Elements:
        """σ², of that shape."""
        return self._guarded(jnp.exp(2 * self.log_scale))

    def _guarded(self, x: Array) -> Elements:
        valid = self.is_valid.reshape(self.batch_shape + (1,) * self.event_ndims)
        return poison(jnp.broadcast_to(x, jnp.broadcast_shapes(x.shape, self._shape)), valid)

    def _flat(self, x: Array) -> Array:
        """`x`, with a whole event as its last axis."""
        leading = x.shape[: max(x.ndim - self.event_ndims, 0)]
        return jnp.broadcast_to(x, leading + self.event_shape).reshape(*leading, self.dim)

    def _shaped(self, x: Array) -> Elements:
        return x.reshape(x.shape[:-1] + self.event_shape)

    def _point_masses(self) -> Bool[Array, "*batch dim"]:
        return self._flat(self.log_scale == -jnp.inf)

    def _regular(self) -> Gaussian:
        """The diagonal Gaussian that does the work; a point mass has unit scale in it."""
        scale, batch_ndim = self.log_scale, len(self.batch_shape)
        scale = jnp.where(scale == -jnp.inf, 0, scale) if self.is_singular else scale
        matrix: AbstractMatrix = assemble(Diagonal, log_scale=self._flat(scale))
        if math.prod(scale.shape[batch_ndim:]) == 1:
            shared = scale.reshape(scale.shape[:batch_ndim])
            matrix = assemble(Isotropic, log_scale=shared, size=self.dim)
        return Gaussian._of(self._flat(self.location), matrix)

    @compiled
    def to_gaussian(self) -> Gaussian:
        """The same law with each event flattened to a vector, of length 1 for a scalar.

        >>> gj.Normal(jnp.zeros((5, 2, 3)), stddev=1, event_ndims=2).to_gaussian().mean.shape
        (5, 6)
        """
        g = self._regular()
        if not self.is_singular:
            return g
        return Gaussian._of(*missing.fill(g.matrix, g.vector, g.vector, self._point_masses())[:2])

    def log_prob(self, x: Values, *, mask: Values | None = None) -> Scalar:
        """The log-density, summed over the event or, with a `mask`, its present elements.

        The mask broadcasts against x, which may hold NaN where the mask is False.

        >>> gj.Normal(3, stddev=0.25).log_prob(3).item()
        0.4673...
        """
        return self._log_prob(x, None if mask is None else as_mask(mask, None))

    @compiled
    def _log_prob(self, x: Values, mask: Array | None) -> Scalar:
        x, g = self._elements(x, "x", *(() if mask is None else mask.shape)), self._regular()
        if x.shape[max(x.ndim - self.event_ndims, 0) :] != self.event_shape:
            raise ValueError(
                f"x must end in the event shape {self.event_shape}, got {x.shape}. "
                "Event axes never broadcast."
            )
        x, mask = self._flat(x), None if mask is None else self._flat(mask)
        if not self.is_singular:
            return g.log_prob(x, mask=mask)
        x, present = observed(x, jnp.ones(1, bool) if mask is None else mask)
        pinned = present & self._point_masses()
        off = jnp.where(pinned & (x != g.vector), jnp.where(jnp.isnan(x), jnp.nan, jnp.inf), 0)
        return g.log_prob(x, mask=present & ~pinned) - off.sum(-1).astype(x.dtype)

    def _elements(self, x: Values, name: str, *mask_shape: int) -> Array:
        x = as_array(x, name, self.dtype)
        shapes = {"the Normal": self._shape, name: x.shape}
        joint_shape(**shapes, **({"mask": mask_shape} if mask_shape else {}))
        return x

    def sample(self, key: PRNGKeyArray, sample_shape: int | Sequence[int] = ()) -> Elements:
        """Reparameterised draws, of shape `sample_shape + batch_shape + event_shape`.

        >>> gj.Normal(0, stddev=1).sample(jax.random.key(0), 5).shape
        (5,)
        """
        return self.sample_and_log_prob(key, sample_shape).sample

    def sample_and_log_prob(
        self, key: PRNGKeyArray, sample_shape: int | Sequence[int] = ()
    ) -> Draw:
        """The draws of `sample` and their log-densities."""
        return self._draw(key, shape=as_shape(sample_shape, "sample_shape"))

    @compiled
    def _draw(self, key: PRNGKeyArray, *, shape: Shape) -> Draw:
        g = self._regular()
        x, log_prob = g.sample_and_log_prob(key, shape)
        if not self.is_singular:
            return Draw(self._shaped(x), log_prob)
        x = self._shaped(jnp.where(self._point_masses(), g.mean, x))
        return Draw(x, self.log_prob(x))

    @compiled
    def entropy(self) -> Scalar:
        """Σ ½ log 2πeσ² over the event, in nats.

        >>> gj.Normal(0, stddev=1).entropy().item()
        1.4189...
        """
        entropy = self._regular().entropy()
        if not self.is_singular:
            return entropy
        return entropy - self._point_masses().sum(-1) * math.log(math.tau * math.e) / 2

    @compiled
    def cdf(self, x: Values) -> Elements:
        """P(X ≤ x), element by element.

        >>> gj.Normal(0, stddev=1).cdf([0, 1])
        Array([0.5 , 0.841...], dtype=float32)
        """
        x = self._elements(x, "x")
        # A step keeps ∞ out of the derivatives.
        is_step = jnp.isinf(x) | (self.log_scale == -jnp.inf)
        gap, log_scale = (jnp.where(is_step, 0, y) for y in (x - self.location, self.log_scale))
        step = jnp.heaviside(lax.stop_gradient(x - self.location), 1)
        return self._guarded(jnp.where(is_step, step, special.ndtr(gap * jnp.exp(-log_scale))))

    def _at(self, z: Array) -> Elements:
        # A point mass stays put at an infinite z too.
        z = jnp.where(self.log_scale == -jnp.inf, jnp.sign(z), z)
        return self._guarded(self.location + jnp.exp(self.log_scale) * z)

    @checked
    def quantile(self, p: Values) -> tuple[Elements, Faults]:
        """The inverse of `cdf`, element by element.

        >>> gj.Normal(1, stddev=2).quantile(0.5).item()
        1.0
        """
        p = self._elements(p, "p")
        return self._at(special.ndtri(p)), lambda: _probability_faults(p, "p")

    @checked
    def interval(self, level: Values) -> tuple[Interval, Faults]:
        """The central interval that holds `level` of each element's mass.

        >>> gj.Normal(0, stddev=1).interval(0.95).upper.item()
        1.9599...
        """
        level = self._elements(level, "level")
        z = poison(-special.ndtri((1 - level) / 2), level >= 0)
        return Interval(self._at(-z), self._at(z)), lambda: _probability_faults(level, "level")


def _probability_faults(p: Array, name: str) -> dict[str, Array]:
    return {f"{name} must be a probability between 0 and 1, such as 0.95.": ~((p >= 0) & (p <= 1))}


@compiled
def from_log_scale(
    location: Array, log_scale: Array, *, event_ndims: int = 0, is_singular: bool = False
) -> Normal:
    location, log_scale = aligned((location, location.ndim), (log_scale, log_scale.ndim))
    fields = {"event_ndims": event_ndims, "is_singular": is_singular}
    return assemble(Normal, location=location, log_scale=log_scale, **fields)


def from_variance(mean: Array, variance: Array, is_singular: bool) -> Normal:
    is_point = is_singular & (variance == 0)
    log_scale = jnp.where(is_point, -jnp.inf, jnp.log(jnp.where(is_point, 1, variance)) / 2)
    return from_log_scale(mean, log_scale, is_singular=is_singular)
