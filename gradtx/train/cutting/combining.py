"""How each auxiliary output of a batch's parts becomes that of the whole batch."""

from collections.abc import Callable
from typing import NamedTuple

import jax

from gradtx.train.cutting.formula import Formula
from gradtx.train.cutting.reading import Reading
from gradtx.train.cutting.splitter import Splitter
from gradtx.train.cutting.verdicts import Judge, Verdict, reduction_of
from gradtx.train.objective import Objective
from gradtx.train.outputs import Outputs, Reduction


class Combining(NamedTuple):
    """Each list has an entry for each output, and then for each of the formula's statistics.

    Attributes:
        refusals: Why it cannot be combined, if so.
        doubts: Why only examples can show that its reduction is right, if so.
        trials: What examples should try, if there are any: those, and what is only assumed.
    """

    reductions: tuple[Reduction, ...] = ()
    refusals: tuple[str | None, ...] = ()
    doubts: tuple[str | None, ...] = ()
    trials: tuple[str | None, ...] = ()
    formula: Formula | None = None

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
    return Combining(tuple(map(reduction_of, reading.outputs)))


def combining(reading: Reading, *, shapes_vary: bool = False) -> Combining:
    judge, formula = Judge(reading, shapes_vary), None
    verdicts = [(i, judge.of_output(i)) for i in range(-len(reading.outputs), 0)]
    if derived := [output for output, verdict in verdicts if verdict.wants_formula]:
        splitter = Splitter(judge)
        has_batch_norm = any(term.normalised for term in reading.terms) and not reading.has_state
        own = splitter.of_batch_norm() if has_batch_norm else []
        for output in derived:  # the formula's outputs are replaced, however they combine
            if output in own or splitter.split(output):
                verdicts[output] = output, Verdict(None if output in own else "max")
        verdicts, formula = verdicts + splitter.verdicts, splitter.formula()

    def named(text_of: Callable[[Verdict], str | None]) -> tuple[str | None, ...]:
        texts = ((jax.tree_util.keystr(reading.paths[i]), text_of(x)) for i, x in verdicts)
        return tuple(text and f"the output{path} {text}" for path, text in texts)

    return Combining(
        reductions=tuple(verdict.reduction for _, verdict in verdicts),
        refusals=named(lambda verdict: verdict.cause),
        doubts=named(lambda verdict: verdict.doubt),
        trials=named(lambda verdict: verdict.doubt or verdict.assumed),
        formula=formula,
    )
