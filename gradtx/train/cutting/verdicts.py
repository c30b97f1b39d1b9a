"""Whether the parts of one traced value combine as it stands, and how."""

from typing import Any, NamedTuple

from gradtx.base.dtypes import is_trainable
from gradtx.train.cutting.dependence import Dependence, Doubt, cause_of
from gradtx.train.cutting.reading import Reading
from gradtx.train.outputs import Mean, Reduction
from gradtx.tree.programs import traced_shape

_HIDING = {Doubt.UNROLLED, Doubt.CARRIED}
_BY_COUNT = "divides by a count that weight_fn does not return"
_CENTRED = "gives the examples a batch statistic, other than as jnp.var does"
_OTHER = "is no sum, mean, maximum or minimum, or is finished inside a loop, a branch or a remat"


def reduction_of(value: Dependence) -> Reduction:
    if value.shared and not value.data:  # it is the same on every device
        return "max"
    if value.statistic in ("max", "min"):
        return value.statistic
    if value.degree != 1:
        return None
    return "total" if value.is_total else "sum"


def _described(doubts: frozenset[Doubt]) -> str | None:
    cause = cause_of(doubts)
    # A Python loop hides every output of its function, and not only those that it computes.
    return f"comes from a function that {cause}" if Doubt.UNROLLED in doubts else cause


class Verdict(NamedTuple):
    """How a value's parts combine as it stands, or the `cause` why they do not.

    Attributes:
        doubt: Why only examples can show that the reduction is right.
        wants_formula: Whether to compute it from the values that it is made of, where possible.
        assumed: What would make the reduction wrong, though no trace could show it.
    """

    reduction: Reduction = None
    doubt: str | None = None
    wants_formula: bool = False
    cause: str | None = None
    assumed: str | None = None


class Judge:
    """With `shapes_vary`, the parts may differ in length, and weight_fn does not say how."""

    def __init__(self, reading: Reading, shapes_vary: bool) -> None:
        self.reading, self._shapes_vary = reading, shapes_vary
        # What is in doubt in the loss too is settled there. An MoE's capacity is a part's own.
        self._settled = reading.doubts | {Doubt.COUNTED, Doubt.STACKED}

    def of_output(self, output: int) -> Verdict:
        value = self.reading.outputs[output]
        small, large = (trace.outvars[output] for trace in self.reading.traces)
        if traced_shape(small) == traced_shape(large):
            return self.of_value(value, small, output)
        if value.gathered:
            return Verdict()
        doubt = _described(value.doubts - (self._settled - _HIDING))
        return Verdict(doubt=doubt, cause=value.ties(settled=set(Doubt)))

    def of_value(self, value: Dependence, var: Any, output: int) -> Verdict:
        """For a value of one size, which this output is made of."""
        doubts, reduction = value.doubts - self._settled, reduction_of(value)
        verdict = Verdict(reduction, _described(doubts), wants_formula=value.derived)
        if value.gathered or (value.shared and not value.data):
            return Verdict(reduction)
        if value.degree is None and value.doubts & _HIDING:
            return Verdict(doubt=_described(value.doubts & _HIDING))
        if not (value.data or value.statistic or value.derived) and value.degree == 0:
            return Verdict(None if is_trainable(var.aval) else "first")
        if value.mixed:
            return Verdict(reduction, cause=value.mixed)
        if Doubt.FED_BACK in doubts:
            return Verdict(reduction, wants_formula=True, cause=_CENTRED)
        if reduction in ("max", "min") and value.degree == 0:
            return verdict
        is_mean = value.degree == 0 and not reduction
        counted = self._term_of(value, output) if is_mean and any(value.divisors) else None
        if counted is not None:
            return Verdict(Mean(counted), verdict.doubt, wants_formula=True, assumed=_BY_COUNT)
        if value.derived or any(value.divisors) or value.degree not in (0, 1):
            cause = _BY_COUNT if any(value.divisors) and not value.curved else _OTHER
            return Verdict(reduction, wants_formula=True, cause=cause)
        if value.owners is not None or (is_mean and not is_trainable(var.aval)):
            return Verdict(cause=Doubt.BY_PLACE.value)
        if not (is_mean and (self._shapes_vary or any(self.reading.counts.values()))):
            return verdict
        is_uneven = self._shapes_vary and value.elements is None
        return Verdict(Mean(None, value.elements or 1), verdict.doubt, wants_formula=is_uneven)

    def _term_of(self, value: Dependence, output: int) -> str | None:
        """The term of the loss whose count a mean seems to divide by."""
        counts, path = self.reading.counts, self.reading.paths[output]
        if value.curved or len(value.divisors) > 1:
            return None
        (divisor,) = value.divisors
        fitting = [name for name, count in counts.items() if count and count <= divisor]
        named = getattr(path[-1], "key", None) if path else None
        return named if named in fitting else fitting[0] if len(fitting) == 1 else None
