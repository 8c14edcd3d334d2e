"""Independent blocks along the diagonal."""

import itertools
from collections.abc import Iterator, Sequence
from typing import final

import jax.numpy as jnp
import numpy as np

from .._batch import become, concatenate_broadcast
from .._indices import Selection, select
from .._inputs import Values
from .base import AbstractMatrix, Mask, Scalar, Square, Vector
from .composite import AbstractComposite
from .dense import Dense, from_packed
from .elementwise import AbstractElementwise


@final
class BlockDiagonal(AbstractComposite):
    """The blocks in order along the diagonal; each is an array or a matrix type.

    >>> gj.Gaussian(jnp.zeros(3), gj.BlockDiagonal([[4]], gj.Isotropic(1, 2))).stddev
    Array([2., 1., 1.], dtype=float32)
    """

    parts: tuple[AbstractMatrix, ...]

    def __init__(self, *blocks: Values | AbstractMatrix):
        if not blocks:
            raise ValueError("BlockDiagonal needs at least one block, got none.")
        become(self, self._parse({f"blocks[{i}]": block for i, block in enumerate(blocks)}))

    @property
    def blocks(self) -> tuple[AbstractMatrix, ...]:
        return self.parts

    @property
    def dim(self) -> int:
        return sum(block.dim for block in self.blocks)

    def spans(self) -> list[Selection]:
        """The coordinates of each block."""
        edges = itertools.accumulate((block.dim for block in self.blocks), initial=0)
        return [Selection(self.dim, range(*ends)) for ends in itertools.pairwise(edges)]

    def _with_pieces(self, *vectors: Vector) -> Iterator[tuple]:
        edges = np.cumsum([block.dim for block in self.blocks[:-1]], dtype=int)
        return zip(self.blocks, *(jnp.split(x, edges, -1) for x in vectors), strict=True)

    def log_determinant(self) -> Scalar:
        return _total([block.log_determinant() for block in self.blocks])

    def apply_root(self, x: Vector, *, transpose: bool = False, inverse: bool = False) -> Vector:
        pieces = self._with_pieces(x)
        return _joined([b.apply_root(y, transpose=transpose, inverse=inverse) for b, y in pieces])

    def matvec(self, x: Vector, *, inverse: bool = False) -> Vector:
        return _joined([block.matvec(y, inverse=inverse) for block, y in self._with_pieces(x)])

    def inverse_form(self, x: Vector, origin: Vector, *, with_determinant: bool = False) -> Scalar:
        pieces = self._with_pieces(x, origin)
        return _total(
            [b.inverse_form(y, o, with_determinant=with_determinant) for b, y, o in pieces]
        )

    def completed_square(
        self, x: Vector, linear: Vector, *, with_determinant: bool = False
    ) -> Scalar:
        pieces = self._with_pieces(x, linear)
        return _total(
            [b.completed_square(y, h, with_determinant=with_determinant) for b, y, h in pieces]
        )

    def main_diagonal(self, *, inverse: bool = False) -> Vector:
        return _joined([block.main_diagonal(inverse=inverse) for block in self.blocks])

    def _placed(self, squares: Sequence[Square]) -> Square:
        strips = [span.spread(x) for span, x in zip(self.spans(), squares, strict=True)]
        return concatenate_broadcast(strips, -2, 2)

    def root(self, *, inverse: bool = False) -> Square:
        return self._placed([block.root(inverse=inverse) for block in self.blocks])

    def as_array(self, *, inverse: bool = False) -> Square:
        return self._placed([block.as_array(inverse=inverse) for block in self.blocks])

    def to_dense(self) -> Dense:
        return from_packed(self._placed([block.to_dense().packed for block in self.blocks]))

    def masked(self, mask: Mask, *, inverse: bool = False) -> "BlockDiagonal":
        return self._of([block.masked(m, inverse=inverse) for block, m in self._with_pieces(mask)])

    def _locate(self, indices: np.ndarray) -> tuple[np.ndarray, dict[int, Selection]]:
        """The block of each index, and the indices within each block that has some."""
        starts = np.cumsum([0, *(block.dim for block in self.blocks)])
        owners = np.searchsorted(starts, indices, side="right") - 1
        return owners, {
            i: select(indices[owners == i] - starts[i], self.blocks[i].dim)
            for i in dict.fromkeys(owners.tolist())
        }

    def submatrix(self, kept: Selection) -> AbstractMatrix:
        if kept.static is not None:
            owners, chosen = self._locate(np.asarray(kept.array))
            if np.count_nonzero(np.diff(owners)) < len(chosen):
                return self._of([self.blocks[i].restricted(own) for i, own in chosen.items()])
        return super().submatrix(kept)

    def _eliminate_in_parts(self, kept: np.ndarray, x: Vector) -> tuple["BlockDiagonal", Vector]:
        pieces, results = list(self._with_pieces(x)), []
        for i, own in self._locate(kept)[1].items():
            (block, piece), rest = pieces[i], own.rest()
            whole = block, jnp.zeros_like(piece)
            results.append(block.eliminate(rest, own, rest.take(piece)) if len(rest) else whole)
        return self._of([block for block, _ in results]), _joined([shift for _, shift in results])


def _total(terms: Sequence[Scalar]) -> Scalar:
    return sum(terms[1:], terms[0])


def _joined(pieces: Sequence[Vector]) -> Vector:
    return concatenate_broadcast(pieces, -1, 1)


def in_common_blocks(*matrices: AbstractMatrix) -> list[list[AbstractMatrix]]:
    """For each block, that of every matrix; empty unless all have the same blocks.

    A diagonal matrix has any blocks.
    """
    blocked = [m for m in matrices if not isinstance(m, AbstractElementwise)]
    spans = [m.spans() if isinstance(m, BlockDiagonal) else [] for m in blocked]
    if len({tuple(span.static for span in own) for own in spans}) != 1:
        return []
    return [
        [m.blocks[i] if isinstance(m, BlockDiagonal) else m.submatrix(span) for m in matrices]
        for i, span in enumerate(spans[0])
    ]
