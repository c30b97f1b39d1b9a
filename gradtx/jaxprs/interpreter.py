"""Running the part of a graph that some results need, with any change to its operations.

A `Stage` walks back from the arrays that are wanted, and asks `resolve` how to compute each. An
array that `resolve` declines is an import, which the caller supplies. So several stages can share
one graph, and each runs only its own part of every scan and remat. Outside a scan, an array from
inside it has a leading axis over the scan's iterations, whether it is imported or wanted.

For the graph of `h = tanh(x @ w); loss = h.sum()`, these two stages are its halves:

    first = Stage(graph.body, [(h, None)], lambda key: whole_step(key[0]))
    second = Stage(graph.body, [(loss, None)], lambda key: None if key[0] is h else ...)

The first imports `x` and `w`, and the second only `h`.
"""

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util
from jax.typing import ArrayLike

from gradtx.base import PyTree
from gradtx.jaxprs.graph import Block, Graph, Node, Remat, Scan, Value
from gradtx.tree.shards import as_varying, varying_axes

# An array in some form, such as a microbatch's rows of it. The form None is the array itself.
type Key = tuple[Any, Hashable]
type Arrays = collections.ChainMap[Key, Any]
type Apply = Callable[[Node, list[jax.Array]], list[jax.Array]]


class Step(NamedTuple):
    """How to compute some arrays. At a scan's boundary, `needs` are the links and nothing runs.

    A step with no node runs before all nodes.
    """

    node: Node | None
    needs: Sequence[Key]
    gives: Sequence[Key]
    run: Callable[..., list[jax.Array]] | None = None


@contextlib.contextmanager
def context_of(node: Node) -> Iterator[None]:
    """The mesh and the source lines that the node was traced with, for errors and profiles."""
    names = source_info_util.current_name_stack() + node.source.name_stack
    lines = source_info_util.user_context(node.source.traceback, name_stack=names)
    with lines, node.eqn.ctx.manager:
        yield


def bind(node: Node, args: Sequence[jax.Array], **changed: Any) -> list[jax.Array]:
    """Run a node's equation, with changed parameters."""
    eqn = node.eqn
    with context_of(node):
        if jax.sharding.get_abstract_mesh().manual_axes:
            if node.name == "pvary":
                return [as_varying(jnp.asarray(arg), eqn.params["axes"]) for arg in args]
            args = _varying_alike(node, args)
        result = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params | changed))
    return list(result) if eqn.primitive.multiple_results else [result]


def _varying_alike(node: Node, args: Sequence[jax.Array]) -> Sequence[Any]:
    """A device's rows of a constant differ between devices, where the traced constant did not."""
    new = {
        axis
        for arg, value in zip(args, node.inputs, strict=True)
        if value.shape
        for axis in varying_axes(arg) - value.aval.manual_axis_type.varying
    }
    return [as_varying(jnp.asarray(arg), tuple(new)) for arg in args] if new else args


def whole_step(value: Value | Node) -> Step | None:
    """How the traced function computes an array, or runs a node. Its context is an `Apply`."""
    node = value if isinstance(value, Node) else value.node
    if node is None:
        return None
    if isinstance(value, Value) and value.links:
        return Step(node, [(link, None) for link in value.links], [(value, None)])
    needs, gives = ([(x, None) for x in each] for each in (node.inputs, node.outputs))
    return Step(node, needs, gives, lambda apply, args: apply(node, args))


class Tap(Protocol):
    """Sees the slices that a scan reads, and keeps arrays of its own among the graph's."""

    def kept_in(self, block: Block) -> Sequence[Key]:
        """Those of its arrays that it changes inside a block, and that must come out of it."""

    def __call__(self, scan: Scan, arrays: Arrays) -> None:
        """Called as an iteration starts. The key `(scan, None)` has the iteration's index."""


class Stage:
    """A program that computes `wanted`, and also runs the steps `forced`, such as prints.

    Attributes:
        imports: The arrays that it must be given.
        constants: The constants that it reads. It may be given others in their place.
        steps: For each node that it runs, how.
    """

    def __init__(
        self,
        nodes: Sequence[Node],
        wanted: Sequence[Key],
        resolve: Callable[[Key], Step | None],
        forced: Iterable[Step] = (),
    ) -> None:
        self._nodes, self.wanted = nodes, wanted
        self.imports: list[Key] = []
        self.constants: list[Value] = []
        self.steps: dict[Node | None, list[Step]] = {}
        self._entered: set[Block] = set()
        done: set[Key] = set()
        waiting = list(reversed(wanted))

        def add(step: Step) -> None:
            self.steps.setdefault(step.node, []).append(step)
            self._entered.update(step.node.blocks if step.node else ())
            done.update(step.gives)
            waiting.extend(step.needs)

        for step in forced:
            add(step)
        while waiting:
            if (key := waiting.pop()) in done:
                continue
            done.add(key)
            if key[1] is None and key[0].constant is not None:
                self.constants.append(key[0])
            elif found := resolve(key):
                add(found)
            else:
                self.imports.append(key)

    def __call__(
        self,
        given: Mapping[Key, Any],
        context: Any = None,
        lengths: Mapping[Scan, int] = {},
        twins: Mapping[Node, Node] = {},
        tap: Tap | None = None,
    ) -> list[jax.Array]:
        """Each step runs as `run(context, arrays)`.

        `lengths` replace those of some scans. A block runs on the mesh of its twin, if it has one.
        """
        constants: dict[Key, Any] = {(value, None): value.constant for value in self.constants}
        arrays = collections.ChainMap(constants | dict(given))
        _Run(self, context, lengths, twins, tap).nodes([None, *self._nodes], arrays)
        return _read(arrays, self.wanted)


def _read(arrays: Arrays, keys: Iterable[Key]) -> list[jax.Array]:
    return [arrays[key] for key in keys]


@dataclasses.dataclass
class _Run:
    _stage: Stage
    _context: Any
    _lengths: Mapping[Scan, int]
    _twins: Mapping[Node, Node]
    _tap: Tap | None

    def _kept_in(self, block: Block) -> Sequence[Key]:
        return self._tap.kept_in(block) if self._tap else ()

    def nodes(self, nodes: Sequence[Node | None], arrays: Arrays) -> None:
        for node in nodes:
            steps, is_entered = self._stage.steps.get(node, ()), node in self._stage._entered
            if isinstance(node, Scan):
                if steps or is_entered:
                    self._scan(node, steps, arrays)
                continue
            for step in steps:
                assert step.run
                results = step.run(self._context, _read(arrays, step.needs))
                arrays.update(zip(step.gives, results, strict=True))
            if is_entered and isinstance(node, Remat):
                self._remat(node, arrays)
            elif is_entered and isinstance(node, Block):
                self.nodes(node.body, arrays)

    def _remat(self, remat: Remat, arrays: Arrays) -> None:
        keys: list[Key] = []

        def body() -> list[jax.Array]:
            self.nodes(remat.body, own := arrays.new_child())
            wanted = {*self._stage.wanted, *self._kept_in(remat)}
            keys[:] = [k for k in own.maps[0] if k in wanted or k[0] in remat.outputs]
            return _read(own, keys)

        params = remat.eqn.params
        prevents_cse = any(jax.tree.leaves(params["prevent_cse"]))
        with context_of(self._twins.get(remat, remat)):
            results = jax.checkpoint(body, policy=params["policy"], prevent_cse=prevents_cse)()
        arrays.update(zip(keys, results, strict=True))

    def _scan(self, scan: Scan, links: Sequence[Step], arrays: Arrays) -> None:
        def linked(values: Sequence[Value]) -> dict[Key, Sequence[Key]]:
            chosen = set(values)
            return {link.gives[0]: link.needs for link in links if link.gives[0][0] in chosen}

        carries, count = linked(scan.carries), len(scan.carries)
        sliced = {key: outer for key, (outer,) in linked(scan.slices).items()}
        sliced |= {key: key for key in self._stage.imports if scan in key[0].blocks}
        stacked = {key: inner for key, (inner,) in linked(scan.outputs[count:]).items()}
        stacked |= {key: key for key in self._stage.wanted if scan in key[0].blocks}

        params = scan.eqn.params
        length = self._lengths.get(scan, params["length"])
        # Each key of the carry, with those of its first and its next value.
        carries |= {key: (key, key) for key in self._kept_in(scan)}
        inputs: dict[Key, ArrayLike] = dict(
            zip(sliced, _read(arrays, sliced.values()), strict=True)
        )
        if self._kept_in(scan):
            inputs[scan, None] = np.arange(length, dtype=np.int32)

        def body(carry: list[Any], slices: list[Any]) -> tuple[list[jax.Array], list[jax.Array]]:
            own = arrays.new_child(dict(zip([*carries, *inputs], carry + slices, strict=True)))
            if self._tap:
                self._tap(scan, own)
            self.nodes(scan.body, own)
            following = [needs[1] for needs in carries.values()]
            return _read(own, following), _read(own, stacked.values())

        with context_of(self._twins.get(scan, scan)):
            last, results = jax.lax.scan(
                body,
                _read(arrays, [needs[0] for needs in carries.values()]),
                list(inputs.values()),
                length=length,
                reverse=params["reverse"],
                unroll=params["unroll"],
            )
        arrays.update(zip(stacked, results, strict=True))
        final = dict(zip(carries, last, strict=True))
        arrays.update({key: final[own] for key, (own,) in linked(scan.outputs[:count]).items()})
        arrays.update({key: final[key] for key in self._kept_in(scan)})


def run_nodes(
    nodes: Sequence[Node],
    given: Mapping[Value, Any],
    wanted: Sequence[Value],
    effects: Iterable[Node] = (),
    apply: Apply = bind,
) -> list[jax.Array]:
    """Compute `wanted` from `given` as traced, but with `apply(node, arrays)` for each node."""
    stage = Stage(
        nodes,
        [(value, None) for value in wanted],
        lambda key: None if key[0] in given else whole_step(key[0]),
        filter(None, map(whole_step, effects)),
    )
    return stage({(value, None): array for value, array in given.items()}, apply)


def run_graph(graph: Graph, arrays: Sequence[jax.Array], apply: Apply = bind) -> list[jax.Array]:
    given = dict(zip(graph.inputs, arrays, strict=True))
    return run_nodes(graph.body, given, graph.outputs, graph.effects, apply)


def traced(function: Callable[..., PyTree], *args: PyTree, **options: Any) -> tuple[Graph, Any]:
    """The graph of a function of trees of arrays, and the structure of its result."""
    program, shapes = jax.make_jaxpr(function, return_shape=True, **options)(*args)
    return Graph(program), jax.tree.structure(shapes)
