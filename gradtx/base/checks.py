"""Argument checks. Each returns its value as a Python number, or as the JAX array it was.

Traced values pass unchecked, because `optax.inject_hyperparams` builds transforms under `jit`.
"""

import contextlib
import contextvars
import functools
import inspect
import math
from collections.abc import Callable, Collection, Iterator
from types import NoneType
from typing import Annotated, Any, Literal, TypeAliasType, get_args, get_origin

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.base import Scalar, ScalarOrSchedule
from gradtx.base.context import setting
from gradtx.base.dtypes import is_low_precision, widen

_caller: contextvars.ContextVar[str | None] = contextvars.ContextVar("caller", default=None)


@contextlib.contextmanager
def blaming(name: str) -> Iterator[None]:
    """Make checks blame `name`, which the user called, and not the parts that it builds."""
    with setting(_caller, _caller.get() or name):
        yield


def checked[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Check the arguments as their annotations say, and blame `function` for all checks inside."""
    signature = inspect.signature(function)
    wanted = {name: _check_for(each.annotation) for name, each in signature.parameters.items()}

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> R:
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{function.__name__}: {error}") from None
        with blaming(function.__name__):
            for name, value in bound.arguments.items():
                if check := wanted[name]:
                    bound.arguments[name] = check(name, value)
            return function(*bound.args, **bound.kwargs)

    return call


def _check_for(annotation: Any) -> Callable[[str, Any], Any] | None:
    if isinstance(annotation, TypeAliasType):
        return _check_for(annotation.__value__)
    origin, members = get_origin(annotation), get_args(annotation)
    if members[1:] == (NoneType,) and (check := _check_for(members[0])):
        return lambda name, value: None if value is None else check(name, value)
    if origin is Literal:
        return functools.partial(one_of, options=members)
    if origin is Annotated:
        return members[1]
    return flag if annotation is bool else function if origin is Callable else None


def caller() -> str:
    """The name of the public function that is being called."""
    return _caller.get() or "gradtx"


def is_traced(*values: Any) -> bool:
    """Whether any of `values` is unknown until the compiled program runs."""
    return any(isinstance(value, jax.core.Tracer) for value in values)


def require(holds: Any, message: str) -> None:
    """Raise a ValueError unless `holds` is true or traced."""
    if not is_traced(holds) and not holds:
        raise ValueError(f"{caller()}: {message}")


def _scalar(name: str, value: Any, wanted: str, accepts: Callable[[float], bool]) -> Any:
    if isinstance(value, str):
        raise TypeError(
            f"{caller()}: {name}={value!r} is a string. Convert it with float(); "
            "YAML reads 1e-3 as text and 1.0e-3 as a number."
        )
    if isinstance(value, np.ndarray | np.generic) and value.ndim == 0:
        value = value.item()
    is_real = isinstance(value, int | float) or (
        isinstance(value, jax.Array) and value.ndim == 0 and not jnp.iscomplexobj(value)
    )
    if not is_real or isinstance(value, bool):
        raise TypeError(f"{caller()}: {name} must be {wanted}, not {value!r}.")
    if not is_traced(value):
        require(accepts(float(value)), f"{name} must be {wanted}, not {value}.")
    if isinstance(value, int) and abs(value) >= 2**31:
        return float(value)  # a count of tokens, say, which JAX would refuse as an int32
    return widen(value) if isinstance(value, jax.Array) else value


def finite(name: str, value: Any) -> Any:
    return _scalar(name, value, "a finite number", math.isfinite)


def non_negative(name: str, value: Any) -> Any:
    return _scalar(name, value, "a finite number, 0 or more", lambda x: 0 <= x < math.inf)


def positive(name: str, value: Any) -> Any:
    return _scalar(name, value, "a finite number above 0", lambda x: 0 < x < math.inf)


def limit(name: str, value: Any) -> Any:
    """An upper bound, which may be infinite."""
    return _scalar(name, value, "a number above 0", lambda x: x > 0)


def fraction(name: str, value: Any) -> Any:
    return _scalar(name, value, "a number from 0 to 1", lambda x: 0 <= x <= 1)


def decay(name: str, value: Any) -> Any:
    """The decay of a moving average. At 1 the average would never move."""
    if is_low_precision(value):
        raise TypeError(
            f"{caller()}: {name} is a {value.dtype} array, too coarse for a value such as 0.999. "
            "With optax.inject_hyperparams, pass hyperparam_dtype=jnp.float32."
        )
    return _scalar(name, value, "a number from 0 up to, but not including, 1", lambda x: 0 <= x < 1)


def count(name: str, value: Any, minimum: int = 1) -> int:
    """A whole number that shapes the program, and so cannot be traced."""
    if is_traced(value):
        raise TypeError(
            f"{caller()}: {name} cannot be traced. Make it a static argument: "
            "with optax.inject_hyperparams, name it in static_args."
        )
    wanted = f"a whole number, {minimum} or more"
    _scalar(name, value, wanted, lambda x: x >= minimum and x.is_integer())
    return int(value)


def flag(name: str, value: Any) -> bool:
    """A switch. The text "false" would otherwise turn it on."""
    if not isinstance(value, int | np.bool_ | np.integer) or value not in (0, 1):
        raise TypeError(f"{caller()}: {name} must be True or False, not {value!r}.")
    return bool(value)


def one_of(name: str, value: Any, options: Collection[str]) -> Any:
    require(value in options, f"{name} must be {' or '.join(map(repr, options))}, not {value!r}.")
    return value


def function(name: str, value: Any) -> Any:
    if not callable(value):
        raise TypeError(f"{caller()}: {name} must be a function, not {value!r}.")
    return value


def broadcast(name: str, value: Any, check: Callable[[str, Any], Any]) -> Any:
    """A number, or an array of them that is to broadcast against each leaf."""
    if not isinstance(value, np.ndarray | jax.Array) or value.ndim == 0:
        return check(name, value)
    if not is_traced(value):
        for extreme in (np.min, np.max):
            check(name, extreme(np.asarray(value, float)))
    return widen(value) if isinstance(value, jax.Array) else value.astype(float)


def rate(name: str, value: Any) -> Any:
    """A schedule, or one or more non-negative numbers."""

    def check(name: str, value: Any) -> Any:
        wanted = "a schedule or a finite number, 0 or more"
        return _scalar(name, value, wanted, lambda x: 0 <= x < math.inf)

    return value if callable(value) else broadcast(name, value, check)


def storage_dtype(name: str, value: Any) -> np.dtype | None:
    """The dtype in which to store a moment, or None for the default."""
    if value is None:
        return None
    problem = TypeError(f"{caller()}: {name} must be a floating dtype or None, not {value!r}.")
    try:
        dtype = jax.dtypes.canonicalize_dtype(value)
    except TypeError:
        raise problem from None
    if not jnp.issubdtype(dtype, jnp.inexact):
        raise problem
    return dtype


type Finite = Annotated[Scalar, finite]
type NonNegative = Annotated[Scalar, non_negative]
type Positive = Annotated[Scalar, positive]
type Limit = Annotated[Scalar, limit]
type Fraction = Annotated[Scalar, fraction]
type Decay = Annotated[Scalar, decay]
type Rate = Annotated[ScalarOrSchedule, rate]
type Count = Annotated[int, count]
type Whole = Annotated[int, functools.partial(count, minimum=0)]
type StorageDtype = Annotated[Any, storage_dtype]
