"""Finding a formula: the way back from outputs to statistics whose parts combine."""

from typing import Any

from gradtx.train.cutting.batch_norm import normalising
from gradtx.train.cutting.comoments import ComomentFinder
from gradtx.train.cutting.formula import Formula, Origins, Source, Turn, can_run
from gradtx.train.cutting.verdicts import Judge, Verdict
from gradtx.tree.inlining import Variable, inlined
from gradtx.tree.programs import traced_shape


class Splitter:
    """Outputs are counted from the last, as -1, since the loss's other results come before them."""

    def __init__(self, judge: Judge) -> None:
        self._judge, reading = judge, judge.reading
        self._small, self._large = map(inlined, reading.traces)
        self._read = reading.values_of(self._small, self._large)
        self._origins, self._twins = Origins(self._small), Origins(self._large)
        self._statistics: dict[Any, tuple[Source, Verdict]] = {}
        self._eqns: dict[int, Any] = {}
        self._outputs: dict[int, Any] = {}

    @property
    def verdicts(self) -> list[tuple[int, Verdict]]:
        """Those of the statistics, each with an output that needs it."""
        return [(source.output, verdict) for source, verdict in self._statistics.values()]

    def of_batch_norm(self) -> list[int]:
        reading = self._judge.reading
        own = normalising(self._small, self._large, self._read, len(reading.terms))
        outputs = {i: self._small.outvars[i] for i in range(-len(reading.outputs), 0)}
        return [i for i, var in outputs.items() if self._origins.of(var) and var in own]

    def formula(self) -> Formula | None:
        sources = [source for source, _ in self._statistics.values()]
        positions = [len(self._judge.reading.outputs) + output for output in self._outputs]
        parts = self._statistics, self._eqns.values(), self._outputs.values(), sources, positions
        return Formula(*map(tuple, parts)) if self._outputs else None

    def split(self, output: int) -> bool:
        """Add an output to the formula, if it is a function of statistics whose parts combine."""
        var, twin = self._small.outvars[output], self._large.outvars[output]
        if (found := self._reach(var, twin, output, ())) is not None:
            self._outputs[output] = found
        return found is not None

    def _reach(self, var: Any, twin: Any, output: int, turns: tuple[Turn, ...]) -> Any:
        """What stands for `var` in the formula, or None if nothing can."""
        var, twin = self._origins.unplaced(var), self._twins.unplaced(twin)
        value, eqn = self._read(var, twin), self._origins.of(var)
        if hasattr(var, "val"):
            if value.degree == 0:
                return var
            var = Variable(var.aval)  # the number of examples, perhaps
        if var in self._statistics or id(eqn) in self._eqns:
            return var
        verdict = self._judge.of_value(value, var, output)
        can_pass = verdict.wants_formula and eqn
        if can_pass and (
            self._passes(eqn, twin, output, turns) or self._is_comoment(eqn, output, turns)
        ):
            return var
        if verdict.cause:
            return None
        is_constant = not (value.data or value.statistic or verdict.reduction)
        self._statistics[var] = (
            Source(output, (turns,)),
            Verdict("first") if is_constant else verdict,
        )
        return var

    def _passes(self, eqn: Any, twin: Any, output: int, turns: tuple[Turn, ...]) -> bool:
        """Add an operation to the formula, if all its inputs can be reached."""
        pairs = list(zip(eqn.invars, self._twins.of(twin).invars, strict=True))
        if any(traced_shape(a) != traced_shape(b) for a, b in pairs) or not can_run(eqn):
            return False
        sizes, inputs = (len(self._statistics), len(self._eqns)), []
        for index, (var, other) in enumerate(pairs):
            inputs.append(self._reach(var, other, output, (*turns, (eqn.primitive.name, index))))
            if inputs[-1] is None:
                self._statistics = dict(list(self._statistics.items())[: sizes[0]])
                self._eqns = dict(list(self._eqns.items())[: sizes[1]])
                return False
        self._eqns[id(eqn)] = eqn.replace(invars=inputs)
        return True

    def _is_comoment(self, eqn: Any, output: int, turns: tuple[Turn, ...]) -> bool:
        """Add a variance's or a covariance's sum to the statistics, if this is one."""
        finder = ComomentFinder(self._origins, lambda var: self._read(var, var))
        factors = finder.factors(eqn)
        sums = [factor.summing.outvars[0] for factor in factors]
        verdicts = [self._judge.of_value(finder.read(var), var, output) for var in sums]
        if not factors or any(each.reduction != "sum" or each.cause for each in verdicts):
            return False
        axes = tuple(factors[0].summing.params["axes"])
        kept = [axis for axis in range(eqn.invars[0].aval.ndim) if axis not in axes]
        later = tuple(index for index, axis in enumerate(kept) if axis in eqn.params["axes"])
        source = Source(output, tuple(turns + factor.turns for factor in factors), axes, later)
        verdict = Verdict("comoment", verdicts[0].doubt or verdicts[1].doubt)
        self._statistics[eqn.outvars[0]] = source, verdict
        return True
