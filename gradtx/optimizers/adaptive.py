"""Optimizers with a rate for each element."""

from typing import Any

from gradtx.base import checks
from gradtx.base.protocol import Scalar, ScalarOrSchedule, Transform
from gradtx.combinators.chain import chain
from gradtx.optimizers.adagrad import scale_by_rss
from gradtx.optimizers.adam import scale_by_adam
from gradtx.optimizers.rmsprop import scale_by_rms
from gradtx.optimizers.sgd import descend, optional_momentum
from gradtx.optimizers.weight_decay import add_decayed_weights
from gradtx.precision.master_weights import keep_master_weights
from gradtx.tree.selection import Choice


@checks.names_errors
def adagrad(
    learning_rate: ScalarOrSchedule,
    initial_accumulator_value: Scalar = 0.1,
    eps: Scalar = 1e-7,
    *,
    eps_in_sqrt: bool = True,
) -> Transform:
    """Adagrad: `G ← G + g²`, `w ← w − ηg / √(G + ε)`.

    PyTorch's is `adagrad(η, 0.0, 1e-10, eps_in_sqrt=False)`. See `scale_by_rss` for the arguments.

    Examples:
        >>> tx = gradtx.adagrad(0.5, initial_accumulator_value=0.0)
        >>> round(float(tx.update(30.0, tx.init(0.0))[0]), 4)
        -0.5
    """
    return chain(
        scale_by_rss(initial_accumulator_value, eps, eps_in_sqrt=eps_in_sqrt),
        descend(learning_rate),
        keep_master_weights(),
    )


@checks.names_errors
def rmsprop(
    learning_rate: ScalarOrSchedule,
    decay: Scalar = 0.9,
    eps: Scalar = 1e-8,
    initial_scale: Scalar = 0.0,
    eps_in_sqrt: bool = True,
    centered: bool = False,
    momentum: Scalar | None = None,
    nesterov: bool = False,
    bias_correction: bool = False,
) -> Transform:
    """RMSProp: `v ← βv + (1 − β)g²`, `w ← w − ηg / √(v + ε)`.

    `momentum` and `nesterov` add a `trace` after the rate. See `scale_by_rms` for the rest.

    Examples:
        >>> tx = gradtx.rmsprop(0.5, decay=0.75)
        >>> round(float(tx.update(30.0, tx.init(0.0))[0]), 4)
        -1.0
    """
    return chain(
        scale_by_rms(decay, eps, initial_scale, eps_in_sqrt, bias_correction, centered=centered),
        descend(learning_rate),
        optional_momentum(momentum, nesterov),
        keep_master_weights(),
    )


@checks.names_errors
def adam(
    learning_rate: ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    mu_dtype: Any = None,
    *,
    nesterov: bool = False,
) -> Transform:
    """Adam: `w ← w − η·m̂ / (√v̂ + ε)`. See `scale_by_adam` for the moments and the arguments.

    Examples:
        >>> tx = gradtx.adam(0.5)
        >>> round(float(tx.update(30.0, tx.init(0.0))[0]), 4)
        -0.5
    """
    return chain(
        scale_by_adam(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov),
        descend(learning_rate),
        keep_master_weights(),
    )


@checks.names_errors
def adamw(
    learning_rate: ScalarOrSchedule,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    mu_dtype: Any = None,
    weight_decay: ScalarOrSchedule = 1e-4,
    mask: Choice = None,
    *,
    nesterov: bool = False,
    exclude: Choice = None,
    stacked: Choice = None,
) -> Transform:
    """Adam with decoupled weight decay: `w ← w − η(m̂ / (√v̂ + ε) + λw)`.

    `mask`, `exclude` and `stacked` choose what decays, as in `add_decayed_weights`. See
    `scale_by_adam` for the rest.

    Examples:
        >>> tx = gradtx.adamw(0.5, weight_decay=0.1)
        >>> round(float(tx.update(30.0, tx.init(2.0), 2.0)[0]), 4)
        -0.6
    """
    return chain(
        scale_by_adam(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov),
        add_decayed_weights(weight_decay, mask, exclude=exclude, stacked=stacked),
        descend(learning_rate),
        keep_master_weights(),
    )
