"""Every operation beside its textbook formula for one Gaussian, in NumPy and SciPy.

Ours takes two Gaussians and a point. The oracle takes their moments and the point.
"""

import jax.numpy as jnp
import numpy as np
from numpy.linalg import inv, slogdet, solve
from scipy import linalg, stats

import gaussjax as gj

from .helpers import law


def log_prob(mean, covariance, x):
    return stats.multivariate_normal(mean, covariance).logpdf(x)


def mahalanobis_squared(mean, covariance, x):
    return (x - mean) @ solve(covariance, x - mean)


def normalized(matrix):
    return matrix / np.sqrt(np.outer(np.diag(matrix), np.diag(matrix)))


def marginal(mean, covariance, kept):
    return mean[kept], covariance[np.ix_(kept, kept)]


def condition(mean, covariance, given, values):
    kept = np.setdiff1d(np.arange(len(mean)), given)
    cross = covariance[np.ix_(given, kept)]
    gain = solve(covariance[np.ix_(given, given)], cross).T
    return mean[kept] + gain @ (values - mean[given]), covariance[np.ix_(kept, kept)] - gain @ cross


def kl(mean, covariance, other_mean, other_covariance):
    trace = np.trace(solve(other_covariance, covariance))
    log_ratio = slogdet(other_covariance)[1] - slogdet(covariance)[1]
    gap = mahalanobis_squared(other_mean, other_covariance, mean)
    return (trace + gap - len(mean) + log_ratio) / 2


def product(experts, weights):
    """The mean, covariance and log normaliser, from the natural parameters."""

    def log_partition(eta, precision):
        return (eta @ solve(precision, eta) - slogdet(precision / (2 * np.pi))[1]) / 2

    natural = [(solve(covariance, mean), inv(covariance)) for mean, covariance in experts]
    eta, precision = (sum(w * n[i] for w, n in zip(weights, natural, strict=True)) for i in (0, 1))
    parts = sum(w * log_partition(*n) for w, n in zip(weights, natural, strict=True))
    return solve(precision, eta), inv(precision), log_partition(eta, precision) - parts


def fused(*gaussians, weights=None):
    gaussian, log_normalizer = gj.product(*gaussians, weights=weights)
    return (*law(gaussian), log_normalizer)


def projection(dim):
    """A 2 × dim matrix of full rank, in small integers."""
    return np.array([np.ones(dim), np.arange(dim) % 3 - 1], int)


def _affine(mean, covariance):
    matrix = projection(len(mean))
    return matrix @ mean + [1, -2], matrix @ covariance @ matrix.T


def _axes(g):
    lengths, directions = g.principal_axes()
    scaled = directions * lengths[..., None, :]
    return lengths, (scaled[..., None, :] * scaled[..., None, :, :]).sum(-1)


def impute(mean, covariance, x, present):
    given, gaps = np.flatnonzero(present), np.flatnonzero(~present)
    filled, spread = np.array(x), np.zeros_like(covariance)
    filled[gaps], spread[np.ix_(gaps, gaps)] = condition(mean, covariance, given, x[given])
    return filled, spread


def masked_log_prob(mean, covariance, x, present):
    kept = np.flatnonzero(present)
    return log_prob(*marginal(mean, covariance, kept), x[kept]) if len(kept) else 0.0


def update(mean, covariance, matrix, offset, noise, y):
    """The posterior's mean and covariance, and the log evidence."""
    predicted, spread = matrix @ mean + offset, matrix @ covariance @ matrix.T + noise
    gain = solve(spread, matrix @ covariance).T
    posterior = mean + gain @ (y - predicted), covariance - gain @ spread @ gain.T
    return *posterior, log_prob(predicted, spread, y)


def _present(x):
    """Different for each member, and traced if x is."""
    return (x[..., ::-1] > -0.3) & (np.arange(x.shape[-1]) != 1).reshape(
        (1,) * (x.ndim - 1) + (-1,)
    )


def _masked(g, h, x):
    gapped, mask = jnp.where(_present(x), x, jnp.nan), _present(x)
    return g.log_prob(gapped, mask=mask), g.mahalanobis_squared(gapped, mask=mask)


def _masked_oracle(mean, covariance, m2, c2, x):
    filled = impute(mean, covariance, x, _present(x))[0]
    square = mahalanobis_squared(mean, covariance, filled)
    return masked_log_prob(mean, covariance, x, _present(x)), square


def _coordinates(g, h, x):
    own, given_rest = g.marginals(), g.leave_one_out(x)
    return own.mean, own.variance, given_rest.mean, given_rest.variance


def _coordinates_oracle(mean, covariance, m2, c2, x):
    each = [impute(mean, covariance, x, others) for others in ~np.eye(len(x), dtype=bool)]
    means, covariances = map(np.array, zip(*each, strict=True))
    return mean, np.diag(covariance), np.diag(means), np.einsum("iii->i", covariances)


def _kl_terms(mean, covariance, m2, c2, x):
    leading = [np.arange(n + 1) for n in range(len(mean))]
    totals = [kl(*marginal(mean, covariance, k), *marginal(m2, c2, k)) for k in leading]
    return np.diff(totals, prepend=0)


def _wasserstein(mean, covariance, m2, c2, x):
    shared = np.sqrt(np.linalg.eigvals(covariance @ c2).real).sum()
    return ((mean - m2) ** 2).sum() + np.trace(covariance + c2) - 2 * shared


def _mutual_information(mean, covariance, *_):
    blocks = covariance[::2, ::2], covariance[1::2, 1::2]
    return (sum(slogdet(block)[1] for block in blocks) - slogdet(covariance)[1]) / 2


def _mixing(dim):
    return np.tri(dim, dtype=int)[::-1] - np.eye(dim, dtype=int)


def _sensor(noise, dtype):
    """A linear map whose noise has the structure, and whose offset the mean, of a Gaussian."""
    matrix, offset = _mixing(noise.dim).astype(dtype), noise.mean.astype(dtype)
    return gj.LinearGaussian(matrix, offset, noise.to_moment().matrix)


def _bayes(g, h, x):
    sensor = _sensor(h, g.dtype)
    posterior, log_evidence = sensor.update(g, x)
    return *law(posterior), log_evidence, *law(sensor.predict(g))


def _bayes_oracle(mean, covariance, offset, noise, y):
    a = _mixing(len(y))
    return (
        *update(mean, covariance, a, offset, noise, y),
        a @ mean + offset,
        a @ covariance @ a.T + noise,
    )


OPERATIONS = {
    "masked": (_masked, _masked_oracle),
    "impute": (
        lambda g, h, x: law(g.impute(jnp.where(_present(x), x, jnp.nan), _present(x))),
        lambda m, c, m2, c2, x: impute(m, c, x, _present(x)),
    ),
    "coordinates": (_coordinates, _coordinates_oracle),
    "regress_on": (
        lambda g, h, x: law(g.regress_on([-1, 1])(x[..., :2])),
        lambda m, c, m2, c2, x: condition(m, c, [len(m) - 1, 1], x[:2]),
    ),
    "kl_terms": (lambda g, h, x: gj.kl_terms(g, h), _kl_terms),
    "cross_entropy": (
        lambda g, h, x: gj.cross_entropy(g, h),
        lambda m, c, m2, c2, x: np.trace(solve(c2, c)) / 2 - log_prob(m2, c2, m),
    ),
    "wasserstein": (lambda g, h, x: gj.wasserstein_squared(g, h), _wasserstein),
    "mutual_information": (
        lambda g, h, x: gj.mutual_information(g, slice(0, None, 2)),
        _mutual_information,
    ),
    "concatenate": (
        lambda g, h, x: law(gj.concatenate(g, h)),
        lambda m, c, m2, c2, x: (np.concatenate([m, m2]), linalg.block_diag(c, c2)),
    ),
    "to_potential": (
        lambda g, h, x: g.to_potential().log_value(x),
        lambda m, c, m2, c2, x: log_prob(m, c, x),
    ),
    "bayes": (_bayes, _bayes_oracle),
    "moments": (
        lambda g, h, x: (g.mean, g.covariance, g.variance, g.stddev, g.cholesky),
        lambda m, c, m2, c2, x: (m, c, np.diag(c), np.diag(c) ** 0.5, np.linalg.cholesky(c)),
    ),
    "natural": (lambda g, h, x: (g.eta, g.precision), lambda m, c, *_: (solve(c, m), inv(c))),
    "correlations": (
        lambda g, h, x: (g.correlation, g.partial_correlation),
        lambda m, c, *_: (normalized(c), 2 * np.eye(len(m)) - normalized(inv(c))),
    ),
    "log_prob": (lambda g, h, x: g.log_prob(x), lambda m, c, m2, c2, x: log_prob(m, c, x)),
    "mahalanobis_and_whiten": (
        lambda g, h, x: (
            g.mahalanobis_squared(x),
            (g.whiten(x) ** 2).sum(-1),
            g.colorize(g.whiten(x)),
        ),
        lambda m, c, m2, c2, x: (mahalanobis_squared(m, c, x), mahalanobis_squared(m, c, x), x),
    ),
    "entropy": (
        lambda g, h, x: g.entropy(),
        lambda m, c, *_: stats.multivariate_normal(m, c).entropy(),
    ),
    "transforms": (
        lambda g, h, x: (g.log_mgf(x), g.characteristic_function(x / 4)),
        lambda m, c, m2, c2, x: (x @ m + x @ c @ x / 2, np.exp(1j * x @ m / 4 - x @ c @ x / 32)),
    ),
    "principal_axes": (
        lambda g, h, x: _axes(g),
        lambda m, c, *_: (np.linalg.eigvalsh(c)[::-1] ** 0.5, c),
    ),
    "confidence_radius": (
        lambda g, h, x: g.confidence_radius(0.9),
        lambda m, *_: stats.chi.ppf(0.9, len(m)),
    ),
    "marginal": (
        lambda g, h, x: law(g.marginal([-1, 0])),
        lambda m, c, *_: marginal(m, c, [-1, 0]),
    ),
    "condition": (
        lambda g, h, x: law(g.condition([-1, 1], x[..., :2])),
        lambda m, c, m2, c2, x: condition(m, c, [len(m) - 1, 1], x[:2]),
    ),
    "affine": (
        lambda g, h, x: law(g.affine(projection(g.dim), [1, -2])),
        lambda m, c, *_: _affine(m, c),
    ),
    "convolve": (lambda g, h, x: law(g.convolve(h)), lambda m, c, m2, c2, x: (m + m2, c + c2)),
    "conversions": (
        lambda g, h, x: (law(g.to_moment()), law(g.to_information()), law(g.to_dense())),
        lambda m, c, *_: ((m, c),) * 3,
    ),
    "kl_divergence": (lambda g, h, x: gj.kl_divergence(g, h), lambda *args: kl(*args[:4])),
    "product": (
        lambda g, h, x: fused(g, h, weights=[0.5, 2]),
        lambda m, c, m2, c2, x: product([(m, c), (m2, c2)], [0.5, 2]),
    ),
}


def expected(name, *batches):
    """The oracle, for each member along the first axis."""

    def stacked(members):
        if isinstance(members[0], tuple):
            return tuple(stacked(column) for column in zip(*members, strict=True))
        return np.stack(members)

    members = zip(*map(np.float64, batches), strict=True)
    return stacked([OPERATIONS[name][1](*member) for member in members])
