"""One object of every type that can be stored, beside what it must still mean when it is loaded.

`python -m tests.stored_objects` writes the files of a new type. Those already in `stored/`
are what users of released versions hold, and are never rewritten.
"""

import pathlib

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from scipy import linalg

import gaussjax as gj

FOLDER = pathlib.Path(__file__).with_name("stored")
MEAN, MEANS = np.float32([1, -2]), np.float32([[1, -2], [0, 3], [4, 4]])
MATRIX, COLUMN = np.float32([[2, 1], [1, 3]]), np.float32([[1], [2]])
LOW_RANK = np.diag([1, 2]) + COLUMN * COLUMN.T


def _low_rank():
    return gj.LowRank(diagonal=[1, 2], factor=COLUMN)


def _law(g):
    return g.mean, g.covariance


def _gaussian(build, covariance, mean=MEAN):
    covariance = np.broadcast_to(covariance, (*mean.shape, mean.shape[-1]))
    return lambda: gj.Gaussian(mean, build()), _law, (mean, covariance)


# How to build each, how to read it, and what that gives.
OBJECTS = {
    "dense": _gaussian(lambda: MATRIX, MATRIX, MEANS),
    "isotropic": _gaussian(lambda: gj.Isotropic(4, 2), 4 * np.eye(2)),
    "diagonal": _gaussian(lambda: gj.Diagonal([1, 4]), np.diag([1, 4])),
    "low_rank": _gaussian(_low_rank, LOW_RANK),
    "singular": _gaussian(lambda: gj.Singular.from_factor(COLUMN), COLUMN * COLUMN.T),
    "kronecker": _gaussian(
        lambda: gj.Kronecker(MATRIX, _low_rank()), np.kron(MATRIX, LOW_RANK), MEANS[:2].ravel()
    ),
    "blocks": _gaussian(
        lambda: gj.BlockDiagonal(MATRIX, gj.Isotropic(4, 1)),
        linalg.block_diag(MATRIX, 4),
        MEANS[:, 0],
    ),
    "information": (
        lambda: gj.Gaussian(MEAN, _low_rank()).to_information(),
        _law,
        (MEAN, LOW_RANK),
    ),
    "full_head": (
        lambda: gj.nn.from_outputs([1, -2, 0, np.log(4), 0.5], 2, covariance_type="full"),
        _law,
        (MEAN, [[1, 1], [1, 5]]),
    ),
    "matrix": (lambda: gj.Dense(MATRIX), lambda m: (m.as_array(),), (MATRIX,)),
    "normal": (
        lambda: gj.Normal(MEANS, stddev=[1, 2], event_ndims=1),
        lambda n: (n.mean, n.stddev[0], np.array(n.event_shape)),
        (MEANS, [1, 2], [2]),
    ),
    "tanh": (
        lambda: gj.nn.TanhGaussian(gj.Gaussian(MEAN, MATRIX)),
        lambda t: _law(t.gaussian),
        (MEAN, MATRIX),
    ),
    "linear": (
        lambda: gj.LinearGaussian(COLUMN, None, MATRIX),
        lambda f: _law(f([3])),
        ([3, 6], MATRIX),
    ),
    "potential": (
        lambda: gj.GaussianPotential(MEAN, -MATRIX, 0.5),
        lambda p: (p.eta, p.precision, p.log_scale),
        (MEAN, -MATRIX, 0.5),
    ),
    "mixture": (
        lambda: gj.Mixture(gj.Gaussian(MEANS, MATRIX), weights=[1, 0, 3]),
        lambda m: (m.weights, m.components.mean, m.components.covariance[2]),
        ([0.25, 0, 0.75], MEANS, MATRIX),
    ),
    "moments": (
        lambda: gj.Moments.empty(2).update(MEANS),
        lambda m: (m.count, *_law(m.to_gaussian(ddof=1))),
        (3, MEANS.mean(0), np.cov(MEANS.T)),
    ),
}

# These are stored only by their leaves.
MODELS = {
    "process": (
        lambda: gj.gp.GaussianProcess(
            gj.gp.RBF(2, variance=3) * gj.gp.Periodic(0.5, variance=2, period=4)
            + gj.gp.Matern(3, variance=5, nu=0.5)
            + gj.gp.RationalQuadratic(0.5, variance=7, alpha=2)
            + gj.gp.Linear(variance=0.1)
            + 6,
            1.5,
        ),
        lambda p: (p.mean, p.kernel(1.0, 2.0)),
        (1.5, 6 * np.exp(-1 / 8 - 4) + 5 * np.exp(-1 / 3) + 7 / 4 + 0.2 + 6),
    ),
    "head": (
        lambda: eqx.tree_at(
            lambda head: (head.weight, head.bias),
            gj.nn.GaussianHead(2, 1, key=jnp.zeros(2, jnp.uint32)),
            (jnp.asarray(MATRIX), jnp.asarray(MEAN)),
        ),
        lambda head: _law(head([1, 0])),
        ([3], [[np.exp(-1)]]),
    ),
}

if __name__ == "__main__":
    for name, (build, *_) in (OBJECTS | MODELS).items():
        if not (FOLDER / f"{name}.eqx").exists():
            eqx.tree_serialise_leaves(FOLDER / f"{name}.eqx", build())
            if name in OBJECTS:
                gj.save(FOLDER / f"{name}.npz", build())
