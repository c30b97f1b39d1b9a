"""`optax`, with gradtx's own in place wherever it has one."""

import functools
from typing import TYPE_CHECKING

from gradtx.optax._forward import forwarding

if TYPE_CHECKING:
    from optax import *
    from optax import (
        InjectStatefulHyperparamsState as InjectStatefulHyperparamsState,
        MaskedNode as MaskedNode,
        SnapshotState as SnapshotState,
        WrappedSchedule as WrappedSchedule,
        bias_correction as bias_correction,
        inject_stateful_hyperparams as inject_stateful_hyperparams,
        named_chain as named_chain,
        normalize_by_update_norm as normalize_by_update_norm,
        optimistic_adam as optimistic_adam,
        optimistic_adam_v2 as optimistic_adam_v2,
        optimistic_gradient_descent as optimistic_gradient_descent,
        safe_softmax_cross_entropy as safe_softmax_cross_entropy,
        scale_by_distance_over_gradients as scale_by_distance_over_gradients,
        scale_by_optimistic_gradient as scale_by_optimistic_gradient,
        selective_transform as selective_transform,
        sigmoid_focal_loss as sigmoid_focal_loss,
        snapshot as snapshot,
        squared_error as squared_error,
        tree_map_params as tree_map_params,
        update_infinity_moment as update_infinity_moment,
        update_moment as update_moment,
        update_moment_per_elem_norm as update_moment_per_elem_norm,
        with_extra_args_support as with_extra_args_support,
    )

from gradtx import (
    adafactor as adafactor,
    adagrad as adagrad,
    adam as adam,
    adamw as adamw,
    add_decayed_weights as add_decayed_weights,
    apply_updates as apply_updates,
    chain as chain,
    clip as clip,
    clip_by_global_norm as clip_by_global_norm,
    constant_schedule as constant_schedule,
    cosine_decay_schedule as cosine_decay_schedule,
    cosine_onecycle_schedule as cosine_onecycle_schedule,
    ema as ema,
    exponential_decay as exponential_decay,
    freeze as freeze,
    global_norm as global_norm,
    join_schedules as join_schedules,
    lamb as lamb,
    lars as lars,
    linear_schedule as linear_schedule,
    masked as masked,
    partition as partition,
    piecewise_constant_schedule as piecewise_constant_schedule,
    polynomial_schedule as polynomial_schedule,
    rmsprop as rmsprop,
    scale as scale,
    scale_by_adam as scale_by_adam,
    scale_by_learning_rate as scale_by_learning_rate,
    scale_by_rms as scale_by_rms,
    scale_by_rss as scale_by_rss,
    scale_by_schedule as scale_by_schedule,
    scale_by_trust_ratio as scale_by_trust_ratio,
    sgd as sgd,
    sgdr_schedule as sgdr_schedule,
    trace as trace,
    warmup_constant_schedule as warmup_constant_schedule,
    warmup_cosine_decay_schedule as warmup_cosine_decay_schedule,
)
from gradtx.optax import (
    assignment as assignment,
    contrib as contrib,
    experimental as experimental,
    losses as losses,
    microbatching as microbatching,
    perturbations as perturbations,
    projections as projections,
    schedules as schedules,
    second_order as second_order,
    transforms as transforms,
    tree as tree,
    tree_utils as tree_utils,
)
from gradtx.states import (
    ClipByGlobalNormState as ClipByGlobalNormState,
    EmaState as EmaState,
    FactoredState as FactoredState,
    MaskedState as MaskedState,
    PartitionState as PartitionState,
    ScaleByAdamState as ScaleByAdamState,
    ScaleByRmsState as ScaleByRmsState,
    ScaleByRssState as ScaleByRssState,
    ScaleByScheduleState as ScaleByScheduleState,
    TraceState as TraceState,
)

multi_transform = partition
MultiTransformState = PartitionState
nadam = functools.partial(adam, nesterov=True)
nadamw = functools.partial(adamw, nesterov=True)

__getattr__, __dir__ = forwarding(__name__)
