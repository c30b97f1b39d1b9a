"""One call that sets up a whole run from its batch size and length."""

import math
from typing import Any, Literal

from gradtx.base import Scalar, ScalarOrSchedule, Schedule, Transform, checks
from gradtx.combinators.chain import chain
from gradtx.optimizers.adam import adamw
from gradtx.optimizers.clipping import clip_by_global_norm
from gradtx.optimizers.muon import muon
from gradtx.schedules.polynomial import linear_schedule
from gradtx.schedules.warmup import with_warmup
from gradtx.tree import AxesByGlob, AxisSpec, Choice
from gradtx.tree.selection import MATRICES

# The formulas were not tried on shorter runs, and would soon give a decay that erases the weights.
_SHORTEST = 25
_B2 = 0.95
# Small, because the clipped gradient is.
_EPS = 1e-12


def _trapezoid(peak: Scalar, total: int, warmup: int | None, decay: int | None) -> Schedule:
    if warmup is None:
        warmup = max(min(total // 5, total - (decay or 0)), 0)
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
    method: Literal["muon", "adamw"] = "muon",
    learning_rate: checks.Rate | None = None,
    momentum: checks.Decay | None = None,
    weight_decay: ScalarOrSchedule | None = None,
    warmup_steps: checks.Whole | None = None,
    decay_steps: checks.Whole | None = None,
    max_grad_norm: checks.Limit = 1e-3,
    exclude: Choice = None,
    stacked: Choice = None,
    axes: AxesByGlob = None,
) -> Transform:
    """An optimizer for training from scratch, from the batch size `B` and the run's length `T`.

    It is `chain(clip_by_global_norm(...), muon(..., consistent_rms=0.6, adam_b2=0.95))` with:

    | Setting | Default |
    |---|---|
    | `learning_rate` | `min(0.18/√T, 0.001·√B)` at the peak |
    | `momentum` | `min(1 − 1.8/√T, 0.95)` |
    | `weight_decay` | `12/√T`, on the matrices |
    | `warmup_steps` | `T/5`, a straight rise |
    | `decay_steps` | All the rest, a straight fall that reaches 0 at step `T` |

    Under a root, `T` counts as at least 25. The constants come from small networks: start a wide
    one with a lower learning rate, and fine-tune with a far lower one.

    Args:
        batch_size: `B`: the examples, such as images or sequences, of one step over all devices.
        total_steps: `T`.
        method: With "adamw", the matrices take AdamW's steps too, which cost less and do less.
        learning_rate: The peak, or a whole schedule in place of the rise and fall.
        momentum: Muon's `β`, and Adam's `β₁`.
        weight_decay: `λ`, or a schedule for it.
        warmup_steps: The length of the rise.
        decay_steps: The length of the fall. Between the two, the learning rate stays at its peak.
        max_grad_norm: The gradient is first clipped to this norm. The steps do not depend on its
            scale, so the low default only gives every gradient the same say in the momentum.
        exclude: Matrices to treat like vectors: Adam's steps, and no decay.
        stacked: The leaves whose leading axis counts layers or experts.
        axes: `Axes` by glob, for what `find_axes` cannot tell.

    Examples:
        >>> tx = gradtx.large_batch_optimizer(batch_size=8192, total_steps=400, warmup_steps=0)
        >>> round(float(gradtx.metrics(tx.init(jnp.ones((2, 2))))["learning_rate"]), 4)
        0.009
    """
    root = math.sqrt(max(total_steps, _SHORTEST))
    if learning_rate is None:
        learning_rate = min(0.18 / root, 0.001 * math.sqrt(batch_size))
    if callable(learning_rate):
        checks.require(
            warmup_steps is None and decay_steps is None,
            "a schedule has its own warm-up and decay. Leave out warmup_steps and decay_steps.",
        )
        rate = learning_rate
    else:
        peak = checks.non_negative("learning_rate", learning_rate)
        rate = _trapezoid(peak, total_steps, warmup_steps, decay_steps)
    beta = min(1 - 1.8 / root, 0.95) if momentum is None else momentum
    decay = 12 / root if weight_decay is None else weight_decay
    clipping = clip_by_global_norm(max_grad_norm)
    spec = AxisSpec.of(stacked, axes)
    shared: dict[str, Any] = {"eps": _EPS, "weight_decay": decay, "exclude": exclude, "axes": spec}
    if method == "adamw":
        return chain(clipping, adamw(rate, beta, _B2, mask=MATRICES, nesterov=True, **shared))
    return chain(
        clipping, muon(rate, beta=beta, adam_b1=beta, adam_b2=_B2, consistent_rms=0.6, **shared)
    )
