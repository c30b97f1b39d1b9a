"""A traced function as three stages, of which only the middle one sees the model's activations.

    shared, rows = prepare(batch)                  # data that needs the whole batch
    results = [part(shared, row) for row in rows]  # the network, one microbatch at a time
    outputs = tail(join(results))                  # all the rest, once

The results that cross from the loop to the tail are sums, extremes and per-example arrays. Each
stage is a `Stage` on the same graph, so it computes only what the next one reads.
"""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.base.dtypes import is_trainable
from gradtx.jaxprs import opaque
from gradtx.jaxprs.equations import user_line
from gradtx.jaxprs.graph import Block, Graph, Marked, Node, Scan, Value
from gradtx.jaxprs.interpreter import Apply, Key, Stage, Step, bind, run_nodes, whole_step
from gradtx.jaxprs.joins import Join
from gradtx.jaxprs.places import Zone
from gradtx.jaxprs.rules import Width
from gradtx.jaxprs.zones import Zones
from gradtx.tree.shards import as_varying

# In the loop, an array's form is the width at which it is cut, None if it is not, or one of these.
_SHARE = "the microbatch's share of a total"
_OWN = "as the function computes it on the microbatch alone"
_MARK_IT = (
    "If that code treats each example separately, as a sort by expert does and an MoE's capacity "
    "limit does not, wrap it in gradtx.per_example."
)


class Unsplittable(Exception):
    """The model itself would have to run on the whole batch. The text says where and why.

    Attributes:
        fix: A sentence that says how to change the function, where the cause's own text does not.
    """

    def __init__(self, cause: str, fix: str = "") -> None:
        super().__init__(cause)
        self.fix = fix


class Crossing(NamedTuple):
    """An array that passes between the loop and another stage, with its form in the loop."""

    value: Value
    form: Hashable
    join: Join


class Prepared(NamedTuple):
    """What the loop gets from the data: arrays for every microbatch, and a row for each."""

    shared: list[jax.Array]
    rows: list[jax.Array]


class Split:
    """The three stages of a function.

    Attributes:
        crossings: What the tail reads of the loop's results.
        live: The positions of those crossings that the loss has a gradient for.
        rows: What the loop reads of the data.
        tail: The stage that gives all outputs that are not carried.
        loss: The stage that gives only the losses, with none of the function's effects.
    """

    def __init__(
        self,
        zones: Zones,
        at_part_size: Callable[[], Graph],
        *,
        losses: Sequence[Value] = (),
        carried: Sequence[int] = (),
        is_batch_at_hand: bool = True,
    ) -> None:
        """Split a function, or raise `Unsplittable`.

        Args:
            zones: The function's graph, analysed.
            at_part_size: Its graph for one microbatch, which is called only if that is needed.
            losses: The outputs that will be differentiated.
            carried: The positions of the outputs that each microbatch computes, and the tail not.
            is_batch_at_hand: With False, the loop takes the data's totals too.
        """
        self.zones, self.carried, self._is_at_hand = zones, carried, is_batch_at_hand
        self.graph, self._comparison = zones.graph, zones.comparison
        self._at_part_size = at_part_size
        self._differentiated = self.graph.gradient_path(losses, zones.varied)
        outputs = [(x, None) for i, x in enumerate(self.graph.outputs) if i not in carried]
        effects = filter(None, map(whole_step, self.graph.effects))
        self.tail = Stage(self.graph.body, outputs, self._in_tail, effects)
        self.loss = Stage(self.graph.body, [(x, None) for x in losses], self._in_tail)
        # A loss that passes through a Ref or a callback may depend on any effect before it.
        self.has_pure_loss = self.loss.steps.keys().isdisjoint(self.graph.effects)
        self.crossings = list(filter(None, (self._crossing(x) for x, _ in self.tail.imports)))
        self.live = [
            index
            for index, each in enumerate(self.crossings)
            if each.value in (self._differentiated if self.has_pure_loss else zones.trained)
            and is_trainable(each.value.aval)
        ]
        self._refuse_layers(self.tail)
        self._loop = functools.cache(self._loop_for)
        loop = self._loop(tuple(range(len(self.crossings))))
        data = [key for key in loop.imports if zones[key[0]].zone > Zone.SHARED]
        self._shared = [key for key in data if key[1] is None]
        self.rows = [self._rows(value, form) for value, form in data if form is not None]
        wanted = [(x, None) for x in (*(x for x, _ in self._shared), *(x.value for x in self.rows))]
        self._data = Stage(self.graph.body, wanted, lambda key: whole_step(key[0]))

    def total_types(self) -> list[jax.ShapeDtypeStruct]:
        """The shapes and dtypes of the joined crossings."""
        values = (each.value for each in self.crossings)
        return [jax.ShapeDtypeStruct(x.stacked_shape, x.aval.dtype) for x in values]

    def prepare(self, inputs: Sequence[jax.Array]) -> Prepared:
        """What the loop needs of the data. The rows are not yet cut into microbatches."""
        arrays = _in_ambient_mesh(self._data(self._given(inputs), bind))
        return Prepared(arrays[: len(self._shared)], arrays[len(self._shared) :])

    def part(
        self, chosen: Sequence[int], inputs: Sequence[jax.Array], data: Prepared, first: jax.Array
    ) -> tuple[list[jax.Array], list[jax.Array]]:
        """Some crossings and the carried outputs, for the microbatch that starts at `first`."""
        keys = [*self._shared, *((each.value, each.form) for each in self.rows)]
        given = self._given(inputs, zip(keys, [*data.shared, *data.rows], strict=True))
        sizes, twins = self._comparison.sizes, self._comparison.twins
        over_examples = (scan for scan, width in self.zones.scans.items() if width)
        lengths = {x: x.eqn.params["length"] * sizes.part // sizes.whole for x in over_examples}
        loop = self._loop(tuple(chosen))
        given |= {(value, None): self._for_the_loop(value) for value in loop.constants}
        results = _in_ambient_mesh(loop(given, first, lengths, twins))
        return results[: len(chosen)], results[len(chosen) :]

    def _for_the_loop(self, value: Value) -> Any:
        """A literal's type names the whole trace's mesh, and the loop may be inside `shard_map`."""
        if isinstance(value.constant, jax.Array):
            return value.constant
        if self._comparison.is_fixed(value):
            return self._comparison.values[value].constant
        return np.asarray(value.constant, value.aval.dtype)

    def finish(
        self,
        stage: Stage,
        inputs: Sequence[jax.Array],
        totals: Sequence[jax.Array],
        apply: Apply = bind,
        constants: Mapping[Value, Any] = {},
    ) -> list[jax.Array]:
        """Run `tail` or `loss` on the joined crossings, with any constants replaced."""
        arrays = dict(zip((each.value for each in self.crossings), totals, strict=True))
        others = (((value, None), x) for value, x in (arrays | dict(constants)).items())
        return _in_ambient_mesh(stage(self._given(inputs, others), apply))

    def _given(self, inputs: Sequence[jax.Array], others: Any = ()) -> dict[Key, Any]:
        # The loop is given the inputs that come before the batch's.
        own = zip(((x, None) for x in self.graph.inputs), inputs, strict=False)
        pairs = itertools.chain(own, others)
        return {key: _as_traced(array, key[0]) for key, array in pairs if array is not None}

    def runs_model(self, chosen: Sequence[int]) -> bool:
        """Whether these crossings take a pass through the model."""
        steps = self._loop(tuple(chosen)).steps
        return any(not self.zones.trained.isdisjoint(node.outputs) for node in filter(None, steps))

    def whole_arrays(self) -> Iterator[tuple[str, int]]:
        """The line and the bytes of each array outside the loop that grows with the batch."""
        for stage in (self._data, self.tail):
            made = (key for steps in stage.steps.values() for step in steps for key in step.gives)
            for value, _ in itertools.chain(stage.imports, made):
                if value.node and self._grows(value):
                    size = math.prod(value.stacked_shape)
                    yield user_line(value.node.source.traceback), size * value.aval.dtype.itemsize

    def _grows(self, value: Value) -> bool:
        is_fixed = self._comparison.fits(value) and value not in self._comparison.axes
        return not is_fixed or any(self.zones.scans.get(scan, True) for scan in value.scans)

    def _refuse_layers(self, stage: Stage) -> None:
        for node in self.graph.nodes:
            is_outside = node in stage.steps and self.zones.is_layer(node)
            if is_outside and any(map(self._grows, (*node.inputs, *node.outputs))):
                raise self._refusal(node)

    def _refusal(self, layer: Node) -> Unsplittable:
        node, fix = self.zones[layer.outputs[0]].cause or layer, _MARK_IT
        marked = next((block for block in node.blocks if isinstance(block, Marked)), None)
        if marked in self._comparison.twins:
            deed = "is inside per_example, but returns an array with no entry for each example"
            fix = "Take sums and means over the batch outside per_example."
        elif not all(each in self._comparison.twins for each in (*node.blocks, node)):
            deed = "runs other operations at each batch size, as a Python loop over examples does"
        elif node in self.zones.local and opaque.is_opaque(node):
            deed = "has a result that is not a plain sum over the examples"
            fix = "Return the sum from that function, and divide outside it."
        elif node in self.zones.local:
            deed, fix = "computes a statistic over the batch and applies it to each example", ""
        else:
            deed = f"may mix examples (in the operation {node.name})"
        cause, place = (user_line(each.source.traceback) for each in (node, layer))
        return Unsplittable(
            f"{cause} {deed}, so the layer at {place} would need the whole batch at once", fix
        )

    def _crossing(self, value: Value) -> Crossing | None:
        """How the tail gets an array from the loop, or None if it computes the array itself."""
        place, local = self.zones[value], value.node and self.zones.local.get(value.node)
        if place.zone is Zone.EXAMPLES:
            if value in self._comparison.axes or place.width:
                is_cheap = value not in self.zones.batched and value not in self.zones.trained
                return None if is_cheap else self._rows(value, place.width)
            return Crossing(value, None, Join("mean" if is_trainable(value.aval) else "max"))
        join = local.joins.get(value) if local else None
        if join in (None, "same") or (place.zone is Zone.DATA and self._is_at_hand):
            return None
        # An extreme's gradient is shared among all its ties, which no microbatch can count.
        if join != "sum" and value in self._differentiated:
            return None
        return Crossing(value, _SHARE, Join(join or ""))

    def _rows(self, value: Value, width: Any) -> Crossing:
        sizes, scans = self._comparison.sizes, value.scans
        width = width or Fraction(value.shape[self._comparison.axes[value]], sizes.whole)
        over_examples = (axis for axis, scan in enumerate(scans) if self.zones.scans.get(scan))
        axis = next(over_examples, len(scans) + self._comparison.axes.get(value, 0))
        return Crossing(value, width, Join("rows", axis, int(width * sizes.run)))

    def _in_tail(self, key: Key) -> Step | None:
        return None if self._crossing(key[0]) else whole_step(key[0])

    def _loop_for(self, chosen: tuple[int, ...]) -> Stage:
        wanted = [(self.crossings[index].value, self.crossings[index].form) for index in chosen]
        carried = [self._key(self.graph.outputs[i], None, is_own=True) for i in self.carried]
        return Stage(self.graph.body, wanted + carried, self._in_loop)

    def _key(self, value: Value, width: Hashable, *, is_own: bool = False) -> Key:
        place = self.zones[value]
        if value in self._comparison.axes:
            return value, width
        if is_own and place.zone is Zone.SHARED and value in self._sized:
            return value, _OWN
        return value, place.width

    @functools.cached_property
    def _sized(self) -> set[Value]:
        """What depends on a number that changes with the batch size, such as a mean's divisor."""
        constants = (x for x in self.graph.values if x.constant is not None)
        return self.graph.descendants(x for x in constants if not self._comparison.is_fixed(x))

    @functools.cached_property
    def _after_statistics(self) -> set[Value]:
        return self.graph.descendants(x for node in self.zones.statistics for x in node.outputs)

    def _in_loop(self, key: Key) -> Step | None:
        value, form = key
        zones, node = self.zones, self.zones.marked.get(value, value.node)
        is_data = zones[value].zone is Zone.DATA
        if form is _OWN and node is None:
            return self._own_constant(value)
        if node is None or (is_data and form is None):
            return None
        is_own = form is _OWN or value in self._after_statistics
        if isinstance(node, Scan):
            needs = [self._key(link, form, is_own=is_own) for link in value.links]
            is_cut = node in zones.scans and self._comparison.fits(value)
            return Step(node, needs, [key]) if is_cut else None
        if node in zones.unchanged:
            needs = [self._key(x, None, is_own=is_own) for x in node.inputs]
            gives = [(x, form) for x in node.outputs]
            return Step(node, needs, gives, functools.partial(self._run, node, None))
        if node not in zones.local:
            return None
        rule, unit, _ = zones.local[node]
        if isinstance(form, Fraction) and (wanted := form / rule.ratios[value]) != unit:
            if is_data and (opaque.is_opaque(node) or not zones.allows(rule, wanted)):
                return None
            unit = wanted
        assert unit is not None
        widths = {x: ratio * unit for x, ratio in rule.ratios.items()}
        needs = [self._key(x, widths.get(x)) for x in rule.inputs]
        gives = [
            (x, widths.get(x, None if zones[x].zone is Zone.EXAMPLES else _SHARE))
            for x in node.outputs
        ]
        return Step(node, needs, gives, functools.partial(self._run, node, widths.get(value)))

    def _own_constant(self, value: Value) -> Step:
        sizes, number = self._comparison.sizes, self._comparison.values[value].constant
        if sizes.part != sizes.sample:
            if (factor := self._comparison.count_per_example(value)) is None:
                raise Unsplittable(
                    "the model computes batch statistics, but each microbatch has only one example"
                )
            number = np.asarray(factor * sizes.part, value.aval.dtype)
        return Step(None, [], [(value, _OWN)], lambda *_: [number])

    def _run(
        self, node: Node, width: Width | None, first: jax.Array, args: list[jax.Array]
    ) -> list[jax.Array]:
        local, twin = self.zones.local.get(node), self._comparison.twins[node]
        if local and local.rule.run:
            assert width is not None
            return local.rule.run(first, width, args)
        if not isinstance(node, Marked) and not opaque.is_opaque(node):
            return bind(twin, args, **(self._comparison.resized(node) or {}) if local else {})
        sizes = self._comparison.sizes
        if not local or sizes.part == sizes.sample:
            return _run_opaque(twin, first, args)
        own, shapes = self._part_twins.get(twin), map(self._comparison.part_shape, node.inputs)
        if own and [x.shape for x in own.inputs] == list(shapes):
            return _run_opaque(own, first, args)
        if sizes.part > 1 or "sum" in local.joins.values():
            line = user_line(node.source.traceback)
            raise Unsplittable(
                f"{line} runs different operations for a microbatch of {sizes.part} than for the "
                "whole batch",
                _MARK_IT,
            )
        # One example traced differently, as with `squeeze()`, so the node runs on copies of it.
        ratios, unit = local.rule.ratios, local.unit or 0
        rows = {x: Join("rows", self._comparison.axes[x], int(r * unit)) for x, r in ratios.items()}
        copies = [
            rows[x].joined(jnp.stack([arg] * sizes.sample)) if x in rows else arg
            for x, arg in zip(node.inputs, args, strict=True)
        ]
        results = zip(node.outputs, _run_opaque(twin, first, copies), strict=True)
        return [rows[x].spread(y, sizes.sample)[0] if x in rows else y for x, y in results]

    @functools.cached_property
    def _part_twins(self) -> dict[Node, Node]:
        """JAX traces one example differently from several, but the opaque nodes still line up."""
        graphs = self._comparison.sample, self._at_part_size()
        nodes, twins = (list(_opaque_nodes(graph.body)) for graph in graphs)
        line_up = [node.name for node in nodes] == [twin.name for twin in twins]
        return dict(zip(nodes, twins, strict=True)) if line_up else {}


def _run_opaque(node: Node, first: jax.Array, args: list[jax.Array]) -> list[jax.Array]:
    if not isinstance(node, Marked):
        return bind(node, args)
    given = dict(zip(node.inputs, args, strict=True))
    return run_nodes(
        node.body, given, node.outputs, apply=functools.partial(_with_own_draws, first)
    )


def _opaque_nodes(nodes: Sequence[Node]) -> Iterator[Node]:
    for node in nodes:
        if isinstance(node, Marked) or opaque.is_opaque(node):
            yield node
        elif isinstance(node, Block):
            yield from _opaque_nodes(node.body)


def is_marked_draw(node: Node) -> bool:
    is_draw = node.name in ("random_bits", "random_gamma", "random_poisson")
    return is_draw and any(isinstance(block, Marked) for block in node.blocks)


def _with_own_draws(first: jax.Array, node: Node, args: list[jax.Array]) -> list[jax.Array]:
    """Under `per_example` a draw's position is unknown, so each microbatch gets another key."""
    if is_marked_draw(node):
        keys = jax.vmap(jax.random.fold_in, (0, None))(args[0].ravel(), first)
        args = [keys.reshape(args[0].shape), *args[1:]]
    return bind(node, args)


def _as_traced(array: Any, value: Value) -> Any:
    """An array with the parts of its traced type that say where it lies."""
    sharding = value.aval.sharding
    if set(sharding.mesh.explicit_axes) - set(jax.sharding.get_abstract_mesh().explicit_axes):
        with jax.sharding.use_abstract_mesh(sharding.mesh):
            return jax.sharding.reshard(array, jax.P(*[None] * len(value.scans), *sharding.spec))
    return as_varying(array, tuple(value.aval.manual_axis_type.varying))


def _in_ambient_mesh(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """The results of a function that made the mesh's axes Explicit, as its caller has them."""
    outer = set(jax.sharding.get_abstract_mesh().explicit_axes)
    return [
        jax.sharding.reshard(x, jax.P()) if set(x.aval.sharding.mesh.explicit_axes) - outer else x
        for x in map(jnp.asarray, arrays)
    ]
