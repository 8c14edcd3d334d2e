"""Fitting a Gaussian to a stream of chunks."""

from typing import final

import jax.numpy as jnp
from jaxtyping import Array, Bool

from .._batch import AbstractBatch, assemble, joint_shape
from .._checks import Faults, checked, compiled, poison
from .._inputs import Shape, Values, as_scalar, as_size, check_event, common_dtype
from .._linalg import factors, running
from .._matrices import dense, singular
from .._matrices.base import AbstractMatrix, Scalar, Square, Vector
from . import fitting
from .gaussian import Gaussian


@final
class Moments(AbstractBatch):
    """The count, mean and scatter of the rows seen so far, as a `scan` carry.

    Each running sum keeps what rounding took from it, so float32 holds over any stream.

    >>> seen = gj.Moments.empty(1).update([[1], [2]])
    >>> seen.merge(gj.Moments.empty(1).update([[6]])).to_gaussian().mean
    Array([3.], dtype=float32)
    """

    total: Scalar
    total_error: Scalar
    centre: Vector
    centre_error: Vector
    # The scatter is root rootᵀ + scatter_error.
    root: Square
    scatter_error: Square

    @staticmethod
    def empty(dim: int) -> "Moments":
        """No rows yet. Like a Python number, it takes the dtype of the first that it meets."""
        dim = as_size(dim, "dim")
        return _of(*(jnp.full((dim,) * rank, 0.0) for rank in (0, 0, 1, 1, 2, 2)))

    @property
    def dim(self) -> int:
        """The number of columns, d."""
        return self.centre.shape[-1]

    @property
    def batch_shape(self) -> Shape:
        """The shape of the batch, read from the leaves."""
        return self.total.shape

    @property
    @compiled
    def is_valid(self) -> Bool[Array, "*batch"]:
        """False for each member that has met bad traced values."""
        return factors.all_finite(self.centre)

    @property
    @compiled
    def count(self) -> Scalar:
        """The number of rows, or the sum of their weights."""
        return poison(self.total + self.total_error, self.is_valid)

    def update(self, x: Values, *, weights: Values | None = None) -> "Moments":
        """Adds the rows of x `(..., n, d)`, with frequencies `weights` `(..., n)`."""
        x, weights = fitting.as_rows(x, weights, common_dtype(self, x, weights), least_rows=0)
        check_event(x, self.dim, "x")
        return self.merge(_of_rows(x, weights)) if x.shape[-2] else self

    def merge(self, other: "Moments") -> "Moments":
        """The moments of both streams together."""
        if not isinstance(other, Moments):
            raise TypeError(f"other must be a Moments, got {type(other).__name__}.")
        if other.dim != self.dim:
            raise ValueError(f"other must have dimension {self.dim}, got {other.dim}.")
        joint_shape(**{"the Moments": self.batch_shape, "the new rows": other.batch_shape})
        return self._merge(other)

    @compiled
    def _merge(self, other: "Moments") -> "Moments":
        shape = jnp.broadcast_shapes(self.batch_shape, other.batch_shape)
        old, new = self.broadcast_to(shape), other.broadcast_to(shape)
        total = running.add(old.total, old.total_error + new.total_error, new.total)
        share = (new.count / jnp.where(total[0] == 0, 1, total[0]))[..., None]
        gap = (new.centre - old.centre) + (new.centre_error - old.centre_error)
        # The step starts from the heavier mean, so that it is short and keeps its digits.
        start, error, step = (
            jnp.where(share > 0.5, *options)
            for options in (
                (new.centre, old.centre),
                (new.centre_error, old.centre_error),
                (
                    -gap * (old.count / jnp.where(total[0] == 0, 1, total[0]))[..., None],
                    gap * share,
                ),
            )
        )
        columns = jnp.concatenate([new.root, gap[..., None]], -1)
        weights = jnp.concatenate([jnp.ones_like(gap), old.count[..., None] * share], -1)
        root, lost = running.add_scatter(old.root, columns, weights)
        scatter_error = old.scatter_error + new.scatter_error + lost
        return _of(*total, *running.add(start, error, step), root, scatter_error)

    def to_gaussian(self, ddof: float = 0, *, allow_singular: bool = False) -> Gaussian:
        """What `Gaussian.fit` gives for all the rows; the divisor is `count` − `ddof`."""
        return self._to_gaussian(as_scalar(ddof, "ddof", self.dtype), allow_singular=allow_singular)

    @checked
    def _to_gaussian(self, ddof: Array, *, allow_singular: bool) -> tuple[Gaussian, Faults]:
        mean, too_few = self.centre + self.centre_error, self.count <= jnp.maximum(ddof, 0)
        divisor = poison(self.count - ddof, ~too_few)[..., None, None]
        root, error = self.root / jnp.sqrt(divisor), self.scatter_error / divisor
        noise = fitting.rounding_noise(root, mean, self.count[..., None] / divisor[..., 0])
        covariance: AbstractMatrix
        if allow_singular:
            covariance = singular.from_reduced(running.corrected_singular(root, error, noise))
        else:
            covariance = dense.from_rounded_root(running.corrected(root, error), noise)
        return Gaussian._of(mean, covariance), lambda: {
            fitting.TOO_FEW: too_few,
            fitting.LOST_RANK: self.is_valid & ~covariance.is_valid,
        }


def _of(*leaves: Array) -> Moments:
    names = "total", "total_error", "centre", "centre_error", "root", "scatter_error"
    return assemble(Moments, **dict(zip(names, leaves, strict=True)))


@checked
def _of_rows(x: fitting.Rows, given: fitting.Weights | None) -> tuple[Moments, Faults]:
    rows = fitting.centre(x, given)
    centre, error = running.add(rows.rough_mean, rows.correction, jnp.zeros_like(rows.correction))
    root, lost = running.scatter(rows.centred, None if given is None else rows.weights)
    total = jnp.broadcast_to(rows.total, centre.shape[:-1])
    return _of(total, jnp.zeros_like(total), centre, error, root, lost), rows.faults
