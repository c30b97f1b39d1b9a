"""Shampoo with KL factors: each matrix's momentum, whitened on both sides."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from gradtx.base import PyTree, Scalar, Transform, checks
from gradtx.base.numerics import divide_or
from gradtx.base.roots import inverse_roots, times, unit_spectral_norm, within_one
from gradtx.engine import Moments, declare_state
from gradtx.optimizers.adam import scale_by_adam
from gradtx.optimizers.factors import first_side, packed, unpacked
from gradtx.optimizers.matrix_rule import Blocks, per_matrix
from gradtx.optimizers.muon import matrix_optimizer, muon_momentum
from gradtx.optimizers.newton_schulz import step_size
from gradtx.optimizers.stale_momentum import step_share
from gradtx.optimizers.weight_decay import add_decayed_weights
from gradtx.tree import AxesByGlob, AxisSpec, Choice
from gradtx.tree.matrices import Matrix


@declare_state("shampoo", left="block", right="block")
class ShampooState(NamedTuple):
    """For each side of each block, the factor and its inverse root, as `packed` stores them."""

    left: PyTree
    right: PyTree


def _first_state(blocks: Blocks) -> ShampooState:
    return ShampooState(
        blocks.each(lambda block: first_side(block, 0)),
        blocks.each(lambda block: first_side(block, 1)),
    )


def _next_side(
    factor: jax.Array, x: jax.Array, b2: Scalar, eps: Scalar, stronger: bool
) -> tuple[jax.Array, jax.Array]:
    """The side after seeing `XXᵀ`, and its preconditioner. Scale is free, so no debiasing."""
    seen = times(x, x.conj().T)
    size = jnp.trace(seen).real
    # An idle expert keeps what it knew, where decay would end in underflow.
    factor = jnp.where(size == 0, factor, b2 * factor + (1 - b2) * divide_or(0, seen, size))
    damping = eps * jnp.trace(factor).real / len(factor)
    root, eighth = inverse_roots(
        factor + damping * jnp.eye(len(factor), dtype=factor.dtype), stronger
    )
    return packed(factor, root), root if eighth is None else times(root, eighth)


def _direction(
    g: jax.Array,
    matrix: Matrix,
    *,
    momentum: jax.Array,
    left: jax.Array,
    right: jax.Array,
    b2: Scalar,
    eps: Scalar,
    stronger: bool,
    consistent_rms: Scalar | None,
) -> tuple[jax.Array, Moments]:
    share = step_share(*(jnp.abs(jax.lax.stop_gradient(x)).max() for x in (g, momentum)))
    g, (rows, old_p), (columns, old_q) = within_one(g), unpacked(left), unpacked(right)
    left, p = _next_side(rows, times(g, old_q), b2, eps, stronger)
    right, q = _next_side(columns, times(old_p, g).conj().T, b2, eps, stronger)
    direction = unit_spectral_norm(times(times(p, within_one(momentum)), q))
    size = share * step_size(matrix, g.shape, consistent_rms)
    return size * direction, {"left": left, "right": right}


@checks.checked
def scale_by_shampoo(
    b1: checks.Decay = 0.9,
    b2: checks.Decay = 0.9,
    eps: checks.NonNegative = 3e-4,
    mu_dtype: checks.StorageDtype = None,
    *,
    stronger: bool = False,
    block_size: checks.Count = 1024,
    nesterov: bool = True,
    consistent_rms: checks.Positive | None = None,
    stacked: Choice = None,
    axes: AxesByGlob = None,
) -> Transform:
    """Turn each matrix's gradient `G` into `P m̂ Q`, scaled as in `orthogonalise`. Vectors pass.

    `m̂` is Adam's first moment. `L` is a moving average of `(GQ)(GQ)ᵀ` over its trace, and `R` one
    of `(PG)ᵀ(PG)`, each with the last step's root. Then `P = (L + ε·mean(diag L))^−½`, and `Q`
    likewise from `R`. The spectral norm of the result is about `√max(1, outputs/inputs)` at most.
    It is multiplied by `min(1, 10·max|G| / max|m̂|)`, so a block whose gradient stops comes to rest.

    Sources: [Gupta et al., 2018](https://arxiv.org/abs/1802.09568) and
    [Lin et al., 2025](https://arxiv.org/abs/2509.03378).

    Args:
        b1: The decay of the momentum.
        b2: The decay of `L` and `R`.
        eps: `ε`. Another 10⁻⁴ of the factor's norm is always added.
        mu_dtype: How to store the momentum; by default in at least float32.
        stronger: Whether `m̂` meets the factors to a power of about −⅝ in place of −½. That takes
            fewer steps on language models, and about twice the arithmetic.
        block_size: The longest side that is whitened as one. Larger matrices go in blocks.
        nesterov: Whether the momentum is Nesterov's.
        consistent_rms: If given, scale each block to about this root mean square at most instead.
        stacked: The leaves whose leading axis counts layers or experts.
        axes: `Axes` by glob, for what `find_axes` cannot tell.

    Examples:
        >>> tx, matrix = gradtx.scale_by_shampoo(), jnp.array([[0.0, 30.0], [-30.0, 0.0]])
        >>> tx.update(matrix, tx.init(matrix))[0].round(3).tolist()
        [[0.0, 1.0], [-1.0, 0.0]]
    """
    return per_matrix(
        _direction,
        init=_first_state,
        constants={
            "b2": b2,
            "eps": eps,
            "stronger": stronger,
            "consistent_rms": consistent_rms,
        },
        beside={"momentum": muon_momentum(b1, mu_dtype, nesterov)},
        block_size=block_size,
        stacked=stacked,
        axes=axes,
    )


@checks.checked
def shampoo(
    learning_rate: checks.Rate,
    b1: checks.Decay = 0.9,
    b2: checks.Decay = 0.9,
    eps: checks.NonNegative = 3e-4,
    weight_decay: checks.Rate = 0.0,
    weight_decay_mask: Choice = None,
    mu_dtype: checks.StorageDtype = None,
    *,
    stronger: bool = False,
    block_size: checks.Count = 1024,
    nesterov: bool = True,
    consistent_rms: checks.Positive | None = None,
    adam_b1: checks.Decay = 0.9,
    adam_b2: checks.Decay = 0.999,
    adam_eps: checks.NonNegative = 1e-8,
    adam_weight_decay: checks.Rate = 0.0,
    adam_learning_rate: checks.Rate | None = None,
    exclude: Choice = None,
    stacked: Choice = None,
    axes: AxesByGlob = None,
) -> Transform:
    """Shampoo: `W ← W − η(P m̂ Q + λW)` for matrices and kernels, and AdamW for the rest.

    `η` has the units of `muon`'s. See `scale_by_shampoo` for the arguments that are not listed.

    Sources: [Gupta et al., 2018](https://arxiv.org/abs/1802.09568) and
    [Lin et al., 2025](https://arxiv.org/abs/2509.03378).

    Args:
        learning_rate: `η`, or a schedule for it.
        weight_decay: `λ` for the matrices, or a schedule for it.
        weight_decay_mask: The matrices to decay; by default all.
        adam_b1: Adam's `β₁`.
        adam_b2: Adam's `β₂`.
        adam_eps: Adam's `ε`.
        adam_weight_decay: `λ` for the leaves that Adam moves.
        adam_learning_rate: Their learning rate; by default `η`.
        exclude: Matrices to leave to Adam.

    Examples:
        >>> tx, params = gradtx.shampoo(0.1), {"kernel": jnp.eye(2), "bias": jnp.ones(2)}
        >>> updates, _ = tx.update(params, tx.init(params), params)
        >>> round(float(updates["kernel"][0, 0]), 3)
        -0.1
    """
    spec = AxisSpec.of(stacked, axes)
    for_matrices = [
        scale_by_shampoo(
            b1,
            b2,
            eps,
            mu_dtype,
            stronger=stronger,
            block_size=block_size,
            nesterov=nesterov,
            consistent_rms=consistent_rms,
            axes=spec,
        ),
        add_decayed_weights(weight_decay, weight_decay_mask, axes=spec),
    ]
    for_others = [
        scale_by_adam(adam_b1, adam_b2, adam_eps, mu_dtype=mu_dtype, nesterov=nesterov),
        add_decayed_weights(adam_weight_decay),
    ]
    rates = learning_rate, adam_learning_rate
    return matrix_optimizer("shampoo", for_matrices, for_others, *rates, exclude, spec)
