"""An evaluation's results over its batches, added up on the host in 64 bits."""

import functools
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.train.cutting.formula import Formula
from gradtx.train.outputs import Reduction, joined_comoments

_WIDE = {jnp.complexfloating: complex, jnp.floating: float, jnp.integer: np.int64, np.bool_: bool}


def _in_64_bits(value: np.ndarray) -> Any:
    dtype = next(wide for kind, wide in _WIDE.items() if jnp.issubdtype(value.dtype, kind))
    return value.astype(dtype)[()]


def _constant(first: Any, other: Any) -> Any:
    """Programs for different batch shapes may round it differently."""
    rounding = 1e-4 if np.issubdtype(first.dtype, np.inexact) else 0
    return first if np.allclose(first, other, rounding, 0, equal_nan=True) else refuse_shapes()


_JOINS: dict[Reduction, Any] = {
    "max": np.maximum,
    "min": np.minimum,
    "first": _constant,
    "comoment": lambda *two: joined_comoments(np.stack(two), functools.partial(np.sum, axis=0)),
}


class Total:
    """One result over the batches so far."""

    def __init__(self) -> None:
        self._value: Any = None
        self._divisor: Any = None

    def add(self, how: Reduction, weight: float, value: np.ndarray) -> None:
        is_float, is_mean = jnp.issubdtype(value.dtype, jnp.inexact), not isinstance(how, str)
        if weight == 0 and is_mean:
            return
        value = _in_64_bits(value)
        if is_float and is_mean:
            value, self._divisor = value * weight, weight + (self._divisor or 0)
        join = _JOINS.get(how, np.add)
        self._value = value if self._value is None else join(self._value, value)

    def result(self) -> Any:
        if self._value is None:
            return np.float64(np.nan)
        return self._value if self._divisor is None else self._value / self._divisor


def refuse_shapes() -> NoReturn:
    raise ValueError(
        "data_parallel: a result of evaluate's function has another shape, formula or constant "
        "for batches of another shape. Pad them to one length, or sum over all axes before you "
        "divide. For the mean over the batches, with weight_fn's weights, pass per_batch=True."
    )


def derived_from(formula: Formula, statistics: list[Any]) -> dict[int, Any]:
    for total, var in zip(statistics, formula.invars, strict=True):
        is_count = jnp.issubdtype(var.aval.dtype, jnp.integer)
        if is_count and np.any(total != total.astype(var.aval.dtype)):
            raise OverflowError(
                f"data_parallel: a count over all of evaluate's batches does not fit "
                f"{var.aval.dtype}, and a result is computed from it. Count in floats."
            )
    return jax.tree.map(_in_64_bits, jax.device_get(formula.compiled(statistics)))
