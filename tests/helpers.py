"""Random inputs, and each form and matrix type built from them."""

import chex
import jax
import jax.numpy as jnp
import numpy as np

import gaussjax as gj

FORMS = ["moment", "information"]
STRUCTURES = ["low_rank", "kronecker", "blocks"]
KINDS = [
    *((form, kind) for form in FORMS for kind in ("isotropic", "diagonal", "dense", "outside")),
    *((form, kind) for form in FORMS for kind in STRUCTURES),
    ("moment", "singular"),
]
KEY = jax.random.key(0)


class Reversed(gj.AbstractMatrix):
    """A type from outside the package: only the abstract methods, and an upper root."""

    inner: gj.Dense

    @property
    def dim(self):
        return self.inner.dim

    @property
    def batch_shape(self):
        return self.inner.batch_shape

    def log_determinant(self):
        return self.inner.log_determinant()

    def apply_root(self, x, *, transpose=False, inverse=False):
        return self.inner.apply_root(x[..., ::-1], transpose=transpose, inverse=inverse)[..., ::-1]


def positive_definite(rng, batch, dim, kind="dense", condition=10.0):
    """Entries that `structured` can turn into a matrix of this kind."""
    values = np.geomspace(1, condition, dim) * rng.uniform(0.2, 0.6, (*batch, 1))
    if kind == "isotropic":
        return values[..., :1, None] * np.eye(dim)
    if kind == "diagonal":
        return rng.permuted(values, axis=-1)[..., None] * np.eye(dim)
    if kind == "low_rank":
        factor = (
            rng.uniform(0.5, 1, (*batch, dim, 1)) * np.where(np.arange(dim) < 3, 1, -1)[:, None]
        )
        return positive_definite(rng, batch, dim, "diagonal", 4) + factor * factor.mT
    if kind == "kronecker":
        a, b = (positive_definite(rng, batch, n, condition=4) for n in _kronecker_sizes(dim))
        return np.einsum("...ij,...kl->...ikjl", a, b).reshape(*batch, dim, dim)
    if kind == "blocks":
        in_first = np.arange(dim) < 2
        same = (in_first[:, None] & in_first) | np.eye(dim, dtype=bool)
        return positive_definite(rng, batch, dim) * same
    rotation = np.linalg.qr(rng.normal(size=(*batch, dim, dim))).Q
    matrix = (rotation * values[..., None, :]) @ rotation.mT
    return (matrix + matrix.mT) / 2


def _kronecker_sizes(dim):
    return (2, dim // 2) if dim % 2 == 0 else (1, dim)


def parameters(rng, batch, dim, kind="dense"):
    """A vector and a matrix, exactly representable in float32."""
    pair = rng.normal(size=(*batch, dim)), positive_definite(rng, batch, dim, kind)
    return tuple(x.astype(np.float32) for x in pair)


def _diagonal(matrix):
    return jnp.diagonal(matrix, axis1=-2, axis2=-1)


def _low_rank(matrix):
    """Rank one, read from the entries off the diagonal, and held in two columns."""
    first = jnp.sqrt(matrix[..., 0, 1] * matrix[..., 0, 2] / matrix[..., 1, 2])[..., None]
    column = jnp.concatenate([first, matrix[..., 0, 1:] / first], -1)
    factor = jnp.stack([0.6 * column, -0.8 * column], -1)
    return gj.LowRank(diagonal=_diagonal(matrix) - column**2, factor=factor)


def _kronecker(matrix):
    size = _kronecker_sizes(matrix.shape[-1])[1]
    return gj.Kronecker(
        matrix[..., ::size, ::size] / matrix[..., :1, :1], matrix[..., :size, :size]
    )


def structured(kind, matrix):
    return {
        "isotropic": lambda: gj.Isotropic(matrix[..., 0, 0], matrix.shape[-1]),
        "diagonal": lambda: gj.Diagonal(_diagonal(matrix)),
        "dense": lambda: matrix,
        "singular": lambda: gj.Singular(matrix),
        "outside": lambda: Reversed(gj.Dense(matrix[..., ::-1, ::-1])),
        "low_rank": lambda: _low_rank(matrix),
        "kronecker": lambda: _kronecker(matrix),
        "blocks": lambda: gj.BlockDiagonal(
            matrix[..., :2, :2], gj.Diagonal(_diagonal(matrix)[..., 2:])
        ),
    }[kind]()


def build(form, kind, vector, matrix):
    cls = gj.Gaussian if form == "moment" else gj.InformationGaussian
    return cls(vector, structured(kind, matrix))


def moments(form, vector, matrix):
    """The mean and covariance in float64."""
    vector, matrix = np.float64(vector), np.float64(matrix)
    if form == "moment":
        return vector, matrix
    covariance = np.linalg.inv(matrix)
    return (covariance @ vector[..., None])[..., 0], covariance


def from_moments(form, mean, covariance):
    if form == "moment":
        return gj.Gaussian(mean, covariance)
    return gj.InformationGaussian.from_mean(mean, np.linalg.inv(np.float64(covariance)).tolist())


def law(g):
    return g.mean, g.covariance


def assert_close(actual, expected, tolerance=2e-5):
    """Equal shapes, no NaN, and errors within `tolerance` of each array's largest entry."""
    if isinstance(actual, tuple):
        for a, e in zip(actual, expected, strict=True):
            assert_close(a, e, tolerance)
        return
    actual, expected = np.asarray(actual), np.asarray(expected)
    chex.assert_equal_shape([actual, expected])
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1.0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale, equal_nan=False)
