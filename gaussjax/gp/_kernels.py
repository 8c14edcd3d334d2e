"""Covariance functions of two points. Their leaves are logarithms, free to train."""

import abc
import math
from collections.abc import Callable
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._checks import Faults, checked, compiled
from .._inputs import Values, as_arrays
from .._linalg import factors

Point = Float[Array, "*coordinates"]
Scalar = Float[Array, ""]
Kernel = Callable[[Point, Point], Scalar]


def as_pytree(function: Callable[..., Any]) -> Callable[..., Any]:
    """A plain function becomes part of the structure, so that `jit` can take its holder."""
    is_leaf = jax.tree_util.treedef_is_leaf(jax.tree.structure(function))
    return jax.tree_util.Partial(function) if is_leaf else function


@checked
def _logarithm(value: Array, *, name: str) -> tuple[Array, Faults]:
    result = jnp.log(value)
    return result, lambda: {f"{name} must be positive and finite.": ~jnp.isfinite(result).all()}


def _log_of(value: Values, name: str, most_axes: int = 0) -> Array:
    # A Python number stays weakly typed, and takes the dtype of the points.
    given: Any = value
    given = float(given) if type(value) in (int, float) else as_arrays(**{name: value})[0]
    if jnp.ndim(given) > most_axes:
        expected = "a scalar, or one number for each coordinate" if most_axes else "a scalar"
        raise ValueError(f"{name} must be {expected}; got shape {jnp.shape(given)}.")
    return _logarithm(given, name=name)


def _over(x: Point, log_scale: Array, name: str) -> Float[Array, " coordinates"]:
    if log_scale.shape not in ((), (x.size,)):
        raise ValueError(
            f"{name} must be a scalar or have shape ({x.size},) to suit the points, "
            f"got {log_scale.shape}."
        )
    return x.reshape(-1) * jnp.exp(-log_scale)


class AbstractKernel(eqx.Module):
    """A kernel that `+` and `*` combine with others, with functions and with numbers."""

    @abc.abstractmethod
    def __call__(self, a: Point, b: Point) -> Scalar:
        """The covariance of the values at two points, each a scalar or a vector."""

    def __add__(self, other: Kernel | Values) -> "Sum":
        return Sum(self, _as_kernel(other))

    def __mul__(self, other: Kernel | Values) -> "Product":
        return Product(self, _as_kernel(other))

    def __radd__(self, other: Kernel | Values) -> "AbstractKernel":
        # Python's `sum` starts from 0.
        return self if isinstance(other, int) and other == 0 else Sum(_as_kernel(other), self)

    def __rmul__(self, other: Kernel | Values) -> "Product":
        return Product(_as_kernel(other), self)

    # Without it NumPy's numbers would not leave the operators to this class.
    __array_ufunc__ = None


def _as_kernel(term: Kernel | Values) -> Kernel:
    return as_pytree(term) if callable(term) else Constant(_log_of(term, "A kernel's constant"))


@final
class Constant(AbstractKernel):
    log_variance: Scalar

    def __call__(self, a: Point, b: Point) -> Scalar:
        return jnp.exp(self.log_variance)


@final
class Sum(AbstractKernel):
    left: Kernel
    right: Kernel

    def __call__(self, a: Point, b: Point) -> Scalar:
        return self.left(a, b) + self.right(a, b)


@final
class Product(AbstractKernel):
    left: Kernel
    right: Kernel

    def __call__(self, a: Point, b: Point) -> Scalar:
        return self.left(a, b) * self.right(a, b)


class AbstractStationary(AbstractKernel):
    """`variance` times a function of r², the squared distance in units of `length_scale`."""

    log_length_scale: eqx.AbstractVar[Array]
    log_variance: eqx.AbstractVar[Scalar]

    def _gap(self, a: Point, b: Point) -> Point:
        return a - b

    @abc.abstractmethod
    def _correlation(self, square: Scalar) -> Scalar: ...

    @compiled
    def __call__(self, a: Values, b: Values) -> Scalar:
        gap = _over(self._gap(*as_arrays(a=a, b=b)), self.log_length_scale, "length_scale")
        return jnp.exp(self.log_variance) * self._correlation(factors.short_sum(gap * gap))

    @property
    def length_scale(self) -> Array:
        return jnp.exp(self.log_length_scale)

    @property
    def variance(self) -> Scalar:
        return jnp.exp(self.log_variance)


@final
class RBF(AbstractStationary):
    """variance · exp(−r²/2). `length_scale` is a scalar, or one for each coordinate.

    >>> gj.gp.RBF(2.0, variance=3.0)(0.0, 2.0).item()
    1.8195...
    """

    log_length_scale: Array
    log_variance: Scalar

    def __init__(self, length_scale: Values = 1.0, *, variance: Values = 1.0):
        self.log_length_scale = _log_of(length_scale, "length_scale", 1)
        self.log_variance = _log_of(variance, "variance")

    def _correlation(self, square: Scalar) -> Scalar:
        return jnp.exp(-square / 2)


@final
class Matern(AbstractStationary):
    """Matérn's kernel, whose paths have `nu` − ½ derivatives; `nu` is 0.5, 1.5 or 2.5.

    >>> gj.gp.Matern(nu=0.5)(0.0, 1.0).item()
    0.3678...
    """

    log_length_scale: Array
    log_variance: Scalar
    nu: float = eqx.field(static=True)

    def __init__(self, length_scale: Values = 1.0, *, variance: Values = 1.0, nu: float = 1.5):
        if nu not in (0.5, 1.5, 2.5):
            raise ValueError(f"nu must be 0.5, 1.5 or 2.5, got {nu!r}. RBF is the limit at ∞.")
        self.log_length_scale = _log_of(length_scale, "length_scale", 1)
        self.log_variance, self.nu = _log_of(variance, "variance"), nu

    def _correlation(self, square: Scalar) -> Scalar:
        # A root has no derivative at zero, where the Taylor series takes over.
        square = 2 * self.nu * square
        is_zero = square < jnp.finfo(square.dtype).eps ** 2
        s = jnp.sqrt(jnp.where(is_zero, 1, square))
        forms: dict[float, tuple[Array | int, Array | int]] = {
            0.5: (1, 1),
            1.5: (1 + s, 1 - square / 2),
            2.5: (1 + s + square / 3, 1 - square / 6 + square**2 / 24),
        }
        factor, series = forms[self.nu]
        return jnp.where(is_zero, series, factor * jnp.exp(-s))


@final
class RationalQuadratic(AbstractStationary):
    """variance · (1 + r²/2α)^−α, a mixture of `RBF`s of many length scales.

    >>> gj.gp.RationalQuadratic(alpha=0.5)(0.0, 1.0).item()
    0.7071...
    """

    log_length_scale: Array
    log_variance: Scalar
    log_alpha: Scalar

    def __init__(self, length_scale: Values = 1.0, *, variance: Values = 1.0, alpha: Values = 1.0):
        self.log_length_scale = _log_of(length_scale, "length_scale", 1)
        self.log_variance, self.log_alpha = _log_of(variance, "variance"), _log_of(alpha, "alpha")

    @property
    def alpha(self) -> Scalar:
        return jnp.exp(self.log_alpha)

    def _correlation(self, square: Scalar) -> Scalar:
        return jnp.exp(-self.alpha * jnp.log1p(square / (2 * self.alpha)))


@final
class Periodic(AbstractStationary):
    """variance · exp(−2 Σ sin²(π (aᵢ − bᵢ) / period) / length_scale²).

    >>> gj.gp.Periodic(period=7.0)(1.0, 15.0).round(3).item()
    1.0
    """

    log_length_scale: Array
    log_variance: Scalar
    log_period: Array

    def __init__(self, length_scale: Values = 1.0, *, variance: Values = 1.0, period: Values = 1.0):
        self.log_length_scale = _log_of(length_scale, "length_scale", 1)
        self.log_variance = _log_of(variance, "variance")
        self.log_period = _log_of(period, "period", 1)

    @property
    def period(self) -> Array:
        return jnp.exp(self.log_period)

    def _gap(self, a: Point, b: Point) -> Point:
        # Each point's own phase rounds alike in all its pairs, so the matrix stays positive.
        a, b = (math.pi * _over(x, self.log_period, "period") for x in (a, b))
        return jnp.sin(a) * jnp.cos(b) - jnp.cos(a) * jnp.sin(b)

    def _correlation(self, square: Scalar) -> Scalar:
        return jnp.exp(-2 * square)


@final
class Linear(AbstractKernel):
    """variance · aᵀb. Add a number for an intercept.

    >>> (gj.gp.Linear() + 1)(2.0, 3.0).item()
    7.0
    """

    log_variance: Scalar

    def __init__(self, *, variance: Values = 1.0):
        self.log_variance = _log_of(variance, "variance")

    @property
    def variance(self) -> Scalar:
        return jnp.exp(self.log_variance)

    @compiled
    def __call__(self, a: Values, b: Values) -> Scalar:
        a, b = as_arrays(a=a, b=b)
        return self.variance * factors.short_sum((a * b).reshape(-1))


def is_built_in(kernel: Kernel) -> bool:
    """Whether its matrices are symmetric without being checked."""
    if isinstance(kernel, Sum | Product):
        return is_built_in(kernel.left) and is_built_in(kernel.right)
    return isinstance(kernel, AbstractStationary | Linear | Constant)
