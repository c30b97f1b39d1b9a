"""Where each array of a traced loss can be computed, if the batch is split into microbatches.

Every array falls into one of four zones:

    SHARED    The same for every microbatch, as a cast weight is. Any stage computes it.
    DATA      Made from the batch with no weight, as `mask.sum()` is. It can be had whole.
    EXAMPLES  The network: each example's rows depend on no other example. It runs in the loop.
    TAIL      All the rest, such as a mean over the batch and whatever follows it.

A node keeps its outputs out of the tail only if a rule proves that it may. So the tail is the safe
default, where an operation costs the memory of the whole batch and cannot be wrong.
"""

import enum
import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

from gradtx.jaxprs import opaque
from gradtx.jaxprs.comparison import Comparison
from gradtx.jaxprs.equations import has_product, has_side_effects
from gradtx.jaxprs.graph import Block, Marked, Node, Scan, Value, ancestors
from gradtx.jaxprs.places import Place, Zone
from gradtx.jaxprs.rules import Rule, Width, opaque_rule, rule_for


class Knowledge(enum.Enum):
    """What a microbatch can be told about the batch."""

    BATCH = enum.auto()  # all its data and its size
    POSITION = enum.auto()  # how many examples came before, as in an evaluation
    NOTHING = enum.auto()  # as inside an equation that runs unchanged


class Local(NamedTuple):
    """How the loop runs a node that touches an example axis.

    Attributes:
        unit: The factor on the rule's ratios that gives the widths, or None if any will do.
        joins: For each output with no example axis that the loop can give, how those combine.
    """

    rule: Rule
    unit: Width | None
    joins: Mapping[Value, str]


class _Scope(NamedTuple):
    """Whether the loop may run the nodes here, and the width of any scan over examples."""

    is_open: bool = True
    width: Width | None = None


class Zones:
    """The zone of every array, and how the loop runs the nodes that it may run.

    Attributes:
        trained: The arrays that depend on a weight.
        differentiated: Those that depend on one of the arrays `varied`.
        batched: Those that depend on the batch.
        local: The nodes that work on a microbatch's rows.
        unchanged: The nodes that are the same at any batch size.
        scans: The scans that the loop may run. One over the examples has the width of its axis.
        marked: The arrays that come out of `per_example`, with the block that makes each.
    """

    def __init__(
        self,
        comparison: Comparison,
        inputs: Sequence[Place],
        weights: Sequence[Value],
        knowledge: Knowledge = Knowledge.BATCH,
        *,
        varied: Iterable[Value] | None = None,
        feeds_layer: bool = False,
        statistics: Collection[Node] = (),
    ) -> None:
        """Place every array of a graph.

        A gradient may be taken for the arrays `varied`, which are by default the weights.
        `statistics` are reductions that are meant for each microbatch, as BatchNorm's are.
        """
        self.comparison, self.knowledge, self.statistics = comparison, knowledge, statistics
        self._feeds_layer = feeds_layer
        self.graph, self._axes = comparison.graph, comparison.axes
        self._places = dict(zip(self.graph.inputs, inputs, strict=True))
        self.trained = self.graph.descendants(weights)
        self.varied = list(weights if varied is None else varied)
        self.differentiated = self.graph.descendants(self.varied)
        self.batched = self.graph.descendants(x for x in self.graph.inputs if x in self._axes)
        self.local: dict[Node, Local] = {}
        self.unchanged: set[Node] = set()
        self.scans: dict[Scan, Width | None] = {}
        self.marked: dict[Value, Marked] = {}
        self._opaque_joins = functools.cache(functools.partial(opaque.joins_of, self))
        self._place_nodes(self.graph.body, _Scope())

    def __getitem__(self, value: Value) -> Place:
        if value not in self._places:  # a constant
            if self.knowledge is not Knowledge.BATCH:
                zone = Zone.SHARED if self.comparison.is_fixed(value) else Zone.TAIL
            else:
                is_shared = self.comparison.fits(value) and value not in self._axes
                zone = Zone.SHARED if is_shared else Zone.DATA
            self._places[value] = Place(zone)
        return self._places[value]

    def of_body(
        self, node: Node, comparison: Comparison, places: Sequence[Place], outer: Sequence[Value]
    ) -> "Zones":
        """The zones inside a node. The first inputs of its body stand for the arrays `outer`."""
        pairs = list(zip(comparison.graph.inputs, outer, strict=False))
        return Zones(
            comparison,
            places,
            [own for own, x in pairs if x in self.trained],
            Knowledge.NOTHING,
            varied=[own for own, x in pairs if x in self.differentiated],
            feeds_layer=opaque.has_kernel(node) and self.feeds_layer(node),
        )

    def is_layer(self, node: Node) -> bool:
        """Whether a node multiplies something of the batch by a weight matrix."""
        weights = (x for x in node.inputs if x in self.trained and x not in self.batched)
        return (
            any(len(x.shape) > 1 for x in weights)
            and not self.batched.isdisjoint(node.inputs)
            and has_product(node.eqn)
        )

    @functools.cached_property
    def _before_layers(self) -> set[Value]:
        return ancestors(x for node in self.graph.nodes if self.is_layer(node) for x in node.inputs)

    def feeds_layer(self, node: Node) -> bool:
        return self._feeds_layer or not self._before_layers.isdisjoint(node.outputs)

    def allows(self, rule: Rule, unit: Width) -> bool:
        """Whether these widths cut each of a rule's arrays into whole runs of examples."""
        lengths = [(x.shape[self._axes[x]], ratio) for x, ratio in rule.ratios.items()]
        lengths += [(rule.start, rule.ratios[rule.inputs[0]])] if rule.start else []
        return all(self._divides(ratio * unit, length) for length, ratio in lengths)

    def _divides(self, width: Width, length: int) -> bool:
        sizes = self.comparison.sizes
        run, own = width * sizes.run, Fraction(length * sizes.part, sizes.whole)
        return run.denominator == 1 and run > 0 and own % run == 0

    def _place_nodes(self, nodes: Sequence[Node], scope: _Scope) -> None:
        for node in nodes:
            if isinstance(node, Scan):
                self._place_scan(node, scope)
            elif isinstance(node, Marked):
                self._place_nodes(node.body, scope._replace(is_open=False))
                self._place_marked(node, scope)
            elif isinstance(node, Block):
                self._place_nodes(node.body, scope)
            else:
                self._place_node(node, scope)

    def _place_node(self, node: Node, scope: _Scope) -> None:
        arrays = (*node.inputs, *node.outputs)
        self.local.pop(node, None)
        if scope.is_open and node in self.comparison.twins and not has_side_effects(node.eqn):
            if self._axes.keys().isdisjoint(arrays):
                if self.comparison.fits(*arrays) and self._is_unchanged(node, scope):
                    self.unchanged.add(node)
                    place = self._merged(node, node.inputs, node.outputs[:1], scope)
                    return self._places.update(dict.fromkeys(node.outputs, place))
            elif scope.width is None and self._place_local(node):
                return None
        place = self._outside(node, node.inputs, scope)
        return self._places.update(dict.fromkeys(node.outputs, place))

    def _is_unchanged(self, node: Node, scope: _Scope) -> bool:
        if not opaque.is_opaque(node):
            return self.comparison.resized(node) == {}
        joins = self._opaque_joins(node, None, is_per_example=scope.width is not None)
        return joins is not None and len(joins) == len(node.outputs)

    def _place_local(self, node: Node) -> bool:
        """Put a node that touches an example axis into the loop, if it may run there."""
        is_opaque = isinstance(node, Marked) or opaque.is_opaque(node)
        rule = (opaque_rule if is_opaque else rule_for)(node, self.comparison)
        if rule is None or (rule.is_positional and self.knowledge is Knowledge.NOTHING):
            return False
        if (zone := max((self[x].zone for x in rule.inputs), default=Zone.SHARED)) is Zone.TAIL:
            self._places.update(dict.fromkeys(node.outputs, self._in_tail(node, rule.inputs)))
            return True
        is_free = not is_opaque and not rule.start and len(set(rule.ratios.values())) == 1
        is_free &= len({x.shape[self._axes[x]] for x in rule.ratios}) == 1
        if not (units := self._units(rule, is_free)):
            return False
        unit, joins = units[0], dict.fromkeys(node.outputs if rule.join else (), rule.join or "")
        if is_opaque and (joins := self._opaque_joins(node, unit)) is None:  # type: ignore[assignment]
            return False
        self.local[node] = Local(rule, unit, joins)
        is_data = self.knowledge is Knowledge.BATCH and zone <= Zone.DATA
        is_data &= self.trained.isdisjoint(rule.inputs) and not isinstance(node, Marked)
        # A frozen model is a model too, although its weights are constants.
        is_data &= not (has_product(node.eqn) and not rule.ratios.keys() >= set(rule.inputs))
        for x in node.outputs:
            if x in rule.ratios:
                width = None if unit is None else unit * rule.ratios[x]
                self._places[x] = Place(Zone.DATA if is_data else Zone.EXAMPLES, width)
            elif node in self.statistics or (joins.get(x) == "same" and not is_data):
                self._places[x] = Place(Zone.EXAMPLES)
            elif not isinstance(node, Marked):
                self._places[x] = Place(Zone.DATA) if is_data else Place(Zone.TAIL, cause=node)
        return True

    def _units(self, rule: Rule, is_free: bool) -> list[Width | None]:
        """The factors that suit a rule's inputs, from the best on."""
        known = [(self[x], rule.ratios[x]) for x in rule.inputs if x in rule.ratios]
        wishes = [(p.zone, p.width / ratio) for p, ratio in known if p.width is not None]
        if required := {unit for zone, unit in wishes if zone is Zone.EXAMPLES}:
            return [unit for unit in required if len(required) == 1 and self.allows(rule, unit)]
        sizes = self.comparison.sizes
        once = Fraction(1, sizes.whole)  # each axis runs through the batch once
        if rule.is_positional and not sizes.is_final:
            return [once] if self.allows(rule, once) else []
        if is_free and not wishes and not rule.join:
            unit = once * next(x.shape[self._axes[x]] / r for x, r in rule.ratios.items())
            return [None] if self.allows(rule, unit) else []
        # Data can be cut in any way. With nothing to go by, an axis has one entry for each example.
        units = [unit for _, unit in wishes] + [1 / ratio for ratio in rule.ratios.values()]
        return [unit for unit in units if self.allows(rule, unit)]

    def _place_marked(self, block: Marked, scope: _Scope) -> None:
        self.local.pop(block, None)
        if not scope.is_open or block not in self.comparison.twins:
            return
        if scope.width is None and not self._axes.keys().isdisjoint(block.inputs):
            self._place_local(block)
            made = [x for x in block.outputs if x in self._axes and block in self.local]
        elif self._axes.keys().isdisjoint(block.inputs) and self.comparison.fits(*block.inputs):
            # Inside a scan over the examples, no array has an example axis.
            self.unchanged.add(block)
            made = [x for x in block.outputs if self.comparison.fits(x) and x not in self._axes]
            self._places.update({x: self._merged(block, block.inputs, [x], scope) for x in made})
            made = [x for x in made if self[x].zone is not Zone.TAIL]
        else:
            made = []
        for x in block.outputs:
            self.marked.pop(x, None)
        self.marked.update(dict.fromkeys(made, block))

    def _place_scan(self, scan: Scan, scope: _Scope) -> None:
        twin, width = self.comparison.twins.get(scan), None
        self.scans.pop(scan, None)
        if scope.is_open and twin and twin.eqn.params["length"] == scan.eqn.params["length"]:
            inside, self.scans[scan] = scope, None
        elif scope == _Scope() and twin and (width := self._width_of_iterations(scan)):
            inside, self.scans[scan] = _Scope(True, width), width
        else:
            inside = scope._replace(is_open=False)

        def linked(value: Value, sources: Sequence[Value]) -> Place:
            if not inside.is_open or not self.comparison.fits(value):
                return self._outside(scan, sources, inside, value)
            if width is None:
                return self._merged(scan, sources, [value], inside)
            # An iteration is like an example's rows, but the carry passes from one to the next.
            is_apart = value not in scan.carries and all(self[x].zone < Zone.TAIL for x in sources)
            return Place(Zone.EXAMPLES, width) if is_apart else self._in_tail(scan, sources)

        self._places.update({x: linked(x, x.links[:1]) for x in (*scan.slices, *scan.carries)})
        while True:
            self._place_nodes(scan.body, inside)
            carries = {x: linked(x, [x, x.links[1]]) for x in scan.carries}
            if all(self[x] == place for x, place in carries.items()):
                break
            self._places.update(carries)
        self._places.update({x: linked(x, x.links) for x in scan.outputs})

    def _width_of_iterations(self, scan: Scan) -> Width | None:
        """For a scan over the examples or over chunks of them, the width of the scanned axis."""
        scanned, length = [x.links[0] for x in scan.slices], scan.eqn.params["length"]
        sizes, own = self.comparison.sizes, self.comparison.twins[scan].eqn.params["length"]
        if length * sizes.sample != own * sizes.whole or not self.comparison.fits(*scanned):
            return None
        if self._outside(scan, scan.inputs, _Scope()).zone is Zone.DATA and not has_product(
            scan.eqn
        ):
            return None
        units = self._units(Rule(scanned, dict.fromkeys(scanned, Fraction(1))), is_free=False)
        width = units[0] if units else None if scanned else Fraction(1)
        return width if width and self._divides(width, length) else None

    def _merged(
        self, node: Node, sources: Sequence[Value], results: Sequence[Value], scope: _Scope
    ) -> Place:
        """The place of results that any stage can compute from `sources` with no change."""
        places, has_axis = [self[x] for x in sources], not self._axes.keys().isdisjoint(results)
        zone = max((place.zone for place in places), default=Zone.SHARED)
        widths = [p.width for p in places if p.width is not None and p.zone is zone]
        is_torn = zone is Zone.EXAMPLES and len(set(widths)) > 1
        if zone is Zone.TAIL or is_torn or (has_axis and scope.width is not None):
            return self._in_tail(node, sources)
        # The data's own stage is not differentiated, and runs no scan over the examples.
        if zone is Zone.DATA and (scope.width is not None or not self.trained.isdisjoint(results)):
            zone = Zone.EXAMPLES if has_axis else Zone.SHARED
        return Place(zone, widths[0] if widths else None)

    def _outside(
        self, node: Node, sources: Sequence[Value], scope: _Scope, result: Value | None = None
    ) -> Place:
        """The place of results that only the whole batch can give."""
        is_data = (
            self.knowledge is Knowledge.BATCH
            and scope.width is None
            and all(self[x].zone <= Zone.DATA for x in sources)
            and self.trained.isdisjoint([*sources, result])
            and (isinstance(node, Scan) or not has_side_effects(node.eqn))
        )
        return Place(Zone.DATA) if is_data else self._in_tail(node, sources)

    def _in_tail(self, node: Node, sources: Sequence[Value]) -> Place:
        return Place(Zone.TAIL, cause=next(filter(None, (self[x].cause for x in sources)), node))
