"""What is known of a number or an array that the loss made without JAX."""

from typing import Any

import jax
import numpy as np

from gradtx.base import checks
from gradtx.base.dtypes import is_key
from gradtx.train.cutting.dependence import Dependence, Doubt


def constant(value: Any, twin: Any, n: int) -> Dependence:
    """From its `value` in a trace of `n` examples, and its `twin` in one of `2n`."""
    # What the loss closes over is the same in both, and may be large.
    if checks.is_traced(value) or is_key(value) or (value is twin and isinstance(value, jax.Array)):
        return Dependence()
    value, twin = np.asarray(value), np.asarray(twin)
    number = (
        0 if not value.any() else None if value.ndim or np.iscomplexobj(value) else float(value)
    )
    if value.shape != twin.shape:
        result = Dependence(number=number)
        return result.doubting(Doubt.BY_PLACE) if _weighs_places(value, twin, n) else result
    if value is twin or np.array_equal(value, twin, equal_nan=True):
        return Dependence(number=number)
    ratios = (power for power in (1, -1) if np.allclose(twin, value * 2.0**power))
    return Dependence(degree=next(ratios, None), number=number)


def _weighs_places(value: np.ndarray, twin: np.ndarray, n: int) -> bool:
    sizes = enumerate(zip(value.shape, twin.shape, strict=False))
    for axis in (axis for axis, (size, larger) in sizes if 0 < size < larger and size % n == 0):
        rows = np.moveaxis(value, axis, 0)
        # The axis may hold each example's tokens in turn, or several copies of the batch.
        forms = rows.reshape(n, -1), rows.reshape(len(rows) // n, n, -1).swapaxes(0, 1)
        if all((form != form[0]).any() for form in forms):
            return True
    return False
