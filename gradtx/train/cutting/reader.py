"""How each output of a loss depends on the batch, read from its traces at two batch sizes."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax

from gradtx.train.cutting import owners
from gradtx.train.cutting.bodies import bodies_of, entered, rounds_of, stacked_owners, unsharded
from gradtx.train.cutting.constants import constant
from gradtx.train.cutting.dependence import (
    Dependence,
    Doubt,
    first_of,
    inherited,
    is_float,
)
from gradtx.train.cutting.linearity import with_linearity
from gradtx.train.cutting.mixing import numbers_places, with_mixing, without_indices
from gradtx.train.cutting.statistics import EXTREME, branched, result_of
from gradtx.tree.programs import accumulation, carried_inputs, traced_shape
from gradtx.tree.shards import MeshAxes, as_axes

_COLLECTIVES = ("all_gather", "psum", "ppermute", "all_to_all", "ragged_all_to_all", "pmax", "pmin")
_REDUCTIONS = {
    "psum": jax.lax.reduce_sum_p,
    "pmax": jax.lax.reduce_max_p,
    "pmin": jax.lax.reduce_min_p,
}
_REPEATING = ("scan", "while", "shard_map")


@dataclasses.dataclass(frozen=True)
class Reader:
    """Reads a trace of `n` examples beside its twin of `2n`.

    Attributes:
        axes: The mapped axes over which the batch is split.
        microbatches: Into how many parts each device cuts it. No collective reaches the others.
        in_loop: Whether the trace is one round's, or one device's, and stands for all.
    """

    n: int
    axes: MeshAxes = ()
    microbatches: int = 1
    in_loop: bool = False

    def outputs(self, small: Any, large: Any, inputs: Sequence[Dependence]) -> list[Dependence]:
        return list(map(self.values(small, large, inputs), small.outvars, large.outvars))

    def values(
        self, small: Any, large: Any, inputs: Sequence[Dependence]
    ) -> Callable[[Any, Any], Dependence]:
        """What is known of each variable, given it and its twin."""
        if _outline(small) != _outline(large):
            return lambda *_: inherited(inputs)._replace(degree=None).doubting(Doubt.UNROLLED)
        known = dict(zip(small.invars, inputs, strict=True))
        devices = jax.lax.axis_size(self.axes) if self.axes else None
        constants = (getattr(each, "consts", ()) for each in (small, large))
        for var, value, other in zip(small.constvars, *constants, strict=False):
            known[var] = constant(value, other, self.n)

        def read(var: Any, twin: Any) -> Dependence:
            if not hasattr(var, "val"):
                return known.get(var, Dependence())
            value = constant(var.val, getattr(twin, "val", var.val), self.n)
            return value._replace(is_scaled_up=not traced_shape(var) and bool(var.val == devices))

        for eqn, twin in zip(small.eqns, large.eqns, strict=True):
            given = list(map(read, eqn.invars, twin.invars))
            step = self._call if bodies_of(eqn) else self._operation
            known |= zip(eqn.outvars, step(eqn, twin, given), strict=True)
        return read

    def _operation(self, eqn: Any, twin: Any, given: list[Dependence]) -> list[Dependence]:
        eqn = _without_vmap(eqn)
        name, given = eqn.primitive.name, without_indices(eqn, given)
        if name in ("optimization_barrier", "device_put", "pvary"):
            return given
        grown = [_growth(*pair) > 1 for pair in zip(eqn.invars, twin.invars, strict=True)]
        has_data = any(each.data for each in given)
        is_exchange = has_data and set(_axes_of(eqn)) & set(self.axes)
        is_gathered = is_exchange and name.startswith("all_gather")
        if is_exchange:
            if self.microbatches == 1:
                return [_exchanged(name, each) for each in given[: len(eqn.outvars)]]
            if name.startswith("psum"):
                return [each._replace(is_total=True) for each in given]
        results = []
        for index, out in enumerate(eqn.outvars):
            growth = _growth(out, twin.outvars[index])
            is_indexed = name == "dynamic_slice" and grown[0]
            value = given[0] if is_indexed else result_of(eqn, given, grown, out, growth > 1)
            value = with_linearity(eqn, given, value, growth > 1, self.n)
            value = with_mixing(eqn, given, index, value, growth, self.n)
            value = value._replace(is_total=True) if is_gathered else value
            # In a loop, `x[i]` stands for every round's.
            is_pick = is_indexed and not self.in_loop and owners.is_anonymous(value.owners, self.n)
            if is_pick or (not has_data and numbers_places(eqn, twin, self.n)):
                value = value.doubting(Doubt.BY_PLACE)
            results.append(value if growth else Dependence())  # an empty array holds nothing
        return results

    def _call(self, eqn: Any, twin: Any, given: list[Dependence]) -> list[Dependence]:
        """The outputs of a call, a branch or a loop."""
        name, bodies = eqn.primitive.name, list(zip(bodies_of(eqn), bodies_of(twin), strict=True))
        # A branch's index and a while loop's condition take the first inputs.
        skipped = len(given) - len(bodies[0][0].invars)
        inputs = entered(eqn, given[skipped:], self.n)
        inner = dataclasses.replace(self, in_loop=self.in_loop or name in _REPEATING)
        found = [inner.outputs(*pair, inputs) for pair in bodies]
        if name == "cond":
            results = [_either(each, given[0]) for each in zip(*found, strict=True)]
            is_pick = given[0].owners is not None and not self.in_loop
            return [each.doubting(Doubt.BY_PLACE) for each in results] if is_pick else results
        (results,) = found
        if name in ("scan", "while"):
            return inner._loop(eqn, twin, given[skipped:], inputs, results)
        outputs = zip(results, eqn.outvars, bodies[0][0].outvars, strict=True)
        return [
            x
            if traced_shape(out) == traced_shape(own)
            else x._replace(owners=unsharded(x.owners, given, out))
            for x, out, own in outputs
        ]

    def _loop(
        self,
        eqn: Any,
        twin: Any,
        given: list[Dependence],
        inputs: list[Dependence],
        results: list[Dependence],
    ) -> list[Dependence]:
        """A loop's outputs, from the `results` of its first round."""
        bodies, carried = (bodies_of(eqn)[0], bodies_of(twin)[0]), carried_inputs(eqn)
        grows = [_growth(*pair) > 1 for pair in zip(eqn.outvars, twin.outvars, strict=True)]
        is_over_examples = eqn.params.get("length") != twin.params.get("length")
        # A state that starts from zeros, as an RNN's does, holds data from the second round on.
        fresh = {
            position: new
            for position, new, is_state in zip(carried, results, grows, strict=False)
            if (is_state or (new.statistic and not is_over_examples)) and not inputs[position].data
        }
        if any(each.data for each in fresh.values()):
            results = self.outputs(*bodies, [fresh.get(i, x) for i, x in enumerate(inputs)])
        rounds, has_state = rounds_of(eqn, given), any(x.data for x in results[: len(carried)])
        if is_over_examples:
            results = self._over_examples(eqn, bodies, inputs, results, grows)
        is_partial = any(owners.is_partial(each, self.n) for each in rounds.values())
        for index, (value, out) in enumerate(zip(results, eqn.outvars, strict=True)):
            own = value.owners
            if index >= len(carried) and own is not None:
                # A pipeline's state delays the examples by some rounds.
                own = (
                    None if rounds and has_state else stacked_owners(own, rounds, traced_shape(out))
                )
            elif owners.is_anonymous(own, self.n) or owners.has_several(own):
                if eqn.primitive.name == "while" and not grows[index]:
                    value = value._replace(degree=None).doubting(Doubt.CARRIED)
                own = None if grows[index] or rounds else own
            if is_partial and value.statistic and value.data:
                value = value.doubting(Doubt.BY_PLACE)
            results[index] = value._replace(owners=own, number=None)
        return results

    def _over_examples(
        self,
        scan: Any,
        bodies: tuple[Any, Any],
        inputs: list[Dependence],
        first: list[Dependence],
        grows: list[bool],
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
                value = value._replace(mixed=None) if value.pooling == how else value
                has_start = how == "sum" and inputs[index].number != 0 and not inputs[index].data
                results[output] = value._replace(
                    derived=value.derived or has_start,
                    statistic=how,
                    degree=degree,
                    curved=curved,
                    owners=None,
                )
        for output, value in enumerate(first[len(carried) :], len(carried)):
            if reach[output] & learnt and scan.params["length"] == self.n:
                cause = "carries a value from one example to the next in a loop"
                results[output] = value._replace(mixed=cause)
            elif reach[output] & learnt:  # or it is a pipeline, whose stages keep them apart
                results[output] = value.doubting(Doubt.CARRIED)
        return results


def _axes_of(eqn: Any) -> MeshAxes:
    """Those of a collective: the names of mapped axes, or positions that `vmap` gave them."""
    if not eqn.primitive.name.startswith(_COLLECTIVES):
        return ()
    return as_axes(eqn.params.get("axis_name", eqn.params.get("axes")))


def _without_vmap(eqn: Any) -> Any:
    """Over an axis of `vmap`, as in Equinox's BatchNorm, a collective is a plain reduction."""
    reduction = _REDUCTIONS.get(eqn.primitive.name)
    is_plain = reduction and all(isinstance(axis, int) for axis in _axes_of(eqn))
    return eqn.replace(primitive=reduction) if is_plain else eqn


def _outline(jaxpr: Any) -> list[Any]:
    return [(eqn.primitive, len(eqn.invars), len(eqn.outvars)) for eqn in jaxpr.eqns]


def _growth(var: Any, twin: Any) -> float:
    return math.prod(traced_shape(twin)) / max(math.prod(traced_shape(var)), 1)


def _either(choices: Sequence[Dependence], index: Dependence) -> Dependence:
    """The output of a branch."""
    varying = [each for each in choices if each.data] or choices
    degrees, statistics = {x.degree for x in varying}, {x.statistic for x in varying}
    value = inherited(choices)._replace(
        degree=degrees.pop() if len(degrees) == 1 else None,
        statistic=statistics.pop() if len(statistics) == 1 else "other",
        divisors=frozenset().union(*(each.divisors for each in choices)),
        curved=first_of(each.curved for each in (*choices, index)),
        derived=bool(index.statistic) or any(each.derived for each in choices),
        elements=varying[0].elements if len({x.elements for x in varying}) == 1 else None,
        owners=varying[0].owners,
    )
    return branched(value, index)


def _exchanged(name: str, value: Dependence) -> Dependence:
    """The result of a collective that reaches the whole batch."""
    if not value.statistic:
        value = inherited([value])._replace(degree=None, gathered=True)
        is_whole = name.startswith("all_gather")
        return value._replace(data=frozenset(), shared=True) if is_whole else value
    curved = None if name in ("pmax", "pmin") and value.curved == EXTREME else value.curved
    unequal = "averages the devices' means over counts in the data" if any(value.divisors) else None
    return inherited([value])._replace(
        data=frozenset(),
        degree=value.degree,
        mixed=value.mixed or curved or unequal,
        shared=True,
        is_total=name.startswith("psum"),
    )
