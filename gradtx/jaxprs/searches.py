"""Questions about a whole traced program."""

import math
from collections.abc import Callable, Collection, Iterable
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn

from gradtx.base.dtypes import is_trainable
from gradtx.base.peak_rates import slowdown
from gradtx.jaxprs.equations import PRODUCTS, Program, bodies_of, with_nested
from gradtx.jaxprs.graph import Graph, Node, Remat, Scan, Value, ancestors
from gradtx.jaxprs.opaque import KERNELS, derivative
from gradtx.tree.shards import axes_named_by


def flops(program: Program, *, is_weighted: bool = False) -> int:
    """Those of matrix products and convolutions, over all devices. A `while` loop counts once.

    Weighted, each counts as the bfloat16 flops that would take as long.
    """
    total = 0
    for eqn in program.eqns:
        name, params = eqn.primitive.name, eqn.params
        inner = [flops(body, is_weighted=is_weighted) for body in bodies_of(eqn)]
        if name.startswith(KERNELS):
            continue
        if name in PRODUCTS:
            left, right, result = (
                cast(ShapedArray, x.aval) for x in (*eqn.invars[:2], *eqn.outvars)
            )
            weight = max(slowdown(x.dtype, params["precision"]) for x in (left, right))
            own = _product_flops(eqn, left, right, result)
            total += round(own * weight) if is_weighted else own
        elif name == "shard_map":
            mesh = params["mesh"]
            total += sum(inner) * math.prod(mesh.shape[a] for a in params["newly_manual_axes"])
        else:
            total += max(inner) if name == "cond" else sum(inner) * params.get("length", 1)
    return total


def _product_flops(
    eqn: JaxprEqn, left: ShapedArray, right: ShapedArray, result: ShapedArray
) -> int:
    if eqn.primitive.name == "ragged_dot_general":
        return 2 * left.size * result.shape[-1]
    numbers = eqn.params["dimension_numbers"]
    if eqn.primitive.name == "dot_general":
        return 2 * result.size * math.prod(left.shape[axis] for axis in numbers[0][0])
    products = result.size * right.size // right.shape[numbers.rhs_spec[0]]
    return 2 * products // math.prod(eqn.params["lhs_dilation"])


def has_remat(graph: Graph) -> bool:
    return any(isinstance(block, Remat) for node in graph.nodes for block in node.blocks)


def kernels_in(program: Program) -> tuple[str, ...]:
    """The kinds of kernel that it calls, whose arithmetic `flops` cannot count."""
    names = {inner.primitive.name for eqn in program.eqns for inner in with_nested(eqn)}
    return tuple(sorted(kind for kind in KERNELS if any(x.startswith(kind) for x in names)))


def _has_float16(eqns: Iterable[JaxprEqn]) -> bool:
    types = (var.aval for eqn in eqns for inner in with_nested(eqn) for var in inner.outvars)
    return any(getattr(aval, "dtype", None) == jnp.float16 for aval in types)


def uses_float16(function: Callable[[Any], Any], argument: Any) -> bool:
    """Whether `function` computes any float16 value. The parameters' dtype does not tell."""
    return _has_float16(jax.make_jaxpr(function)(argument).eqns)


def has_float16_gradient(differentiated: set[Value]) -> bool:
    """Whether the backward pass through these arrays computes any float16 value."""
    nodes = {value.node for value in differentiated if not isinstance(value.node, Scan | None)}
    if any(_has_float16(_with_backward(node, differentiated)) for node in filter(None, nodes)):
        return True
    return any(value.aval.dtype == jnp.float16 for value in differentiated)


def _with_backward(node: Node, differentiated: set[Value]) -> list[JaxprEqn]:
    """A node's equation, or those of both passes if the backward one is the user's own."""
    if node.name != "custom_vjp_call" or differentiated.isdisjoint(node.outputs):
        return [node.eqn]
    inputs = [i for i, x in enumerate(node.inputs) if x in differentiated]
    outputs = [i for i, x in enumerate(node.outputs) if is_trainable(x.aval)]
    return list(derivative(node, inputs, outputs).eqns)


def shardings_in(eqn: JaxprEqn) -> list[jax.NamedSharding | jax.P]:
    """The shardings and specs that an equation names, at any depth."""
    values = (x for inner in with_nested(eqn) for x in jax.tree.leaves(list(inner.params.values())))
    return [value for value in values if isinstance(getattr(value, "spec", value), jax.P)]


def mesh_axes_in(program: Program) -> set[Any]:
    """The mesh axes that a program's shardings name, or that its constants are split over."""
    placed = (x for x in getattr(program, "consts", ()) if not isinstance(x, jax.core.Tracer))
    shardings = [getattr(x, "sharding", None) for x in placed]
    shardings += [sharding for eqn in program.eqns for sharding in shardings_in(eqn)]
    return {axis for sharding in shardings for axis in axes_named_by(sharding)}


def placing_nodes(graph: Graph, differentiated: set[Value], axes: Collection[Any]) -> list[Node]:
    """Those with a sharding that names one of these mesh axes, or a mesh of real devices."""

    def is_placing(sharding: Any) -> bool:
        is_concrete = isinstance(getattr(sharding, "mesh", None), jax.sharding.Mesh)
        return is_concrete or not axes_named_by(sharding).isdisjoint(axes)

    return [
        node
        for node in graph.nodes
        if any(
            is_placing(x) for eqn in _with_backward(node, differentiated) for x in shardings_in(eqn)
        )
    ]


def constant_outputs(program: Program) -> list[bool]:
    """For each output, whether it is certain to depend on no input."""
    graph = Graph(program)
    varying = graph.descendants(graph.inputs)
    return [value not in varying for value in graph.outputs]


def used_inputs(graph: Graph) -> list[int]:
    """The positions of the inputs on which any output depends."""
    used = ancestors(graph.outputs)
    return [index for index, value in enumerate(graph.inputs) if value in used]
