"""Objects as one .npz of named arrays, beside a format version and their structure in JSON."""

import dataclasses
import io
import json
import math
import os
import pathlib
import shutil
import tempfile
import zipfile
import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ._batch import assemble
from ._distributions.gaussian import Gaussian
from ._distributions.information import InformationGaussian
from ._distributions.linear import LinearGaussian
from ._distributions.mixture import Mixture
from ._distributions.moments import Moments
from ._distributions.normal import Normal
from ._distributions.potential import GaussianPotential
from ._inputs import is_float_array, is_traced
from ._matrices.block_diagonal import BlockDiagonal
from ._matrices.dense import Dense
from ._matrices.diagonal import Diagonal
from ._matrices.inverse import Inverse
from ._matrices.isotropic import Isotropic
from ._matrices.kronecker import Kronecker
from ._matrices.low_rank import LowRank
from ._matrices.scaled_cholesky import ScaledCholesky
from ._matrices.singular import Singular
from .nn import TanhGaussian

FORMAT_VERSION = 1

# Files hold these names and their fields' names. Changing one needs a new version, and a migration.
TYPES: dict[str, Any] = {
    cls.__name__: cls
    for cls in (
        *(Gaussian, InformationGaussian, Normal, Mixture, TanhGaussian),
        *(LinearGaussian, GaussianPotential, Moments),
        *(Isotropic, Diagonal, Dense, ScaledCholesky, LowRank, Singular),
        *(Kronecker, BlockDiagonal, Inverse),
    )
}

Arrays = dict[str, np.ndarray]


def _describe(node: Any, name: str, arrays: Arrays) -> Any:
    """The structure of a node, whose leaves go into `arrays`."""
    if is_float_array(node):
        # NumPy's format has no bfloat16, and the library computes it in float32.
        arrays[name] = np.asarray(node, np.float32 if node.dtype == jnp.bfloat16 else None)
        return name
    if node is None or isinstance(node, int):
        return node
    if isinstance(node, tuple):
        return [_describe(part, f"{name}.{i}", arrays) for i, part in enumerate(node)]
    if type(node) not in TYPES.values():
        raise TypeError(
            f"{name} is a {type(node).__name__}, which gj.save cannot store. "
            "Use to_dense(), or Equinox's tree_serialise_leaves."
        )
    names = [field.name for field in dataclasses.fields(node)]
    fields = {n: _describe(getattr(node, n), f"{name}.{n}".lstrip("."), arrays) for n in names}
    return {"type": type(node).__name__, **fields}


def save(path: str | os.PathLike[str], obj: Any) -> None:
    """Writes a distribution or a matrix to exactly this path, whole or not at all.

    Its structure, sharing and dtype are kept, and nothing is pickled.
    """
    if type(obj) not in TYPES.values():
        raise TypeError(
            f"obj must be one of gaussjax's distributions or matrices, got {type(obj).__name__}. "
            "Of a fit, save its mixture or posterior. For a model that holds them, use "
            "Equinox's tree_serialise_leaves."
        )
    if is_traced(obj):
        raise ValueError("obj is traced. Save it outside jit, vmap and grad.")
    arrays: dict[str, Any] = {}
    structure = json.dumps(_describe(obj, "", arrays))
    target = pathlib.Path(path).resolve()
    target.parent.stat()
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".gaussjax-") as folder:
        draft = pathlib.Path(folder, target.name)
        with draft.open("wb") as file:
            np.savez(file, gaussjax_format=FORMAT_VERSION, structure=structure, **arrays)
            file.flush()
            os.fsync(file.fileno())
        if target.is_file():
            shutil.copymode(target, draft)
        draft.replace(target)


def _read(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    """One array. Its header is checked first, since NumPy allocates what a header claims."""
    stream = io.BytesIO(content := archive.read(f"{name}.npy"))
    formats = np.lib.format
    is_short = formats.read_magic(stream) == (1, 0)
    shape, _, dtype = (
        formats.read_array_header_1_0 if is_short else formats.read_array_header_2_0
    )(stream)
    claimed, held = math.prod(shape) * dtype.itemsize, len(content) - stream.tell()
    if claimed != held:
        raise ValueError(f"the header of {name} claims {claimed} bytes, but it holds {held}")
    return np.load(io.BytesIO(content), allow_pickle=False).astype(dtype.newbyteorder("="))


def _rebuild(structure: Any, archive: zipfile.ZipFile) -> Any:
    match structure:
        case None | int():
            return structure
        case list():
            return tuple(_rebuild(part, archive) for part in structure)
        case str() if is_float_array(array := _read(archive, structure)):
            return array
        case {"type": name, **fields} if name in TYPES:
            if set(fields) == {field.name for field in dataclasses.fields(TYPES[name])}:
                return assemble(
                    TYPES[name], **{str(n): _rebuild(x, archive) for n, x in fields.items()}
                )
    raise ValueError(f"it holds {str(structure)[:80]}, which is no known type or array of floats")


def _exercise(obj: Any) -> Any:
    """Raises, when it is traced, unless the shapes of the leaves agree."""
    if isinstance(obj, Gaussian | InformationGaussian | Mixture | Normal | TanhGaussian):
        return obj.log_prob(jnp.zeros(obj.event_shape))
    if isinstance(obj, LinearGaussian):
        return _exercise(obj(jnp.zeros(obj.matrix.shape[-1])))
    return obj.is_valid


def load(path: str | os.PathLike[str]) -> Any:
    """Reads what `save` wrote, in this or any earlier release.

    A damaged, foreign or newer file raises `ValueError`, and so does float64 while JAX's
    x64 mode is off.
    """
    with open(path, "rb") as file:
        try:
            archive = zipfile.ZipFile(file)
            if "gaussjax_format.npy" not in archive.namelist():
                raise ValueError("it has no gaussjax_format, so gj.save did not write it")
            if (version := int(_read(archive, "gaussjax_format"))) not in range(
                1, FORMAT_VERSION + 1
            ):
                raise ValueError(
                    f"it has format version {version}, and this release reads up to "
                    f"{FORMAT_VERSION}. Upgrade gaussjax if the file is newer"
                )
            obj = _rebuild(json.loads(_read(archive, "structure").item()), archive)
            jax.eval_shape(_exercise, obj)
        except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError) as error:
            raise ValueError(
                f"Cannot load {path}: it is truncated, damaged or not an .npz ({error})."
            ) from error
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise ValueError(f"Cannot load {path}: {str(error).rstrip('.')}.") from error
    if any(jax.dtypes.canonicalize_dtype(x.dtype) != x.dtype for x in jax.tree.leaves(obj)):
        raise ValueError(
            f"{path} holds float64, which JAX would narrow to float32. "
            'Call jax.config.update("jax_enable_x64", True) first.'
        )
    return jax.tree.map(jnp.asarray, obj)
