"""The state of a `data_parallel` run."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradtx.base import PyTree, Transform
from gradtx.base.dtypes import is_low_precision, widen_tree
from gradtx.base.numerics import zero_count
from gradtx.combinators.bad_steps import SkipCountState, no_skips
from gradtx.engine import Scope
from gradtx.precision.loss_scaling import LossScaleState, LossScaling
from gradtx.precision.master_weights import first_masters
from gradtx.precision.narrowing import storages
from gradtx.train.frozen import unfrozen_scope
from gradtx.tree import FlatTree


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


def first_state(
    tx: Transform, loss_scaling: LossScaling, params: PyTree, model_state: PyTree, key: Any
) -> TrainState:
    # Copies, so that donating the state leaves the caller's arrays alive.
    params, model_state, key = jax.tree.map(_strong_copy, (params, model_state, key))
    opt_state = tx.init(widen_tree(params))
    trained = Scope.of_params(params)
    if any(map(is_low_precision, trained.params.values())):
        trained = unfrozen_scope(tx, params, opt_state, {})
    master = FlatTree(first_masters(trained, storages(opt_state)))
    frozen = set(trained.params) - set(trained.active)
    # In place of None, flax.serialization still reads the copy that a frozen leaf once had.
    holes = {trained.tree.keys[i]: None for i in frozen if is_low_precision(trained.params[i])}
    return TrainState(
        step=zero_count(),
        params=params,
        opt_state=opt_state,
        model_state=model_state,
        key=key,
        master=master.replace(holes),
        skips=no_skips(),
        loss_scale=loss_scaling.first_state(),
    )


def _strong_copy(leaf: jax.Array) -> jax.Array:
    """A weakly typed leaf would change type on the first step, and so compile a second one."""
    return jnp.array(leaf, leaf.dtype) if jax.typeof(leaf).weak_type else jnp.copy(leaf)
