"""Refusing a loss whose trace does not show that the mean over a batch's parts is its value."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, NoReturn

import jax
import numpy as np

from gradtx.base import PyTree
from gradtx.data import batch_size_of
from gradtx.train.cutting.dependence import Dependence, Doubt, first_of
from gradtx.train.cutting.reader import Reader
from gradtx.train.objective import Inputs, Objective, Terms
from gradtx.train.trained import trained_leaves, with_trained_leaves
from gradtx.tree.shards import MeshAxes

SUM = "is a sum over the examples, and not a mean"


class Reading(NamedTuple):
    """The dependences of a loss's terms and of its auxiliary outputs.

    There are none for a loss that runs at only one batch size, and so has no other value.
    """

    terms: list[Dependence]
    outputs: list[Dependence]

    @property
    def reductions(self) -> list[str | None]:
        """How each auxiliary output's parts combine, unless in the way of its dtype."""
        return [
            x.statistic if x.statistic in ("max", "min") else "sum" if x.degree == 1 else None
            for x in self.outputs
        ]

    @property
    def hidden(self) -> list[bool]:
        """For each auxiliary output, whether a loop hides how its parts combine."""
        return [bool(each.doubts & {Doubt.UNROLLED, Doubt.CARRIED}) for each in self.outputs]


def read(objective: Objective, inputs: Inputs, part: PyTree, axes: MeshAxes = ()) -> Reading:
    """Trace the loss on batches like `part`. A collective over `axes` reaches the whole batch."""
    weights, leaves = trained_leaves(inputs.params), jax.tree.leaves(part)

    @functools.cache
    def traced(n: int) -> Any:
        def outputs(trained: list[jax.Array], batch: PyTree) -> tuple[Terms, PyTree]:
            own = inputs._replace(params=with_trained_leaves(inputs.params, trained))
            return objective(own, batch)[::2]

        batch = jax.tree.map(lambda x: jax.typeof(x).update(shape=(n, *x.shape[1:])), part)
        return jax.make_jaxpr(outputs, return_shape=True)(weights, batch)

    def at(n: int) -> Reading:
        (small, (terms, _)), (large, _) = traced(n), traced(2 * n)
        given = [Dependence(trained=True, smooth=True)] * len(weights) + [
            Dependence(frozenset([i]), owners=np.arange(n).reshape(n, *[1] * (leaf.ndim - 1)))
            for i, leaf in enumerate(leaves)
        ]
        found = Reader(n, axes).outputs(small, large, given)
        return Reading(found[: len(terms)], found[len(terms) :])

    # An axis of size 1 is traced otherwise than a longer one.
    size, reading = max(batch_size_of(objective.caller, part), 2), Reading([], [])
    # A loss that works in chunks may have a remainder, or no full chunk, at only one of two sizes.
    # And padding ends once the batch is large enough.
    for factor in (1, 2, 4, 16, 64, 256, 1024):
        try:
            (terms, outputs) = reading = at(factor * size)
        except (TypeError, ValueError, AssertionError):
            break
        doubts = {doubt for each in (*terms, *outputs) for doubt in each.doubts}
        if not (factor < 4 if Doubt.UNROLLED in doubts else Doubt.PADDED in doubts):
            break
    return reading


def refuse(objective: Objective, cause: str) -> NoReturn:
    raise ValueError(
        f"{objective.caller}: the batch is cut into parts, for microbatches, devices or the noise "
        f"scale, but the loss {cause}. So the mean over the parts is not the whole batch's loss. "
        "For a mean over tokens, pass weight_fn, with a dict of weights for a dict of terms. For "
        "any other loss, keep the batch whole, and save memory with gradtx.microbatched inside "
        "the loss. If you do mean the mean over the parts, pass loss_per_microbatch=True."
    )


def check(objective: Objective, inputs: Inputs, reading: Reading) -> None:
    """Refuse what is no weighted mean, and what is in doubt unless examples will settle it."""
    for term in reading.terms:
        if cause := _fault(term, objective.weight_fn is not None):
            refuse(objective, cause)
    # BatchNorm, whose statistics are a float model state, would fail the test on examples.
    has_statistics = bool(trained_leaves(inputs.model_state))
    if objective.tries_examples and not has_statistics:
        return
    doubts = {doubt for term in reading.terms for doubt in doubts_of(term)}
    if has_statistics or objective.may_normalise:
        doubts.discard(Doubt.FED_BACK)
    if cause := _cause(doubts):
        cause = f"the loss {cause}"
    elif any(reading.hidden):
        cause = "an auxiliary output comes from a Python loop or a while loop over the examples"
    else:
        return
    raise ValueError(
        f"{objective.caller}: the batch is cut into parts, for microbatches, devices or the noise "
        f"scale, but {cause}. So the mean over the parts may not be the whole batch's, and there "
        "are no examples to try that on here. If it is, or if you mean the mean over the parts, "
        "pass loss_per_microbatch=True. Loops by lax.scan, lax.map or vmap can be checked."
    )


def _fault(term: Dependence, has_weights: bool) -> str | None:
    if cause := term.mixed or term.curved:
        return cause
    if term.degree and term.trained:
        return SUM if term.degree == 1 else "has a term that changes with the batch size"
    if len(term.divisors) > 1:
        return "adds up means over different counts"
    if any(term.divisors) and not has_weights:
        return "divides by a count that depends on the data"
    return None


def doubts_of(term: Dependence) -> frozenset[Doubt]:
    """Those of a term of the loss. There are none if it fetches the whole batch by itself."""
    if term.gathered:
        return frozenset()
    if term.owners is not None:
        term = term.doubting(Doubt.BY_PLACE)
    return term.doubting(Doubt.UNSCALED).doubts if term.degree is None else term.doubts


def _cause(doubts: Iterable[Doubt]) -> str | None:
    return first_of(doubt.value for doubt in Doubt if doubt in doubts)


def mixing_in(function: Callable[..., PyTree], params: PyTree, part: PyTree) -> str | None:
    """How the trace of `function(params, part)` lets an example's outputs depend on others."""
    _, outputs = read(Objective.of_outputs("microbatched", function), Inputs(params), part)
    return first_of(each.mixed or _cause(each.doubts) for each in outputs)
