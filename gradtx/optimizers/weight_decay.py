"""Weight decay."""

import jax

from gradtx.base import Scalar, ScalarOrSchedule, Transform, checks
from gradtx.engine import Leaf, Moments, per_leaf
from gradtx.optimizers.learning_rate import counting
from gradtx.tree import AxesByGlob, Choice


def is_off(weight_decay: ScalarOrSchedule) -> bool:
    """Only a Python zero switches decay off: an array may be traced on the next step."""
    return isinstance(weight_decay, int | float) and weight_decay == 0


def decay(g: jax.Array, leaf: Leaf, *, weight_decay: Scalar) -> tuple[jax.Array, Moments]:
    return g if is_off(weight_decay) else g + weight_decay * leaf.param, {}


@checks.checked
def add_decayed_weights(
    weight_decay: ScalarOrSchedule = 0.0,
    mask: Choice = None,
    *,
    exclude: Choice = None,
    stacked: Choice = None,
    axes: AxesByGlob = None,
) -> Transform:
    """Add `λw` to the update.

    Paper: [Loshchilov and Hutter, 2019](https://arxiv.org/abs/1711.05101).

    Args:
        weight_decay: `λ`, or a schedule for it. After the learning rate, it is negative.
        mask: The leaves to decay; by default all.
        exclude: Leaves not to decay, whatever `mask` says.
        stacked: The leaves whose leading axis counts layers, for `gradtx.vectors`.
        axes: `Axes` by glob, for the same.

    Examples:
        >>> tx = gradtx.add_decayed_weights(0.5, exclude="bias")
        >>> params = {"bias": 4.0, "kernel": 4.0}
        >>> updates, _ = tx.update({"bias": 1.0, "kernel": 1.0}, tx.init(params), params)
        >>> float(updates["bias"]), float(updates["kernel"])
        (1.0, 3.0)
    """
    if not callable(weight_decay):
        weight_decay = checks.broadcast("weight_decay", weight_decay, checks.finite)
    return per_leaf(
        decay,
        **counting(weight_decay, "weight_decay"),
        needs_params=not is_off(weight_decay),
        mask=mask,
        exclude=exclude,
        stacked=stacked,
        axes=axes,
    )
