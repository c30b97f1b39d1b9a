"""Layer-wise rates, as in LARS and LAMB."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradtx.base import checks
from gradtx.base.protocol import Scalar, ScalarOrSchedule, Transform
from gradtx.engine.leaf import Leaf, Moments
from gradtx.engine.rule import per_leaf
from gradtx.optimizers.learning_rate import counting
from gradtx.optimizers.weight_decay import decay
from gradtx.tree.selection import Choice


class TrustRatioState(NamedTuple):
    """`decay` counts steps for a scheduled decay; `ratios` is empty unless they are recorded."""

    decay: Any
    ratios: dict[str, jax.Array]

    def reported(self) -> dict[str, jax.Array]:
        return {f"trust_ratio/{path}".rstrip("/"): ratio for path, ratio in self.ratios.items()}


def _trust_ratio(
    g: jax.Array,
    leaf: Leaf,
    *,
    min_norm: Scalar,
    coefficient: Scalar,
    eps: Scalar,
    min_ratio: Scalar | None,
    max_ratio: Scalar | None,
    weight_decay: Scalar,
) -> tuple[jax.Array, Moments]:
    weight_norm, step_norm = (jnp.maximum(norm, min_norm) for norm in leaf.norms(leaf.param, g))
    if "decayed" in leaf.marks:
        g, _ = decay(g, leaf, weight_decay=weight_decay)
        step_norm = step_norm + weight_decay * weight_norm
    undefined = (weight_norm == 0) | (step_norm == 0)
    ratio = coefficient * weight_norm / jnp.where(undefined, 1, step_norm + eps)
    ratio = jnp.clip(jnp.where(undefined, 1, ratio), min_ratio, max_ratio)
    return ratio * g, {"ratios": ratio}


@checks.names_errors
def scale_by_trust_ratio(
    min_norm: Scalar = 0.0,
    trust_coefficient: Scalar = 1.0,
    eps: Scalar = 0.0,
    *,
    mask: Choice = None,
    exclude: Choice = None,
    stacked: Choice = None,
    min_ratio: Scalar | None = None,
    max_ratio: Scalar | None = None,
    weight_decay: ScalarOrSchedule = 0.0,
    weight_decay_mask: Choice = None,
    record_ratios: bool = False,
) -> Transform:
    """Multiply each layer's update `u` by `c‖w‖ / (‖u‖ + ε)`, or by 1 if either norm is 0.

    Args:
        min_norm: A floor for both norms.
        trust_coefficient: `c`.
        eps: `ε`.
        mask: The leaves to scale; by default all.
        exclude: Leaves not to scale, whatever `mask` says.
        stacked: The leaves whose leading axis counts layers, each with a ratio of its own.
        min_ratio: A lower bound on the ratio, `c` included.
        max_ratio: An upper bound on it.
        weight_decay: `λ` for the LARS paper's form, `c‖w‖ / (‖u‖ + λ‖w‖ + ε) · (u + λw)`.
        weight_decay_mask: Which of the scaled leaves that decay applies to; by default all.
        record_ratios: Whether to keep the last ratios for `metrics`.

    Examples:
        >>> tx = gradtx.scale_by_trust_ratio()
        >>> params = jnp.array([3.0, 4.0])
        >>> tx.update(jnp.array([0.0, 2.0]), tx.init(params), params)[0].tolist()
        [0.0, 5.0]
    """
    low = None if min_ratio is None else checks.non_negative("min_ratio", min_ratio)
    high = None if max_ratio is None else checks.limit("max_ratio", max_ratio)
    if low is not None and high is not None:
        checks.require(low <= high, f"min_ratio={low} exceeds max_ratio={high}.")
    scheduled = counting(checks.rate("weight_decay", weight_decay), "weight_decay")

    def begin(state: TrustRatioState) -> tuple[TrustRatioState, dict[str, Any]]:
        decay_state, scalars = scheduled["begin"](state.decay)
        return state._replace(decay=decay_state), scalars

    return per_leaf(
        _trust_ratio,
        init=lambda leaves: TrustRatioState(scheduled["init"](leaves), {}),
        begin=begin,
        constants={
            "min_norm": checks.non_negative("min_norm", min_norm),
            "coefficient": checks.positive("trust_coefficient", trust_coefficient),
            "eps": checks.non_negative("eps", eps),
            "min_ratio": low,
            "max_ratio": high,
        },
        needs_params=True,
        mask=mask,
        exclude=exclude,
        stacked=stacked,
        marks={"decayed": weight_decay_mask},
        record="ratios" if checks.flag("record_ratios", record_ratios) else None,
    )
