"""JAX optimizers for large-batch, data-parallel training."""

from gradtx import plot
from gradtx.combinators.accumulation import accumulate
from gradtx.combinators.applying import apply_updates
from gradtx.combinators.chaining import chain, freeze
from gradtx.combinators.counting import count_examples
from gradtx.combinators.masking import masked, partition
from gradtx.combinators.narrowing import narrow_moments
from gradtx.combinators.skipping import skip_nonfinite
from gradtx.core.leaf import Leaf
from gradtx.core.norms import global_norm
from gradtx.core.paths import leaf_paths
from gradtx.core.rule import per_leaf
from gradtx.core.selection import vectors
from gradtx.instruments.curvature import max_stable_learning_rate, sharpness
from gradtx.instruments.growth import grow_by_noise, grow_by_schedule
from gradtx.instruments.layers import layer_report
from gradtx.instruments.metrics import metrics
from gradtx.instruments.noise import gradient_noise
from gradtx.instruments.rescaling import rescale
from gradtx.instruments.surroundings import keskar_sharpness, loss_slice
from gradtx.optimizers.adaptive import adagrad, adam, adamw, rmsprop
from gradtx.optimizers.descent import adascale, nesterov, sgd
from gradtx.optimizers.layerwise import lamb, lars
from gradtx.optimizers.orthogonal import muon
from gradtx.optimizers.recipe import large_batch_optimizer
from gradtx.parallel.adoption import adopt_state
from gradtx.parallel.batches import growing_minibatches, minibatches
from gradtx.parallel.checkpoints import restore, save
from gradtx.parallel.gradients import value_and_grad
from gradtx.parallel.loss_scaling import LossScaling
from gradtx.parallel.replication import replicate, split_batch, unreplicate
from gradtx.parallel.sharded_optimizer import shard_optimizer, state_specs
from gradtx.parallel.train_state import TrainState
from gradtx.parallel.trainer import DataParallel, data_parallel
from gradtx.schedules.cosine import cosine_decay_schedule, warmup_cosine_decay_schedule
from gradtx.schedules.cyclic import cosine_onecycle_schedule, cyclic_schedule, sgdr_schedule
from gradtx.schedules.exponential import (
    exponential_decay,
    piecewise_constant_schedule,
    step_decay_schedule,
)
from gradtx.schedules.joining import join_schedules, warmup_constant_schedule, with_warmup
from gradtx.schedules.polynomial import (
    constant_schedule,
    inverse_power_schedule,
    linear_schedule,
    polynomial_schedule,
)
from gradtx.transforms.adagrad import scale_by_rss
from gradtx.transforms.adam import scale_by_adam
from gradtx.transforms.adascale import scale_by_adascale
from gradtx.transforms.clipping import clip, clip_by_global_norm
from gradtx.transforms.look_ahead import nesterov_weights
from gradtx.transforms.master_weights import keep_master_weights
from gradtx.transforms.momentum import ema, trace
from gradtx.transforms.noise import GradientNoise, track_noise
from gradtx.transforms.orthogonalising import orthogonalise
from gradtx.transforms.rms import scale_by_rms
from gradtx.transforms.scaling import scale, scale_by_learning_rate, scale_by_schedule
from gradtx.transforms.trust_ratio import scale_by_trust_ratio
from gradtx.transforms.weight_decay import add_decayed_weights

__all__ = [
    "DataParallel",
    "GradientNoise",
    "Leaf",
    "LossScaling",
    "TrainState",
    "accumulate",
    "adagrad",
    "adam",
    "adamw",
    "adascale",
    "add_decayed_weights",
    "adopt_state",
    "apply_updates",
    "chain",
    "clip",
    "clip_by_global_norm",
    "constant_schedule",
    "cosine_decay_schedule",
    "cosine_onecycle_schedule",
    "count_examples",
    "cyclic_schedule",
    "data_parallel",
    "ema",
    "exponential_decay",
    "freeze",
    "global_norm",
    "gradient_noise",
    "grow_by_noise",
    "grow_by_schedule",
    "growing_minibatches",
    "inverse_power_schedule",
    "join_schedules",
    "keep_master_weights",
    "keskar_sharpness",
    "lamb",
    "large_batch_optimizer",
    "lars",
    "layer_report",
    "leaf_paths",
    "linear_schedule",
    "loss_slice",
    "masked",
    "max_stable_learning_rate",
    "metrics",
    "minibatches",
    "muon",
    "narrow_moments",
    "nesterov",
    "nesterov_weights",
    "orthogonalise",
    "partition",
    "per_leaf",
    "piecewise_constant_schedule",
    "plot",
    "polynomial_schedule",
    "replicate",
    "rescale",
    "restore",
    "rmsprop",
    "save",
    "scale",
    "scale_by_adam",
    "scale_by_adascale",
    "scale_by_learning_rate",
    "scale_by_rms",
    "scale_by_rss",
    "scale_by_schedule",
    "scale_by_trust_ratio",
    "sgd",
    "sgdr_schedule",
    "shard_optimizer",
    "sharpness",
    "skip_nonfinite",
    "split_batch",
    "state_specs",
    "step_decay_schedule",
    "trace",
    "track_noise",
    "unreplicate",
    "value_and_grad",
    "vectors",
    "warmup_constant_schedule",
    "warmup_cosine_decay_schedule",
    "with_warmup",
]
