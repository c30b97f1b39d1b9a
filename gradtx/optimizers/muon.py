"""Muon: orthogonalised steps for matrices, and Adam for the rest."""

from typing import Any, NamedTuple

import jax

from gradtx.base import PyTree, Scalar, ScalarOrSchedule, Transform, checks
from gradtx.base.numerics import increment, zero_count
from gradtx.combinators.chain import chain, optimizer
from gradtx.combinators.masks import Partition
from gradtx.engine import Leaf, Moments, Scope, as_stage, as_transform, declare_state, per_leaf
from gradtx.engine.leaf_step import LeafRule
from gradtx.optimizers.adam import first_moment, first_moment_scalars, scale_by_adam
from gradtx.optimizers.learning_rate import scale_by_learning_rate
from gradtx.optimizers.newton_schulz import STANDARD, Preconditioning, matrix_axes, orthogonalise
from gradtx.optimizers.weight_decay import add_decayed_weights
from gradtx.tree import AxesByGlob, AxisSpec, Choice, Selection
from gradtx.tree.selection import MATRICES


@declare_state("muon", count="count", mu="moment")
class MuonState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    mu: PyTree


def _momentum(
    g: jax.Array, leaf: Leaf, *, mu: jax.Array, **scalars: Any
) -> tuple[jax.Array, Moments]:
    mu, mu_hat = first_moment(g, mu, **scalars)
    return mu_hat, {"mu": mu}


def muon_momentum(
    beta: Scalar, mu_dtype: Any, nesterov: bool, rule: LeafRule = _momentum, axes: Any = None
) -> Transform:
    """Adam's `m̂`, without its second moment."""

    def begin(state: MuonState) -> tuple[MuonState, dict[str, Any]]:
        count = increment(state.count)
        return state._replace(count=count), first_moment_scalars(beta, count, nesterov)

    return per_leaf(
        rule,
        init=lambda leaves: MuonState(zero_count(), leaves.full(0, mu_dtype)),
        begin=begin,
        constants={"b1": beta},
        axes=axes,
    )


def matrix_optimizer(
    label: str,
    for_matrices: list[Transform],
    for_others: list[Transform],
    learning_rate: ScalarOrSchedule,
    adam_learning_rate: ScalarOrSchedule | None,
    exclude: Choice,
    spec: AxisSpec,
) -> Transform:
    """One chain for the matrices that are not excluded, under `label`, and one for the rest."""
    # With one learning rate, `metrics` has one "learning_rate", as for any other optimizer.
    for_all = [scale_by_learning_rate(learning_rate)]
    if adam_learning_rate is not None:
        for_matrices = [*for_matrices, for_all.pop()]
        for_others = [*for_others, scale_by_learning_rate(adam_learning_rate)]
    excluded = Selection.of("exclude", exclude, spec, default=False)
    matrices = Selection("axes", MATRICES, spec).but_not(excluded)

    def labels(scope: Scope) -> dict[int, str]:
        chosen = scope.chosen(matrices).active
        return dict.fromkeys(scope.active, "adam") | dict.fromkeys(chosen, label)

    groups = {label: for_matrices, "adam": for_others}
    stages: Any = {name: as_stage(name, chain(*parts)) for name, parts in groups.items()}
    return optimizer(as_transform(Partition(stages, labels)), *for_all)


@checks.checked
def muon(
    learning_rate: checks.Rate,
    ns_coeffs: Any = STANDARD,
    ns_steps: int = 5,
    beta: checks.Decay = 0.95,
    eps: Scalar = 1e-8,
    weight_decay: checks.Rate = 0.0,
    weight_decay_mask: Choice = None,
    mu_dtype: checks.StorageDtype = None,
    *,
    nesterov: bool = True,
    adaptive: bool = False,
    preconditioning: Preconditioning = "frobenius",
    adam_b1: checks.Decay = 0.9,
    adam_b2: checks.Decay = 0.999,
    adam_eps_root: checks.NonNegative = 0.0,
    adam_weight_decay: checks.Rate = 0.0,
    adam_learning_rate: checks.Rate | None = None,
    muon_weight_dimension_numbers: Any = None,
    consistent_rms: Scalar | None = None,
    exclude: Choice = None,
    stacked: Choice = None,
    axes: AxesByGlob = None,
) -> Transform:
    """Muon: `W ← W − η(orthogonalise(m̂) + λW)` for matrices and kernels, and AdamW for the rest.

    `m̂` is Adam's first moment. See `orthogonalise` for the arguments that are not listed here.

    Sources: [Jordan et al., 2024](https://kellerjordan.github.io/posts/muon/) and
    [Liu et al., 2025](https://arxiv.org/abs/2502.16982).

    Args:
        learning_rate: `η`, or a schedule for it.
        beta: The decay of the matrices' momentum.
        eps: `ε`, for Adam too.
        weight_decay: `λ` for the matrices, or a schedule for it.
        weight_decay_mask: The matrices to decay; by default all.
        mu_dtype: How to store the first moments; by default in at least float32.
        nesterov: Whether the momentum is Nesterov's, for Adam too.
        adam_b1: Adam's `β₁`.
        adam_b2: Adam's `β₂`.
        adam_eps_root: Added under Adam's root.
        adam_weight_decay: `λ` for the leaves that Adam moves.
        adam_learning_rate: Their learning rate; by default `η`.
        muon_weight_dimension_numbers: As `orthogonalise`'s `weight_dimension_numbers`.
        exclude: Matrices to leave to Adam, as is usual for large embeddings.
        stacked: The leaves whose leading axis counts layers or experts.
        axes: `Axes` by glob, for what `find_axes` cannot tell.

    Examples:
        >>> tx, params = gradtx.muon(0.1), {"kernel": jnp.eye(2), "bias": jnp.ones(2)}
        >>> updates, _ = tx.update(params, tx.init(params), params)
        >>> round(float(updates["kernel"][0, 0]), 2)
        -0.11
    """
    spec = matrix_axes(stacked, axes, muon_weight_dimension_numbers)
    for_matrices = [
        muon_momentum(beta, mu_dtype, nesterov),
        orthogonalise(
            ns_coeffs,
            ns_steps,
            eps,
            adaptive=adaptive,
            preconditioning=preconditioning,
            consistent_rms=consistent_rms,
            axes=spec,
        ),
        add_decayed_weights(weight_decay, weight_decay_mask, axes=spec),
    ]
    for_others = [
        scale_by_adam(adam_b1, adam_b2, eps, adam_eps_root, mu_dtype, nesterov=nesterov),
        add_decayed_weights(adam_weight_decay),
    ]
    rates = learning_rate, adam_learning_rate
    return matrix_optimizer("muon", for_matrices, for_others, *rates, exclude, spec)
