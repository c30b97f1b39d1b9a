"""What is known of a value in a traced loss."""

import enum
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from gradtx.train.cutting.owners import Owners


class Doubt(enum.Enum):
    """Why a trace does not show a loss to be a mean, though it may be one."""

    SHORT = "divides a device's sum by all devices' count"
    OUTSIDE = "closes over an array with an entry for each example, which belongs in the batch"
    UNROLLED = "has a Python loop over the examples or chunks of them, in place of lax.scan or vmap"
    CARRIED = "carries more than a sum, a maximum or a minimum through a loop over the examples"
    PADDED = "pads the examples to a fixed size"
    FED_BACK = "gives the examples a batch statistic, as normalising advantages does"
    BY_PLACE = "picks or weighs examples by their place in the batch"
    COUNTED = "counts the choices of earlier examples, as an MoE with a capacity does"
    ROUTED = "counts or ranks other examples"
    BRANCHED = "branches on a batch statistic"
    STACKED = "stacks unlike statistics, such as a sum and its count"
    UNSCALED = "changes with the batch size in a way that cannot be followed"
    MISWEIGHTED = "and weight_fn disagree on whether it is a mean over a count in the data"


class Dependence(NamedTuple):
    """How one value depends on the batch.

    Attributes:
        data: The leaves of the batch that it depends on.
        trained: Whether it depends on the parameters.
        smooth: Whether a gradient reaches it, as none does through an integer such as an argmax.
        degree: It grows like this power of the batch size: 0 for a mean, 1 for a sum.
        statistic: For a batch statistic, "sum", "max", "min" or "other".
        divisors: For each count that it is a mean over, the leaves of the batch that give it.
        curved: How it is not linear in batch statistics. Returning to the examples clears this,
            as in BatchNorm.
        derived: Whether it is any function of batch statistics but a linear one or their extreme.
        number: For a constant whose elements are alike, their value.
        elements: How many elements of each example a mean divides by, up to a constant factor, or
            None if its terms differ in that.
        mixed: How one example's part in it depends on other examples.
        pooling: "max" or "min", if it is that of groups of examples, which is all that mixes them.
        doubts: What only numbers can settle.
        owners: The example that each element belongs to.
        normalised: Whether a mean over the batch returned to the examples.
        rounded: Whether a batch statistic in it was rounded to low precision.
        gathered: Whether a collective brought it other devices' examples.
        shared: Whether it holds a statistic that a collective took over the whole batch. That is
            the same in each part, so it adds nothing to `data`.
        is_total: Whether it is a sum over all devices, which nothing has divided yet.
        is_scaled_up: Whether it is the number of devices, or has just been multiplied by that.
    """

    data: frozenset[int] = frozenset()
    trained: bool = False
    smooth: bool = False
    degree: float | None = 0
    statistic: str | None = None
    divisors: frozenset[frozenset[int]] = frozenset()
    curved: str | None = None
    derived: bool = False
    number: float | None = None
    elements: float | None = 1
    mixed: str | None = None
    pooling: str | None = None
    doubts: frozenset[Doubt] = frozenset()
    owners: Owners = None
    normalised: bool = False
    rounded: bool = False
    gathered: bool = False
    shared: bool = False
    is_total: bool = False
    is_scaled_up: bool = False

    def doubting(self, doubt: Doubt) -> "Dependence":
        return self._replace(doubts=self.doubts | {doubt})

    def ties(self, settled: Collection[Doubt] = ()) -> str | None:
        """How an array with an entry for each example depends on the rest of the batch."""
        is_scaled = (
            self.degree not in (0, None)
            or self.divisors
            or (self.degree is None and not self.doubts)
        )
        scaled = "is scaled by the batch's size, or by a count over it" if is_scaled else None
        return self.mixed or cause_of(self.doubts.difference(settled)) or scaled


def cause_of(doubts: Collection[Doubt]) -> str | None:
    return first_of(doubt.value for doubt in Doubt if doubt in doubts)


def first_of(values: Iterable[str | None]) -> str | None:
    return next(filter(None, values), None)


def inherited(given: Sequence[Dependence]) -> Dependence:
    """What anything that is made of these values takes from them."""
    return Dependence(
        data=frozenset().union(*(each.data for each in given)),
        trained=any(each.trained for each in given),
        smooth=any(each.smooth for each in given),
        mixed=first_of(each.mixed for each in given),
        doubts=frozenset().union(*(each.doubts for each in given)),
        normalised=any(each.normalised for each in given),
        rounded=any(each.rounded for each in given),
        gathered=any(each.gathered for each in given),
        shared=any(each.shared for each in given),
    )


def is_float(var: Any) -> bool:
    return jnp.issubdtype(getattr(var.aval, "dtype", bool), jnp.inexact)
