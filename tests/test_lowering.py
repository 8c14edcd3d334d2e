"""What the compiled programs hold. None of this needs a GPU."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import gaussjax as gj
from gaussjax._linalg.tuning import CPU

from .helpers import FORMS, KEY, STRUCTURES, assert_close, build, moments, parameters
from .operations import OPERATIONS, expected


def for_cuda(function, *arguments):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


def flaws(text):
    products = re.findall(r"stablehlo\.dot_general.*", text)
    return re.findall("callback", text) + [p for p in products if "[HIGHEST, HIGHEST]" not in p]


@pytest.mark.parametrize(
    ("form", "kind", "members", "dim"),
    [
        *((form, "dense", *size) for form in FORMS for size in [(70, 3), (70, 12), (1, 320)]),
        ("moment", "diagonal", 2, 12),
        ("moment", "singular", 2, 12),
        *((form, kind, 2, 12) for form in FORMS for kind in STRUCTURES),
    ],
)
@pytest.mark.sampled(every=8)
def test_cuda_has_no_callback_and_no_reduced_precision(form, kind, members, dim):
    head = gj.nn.GaussianHead(dim, 4, covariance_type="full", key=KEY)

    def total(vector, matrix, x):
        g = build(form, kind, vector, matrix)
        results = [operation(g, g, vector) for operation, _ in OPERATIONS.values()]
        results += [g.log_prob(x), g.sample_and_log_prob(KEY, 5), gj.Gaussian.fit(x[:, 0]), head(x)]
        return sum(abs(leaf).sum() for leaf in jax.tree.leaves(results))

    held = parameters(np.random.default_rng(0), (members,), dim, kind)
    text = for_cuda(jax.value_and_grad(total, (0, 1, 2)), *held, jnp.ones((5 * dim, 1, dim)))
    assert "dot_general" in text
    assert not flaws(text)


@pytest.mark.slow
@pytest.mark.usefixtures("default_promotion")
def test_the_models_on_cuda_have_no_flaws_either():
    def results(matrix, x):
        g, f = gj.Gaussian(x[0], matrix), gj.LinearGaussian(matrix, None, matrix)
        process = gj.gp.GaussianProcess(gj.gp.RBF() + gj.gp.Linear())
        return (
            [gj.fit_mixture(KEY, x, 3, covariance_type=kind) for kind in ("full", "diagonal")],
            gj.fit_mixture(KEY, x, 3, mask=x > 0).mixture.log_prob(x),
            gj.gibbs(KEY, g, 5, blocks=[slice(12)], lower=0),
            gj.regression.fit(x, x[:, 0], noise_variance=1).predict(x),
            [
                process.condition(x, x[:, 0], noise_variance=1, inducing=z)(x)
                for z in (None, x[:20])
            ],
            [gj.kalman.smooth(g, f, f, x, parallel=parallel) for parallel in (False, True)],
            gj.laplace(g.log_prob, x[1]),
        )

    assert not flaws(for_cuda(results, jnp.eye(12), jnp.ones((300, 12))))


def test_the_search_for_flaws_finds_them():
    assert flaws(for_cuda(lambda a: a @ a, jnp.eye(3)))
    with gj.runtime_checks():
        assert flaws(jax.jit(gj.Dense).lower(jnp.eye(3)).as_text())


@pytest.mark.parametrize("form", FORMS)
def test_a_built_gaussian_is_never_factorised_again(form):
    def use(g, x):
        return g.log_prob(x), g.sample(KEY), g.whiten(x), g.entropy(), g.mean, g.log_mgf(x)

    held = parameters(np.random.default_rng(1), (), CPU.always_swept_dim + 1)
    assert "potrf" in jax.jit(gj.Dense).lower(held[1]).as_text()
    text = jax.jit(use).lower(build(form, "dense", *held), held[0]).as_text()
    assert not re.search("potrf|geqrf|getrf", text)


def test_export_with_a_symbolic_batch():
    def score(mean, covariance):
        return gj.Gaussian(mean, covariance).log_prob(mean + 1)

    shapes = [jax.export.symbolic_shape("n, 3")[0]]
    types = [jax.ShapeDtypeStruct((*shapes, *core), jnp.float32) for core in [(3,), (3, 3)]]
    held = parameters(np.random.default_rng(2), (5,), 3)
    exported = jax.export.export(jax.jit(score))(*types)
    assert_close(exported.call(*held), expected("log_prob", *held, *held, held[0] + 1))


@pytest.mark.parametrize("dim", [3, 12])
@pytest.mark.parametrize("how", ["automatic", "shard_map"])
def test_sharded_batch(how, dim):
    mesh = jax.make_mesh((2,), ("members",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])
    spec, held = PartitionSpec("members"), parameters(np.random.default_rng(3), (200,), dim)

    def score(mean, covariance):
        return gj.Gaussian(mean, covariance).log_prob([1] * dim)

    if how == "shard_map":
        score = jax.shard_map(score, mesh=mesh, in_specs=spec, out_specs=spec)
    result = jax.jit(score)(*jax.device_put(held, NamedSharding(mesh, spec)))
    oracle = expected("log_prob", *moments("moment", *held), *held, np.ones((200, dim)))
    assert_close(result, oracle)
