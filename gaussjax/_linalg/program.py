"""Formulas as JAX primitives, whose algorithm is chosen only when they are compiled.

At that point every `vmap` has been applied and the platform is known, so mapping and
broadcasting run the same code. Derivatives are deferred likewise: a `Tangent` or a
`Transpose` wraps a program, and differentiates whichever algorithm it then picks.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

from . import fusion, parts
from . import tuning as thresholds
from .arrays import Arrays
from .formula import Formula, Hints, broadcast_each
from .fusion import Shape
from .parts import Reshape
from .tuning import Tuning


def _merge(mask: Sequence[bool], chosen: Sequence, others: Sequence) -> list:
    sources = {True: iter(chosen), False: iter(others)}
    return [next(sources[flag]) for flag in mask]


def _split(mask: Sequence[bool], values: Sequence) -> tuple[list, list]:
    pairs = list(zip(mask, values, strict=True))
    return [v for flag, v in pairs if flag], [v for flag, v in pairs if not flag]


@dataclasses.dataclass(frozen=True)
class Tangent:
    """Maps a program's operands, then tangents of the moving ones, to its tangents."""

    inner: "Program"
    moving: tuple[bool, ...]

    @property
    def shapes(self) -> tuple[Shape, ...]:
        return self.inner.shapes

    def rebatched(self, change: Reshape) -> "Tangent":
        return Tangent(self.inner.rebatched(change), self.moving)

    def run(self, tuning: Tuning, operands: Sequence[Array]) -> list[Array]:
        moving, fixed = _split(self.moving, operands[: len(self.moving)])
        tangents = operands[len(self.moving) :]
        shapes = [
            jnp.broadcast_shapes(x.shape, t.shape) for x, t in zip(moving, tangents, strict=True)
        ]
        return jax.jvp(
            lambda *xs: self.inner.run(tuning, _merge(self.moving, xs, fixed)),
            broadcast_each(moving, shapes),
            broadcast_each(tangents, shapes),
        )[1]


@dataclasses.dataclass(frozen=True)
class Transpose:
    """Maps a program's fixed operands, then its cotangents, to the linear operands'."""

    inner: "Program"
    linear: tuple[bool, ...]
    shapes: tuple[Shape, ...]

    def rebatched(self, change: Reshape) -> "Transpose":
        shapes = tuple(map(change, self.shapes))
        return Transpose(self.inner.rebatched(change), self.linear, shapes)

    def run(self, tuning: Tuning, operands: Sequence[Array]) -> list[Array]:
        count = self.linear.count(False)
        fixed, cotangents = operands[:count], operands[count:]
        transposed = jax.linear_transpose(
            lambda *xs: self.inner.run(tuning, _merge(self.linear, xs, fixed)),
            *(jax.ShapeDtypeStruct(shape, operands[0].dtype) for shape in self.shapes),
        )
        return list(transposed(broadcast_each(cotangents, self.inner.shapes)))


Program = Formula | Tangent | Transpose


def _formula(program: Program) -> Formula:
    return program if isinstance(program, Formula) else _formula(program.inner)


_primitive = Primitive("gaussjax")
_primitive.multiple_results = True


def _bind(*operands: Array, program: Program) -> list[Array]:
    return _primitive.bind(*operands, program=program)


_compiled = jax.jit(_bind, static_argnames="program")


@_primitive.def_impl
def _evaluate(*operands: Array, program: Program) -> list[Array]:
    with jax.disable_jit(False):
        return _compiled(*operands, program=program)


@_primitive.def_abstract_eval
def _result_types(*operands: Any, program: Program) -> list[Any]:
    return [operands[0].update(shape=s, weak_type=False) for s in program.shapes]


def _jvp(primals: Sequence, tangents: Sequence, *, program: Program) -> tuple:
    moving = tuple(not isinstance(tangent, ad.Zero) for tangent in tangents)
    tangents = _split(moving, tangents)[0]
    return (
        _bind(*primals, program=program),
        _bind(*primals, *tangents, program=Tangent(program, moving)),
    )


def _transpose(cotangents: Sequence, *operands: Any, program: Program) -> list:
    linear = tuple(map(ad.is_undefined_primal, operands))
    unknown, fixed = _split(linear, operands)
    transposed = Transpose(program, linear, tuple(x.aval.shape for x in unknown))
    results = _bind(*fixed, *map(ad.instantiate_zeros, cotangents), program=transposed)
    return _merge(linear, results, [None] * len(fixed))


def _batch(operands: Sequence, axes: Sequence, *, program: Program) -> tuple:
    pairs = list(zip(operands, axes, strict=True))
    size = next(x.shape[axis] for x, axis in pairs if axis is not None)
    operands = [x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs]
    results = _bind(*operands, program=program.rebatched(lambda shape: (size, *shape)))
    return results, [0] * len(results)


def _run(program: Program, tuning: Tuning, operands: Sequence[Array]) -> list[Array]:
    """Runs a program, in the shape in which XLA vectorises it."""
    formula = _formula(program)
    if program is not formula and not (tuning.light_tangents and formula.hints.has_light_tangent):
        tuning = dataclasses.replace(tuning, light_dim=0, unrolled_dim=tuning.unrolled_tangent_dim)
    if program is not formula and thresholds.count(operands[0].shape[: len(formula.batch)]) == 1:
        tuning = dataclasses.replace(tuning, unrolled_dim=tuning.unrolled_shared_tangent_dim)
    ndim, is_final = len(formula.batch), formula.hints.is_final or program is not formula

    def run(resize: Reshape, pieces: Sequence[Array]) -> list[Array]:
        return program.rebatched(resize).run(tuning, pieces)

    def run_unrolled(resize: Reshape, pieces: Sequence[Array]) -> list[Array]:
        results = run(resize, pieces)
        return [fusion.stored(x) if is_final and x.ndim == ndim + 1 else x for x in results]

    if not tuning.guides_fusion:
        return program.run(tuning, operands)
    unrolls, axes = formula.unrolls(tuning, operands), formula.lane_axes(tuning, operands)
    if (unrolls or axes is not None) and thresholds.count(formula.batch) == 1:
        return fusion.as_one(lambda *xs: program.run(tuning, xs))(*operands)
    if unrolls:
        return parts.in_even_parts(run_unrolled, operands, formula.batch, program.shapes, tuning)
    if axes:
        return parts.in_chunks(run, operands, axes, program.shapes, tuning)
    return program.run(tuning, operands)


def _lower(context: Any, *operands: Any, program: Program, on_cpu: bool) -> Any:
    devices = getattr(context.module_context.axis_context, "num_devices", 1)
    tuning = thresholds.PORTABLE
    if on_cpu:
        # An exported program may not fix a layout.
        is_local = devices == 1 and not context.module_context.lowering_parameters.for_export
        tuning = thresholds.CPU if is_local else thresholds.SHARDED_CPU
    tuning = dataclasses.replace(tuning, devices=devices)
    lower = mlir.lower_fun(lambda *xs: _run(program, tuning, xs), multiple_results=True)
    return lower(context, *operands)


ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batch
mlir.register_lowering(_primitive, functools.partial(_lower, on_cpu=False))
mlir.register_lowering(_primitive, functools.partial(_lower, on_cpu=True), "cpu")


def _has_sharded_type(x: Array) -> bool:
    mesh = jax.typeof(x).sharding.mesh
    return bool(mesh.explicit_axes or mesh.manual_axes)


class Kernel:
    """A `formula(ops, *operands, **options)` as a function of arrays; see `kernel`."""

    def __init__(self, formula: Callable[..., Any], ranks: Sequence[int], hints: Hints) -> None:
        self.formula, self.ranks, self.hints = formula, ranks, hints

    def hinted(self, **hints: bool) -> "Kernel":
        return Kernel(self.formula, self.ranks, dataclasses.replace(self.hints, **hints))

    def __call__(self, *operands: Array, **options: Any) -> Any:
        pairs = list(zip(operands, self.ranks, strict=True))
        batch = jnp.broadcast_shapes(*(x.shape[: x.ndim - rank] for x, rank in pairs))
        cores, static = tuple(x.shape[x.ndim - rank :] for x, rank in pairs), tuple(options.items())
        results, structure = _member_results(self.formula, cores, static)
        program = Formula(self.formula, static, batch, tuple(r.shape for r in results), self.hints)
        aligned = [jax.lax.broadcast_to_rank(x, len(batch) + rank) for x, rank in pairs]
        if any(map(_has_sharded_type, aligned)):
            # JAX's own primitives know how to carry a sharding in a type.
            return structure.unflatten(program.run(thresholds.PORTABLE, aligned))
        return structure.unflatten(_bind(*aligned, program=program))


@functools.lru_cache(maxsize=1024)
def _member_results(formula: Callable[..., Any], cores: tuple[Shape, ...], options: tuple) -> Any:
    member = functools.partial(formula, Arrays(Tuning()), **dict(options))
    types = [jax.ShapeDtypeStruct(core, jnp.float32) for core in cores]
    return jax.tree.flatten(jax.eval_shape(member, *types))


def kernel(*ranks: int, **hints: bool) -> Callable[[Callable[..., Any]], Kernel]:
    """Decorates a formula whose operands have these numbers of trailing core axes.

    The other axes broadcast, and every result has the whole batch shape. Operands share
    one dtype, and options are static.
    """
    return lambda formula: Kernel(formula, ranks, Hints(**hints))
