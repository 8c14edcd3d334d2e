"""Random state-space models, and their exact answers from the dense joint in float64."""

import dataclasses

import numpy as np
from scipy import linalg, stats

import gaussjax as gj

from .helpers import positive_definite


@dataclasses.dataclass
class StateSpace:
    """The noises are given by factors; one with fewer columns than rows is `Singular`."""

    mean: np.ndarray
    spread: np.ndarray
    f: np.ndarray
    control: np.ndarray
    q: np.ndarray
    h: np.ndarray
    bias: np.ndarray
    r: np.ndarray
    y: np.ndarray
    mask: np.ndarray

    def arguments(self):
        def noise(factor):
            if factor.shape[-1] < factor.shape[-2]:
                return gj.Singular.from_factor(factor)
            return factor @ factor.mT

        return (
            gj.Gaussian(self.mean, noise(self.spread)),
            gj.LinearGaussian(self.f, self.control, noise(self.q)),
            gj.LinearGaussian(self.h, self.bias, noise(self.r)),
            self.y,
        )

    def joint(self):
        """The means of all states and of all outputs, and their loadings on standard noise."""
        length = len(self.y)
        f, q = (np.broadcast_to(x, (length - 1, *x.shape[-2:])) for x in (self.f, self.q))
        h, r = (np.broadcast_to(x, (length, *x.shape[-2:])) for x in (self.h, self.r))
        control = np.broadcast_to(self.control, (length - 1, len(self.mean)))
        sources = linalg.block_diag(self.spread, *q, *r).astype(float)
        shocks, errors = np.split(sources, [length * len(self.mean)])
        shocks = shocks.reshape(length, len(self.mean), -1)
        means, loadings = [np.float64(self.mean)], [shocks[0]]
        for t in range(length - 1):
            means.append(f[t] @ means[-1] + control[t])
            loadings.append(f[t] @ loadings[-1] + shocks[t + 1])
        means, loadings = np.array(means), np.array(loadings)
        outputs = (h @ means[..., None])[..., 0] + self.bias
        return (means, loadings), (outputs, h @ loadings + errors.reshape(*self.y.shape, -1))

    def given(self, count):
        """`joint` given the first `count` rows of y, and their log-likelihood."""
        states, outputs = self.joint()
        seen = self.mask & (np.arange(len(self.y)) < count)[:, None]
        rows, gap = outputs[1][seen], (self.y - outputs[0])[seen]
        inverse = np.linalg.pinv(rows)
        left = np.eye(rows.shape[1]) - inverse @ rows
        laws = [(mean + load @ (inverse @ gap), load @ left) for mean, load in (states, outputs)]
        evidence = stats.multivariate_normal.logpdf(gap, cov=rows @ rows.T) if seen.any() else 0.0
        return *laws, evidence

    def smoothed(self):
        states, _, evidence = self.given(len(self.y))
        return *moments(states), evidence

    def filtered(self):
        laws = [moments(self.given(t + 1)[0]) for t in range(len(self.y))]
        parts = (np.array([law[i][t] for t, law in enumerate(laws)]) for i in (0, 1))
        return *parts, self.given(len(self.y))[2]


def moments(law):
    return law[0], law[1] @ law[1].mT


def random_model(length, dim, outputs, *, varying=True, gaps=True, ranks=(None,) * 3, dtype="f4"):
    """`ranks` are those of the initial state and the two noises."""
    rng = np.random.default_rng(length + dim)
    steps, times = ((length - 1,), (length,)) if varying else ((), ())

    def factor(batch, size, rank):
        return np.linalg.cholesky(positive_definite(rng, batch, size))[..., :rank]

    mask = rng.random((length, outputs)) < (0.7 if gaps else 2)
    mask[1:2] = not gaps
    arrays = [
        rng.normal(size=dim),
        factor((), dim, ranks[0]),
        0.9 * np.linalg.qr(rng.normal(size=(*steps, dim, dim))).Q,
        rng.normal(size=(*steps, dim)),
        factor(steps, dim, ranks[1]),
        rng.normal(size=(*times, outputs, dim)),
        rng.normal(size=(*times, outputs)),
        factor(times, outputs, ranks[2]),
        np.where(mask, 3 * rng.normal(size=mask.shape), np.nan),
    ]
    return StateSpace(*(x.astype(dtype) for x in arrays), mask)
