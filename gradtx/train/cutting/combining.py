"""How each auxiliary output of a batch's parts becomes that of the whole batch."""

from typing import NamedTuple

import jax

from gradtx.train.cutting.dependence import first_of
from gradtx.train.cutting.formula import Formula
from gradtx.train.cutting.reading import Reading
from gradtx.train.cutting.splitter import Splitter
from gradtx.train.cutting.verdicts import Judge, Verdict, reduction_of
from gradtx.train.objective import Objective
from gradtx.train.outputs import Outputs, Reduction


class Combining(NamedTuple):
    """Each list has an entry for each output, and then for each of the formula's statistics.

    Attributes:
        doubts: Why only examples can show that its reduction is right, if so.
        trials: What examples should try, if there are any: those, and what is only assumed.
        refusal: Why some output cannot be combined.
    """

    reductions: tuple[Reduction, ...] = ()
    doubts: tuple[str | None, ...] = ()
    trials: tuple[str | None, ...] = ()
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
    return Combining(tuple(map(reduction_of, reading.outputs)))


def combining(reading: Reading) -> Combining:
    judge = Judge(reading)
    verdicts = [(i, judge.of_output(i)) for i in range(len(reading.outputs))]
    formula = None
    if derived := [position for position, verdict in verdicts if verdict.wants_formula]:
        splitter = Splitter(judge)
        for position in filter(splitter.split, derived):
            verdicts[position] = position, Verdict("first")
        verdicts, formula = verdicts + splitter.verdicts, splitter.formula()

    def named(position: int, text: str | None) -> str | None:
        return text and f"the output{jax.tree_util.keystr(reading.paths[position])} {text}"

    return Combining(
        tuple(verdict.reduction for _, verdict in verdicts),
        tuple(named(position, verdict.doubt) for position, verdict in verdicts),
        tuple(named(position, verdict.doubt or verdict.assumed) for position, verdict in verdicts),
        formula,
        first_of(named(position, verdict.cause) for position, verdict in verdicts),
    )
