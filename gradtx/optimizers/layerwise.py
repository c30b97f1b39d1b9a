"""Optimizers with a rate for each layer."""

from typing import Literal

from gradtx.base import checks
from gradtx.base.protocol import Scalar, ScalarOrSchedule, Transform
from gradtx.combinators.chain import chain
from gradtx.optimizers.adam import scale_by_adam
from gradtx.optimizers.clipping import clip_by_global_norm
from gradtx.optimizers.sgd import descend, optional_momentum
from gradtx.optimizers.trust_ratio import scale_by_trust_ratio
from gradtx.optimizers.weight_decay import add_decayed_weights
from gradtx.precision.master_weights import keep_master_weights
from gradtx.tree.selection import Choice, Selection


@checks.names_errors
def lars(
    learning_rate: ScalarOrSchedule,
    weight_decay: ScalarOrSchedule = 0.0,
    weight_decay_mask: Choice = True,
    trust_coefficient: Scalar = 0.001,
    eps: Scalar = 0.0,
    trust_ratio_mask: Choice = True,
    momentum: Scalar = 0.9,
    nesterov: bool = False,
    *,
    exclude: Choice = None,
    stacked: Choice = None,
    min_ratio: Scalar | None = None,
    max_ratio: Scalar | None = None,
    denominator: Literal["norm_of_sum", "sum_of_norms"] = "norm_of_sum",
    record_ratios: bool = False,
) -> Transform:
    """LARS: `u = g + λw`, `v ← βv + η·c‖w‖ / (D + ε)·u`, `w ← w − v`, layer by layer.

    Args:
        learning_rate: `η`, or a schedule for it.
        weight_decay: `λ`, or a schedule for it.
        weight_decay_mask: The leaves to decay.
        trust_coefficient: `c`.
        eps: `ε`.
        trust_ratio_mask: The leaves that get a ratio.
        momentum: `β`.
        nesterov: Whether the momentum is Nesterov's.
        exclude: Leaves with neither decay nor ratio. They move at the raw rate.
        stacked: The leaves whose leading axis counts layers.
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
    checks.one_of("denominator", denominator, ("norm_of_sum", "sum_of_norms"))
    decayed = Selection.of("weight_decay_mask", weight_decay_mask, default=True)
    scaled = Selection.of("trust_ratio_mask", trust_ratio_mask, default=True)
    # In the paper's form the ratio needs the bare gradient, so it adds the decay itself.
    in_ratio = denominator == "sum_of_norms"
    return chain(
        add_decayed_weights(
            weight_decay,
            decayed.but_not(scaled) if in_ratio else decayed,
            exclude=exclude,
            stacked=stacked,
        ),
        scale_by_trust_ratio(
            trust_coefficient=trust_coefficient,
            eps=eps,
            mask=scaled,
            exclude=exclude,
            stacked=stacked,
            min_ratio=min_ratio,
            max_ratio=max_ratio,
            weight_decay=weight_decay if in_ratio else 0.0,
            weight_decay_mask=decayed,
            record_ratios=record_ratios,
        ),
        descend(learning_rate),
        optional_momentum(momentum, nesterov),
        keep_master_weights(),
    )


@checks.names_errors
def lamb(
    learning_rate: ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-6,
    eps_root: Scalar = 0.0,
    weight_decay: ScalarOrSchedule = 0.0,
    mask: Choice = None,
    *,
    exclude: Choice = None,
    stacked: Choice = None,
    min_ratio: Scalar | None = None,
    max_ratio: Scalar | None = None,
    max_grad_norm: Scalar | None = None,
    record_ratios: bool = False,
) -> Transform:
    """LAMB: `u = m̂ / (√v̂ + ε) + λw`, `w ← w − η·‖w‖/‖u‖·u`, layer by layer.

    Unless the ratio is bounded, each layer moves by exactly `η` times its own norm.

    Args:
        learning_rate: `η`, or a schedule for it.
        b1: The decay of the first moment, as in `scale_by_adam`.
        b2: The decay of the second moment.
        eps: `ε`.
        eps_root: Added to `v̂` under the root.
        weight_decay: `λ`, or a schedule for it.
        mask: The leaves to decay; by default all.
        exclude: Leaves with neither decay nor ratio. They take Adam's step at the raw rate.
        stacked: The leaves whose leading axis counts layers.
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
        clipping = [clip_by_global_norm(checks.limit("max_grad_norm", max_grad_norm))]
    return chain(
        *clipping,
        scale_by_adam(b1, b2, eps, eps_root),
        add_decayed_weights(weight_decay, mask, exclude=exclude, stacked=stacked),
        scale_by_trust_ratio(
            exclude=exclude,
            stacked=stacked,
            min_ratio=min_ratio,
            max_ratio=max_ratio,
            record_ratios=record_ratios,
        ),
        descend(learning_rate),
        keep_master_weights(),
    )
