"""The packages that only some features need, and the frameworks that gradtx never imports."""

import importlib
import sys
from types import ModuleType
from typing import Any


def import_extra(module: str, extra: str) -> ModuleType:
    """Import `module`, or say which of gradtx's extras installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f'This part of gradtx needs {module}. In the checkout, run: pip install ".[{extra}]"',
            name=error.name,
        ) from error


def is_instance(node: Any, module: str, *names: str) -> bool:
    """`isinstance` for a framework's classes. If it was never imported, nothing is one of them."""
    loaded = sys.modules.get(module)
    return loaded is not None and any(isinstance(node, getattr(loaded, n, ())) for n in names)


def is_optax_probe(params: Any) -> bool:
    """Whether `params` is the stand-in with which `optax.tree_map_params` finds moments."""
    return type(params).__name__ == "_ParamsPlaceholder"
