"""The probability of a box, and the distribution function."""

import functools

import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from .._batch import joint_shape
from .._checks import compiled, poison
from .._inputs import Values, as_size
from .._linalg.quadrature import faces, interval, lattice
from .._matrices.base import Scalar, Vector
from .._matrices.elementwise import AbstractElementwise
from .parameters import AbstractParameters


class AbstractBoxes(AbstractParameters):
    """Integrals of the density. Leading axes of the limits broadcast with the batch."""

    def box_probability(
        self,
        lower: Values,
        upper: Values,
        *,
        key: PRNGKeyArray | None = None,
        num_points: int | None = None,
    ) -> Scalar:
        """P(lower ≤ x ≤ upper), for limits of shape `(..., d)` that may be infinite.

        It is exact for d = 1 and for diagonal matrix types. Otherwise it is a quasi-Monte
        Carlo estimate from `num_points` points, rounded up to a power of two. The default
        depends on d and on how hard the box is, for an absolute error within 1e-5 at
        d = 2 and 1e-4 up to d = 10. Derivatives are integrals over the faces of the box.

        Without a `key` the points are fixed. With one they are shifted at random, alike
        for the whole batch, and the spread over a few keys measures the error. An empty
        box has probability 0, and a NaN limit gives NaN.

        >>> g = gj.Gaussian([0, 0], [[1, 0.3], [0.3, 1]])
        >>> g.box_probability([[-1, -1], [0, -jnp.inf]], [1, jnp.inf])
        Array([0.5798..., 0.3413...], dtype=float32)
        """
        return self._box(lower, upper, key, count=_count(num_points))

    def cdf(
        self, x: Values, *, key: PRNGKeyArray | None = None, num_points: int | None = None
    ) -> Scalar:
        """P(X₁ ≤ x₁, …, X_d ≤ x_d) for x of shape `(..., d)`; see `box_probability`.

        >>> gj.Gaussian([0, 0], [[1, 0.3], [0.3, 1]]).cdf([0, 0]).item()
        0.29849...
        """
        return self._cdf(x, key, count=_count(num_points))

    @compiled
    def _cdf(self, x: Values, key: PRNGKeyArray | None, *, count: int | None) -> Scalar:
        x = self._points(x, "x")
        return self._box(jnp.full(self.dim, -jnp.inf, x.dtype), x, key, count=count)

    @compiled
    def _box(
        self, lower: Values, upper: Values, key: PRNGKeyArray | None, *, count: int | None
    ) -> Scalar:
        lower, upper = self._points(lower, "lower"), self._points(upper, "upper")
        shapes = {"lower": lower.shape[:-1], "upper": upper.shape[:-1]}
        joint_shape(**{"the Gaussian": self.batch_shape}, **shapes)
        known = self.is_valid & ~(jnp.isnan(lower) | jnp.isnan(upper)).any(-1)
        # The integral takes NaN for infinity, so its derivatives need the mark too.
        centred = (poison(limit - self._mean(), known[..., None]) for limit in (lower, upper))
        inside = self._centred_box(*centred, key=key, count=count)
        return poison(jnp.where((lower > upper).any(-1), 0, inside), known)

    def _centred_box(
        self, lower: Vector, upper: Vector, *, key: PRNGKeyArray | None, count: int | None
    ) -> Scalar:
        if isinstance(self.matrix, AbstractElementwise):
            scales = self.matrix.scales(inverse=self.is_information)
            return interval.mass(*interval.standardize(lower, upper, scales)).prod(-1)
        one = functools.partial(faces.probability, shift=lattice.shift(key, self.dim), count=count)
        root = self.matrix.root(inverse=self.is_information)
        return jnp.vectorize(one, signature="(d,d),(d),(d)->()")(root, lower, upper)


def _count(num_points: int | None) -> int | None:
    if num_points is None:
        return None
    if as_size(num_points, "num_points") > lattice.MOST_POINTS:
        raise ValueError(
            f"num_points must be at most {lattice.MOST_POINTS}, got {num_points}. "
            "For more, average the results of several keys."
        )
    return 1 << (int(num_points) - 1).bit_length()
