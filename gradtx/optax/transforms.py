"""`optax.transforms`, with gradtx's own in place wherever it has one."""

from typing import TYPE_CHECKING

from gradtx.optax._forward import forwarding

if TYPE_CHECKING:
    from optax.transforms import *
    from optax.transforms import (
        ConditionFn as ConditionFn,
        MaskedNode as MaskedNode,
        per_example_global_norm_clip as per_example_global_norm_clip,
        per_example_layer_norm_clip as per_example_layer_norm_clip,
        unitwise_clip as unitwise_clip,
        unitwise_norm as unitwise_norm,
    )

from gradtx import (
    add_decayed_weights as add_decayed_weights,
    chain as chain,
    clip as clip,
    clip_by_global_norm as clip_by_global_norm,
    ema as ema,
    freeze as freeze,
    masked as masked,
    partition as partition,
    trace as trace,
)
from gradtx.states import (
    EmaState as EmaState,
    MaskedState as MaskedState,
    PartitionState as PartitionState,
    TraceState as TraceState,
)

__getattr__, __dir__ = forwarding(__name__)
