"""A Gaussian squashed into (−1, 1)."""

import math
from collections.abc import Sequence
from typing import final

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, PRNGKeyArray

from .._batch import AbstractBatch
from .._checks import compiled
from .._distributions.base import AbstractGaussian
from .._distributions.density import Draw
from .._distributions.normal import Normal
from .._inputs import Shape, Values, as_array, as_shape
from .._matrices.base import Scalar
from .._matrices.singular import Singular


@final
class TanhGaussian(AbstractBatch):
    """The law of tanh(u) for u from a Gaussian of full rank, or a `Normal`: a bounded policy.

    >>> policy = gj.nn.TanhGaussian(gj.Gaussian.diagonal([0, 50], stddev=1))
    >>> action, log_prob = policy.sample_and_log_prob(jax.random.key(0))
    >>> action[1].item(), bool(jnp.isfinite(log_prob))
    (1.0, True)
    """

    gaussian: AbstractGaussian | Normal

    def __init__(self, gaussian: AbstractGaussian | Normal):
        if not isinstance(gaussian, AbstractGaussian | Normal):
            raise ValueError(f"gaussian must be a Gaussian or a Normal, got {type(gaussian)}.")
        if isinstance(gaussian, Normal):
            is_singular = gaussian.is_singular
        else:
            is_singular = isinstance(gaussian.matrix, Singular)
        if is_singular:
            raise ValueError(
                "gaussian must not be singular, since tanh bends its support. "
                "If g has full rank, pass Gaussian.from_cholesky(g.mean, g.cholesky)."
            )
        self.gaussian = gaussian

    @property
    def batch_shape(self) -> Shape:
        """That of `gaussian`."""
        return self.gaussian.batch_shape

    @property
    def event_shape(self) -> Shape:
        """That of `gaussian`."""
        return self.gaussian.event_shape

    @property
    def dim(self) -> int:
        """That of `gaussian`."""
        return self.gaussian.dim

    @property
    def is_valid(self) -> Bool[Array, "*batch"]:
        """That of `gaussian`."""
        return self.gaussian.is_valid

    @property
    def median(self) -> Array:
        """tanh(μ), the median of each coordinate: the action to take without exploring."""
        return jnp.tanh(self.gaussian.mean)

    def _event_sum(self, x: Array) -> Scalar:
        return x.sum(range(x.ndim - len(self.event_shape), x.ndim))

    @compiled
    def log_prob(self, x: Values) -> Scalar:
        """log N(artanh x) − Σ log(1 − x²), and −∞ outside [−1, 1].

        Draws round to ±1 in saturation, so ±1 is scored as the nearest float inside.
        `sample_and_log_prob` is exact there, since it knows the draw before rounding.

        >>> gj.nn.TanhGaussian(gj.Gaussian.standard(1)).log_prob([[0], [2]])
        Array([-0.918..., -inf], dtype=float32)
        """
        x = as_array(x, "x", self.dtype)
        is_outside = abs(x) > 1
        nudge = lax.stop_gradient(jnp.where(abs(x) == 1, x * jnp.finfo(x.dtype).epsneg, 0))
        x = jnp.where(is_outside, 0, x - nudge)
        up, down = jnp.log1p(x), jnp.log1p(-x)
        value = self.gaussian.log_prob((up - down) / 2)
        return value - self._event_sum(jnp.where(is_outside, jnp.inf, up + down))

    def sample(self, key: PRNGKeyArray, sample_shape: int | Sequence[int] = ()) -> Array:
        """Reparameterised draws, of shape `sample_shape + batch_shape + event_shape`.

        >>> gj.nn.TanhGaussian(gj.Gaussian.standard(3)).sample(jax.random.key(0), 5).shape
        (5, 3)
        """
        return jnp.tanh(self.gaussian.sample(key, sample_shape))

    def sample_and_log_prob(
        self, key: PRNGKeyArray, sample_shape: int | Sequence[int] = ()
    ) -> Draw:
        """The draws of `sample`, and their log-densities before rounding."""
        return self._draw(key, shape=as_shape(sample_shape, "sample_shape"))

    @compiled
    def _draw(self, key: PRNGKeyArray, *, shape: Shape) -> Draw:
        u, log_prob = self.gaussian.sample_and_log_prob(key, shape)
        log_cosh = jnp.logaddexp(u, -u) - math.log(2)
        return Draw(jnp.tanh(u), log_prob + 2 * self._event_sum(log_cosh))
