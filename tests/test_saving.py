import io
import json
import os
import pickle
import zipfile

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gaussjax as gj
from gaussjax._saving import TYPES

from .helpers import Reversed, assert_close
from .stored_objects import FOLDER, MODELS, OBJECTS


@pytest.mark.parametrize("name", OBJECTS)
def test_released_files_load_and_survive_a_round_trip(name, tmp_path):
    _, read, expected = OBJECTS[name]
    loaded = gj.load(FOLDER / f"{name}.npz")
    assert_close(read(loaded), expected)
    gj.save(tmp_path / "again", loaded)
    blank = jax.tree.map(jnp.zeros_like, loaded)
    checkpoint = eqx.tree_deserialise_leaves(FOLDER / f"{name}.eqx", blank)
    for copy in (gj.load(tmp_path / "again"), pickle.loads(pickle.dumps(loaded)), checkpoint):
        chex.assert_trees_all_equal(copy, loaded, strict=True)


@pytest.mark.sampled(every=8)
@pytest.mark.parametrize("name", OBJECTS | MODELS)
def test_released_checkpoints_fit_what_is_built_today(name):
    build, read, expected = (OBJECTS | MODELS)[name]
    blank = jax.tree.map(jnp.zeros_like, build())
    assert_close(read(eqx.tree_deserialise_leaves(FOLDER / f"{name}.eqx", blank)), expected)


def test_every_type_has_a_released_file():
    text = "".join(np.load(path)["structure"].item() for path in FOLDER.glob("*.npz"))
    assert [name for name in TYPES if f'"{name}"' not in text] == []


def test_sharing_is_kept_and_shown():
    shown = repr(gj.load(FOLDER / "dense.npz"))
    assert shown == "Gaussian(mean=f32[3,2], covariance=Dense(packed=f32[1,2,2]))"


def test_float64_is_never_narrowed(tmp_path):
    with jax.enable_x64():
        gj.save(tmp_path / "g.npz", gj.Gaussian(np.array([1 + 1e-12]), np.eye(1)))
        assert gj.load(tmp_path / "g.npz").mean.item() == 1 + 1e-12
        assert gj.load(FOLDER / "dense.npz").dtype == np.float32
    with pytest.raises(ValueError, match="jax_enable_x64"):
        gj.load(tmp_path / "g.npz")


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    path = tmp_path / "g.npz"
    gj.save(path, gj.Gaussian.standard(2))

    def full_disk(_):
        raise OSError("No space left")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        gj.save(path, gj.Gaussian.standard(3))
    with pytest.raises(TypeError, match="matrix is a Reversed"):
        gj.save(path, gj.Gaussian([0], Reversed(gj.Dense([[1]]))))
    assert gj.load(path).dim == 2
    assert list(tmp_path.iterdir()) == [path]


def rewritten(path, write=np.savez, **changes):
    arrays = {**np.load(FOLDER / "dense.npz"), **changes}
    write(path, **{name: x for name, x in arrays.items() if x is not None})
    return path


def test_a_compressed_or_byte_swapped_copy_loads(tmp_path):
    original = gj.load(FOLDER / "dense.npz")
    swapped = np.asfortranarray(original.vector, ">f4")
    copy = gj.load(rewritten(tmp_path / "g.npz", np.savez_compressed, vector=swapped))
    chex.assert_trees_all_equal(copy, original, strict=True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"gaussjax_format": 2}, "version 2.*Upgrade"),
        ({"gaussjax_format": None}, "did not write"),
        ({"vector": None}, "vector"),
        ({"vector": np.zeros((3, 2), int)}, "floats"),
        ({"vector": np.zeros((3, 5), "f4")}, "Cannot load"),
        ({"vector": np.array([{}])}, "Cannot load"),
        ({"structure": json.dumps({"type": "os.system"})}, "no known type"),
        ({"structure": "[" * 100_000}, "Cannot load"),
    ],
)
def test_foreign_and_newer_files(changes, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        gj.load(rewritten(tmp_path / "g.npz", **changes))


def test_a_header_that_claims_too_much(tmp_path):
    path, header = rewritten(tmp_path / "g.npz", vector=None), io.BytesIO()
    claim = {"descr": "<f4", "fortran_order": False, "shape": (10**12, 2)}
    np.lib.format.write_array_header_1_0(header, claim)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("vector.npy", header.getvalue() + bytes(24))
    with pytest.raises(ValueError, match="claims 8000000000000 bytes, but it holds 24"):
        gj.load(path)


def test_damage_is_refused_or_harmless(tmp_path):
    path, content = tmp_path / "g.npz", (FOLDER / "dense.npz").read_bytes()
    original, refused = gj.load(FOLDER / "dense.npz"), 0
    for i in range(len(content)):
        path.write_bytes(content[:i])
        with pytest.raises(ValueError, match="truncated"):
            gj.load(path)
        path.write_bytes(content[:i] + bytes([content[i] ^ 0x55]) + content[i + 1 :])
        try:
            chex.assert_trees_all_equal(gj.load(path), original)
        except ValueError:
            refused += 1
    assert refused > len(content) / 2
