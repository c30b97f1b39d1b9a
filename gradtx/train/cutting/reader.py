"""How each output of a loss depends on the batch, read from its traces at two batch sizes."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradtx.train.cutting import owners
from gradtx.train.cutting.dependence import (
    Dependence,
    Doubt,
    first_of,
    inherited,
    is_float,
    shape_of,
)
from gradtx.train.cutting.mixing import with_mixing, without_indices
from gradtx.train.cutting.statistics import EXTREME, result_of
from gradtx.tree.programs import accumulation, called_by, carried_inputs
from gradtx.tree.shards import MeshAxes, as_axes

_COLLECTIVES = ("all_gather", "psum", "ppermute", "all_to_all", "ragged_all_to_all", "pmax", "pmin")


@dataclasses.dataclass(frozen=True)
class Reader:
    """Reads a trace of `n` examples beside its twin of `2n`.

    Attributes:
        axes: The mapped axes over which a collective reaches the whole batch.
    """

    n: int
    axes: MeshAxes = ()

    def outputs(self, small: Any, large: Any, inputs: Sequence[Dependence]) -> list[Dependence]:
        outlines = [[(e.primitive, len(e.invars)) for e in jaxpr.eqns] for jaxpr in (small, large)]
        if outlines[0] != outlines[1]:
            unknown = inherited(inputs)._replace(degree=None).doubting(Doubt.UNROLLED)
            return [unknown] * len(small.outvars)
        known = dict(zip(small.invars, inputs, strict=True))
        constants = getattr(small, "consts", ())
        for var, twin, value in zip(small.constvars, large.constvars, constants, strict=False):
            known[var] = self._constant(value, twin)

        def read(var: Any, twin: Any) -> Dependence:
            if not hasattr(var, "val"):
                return known.get(var, Dependence())
            return self._constant(var.val, twin) if shape_of(var) else _number(var, twin)

        for eqn, twin in zip(small.eqns, large.eqns, strict=True):
            given = list(map(read, eqn.invars, twin.invars))
            step = self._call if _bodies(eqn) else self._operation
            known |= zip(eqn.outvars, step(eqn, twin, given), strict=True)
        return list(map(read, small.outvars, large.outvars))

    def _constant(self, value: Any, twin: Any) -> Dependence:
        """An array that the loss made with NumPy, which may hold a weight for each place."""
        sizes = enumerate(zip(getattr(value, "shape", ()), shape_of(twin), strict=False))
        axes = [axis for axis, pair in sizes if pair == (self.n, 2 * self.n)]
        varies = axes and np.diff(np.asarray(value), axis=axes[0]).any()
        return Dependence(doubts=frozenset([Doubt.BY_PLACE] if varies else []))

    def _operation(self, eqn: Any, twin: Any, given: list[Dependence]) -> list[Dependence]:
        name, given = eqn.primitive.name, without_indices(eqn, given)
        if name.startswith(_COLLECTIVES) and (value := inherited(given)).data:
            axes = as_axes(eqn.params.get("axis_name", eqn.params.get("axes")))
            if set(axes) & set(self.axes):
                return [value._replace(degree=None, gathered=True)] * len(eqn.outvars)
        grown = [_growth(*pair) > 1 for pair in zip(eqn.invars, twin.invars, strict=True)]
        results = []
        for index, out in enumerate(eqn.outvars):
            growth = _growth(out, twin.outvars[index])
            is_round = name == "dynamic_slice" and grown[0]  # a loop's `x[i]`
            value = given[0] if is_round else result_of(eqn, given, grown, out, growth > 1)
            value = with_mixing(eqn, given, index, value, growth, self.n)
            results.append(value if growth else Dependence())  # an empty array holds nothing
        return results

    def _call(self, eqn: Any, twin: Any, given: list[Dependence]) -> list[Dependence]:
        """The outputs of a call, a branch or a loop."""
        name, bodies = eqn.primitive.name, list(zip(_bodies(eqn), _bodies(twin), strict=True))
        # A branch's index and a while loop's condition take the first inputs.
        skipped = len(given) - len(bodies[0][0].invars)
        inputs = self._entered(eqn, given[skipped:])
        found = [self.outputs(*pair, inputs) for pair in bodies]
        if name == "cond":
            return [_either(each, given[0]) for each in zip(*found, strict=True)]
        (results,) = found
        if name in ("scan", "while"):
            return self._loop(eqn, twin, given[skipped:], inputs, results)
        for index, (out, inner) in enumerate(zip(eqn.outvars, bodies[0][0].outvars, strict=True)):
            if shape_of(out) != shape_of(inner):  # put together from the devices' shards
                owned = (
                    owners.placed(x.owners, range(out.aval.ndim), out.aval.shape) for x in given
                )
                whole = next((each for each in owned if each is not None), None)
                results[index] = results[index]._replace(owners=whole)
        return results

    def _entered(self, eqn: Any, given: list[Dependence]) -> list[Dependence]:
        """The inputs as the body has them: one round's slice in a scan, or one device's shard."""
        inputs, rounds = list(given), _rounds(eqn, given)
        # A round that straddles two examples shows the most.
        mixed = [owners.pooled(x, range(1, x.ndim)).ravel() for x in rounds.values()]
        chosen = int(np.argmax(mixed[0] == owners.SEVERAL)) if mixed else 0
        for position, (each, var) in enumerate(zip(given, _bodies(eqn)[0].invars, strict=True)):
            if each.owners is None:
                continue
            if position in rounds:
                own = owners.anonymous(owners.compact(np.asarray(each.owners[chosen])), self.n)
            elif each.owners.ndim > len(shape_of(var)):
                own = np.asarray(each.owners[0])
            elif np.greater(each.owners.shape, shape_of(var)).any():
                own = owners.block(each.owners, shape_of(var), self.n)
            else:
                continue
            inputs[position] = each._replace(owners=own)
        return inputs

    def _loop(
        self,
        eqn: Any,
        twin: Any,
        given: list[Dependence],
        inputs: list[Dependence],
        results: list[Dependence],
    ) -> list[Dependence]:
        """A loop's outputs, from the `results` of its first round."""
        bodies, carried = (_bodies(eqn)[0], _bodies(twin)[0]), carried_inputs(eqn)
        grows = [_growth(*pair) > 1 for pair in zip(eqn.outvars, twin.outvars, strict=True)]
        # A state that starts from zeros, as an RNN's does, holds examples from the second round on.
        fresh = {
            position: new
            for position, new, is_state in zip(carried, results, grows, strict=False)
            if is_state and new.data and not inputs[position].data
        }
        if fresh:
            results = self.outputs(*bodies, [fresh.get(i, x) for i, x in enumerate(inputs)])
        rounds, has_state = _rounds(eqn, given), any(x.data for x in results[: len(carried)])
        if eqn.params.get("length") != twin.params.get("length"):
            results = self._over_examples(eqn, bodies, results, grows)
        is_partial = any(owners.is_partial(each, self.n) for each in rounds.values())
        for index, (value, out) in enumerate(zip(results, eqn.outvars, strict=True)):
            own = value.owners
            if index >= len(carried) and own is not None:
                # A pipeline's state delays the examples by some rounds.
                own = None if rounds and has_state else _stacked(own, rounds, shape_of(out))
            elif own is not None and not 0 <= own.max() < self.n:
                if eqn.primitive.name == "while" and not grows[index]:
                    value = value._replace(degree=None).doubting(Doubt.CARRIED)
                own = None if grows[index] or rounds else own
            if is_partial and value.statistic and value.data:
                value = value.doubting(Doubt.BY_PLACE)
            results[index] = value._replace(owners=own)
        return results

    def _over_examples(
        self, scan: Any, bodies: tuple[Any, Any], first: list[Dependence], grows: list[bool]
    ) -> list[Dependence]:
        """The outputs of a scan over examples or chunks, from those of its `first` round."""
        carried, results = carried_inputs(scan), list(first)
        # Each input stands in for a leaf of the batch, to see which outputs it reaches.
        marks = [Dependence(frozenset([index])) for index in range(len(scan.invars))]
        reach = [each.data for each in self.outputs(*bodies, marks)]
        learnt = {
            index
            for index, new, var in zip(carried, first, scan.outvars, strict=False)
            if new.data and is_float(var) and (new.smooth or not new.trained)
        }
        for output, index in enumerate(carried):
            value, how = first[output], accumulation(bodies[0], [index], output)
            if reach[output] & learnt - {index} or not (how or grows[output]):
                value = value._replace(degree=None, owners=None)
                results[output] = value.doubting(Doubt.CARRIED) if value.data else value
            elif not grows[output]:
                degree = None if value.degree is None else value.degree + (how == "sum")
                curved = EXTREME if how != "sum" and value.trained else value.curved
                results[output] = value._replace(
                    statistic=how, degree=degree, curved=curved, owners=None
                )
        for output, value in enumerate(first[len(carried) :], len(carried)):
            if reach[output] & learnt and scan.params["length"] == self.n:
                cause = "carries a value from one example to the next in a loop"
                results[output] = value._replace(mixed=cause)
            elif reach[output] & learnt:  # or it is a pipeline, whose stages keep them apart
                results[output] = value.doubting(Doubt.CARRIED)
        return results


def _number(var: Any, twin: Any) -> Dependence:
    if not hasattr(twin, "val") or np.array_equal(var.val, twin.val, equal_nan=True):
        return Dependence()
    ratios = (power for power in (1, -1) if np.allclose(twin.val, float(var.val) * 2.0**power))
    return Dependence(degree=next(ratios, None))


def _growth(var: Any, twin: Any) -> float:
    return math.prod(shape_of(twin)) / max(math.prod(shape_of(var)), 1)


def _bodies(eqn: Any) -> list[Any]:
    """The functions that give an operation's outputs. A kernel or a reduction has none."""
    name = eqn.primitive.name
    if name.startswith(("scatter", "reduce", "select_and")):
        return []
    bodies = [eqn.params["body_jaxpr"]] if name == "while" else called_by(eqn)
    sizes = [(len(body.invars), len(body.outvars)) for body in bodies]
    is_call = name in ("cond", "while") or sizes == [(len(eqn.invars), len(eqn.outvars))]
    return bodies if is_call else []


def _either(choices: Sequence[Dependence], index: Dependence) -> Dependence:
    """The output of a branch."""
    varying = [each for each in choices if each.data] or choices
    degrees, statistics = {x.degree for x in varying}, {x.statistic for x in varying}
    return inherited(choices)._replace(
        degree=degrees.pop() if len(degrees) == 1 else None,
        statistic=statistics.pop() if len(statistics) == 1 else "other",
        divisors=frozenset().union(*(each.divisors for each in choices)),
        curved=first_of(each.curved for each in (*choices, index)),
        owners=varying[0].owners,
    )


def _rounds(eqn: Any, given: Sequence[Dependence]) -> dict[int, np.ndarray]:
    """The owners of the inputs from which each round of a scan gets other examples."""
    pairs = enumerate(zip(given, _bodies(eqn)[0].invars, strict=True))
    return {
        position: each.owners
        for position, (each, var) in pairs
        if each.owners is not None and each.owners.ndim > var.aval.ndim and len(each.owners) > 1
    }


def _stacked(own: np.ndarray, rounds: dict[int, np.ndarray], shape: Sequence[int]) -> owners.Owners:
    """Those of a scan's stacked output, from one round's."""
    if not rounds:
        return own[None]
    source = next(iter(rounds.values()))
    source = owners.pooled(source, range(1, source.ndim)) if own.size == 1 else source
    stacked = owners.placed(source, range(source.ndim), shape)
    return stacked if stacked is not None and stacked.shape[1:] == own.shape else None
