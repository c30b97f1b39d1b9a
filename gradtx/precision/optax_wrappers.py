"""Which of Optax's wrappers are calling `init`. Only this code looks inside Optax's functions.

Master weights and weight averages assume that the update which they return is added to the
parameters as it is. gradtx's own wrappers see to that. Optax's show only on the call stack.
"""

import inspect
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

import optax

_CHAIN = optax.chain(optax.identity()).init.__code__
_NAMED_CHAIN = optax.named_chain().init.__code__

# These add the inner update to the parameters that they gave the inner optimizer, or else keep its
# old state. Any other wrapper, such as `schedule_free` or `lookahead`, is taken to change it.
_APPLY_UPDATES_UNCHANGED = {
    "MultiSteps", "apply_if_finite", "chain", "conditionally_mask", "conditionally_transform",
    "flatten", "inject_hyperparams", "masked", "named_chain", "partition", "process",
    "sam", "split_real_and_imaginary",
}  # fmt: skip


def _optax_frames() -> Iterator[tuple[str, FrameType]]:
    """Optax's frames on the call stack, innermost first, each with its public function's name."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_globals.get("__name__", "").startswith("optax."):
            yield frame.f_code.co_qualname.partition(".")[0], frame


def wrapper_that_changes_updates() -> str | None:
    """The name of an Optax wrapper around this `init` that does not apply its update as it is."""
    return next((name for name, _ in _optax_frames() if name not in _APPLY_UPDATES_UNCHANGED), None)


def is_followed_in_optax_chain() -> bool:
    """Whether this runs inside the `init` of a link of `optax.chain` that is not its last."""
    link: dict[str, Any] = {}
    for _, frame in _optax_frames():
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
    return any(name == "MultiSteps" for name, _ in _optax_frames())
