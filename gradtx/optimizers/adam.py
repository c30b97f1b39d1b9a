"""Adam and AdamW."""

from typing import Any, NamedTuple

import jax

from gradtx.base import PyTree, Scalar, Transform, checks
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
from gradtx.optimizers.weight_decay import add_decayed_weights
from gradtx.tree import AxesByGlob, Choice


@declare_state("adam", count="count", mu="moment", nu="square")
class ScaleByAdamState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    mu: PyTree
    nu: PyTree


def first_moment(
    g: jax.Array,
    mu: jax.Array,
    b1: Scalar,
    debias_mu: jax.Array,
    debias_next_mu: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array]:
    """The new `m`, and `m̂`, which is Nesterov's if `debias_next_mu` is given."""
    mu = b1 * mu + (1 - b1) * g
    if debias_next_mu is None:
        return mu, debias_mu * mu
    return mu, b1 * debias_next_mu * mu + (1 - b1) * debias_mu * g


def first_moment_scalars(b1: Scalar, count: jax.Array, nesterov: bool) -> dict[str, jax.Array]:
    """The last arguments of `first_moment` at step `count`."""
    ahead = {"debias_next_mu": debias_factor(b1, increment(count))} if nesterov else {}
    return {"debias_mu": debias_factor(b1, count), **ahead}


def _adam(
    g: jax.Array,
    leaf: Leaf,
    *,
    mu: jax.Array,
    nu: jax.Array,
    b1: Scalar,
    b2: Scalar,
    eps: Scalar,
    eps_root: Scalar,
    debias_mu: jax.Array,
    debias_nu: jax.Array,
    debias_next_mu: jax.Array | None = None,
) -> tuple[jax.Array, Moments]:
    mu, mu_hat = first_moment(g, mu, b1, debias_mu, debias_next_mu)
    nu = b2 * nu + (1 - b2) * abs_square(g)
    return mu_hat / (safe_sqrt(debias_nu * nu + eps_root) + eps), {"mu": mu, "nu": nu}


@checks.checked
def scale_by_adam(
    b1: checks.Decay = 0.9,
    b2: checks.Decay = 0.999,
    eps: checks.NonNegative = 1e-8,
    eps_root: checks.NonNegative = 0.0,
    mu_dtype: checks.StorageDtype = None,
    *,
    nesterov: bool = False,
) -> Transform:
    """`m ← β₁m + (1 − β₁)g`, `v ← β₂v + (1 − β₂)g²`, and the update is `m̂ / (√v̂ + ε)`.

    Here `m̂ = m / (1 − β₁ᵗ)` and `v̂ = v / (1 − β₂ᵗ)`.

    Paper: [Kingma and Ba, 2014](https://arxiv.org/abs/1412.6980).

    Args:
        b1: `β₁`.
        b2: `β₂`.
        eps: `ε`.
        eps_root: Added to `v̂` under the root.
        mu_dtype: How to store `m`; by default in at least float32.
        nesterov: Whether `m̂ = β₁m / (1 − β₁ᵗ⁺¹) + (1 − β₁)g / (1 − β₁ᵗ)` instead, as in NAdam.

    Examples:
        >>> tx = gradtx.scale_by_adam()
        >>> round(float(tx.update(-30.0, tx.init(0.0))[0]), 3)
        -1.0
    """

    def init(leaves: Scope) -> ScaleByAdamState:
        return ScaleByAdamState(zero_count(), leaves.full(0, mu_dtype), leaves.full(0, real=True))

    def begin(state: ScaleByAdamState) -> tuple[ScaleByAdamState, dict[str, Any]]:
        count = increment(state.count)
        scalars = first_moment_scalars(b1, count, nesterov)
        return state._replace(count=count), scalars | {"debias_nu": debias_factor(b2, count)}

    return per_leaf(
        _adam,
        init=init,
        begin=begin,
        constants={"b1": b1, "b2": b2, "eps": above_zero(eps), "eps_root": eps_root},
    )


@checks.checked
def adam(
    learning_rate: checks.Rate,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    mu_dtype: Any = None,
    *,
    nesterov: bool = False,
) -> Transform:
    """Adam: `w ← w − η·m̂ / (√v̂ + ε)`. See `scale_by_adam` for the moments and the arguments.

    Paper: [Kingma and Ba, 2014](https://arxiv.org/abs/1412.6980).

    Examples:
        >>> tx = gradtx.adam(0.5)
        >>> round(float(tx.update(30.0, tx.init(0.0))[0]), 4)
        -0.5
    """
    return optimizer(
        scale_by_adam(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov),
        scale_by_learning_rate(learning_rate),
    )


@checks.checked
def adamw(
    learning_rate: checks.Rate,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    mu_dtype: Any = None,
    weight_decay: checks.Rate = 1e-4,
    mask: Choice = None,
    *,
    nesterov: bool = False,
    exclude: Choice = None,
    stacked: Choice = None,
    axes: AxesByGlob = None,
) -> Transform:
    """Adam with decoupled weight decay: `w ← w − η(m̂ / (√v̂ + ε) + λw)`.

    `mask`, `exclude`, `stacked` and `axes` choose what decays, as in `add_decayed_weights`.
    See `scale_by_adam` for the rest.

    Paper: [Loshchilov and Hutter, 2019](https://arxiv.org/abs/1711.05101).

    Examples:
        >>> tx = gradtx.adamw(0.5, weight_decay=0.1)
        >>> round(float(tx.update(30.0, tx.init(2.0), 2.0)[0]), 4)
        -0.6
    """
    return optimizer(
        scale_by_adam(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov),
        add_decayed_weights(weight_decay, mask, exclude=exclude, stacked=stacked, axes=axes),
        scale_by_learning_rate(learning_rate),
    )
