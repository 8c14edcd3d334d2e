"""A row for each remaining operation on a batch of dense Gaussians, beside its formula."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import linalg

import gaussjax as gj

from .cases import HAND, OURS, case


def _times(*matrices):
    product = matrices[0]
    for matrix in matrices[1:]:
        product = jnp.matmul(product, matrix, precision="highest")
    return product


def _apply(matrix, x):
    return _times(matrix, x[..., None])[..., 0]


def _inverse(c):
    return linalg.cho_solve(
        (jnp.linalg.cholesky(c), True), jnp.broadcast_to(jnp.eye(c.shape[-1]), c.shape)
    )


def _entropy(m, c, x, a):
    pivots = jnp.diagonal(jnp.linalg.cholesky(c), axis1=-2, axis2=-1)
    return (jnp.log(pivots) + np.log(2 * np.pi * np.e).item() / 2).sum(-1)


def _whiten(m, c, x, a):
    return linalg.solve_triangular(jnp.linalg.cholesky(c), (x - m)[..., None], lower=True)[..., 0]


def _sensor(a):
    return gj.LinearGaussian(a, None, gj.Isotropic(1.0, a.shape[-2]))


def _reverse(m, c, x, a):
    gain = _times(c, a.mT, _inverse(_times(a, c, a.mT) + jnp.eye(a.shape[-2])))
    return gain, c - _times(gain, a, c)


def _our_reverse(g, x, a):
    back = _sensor(a).reverse(g)
    return back.matrix, back.noise.as_array()


def _our_information(g, x, a):
    held = g.to_information()
    return held.eta, held.precision


def _correlation(c):
    scale = jnp.diagonal(c, axis1=-2, axis2=-1) ** -0.5
    return c * scale[..., None] * scale[..., None, :]


def _joint(m, c, x, a):
    cross = _times(a, c)
    rows = [c, cross.mT], [cross, _times(cross, a.mT) + jnp.eye(a.shape[-2])]
    return jnp.linalg.cholesky(jnp.concatenate([jnp.concatenate(row, -1) for row in rows], -2))


def _potential(m, c, x, a):
    at_zero = -(_whiten(m, c, 0 * x, a) ** 2).sum(-1) / 2 - _entropy(m, c, x, a) + x.shape[-1] / 2
    return _apply(_inverse(c), m), _inverse(c), at_zero


def _our_potential(g, x, a):
    held = g.to_potential()
    return held.eta, held.precision, held.log_scale


def _our_likelihood(g, x, a):
    held = gj.LinearGaussian(a.mT, g.mean, g.matrix).likelihood(x)
    return held.eta, held.precision


def _likelihood(m, c, x, a):
    columns = jnp.concatenate([a.mT, (x - m)[..., None]], -1)
    half = linalg.solve_triangular(jnp.linalg.cholesky(c), columns, lower=True)
    products = _times(half[..., :-1].mT, half)
    return products[..., -1], products[..., :-1]


def _our_then(g, x, a):
    first = gj.LinearGaussian(a.mT, None, g.matrix)
    both = first.then(_sensor(a))
    return both.matrix, both.noise.cholesky()


def _then(m, c, x, a):
    return _times(a, a.mT), jnp.linalg.cholesky(_times(a, c, a.mT) + jnp.eye(a.shape[-2]))


# Ours, of a Gaussian, a point and a wide matrix; and the formula, of a mean and a covariance.
_OPERATIONS = {
    "entropy": (lambda g, x, a: g.entropy(), _entropy),
    "whiten": (lambda g, x, a: g.whiten(x), _whiten),
    "colorize": (
        lambda g, x, a: g.colorize(x),
        lambda m, c, x, a: m + _apply(jnp.linalg.cholesky(c), x),
    ),
    "affine": (
        lambda g, x, a: g.affine(a).cholesky,
        lambda m, c, x, a: jnp.linalg.cholesky(_times(a, c, a.mT)),
    ),
    "marginal": (
        lambda g, x, a: g.marginal(slice(1, None, 2)).cholesky,
        lambda m, c, x, a: jnp.linalg.cholesky(c[..., 1::2, 1::2]),
    ),
    "convolve": (
        lambda g, x, a: g.convolve(gj.Gaussian.diagonal(x, log_variance=x)).cholesky,
        lambda m, c, x, a: jnp.linalg.cholesky(c + jnp.exp(x)[..., None] * jnp.eye(x.shape[-1])),
    ),
    "to_information": (_our_information, lambda m, c, x, a: (_apply(_inverse(c), m), _inverse(c))),
    "reverse": (_our_reverse, _reverse),
    "joint": (lambda g, x, a: _sensor(a).joint(g).cholesky, _joint),
    "then": (_our_then, _then),
    "to_potential": (_our_potential, _potential),
    "mahalanobis_squared": (
        lambda g, x, a: g.mahalanobis_squared(x),
        lambda m, c, x, a: (_whiten(m, c, x, a) ** 2).sum(-1),
    ),
    "partial_correlation": (
        lambda g, x, a: g.partial_correlation,
        lambda m, c, x, a: 2 * jnp.eye(x.shape[-1]) - _correlation(_inverse(c)),
    ),
    "likelihood": (_our_likelihood, _likelihood),
    "principal_axes": (
        lambda g, x, a: g.principal_axes().lengths,
        lambda m, c, x, a: jnp.sqrt(jnp.linalg.eigvalsh(c))[..., ::-1],
    ),
}


# By hand these need no factorisation, so both sides start from a factor.
_OF_FACTORS = {
    "log_mgf": (
        lambda g, x, a: g.log_mgf(x),
        lambda m, f, x, a: (m * x + _apply(f.mT, x) ** 2 / 2).sum(-1),
    ),
    "correlation": (
        lambda g, x, a: g.correlation,
        lambda m, f, x, a: _correlation(_times(f, f.mT)),
    ),
}


def _our_moments(g, x, a):
    held = g.to_moment()
    return held.mean, held.covariance


def _our_marginal(g, x, a):
    held = g.marginal(slice(1, None, 2))
    return held.eta, held.precision


def _schur(eta, p, x, a):
    factor = jnp.linalg.cholesky(p[..., ::2, ::2])
    columns = jnp.concatenate([p[..., ::2, 1::2], eta[..., ::2, None]], -1)
    half = linalg.solve_triangular(factor, columns, lower=True)
    taken = _times(half[..., :-1].mT, half)
    return eta[..., 1::2] - taken[..., -1], p[..., 1::2, 1::2] - taken[..., :-1]


def _whiten_by_precision(eta, p, x, a):
    return _apply(jnp.linalg.cholesky(p).mT, x) - _whiten(0, p, eta, a)


def _colorize_by_precision(eta, p, x, a):
    columns = (x + _whiten(0, p, eta, a))[..., None]
    return linalg.solve_triangular(jnp.linalg.cholesky(p), columns, lower=True, trans=1)[..., 0]


def _affine_by_precision(eta, p, x, a):
    half = linalg.solve_triangular(jnp.linalg.cholesky(p), a.mT, lower=True)
    return jnp.linalg.cholesky(_times(half.mT, half))


def _variance_by_precision(eta, p, x, a):
    identity = jnp.broadcast_to(jnp.eye(p.shape[-1]), p.shape)
    return (linalg.solve_triangular(jnp.linalg.cholesky(p), identity, lower=True) ** 2).sum(-2)


def _our_update(g, x, a):
    held = _sensor(a).update(g, x[..., : a.shape[-2]]).posterior
    return held.eta, held.matrix.cholesky()


def _update_by_precision(eta, p, x, a):
    return eta + _apply(a.mT, x[..., : a.shape[-2]]), jnp.linalg.cholesky(p + _times(a.mT, a))


def _convolve_by_precision(eta, p, x, a):
    return _OPERATIONS["convolve"][1](None, _inverse(p), x, a)


# The formulas are of η and a precision.
_OF_PRECISIONS = {
    "information_entropy": (
        _OPERATIONS["entropy"][0],
        lambda eta, p, x, a: x.shape[-1] * np.log(2 * np.pi * np.e).item() - _entropy(eta, p, x, a),
    ),
    "information_whiten": (_OPERATIONS["whiten"][0], _whiten_by_precision),
    "information_colorize": (_OPERATIONS["colorize"][0], _colorize_by_precision),
    "information_variance": (lambda g, x, a: g.variance, _variance_by_precision),
    "information_affine": (_OPERATIONS["affine"][0], _affine_by_precision),
    "information_marginal": (_our_marginal, _schur),
    "information_convolve": (_OPERATIONS["convolve"][0], _convolve_by_precision),
    "information_update": (_our_update, _update_by_precision),
    "information_to_moment": (_our_moments, _OPERATIONS["to_information"][1]),
}


def _register(name, ours, formula, build, prepare, gradient):
    def make(inputs, count, dim):
        data = [inputs.normal(count, dim), inputs.normal(count, dim // 2, dim)]
        functions = {OURS: lambda m, c, x, a: ours(build(m, c), x, a), HAND: formula}
        vector, matrix = inputs.gaussian(dim, count)
        return [vector, prepare(matrix)], data, functions

    make.__name__ = name
    case((20_021, 5), (1_013, 27), gradient=gradient, mapped=True)(make)


for _table, *_way in (
    (_OPERATIONS, gj.Gaussian, np.asarray, True),
    (_OF_PRECISIONS, gj.InformationGaussian, np.asarray, False),
    # Above a factor's diagonal, the formula has a gradient and a Gaussian has none.
    (_OF_FACTORS, gj.Gaussian.from_cholesky, np.linalg.cholesky, False),
):
    for _name, _pair in _table.items():
        _register(_name, *_pair, *_way)


@case((200_003, 7), (20_021, 131))
def fit(inputs, count, dim):
    def by_hand(x):
        gaps = x - x.mean(0)
        return jnp.linalg.cholesky(_times(gaps.T, gaps) / count)

    return (
        [inputs.normal(count, dim)],
        [],
        {OURS: lambda x: gj.Gaussian.fit(x).cholesky, HAND: by_hand},
    )


@case((2_003, 11))
def gibbs(inputs, count, dim):
    """The mean of 101 chains, which is all that two samplers can agree on."""

    def ours(mean, covariance, key):
        return gj.gibbs(key, gj.Gaussian(mean, covariance).broadcast_to(101), count).mean((0, 1))

    def by_hand(mean, covariance, key):
        precision = _inverse(covariance)

        def sweep(x, z):
            def move(i, x):
                pivot = precision[i, i]
                return x.at[i].add(z[i] / jnp.sqrt(pivot) - _times(precision[i], x) / pivot)

            return (jax.lax.fori_loop(0, dim, move, x),) * 2

        noise = jax.random.normal(key, (count, dim, 101))
        return mean + jax.lax.scan(sweep, jnp.zeros((dim, 101)), noise)[1].mean((0, 2))

    mean, covariance = inputs.gaussian(dim)
    return [20 * mean, covariance], [jax.random.PRNGKey(0)], {OURS: ours, HAND: by_hand}
