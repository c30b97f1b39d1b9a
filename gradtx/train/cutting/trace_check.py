"""Refusing a loss whose trace does not show that the mean over a batch's parts is its value."""

from collections.abc import Callable, Collection
from typing import NoReturn

from gradtx.base import PyTree
from gradtx.train.cutting.dependence import Dependence, Doubt, first_of
from gradtx.train.cutting.reading import Reading, read
from gradtx.train.objective import Inputs, Objective
from gradtx.train.trained import trained_leaves

SUM = "is a sum over the examples, and not a mean"
_CUT = "the batch is cut into parts, for microbatches, devices or the noise scale, but"


def refuse(objective: Objective, cause: str) -> NoReturn:
    raise ValueError(
        f"{objective.caller}: {_CUT} the loss {cause}. So the mean over the parts is not the whole "
        "batch's loss. For a mean over tokens, pass weight_fn, with a dict of weights for a dict "
        "of terms. For any other loss, keep the batch whole, and save memory with "
        "gradtx.microbatched inside the loss. If you do mean the mean over the parts, pass "
        "loss_per_microbatch=True."
    )


def can_be_tried(inputs: Inputs, reading: Reading) -> bool:
    """BatchNorm, whose statistics are a float model state, is meant to mix the examples."""
    is_apart = reading.terms and not any(x.normalised or x.degree is None for x in reading.terms)
    return bool(is_apart or not trained_leaves(inputs.model_state))


def check(objective: Objective, inputs: Inputs, reading: Reading) -> None:
    """Refuse what is no weighted mean, and what is in doubt unless examples will settle it."""
    for term in reading.terms:
        if cause := _fault(term, objective.weight_fn is not None):
            refuse(objective, cause)
    if objective.tries_examples and can_be_tried(inputs, reading):
        return
    if cause := _cause(reading.doubts - ({Doubt.FED_BACK} if objective.may_normalise else set())):
        cause = f"the loss {cause}"
    elif any(reading.hidden):
        cause = "a Python loop, a while loop or a stack hides how an auxiliary output combines"
    else:
        return
    raise ValueError(
        f"{objective.caller}: {_CUT} {cause}. So the mean over the parts may not be the whole "
        "batch's, and there are no examples to try that on here. If it is, or if you mean the "
        "mean over the parts, pass loss_per_microbatch=True."
    )


def _fault(term: Dependence, has_weights: bool) -> str | None:
    if cause := term.mixed or term.curved:
        return cause
    if Doubt.SHORT in term.doubts:  # the trial on examples has no devices
        return Doubt.SHORT.value
    if term.degree and term.trained:
        return SUM if term.degree == 1 else "has a term that changes with the batch size"
    if len(term.divisors) > 1:
        return "adds up means over different counts"
    if any(term.divisors) and not has_weights:
        return "divides by a count that depends on the data"
    return None


def _cause(doubts: Collection[Doubt]) -> str | None:
    return first_of(doubt.value for doubt in Doubt if doubt in doubts)


def mixing_in(function: Callable[..., PyTree], params: PyTree, part: PyTree) -> str | None:
    """How the trace of `function(params, part)` lets an example's outputs depend on others."""
    _, outputs = read(Objective.of_outputs("microbatched", function), Inputs(params), part)
    cause = first_of(each.mixed or _cause(each.doubts) for each in outputs)
    is_scaled = any(each.degree != 0 or each.divisors for each in outputs)
    return cause or ("is scaled by the batch's size, or by a count over it" if is_scaled else None)
