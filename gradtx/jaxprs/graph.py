"""A jaxpr as a graph, in which every array knows where it comes from.

Jitted calls are written out. A remat, a scan and a function under `per_example` become blocks,
whose nodes read outer arrays directly, as a Python closure does. Only a scan has arrays of its own
at its boundary: its carry, the slices of its inputs and its stacked outputs. Each of those is
linked to the arrays that it takes its value from, so a walk along `sources` crosses loops with no
special case. Any other equation with a body, such as a `cond`, stays one node.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, cast

import jax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal, Var
from jax.extend.source_info_util import SourceInfo

from gradtx.base.dtypes import is_trainable
from gradtx.jaxprs.equations import Program, bodies_of, has_side_effects, is_library, shape_of

# The name scope that `per_example` puts around its function.
MARK = "gradtx.per_example"
_CALLS = ("jit", "call", "closed_call", "eval_jaxpr")
# Each result of these is a function of the operand in the same position alone.
_ONE_TO_ONE = ("optimization_barrier",)


@dataclasses.dataclass(eq=False, repr=False, slots=True)
class Value:
    """An array. It is an input of the graph, a constant, or the result of a node.

    Attributes:
        aval: Its type.
        blocks: The blocks that it is made in, from the outermost on.
        links: For an array at a scan's boundary, those that it takes its value from.
    """

    aval: jax.core.ShapedArray
    blocks: tuple["Block", ...] = ()
    node: "Node | None" = None
    constant: Any = None
    links: Sequence["Value"] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return shape_of(self.aval)

    @property
    def sources(self) -> Sequence["Value"]:
        return self.links or (self.node.inputs if self.node else ())

    @property
    def scans(self) -> list["Scan"]:
        return [block for block in self.blocks if isinstance(block, Scan)]

    @property
    def stacked_shape(self) -> tuple[int, ...]:
        """Its shape outside the scans that it is made in, with an axis for each."""
        return *(scan.eqn.params["length"] for scan in self.scans), *self.shape

    def is_made_by(self, *primitives: str) -> bool:
        return self.node is not None and self.node.name in primitives


@dataclasses.dataclass(eq=False, repr=False, slots=True)
class Node:
    """An equation. Its `source` also has the names and the lines of the calls around it."""

    name: str
    eqn: JaxprEqn
    source: SourceInfo
    blocks: tuple["Block", ...]
    inputs: list[Value]
    outputs: list[Value] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(eq=False, repr=False, slots=True)
class Block(Node):
    body: list[Node] = dataclasses.field(default_factory=list)


class Remat(Block):
    pass


class Marked(Block):
    """The equations of a function under `per_example`. Its `eqn` is the first of them."""


@dataclasses.dataclass(eq=False, repr=False, slots=True)
class Scan(Block):
    """A carry is linked to its first and its next value, and a slice to the array that is scanned.

    The outputs are the last carries, which are linked to the carries, and then the stacked results.
    """

    carries: list[Value] = dataclasses.field(default_factory=list)
    slices: list[Value] = dataclasses.field(default_factory=list)


class Graph:
    """A traced function.

    Attributes:
        body: The outermost nodes.
        nodes: All nodes but the blocks, at any depth and in order.
        values: All arrays, in the order in which they are made.
    """

    def __init__(self, program: Program) -> None:
        self.program = program
        self.values: list[Value] = []
        self.nodes: list[Node] = []
        self.body: list[Node] = []
        self._marked: list[Marked] = []
        self.inputs = [self._value(var.aval) for var in getattr(program, "jaxpr", program).invars]
        self.outputs = self._add(program, self.inputs, (), source_info_util.new_source_info())
        if self._marked:
            self._find_boundaries()

    @functools.cached_property
    def effects(self) -> list[Node]:
        return [node for node in self.nodes if has_side_effects(node.eqn)]

    @functools.cached_property
    def _users(self) -> dict[Value, list[Value]]:
        users = collections.defaultdict(list)
        for value in self.values:
            for source in value.sources:
                users[source].append(value)
        return users

    def descendants(self, values: Iterable[Value]) -> set[Value]:
        """These values and all that are computed from them."""
        return reachable(values, lambda value: self._users.get(value, ()))

    def gradient_path(self, losses: Iterable[Value], weights: Iterable[Value]) -> set[Value]:
        """The arrays through which a gradient passes on its way from the losses to the weights."""

        def passing(values: Iterable[Value]) -> list[Value]:
            return [x for x in values if is_trainable(x.aval) and not x.is_made_by("stop_gradient")]

        before = reachable(passing(losses), lambda value: passing(value.sources))
        return before & reachable(weights, lambda value: passing(self._users.get(value, ())))

    def _value(self, aval: jax.core.AbstractValue, **fields: Any) -> Value:
        # Tokens and Refs have other types, so a shape is read with `shape_of`.
        self.values.append(Value(cast(jax.core.ShapedArray, aval), **fields))
        return self.values[-1]

    def _add(
        self, program: Program, inputs: Sequence[Value], blocks: tuple[Block, ...], call: SourceInfo
    ) -> list[Value]:
        """Add a program's equations to the innermost block, and return its results."""
        jaxpr: Any = getattr(program, "jaxpr", program)
        known = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, const in zip(jaxpr.constvars, getattr(program, "consts", ()), strict=True):
            known[var] = self._value(var.aval, constant=const)

        def read(atoms: Iterable[Var | Literal]) -> list[Value]:
            return [
                self._value(x.aval, constant=x.val) if isinstance(x, Literal) else known[x]
                for x in atoms
            ]

        may_mark = not any(isinstance(block, Marked) for block in blocks)
        for is_marked, eqns in itertools.groupby(jaxpr.eqns, _is_marked):
            own = blocks
            for eqn in eqns:
                source = eqn.source_info.replace(
                    traceback=call.traceback,
                    name_stack=call.name_stack + eqn.source_info.name_stack,
                )
                if is_marked and may_mark and own is blocks:
                    self._marked.append(self._append(Marked(MARK, eqn, source, blocks, [])))
                    own = (*blocks, self._marked[-1])
                results = self._add_equation(eqn, read(eqn.invars), own, source)
                known.update(zip(eqn.outvars, results, strict=True))
        return read(jaxpr.outvars)

    def _append[Kind: Node](self, node: Kind) -> Kind:
        (node.blocks[-1].body if node.blocks else self.body).append(node)
        return node

    def _add_equation(
        self, eqn: JaxprEqn, inputs: list[Value], blocks: tuple[Block, ...], source: SourceInfo
    ) -> list[Value]:
        name, no_call = eqn.primitive.name, source_info_util.new_source_info()
        if name in _CALLS:
            (body,) = bodies_of(eqn)
            # JAX traces its own functions once, so their lines are those of some earlier call.
            if not is_library(getattr(body, "jaxpr", body).debug_info.func_filename):
                source = no_call.replace(name_stack=source.name_stack)
            inputs = self._constrained(inputs, eqn.params.get("in_shardings"), blocks, source)
            results = self._add(body, inputs, blocks, source)
            return self._constrained(results, eqn.params.get("out_shardings"), blocks, source)
        if name == "remat2":
            remat = self._append(Remat(name, eqn, source, blocks, inputs))
            remat.outputs = self._add(eqn.params["jaxpr"], inputs, (*blocks, remat), no_call)
            return remat.outputs
        if name == "scan":
            return self._add_scan(self._append(Scan(name, eqn, source, blocks, inputs)))
        if name in _ONE_TO_ONE and len(inputs) > 1:
            each = zip(eqn.invars, eqn.outvars, inputs, strict=True)
            return [
                self._add_equation(eqn.replace([x], [y]), [value], blocks, source)[0]
                for x, y, value in each
            ]
        node = self._append(Node(name, eqn, source, blocks, inputs))
        node.outputs = [self._value(var.aval, blocks=blocks, node=node) for var in eqn.outvars]
        self.nodes.append(node)
        return node.outputs

    def _constrained(
        self, values: list[Value], shardings: Any, blocks: tuple[Block, ...], source: SourceInfo
    ) -> list[Value]:
        """A jitted call's own shardings, as constraints that outlast its being written out."""
        values = list(values)
        for index, sharding in enumerate(shardings or ()):
            if isinstance(sharding, jax.NamedSharding) and sharding.mesh.are_all_axes_auto:
                pin = functools.partial(jax.lax.with_sharding_constraint, shardings=sharding)
                program = jax.make_jaxpr(pin)(values[index].aval)
                (values[index],) = self._add(program, [values[index]], blocks, source)
        return values

    def _add_scan(self, scan: Scan) -> list[Value]:
        body, inside = scan.eqn.params["jaxpr"], (*scan.blocks, scan)
        # Only the scanned inputs and the stacked outputs have an axis more than in the body.
        unscanned, carried = (
            sum(shape_of(var.aval) == shape_of(aval) for var, aval in zip(*pair, strict=True))
            for pair in ((scan.eqn.invars, body.in_avals), (scan.eqn.outvars, body.out_avals))
        )
        constants = unscanned - carried
        own = [
            self._value(aval, blocks=inside, node=scan, links=[outer])
            for aval, outer in zip(body.in_avals[constants:], scan.inputs[constants:], strict=True)
        ]
        scan.carries, scan.slices = own[:carried], own[carried:]
        no_call = source_info_util.new_source_info()
        results = self._add(body, scan.inputs[:constants] + own, inside, no_call)
        for carry, following in zip(scan.carries, results, strict=False):
            carry.links = [*carry.links, following]
        scan.outputs = [
            self._value(var.aval, blocks=scan.blocks, node=scan, links=[inner])
            for var, inner in zip(scan.eqn.outvars, scan.carries + results[carried:], strict=True)
        ]
        return scan.outputs

    def _find_boundaries(self) -> None:
        """Give each marked block its inputs and outputs, in an order that its body cannot change.

        The body may differ between two traces, and both must still list the same arrays.
        """
        place = {value: index for index, value in enumerate(self.values)}
        for blocks, value in self._uses():
            for block in set(blocks) ^ set(value.blocks):
                if isinstance(block, Marked) and value.constant is None:
                    boundary = block.inputs if block in blocks else block.outputs
                    boundary += [value] * (value not in boundary)
        for block in self._marked:
            block.inputs.sort(key=place.__getitem__)

    def _uses(self) -> Iterator[tuple[tuple[Block, ...], Value]]:
        yield from ((node.blocks, value) for node in self.nodes for value in node.inputs)
        yield from ((value.blocks, link) for value in self.values for link in value.links)
        yield from (((), value) for value in self.outputs)


def _is_marked(eqn: JaxprEqn) -> bool:
    return any(scope.name == MARK for scope in eqn.source_info.name_stack.stack)


def reachable(values: Iterable[Value], step: Callable[[Value], Iterable[Value]]) -> set[Value]:
    found = set(values)
    waiting = list(found)
    while waiting:
        new = set(step(waiting.pop())) - found
        found |= new
        waiting += new
    return found


def ancestors(values: Iterable[Value]) -> set[Value]:
    """These values and all that they are computed from."""
    return reachable(values, lambda value: value.sources)
