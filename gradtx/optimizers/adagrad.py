"""Adagrad."""

from typing import NamedTuple

import jax

from gradtx.base import PyTree, Scalar, Transform, checks
from gradtx.base.numerics import above_zero, abs_square, safe_sqrt
from gradtx.combinators.chain import optimizer
from gradtx.engine import Leaf, Moments, declare_state, per_leaf
from gradtx.optimizers.learning_rate import scale_by_learning_rate


@declare_state("adagrad", sum_of_squares="square")
class ScaleByRssState(NamedTuple):
    sum_of_squares: PyTree


def _adagrad(
    g: jax.Array, leaf: Leaf, *, sum_of_squares: jax.Array, eps: Scalar, eps_in_sqrt: bool
) -> tuple[jax.Array, Moments]:
    total = sum_of_squares + abs_square(g)
    root = safe_sqrt(total + eps) if eps_in_sqrt else safe_sqrt(total) + eps
    return g / root, {"sum_of_squares": total}


@checks.checked
def scale_by_rss(
    initial_accumulator_value: checks.NonNegative = 0.1,
    eps: checks.NonNegative = 1e-7,
    *,
    eps_in_sqrt: bool = True,
) -> Transform:
    """`G ← G + g²`, and the update is `g / √(G + ε)`.

    Paper: [Duchi et al., 2011](https://jmlr.org/papers/v12/duchi11a.html).

    Args:
        initial_accumulator_value: Where `G` starts.
        eps: `ε`.
        eps_in_sqrt: If False, the update is `g / (√G + ε)`, as in PyTorch.

    Examples:
        >>> tx = gradtx.scale_by_rss(initial_accumulator_value=12.0, eps=0.0)
        >>> float(tx.update(2.0, tx.init(0.0))[0])
        0.5
    """
    return per_leaf(
        _adagrad,
        init=lambda leaves: ScaleByRssState(leaves.full(initial_accumulator_value, real=True)),
        constants={"eps": above_zero(eps), "eps_in_sqrt": eps_in_sqrt},
    )


@checks.checked
def adagrad(
    learning_rate: checks.Rate,
    initial_accumulator_value: Scalar = 0.1,
    eps: Scalar = 1e-7,
    *,
    eps_in_sqrt: bool = True,
) -> Transform:
    """Adagrad: `G ← G + g²`, `w ← w − ηg / √(G + ε)`.

    PyTorch's is `adagrad(η, 0.0, 1e-10, eps_in_sqrt=False)`. See `scale_by_rss` for the arguments.

    Paper: [Duchi et al., 2011](https://jmlr.org/papers/v12/duchi11a.html).

    Examples:
        >>> tx = gradtx.adagrad(0.5, initial_accumulator_value=0.0)
        >>> round(float(tx.update(30.0, tx.init(0.0))[0]), 4)
        -0.5
    """
    return optimizer(
        scale_by_rss(initial_accumulator_value, eps, eps_in_sqrt=eps_in_sqrt),
        scale_by_learning_rate(learning_rate),
    )
