"""Batches of middling matrices on a CPU, where a LAPACK call each is mostly overhead.

The batch axis goes last, so that each step is vectorised over members.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

Matrices = Float[Array, "*batch dim dim"]
BatchLast = Float[Array, "dim dim members"]

# Rows finished between two passes over the rest of the matrix.
_PANEL = 8
# Without it XLA would recompute each row inside all the later ones.
_store = lax.optimization_barrier


def cholesky(matrices: Matrices) -> Matrices:
    dim = matrices.shape[-1]
    factors = _sweep(_store(matrices).reshape(-1, dim * dim).T.reshape(dim, dim, -1))
    return factors.reshape(dim * dim, -1).T.reshape(matrices.shape)


def _sweep(rest: BatchLast) -> BatchLast:
    dim, columns = len(rest), []
    for start in range(0, dim, _PANEL):
        panel: list[Array] = []
        for j in range(min(_PANEL, dim - start)):
            column = rest[j]
            for earlier in panel:
                column = column - earlier * earlier[j : j + 1]
            column = _store(column)
            panel.append(_store(column * lax.rsqrt(column[j : j + 1])))
        rest = rest[_PANEL:, _PANEL:]
        for j, column in enumerate(panel):
            rest = rest - column[_PANEL:, None] * column[None, _PANEL:]
            columns.append(jnp.pad(column[j:], ((start + j, 0), (0, 0))))
        rest = _store(rest)
    return jnp.stack(columns, axis=1)
