"""JAX optimizers for large-batch, data-parallel training."""

from gradtx import plot, states
from gradtx.checkpoint.api import Checkpoint, list_checkpoints, restore, save, wait_for_saves
from gradtx.checkpoint.preemption import preempted
from gradtx.combinators.accumulation import accumulate
from gradtx.combinators.bad_steps import skip_nonfinite
from gradtx.combinators.chain import chain, freeze
from gradtx.combinators.example_count import count_examples
from gradtx.combinators.masks import masked, partition
from gradtx.combinators.scaled_loss import scale_loss, with_loss_scaling
from gradtx.data import growing_minibatches, minibatches
from gradtx.diagnostics.batch_growth import grow_by_noise, grow_by_schedule
from gradtx.diagnostics.curvature import max_stable_learning_rate, sharpness
from gradtx.diagnostics.layer_report import layer_report
from gradtx.diagnostics.loss_landscape import keskar_sharpness, loss_slice
from gradtx.diagnostics.noise_scale import gradient_noise
from gradtx.diagnostics.scaling_rules import rescale
from gradtx.engine import Leaf, declare_state, per_leaf
from gradtx.jaxprs.marking import per_example
from gradtx.migration.adoption import adopt_state
from gradtx.optimizers.adafactor import adafactor
from gradtx.optimizers.adagrad import adagrad, scale_by_rss
from gradtx.optimizers.adam import adam, adamw, scale_by_adam
from gradtx.optimizers.adascale import adascale, scale_by_adascale
from gradtx.optimizers.clipping import clip, clip_by_global_norm
from gradtx.optimizers.find_axes import find_axes
from gradtx.optimizers.gradient_noise import GradientNoise, track_noise
from gradtx.optimizers.layer_factors import scale_by_layer
from gradtx.optimizers.learning_rate import scale, scale_by_learning_rate, scale_by_schedule
from gradtx.optimizers.matrix_rule import Blocks, per_matrix
from gradtx.optimizers.metrics import metrics
from gradtx.optimizers.muon import muon
from gradtx.optimizers.newton_schulz import orthogonalise
from gradtx.optimizers.recipe import large_batch_optimizer
from gradtx.optimizers.rmsprop import rmsprop, scale_by_rms
from gradtx.optimizers.sgd import ema, nesterov, nesterov_weights, sgd, trace
from gradtx.optimizers.shampoo import scale_by_shampoo, shampoo
from gradtx.optimizers.trust_ratio import lamb, lars, scale_by_trust_ratio
from gradtx.optimizers.weight_decay import add_decayed_weights
from gradtx.optimizers.whitened_muon import scale_by_whitened_muon
from gradtx.precision.averaging import average_weights, averaged_params
from gradtx.precision.loss_scaling import LossScaling
from gradtx.precision.master_weights import keep_master_weights
from gradtx.precision.narrowing import narrow_moments
from gradtx.schedules.cosine import cosine_decay_schedule, warmup_cosine_decay_schedule
from gradtx.schedules.cyclic import cosine_onecycle_schedule, cyclic_schedule, sgdr_schedule
from gradtx.schedules.exponential import (
    exponential_decay,
    piecewise_constant_schedule,
    step_decay_schedule,
)
from gradtx.schedules.polynomial import (
    constant_schedule,
    inverse_power_schedule,
    linear_schedule,
    polynomial_schedule,
)
from gradtx.schedules.warmup import join_schedules, warmup_constant_schedule, with_warmup
from gradtx.sharding.compile_only import compile_only_devices
from gradtx.sharding.topology import hybrid_mesh
from gradtx.sharding.zero import shard_optimizer, state_specs
from gradtx.train.data_parallel import data_parallel
from gradtx.train.microbatched import microbatched
from gradtx.train.plan import Plan
from gradtx.train.pmap import replicate, split_batch, unreplicate
from gradtx.train.state import TrainState
from gradtx.train.trainer import DataParallel
from gradtx.train.value_and_grad import value_and_grad
from gradtx.train.whitening import refresh_whitening
from gradtx.tree import Axes
from gradtx.tree.matrices import Matrix
from gradtx.tree.norms import global_norm
from gradtx.tree.paths import leaf_paths
from gradtx.tree.selection import vectors
from gradtx.tree.updates import apply_updates

__version__ = "0.3.0"

__all__ = [
    "Axes",
    "Blocks",
    "Checkpoint",
    "DataParallel",
    "GradientNoise",
    "Leaf",
    "LossScaling",
    "Matrix",
    "Plan",
    "TrainState",
    "accumulate",
    "adafactor",
    "adagrad",
    "adam",
    "adamw",
    "adascale",
    "add_decayed_weights",
    "adopt_state",
    "apply_updates",
    "average_weights",
    "averaged_params",
    "chain",
    "clip",
    "clip_by_global_norm",
    "compile_only_devices",
    "constant_schedule",
    "cosine_decay_schedule",
    "cosine_onecycle_schedule",
    "count_examples",
    "cyclic_schedule",
    "data_parallel",
    "declare_state",
    "ema",
    "exponential_decay",
    "find_axes",
    "freeze",
    "global_norm",
    "gradient_noise",
    "grow_by_noise",
    "grow_by_schedule",
    "growing_minibatches",
    "hybrid_mesh",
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
    "list_checkpoints",
    "loss_slice",
    "masked",
    "max_stable_learning_rate",
    "metrics",
    "microbatched",
    "minibatches",
    "muon",
    "narrow_moments",
    "nesterov",
    "nesterov_weights",
    "orthogonalise",
    "partition",
    "per_example",
    "per_leaf",
    "per_matrix",
    "piecewise_constant_schedule",
    "plot",
    "polynomial_schedule",
    "preempted",
    "refresh_whitening",
    "replicate",
    "rescale",
    "restore",
    "rmsprop",
    "save",
    "scale",
    "scale_by_adam",
    "scale_by_adascale",
    "scale_by_layer",
    "scale_by_learning_rate",
    "scale_by_rms",
    "scale_by_rss",
    "scale_by_schedule",
    "scale_by_shampoo",
    "scale_by_trust_ratio",
    "scale_by_whitened_muon",
    "scale_loss",
    "sgd",
    "sgdr_schedule",
    "shampoo",
    "shard_optimizer",
    "sharpness",
    "skip_nonfinite",
    "split_batch",
    "state_specs",
    "states",
    "step_decay_schedule",
    "trace",
    "track_noise",
    "unreplicate",
    "value_and_grad",
    "vectors",
    "wait_for_saves",
    "warmup_constant_schedule",
    "warmup_cosine_decay_schedule",
    "with_loss_scaling",
    "with_warmup",
]
