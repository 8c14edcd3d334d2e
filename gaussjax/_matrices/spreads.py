"""Matrix types as the root and covariance on which recursions run, and back."""

import jax.numpy as jnp
from jax import lax

from .._linalg import factors, gram, riccati, running
from .._linalg.refine import revalued
from .._linalg.riccati import Spread
from . import dense, singular
from .base import AbstractMatrix
from .singular import Singular


def of(matrix: AbstractMatrix) -> Spread:
    held = lax.stop_gradient(matrix)
    root = riccati.triangular_root(held.root()) if isinstance(held, Singular) else held.cholesky()
    return Spread(root, matrix.as_array())


def as_matrix(spread: Spread, is_singular: bool) -> AbstractMatrix:
    root = lax.stop_gradient(spread.root)
    if not is_singular:
        return dense.from_packed(gram.factor_of(spread.covariance, factors.pack(root)))
    change = revalued(spread.covariance, jnp.zeros_like(root))
    factor = running.corrected_singular(root, change, factors.rounding_noise(root))
    return singular.from_reduced(factor)
