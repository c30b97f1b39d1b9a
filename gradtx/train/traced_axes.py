"""What the traced loss says of each weight's axes, for an optimizer that works on matrices."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax

from gradtx.base import PyTree
from gradtx.jaxprs.graph import Graph
from gradtx.jaxprs.uses import roles_of
from gradtx.train.objective import Inputs, Objective
from gradtx.train.tracing import Traces
from gradtx.tree import Axes, FlatTree, Keys
from gradtx.tree.shards import with_auto_axes

_TABLES = ("embedding", "tied")


def axes_in(traces: Traces, graph: Graph, params: PyTree) -> dict[Keys, Axes]:
    """The axes of each leaf whose use can be read from one of the loss's graphs."""
    paths, count = list(FlatTree(params).arrays()), len(graph.inputs)
    batch = range(count - len(traces.batch_inputs(graph)), count)
    roles = roles_of(graph.program, traces.trained, batch)
    return {paths[index]: role.axes for index, role in roles.items()}


def traced_axes(objective: Objective, inputs: Inputs, batch: PyTree, size: int) -> dict[Keys, Axes]:
    """The same from shapes, with a batch of `size` examples in all."""
    found: dict[Keys, Axes] = {}
    # The loss is traced at the size that the step will give it.
    by_device = objective.axes if objective.span_devices is False else ()
    if by_device or objective.loss_per_microbatch:
        size //= objective.microbatches * (objective.devices if by_device else 1)

    def read(inputs: Inputs, batch: PyTree) -> tuple[()]:
        traces = Traces(objective, objective, inputs, batch)
        found.update(axes_in(traces, traces.at(size, by_device), inputs.params))
        return ()

    assert objective.mesh
    jax.eval_shape(with_auto_axes(read, objective.mesh, ()), inputs, batch)
    return found


def refuse_misreading(
    params: PyTree, assumed: Mapping[Keys, Axes], traced: Mapping[Keys, Axes]
) -> None:
    """Refuse an embedding, a tie or an orientation that the optimizer took for something else."""
    tree = FlatTree(params)
    for keys in filter(traced.__contains__, assumed):
        guess, fact, shape = assumed[keys], traced[keys], tree.get(keys).shape
        if fact.kind == "vector":
            continue
        # A last layer may step as a hidden matrix, and any hidden matrix as a head.
        is_other_kind = guess.kind not in (None, fact.kind) and {guess.kind, fact.kind} & {*_TABLES}
        if is_other_kind or (guess.inputs and _matrix(guess, shape) != _matrix(fact, shape)):
            only_said = dataclasses.replace(fact, parts=(), kind=guess.kind and fact.kind)
            raise ValueError(
                f'data_parallel: the optimizer took "{"/".join(keys)}" of shape {shape} for '
                f"{guess}, but the loss uses it as {only_said}. Let it read the loss: "
                "state = dp.init(params, batch=batch). To continue a stored run as it was, give "
                "the optimizer axes=gradtx.find_axes(params)."
            )


def _matrix(axes: Axes, shape: tuple[int, ...]) -> Any:
    """Equal for readings that give the same steps, as a square matrix and its transpose do."""
    sides = [frozenset(a for a in own if shape[a] > 1) for own in (axes.inputs, axes.outputs)]
    return set(sides), axes.sides(shape)
