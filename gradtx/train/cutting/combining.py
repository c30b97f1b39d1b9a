"""How each auxiliary output of a batch's parts becomes that of the whole batch."""

from typing import Any, NamedTuple

import jax

from gradtx.base.dtypes import is_trainable
from gradtx.train.cutting.dependence import Dependence, Doubt, cause_of, first_of
from gradtx.train.cutting.formula import Formula, Origins, Route, can_run
from gradtx.train.cutting.reading import Reading
from gradtx.train.objective import Objective
from gradtx.train.outputs import Mean, Outputs, Reduction
from gradtx.tree.inlining import Variable, inlined
from gradtx.tree.programs import traced_shape

_HIDING = {Doubt.UNROLLED, Doubt.CARRIED}
_BY_COUNT = "divides by a count that weight_fn does not return"
_OTHER = "is no sum, mean, maximum or minimum"


class Combining(NamedTuple):
    """Each list has an entry for each output, and then for each of the formula's statistics.

    Attributes:
        doubts: Why only examples can show that its reduction is right, if so.
        refusal: Why some output cannot be combined.
    """

    reductions: tuple[Reduction, ...] = ()
    doubts: tuple[str | None, ...] = ()
    formula: Formula | None = None
    refusal: str | None = None

    def exposing(self, objective: Objective) -> Objective:
        """With the formula's statistics among the auxiliary outputs."""
        if not self.formula:
            return objective
        return objective.with_loss(
            self.formula.with_statistics(objective.caller, objective.loss_fn)
        )

    def finished(self, combined: Outputs) -> Outputs:
        """The outputs as the loss gave them, from those that `exposing` has added to."""
        if not self.formula:
            return combined
        (shared, statistics), (per_example, _) = combined
        return Outputs(shared, per_example).replaced(self.formula(statistics))


def combining_by_part(reading: Reading) -> Combining:
    """For outputs that are meant for each part: sums and extremes as such, and others by dtype."""
    return Combining(tuple(map(_reduction, reading.outputs)))


def combining(reading: Reading) -> Combining:
    judge = _Judge(reading)
    verdicts = [(i, judge.of_output(i)) for i in range(len(reading.outputs))]
    formula = None
    if derived := [position for position, verdict in verdicts if verdict.wants_formula]:
        splitter = _Splitter(judge)
        for position in filter(splitter.split, derived):
            verdicts[position] = position, _Verdict("first")
        verdicts, formula = verdicts + splitter.verdicts, splitter.formula()

    def named(position: int, text: str | None) -> str | None:
        return text and f"the output{jax.tree_util.keystr(reading.paths[position])} {text}"

    return Combining(
        tuple(verdict.reduction for _, verdict in verdicts),
        tuple(named(position, verdict.doubt) for position, verdict in verdicts),
        formula,
        first_of(named(position, verdict.cause) for position, verdict in verdicts),
    )


def _reduction(value: Dependence) -> Reduction:
    if value.shared and not value.data:  # it is the same on every device
        return "max"
    if value.statistic in ("max", "min"):
        return value.statistic
    if value.degree != 1:
        return None
    return "total" if value.is_total else "sum"


class _Verdict(NamedTuple):
    """How a value's parts combine as it stands, or the `cause` why they do not."""

    reduction: Reduction = None
    doubt: str | None = None
    wants_formula: bool = False
    cause: str | None = None


class _Judge:
    def __init__(self, reading: Reading) -> None:
        self.reading = reading
        # What is in doubt in the loss too is settled there. An MoE's capacity is a part's own.
        self._settled = reading.doubts | {Doubt.COUNTED}
        self.has_batch_norm = any(term.normalised for term in reading.terms)

    def of_output(self, position: int) -> _Verdict:
        value, from_end = self.reading.outputs[position], position - len(self.reading.outputs)
        small, large = (trace.outvars[from_end] for trace in self.reading.traces)
        if traced_shape(small) == traced_shape(large):
            return self.of_value(value, small, position)
        if value.gathered:
            return _Verdict()
        doubt = cause_of(value.doubts - (self._settled - _HIDING))
        return _Verdict(doubt=doubt, cause=value.ties(settled=set(Doubt)))

    def of_value(self, value: Dependence, var: Any, position: int) -> _Verdict:
        """For a value of one size, in the output at `position`."""
        doubts, reduction = value.doubts - self._settled, _reduction(value)
        # BatchNorm's statistics are meant to be a part's, and one's own loop gets them as outputs.
        may_be_own = self.has_batch_norm and bool(traced_shape(var))
        doubts -= {Doubt.FED_BACK} if may_be_own else set()
        if value.gathered or (value.shared and not value.data):
            return _Verdict(reduction)
        if value.degree is None and value.doubts & _HIDING:
            return _Verdict(doubt=cause_of(value.doubts & _HIDING))
        if not (value.data or value.statistic or value.derived) and value.degree == 0:
            return _Verdict(None if is_trainable(var.aval) else "first")
        if value.mixed:
            return _Verdict(cause=value.mixed)
        if value.normalised and Doubt.FED_BACK in doubts:
            return _Verdict(cause="gives the examples a batch statistic, as jnp.std does")
        is_mean = value.degree == 0 and not reduction
        counted = self._term_of(value, position) if is_mean and any(value.divisors) else None
        if counted is not None:
            # Its trace does not show that its count is weight_fn's, so a formula is safer.
            return _Verdict(Mean(counted), cause_of(doubts), wants_formula=True)
        is_linear = not value.derived or (is_mean and value.smooth and not value.curved)
        if not is_linear or any(value.divisors) or value.degree not in (0, 1):
            cause = _BY_COUNT if any(value.divisors) and not value.curved else _OTHER
            return _Verdict(wants_formula=True, cause=None if may_be_own else cause)
        if value.owners is not None or (is_mean and not is_trainable(var.aval)):
            return _Verdict(cause=Doubt.BY_PLACE.value)
        # A weight that is a shape, such as x.size, tells batches of unequal lengths apart.
        if is_mean and any(self.reading.counts.values()):
            reduction = Mean(None)
        return _Verdict(reduction, cause_of(doubts), value.derived)

    def _term_of(self, value: Dependence, position: int) -> str | None:
        """The term of the loss whose count a mean seems to divide by."""
        counts, path = self.reading.counts, self.reading.paths[position]
        if value.curved or len(value.divisors) > 1:
            return None
        (divisor,) = value.divisors
        fitting = [name for name, count in counts.items() if count and count <= divisor]
        named = getattr(path[-1], "key", None) if path else None
        return named if named in fitting else fitting[0] if len(fitting) == 1 else None


class _Splitter:
    """Walks back from outputs to statistics whose parts combine."""

    def __init__(self, judge: _Judge) -> None:
        self._judge, reading = judge, judge.reading
        self._small, self._large = map(inlined, reading.traces)
        self._read = reading.values_of(self._small, self._large)
        self._origins, self._twins = Origins(self._small), Origins(self._large)
        self._fed_back = self._statistics_of_batch_norm() if judge.has_batch_norm else set()
        self._statistics: dict[Any, tuple[Route, _Verdict]] = {}
        self._eqns: dict[int, Any] = {}
        self._outputs: dict[int, Any] = {}

    @property
    def verdicts(self) -> list[tuple[int, _Verdict]]:
        """Those of the statistics, each with the position of an output that needs it."""
        return [(route[0], verdict) for route, verdict in self._statistics.values()]

    def formula(self) -> Formula | None:
        routes = [route for route, _ in self._statistics.values()]
        parts = self._statistics, self._eqns.values(), self._outputs.values(), routes, self._outputs
        return Formula(*map(tuple, parts)) if self._outputs else None

    def split(self, position: int) -> bool:
        """Add an output to the formula, if it is a function of statistics whose parts combine."""
        before, output = (dict(self._statistics), dict(self._eqns)), position
        output -= len(self._judge.reading.outputs)
        var, twin = self._small.outvars[output], self._large.outvars[output]
        if (found := self._reach(var, twin, (output, ()), position)) is None:
            self._statistics, self._eqns = before
            return False
        self._outputs[position] = found
        return True

    def _reach(self, var: Any, twin: Any, route: Route, position: int) -> Any:
        """What stands for `var` in the formula, or None if nothing can."""
        var, twin = self._origins.unplaced(var), self._twins.unplaced(twin)
        value, eqn = self._read(var, twin), self._origins.of(var)
        if hasattr(var, "val"):
            if value.degree == 0:
                return var
            var = Variable(var.aval)  # the number of examples, perhaps
        if var in self._statistics or id(eqn) in self._eqns:
            return var
        if var in self._fed_back and value.degree == 0:
            return None
        verdict = self._judge.of_value(value, var, position)
        if verdict.wants_formula and eqn and self._passes(eqn, twin, route, position):
            return var
        if verdict.cause or (verdict.wants_formula and not verdict.reduction):
            return None
        is_constant = not (value.data or value.statistic or verdict.reduction)
        self._statistics[var] = route, _Verdict("first") if is_constant else verdict
        return var

    def _passes(self, eqn: Any, twin: Any, route: Route, position: int) -> bool:
        """Add an operation to the formula, if all its inputs can be reached."""
        pairs = list(zip(eqn.invars, self._twins.of(twin).invars, strict=True))
        if _grows(pairs) or not can_run(eqn):
            return False
        (output, turns), inputs = route, []
        for index, pair in enumerate(pairs):
            further = output, (*turns, (eqn.primitive.name, index))
            if (found := self._reach(*pair, further, position)) is None:
                return False
            inputs.append(found)
        self._eqns[id(eqn)] = eqn.replace(invars=inputs)
        return True

    def _statistics_of_batch_norm(self) -> set[Any]:
        """The values that return to the examples. Each part has its own."""
        found: set[Any] = set()
        for eqn, twin in zip(self._small.eqns[::-1], self._large.eqns[::-1], strict=False):
            if _grows(zip(eqn.outvars, twin.outvars, strict=False)) or found & set(eqn.outvars):
                pairs = zip(eqn.invars, twin.invars, strict=False)
                found |= {a for a, b in pairs if self._origins.of(a) and self._read(a, b).statistic}
        return found


def _grows(pairs: Any) -> bool:
    return any(traced_shape(var) != traced_shape(twin) for var, twin in pairs)
