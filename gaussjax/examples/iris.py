"""Fits Gaussian mixtures to Fisher's irises, without the species, and draws the fit."""

from collections.abc import Sequence

import jax
import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_iris
from sklearn.metrics import adjusted_rand_score
from tqdm import tqdm

import gaussjax as gj

from ._options import new_file, parser_for, positive


def main(arguments: Sequence[str] | None = None) -> None:
    parser = parser_for("iris", __doc__)
    add = parser.add_argument
    add("--most-components", type=positive, default=5, help="the largest K that BIC may choose")
    add("--output", type=new_file, default="iris.png", help="the pairplot of three components")
    options = parser.parse_args(arguments)
    iris, key = load_iris(), jax.random.key(options.seed)
    if options.most_components > len(iris.data):
        parser.error(f"--most-components must be at most {len(iris.data)}, the number of flowers")

    counts = range(1, options.most_components + 1)
    fits = {k: gj.fit_mixture(key, iris.data, k) for k in tqdm(sorted({*counts, 3}), unit="fit")}
    for k in counts:
        note = ", collapsed" if fits[k].collapsed else ""
        print(f"K = {k}: log-likelihood {fits[k].log_likelihood:.3f}, BIC {fits[k].bic:.1f}{note}")
    print(f"BIC chooses K = {min(counts, key=lambda k: (fits[k].collapsed, fits[k].bic))}.")

    mixture = fits[3].mixture
    agreement = adjusted_rand_score(iris.target, np.argmax(mixture.responsibilities(iris.data), -1))
    print(f"Three components match the species with an adjusted Rand index of {agreement:.3f}.")
    figure, species = Figure((9, 9), layout="constrained"), iris.target_names[iris.target]
    gj.plot.pairplot(mixture, iris.data, groups=species, names=iris.feature_names, figure=figure)
    figure.savefig(options.output)
    print(f"Wrote {options.output}")


if __name__ == "__main__":
    main()
