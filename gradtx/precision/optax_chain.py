"""Who is calling `init`. This is the only code that looks inside Optax's functions."""

import inspect
import traceback
from typing import Any

import optax

_CHAIN = optax.chain(optax.identity()).init.__code__
_NAMED_CHAIN = optax.named_chain().init.__code__


def is_followed_in_optax_chain() -> bool:
    """Whether this runs inside the `init` of a link of `optax.chain` that is not its last."""
    link: dict[str, Any] = {}
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code is _CHAIN:
            # The frame before is the generator that calls each link's `init`.
            if link.get("fn") in frame.f_locals.get("init_fns", ())[:-1]:
                return True
        elif frame.f_code is _NAMED_CHAIN:
            if frame.f_locals.get("name") in dict(frame.f_locals.get("transforms", ())[:-1]):
                return True
        elif frame.f_code in _CHAIN.co_consts:
            link = dict(frame.f_locals)
    return False


def is_inside_multi_steps() -> bool:
    """Whether this runs inside the `init` of `optax.MultiSteps`."""
    frames = traceback.walk_stack(inspect.currentframe())
    return any(frame.f_code is optax.MultiSteps.init.__code__ for frame, _ in frames)
