"""A dense matrix in the form in which a network gives it."""

from typing import final

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .._checks import poison
from .._inputs import Shape
from .._linalg import factors
from .base import AbstractMatrix, Scalar, Square, Vector
from .dense import Dense, from_packed


@final
class ScaledCholesky(AbstractMatrix):
    """S U Uᵀ S, for S = diag(exp(`log_scale`)) and a unit lower triangular U.

    `below` fills U by rows. A VAE needs only draws and the KL from a diagonal prior, and
    these take half the passes over U that they would over a `Dense`.
    """

    log_scale: Vector
    below: Float[Array, "*batch entries"]

    @property
    def dim(self) -> int:
        return self.log_scale.shape[-1]

    @property
    def batch_shape(self) -> Shape:
        return jnp.broadcast_shapes(self.log_scale.shape[:-1], self.below.shape[:-1])

    @property
    def is_valid(self) -> Bool[Array, "*batch"]:
        flaws = (factors.zero_or_nan(x).sum(-1) for x in (self.log_scale, self.below))
        return jnp.add(*flaws) == 0

    def couplings(self) -> Square:
        """U − I."""
        batch, ends = [(0, 0)] * (self.below.ndim - 1), range(self.dim - 1)
        rows = jnp.split(self.below, [i * (i + 1) // 2 for i in ends], axis=-1)
        return jnp.stack([jnp.pad(x, [*batch, (0, self.dim - x.shape[-1])]) for x in rows], -2)

    def log_determinant(self) -> Scalar:
        return 2 * self.log_scale.sum(-1)

    def apply_root(self, x: Vector, *, transpose: bool = False, inverse: bool = False) -> Vector:
        if transpose or inverse:
            return self.to_dense().apply_root(x, transpose=transpose, inverse=inverse)
        return jnp.exp(self.log_scale) * (x + factors.plain_matvec(self.couplings(), x))

    def inverse_form(self, x: Vector, origin: Vector, *, with_determinant: bool = False) -> Scalar:
        return self.to_dense().inverse_form(x, origin, with_determinant=with_determinant)

    def to_dense(self) -> Dense:
        log_scale = poison(self.log_scale, self.is_valid, 1)[..., None]
        is_diagonal = jnp.eye(self.dim, dtype=bool)
        return from_packed(jnp.where(is_diagonal, log_scale, self.couplings() * jnp.exp(log_scale)))
