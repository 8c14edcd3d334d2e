"""Fitting a mixture: the options, the restarts, and the way back to the data's units."""

from typing import Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from .._batch import assemble
from .._checks import Faults, checked, poison
from .._distributions import mixture
from .._distributions.fitting import as_rows
from .._distributions.gaussian import Gaussian
from .._distributions.mixture import Mixture
from .._indices import as_mask
from .._inputs import Values, as_scalar, as_size, common_dtype
from .._linalg import factors, shares
from .._matrices import dense, sums
from .._matrices.base import AbstractMatrix
from .._matrices.diagonal import Diagonal
from .._matrices.isotropic import Isotropic
from . import em, kmeans
from .em import Parameters, Scalar
from .progress import Progress
from .sample import Sample, standardize

CovarianceType = Literal["full", "tied", "diagonal", "isotropic"]


class MixtureFit(NamedTuple):
    mixture: Mixture
    log_likelihood: Scalar
    converged: Bool[Array, ""]
    steps: Int[Array, ""]
    bic: Scalar
    aic: Scalar
    collapsed: Bool[Array, ""]


def fit_mixture(
    key: PRNGKeyArray,
    x: Values,
    num_components: int,
    *,
    covariance_type: CovarianceType = "full",
    weights: Values | None = None,
    mask: Values | None = None,
    restarts: int = 4,
    init: Mixture | None = None,
    max_steps: int = 500,
    tolerance: float = 1e-6,
    regularization: float = 1e-6,
    progress: bool = False,
) -> MixtureFit:
    """Fits a mixture to the rows of x `(n, d)` by EM, and keeps the best of `restarts`.

    `weights` `(n,)` are frequencies, and `mask` is True where x is present. `init` is run
    once, in place of the k-means++ starts. EM stops when the log-likelihood per row changes
    by less than `tolerance`. Each variance gets `regularization` times its column's.

    `collapsed` says that a component is empty, or that the regulariser makes up half of its
    variance in some direction. Its likelihood is then arbitrary, so other restarts are
    preferred. `bic` and `aic` are better when lower.

    >>> x = [[0.0], [0.2], [0.4], [9.0], [9.2], [9.4]]
    >>> gj.fit_mixture(jax.random.key(0), x, 2).mixture.weights.round(3)
    Array([0.5, 0.5], dtype=float32)
    """
    if covariance_type not in get_args(CovarianceType):
        raise ValueError(
            f"covariance_type must be one of {get_args(CovarianceType)}, got {covariance_type!r}."
        )
    dtype, count = common_dtype(x, weights), as_size(num_components, "num_components")
    x, weights = as_rows(x, weights, dtype, least_rows=count)
    mask = None if mask is None else as_mask(mask, x.shape[-1])
    shapes = x.shape, () if weights is None else weights.shape, () if mask is None else mask.shape
    if x.ndim > 2 or len(shapes[1]) > 1 or shapes[2][:-1] not in ((), (1,), x.shape[:1]):
        raise ValueError(
            f"x, weights and mask must have shapes (n, d), (n,) and (n, d), got {shapes}. "
            "For several data sets use jax.vmap."
        )
    if init is not None:
        _check_init(init, count, x.shape[-1])
    max_steps = as_size(max_steps, "max_steps", least=0)
    return _fit(
        key,
        x,
        weights,
        mask,
        init,
        max_steps,
        as_scalar(tolerance, "tolerance", dtype),
        as_scalar(regularization, "regularization", dtype),
        count=count,
        kind=covariance_type,
        restarts=as_size(restarts, "restarts"),
        progress=Progress(max_steps) if progress else None,
    )


def _check_init(init: Mixture, count: int, dim: int) -> None:
    if not isinstance(init, Mixture):
        raise TypeError(f"init must be a Mixture, got {type(init).__name__}.")
    if (init.batch_shape, init.num_components, init.dim) != ((), count, dim):
        raise ValueError(
            f"init must be one mixture of {count} components in {dim} dimensions, got batch shape "
            f"{init.batch_shape} with {init.num_components} in {init.dim}."
        )


def _rescaled(matrix: AbstractMatrix, log_scale: Float[Array, " dim"]) -> AbstractMatrix:
    """D M D for the diagonal D, which is a multiple of the identity if M is."""
    if isinstance(matrix, Isotropic):
        return assemble(Isotropic, log_scale=matrix.log_scale + log_scale[0], size=matrix.dim)
    if isinstance(matrix, Diagonal):
        return assemble(Diagonal, log_scale=matrix.log_scale + log_scale)
    return dense.from_packed(factors.compose(jnp.diag(log_scale), matrix.to_dense().packed))


def _of_type(matrix: AbstractMatrix, weights: Array, kind: CovarianceType) -> AbstractMatrix:
    """The nearest matrices of this type, one for each component or one for all."""
    if kind == "tied" and matrix.batch_shape != (1,):
        return sums.average(matrix, weights)[None]
    matrix = matrix if kind == "tied" else matrix.broadcast_to(len(weights))
    if kind == "isotropic":
        log_scale = jnp.log(matrix.main_diagonal().mean(-1)) / 2
        return assemble(Isotropic, log_scale=log_scale, size=matrix.dim)
    if kind == "diagonal":
        return assemble(Diagonal, log_scale=jnp.log(matrix.scales()))
    return matrix.to_dense()


def _from_mixture(init: Mixture, sample: Sample, kind: CovarianceType) -> Parameters:
    matrix = _of_type(init.components._covariance_matrix(), init.weights, kind)
    means = (init.components.mean - sample.centre) / sample.scale
    means = jnp.broadcast_to(means, (init.num_components, init.dim))
    return Parameters(init.weights, means, _rescaled(matrix, -jnp.log(sample.scale)))


def _from_clusters(
    key: PRNGKeyArray,
    by_range: Array,
    sample: Sample,
    count: int,
    ridge: Scalar,
    kind: CovarianceType,
) -> Parameters:
    centres, variance = kmeans.cluster(key, sample.rows, count, by_range)
    weights = jnp.full(count, 1 / count, centres.dtype)
    matrix = assemble(Diagonal, log_scale=jnp.log(variance + ridge)[None] / 2)
    return Parameters(weights, centres, _of_type(matrix, weights, kind))


def _has_collapsed(found: Parameters, ridge: Scalar) -> Bool[Array, ""]:
    eps = jnp.finfo(ridge.dtype).eps
    precision = found.matrix.main_diagonal(inverse=True)
    # Along a dense matrix's thinnest direction the precision is about its trace.
    thinnest = precision.sum(-1) if isinstance(found.matrix, dense.Dense) else precision
    return ((ridge + (32 * eps) ** 2) * thinnest > 0.5).any() | (found.weights < eps**2).any()


def _free_parameters(count: int, dim: int, kind: CovarianceType) -> int:
    triangle = dim * (dim + 1) // 2
    each = {"full": count * triangle, "tied": triangle, "diagonal": count * dim, "isotropic": count}
    return count - 1 + count * dim + each[kind]


@checked
def _fit(
    key: PRNGKeyArray,
    x: Array,
    weights: Array | None,
    mask: Array | None,
    init: Mixture | None,
    max_steps: int,
    tolerance: Scalar,
    ridge: Scalar,
    *,
    count: int,
    kind: CovarianceType,
    restarts: int,
    progress: Progress | None,
) -> tuple[MixtureFit, Faults]:
    x, weights, init, ridge = lax.stop_gradient((x, weights, init, ridge))
    dim, is_sound = x.shape[1], (tolerance >= 0) & (ridge >= 0) & jnp.isfinite(ridge)
    has_matrices = mask is not None and kind in ("full", "tied")
    entries = count * dim * (dim if has_matrices else 1)
    sample, data_faults = standardize(x, weights, mask, entries, kind == "isotropic")
    ridge, log_jacobian = poison(ridge, is_sound), (sample.coverage * jnp.log(sample.scale)).sum()

    def report(step: Array, log_likelihood: Array, goes_on: Array) -> None:
        if progress:
            jax.debug.callback(progress, step, log_likelihood - log_jacobian, goes_on)

    def run(start: Parameters) -> tuple[em.Run, Array]:
        found = em.run(start, sample.rows, max_steps, tolerance, ridge, report)
        return found, _has_collapsed(found.parameters, ridge)

    if init is not None:
        best, collapsed = run(_from_mixture(init, sample, kind))
    else:
        by_range = (jnp.arange(restarts) % 2 == 0) & (kind != "isotropic")
        runs, flags = lax.map(
            lambda start: run(_from_clusters(start[0], start[1], sample, count, ridge, kind)),
            (jax.random.split(key, restarts), by_range),
        )
        usable = jnp.isfinite(runs.log_likelihood)
        wanted = jnp.where((usable & ~flags).any(), usable & ~flags, usable)
        index = jnp.argmax(jnp.where(wanted, runs.log_likelihood, -jnp.inf))
        best, collapsed = jax.tree.map(lambda leaf: leaf[index], (runs, flags))

    found, valid = best.parameters, jnp.isfinite(best.log_likelihood) & is_sound
    matrix = _rescaled(found.matrix, jnp.log(sample.scale))
    components = Gaussian._of(poison(sample.centre + found.means * sample.scale, valid), matrix)
    total = poison(sample.total * (best.log_likelihood - log_jacobian), valid)
    size = _free_parameters(count, dim, kind)
    result = MixtureFit(
        mixture.from_parts(components, shares.from_weights(found.weights)),
        total,
        best.converged & valid,
        best.steps,
        size * jnp.log(sample.total) - 2 * total,
        2 * size - 2 * total,
        collapsed | ~valid,
    )
    return result, lambda: {
        "tolerance and regularization must be finite and not negative.": ~is_sound,
        **data_faults(),
        "init must be a valid mixture whose covariances have full rank.": jnp.asarray(
            init is not None and ~_from_mixture(init, sample, kind).matrix.is_valid.all()
        ),
        "A component collapsed onto too few distinct rows, where the likelihood has no "
        "maximum. Raise regularization, or use fewer components.": ~valid,
    }
