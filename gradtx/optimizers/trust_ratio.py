"""LARS and LAMB, which give each layer a learning rate of its own."""

from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from gradtx.base import Scalar, Transform, checks
from gradtx.combinators.chain import optimizer
from gradtx.engine import Leaf, Moments, declare_state, per_leaf
from gradtx.optimizers.adam import scale_by_adam
from gradtx.optimizers.clipping import clip_by_global_norm
from gradtx.optimizers.learning_rate import counting, scale_by_learning_rate
from gradtx.optimizers.sgd import optional_momentum
from gradtx.optimizers.weight_decay import add_decayed_weights, decay
from gradtx.tree import AxesByGlob, AxisSpec, Choice, Selection


def _ratio_metrics(state: "TrustRatioState") -> dict[str, jax.Array]:
    return {f"trust_ratio/{path}".rstrip("/"): ratio for path, ratio in state.ratios.items()}


@declare_state("trust ratio", decay="inner", ratios="report", metrics=_ratio_metrics)
class TrustRatioState(NamedTuple):
    """`decay` counts steps for a scheduled decay; `ratios` is empty unless they are recorded."""

    decay: Any
    ratios: dict[str, jax.Array]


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


@checks.checked
def scale_by_trust_ratio(
    min_norm: checks.NonNegative = 0.0,
    trust_coefficient: checks.Positive = 1.0,
    eps: checks.NonNegative = 0.0,
    *,
    mask: Choice = None,
    exclude: Choice = None,
    stacked: Choice = None,
    axes: AxesByGlob = None,
    min_ratio: checks.NonNegative | None = None,
    max_ratio: checks.Limit | None = None,
    weight_decay: checks.Rate = 0.0,
    weight_decay_mask: Choice = None,
    record_ratios: bool = False,
) -> Transform:
    """Multiply each layer's update `u` by `c‖w‖ / (‖u‖ + ε)`, or by 1 if either norm is 0.

    Paper: [You et al., 2017](https://arxiv.org/abs/1708.03888).

    Args:
        min_norm: A floor for both norms.
        trust_coefficient: `c`.
        eps: `ε`.
        mask: The leaves to scale; by default all.
        exclude: Leaves not to scale, whatever `mask` says.
        stacked: The leaves whose leading axis counts layers, each with a ratio of its own.
        axes: `Axes` by glob, for layers along other axes, experts and fused matrices.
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
    if min_ratio is not None and max_ratio is not None:
        checks.require(
            min_ratio <= max_ratio, f"min_ratio={min_ratio} exceeds max_ratio={max_ratio}."
        )
    scheduled = counting(weight_decay, "weight_decay")

    def begin(state: TrustRatioState) -> tuple[TrustRatioState, dict[str, Any]]:
        decay_state, scalars = scheduled["begin"](state.decay)
        return state._replace(decay=decay_state), scalars

    return per_leaf(
        _trust_ratio,
        init=lambda leaves: TrustRatioState(scheduled["init"](leaves), {}),
        begin=begin,
        constants={
            "min_norm": min_norm,
            "coefficient": trust_coefficient,
            "eps": eps,
            "min_ratio": min_ratio,
            "max_ratio": max_ratio,
        },
        needs_params=True,
        mask=mask,
        exclude=exclude,
        stacked=stacked,
        axes=axes,
        marks={"decayed": weight_decay_mask},
        record="ratios" if record_ratios else None,
    )


@checks.checked
def lars(
    learning_rate: checks.Rate,
    weight_decay: checks.Rate = 0.0,
    weight_decay_mask: Choice = True,
    trust_coefficient: Scalar = 0.001,
    eps: Scalar = 0.0,
    trust_ratio_mask: Choice = True,
    momentum: checks.Fraction = 0.9,
    nesterov: bool = False,
    *,
    exclude: Choice = None,
    stacked: Choice = None,
    axes: AxesByGlob = None,
    min_ratio: Scalar | None = None,
    max_ratio: Scalar | None = None,
    denominator: Literal["norm_of_sum", "sum_of_norms"] = "norm_of_sum",
    record_ratios: bool = False,
) -> Transform:
    """LARS: `u = g + λw`, `v ← βv + η·c‖w‖ / (D + ε)·u`, `w ← w − v`, layer by layer.

    Paper: [You et al., 2017](https://arxiv.org/abs/1708.03888).

    Args:
        learning_rate: `η`, or a schedule for it.
        weight_decay: `λ`, or a schedule for it.
        weight_decay_mask: The leaves to decay.
        trust_coefficient: `c`.
        eps: `ε`.
        trust_ratio_mask: The leaves that get a ratio.
        momentum: `β`.
        nesterov: Whether the momentum is Nesterov's.
        exclude: Leaves with neither decay nor ratio. They move at the raw learning rate.
        stacked: The leaves whose leading axis counts layers.
        axes: `Axes` by glob, for layers along other axes, experts and fused matrices.
        min_ratio: A lower bound on `c‖w‖ / (D + ε)`.
        max_ratio: An upper bound on it.
        denominator: `D` is `‖g + λw‖`, as in Optax, or `‖g‖ + λ‖w‖`, as in the LARS paper.
        record_ratios: Whether to keep the last ratios for `metrics`.

    Examples:
        >>> tx = gradtx.lars(1.0, trust_coefficient=0.5)
        >>> params = jnp.array([3.0, 4.0])
        >>> tx.update(jnp.array([0.0, 8.0]), tx.init(params), params)[0].tolist()
        [0.0, -2.5]
    """
    spec = AxisSpec.of(stacked, axes)
    decayed = Selection.of("weight_decay_mask", weight_decay_mask, spec, default=True)
    scaled = Selection.of("trust_ratio_mask", trust_ratio_mask, spec, default=True)
    # In the paper's form the ratio needs the bare gradient, so it adds the decay itself.
    in_ratio = denominator == "sum_of_norms"
    return optimizer(
        add_decayed_weights(
            weight_decay,
            decayed.but_not(scaled) if in_ratio else decayed,
            exclude=exclude,
            axes=spec,
        ),
        scale_by_trust_ratio(
            trust_coefficient=trust_coefficient,
            eps=eps,
            mask=scaled,
            exclude=exclude,
            axes=spec,
            min_ratio=min_ratio,
            max_ratio=max_ratio,
            weight_decay=weight_decay if in_ratio else 0.0,
            weight_decay_mask=decayed,
            record_ratios=record_ratios,
        ),
        scale_by_learning_rate(learning_rate),
        optional_momentum(momentum, nesterov),
    )


@checks.checked
def lamb(
    learning_rate: checks.Rate,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-6,
    eps_root: Scalar = 0.0,
    weight_decay: checks.Rate = 0.0,
    mask: Choice = None,
    *,
    exclude: Choice = None,
    stacked: Choice = None,
    axes: AxesByGlob = None,
    min_ratio: Scalar | None = None,
    max_ratio: Scalar | None = None,
    max_grad_norm: checks.Limit | None = None,
    record_ratios: bool = False,
) -> Transform:
    """LAMB: `u = m̂ / (√v̂ + ε) + λw`, `w ← w − η·‖w‖/‖u‖·u`, layer by layer.

    Unless the ratio is bounded, each layer moves by exactly `η` times its own norm.

    Paper: [You et al., 2020](https://arxiv.org/abs/1904.00962).

    Args:
        learning_rate: `η`, or a schedule for it.
        b1: The decay of the first moment, as in `scale_by_adam`.
        b2: The decay of the second moment.
        eps: `ε`.
        eps_root: Added to `v̂` under the root.
        weight_decay: `λ`, or a schedule for it.
        mask: The leaves to decay; by default all.
        exclude: Leaves with neither decay nor ratio. They take Adam's step at the raw learning
            rate.
        stacked: The leaves whose leading axis counts layers.
        axes: `Axes` by glob, for layers along other axes, experts and fused matrices.
        min_ratio: A lower bound on `‖w‖/‖u‖`.
        max_ratio: An upper bound on it.
        max_grad_norm: If given, first clip the gradient to this global norm.
        record_ratios: Whether to keep the last ratios for `metrics`.

    Examples:
        >>> tx = gradtx.lamb(0.1)
        >>> params = jnp.array([3.0, 4.0])
        >>> updates, _ = tx.update(jnp.ones(2), tx.init(params), params)
        >>> round(float(gradtx.global_norm(updates)), 4)
        0.5
    """
    clipping = []
    if max_grad_norm is not None:
        clipping = [clip_by_global_norm(max_grad_norm)]
    return optimizer(
        *clipping,
        scale_by_adam(b1, b2, eps, eps_root),
        add_decayed_weights(weight_decay, mask, exclude=exclude, stacked=stacked, axes=axes),
        scale_by_trust_ratio(
            exclude=exclude,
            stacked=stacked,
            axes=axes,
            min_ratio=min_ratio,
            max_ratio=max_ratio,
            record_ratios=record_ratios,
        ),
        scale_by_learning_rate(learning_rate),
    )
