"""What the traced loss says of each weight's axes, for an optimizer that works on matrices."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax

from gradtx.base import PyTree
from gradtx.base.dtypes import is_trainable
from gradtx.jaxprs.graph import Graph, ancestors
from gradtx.jaxprs.uses import roles_of
from gradtx.train.objective import Inputs, Objective
from gradtx.train.tracing import Traces
from gradtx.tree import Axes, FlatTree, Keys
from gradtx.tree.axes import Role
from gradtx.tree.axis_spec import completed
from gradtx.tree.shards import MeshAxes, with_auto_axes

_TABLES = ("embedding", "tied")


def roles_in(traces: Traces, graph: Graph, params: PyTree) -> dict[Keys, Role]:
    """The role of each leaf whose use one of the loss's graphs shows, for one example."""
    paths, count, batch = (
        list(FlatTree(params).arrays()),
        len(graph.inputs),
        traces.batch_inputs(graph),
    )
    roles = roles_of(graph.program, traces.trained, range(count - len(batch), count))
    state = jax.tree.leaves(traces.structure.unflatten(graph.outputs).model_state)
    measured = ancestors(value for value in state if is_trainable(value.aval))
    return {
        paths[i]: Role(role.axes, role.tokens / batch[0].shape[0], graph.inputs[i] in measured)
        for i, role in roles.items()
    }


def traced_part(objective: Objective, size: int) -> tuple[int, MeshAxes]:
    """The examples that the loss gets of a batch of `size`, and the axes that it is mapped over."""
    if objective.span_devices is False:
        return size // objective.microbatches // objective.devices, objective.axes
    return size // objective.microbatches if objective.loss_per_microbatch else size, ()


def read_roles(objective: Objective, inputs: Inputs, batch: PyTree, size: int) -> dict[Keys, Role]:
    """`roles_in` from shapes, with a batch of `size` examples in all."""
    found: dict[Keys, Role] = {}

    def read(inputs: Inputs, batch: PyTree) -> tuple[()]:
        traces = Traces(objective, objective, inputs, batch)
        found.update(roles_in(traces, traces.at(*traced_part(objective, size)), inputs.params))
        return ()

    assert objective.mesh
    jax.eval_shape(with_auto_axes(read, objective.mesh, ()), inputs, batch)
    return found


def refuse_misreading(
    params: PyTree, assumed: Mapping[Keys, Axes], traced: Mapping[Keys, Role]
) -> None:
    """Refuse an embedding, a tie or an orientation that the optimizer took for something else."""
    tree = FlatTree(params)
    for keys in filter(traced.__contains__, assumed):
        guess, shape = assumed[keys], tree.get(keys).shape
        fact = completed(Axes(guess.layers, guess.experts), traced[keys].axes)
        if fact.kind in ("vector", None):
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
