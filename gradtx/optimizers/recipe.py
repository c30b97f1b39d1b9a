"""One call that sets up a whole run from its batch size, its length and the model's shapes."""

import math
from collections.abc import Mapping
from typing import Any, get_args

from gradtx.base import Scalar, ScalarOrSchedule, Schedule, Transform, checks
from gradtx.combinators.chain import chain
from gradtx.engine import as_transform
from gradtx.optimizers.clipping import clip_by_global_norm
from gradtx.optimizers.roles import ByRole, Method
from gradtx.schedules.polynomial import linear_schedule
from gradtx.schedules.warmup import with_warmup
from gradtx.tree import AxesByGlob, AxisSpec, Choice, Selection
from gradtx.tree.axes import Kind

# The formulas were not tried on shorter runs, and would soon give a decay that erases the weights.
_SHORTEST = 25
_WARMUP = {"shampoo": 0.02, "muon": 0.1, "adamw": 0.2}


def _trapezoid(
    peak: Scalar, total: int, share: float, warmup: int | None, decay: int | None
) -> Schedule:
    if warmup is None:
        warmup = max(min(int(share * total), total - (decay or 0)), 0)
    decay = max(total - warmup, 0) if decay is None else decay
    checks.require(
        warmup + decay <= total,
        f"warmup_steps={warmup} and decay_steps={decay} do not fit into total_steps={total}.",
    )
    fall = linear_schedule(peak, 0.0, decay, total - warmup - decay)
    return with_warmup(fall, warmup, peak / (warmup + 1))


@checks.checked
def large_batch_optimizer(
    batch_size: checks.Count,
    total_steps: checks.Count,
    *,
    method: Method | None = None,
    tokens_per_example: checks.Count | None = None,
    learning_rate: checks.Rate | None = None,
    learning_rate_factors: Mapping[str, Scalar] | None = None,
    momentum: checks.Decay | None = None,
    weight_decay: ScalarOrSchedule | None = None,
    warmup_steps: checks.Whole | None = None,
    decay_steps: checks.Whole | None = None,
    max_grad_norm: checks.Limit = 1e-3,
    exclude: Choice = None,
    stacked: Choice = None,
    axes: AxesByGlob = None,
) -> Transform:
    """DOC."""
    root = math.sqrt(max(total_steps, _SHORTEST))
    usual = min(0.18 / root, 0.002 * math.sqrt(batch_size))
    if callable(learning_rate):
        checks.require(
            warmup_steps is None and decay_steps is None,
            "a schedule has its own warm-up and decay. Leave out warmup_steps and decay_steps.",
        )
        rates: Any = dict.fromkeys(_WARMUP, learning_rate)
    else:
        peak = checks.non_negative(
            "learning_rate", usual if learning_rate is None else learning_rate
        )
        rates = {
            name: _trapezoid(peak, total_steps, share, warmup_steps, decay_steps)
            for name, share in _WARMUP.items()
        }
    factors = dict.fromkeys(get_args(Kind), 1.0)
    for kind, factor in (learning_rate_factors or {}).items():
        checks.one_of("each key of learning_rate_factors", kind, factors)
        factors[kind] = checks.non_negative("learning_rate_factors", factor)
    spec = AxisSpec.of(stacked, axes)
    by_role = ByRole(
        batch_size,
        tokens_per_example,
        method,
        rates,
        factors,
        min(1 - 1.6 / root, 0.95) if momentum is None else momentum,
        min(2.5 / total_steps, 0.02) / usual
        if weight_decay is None
        else checks.rate("weight_decay", weight_decay),
        Selection.of("exclude", exclude, spec, default=False),
        spec,
    )
    return chain(clip_by_global_norm(max_grad_norm), as_transform(by_role))
