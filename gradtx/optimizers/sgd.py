"""Gradient descent, with or without momentum."""

from typing import Any

from gradtx.base import checks
from gradtx.base.protocol import Scalar, ScalarOrSchedule, Transform
from gradtx.combinators.chain import chain
from gradtx.optimizers.adascale import scale_by_adascale
from gradtx.optimizers.learning_rate import identity, scale_by_learning_rate
from gradtx.optimizers.momentum import trace
from gradtx.optimizers.nesterov import look_ahead
from gradtx.optimizers.weight_decay import add_decayed_weights
from gradtx.precision.master_weights import keep_master_weights
from gradtx.tree.selection import Choice


def descend(learning_rate: ScalarOrSchedule) -> Transform:
    """An optimizer's rate. Unlike the bare transform it refuses None, which would ascend."""
    return scale_by_learning_rate(checks.rate("learning_rate", learning_rate))


def optional_momentum(momentum: Scalar | None, *args: Any, **kwargs: Any) -> Transform:
    if momentum is None:
        return identity()
    return trace(checks.fraction("momentum", momentum), *args, **kwargs)


@checks.names_errors
def sgd(
    learning_rate: ScalarOrSchedule,
    momentum: Scalar | None = None,
    nesterov: bool = False,
    accumulator_dtype: Any = None,
    *,
    dampening: Scalar | None = None,
    weight_decay: ScalarOrSchedule | None = None,
    exclude: Choice = None,
    stacked: Choice = None,
) -> Transform:
    """Stochastic gradient descent: `d = g + λw`, `b ← βb + d`, `w ← w − ηb`.

    Args:
        learning_rate: `η`, or a schedule for it.
        momentum: `β`. With None there is no buffer, and `w ← w − ηd`.
        nesterov: Whether `w ← w − η(d + βb)` instead.
        accumulator_dtype: How to store `b`; by default in at least float32.
        dampening: As in PyTorch: after the first step, `b ← βb + (1 − dampening)d`.
        weight_decay: `λ`, as in PyTorch: it passes through the momentum.
        exclude: Leaves not to decay.
        stacked: The leaves whose leading axis counts layers, for `gradtx.vectors`.

    Examples:
        >>> tx = gradtx.sgd(0.25, momentum=0.9)
        >>> float(tx.update(2.0, tx.init(0.0))[0])
        -0.5
    """
    checks.require(
        exclude is None or weight_decay is not None,
        "exclude only spares leaves from weight_decay, which is not set. "
        "To stop leaves from training, chain gradtx.freeze.",
    )
    dampening = None if dampening is None else checks.fraction("dampening", dampening)
    decay = []
    if weight_decay is not None:
        decay = [add_decayed_weights(weight_decay, exclude=exclude, stacked=stacked)]
    return chain(
        *decay,
        optional_momentum(momentum, nesterov, accumulator_dtype, dampening=dampening),
        descend(learning_rate),
        keep_master_weights(),
    )


@checks.names_errors
def nesterov(learning_rate: ScalarOrSchedule, momentum: Scalar = 0.9) -> Transform:
    """Nesterov's look-ahead method: `v ← βv + η∇f(w − βv)`, `w ← w − v`.

    The parameters are the look-ahead point `w − βv`, so take gradients at them as usual, and read
    `w` with `nesterov_weights`. This equals `sgd(nesterov=True)` until the rate changes.

    Args:
        learning_rate: `η`, or a schedule for it.
        momentum: `β`.

    Examples:
        >>> tx = gradtx.nesterov(0.5, momentum=0.5)
        >>> float(tx.update(1.0, tx.init(0.0))[0])
        -0.75
    """
    return chain(descend(learning_rate), look_ahead(momentum), keep_master_weights())


@checks.names_errors
def adascale(
    learning_rate: ScalarOrSchedule,
    base_batch: Scalar,
    momentum: Scalar | None = None,
    nesterov: bool = False,
    *,
    noise_decay: Scalar = 0.95,
) -> Transform:
    """AdaScale: `sgd` as tuned for `base_batch`, sped up by what a larger batch is really worth.

    See `scale_by_adascale` for the gain, and `sgd` for the momentum.

    Examples:
        >>> loss_fn = lambda w, x: jnp.mean((w - x) ** 2)
        >>> tx = gradtx.adascale(0.01, base_batch=8)
        >>> dp = gradtx.data_parallel(loss_fn, tx, microbatches=4, noise_scale=True)
        >>> _, metrics = dp.step(dp.init(0.0), np.random.default_rng(0).normal(size=256))
        >>> bool(1 < metrics["gain"] <= 256 / 8)
        True
    """
    return chain(
        optional_momentum(momentum, nesterov),
        scale_by_adascale(learning_rate, base_batch, noise_decay),
        keep_master_weights(),
    )
