"""Arrays whose types carry a sharding, as `jax.make_mesh` gives by default.

JAX refuses many operations on them, such as a sum of products over a sharded axis. So an
operation runs with the compiler in charge of the mesh, and its results get their types back.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec


def call(function: Callable[..., Any], arguments: tuple) -> Any:
    types = [jax.typeof(leaf) for leaf in jax.tree.leaves(arguments)]
    mesh = next((x.sharding.mesh for x in types if x.sharding.mesh.explicit_axes), None)
    if mesh is None:
        return function(*arguments)
    pairs = [pair for x in types for pair in zip(x.shape, x.sharding.spec, strict=False)]
    sharded = {size: axes for size, axes in pairs if axes}

    def sharding(result: Any) -> NamedSharding:
        """An axis as long as a sharded one is taken for it. A wrong guess only costs time."""
        spec: list[Any] = []
        for size in result.shape:
            spec.append(None if _overlaps(sharded.get(size), spec) else sharded.get(size))
        return NamedSharding(mesh, PartitionSpec(*spec))

    def run(*given: Any) -> Any:
        results = function(*given)
        shardings.append(jax.tree.map(sharding, results))
        return results

    shardings: list[Any] = []
    automatic = jax.sharding.auto_axes(jax.jit(run), axes=mesh.explicit_axes)
    with jax.sharding.use_abstract_mesh(mesh):
        # The first trace finds the shapes, and the second is served from the cache.
        jax.eval_shape(lambda: automatic(*arguments, out_sharding=PartitionSpec()))
        return automatic(*arguments, out_sharding=shardings[0])


def _overlaps(axes: Any, spec: list[Any]) -> bool:
    return not set(jax.tree.leaves(axes)).isdisjoint(jax.tree.leaves(spec))
