"""Muon: orthogonalised steps for matrices, and Adam for the rest."""

from typing import Any

from gradtx.base import checks
from gradtx.base.protocol import PyTree, Scalar, ScalarOrSchedule, Transform
from gradtx.combinators.chain import chain
from gradtx.combinators.masks import partition
from gradtx.engine.scope import Scope
from gradtx.optimizers.adam import scale_by_adam
from gradtx.optimizers.newton_schulz import (
    STANDARD,
    MatrixChoice,
    Preconditioning,
    muon_momentum,
    orthogonalise,
)
from gradtx.optimizers.sgd import descend
from gradtx.optimizers.weight_decay import add_decayed_weights
from gradtx.precision.master_weights import keep_master_weights
from gradtx.tree.selection import Choice, Selection


def _by_kind_of_leaf(
    for_matrices: Transform, for_others: Transform, matrices: MatrixChoice, exclude: Choice
) -> Transform:
    """One transform for the matrices that `exclude` does not choose, and one for the rest."""
    excluded = Selection.of("exclude", exclude, default=False)

    def labels(params: PyTree) -> PyTree:
        scope = Scope.of_params(params)
        found = matrices.among(scope, excluded)
        return scope.tree_of({i: "muon" if i in found else "adam" for i in scope.active})

    return partition({"muon": for_matrices, "adam": for_others}, labels)


@checks.names_errors
def muon(
    learning_rate: ScalarOrSchedule,
    ns_coeffs: Any = STANDARD,
    ns_steps: int = 5,
    beta: Scalar = 0.95,
    eps: Scalar = 1e-8,
    weight_decay: ScalarOrSchedule = 0.0,
    weight_decay_mask: Choice = None,
    mu_dtype: Any = None,
    *,
    nesterov: bool = True,
    adaptive: bool = False,
    preconditioning: Preconditioning = "frobenius",
    adam_b1: Scalar = 0.9,
    adam_b2: Scalar = 0.999,
    adam_eps_root: Scalar = 0.0,
    adam_weight_decay: ScalarOrSchedule = 0.0,
    adam_learning_rate: ScalarOrSchedule | None = None,
    muon_weight_dimension_numbers: Any = None,
    consistent_rms: Scalar | None = None,
    exclude: Choice = None,
    stacked: Choice = None,
) -> Transform:
    """Muon: `W ← W − η(orthogonalise(m̂) + λW)` for matrices and kernels, and AdamW for the rest.

    `m̂` is Adam's first moment. See `orthogonalise` for the arguments that are not listed here.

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
        adam_learning_rate: Their rate; by default `η`.
        muon_weight_dimension_numbers: As `orthogonalise`'s `weight_dimension_numbers`.
        exclude: Matrices to leave to Adam, as is usual for large embeddings.
        stacked: The leaves whose leading axis counts layers or experts.

    Examples:
        >>> tx, params = gradtx.muon(0.1), {"kernel": jnp.eye(2), "bias": jnp.ones(2)}
        >>> updates, _ = tx.update(params, tx.init(params), params)
        >>> round(float(updates["kernel"][0, 0]), 2)
        -0.11
    """
    numbers = muon_weight_dimension_numbers
    for_matrices = [
        muon_momentum(beta, mu_dtype, nesterov),
        orthogonalise(
            ns_coeffs,
            ns_steps,
            eps,
            adaptive=adaptive,
            preconditioning=preconditioning,
            weight_dimension_numbers=numbers,
            consistent_rms=consistent_rms,
            stacked=stacked,
        ),
        add_decayed_weights(weight_decay, weight_decay_mask, stacked=stacked),
    ]
    b1, b2 = checks.decay("adam_b1", adam_b1), checks.decay("adam_b2", adam_b2)
    eps_root = checks.non_negative("adam_eps_root", adam_eps_root)
    for_others = [
        scale_by_adam(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov),
        add_decayed_weights(checks.rate("adam_weight_decay", adam_weight_decay)),
    ]
    # With one rate, `metrics` has one "learning_rate", as for any other optimizer.
    for_all = [descend(learning_rate)]
    if adam_learning_rate is not None:
        for_matrices.append(for_all.pop())
        for_others.append(descend(checks.rate("adam_learning_rate", adam_learning_rate)))
    matrices = MatrixChoice(numbers, stacked)
    directions = _by_kind_of_leaf(chain(*for_matrices), chain(*for_others), matrices, exclude)
    return chain(directions, *for_all, keep_master_weights())
