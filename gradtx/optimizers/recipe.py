"""One call that sets up a whole run from its batch size, its length and the model's shapes."""

import math
from collections.abc import Mapping
from typing import Any

from gradtx.base import Scalar, ScalarOrSchedule, Schedule, Transform, checks
from gradtx.combinators.chain import chain
from gradtx.engine import as_transform
from gradtx.optimizers.choice import Method
from gradtx.optimizers.clipping import clip_by_global_norm
from gradtx.optimizers.recipe_steps import ByRole
from gradtx.schedules.polynomial import linear_schedule
from gradtx.schedules.warmup import with_warmup
from gradtx.tree import AxesByGlob, AxisSpec, Choice, Selection

# The formulas were not tried on shorter runs.
_SHORTEST = 25
_WARMUP = {"whitened": 0.03, "shampoo": 0.02, "muon": 0.1, "adamw": 0.2}


def _trapezoid(
    peak: Scalar, total: int, share: float, warmup: int | None, decay: int | None
) -> Schedule:
    if warmup is None:
        warmup = max(min(int(share * total), total - (decay or 0)), 0)
    decay = max(total - warmup, 0) if decay is None else decay
    checks.require(
        warmup + decay <= total,
        f"warmup_steps={warmup} and decay_steps={decay} do not fit into total_steps={total}. "
        "Lower one of them.",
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
    """An optimizer for training from scratch, from the batch size `B` and the run's length `T`.

    | Setting | Default |
    |---|---|
    | `learning_rate` `η` | `min(0.18/√T, 0.002·√B)` at the peak |
    | `momentum` | `min(1 − 1.6/√T, 0.95)` |
    | `weight_decay` | `min(2.5/T, 0.02)`, divided by the default `η` |
    | `warmup_steps` | `0.03T` for whitened Muon, `0.02T` Shampoo, `0.1T` Muon, `0.2T` AdamW |
    | `decay_steps` | The rest of the run. The learning rate falls linearly to 0 at step `T` |

    In `√T`, `T` is at least 25. Each kind of leaf that `find_axes` shows has its own update rule
    and step size. Vectors use Adam, with the step size `η`. Only matrices and the head have weight
    decay. A `"tied"` embedding is updated as a head.

    | `method` | `"matrix"` | `"head"` | `"embedding"` |
    |---|---|---|---|
    | `"whitened"` | Whitened Muon, `14ηsw` | The same, `20ηsw` | The same at RMS 1, `55ηr` |
    | `"shampoo"` | Shampoo, `14ηs` | Adam, `96η/inputs` | Shampoo at RMS ≤ 2, `30ηr` |
    | `"muon"` | Muon, `5ηs` | Adam, `96η/inputs` | Adam, `30ηr` |
    | `"adamw"` | Adam, `64η/inputs` | Adam, `96η/inputs` | Adam, `30ηr` |

    Here `s = √min(1, 4·outputs/inputs)`. `r` is the root mean square (RMS) of the leaf's initial
    values, but at least 0.01. `w` is `(r·√inputs)^¼`, limited to between 0.5 and 1.

    The model's width `d` is the largest `min(inputs, outputs)` of any hidden matrix. With no traced
    loss, the default method is Shampoo if a step has `128·min(d, 1024)` tokens or more, Muon if it
    has `8d` or more, and otherwise AdamW. Shampoo runs with `stronger=True`, and with a block size
    of `4d`, limited to between 256 and 1,024.

    After `dp.init(params, batch=batch)`, the recipe has the traced loss, and three things change:

    - The default is whitened Muon if, at an H100's peak rates, its matrix products would take no
      longer than the gradient's. If they would take under 0.1 ms, they may take 8 times as long.
      Otherwise the default is AdamW. Below 512 tokens a step, Muon replaces whitened Muon.
      Refreshes are spaced to add about 3% to the gradient's cost, but a run has at least 16 of
      them, and they are at least 4 steps apart after the first few.
    - AdamW's step size is `13η/√inputs` for matrices, and `20η/√inputs` for the head.
    - If the model has BatchNorm, the weight decay uses `min(6/T, 0.1)` in its formula.

    Args:
        batch_size: `B`: the examples, such as images or sequences, of one step over all devices.
        total_steps: `T`.
        method: What moves the hidden matrices. The state depends on it, so name it if you may
            resume with another batch size.
        tokens_per_example: How often an example passes each matrix, as its tokens or patches do.
            By default the traced loss shows it. With none, it is `d` if there is an embedding,
            and else 1.
        learning_rate: The peak, or a whole schedule in place of the rise and fall.
        learning_rate_factors: Factors for the steps of some kinds, as in `{"head": 0.5}`.
        momentum: Every `β₁`, which is Nesterov's, and Shampoo's `β₂`. Adam's `β₂` is 0.95.
        weight_decay: `λ`, or a schedule for it. A step takes `ηλ` of each weight.
        warmup_steps: The length of the rise.
        decay_steps: The length of the fall. Between the two, the learning rate stays at its peak.
        max_grad_norm: The gradient is first clipped to this norm. The steps do not depend on its
            scale, so the low default only makes all gradients count equally in the momentum.
        exclude: Matrices to treat like vectors.
        stacked: The leaves whose leading axis counts layers or experts.
        axes: `Axes` by glob. In a loop of your own, pass `find_axes(params, loss_fn, batch)`.

    Examples:
        >>> tx = gradtx.large_batch_optimizer(batch_size=8192, total_steps=400, warmup_steps=0)
        >>> round(float(gradtx.metrics(tx.init(jnp.ones((2, 2))))["learning_rate"]), 4)
        0.009
    """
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
    factors = dict.fromkeys(("matrix", "embedding", "head", "vector"), 1.0)
    if not isinstance(learning_rate_factors, Mapping | None):
        raise TypeError(
            "large_batch_optimizer: learning_rate_factors must be a dict by kind of leaf, such "
            "as dict(head=0.5)."
        )
    for kind, factor in (learning_rate_factors or {}).items():
        checks.one_of("each key of learning_rate_factors", kind, factors)
        factors[kind] = checks.non_negative("learning_rate_factors", factor)
    spec = AxisSpec.of(stacked, axes)
    decays: Any = min(2.5 / total_steps, 0.02) / usual, min(6 / total_steps, 0.1) / usual
    if weight_decay is not None:
        decays = (checks.rate("weight_decay", weight_decay),) * 2
    by_role = ByRole(
        batch_size,
        total_steps,
        tokens_per_example,
        method,
        rates,
        factors,
        min(1 - 1.6 / root, 0.95) if momentum is None else momentum,
        decays,
        Selection.of("exclude", exclude, spec, default=False),
        spec,
    )
    return chain(clip_by_global_norm(max_grad_norm), as_transform(by_role))
