"""What the trials of a loss and of its outputs share."""

from typing import Any

import jax
import numpy as np

from gradtx.base import PyTree
from gradtx.base.dtypes import is_key, is_low_precision
from gradtx.train.objective import OTHER_SIZE, Inputs, Objective
from gradtx.train.replay import Replay
from gradtx.tree.programs import any_value


def taken(batch: PyTree, examples: np.ndarray | jax.Array) -> PyTree:
    return jax.tree.map(lambda x: x[examples], batch)


def runs_on(objective: Objective, inputs: Inputs, batch: PyTree) -> bool:
    try:
        jax.eval_shape(lambda: objective(inputs, batch))
    except OTHER_SIZE:
        return False
    return True


def steady(objective: Objective) -> Objective:
    """With random numbers that depend on no shape or place."""
    return objective.with_loss(Replay(fix_random_bits=True).of_loss(objective.loss_fn))


def tolerance_of(traced: Any, least_bits: int) -> float:
    """The relative rounding error to allow, which is larger if any float has fewer bits."""

    def is_coarse(x: jax.Array) -> bool:
        return not is_key(x) and is_low_precision(x) and 8 * x.dtype.itemsize < least_bits

    return 2e-2 if any_value(traced, is_coarse) else 1e-4
