"""Finding BatchNorm in a trace: the one place where a microbatch keeps its own statistics."""

from collections.abc import Mapping, Sequence

from gradtx.base.dtypes import is_trainable
from gradtx.jaxprs.graph import Node, Value, ancestors, reachable
from gradtx.jaxprs.places import Zone
from gradtx.jaxprs.rules import JOINS
from gradtx.jaxprs.zones import Zones


def batch_statistics(zones: Zones, state: Sequence[int]) -> set[Node]:
    """The sums of activations that go both into these outputs and back to the examples.

    If none of them feeds a layer, the whole batch's sums can be used, and the result is empty.
    """
    graph, axes = zones.graph, zones.comparison.axes
    stored = ancestors(graph.outputs[i] for i in state if is_trainable(graph.outputs[i].aval))
    fed_back = ancestors(axes) if stored else set()
    found = {
        node
        for node in graph.nodes
        if JOINS.get(node.name) == "sum" and node.inputs[0] in axes
        if (total := node.outputs[0]) in stored and total in fed_back and total not in axes
        if zones[total].zone is not Zone.DATA
    }
    return found if any(map(zones.feeds_layer, found)) else set()


def running_averages(
    zones: Zones, state: Mapping[int, Value], losses: Sequence[Value]
) -> list[int]:
    """The outputs that move after each microbatch. `state` has the old value of each output.

    They are the averages, and the counts that go with them. Any other state, such as a teacher's
    weights or a dropout key's count, moves once a step.
    """
    graph = zones.graph
    new = {i: x for i in state if zones[x := graph.outputs[i]].zone in (Zone.SHARED, Zone.EXAMPLES)}
    averages = graph.descendants(x for node in zones.statistics for x in node.outputs)
    averages &= set(new.values())
    used = reachable(averages, lambda x: () if x.node in zones.statistics else x.sources)
    read = ancestors(losses)
    # Equinox counts its updates for a bias correction, and reads that count only in inference.
    counts = {old for old in state.values() if not is_trainable(old.aval) and old not in read}
    return [i for i, x in new.items() if x in averages or state[i] in used | counts]
