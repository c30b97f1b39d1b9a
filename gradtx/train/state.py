"""The state of a `data_parallel` run, and where each of its arrays lives."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import NamedSharding

from gradtx.base import PyTree
from gradtx.base.dtypes import is_trainable
from gradtx.combinators.bad_steps import SkipCountState
from gradtx.precision.loss_scaling import LossScaleState
from gradtx.sharding.placement import Placement
from gradtx.tree.shards import Split


class TrainState(NamedTuple):
    """Everything that a `data_parallel` run needs in order to continue.

    Attributes:
        step: How many batches have been given to `step`.
        params: The parameters.
        opt_state: The optimizer's state.
        model_state: What the model changes by itself, such as batch statistics, or None.
        key: The run's random key, or None. Each step derives its own from it.
        master: A float32 copy of each low-precision parameter that is not frozen, or None.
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


@dataclasses.dataclass(frozen=True)
class Shardings:
    """The shardings of one run.

    Attributes:
        state: A sharding for each array of the TrainState.
        model_splits: For each leaf of the parameters, how the model's own axes split it.
        shards: For each trained leaf, the sharding in which the optimizer works on it.
        scatter: For each trained leaf, the axis of that sharding that lies on the data axes.
    """

    state: TrainState
    model_splits: Sequence[Split]
    shards: Sequence[NamedSharding]
    scatter: Sequence[int | None]

    @classmethod
    def of(cls, shapes: TrainState, placement: Placement, shard_params: bool) -> "Shardings":
        whole = dataclasses.replace(placement, data_axes=())
        trained = {k: x.shape for k, x in placement.params.arrays().items() if is_trainable(x)}
        state = jax.tree.map(lambda _: whole.sharding(None, ()), shapes)._replace(
            params=(placement if shard_params else whole).of_params(shapes.params),
            opt_state=placement.of_state(shapes.opt_state),
            master=placement.of_params(shapes.master),
        )
        shards = [placement.sharding(keys, shape) for keys, shape in trained.items()]
        return cls(
            state, list(placement.splits.values()), shards, [*map(placement.data_axis, trained)]
        )

    def in_shards(self, trained: list[jax.Array]) -> list[jax.Array]:
        """An array for each trained leaf, split as the optimizer works on it."""
        return jax.lax.with_sharding_constraint(trained, [shard.spec for shard in self.shards])
