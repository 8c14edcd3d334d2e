"""Laplace's approximation: the Gaussian with a density's mode and its curvature there."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._checks import Faults, checked
from .._distributions.gaussian import Gaussian
from .._inputs import Values, as_arrays, as_scalar, as_size
from .._linalg import factors
from .._matrices import dense

Point = Float[Array, " dim"]
Scalar = Float[Array, ""]
Energy = Callable[[Point], Scalar]

# L-BFGS takes this many steps in the coordinates that one Hessian whitens.
_STEPS_PER_HESSIAN = 10
# At a true mode the last Newton step hardly changes log det H. On a slope that only
# flattens out, as with separable classes, it changes it by about 1.
_MOST_DRIFT = 0.1


class Laplace(NamedTuple):
    posterior: Gaussian
    log_evidence: Scalar
    converged: Bool[Array, ""]


def laplace(
    log_density: Callable[[Point], Scalar],
    init: Values,
    *,
    max_steps: int = 500,
    tolerance: float | None = None,
) -> Laplace:
    """N(mode, (−Hessian)⁻¹) for an unnormalised `log_density`, and the log of its integral.

    optax's L-BFGS climbs from `init` `(d,)` until the mode is within `tolerance` standard
    deviations, by default √ε. If no mode is found, `converged` is False. If the Hessian is
    not negative definite either, the posterior is not valid and the evidence is NaN.
    Derivatives with respect to what `log_density` closes over follow the mode.

    >>> fit = gj.laplace(lambda x: -((x - 3) ** 2).sum() / 8, [0.0])
    >>> fit.posterior.mean.round(), fit.posterior.stddev.round()
    (Array([3.], dtype=float32), Array([2.], dtype=float32))
    """
    (init,) = as_arrays(init=init)
    if init.ndim != 1 or init.size == 0:
        raise ValueError(f"init must have shape (d,), got {init.shape}. For a batch use jax.vmap.")
    value = jnp.asarray(log_density(jnp.asarray(init)))
    if value.shape != ():
        raise ValueError(f"log_density must return a scalar, got shape {value.shape}.")
    init, value = _finite_start(init, lax.stop_gradient(value))
    default = float(jnp.finfo(init.dtype).eps) ** 0.5
    limit = as_scalar(default if tolerance is None else tolerance, "tolerance", init.dtype)
    steps = as_size(max_steps, "max_steps", least=0)
    # A new function each time, since `log_density` may read what has changed since.
    return jax.jit(lambda x: _approximate(lambda y: -log_density(y), x, steps, limit))(init)


@checked
def _finite_start(init: Point, value: Scalar) -> tuple[tuple[Point, Scalar], Faults]:
    return (init, value), lambda: {
        "init and log_density(init) must be finite. Start inside the support.": (
            ~jnp.isfinite(value) | ~jnp.isfinite(init).all()
        )
    }


def _factorized(hessian: Array) -> dense.Dense:
    return dense.from_packed(factors.cholesky((hessian + hessian.T) / 2, None))


class _Position(NamedTuple):
    x: Point
    # The Hessian or, where that is not positive definite, the sizes of its diagonal.
    metric: dense.Dense
    is_mode: Bool[Array, ""]


def _survey(energy: Energy, x: Point, tolerance: Scalar) -> _Position:
    hessian = jax.hessian(energy)(x)
    curvature, scales = _factorized(hessian), jnp.log(abs(hessian.diagonal())) / 2
    distance = jnp.linalg.norm(curvature.apply_root(jax.grad(energy)(x), inverse=True))
    # Far from zero, the nearest number to the mode may be further off than the tolerance.
    resolution = jnp.finfo(x.dtype).eps * jnp.linalg.norm(x * curvature.scales())
    fallback = jnp.diag(jnp.where(jnp.isfinite(scales), scales, 0))
    metric = dense.from_packed(jnp.where(curvature.is_valid, curvature.packed, fallback))
    return _Position(x, metric, distance <= tolerance + resolution)


def _descend(
    energy: Energy, start: _Position, steps: Int[Array, ""], tolerance: Scalar
) -> tuple[Point, int]:
    """L-BFGS in whitened coordinates, so that its first step is Newton's."""

    def point(u: Point) -> Point:
        return start.x + start.metric.apply_root(u, transpose=True, inverse=True)

    def objective(u: Point) -> Scalar:
        value = energy(point(u)).astype(u.dtype)
        return jnp.where(jnp.isnan(value), jnp.inf, value)

    search = optax.scale_by_zoom_linesearch(max_linesearch_steps=60, initial_guess_strategy="one")
    solver = optax.lbfgs(
        memory_size=_STEPS_PER_HESSIAN, scale_init_precond=False, linesearch=search
    )

    def step(carry: tuple) -> tuple:
        u, state, taken, _ = carry
        value, grad = optax.value_and_grad_from_state(objective)(u, state=state)
        move, state = solver.update(grad, state, u, value=value, grad=grad, value_fn=objective)
        is_sound = jnp.isfinite(move).all() & jnp.isfinite(optax.tree.get(state, "value"))
        goes_on = is_sound & (jnp.linalg.norm(move) > tolerance) & (taken + 1 < steps)
        return jnp.where(is_sound, u + move, u), state, taken + 1, goes_on

    origin = jnp.zeros_like(start.x)
    u, _, taken, _ = lax.while_loop(lambda c: c[3], step, (origin, solver.init(origin), 0, True))
    return point(u), taken


def _search(energy: Energy, init: Point, max_steps: int, tolerance: Scalar) -> tuple[Point, Scalar]:
    """The mode and log det H just before its last Newton step; else the last point and NaN."""

    def advance(carry: tuple) -> tuple:
        position, taken, _ = carry
        steps = jnp.minimum(_STEPS_PER_HESSIAN, max_steps - taken)
        x, more = _descend(energy, position, steps, tolerance)
        return _survey(energy, x, tolerance), taken + more, (x != position.x).any()

    def goes_on(carry: tuple) -> Array:
        position, taken, has_moved = carry
        return ~position.is_mode & (taken < max_steps) & has_moved

    x, metric, is_mode = lax.while_loop(
        goes_on, advance, (_survey(energy, init, tolerance), 0, True)
    )[0]
    polished = x - metric.matvec(jax.grad(energy)(x), inverse=True)
    return jnp.where(is_mode, polished, x), jnp.where(is_mode, metric.log_determinant(), jnp.nan)


def _approximate(energy: Energy, init: Point, max_steps: int, tolerance: Scalar) -> Laplace:
    def solve(_: Callable[..., Point], start: Point) -> tuple[Point, Scalar]:
        # optax relies on JAX's default promotion.
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            return _search(energy, start, max_steps, tolerance)

    def follow(slope: Callable[[Point], Point], change: Point) -> Point:
        return _factorized(jax.jacfwd(slope)(jnp.zeros_like(init))).matvec(change, inverse=True)

    mode, before = lax.custom_root(jax.grad(energy), init, solve, follow, has_aux=True)
    precision = _factorized(jax.hessian(energy)(mode))
    posterior = Gaussian._of(mode, precision.inverse())
    converged = abs(precision.log_determinant() - before) < _MOST_DRIFT
    return Laplace(posterior, -energy(mode) - posterior.log_prob(mode), converged)
