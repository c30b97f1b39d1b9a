"""Single equations of a jaxpr: their bodies, their effects and the user's line behind them."""

import functools
import sysconfig
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

type Program = Jaxpr | ClosedJaxpr

PRODUCTS = ("dot_general", "conv_general_dilated", "ragged_dot_general")
_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    str(Path(jax.__file__).parent.parent),
    str(Path(__file__).parent.parent),
)


def primitives(names: str) -> frozenset[str]:
    """A set of primitives, from their names with spaces between."""
    return frozenset(names.split())


def bodies_of(eqn: JaxprEqn) -> list[Program]:
    """The programs inside an equation."""
    leaves = jax.tree.leaves(list(eqn.params.values()))
    return [leaf for leaf in leaves if isinstance(leaf, Jaxpr | ClosedJaxpr)]


def with_nested(eqn: JaxprEqn) -> Iterator[JaxprEqn]:
    """An equation and all those in its bodies, at any depth."""
    yield eqn
    for body in bodies_of(eqn):
        for inner in body.eqns:
            yield from with_nested(inner)


def shape_of(aval: Any) -> tuple[int, ...]:
    """A type that is no array, such as a token, has the shape of a scalar."""
    return getattr(aval, "shape", ())


@functools.cache
def _axis_effect() -> Any:
    """The type of effect by which JAX records a collective's axis. It has no public name."""
    (effect,) = jax.make_jaxpr(lambda: jax.lax.axis_index("i"), axis_env=[("i", 1)])().effects
    return type(effect)


def named_axes(program: Program | JaxprEqn) -> set[Any]:
    """The mapped axes over which it has collectives."""
    effects: Any = program.effects
    return {effect.name for effect in effects if isinstance(effect, _axis_effect())}


def has_side_effects(eqn: JaxprEqn) -> bool:
    """Whether it prints, calls the host, or reads or writes a Ref."""
    return any(not isinstance(effect, _axis_effect()) for effect in eqn.effects)


def is_library(file_name: str | None) -> bool:
    return file_name is None or file_name.startswith(_LIBRARIES)


def user_line(calls: Any) -> str:
    """The innermost line outside the installed packages, as `train.py:41`."""
    frames = calls.frames if calls else ()
    own = (frame for frame in frames if not is_library(frame.file_name))
    return next((f"{frame.file_name}:{frame.line_num}" for frame in own), "the loss")


def last_user_line(error: BaseException) -> str:
    """The same for the place where an error was raised."""
    frames = [x for x in traceback.extract_tb(error.__traceback__) if not is_library(x.filename)]
    return f"{frames[-1].filename}:{frames[-1].lineno}" if frames else "the loss"


def has_product(eqn: JaxprEqn) -> bool:
    return any(inner.primitive.name in PRODUCTS for inner in with_nested(eqn))
