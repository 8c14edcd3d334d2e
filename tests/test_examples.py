import math
import pathlib
import re

import matplotlib.image
import numpy as np
import pytest

import gaussjax as gj
from gaussjax.examples import diffusion, iris, vae

from .helpers import assert_close, parameters
from .operations import update

pytestmark = pytest.mark.usefixtures("default_promotion")
ROOT = pathlib.Path(__file__).parents[1]
# What a model of independent pixels scores on the same held-out digits.
INDEPENDENT_PIXELS = -207.1


@pytest.mark.parametrize(
    "options",
    [[], ["--covariance-type", "full"], ["--covariance-type", "low_rank"], ["--free-bits", "3"]],
    ids=str,
)
@pytest.mark.sampled(every=4)
def test_vae_learns(options, tmp_path, capsys):
    picture = tmp_path / "digits.png"
    vae.main(["--epochs", "8", "--draws", "50", *options, "--output", str(picture)])
    elbo, _, kl, tight = map(float, re.findall(r"-?\d+\.\d\d\b", capsys.readouterr().out)[:4])
    assert INDEPENDENT_PIXELS + 30 < elbo < tight < 0
    assert (kl > 0.9 * 3 * 20) == ("--free-bits" in options)
    assert matplotlib.image.imread(picture).std() > 0.1


@pytest.mark.slow
def test_diffusion_beats_the_best_linear_denoiser(tmp_path, capsys):
    picture = tmp_path / "digits.png"
    diffusion.main(["--epochs", "300", "--steps", "50", "--output", str(picture)])
    found = re.findall(r"loss (\S+), bound (\S+) bits", capsys.readouterr().out)
    (network, network_bits), (linear, linear_bits) = (map(float, pair) for pair in found)
    assert 0 < network < linear
    assert 0 < max(network_bits, linear_bits) < math.log2(diffusion.LEVELS)
    assert matplotlib.image.imread(picture).std() > 0.1


@pytest.mark.slow
def test_iris_finds_the_species(tmp_path, capsys):
    picture = tmp_path / "iris.png"
    iris.main(["--most-components", "3", "--output", str(picture)])
    printed = capsys.readouterr().out
    assert "K = 3: log-likelihood -180.18" in printed
    assert "BIC chooses K = 2" in printed
    assert "Rand index of 0.904" in printed
    assert matplotlib.image.imread(picture).std() > 0.1


def test_the_linear_denoiser_is_the_conditional_mean():
    mean, covariance = parameters(np.random.default_rng(0), (), 3)
    x, alpha_bar = np.float32([1, -1, 2]), float(diffusion.PROCESS.alpha_bar(300))
    matrix, offset = (1 - alpha_bar) ** 0.5 * np.eye(3), alpha_bar**0.5 * mean
    oracle = update(np.zeros(3), np.eye(3), matrix, offset, alpha_bar * covariance, x)[0]
    denoiser = diffusion.LinearDenoiser(gj.Gaussian(mean, covariance))
    assert_close(denoiser(x[None], np.array([300]))[0], oracle)


@pytest.mark.parametrize("arguments", [["--epochs", "0"], ["--output", "missing/folder/a.png"]])
def test_vae_refuses_bad_options_before_training(arguments, capsys):
    with pytest.raises(SystemExit):
        vae.main(arguments)
    assert arguments[0] in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
@pytest.mark.sampled(every=5)
def test_code_in_the_docs_runs(page):
    exec("\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S)), {})
