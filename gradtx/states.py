"""The classes of the optimizers' states: NamedTuples, for annotations and `isinstance`."""

from gradtx.base import EmptyState
from gradtx.combinators.accumulation import AccumulateState
from gradtx.combinators.bad_steps import SkipCountState, SkipState
from gradtx.combinators.example_count import CountExamplesState
from gradtx.combinators.masks import MaskedState, PartitionState
from gradtx.combinators.scaled_loss import LossScalingState
from gradtx.engine.storage import Quantized
from gradtx.optimizers.adafactor import FactoredState
from gradtx.optimizers.adagrad import ScaleByRssState
from gradtx.optimizers.adam import ScaleByAdamState
from gradtx.optimizers.adascale import AdaScaleState
from gradtx.optimizers.clipping import ClipByGlobalNormState
from gradtx.optimizers.gradient_noise import NoiseState
from gradtx.optimizers.learning_rate import (
    ConstantRateState,
    ScaleByScheduleState,
    ScheduledRateState,
)
from gradtx.optimizers.matrix_rule import BesideState
from gradtx.optimizers.muon import MuonState
from gradtx.optimizers.recipe_steps import LargeBatchState, TracedRecipeState, WhitenedRecipeState
from gradtx.optimizers.rmsprop import ScaleByRmsState
from gradtx.optimizers.sgd import DampenedTraceState, EmaState, LookAheadState, TraceState
from gradtx.optimizers.shampoo import ShampooState
from gradtx.optimizers.step_sizes import EmbeddingScaleState
from gradtx.optimizers.trust_ratio import TrustRatioState
from gradtx.optimizers.whitened_muon import WhitenedMuonState
from gradtx.precision.averaging import AverageWeightsState
from gradtx.precision.loss_scaling import LossScaleState
from gradtx.precision.master_weights import MasterWeightsState
from gradtx.precision.narrowing import EightBitState, NarrowMomentsState

__all__ = [
    "AccumulateState", "AdaScaleState", "AverageWeightsState", "BesideState",
    "ClipByGlobalNormState", "ConstantRateState", "CountExamplesState", "DampenedTraceState",
    "EightBitState", "EmaState", "EmbeddingScaleState", "EmptyState", "FactoredState",
    "LargeBatchState", "LookAheadState", "LossScaleState", "LossScalingState", "MaskedState",
    "MasterWeightsState", "MuonState", "NarrowMomentsState", "NoiseState", "PartitionState",
    "Quantized", "ScaleByAdamState", "ScaleByRmsState", "ScaleByRssState", "ScaleByScheduleState",
    "ScheduledRateState", "ShampooState", "SkipCountState", "SkipState", "TraceState",
    "TracedRecipeState", "TrustRatioState", "WhitenedMuonState", "WhitenedRecipeState",
]  # fmt: skip
