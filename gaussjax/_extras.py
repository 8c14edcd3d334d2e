"""Libraries that only some features need, imported when one is used."""

import importlib
from typing import Any


def require(module: str, feature: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{feature} needs {error.name}. Install it with: pip install 'gaussjax[{extra}]'",
            name=error.name,
        ) from error
