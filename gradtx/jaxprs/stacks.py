"""Handing each scanned layer's gradient to a function, as the backward pass makes it.

Plain JAX stacks those gradients into an array as large as the weights. To avoid that, a *sink*
travels through the forward pass beside the activations, and `_tap` links it to each layer's slice.
Nothing reads the sink, so the compiler drops it. But its cotangent travels back through the same
scans and remats, and each tap adds its layer's gradient to that. The cotangent is the accumulator:

    outputs, back = jax.vjp(lambda sinks: stacks.run(arrays, sinks, add), zeros)
    (totals,) = back((cotangents, totals))
"""

import collections
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradtx.base import PyTree
from gradtx.jaxprs.graph import Block, Graph, Scan, Value, reachable
from gradtx.jaxprs.interpreter import Arrays, Key, Stage, bind, whole_step

# The gradient passes through these unchanged, but for its dtype or the order of its axes.
_VIEWS = ("convert_element_type", "copy", "name", "sharding_constraint", "transpose")
_SINK = "the sink of a weight"


class Layer(NamedTuple):
    """A scan's slice of a weight.

    Attributes:
        leaf: The weight's number.
        order: The weight's axes: the one that is scanned, and then those of the slice.
        number: Its place among the slices of all weights.
    """

    leaf: int
    order: tuple[int, ...]
    number: int


# `add(layer, total, gradient, indices, given)` gives the new total. The indices are those of the
# scans around the slice, with its own last.
type Add = Callable[[Layer, PyTree, jax.Array, list[jax.Array], PyTree], PyTree]


class Stacks:
    """The weights of a graph whose whole gradient passes through slices of scans.

    Attributes:
        additions: For each of those weights, how often a gradient is added to each element.
    """

    def __init__(self, graph: Graph, losses: Sequence[Value], weights: Mapping[int, Value]) -> None:
        self._graph, self._weights = graph, weights
        # What goes into a Ref may reach the loss, and the graph does not show that.
        losses = [*losses, *(x for node in graph.effects for x in node.inputs)]
        path = graph.gradient_path(losses, weights.values())
        views = {x: (leaf, tuple(range(len(x.shape)))) for leaf, x in weights.items()}
        layers: dict[Value, Layer] = {}
        for value in filter(path.__contains__, graph.values):
            if (
                not value.node
                or 0 in value.stacked_shape
                or not (view := views.get(value.sources[0]))
            ):
                continue
            if isinstance(value.node, Scan) and value in value.node.slices:
                layers[value] = Layer(*view, len(layers))
            elif value.is_made_by(*_VIEWS) and _is_real(value) and _is_real(value.sources[0]):
                order = value.node.eqn.params.get("permutation", range(len(value.shape)))
                views[value] = view[0], tuple(view[1][axis] for axis in order)
        # A weight that is also used whole has a whole gradient anyway.
        others = reachable(losses, lambda x: () if x in layers else path.intersection(x.sources))
        self._layers = {x: each for x, each in layers.items() if weights[each.leaf] not in others}
        self.additions = collections.Counter[int]()
        for value, layer in self._layers.items():
            outer = value.stacked_shape[: len(value.scans) - 1]
            self.additions[layer.leaf] += math.prod(outer)

    def run(
        self, arrays: Sequence[jax.Array], sinks: Mapping[int, PyTree], add: Add, given: PyTree
    ) -> tuple[list[Any], dict[int, PyTree]]:
        """The graph's outputs and the sinks, which are some of those weights'."""
        graph, keys = self._graph, [(self._weights[leaf], _SINK) for leaf in sinks]
        stage = Stage(
            graph.body,
            [(x, None) for x in graph.outputs] + keys,
            lambda key: whole_step(key[0]),
            filter(None, map(whole_step, graph.effects)),
        )
        inputs = zip(
            [(x, None) for x in graph.inputs] + keys, [*arrays, *sinks.values()], strict=True
        )
        layers = {x: layer for x, layer in self._layers.items() if layer.leaf in sinks}
        results = stage(dict(inputs), bind, tap=_Taps(layers, self._weights, add, given))
        count = len(graph.outputs)
        return results[:count], dict(zip(sinks, results[count:], strict=True))


def _is_real(value: Value) -> bool:
    return jnp.issubdtype(value.aval.dtype, jnp.floating)


class _Taps:
    def __init__(
        self, layers: Mapping[Value, Layer], weights: Mapping[int, Value], add: Add, given: PyTree
    ) -> None:
        self._layers, self._weights, self._add, self._given = layers, weights, add, given
        self._sinks: dict[Block, dict[Key, None]] = {}
        for value, layer in layers.items():
            for block in value.blocks:
                self._sinks.setdefault(block, {})[weights[layer.leaf], _SINK] = None

    def kept_in(self, block: Block) -> Sequence[Key]:
        return list(self._sinks.get(block, ()))

    def __call__(self, scan: Scan, arrays: Arrays) -> None:
        for value in filter(self._layers.__contains__, scan.slices):
            layer = self._layers[value]
            sink, indices = (
                (self._weights[layer.leaf], _SINK),
                [arrays[x, None] for x in value.scans],
            )
            arrays[value, None], arrays[sink] = _tap(
                functools.partial(self._add, layer),
                arrays[value, None],
                arrays[sink],
                (indices, self._given),
            )


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _tap(add: Callable[..., PyTree], weight: jax.Array, sink: PyTree, saved: PyTree) -> Any:
    return weight, sink


def _tap_forward(add: Callable[..., PyTree], weight: jax.Array, sink: PyTree, saved: PyTree) -> Any:
    return (weight, sink), saved


def _tap_backward(add: Callable[..., PyTree], saved: PyTree, cotangents: Any) -> Any:
    gradient, total = cotangents
    return None, add(total, gradient, *saved), None


_tap.defvjp(_tap_forward, _tap_backward)
