"""Lets a module stand in for one of Optax's."""

import importlib
from collections.abc import Callable
from typing import Any


def forwarding(name: str) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """The `__getattr__` and `__dir__` of the module `name`, for all that it does not define.

    Names are looked up on use, so deprecated ones warn only then, and a newer Optax's are there.
    """
    theirs = importlib.import_module(name.removeprefix("gradtx."))

    def names() -> list[str]:
        return [each for each in dir(theirs) if not each.startswith("_")]

    def get(attribute: str) -> Any:
        if attribute == "__all__":
            return getattr(theirs, "__all__", names())
        if attribute.startswith("_") and attribute != "__version__":
            raise AttributeError(f"module {name!r} has no attribute {attribute!r}")
        return getattr(theirs, attribute)

    return get, names
