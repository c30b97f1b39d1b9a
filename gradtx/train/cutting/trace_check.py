"""Refusing a loss whose trace does not show that the mean over a batch's parts is its value."""

from collections.abc import Callable
from typing import NoReturn

from gradtx.base import PyTree
from gradtx.train.cutting.combining import Combining
from gradtx.train.cutting.dependence import Dependence, Doubt, cause_of, first_of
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


def refuse_output(caller: str, cause: str, option: str) -> NoReturn:
    raise ValueError(
        f"{caller}: {cause}. So its value for the whole batch cannot be had from the parts that it "
        "is computed in. Build it from sums, means, variances, maxima and minima over examples, "
        "and apply any other function to those outside all loops, branches and remats. Or compute "
        f"it afterwards, from the examples' values. For the parts' mean, pass {option}=True."
    )


def can_be_tried(inputs: Inputs, reading: Reading) -> bool:
    """BatchNorm, whose statistics are a float model state, is meant to mix the examples."""
    is_apart = reading.terms and not any(x.normalised or x.degree is None for x in reading.terms)
    return bool(is_apart or not trained_leaves(inputs.model_state))


def check(objective: Objective, inputs: Inputs, reading: Reading, combining: Combining) -> None:
    """Refuse what is no weighted mean, and what is in doubt unless examples will settle it."""
    for term in reading.terms:
        if cause := _fault(term, objective.weight_fn is not None):
            refuse(objective, cause)
    if cause := first_of(combining.refusals):
        refuse_output(objective.caller, cause, "loss_per_microbatch")
    if objective.tries_examples and can_be_tried(inputs, reading):
        return
    cause = cause_of(reading.doubts - ({Doubt.FED_BACK} if objective.may_normalise else set()))
    if not (cause := f"the loss {cause}" if cause else first_of(combining.doubts)):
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


def mixing_in(function: Callable[..., PyTree], params: PyTree, part: PyTree) -> str | None:
    """How the trace of `function(params, part)` lets an example's outputs depend on others."""
    reading = read(Objective.of_outputs("microbatched", function), Inputs(params), part)
    return first_of(each.ties() for each in reading.outputs)
