"""A positive semidefinite matrix of any rank."""

from typing import Any, final

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, DTypeLike, Float, Int

from .._batch import assemble, become, concatenate_broadcast
from .._checks import Faults, checked, compiled, not_finite, poison
from .._indices import Selection
from .._inputs import Shape, Values, as_array, as_arrays, check_square
from .._linalg import factors, semidefinite
from . import dense
from .base import AbstractMatrix, Mask, Scalar, Square, Vector


@final
class Singular(AbstractMatrix):
    """A covariance `(..., d, d)` that may lack full rank; each member has its own `rank`.

    After scaling to a unit diagonal, eigenvalues below `rtol` times the largest count
    as zero. The default, (4 + √d) ulps, removes only rounding error. The leaves are
    not free parameters: to train a singular covariance, train what it is built from.

    >>> int(gj.Singular([[1.0, 2.0], [2.0, 4.0]]).rank)
    1
    """

    factor: Square
    # Kept, because working it out again would cost O(d³) for each density.
    log_pseudo_determinant: Scalar
    # The rounding in the mean of a coordinate that conditioning has determined, whose
    # own scale no longer shows it.
    slack: Vector

    def __init__(self, matrix: Values, *, rtol: float | None = None):
        become(self, from_entries(matrix, "matrix", rtol))

    @staticmethod
    def from_factor(factor: Values) -> "Singular":
        """F Fᵀ for any F of shape `(..., d, k)`, with twice the digits of its entries.

        >>> int(gj.Singular.from_factor([[1.0], [2.0], [3.0]]).rank)
        1
        """
        (factor,) = as_arrays(factor=factor)
        if factor.ndim < 2 or factor.shape[-2] == 0:
            raise ValueError(f"factor must have shape (..., d, k), got {factor.shape}.")
        return _from_factor(factor)

    @property
    def dim(self) -> int:
        return self.factor.shape[-1]

    @property
    def batch_shape(self) -> Shape:
        return self.factor.shape[:-2]

    @property
    def rank(self) -> Int[Array, "*batch"]:
        return semidefinite.free_coordinates(self.factor).sum(-1)

    def drop_unused(self, z: Vector) -> Vector:
        return jnp.where(semidefinite.free_coordinates(self.factor), z, 0)

    def log_determinant(self) -> Scalar:
        return self.log_pseudo_determinant

    def apply_root(self, x: Vector, *, transpose: bool = False, inverse: bool = False) -> Vector:
        if not inverse:
            return factors.matvec(self.factor.mT if transpose else self.factor, x)
        packed = semidefinite.free_factor(self.factor)
        return factors.apply_factor(packed, self.drop_unused(x), transpose=transpose, inverse=True)

    def root(self, *, inverse: bool = False) -> Square:
        return self.to_dense().root(inverse=True) if inverse else self.factor

    def cholesky(self) -> Square:
        in_order = jnp.arange(self.dim)
        factor = semidefinite.reduce(
            self.factor, self._noise(), stage=in_order, **exactly(self.rank)
        )
        return jnp.tril(factor)

    def _score(self, whitened: Vector, x: Vector, vector: Vector, sign: int) -> Scalar:
        reached = self.reaches(x, vector) & factors.all_finite(x)
        known = self.is_valid & factors.all_finite(vector) & ~jnp.isnan(x).any(-1)
        return poison(jnp.where(reached, super()._score(whitened, x, vector, sign), jnp.inf), known)

    def reaches(self, x: Vector, origin: Vector) -> Bool[Array, "*batch"]:
        """Whether x is on the support through `origin`, to within rounding."""
        eps, scale = jnp.finfo(x.dtype).eps, self.scales()
        whitened = self.apply_root(x - origin, inverse=True)
        rounding = 8 * eps * (abs(x) + abs(origin))
        # The free coordinates pass their rounding on to those that they determine.
        inherited = jnp.linalg.norm(self.drop_unused(rounding / scale), axis=-1)
        # The direction of the support is itself known to about half the digits.
        tilt = eps**0.5 * jnp.maximum(1, abs(whitened).max(-1))
        residual = x - origin - self.apply_root(whitened)
        residual = residual - self.drop_unused(residual)
        return (abs(residual) <= self.slack + rounding + scale * (inherited + tilt)[..., None]).all(
            -1
        )

    def to_dense(self) -> dense.Dense:
        return dense.from_packed(factors.pack(self.factor))

    def inverse(self) -> AbstractMatrix:
        return self.to_dense().inverse()

    def _noise(self) -> Vector:
        return factors.rounding_noise(self.factor)

    def conditional_slack(self) -> Vector:
        """The `slack` of a conditional, whose mean is a sum of terms of this scale."""
        return self.slack + 32 * self._noise()

    def with_slack(self, slack: Vector) -> "Singular":
        slack = jnp.broadcast_to(lax.stop_gradient(slack), self.slack.shape)
        return assemble(Singular, **{**vars(self), "slack": slack})

    def masked(self, mask: Mask, *, inverse: bool = False) -> AbstractMatrix:
        if inverse:
            return super().masked(mask, inverse=True)
        filler = jnp.eye(self.dim, dtype=self.dtype) * ~mask[..., None]
        root = concatenate_broadcast([self.factor * mask[..., None], filler], -1, 2)
        result = from_root(root, factors.rounding_noise(root), least_rank=self.rank)
        return result.with_slack(self.slack * mask)

    def submatrix(self, kept: Selection) -> "Singular":
        rows, least_rank = kept.take(self.factor, -2), self.rank - (self.dim - len(kept))
        result = from_root(
            rows, kept.take(self._noise()), least_rank=least_rank, most_rank=self.rank
        )
        return result.with_slack(kept.take(self.slack))

    def eliminate(
        self, dropped: Selection, kept: Selection, x: Vector
    ) -> tuple["Singular", Vector]:
        rows = dropped.then(kept).take(self.factor, -2)
        head, gain, tail = split(rows, factors.rounding_noise(rows), len(dropped), self.rank)
        tail = tail.with_slack(kept.take(self.conditional_slack()))
        return tail, factors.matvec(gain, head.apply_root(x, inverse=True))


def exactly(rank: Array | int) -> dict[str, Any]:
    return {"least_rank": rank, "most_rank": rank}


def split(
    root: Float[Array, "*batch dim columns"], noise: Vector, count: int, rank: Array | int
) -> tuple[Singular, Float[Array, "*batch rest count"], Singular]:
    """The blocks of a root [[H, 0], [G, T]] of A Aᵀ, which has this `rank`."""
    stage = (jnp.arange(root.shape[-2]) >= count).astype(int)
    factor = semidefinite.reduce(root, noise, stage=stage, **exactly(rank))
    head = from_reduced(factor[..., :count, :count])
    tail = from_root(factor[..., count:, count:], noise[..., count:], **exactly(rank - head.rank))
    return head, factor[..., count:, :count], tail


def from_reduced(factor: Square, log_determinant: Scalar | None = None) -> Singular:
    if log_determinant is None:
        log_determinant = semidefinite.log_pseudo_determinant(factor)
    slack = jnp.zeros_like(factor[..., 0])
    return assemble(Singular, factor=factor, log_pseudo_determinant=log_determinant, slack=slack)


def from_root(
    root: Float[Array, "*batch dim columns"], noise: Vector, *weights: Array, **options: Any
) -> Singular:
    """A Aᵀ, without what errors of size `noise` in the rows of A could explain."""
    return from_reduced(semidefinite.reduce(root, noise, *weights, **options))


def from_difference(matrix: Square, variance: Vector) -> Singular:
    """A symmetric matrix that was worked out from terms with this diagonal, and so rounded."""
    scale = jnp.sqrt(lax.stop_gradient(jnp.where(variance == 0, 1, variance)))[..., None]
    rtol = semidefinite.default_rtol(matrix)
    root = scale * semidefinite.spectral_root(matrix / scale / scale.mT, rtol, True)
    return from_root(root, factors.rounding_noise(root))


def as_singular(matrix: AbstractMatrix) -> Singular:
    return matrix if isinstance(matrix, Singular) else from_reduced(matrix.cholesky())


def has_singular_part(matrix: AbstractMatrix) -> bool:
    nodes = jax.tree.leaves(matrix, is_leaf=lambda node: isinstance(node, Singular))
    return any(isinstance(node, Singular) for node in nodes)


def as_covariance(
    matrix: Values | AbstractMatrix, name: str, dtype: DTypeLike, allow_singular: bool = False
) -> AbstractMatrix:
    """A caller's covariance as a matrix type, which is `Singular` if any part of it is."""
    if not isinstance(matrix, AbstractMatrix):
        factorize = from_entries if allow_singular else dense.from_entries
        return factorize(as_array(matrix, name, dtype), name)
    if isinstance(matrix, Singular) or not has_singular_part(matrix):
        return matrix
    return _merged(matrix)


@compiled
def _merged(matrix: AbstractMatrix) -> Singular:
    root = matrix.root()
    return from_root(root, factors.rounding_noise(root))


@checked
def _from_factor(factor: Float[Array, "*batch dim columns"]) -> tuple[Singular, Faults]:
    root = factor if factor.shape[-1] else jnp.zeros((*factor.shape[:-1], 1), factor.dtype)
    result = from_root(root, factors.rounding_noise(root))
    return result, lambda: not_finite(factor, "factor", 2)


def from_entries(matrix: Values, name: str, rtol: float | None = None) -> Singular:
    (matrix,) = as_arrays(**{name: matrix})
    check_square(matrix, name)
    if rtol is not None and not 0 <= rtol < 1:
        raise ValueError(f"rtol must be a static number in [0, 1), got {rtol!r}.")
    tolerance = dense.asymmetry_tolerance(matrix)
    rtol = None if rtol is None else float(rtol)
    return _factorize(matrix, name=name, tolerance=tolerance, rtol=rtol)


@checked
def _factorize(
    matrix: Square, *, name: str, tolerance: float, rtol: float | None
) -> tuple[Singular, Faults]:
    variance = lax.stop_gradient(jnp.diagonal(matrix, axis1=-2, axis2=-1))
    scale = jnp.sqrt(jnp.where(variance == 0, 1, variance))[..., None]
    correlation = factors.symmetrize(matrix, tolerance=tolerance) / scale / scale.mT
    # A constant has no units in which a covariance with it could be small.
    stray = ((variance == 0)[..., None] & (matrix != 0)).any((-2, -1))
    rtol = semidefinite.default_rtol(matrix) if rtol is None else rtol
    root = scale * semidefinite.spectral_root(poison(correlation, ~stray, 2), rtol, False)
    result = from_root(root, factors.rounding_noise(root))
    return result, lambda: {
        **dense.entry_faults(matrix, name, tolerance),
        f"{name} is not positive semidefinite: it has a negative eigenvalue beyond "
        "rounding. Pass a factor to Singular.from_factor, or a larger rtol to Singular.": (
            ~result.is_valid
        ),
    }
