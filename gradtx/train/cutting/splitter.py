"""Finding a formula: the way back from outputs to statistics whose parts combine."""

from typing import Any

from gradtx.train.cutting.formula import Formula, Origins, Route, can_run
from gradtx.train.cutting.verdicts import Judge, Verdict
from gradtx.tree.inlining import Variable, inlined
from gradtx.tree.programs import traced_shape


class Splitter:
    def __init__(self, judge: Judge) -> None:
        self._judge, reading = judge, judge.reading
        self._small, self._large = map(inlined, reading.traces)
        self._read = reading.values_of(self._small, self._large)
        self._origins, self._twins = Origins(self._small), Origins(self._large)
        self._fed_back = self._statistics_of_batch_norm() if judge.has_batch_norm else set()
        self._statistics: dict[Any, tuple[Route, Verdict]] = {}
        self._eqns: dict[int, Any] = {}
        self._outputs: dict[int, Any] = {}

    @property
    def verdicts(self) -> list[tuple[int, Verdict]]:
        """Those of the statistics, each with the position of an output that needs it."""
        return [(route[0], verdict) for route, verdict in self._statistics.values()]

    def formula(self) -> Formula | None:
        routes = [route for route, _ in self._statistics.values()]
        parts = self._statistics, self._eqns.values(), self._outputs.values(), routes, self._outputs
        return Formula(*map(tuple, parts)) if self._outputs else None

    def split(self, position: int) -> bool:
        """Add an output to the formula, if it is a function of statistics whose parts combine."""
        before = dict(self._statistics), dict(self._eqns)
        output = position - len(self._judge.reading.outputs)
        var, twin = self._small.outvars[output], self._large.outvars[output]
        if (found := self._reach(var, twin, (output, ()))) is None:
            self._statistics, self._eqns = before
            return False
        self._outputs[position] = found
        return True

    def _reach(self, var: Any, twin: Any, route: Route) -> Any:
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
        verdict = self._judge.of_value(value, var, route[0])
        if verdict.wants_formula and eqn and self._passes(eqn, twin, route):
            return var
        if verdict.cause or (verdict.wants_formula and not verdict.reduction):
            return None
        is_constant = not (value.data or value.statistic or verdict.reduction)
        self._statistics[var] = route, Verdict("first") if is_constant else verdict
        return var

    def _passes(self, eqn: Any, twin: Any, route: Route) -> bool:
        """Add an operation to the formula, if all its inputs can be reached."""
        pairs = list(zip(eqn.invars, self._twins.of(twin).invars, strict=True))
        if _grows(pairs) or not can_run(eqn):
            return False
        (output, turns), inputs = route, []
        for index, pair in enumerate(pairs):
            further = output, (*turns, (eqn.primitive.name, index))
            if (found := self._reach(*pair, further)) is None:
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
