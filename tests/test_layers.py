"""A layer imports only from those before it."""

import ast
import importlib.util
import pathlib

import gaussjax

PACKAGE = pathlib.Path(gaussjax.__file__).parent
LAYERS = [
    ["_linalg"],
    ["_inputs", "_sharding", "_extras"],
    ["_checks", "_batch", "_indices"],
    ["_matrices"],
    ["_distributions"],
    ["_inference"],
    ["regression"],
    ["gp", "kalman", "nn", "diffusion"],
    ["plot", "interop", "_saving"],
    ["__init__"],
    ["examples"],
]
RANKS = {name: rank for rank, names in enumerate(LAYERS) for name in names}


def imported(source, package):
    """The dotted names that a module of this package imports."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def violations(source, path):
    own = path.with_suffix("").parts[1]
    names = [name.split(".") for name in imported(source, ".".join(path.parent.parts))]
    layers = {(*parts, "__init__")[1] for parts in names if parts[0] == "gaussjax"} - {own}
    private = [".".join(parts) for parts in names if parts[:2] == ["jax", "_src"]]
    return private + [name for name in layers if RANKS[name] >= RANKS[own]]


def test_imports_point_one_way():
    for path in PACKAGE.rglob("*.py"):
        assert violations(path.read_text("utf-8"), path.relative_to(PACKAGE.parent)) == [], path


def test_a_wrong_import_is_found():
    path = pathlib.Path("gaussjax/_matrices/dense.py")
    assert violations("from .. import _linalg, nn", path) == ["nn"]
    assert violations("from jax._src import core", path) == ["jax._src.core"]
