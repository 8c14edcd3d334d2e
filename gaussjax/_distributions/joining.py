"""Several Gaussians as one: side by side in the event, or along a new batch axis."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from .._batch import AbstractBatch, aligned, assemble, concatenate_broadcast, joint_shape
from .._checks import compiled
from .._matrices import singular
from .._matrices.base import AbstractMatrix
from .._matrices.block_diagonal import BlockDiagonal
from .._matrices.diagonal import Diagonal
from .._matrices.elementwise import AbstractElementwise
from .._matrices.singular import Singular
from .base import AbstractGaussian, check_compatible, check_gaussians


def _in_one_form(gaussians: Sequence[AbstractGaussian]) -> Sequence[AbstractGaussian]:
    if all(g.is_information for g in gaussians):
        return gaussians
    return [g.to_moment() for g in gaussians]


def concatenate(*gaussians: AbstractGaussian) -> AbstractGaussian:
    """The joint law of independent parts; in information form if they all are.

    >>> gj.concatenate(gj.Gaussian.standard(2), gj.Gaussian([5], [[4]])).stddev
    Array([1., 1., 2.], dtype=float32)
    """
    if not gaussians:
        raise ValueError("concatenate needs at least one Gaussian, got none.")
    check_gaussians(**{f"gaussians[{i}]": g for i, g in enumerate(gaussians)})
    return _concatenate(gaussians)


@compiled
def _concatenate(gaussians: Sequence[AbstractGaussian]) -> AbstractGaussian:
    gaussians = _in_one_form(gaussians)
    blocks = [g.matrix for g in gaussians]
    scales = [m.each_log_scale() for m in blocks if isinstance(m, AbstractElementwise)]
    matrix: AbstractMatrix = BlockDiagonal._of(blocks)
    if len(scales) == len(blocks):
        matrix = assemble(Diagonal, log_scale=concatenate_broadcast(scales, -1, 1))
    elif any(isinstance(block, Singular) for block in blocks):
        matrix = singular.from_reduced(
            BlockDiagonal._of([*map(singular.as_singular, blocks)]).root()
        )
    return gaussians[0]._of(concatenate_broadcast([g.vector for g in gaussians], -1, 1), matrix)


def stack[B: AbstractBatch](gaussians: Sequence[B]) -> B:
    """A batch whose new first axis runs through `gaussians`; their own batches broadcast.

    Gaussians of different forms or structures are converted to one that holds them all.
    Other objects, such as `LinearGaussian`s, must have one structure.

    >>> gj.stack([gj.Gaussian.standard(2), gj.Gaussian([1, 1], jnp.eye(2))]).batch_shape
    (2,)
    """
    members = tuple(gaussians)
    if not members:
        raise ValueError("stack needs at least one Gaussian, got none.")
    named = {f"gaussians[{i}]": g for i, g in enumerate(members)}
    if not all(
        isinstance(g, AbstractBatch) and not isinstance(g, AbstractGaussian) for g in members
    ):
        check_compatible(**named)
    joint_shape(**{name: g.batch_shape for name, g in named.items()})
    return _stack(members)


def _are_alike(members: Sequence[Any]) -> bool:
    def layout(member: Any) -> tuple:
        leaves, structure = jax.tree.flatten(member)
        return structure, *(leaf.shape[len(member.batch_shape) :] for leaf in leaves)

    return len(set(map(layout, members))) == 1


def _in_one_structure(gaussians: Sequence[AbstractGaussian]) -> Sequence[AbstractGaussian]:
    matrices: Sequence[AbstractMatrix] = [g.matrix for g in gaussians]
    scales = [m.each_log_scale() for m in matrices if isinstance(m, AbstractElementwise)]
    if _are_alike(matrices):
        return gaussians
    if len(scales) == len(matrices):
        matrices = [assemble(Diagonal, log_scale=scale) for scale in scales]
    elif any(isinstance(m, Singular) for m in matrices):
        matrices = [singular.as_singular(m) for m in matrices]
    else:
        matrices = [m.to_dense() for m in matrices]
    return [g._of(g.vector, matrix) for g, matrix in zip(gaussians, matrices, strict=True)]


@compiled
def _stack(members: Sequence[Any]) -> Any:
    if isinstance(members[0], AbstractGaussian):
        members = _in_one_structure(_in_one_form(members))
    if not _are_alike(members):
        raise ValueError(f"stack needs objects of one structure and size, got {members}.")
    members = aligned(*((member, len(member.batch_shape)) for member in members))
    return jax.tree.map(lambda *leaves: jnp.stack(jnp.broadcast_arrays(*leaves)), *members)
