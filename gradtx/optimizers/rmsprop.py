"""RMSProp."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradtx.base import PyTree, Scalar, Transform, checks
from gradtx.base.dtypes import is_low_precision
from gradtx.base.numerics import (
    above_zero,
    abs_square,
    debias_factor,
    increment,
    safe_sqrt,
    zero_count,
)
from gradtx.combinators.chain import optimizer
from gradtx.engine import Leaf, Moments, Scope, declare_state, per_leaf
from gradtx.optimizers.learning_rate import scale_by_learning_rate
from gradtx.optimizers.sgd import optional_momentum


@declare_state("rmsprop", count="count", mu="moment", nu="square")
class ScaleByRmsState(NamedTuple):
    """`count` is None without bias correction, and `mu` is None unless centered."""

    count: Any = None
    mu: PyTree = None
    nu: PyTree = None


def _rmsprop(
    g: jax.Array,
    leaf: Leaf,
    *,
    nu: jax.Array,
    mu: jax.Array | None = None,
    decay: Scalar,
    debias: Scalar = 1,
    resolution: float = 0,
    eps: Scalar,
    eps_in_sqrt: bool,
) -> tuple[jax.Array, Moments]:
    moments = {"nu": decay * nu + (1 - decay) * abs_square(g)}
    spread = debias * moments["nu"]
    if mu is not None:
        moments["mu"] = decay * mu + (1 - decay) * g
        # Under a steady gradient, this difference is all rounding error, and may be negative.
        least = resolution * spread if resolution else 0
        spread = jnp.maximum(spread - abs_square(debias * moments["mu"]), least)
    root = safe_sqrt(spread + eps) if eps_in_sqrt else safe_sqrt(spread) + eps
    return g / root, moments


@checks.checked
def scale_by_rms(
    decay: checks.Decay = 0.9,
    eps: checks.NonNegative = 1e-8,
    initial_scale: checks.NonNegative = 0.0,
    eps_in_sqrt: bool = True,
    bias_correction: bool = False,
    *,
    centered: bool = False,
) -> Transform:
    """`v ← βv + (1 − β)g²`, and the update is `g / √(v + ε)`.

    Paper: [Graves, 2013, for the centered form](https://arxiv.org/abs/1308.0850).

    Args:
        decay: `β`.
        eps: `ε`.
        initial_scale: Where `v` starts.
        eps_in_sqrt: If False, the update is `g / (√v + ε)`, as in PyTorch.
        bias_correction: Whether to divide the averages by `1 − βᵗ`.
        centered: Whether to subtract the square of the gradient's moving average from `v`.

    Examples:
        >>> tx = gradtx.scale_by_rms(decay=0.75, eps=0.0)
        >>> float(tx.update(3.0, tx.init(0.0))[0])
        2.0
    """

    def init(leaves: Scope) -> ScaleByRmsState:
        # 8 bits cannot resolve the difference of the centered form's two moments.
        return ScaleByRmsState(
            count=zero_count() if bias_correction else None,
            mu=leaves.full(0, quantize=False) if centered else None,
            nu=leaves.full(initial_scale, real=True, quantize=not centered),
        )

    def begin(state: ScaleByRmsState) -> tuple[ScaleByRmsState, dict[str, Any]]:
        if state.count is not None and not bias_correction:
            raise TypeError("rmsprop: this state has a count. Build it as ScaleByRmsState(nu=...).")
        is_coarse = centered and any(map(is_low_precision, jax.tree.leaves(state.nu)))
        options = {"resolution": 2**-7} if is_coarse else {}
        if not bias_correction:
            return state, options
        count = increment(state.count)
        return state._replace(count=count), options | {"debias": debias_factor(decay, count)}

    return per_leaf(
        _rmsprop,
        init=init,
        begin=begin,
        constants={"decay": decay, "eps": above_zero(eps), "eps_in_sqrt": eps_in_sqrt},
    )


@checks.checked
def rmsprop(
    learning_rate: checks.Rate,
    decay: Scalar = 0.9,
    eps: Scalar = 1e-8,
    initial_scale: Scalar = 0.0,
    eps_in_sqrt: bool = True,
    centered: bool = False,
    momentum: checks.Fraction | None = None,
    nesterov: bool = False,
    bias_correction: bool = False,
) -> Transform:
    """RMSProp: `v ← βv + (1 − β)g²`, `w ← w − ηg / √(v + ε)`.

    `momentum` and `nesterov` add a `trace` after the learning rate. See `scale_by_rms` for the
    rest.

    Paper: [Graves, 2013, for the centered form](https://arxiv.org/abs/1308.0850).

    Examples:
        >>> tx = gradtx.rmsprop(0.5, decay=0.75)
        >>> round(float(tx.update(30.0, tx.init(0.0))[0]), 4)
        -1.0
    """
    return optimizer(
        scale_by_rms(decay, eps, initial_scale, eps_in_sqrt, bias_correction, centered=centered),
        scale_by_learning_rate(learning_rate),
        optional_momentum(momentum, nesterov),
    )
