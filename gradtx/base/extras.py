"""Importing the packages that only some features need."""

import importlib
from types import ModuleType


def import_extra(module: str, extra: str) -> ModuleType:
    """Import `module`, or say which of gradtx's extras installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f'This part of gradtx needs {module}. In the checkout, run: pip install ".[{extra}]"',
            name=error.name,
        ) from error
