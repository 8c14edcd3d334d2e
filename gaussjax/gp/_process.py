"""A Gaussian process, and what data make of it."""

from collections.abc import Callable
from typing import Any, NamedTuple, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._distributions.gaussian import Gaussian
from .._distributions.normal import Normal
from .._inputs import Values, as_array, as_arrays, common_dtype
from . import _conditioning
from ._conditioning import Weights
from ._kernels import Kernel, Point, Scalar, as_pytree, is_built_in

Points = Float[Array, "count *coordinates"]


def _as_points(x: Values, name: str, dtype: jnp.dtype, like: Points | None = None) -> Points:
    x = as_array(x, name, dtype)
    if x.ndim not in (1, 2) or 0 in x.shape:
        raise ValueError(
            f"{name} must have shape (n,) or (n, p), not empty; got {x.shape}. "
            "For a batch use jax.vmap."
        )
    if like is not None and x.size // len(x) != like.size // len(like):
        raise ValueError(f"{name} must have shape {('n', *like.shape[1:])} like x, got {x.shape}.")
    return x.astype(dtype).reshape(x.shape if like is None else (len(x), *like.shape[1:]))


def _scalar_valued(function: Callable[..., Any], name: str) -> Callable[..., Scalar]:
    def call(*points: Point) -> Scalar:
        value = jnp.asarray(function(*points))
        if value.size != 1:
            raise ValueError(
                f"{name} must return one number for points of shape {points[0].shape}, "
                f"got shape {value.shape}."
            )
        return value.reshape(()).astype(points[0].dtype)

    return call


@final
class GaussianProcess(eqx.Module):
    """A law over functions, from a `kernel` of two points and a `mean`.

    The mean is None for zero, a number, which trains, or a function of one point. Points
    are scalars if inputs have shape `(n,)`, and vectors if `(n, p)`.

    >>> prior = gj.gp.GaussianProcess(gj.gp.RBF(0.5))
    >>> prior.condition([0, 1], [2, 0], noise_variance=1e-4).marginals([0]).mean.round(2)
    Array([2.], dtype=float32)
    """

    kernel: Kernel
    mean: Callable[[Point], Scalar] | Scalar | None

    def __init__(self, kernel: Kernel, mean: Callable[[Point], Scalar] | Values | None = None):
        if not callable(kernel) or isinstance(kernel, type):
            raise TypeError(
                f"kernel must be a function of two points, such as RBF(); got {kernel}."
            )
        self.kernel = as_pytree(kernel)
        if mean is None or callable(mean):
            self.mean = None if mean is None else as_pytree(mean)
            return
        number: Any = mean
        self.mean = jnp.asarray(
            float(number) if type(mean) in (int, float) else as_arrays(mean=mean)[0]
        )
        if self.mean.ndim:
            raise ValueError(f"mean must be a number or a function, got shape {self.mean.shape}.")

    def _means(self, x: Points) -> Float[Array, " count"]:
        if callable(self.mean):
            return jax.vmap(_scalar_valued(self.mean, "mean"))(x)
        return jnp.full(len(x), 0 if self.mean is None else self.mean, x.dtype)

    def _variances(self, x: Points) -> Float[Array, " count"]:
        return jax.vmap(_scalar_valued(self.kernel, "kernel"))(x, x)

    def _covariances(self, a: Points, b: Points) -> Float[Array, "rows columns"]:
        row = jax.vmap(_scalar_valued(self.kernel, "kernel"), (None, 0))
        return jax.vmap(row, (0, None))(a, b)

    def __call__(self, x: Values) -> Gaussian:
        """The law of the values at x. It is `Singular`, so points may be close or repeated."""
        x = _as_points(x, "x", common_dtype(self, x))
        return _conditioning.joint(self._means(x), self._covariances(x, x), None, None)

    def condition(
        self, x: Values, y: Values, *, noise_variance: Values, inducing: Values | None = None
    ) -> "Posterior":
        """The process given y `(n,)`, observed at x with a noise that is a scalar or `(n,)`.

        With m `inducing` points it is Titsias's approximation, at a cost of O(nm²), and
        `log_evidence` is his lower bound.
        """
        dtype = common_dtype(self, x, y, noise_variance, inducing)
        x, y = _as_points(x, "x", dtype), as_array(y, "y", dtype)
        noise = as_array(noise_variance, "noise_variance", dtype)
        if y.shape != (len(x),) or noise.shape not in ((), y.shape):
            raise ValueError(
                f"y must have shape ({len(x)},), and noise_variance that shape or none; got "
                f"{y.shape} and {noise.shape}. For several outputs use jax.vmap."
            )
        data = y, self._means(x), noise
        if inducing is None:
            kernel, is_symmetric = self._covariances(x, x), is_built_in(self.kernel)
            return Posterior(
                self, x, *_conditioning.exact(*data, kernel, is_symmetric=is_symmetric)
            )
        z = _as_points(inducing, "inducing", dtype, like=x)
        blocks = self._covariances(z, z), self._covariances(x, z), self._variances(x)
        return Posterior(self, z, *_conditioning.sparse(*data, *blocks))


class Posterior(NamedTuple):
    """The process given data. Its predictions leave the noise out."""

    prior: GaussianProcess
    # The inputs of the data, or the inducing points.
    points: Points
    weights: Weights
    log_evidence: Scalar

    def __call__(self, x_new: Values) -> Gaussian:
        """The joint law of the values at `x_new`, which is `Singular`."""
        if self.log_evidence.ndim:
            return eqx.filter_vmap(lambda member: member(x_new))(self)
        x, cross = self._beside(x_new)
        prior = self.prior._means(x), self.prior._covariances(x, x)
        return _conditioning.joint(*prior, cross, self.weights)

    def marginals(self, x_new: Values) -> Normal:
        """Each value's own law, in memory that is linear in the number of points."""
        if self.log_evidence.ndim:
            return eqx.filter_vmap(lambda member: member.marginals(x_new))(self)
        x, cross = self._beside(x_new)
        prior = self.prior._means(x), self.prior._variances(x)
        return _conditioning.marginals(*prior, cross, self.weights)

    def _beside(self, x_new: Values) -> tuple[Points, Float[Array, "count points"]]:
        dtype = common_dtype(self.points, x_new)
        x = _as_points(x_new, "x_new", dtype, like=self.points)
        return x, self.prior._covariances(x, self.points.astype(dtype))
