"""Equations that a microbatch runs unchanged: branches, while loops, custom derivatives, kernels.

Such an equation is taken from the trace at the microbatch's size. That is right if its body is the
same program at both sizes and keeps the examples apart, which the usual analysis shows. A custom
derivative could mix examples where the function does not, so it is traced and analysed too.

Two things cannot be read, and are trusted: a function under `per_example`, and a kernel whose
result feeds a later layer.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax

from gradtx.base.dtypes import is_trainable
from gradtx.jaxprs.comparison import Comparison
from gradtx.jaxprs.equations import Program, primitives, with_nested
from gradtx.jaxprs.graph import Graph, Marked, Node, Scan, Value
from gradtx.jaxprs.interpreter import bind
from gradtx.jaxprs.places import Place, Zone
from gradtx.jaxprs.positions import is_zero
from gradtx.jaxprs.rules import Width

if TYPE_CHECKING:
    from gradtx.jaxprs.zones import Zones

# For each, the parameter that holds its body or its branches.
BODIES = {
    "cond": "branches",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
    "shard_map": "jaxpr",
    "while": "body_jaxpr",
}
_CUSTOM = ("custom_jvp_call", "custom_vjp_call")
KERNELS = (
    "pallas_call",
    "ffi_call",
    "custom_partitioning",
    "scaled_matmul",
    "dot_product_attention",
)
_LINEAR = primitives(
    """add add_any broadcast_in_dim concatenate convert_element_type copy name neg pad psum
    psum_invariant pvary reduce_scatter reduce_sum reshape reshard rev sharding_constraint slice
    squeeze stack sub transpose"""
)


def is_opaque(node: Node) -> bool:
    return node.name in BODIES or node.name.startswith(KERNELS)


def has_kernel(node: Node) -> bool:
    return any(eqn.primitive.name.startswith(KERNELS) for eqn in with_nested(node.eqn))


def joins_of(
    zones: "Zones", node: Node, unit: Width | None, *, is_per_example: bool = False
) -> dict[Value, str] | None:
    """None if the node mixes examples. Otherwise, the joins of its outputs with no example axis.

    A join is "sum", or "same" for an output that no example changes. An output that is neither is
    left out. The widths of the other arrays are `unit` times their lengths.
    """
    axes, twin = zones.comparison.axes, zones.comparison.twins[node]
    widths = {
        x: x.shape[axes[x]] * unit for x in (*node.inputs, *node.outputs) if x in axes and unit
    }
    if isinstance(node, Marked):
        return {}
    if node.name not in BODIES or (node.name in _CUSTOM and has_kernel(node)):
        if not widths:
            return dict.fromkeys(node.outputs, "same")
        return {} if zones.feeds_layer(node) else None
    found = []
    for programs, inputs, outputs in _bodies(node, twin):
        inner = _analysed(zones, node, programs, [_place(widths.get(x)) for x in inputs], inputs)
        found.append(inner and _joins(inner, outputs, widths, ()))
    if None in found:
        return None
    joins = {
        x: min(kinds)
        for x in node.outputs
        if (kinds := set.intersection(*(each[x] for each in found if each and x in each)))
    }
    if any(x not in joins for x in node.outputs if x in axes or node.name == "while"):
        return None
    if node.name == "while" and ("sum" in joins.values() or not (found[1] or {})[None]):
        return None
    # The microbatches' cotangents need not be added up first if each is one example's, or if the
    # derivative is linear, as one from `custom_jvp` is. It must then only be the same at any size.
    is_additive = is_per_example or (node.name == "custom_jvp_call" and not widths)
    if node.name in _CUSTOM and not _derivative_keeps_apart(
        zones, node, widths, joins, is_additive
    ):
        return None
    return {x: join for x, join in joins.items() if x not in axes}


def _bodies(
    node: Node, twin: Node
) -> list[tuple[Sequence[Program], Sequence[Value], Sequence[Value | None]]]:
    """Each body with its twin, and the node's arrays that are its inputs and its outputs."""
    own, other = (each.eqn.params for each in (node, twin))
    programs = own[BODIES[node.name]], other[BODIES[node.name]]
    if node.name == "cond":
        return [(pair, node.inputs[1:], node.outputs) for pair in zip(*programs, strict=True)]
    if node.name == "while":
        count, carry = own["cond_nconsts"], node.inputs[-len(node.outputs) :]
        test = (own["cond_jaxpr"], other["cond_jaxpr"]), node.inputs[:count] + carry, [None]
        return [(programs, node.inputs[count:], node.outputs), test]
    return [(programs, node.inputs, node.outputs)]


def _place(width: Width | None) -> Place:
    return Place(Zone.SHARED) if width is None else Place(Zone.EXAMPLES, width)


def _analysed(
    zones: "Zones",
    node: Node,
    programs: Sequence[Program],
    places: Sequence[Place],
    outer: Sequence[Value],
) -> "Zones | None":
    whole, sample = map(Graph, programs)
    comparison = Comparison(whole, sample, zones.comparison.sizes)
    if not comparison.is_identical:
        return None
    return zones.of_body(node, comparison, places, outer)


def _joins(
    inner: "Zones", outputs: Sequence[Any], widths: Mapping[Any, Width], sums: Collection[Value]
) -> dict[Any, set[str]]:
    """All that each of a body's results is known to be: "apart", "same" or a "sum"."""
    found: dict[Any, set[str]] = {}
    for outer, value in zip(outputs, inner.graph.outputs, strict=True):
        place, kinds = inner[value], set()
        if outer in widths or value in inner.comparison.axes:
            is_apart = place.zone is Zone.EXAMPLES and place.width in (None, widths.get(outer))
            kinds |= {"apart"} if is_apart and value in inner.comparison.axes else set()
        else:
            kinds |= {"same"} if place.zone < Zone.TAIL else set()
            kinds |= {"sum"} if outer is not None and _is_sum(inner, value, {*sums}) else set()
        found[outer] = kinds
    return found


def derivative(node: Node, inputs: Sequence[int], outputs: Sequence[int]) -> Program:
    """Trace a node's `vjp`. Its results are these outputs, and these inputs' cotangents."""

    def pulled_back(args: list[jax.Array], cotangents: list[jax.Array]) -> tuple[Any, Any]:
        def chosen(varied: dict[int, Any]) -> list[jax.Array]:
            results = bind(node, [varied.get(i, arg) for i, arg in enumerate(args)])
            return [results[i] for i in outputs]

        results, back = jax.vjp(chosen, {i: args[i] for i in inputs})
        return results, back(cotangents)

    types = [x.aval for x in node.inputs], [node.outputs[i].aval for i in outputs]
    with node.eqn.ctx.manager:
        return jax.make_jaxpr(pulled_back)(*types)


def _derivative_keeps_apart(
    zones: "Zones",
    node: Node,
    widths: Mapping[Value, Width],
    joins: Mapping[Value, str],
    is_additive: bool,
) -> bool:
    """Whether each example's cotangent depends on no other's, and a weight's is a plain sum."""
    varied = zones.differentiated
    inputs = [i for i, x in enumerate(node.inputs) if x in varied and is_trainable(x.aval)]
    outputs = [i for i, x in enumerate(node.outputs) if x in joins and is_trainable(x.aval)]
    if not inputs or not outputs:
        return True

    results = [node.outputs[i] for i in outputs]
    # Each microbatch brings its own share of the cotangent of a result that they all have.
    shares = [len(node.inputs) + i for i, x in enumerate(results) if joins[x] == "same"]
    shares, of_weights = ([], "same") if is_additive else (shares, "sum")
    places = [_place(widths.get(x)) for x in (*node.inputs, *results)]
    places = [Place(Zone.TAIL) if i in shares else place for i, place in enumerate(places)]
    programs = [derivative(x, inputs, outputs) for x in (node, zones.comparison.twins[node])]
    inner = _analysed(zones, node, programs, places, ())
    if inner is None:
        return False
    arrays = [*results, *(node.inputs[i] for i in inputs)]
    own_widths = {i: widths[x] for i, x in enumerate(arrays) if x in widths}
    found = _joins(inner, range(len(arrays)), own_widths, [inner.graph.inputs[i] for i in shares])
    wanted = [joins.get(x, "apart" if x in widths else of_weights) for x in arrays]
    return all(join in found[index] for index, join in enumerate(wanted))


def _is_sum(zones: "Zones", value: Value, sums: set[Value]) -> bool:
    """Whether the whole batch's value is the sum of the microbatches', given that `sums` are."""
    node = value.node
    if value in sums or is_zero(value):
        return True
    if node is None:
        return False
    if node in zones.local:
        return zones.local[node].joins.get(value) == "sum"
    if isinstance(node, Scan):
        if node not in zones.scans:
            return False
        if zones.scans[node] and value in node.carries:
            return _is_sum(zones, value.links[0], sums) and _adds_to(zones, value.links[1], value)
        return all(_is_sum(zones, link, sums | {value}) for link in value.links)
    if node not in zones.unchanged:
        return False
    terms = [x for x in node.inputs if zones[x].zone is Zone.TAIL]
    if node.name in ("mul", "dot_general") or (node.name == "div" and is_trainable(value.aval)):
        is_scaled = len(terms) == 1 and (node.name != "div" or terms[0] is node.inputs[0])
        return is_scaled and _is_sum(zones, terms[0], sums)
    if node.name == "select_n" and node.inputs[0] not in terms:
        return all(_is_sum(zones, x, sums) for x in node.inputs[1:])
    is_rounded = node.name == "convert_element_type" and not is_trainable(value.aval)
    return (
        node.name in _LINEAR
        and not is_rounded
        and all(_is_sum(zones, x, sums) for x in node.inputs)
    )


def _adds_to(zones: "Zones", value: Value, carry: Value) -> bool:
    """Whether `value` is `carry` plus terms of one iteration."""
    if value is carry or not value.is_made_by("add", "add_any"):
        return value is carry
    running = [x for x in value.sources if zones[x].zone is Zone.TAIL]
    return len(running) == 1 and _adds_to(zones, running[0], carry)
