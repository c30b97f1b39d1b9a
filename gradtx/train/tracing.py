"""A function of the batch, traced at any batch size that an analysis asks for."""

import contextvars
import functools
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp

from gradtx.base import PyTree
from gradtx.base.context import setting
from gradtx.base.dtypes import is_trainable
from gradtx.jaxprs.comparison import Comparison, Sizes
from gradtx.jaxprs.equations import last_user_line, named_axes
from gradtx.jaxprs.gathers import DATA, Gathering, Origin, Weight
from gradtx.jaxprs.graph import Graph, Node, Value
from gradtx.jaxprs.interpreter import Apply, bind, run_graph, traced
from gradtx.jaxprs.places import Place, Zone
from gradtx.jaxprs.split import Unsplittable
from gradtx.jaxprs.zones import Knowledge, Zones
from gradtx.sharding.mesh import without_axes
from gradtx.train.objective import Inputs, Objective
from gradtx.train.trained import overwritten_leaves
from gradtx.tree.shards import MeshAxes, varying_like

# Whether the function being traced will be split as a whole, so that `microbatched` need not loop.
IS_SPLIT = contextvars.ContextVar("is_split", default=False)
# What a function raises on a batch of a size that it was not written for.
_OTHER_SIZE = (TypeError, ValueError, IndexError, AssertionError)


class Traces:
    """The graphs of `function(inputs, batch)`. Their inputs are the leaves of both, in that order.

    With `is_whole`, a mapped function sees one device, so that `psum(len(x))` is `len(x)`, and
    `axis_index` is 0.

    Attributes:
        trained: The positions of the trained parameters among those inputs.
        structure: That of the function's result, once it has been traced.
        names_data_axes: Whether it has a collective over the data axes of a mesh.
    """

    def __init__(
        self,
        objective: Objective,
        function: Callable[[Inputs, PyTree], PyTree],
        inputs: Inputs,
        batch: PyTree,
        *,
        is_split: bool = False,
        is_whole: bool = False,
    ) -> None:
        self._objective, self._function, self._is_split = objective, function, is_split
        self._inputs, self._batch = jax.tree.map(jax.typeof, (inputs, batch))
        params = jax.tree.leaves(inputs.params)
        self.trained = [index for index, leaf in enumerate(params) if is_trainable(leaf)]
        # The gradient of an fp8 scale is its new value, and no sum over the examples.
        overwritten = overwritten_leaves(inputs.params)
        self._summed = [index for n, index in enumerate(self.trained) if n not in overwritten]
        self.structure: Any = None
        self.names_data_axes = False
        self._collapsed = objective.axes if is_whole or objective.mesh else ()
        self.gradient_path = functools.cache(self._gradient_path)
        self._graphs: dict[tuple[int, MeshAxes], Graph] = {}

    def at(self, size: int, manual: MeshAxes = ()) -> Graph:
        """The graph for `size` examples, as global arrays or in a `shard_map` over some axes."""
        if (size, manual) not in self._graphs:
            self._graphs[size, manual] = self._traced(size, manual)
        return self._graphs[size, manual]

    def _traced(self, size: int, manual: MeshAxes) -> Graph:
        batch = jax.tree.map(lambda x: x.update(shape=(size, *x.shape[1:])), self._batch)
        axes = self._objective.axes if self._objective.mesh else ()
        found: list[tuple[Graph, Any]] = []

        def trace(**options: Any) -> None:
            mesh = jax.sharding.get_abstract_mesh()
            types = jax.tree.map(lambda x: _on(mesh, x) if axes else x, (self._inputs, batch))
            with setting(IS_SPLIT, self._is_split):
                found.append(traced(self._function, *types, **options))

        if not manual:
            trace(axis_env=[(axis, 1) for axis in self._collapsed])
        elif set(manual) <= set(jax.sharding.get_abstract_mesh().manual_axes):  # called by the loop
            trace()
        else:
            jax.make_jaxpr(in_shard_map(trace, manual, (), None))()
        ((graph, self.structure),) = found
        if manual or not named_axes(graph.program) & set(self._collapsed):
            return graph
        self.names_data_axes = True
        apply = functools.partial(_on_one_device, self._collapsed)
        return traced(lambda x: run_graph(graph, x, apply), [x.aval for x in graph.inputs])[0]

    def at_other_size(self, size: int, manual: MeshAxes = ()) -> Graph:
        try:
            return self.at(size, manual)
        except _OTHER_SIZE as error:
            raise Unsplittable(
                f"{last_user_line(error)} fails on a batch of {size} examples, as shown above",
                "Take sizes from the batch, as in x.reshape(len(x), -1), and put each group of "
                "examples in one row.",
            ) from error

    def runs_at(self, size: int) -> bool:
        try:
            self.at(size)
        except Exception:  # a function may object to a size in any way
            return False
        return True

    def losses(self, graph: Graph) -> list[Value]:
        """The outputs of a loss's graph that are its terms."""
        return list(self.structure.unflatten(graph.outputs).terms.values())

    def _gradient_path(self, graph: Graph) -> set[Value]:
        return graph.gradient_path(self.losses(graph), [graph.inputs[i] for i in self.trained])

    def state_inputs(self, graph: Graph) -> list[Value]:
        """The inputs of a graph that are the model state's leaves."""
        own = jax.tree.structure((self._inputs, self._batch))
        return jax.tree.leaves(jax.tree.unflatten(own, graph.inputs)[0].model_state)

    def batch_inputs(self, graph: Graph) -> list[Value]:
        return graph.inputs[len(jax.tree.leaves(self._inputs)) :]

    def zones(self, comparison: Comparison, knowledge: Knowledge, **options: Any) -> Zones:
        shared, examples = map(len, map(jax.tree.leaves, (self._inputs, self._batch)))
        zone = Zone.DATA if knowledge is Knowledge.BATCH else Zone.EXAMPLES
        places = [Place(Zone.SHARED)] * shared + [Place(zone, Fraction(1))] * examples
        weights = [comparison.graph.inputs[index] for index in self._summed]
        return Zones(comparison, places, weights, knowledge, **options)

    def compared(self, whole: int, part: int, run: int, manual: MeshAxes = ()) -> Comparison:
        """JAX leaves out some operations for a single example, so the smaller trace has several."""
        sample = part if 1 < part != whole else 2 if whole != 2 else 4
        graphs = self.at_other_size(whole), self.at_other_size(sample, manual)
        return Comparison(*graphs, Sizes(whole, sample, part, run))


def _on(mesh: Any, aval: Any) -> Any:
    return aval.update(sharding=jax.NamedSharding(mesh, jax.P()))


def in_shard_map(function: Callable[..., Any], axes: MeshAxes, ins: Any, outs: Any) -> Any:
    # The check would reject ordinary models, such as a scan whose carry starts at zero.
    specs = {"in_specs": ins, "out_specs": outs}
    return jax.shard_map(function, **specs, axis_names=set(axes), check_vma=False)


def _on_one_device(axes: MeshAxes, node: Node, args: list[Any]) -> list[Any]:
    """On global arrays the batch is whole, so a collective over the data axes has one member."""
    run: Callable[[], list[Any]] = functools.partial(bind, node, args)
    # Only this operation is mapped: around the whole loss, `vmap` would reach too much.
    named = [axis for axis in axes if axis in named_axes(node.eqn)]
    for axis in named:
        run = jax.vmap(run, axis_name=axis, axis_size=1)
    if not named:
        return run()
    pairs = zip(run(), node.outputs, strict=True)
    return [varying_like(result[(0,) * len(named)], value.aval) for result, value in pairs]


def with_gathers(
    objective: Objective, function: Callable[[Inputs, PyTree], PyTree], mapped: MeshAxes = ()
) -> Callable[[Inputs, PyTree], PyTree]:
    """`function(inputs, data)`, with FSDP's weights gathered where they are used.

    The caller maps it over the axes `mapped`, so they are left out of its sharding constraints.
    """
    if not objective.mesh or not objective.is_fsdp or objective.explicit_sharding:
        return function
    has_model_axes = objective.mesh.size > objective.devices

    def gathering(inputs: Inputs, data: PyTree) -> PyTree:
        origins: list[Origin] = [
            Weight(x, without_axes(x, objective.axes)) for x in objective.splits
        ]
        origins += [None] * len(jax.tree.leaves((inputs.model_state, inputs.key)))
        # Another network's parameters may be sharded too.
        origins += [Weight()] * len(jax.tree.leaves(inputs.loss_args))
        origins += [DATA] * len(jax.tree.leaves(data))
        graph, structure = traced(function, inputs, data)
        apply = Gathering(graph, origins, has_model_axes, mapped)
        return structure.unflatten(run_graph(graph, jax.tree.leaves((inputs, data)), apply))

    return gathering


def guarding_division(nodes: Sequence[Node] | set[Node], is_empty: jax.Array) -> Apply:
    """If `is_empty`, these nodes take a scalar divisor of 0 as 1, so that an empty mean is 0.

    A term with nothing to average would otherwise put NaN into the other terms' gradient.
    """

    def apply(node: Node, args: list[Any]) -> list[Any]:
        if node.name == "div" and node in nodes and not jnp.ndim(args[1]):
            with node.eqn.ctx.manager:
                is_zero = is_empty & (args[1] == 0)
                args = [args[0], jnp.where(is_zero, jnp.ones_like(args[1]), args[1])]
        return bind(node, args)

    return apply
