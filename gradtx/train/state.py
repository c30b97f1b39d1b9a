"""The state of a `data_parallel` run, and where each of its arrays lives."""

from typing import Any, NamedTuple

import jax

from gradtx.base import PyTree
from gradtx.combinators.bad_steps import SkipCountState
from gradtx.precision.loss_scaling import LossScaleState


class TrainState(NamedTuple):
    """Everything that a `data_parallel` run needs in order to continue.

    Attributes:
        step: How many batches have been given to `step`.
        params: The parameters.
        opt_state: The optimizer's state.
        model_state: What the model changes by itself, such as batch statistics, or None.
        key: The run's random key, or None. Each step derives its own from it.
        master: The master weight of each low-precision parameter that is not frozen, or None. It
            is a float32 copy, or under 8 bits a correction.
        skips: The counts of skipped steps.
        loss_scale: The loss scale, which is used only if the loss computes in float16.
    """

    step: jax.Array
    params: PyTree
    opt_state: Any
    model_state: PyTree
    key: Any
    master: PyTree
    skips: SkipCountState
    loss_scale: LossScaleState
