"""The rows for structures, masks, Bayes' rule and the rest of the algebra.

Where no peer has the operation, the textbook formula in JAX stands in.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as numpyro
from jax.scipy import linalg, stats
from scipy import stats as scipy_stats

import gaussjax as gj

from .cases import HAND, OURS, case


def _solve(factor, b):
    return linalg.solve_triangular(factor, b, lower=True)


def _log_det(factor):
    return 2 * jnp.log(jnp.diagonal(factor, axis1=-2, axis2=-1)).sum(-1)


def _density(factor, residual, dim):
    square = (_solve(factor, residual[..., None]) ** 2).sum((-2, -1))
    return -(square + _log_det(factor) + dim * np.log(2 * np.pi).item()) / 2


def _low_rank(mean, diagonal, factor):
    return gj.Gaussian(mean, gj.LowRank(diagonal=diagonal, factor=factor))


def _low_rank_scores():
    def theirs(mean, diagonal, factor, x):
        g = numpyro.LowRankMultivariateNormal(mean, factor, diagonal, validate_args=False)
        return g.log_prob(x)

    return {OURS: lambda m, d, f, x: _low_rank(m, d, f).log_prob(x), "NumPyro": theirs}


@case((2_003, 503), (1, 1_000_003), gradient=True)
def low_rank_points(inputs, count, dim):
    return inputs.low_rank(dim, 9), [inputs.normal(count, dim)], _low_rank_scores()


@case((4_099, 21), gradient=True, mapped=True)
def low_rank_batch(inputs, count, dim):
    return inputs.low_rank(dim, 3, count), [inputs.normal(count, dim)], _low_rank_scores()


@case((4_099, 21), (3, 50_021), mapped=True)
def low_rank_kl(inputs, count, dim):
    def by_hand(m, d, f, m2, d2, f2):
        own, other = (
            jnp.linalg.cholesky(jnp.eye(3) + (u / v[..., None]).mT @ u)
            for u, v in ((f, d), (f2, d2))
        )
        a, columns = (
            _solve(other, (f2 / d2[..., None]).mT),
            jnp.concatenate([f, (m - m2)[..., None]], -1),
        )
        trace = ((d + (columns**2).sum(-1)) / d2 - d * (a**2).sum(-2) + jnp.log(d2 / d) - 1).sum(-1)
        return (trace - ((a @ columns) ** 2).sum((-2, -1)) + _log_det(other) - _log_det(own)) / 2

    def ours(*held):
        return gj.kl_divergence(_low_rank(*held[:3]), _low_rank(*held[3:]))

    held = inputs.low_rank(dim, 3, count) + inputs.low_rank(dim, 3, count)
    return held, [], {OURS: ours, HAND: by_hand}


@case((503, 23), (1, 997), gradient=True)
def kronecker(inputs, count, dim):
    def ours(mean, a, b, x):
        return gj.Gaussian(mean.ravel(), gj.Kronecker(a, b)).log_prob(x.reshape(count, -1))

    def theirs(mean, a, b, x):
        factors = map(jnp.linalg.cholesky, (a, b))
        return numpyro.MatrixNormal(mean, *factors, validate_args=False).log_prob(x)

    held = [inputs.normal(dim, dim + 6), inputs.gaussian(dim)[1], inputs.gaussian(dim + 6)[1]]
    return held, [inputs.normal(count, dim, dim + 6)], {OURS: ours, "NumPyro": theirs}


@case((20_011, 13))
def blocks(inputs, count, dim):
    def ours(m, a, m2, b, x):
        return gj.concatenate(gj.Gaussian(m, a), gj.Gaussian(m2, b)).log_prob(x)

    def by_hand(m, a, m2, b, x):
        parts = (x[:, :dim], m, a), (x[:, dim:], m2, b)
        return sum(stats.multivariate_normal.logpdf(*part) for part in parts)

    held = inputs.gaussian(dim) + inputs.gaussian(5)
    return held, [inputs.normal(count, dim + 5)], {OURS: ours, HAND: by_hand}


def _gapped(inputs, count, dim):
    x = inputs.normal(count, dim)
    return inputs.gaussian(dim), [np.where(inputs.normal(count, dim) < 0.5, x, np.nan)]


def _present_part(mean, covariance, x):
    mask = ~jnp.isnan(x)
    block = jnp.where(mask[..., None] & mask[..., None, :], covariance, jnp.eye(len(mean)))
    return mask, jnp.linalg.cholesky(block), jnp.where(mask, x - mean, 0)


@case((20_011, 6), (2_003, 23), gradient=True)
def masked(inputs, count, dim):
    def by_hand(*arguments):
        mask, factor, residual = _present_part(*arguments)
        return _density(factor, residual, mask.sum(-1))

    def ours(mean, covariance, x):
        return gj.Gaussian(mean, covariance).log_prob(x, mask=~jnp.isnan(x))

    return *_gapped(inputs, count, dim), {OURS: ours, HAND: by_hand}


@case((20_011, 6), (2_003, 23))
def impute(inputs, count, dim):
    def by_hand(mean, covariance, x):
        mask, factor, residual = _present_part(mean, covariance, x)
        half = _solve(factor, covariance * mask[..., None])
        shift = (half * _solve(factor, residual[..., None])).sum(-2)
        return mean + shift, jnp.diag(covariance) - (half**2).sum(-2)

    def ours(mean, covariance, x):
        filled = gj.Gaussian(mean, covariance).impute(x, ~jnp.isnan(x))
        return filled.mean, filled.variance

    return *_gapped(inputs, count, dim), {OURS: ours, HAND: by_hand}


def _update(mean, covariance, matrix, noise, y):
    f = gj.LinearGaussian(matrix, None, gj.Diagonal(noise))
    posterior, log_evidence = f.update(gj.Gaussian(mean, covariance), y)
    return posterior.mean, posterior.cholesky, log_evidence


def _update_by_gain(mean, covariance, matrix, noise, y):
    cross, residual = matrix @ covariance, y - jnp.matvec(matrix, mean)
    factor = jnp.linalg.cholesky(cross @ matrix.mT + noise[..., None] * jnp.eye(y.shape[-1]))
    half = _solve(factor, cross)
    mean += (half * _solve(factor, residual[..., None])).sum(-2)
    root = jnp.linalg.cholesky(covariance - half.mT @ half)
    return mean, root, _density(factor, residual, y.shape[-1])


def _update_by_precision(mean, covariance, matrix, noise, y):
    weighted, residual = matrix / noise[:, None], y - matrix @ mean
    posterior = jnp.linalg.inv(jnp.linalg.inv(covariance) + weighted.T @ matrix)
    pull, root = residual @ weighted, jnp.linalg.cholesky(posterior)
    score = (residual**2 / noise + jnp.log(2 * jnp.pi * noise)).sum() - pull @ posterior @ pull
    score += _log_det(jnp.linalg.cholesky(covariance)) - _log_det(root)
    return mean + posterior @ pull, root, -score / 2


def _observed(inputs, rows, dim, *batch):
    matrix, noise = inputs.normal(*batch, rows, dim), inputs.positive(*batch, rows)
    return [*inputs.gaussian(dim, *batch), matrix, noise], [inputs.normal(*batch, rows)]


@case((20_011, 4), gradient=True, mapped=True)
def update_batch(inputs, count, dim):
    return *_observed(inputs, 2, dim, count), {OURS: _update, HAND: _update_by_gain}


@case((100_003, 31), (3, 701))
def update(inputs, count, dim):
    by_hand = _update_by_precision if count > dim else _update_by_gain
    return *_observed(inputs, count, dim), {OURS: _update, HAND: by_hand}


@case((20_011, 4), mapped=True)
def predict(inputs, count, dim):
    def ours(mean, covariance, offset, noise, matrix):
        g = gj.LinearGaussian(matrix, offset, noise).predict(gj.Gaussian(mean, covariance))
        return g.mean, g.cholesky

    def by_hand(mean, covariance, offset, noise, matrix):
        root = jnp.linalg.cholesky(matrix @ covariance @ matrix.mT + noise)
        return jnp.matvec(matrix, mean) + offset, root

    held = [*inputs.gaussian(dim, count), *inputs.gaussian(dim, count)]
    return [*held, inputs.normal(count, dim, dim)], [], {OURS: ours, HAND: by_hand}


@case((20_011, 6), mapped=True)
def regress_on(inputs, count, dim):
    def ours(mean, covariance):
        f = gj.Gaussian(mean, covariance).regress_on(slice(2))
        return f.matrix, f.offset, f.noise.as_array()

    def by_hand(mean, covariance):
        cross = covariance[..., :2, 2:]
        gain = linalg.cho_solve((jnp.linalg.cholesky(covariance[..., :2, :2]), True), cross).mT
        offset = mean[..., 2:] - jnp.matvec(gain, mean[..., :2])
        return gain, offset, covariance[..., 2:, 2:] - gain @ cross

    return inputs.gaussian(dim, count), [], {OURS: ours, HAND: by_hand}


@case((20_011, 6), mapped=True)
def message(inputs, count, dim):
    def ours(eta, precision, eta2, precision2):
        p = gj.GaussianPotential(eta, precision) * gj.GaussianPotential(eta2, precision2)
        p = p.marginal(slice(3, None))
        return p.eta, p.precision, p.log_scale

    def by_hand(eta, precision, eta2, precision2):
        eta, precision = eta + eta2, precision + precision2
        factor = jnp.linalg.cholesky(precision[..., :3, :3])
        half, pull = _solve(factor, precision[..., :3, 3:]), _solve(factor, eta[..., :3, None])
        constant = ((pull**2).sum((-2, -1)) - _log_det(factor) + 3 * jnp.log(2 * jnp.pi)) / 2
        return (
            eta[..., 3:] - (half * pull).sum(-2),
            precision[..., 3:, 3:] - half.mT @ half,
            constant,
        )

    return (
        inputs.gaussian(dim, count) + inputs.gaussian(dim, count),
        [],
        {OURS: ours, HAND: by_hand},
    )


@case((257, 784), gradient=True, mapped=True)
def normal(inputs, count, dim):
    def ours(mean, stddev, x):
        return gj.Normal(mean, stddev=stddev, event_ndims=1).log_prob(x)

    def theirs(mean, stddev, x):
        return numpyro.Normal(mean, stddev, validate_args=False).to_event(1).log_prob(x)

    held = [inputs.normal(count, dim), inputs.positive(count, dim)]
    return held, [inputs.normal(count, dim)], {OURS: ours, "NumPyro": theirs}


@case((100_003, 11))
def leave_one_out(inputs, count, dim):
    def ours(mean, covariance, x):
        return gj.Gaussian(mean, covariance).leave_one_out(x).log_prob(x)

    def by_hand(mean, covariance, x):
        precision = jnp.linalg.inv(covariance)
        own = jnp.diag(precision)
        return stats.norm.logpdf((x - mean) @ precision / own, scale=own**-0.5)

    return inputs.gaussian(dim), [inputs.normal(count, dim)], {OURS: ours, HAND: by_hand}


def _of_two(function, by_hand):
    """A row for a function of two batches; `by_hand` takes their means and factors."""

    def make(inputs, count, dim):
        functions = {
            OURS: lambda m, c, m2, c2: function(gj.Gaussian(m, c), gj.Gaussian(m2, c2)),
            HAND: lambda m, c, m2, c2: by_hand(
                m, jnp.linalg.cholesky(c), m2, jnp.linalg.cholesky(c2)
            ),
        }
        return inputs.gaussian(dim, count) + inputs.gaussian(dim, count), [], functions

    make.__name__ = function.__name__
    case((10_007, 5), mapped=True)(make)


def _whitened_spread(m, a, m2, b):
    return (_solve(b, jnp.concatenate([a, (m - m2)[..., None]], -1)) ** 2).sum(-1)


def _kl_terms(m, a, m2, b):
    return (_whitened_spread(m, a, m2, b) - 1) / 2 + jnp.log(jnp.diagonal(b / a, 0, -2, -1))


def _cross_entropy(m, a, m2, b):
    return ((_whitened_spread(m, a, m2, b) + jnp.log(2 * jnp.pi)).sum(-1) + _log_det(b)) / 2


def _wasserstein(m, a, m2, b):
    shared = jnp.linalg.svd(a.mT @ b, compute_uv=False).sum(-1)
    return ((m - m2) ** 2).sum(-1) + (a**2 + b**2).sum((-2, -1)) - 2 * shared


_of_two(gj.kl_terms, _kl_terms)
_of_two(gj.cross_entropy, _cross_entropy)
_of_two(gj.wasserstein_squared, _wasserstein)


@case((20_011, 6), mapped=True)
def mutual_information(inputs, count, dim):
    def ours(mean, covariance):
        return gj.mutual_information(gj.Gaussian(mean, covariance), slice(2))

    def by_hand(mean, c):
        parts = c[..., :2, :2], c[..., 2:, 2:], c
        first, second, whole = (_log_det(jnp.linalg.cholesky(part)) for part in parts)
        return (first + second - whole) / 2

    return inputs.gaussian(dim, count), [], {OURS: ours, HAND: by_hand}


@case((20_011, 5), mapped=True)
def weighted_product(inputs, count, dim):
    def ours(eta, precision, eta2, precision2, weights):
        experts = gj.InformationGaussian(eta, precision), gj.InformationGaussian(eta2, precision2)
        fused, log_normalizer = gj.product(*experts, weights=weights)
        return fused.eta, fused.precision, log_normalizer

    def log_partition(eta, precision):
        factor = jnp.linalg.cholesky(precision)
        return -_density(factor, eta, dim) - _log_det(factor)

    def by_hand(eta, precision, eta2, precision2, weights):
        u, v = weights[..., :1], weights[..., 1:]
        fused = u * eta + v * eta2, u[..., None] * precision + v[..., None] * precision2
        parts = u[..., 0] * log_partition(eta, precision) + v[..., 0] * log_partition(
            eta2, precision2
        )
        return *fused, log_partition(*fused) - parts

    held = inputs.gaussian(dim, count) + inputs.gaussian(dim, count)
    return held, [inputs.positive(count, 2)], {OURS: ours, HAND: by_hand}


@case((401_003, 13))
def moments(inputs, count, dim):
    def ours(chunks):
        seen = jax.lax.scan(lambda m, x: (m.update(x), None), gj.Moments.empty(dim), chunks)[0]
        return seen.to_gaussian().covariance

    def merge(carry, x):
        (n, mean, scatter), own = carry, x.mean(0)
        gap, share = own - mean, len(x) / (n + len(x))
        scatter += (x - own).T @ (x - own) + n * share * jnp.outer(gap, gap)
        return (n + len(x), mean + share * gap, scatter), None

    def by_hand(chunks):
        n, _, scatter = jax.lax.scan(merge, (0.0, jnp.zeros(dim), jnp.zeros((dim, dim))), chunks)[0]
        return scatter / n

    return [], [inputs.normal(41, count // 41, dim)], {OURS: ours, HAND: by_hand}


@case((101, 2), (11, 5), (3, 10))
def cdf(inputs, count, dim):
    def theirs(mean, covariance, x):
        accuracy = 1e-5 if dim == 2 else 1e-4
        return scipy_stats.multivariate_normal.cdf(x, mean, covariance, abseps=accuracy)

    mean, covariance = inputs.gaussian(dim)
    functions = {OURS: lambda m, c, x: gj.Gaussian(m, c).cdf(x), "SciPy": theirs}
    return [mean, covariance], [mean + 1.5 + inputs.normal(count, dim) / 2], functions
