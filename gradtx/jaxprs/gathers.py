"""FSDP's gathers: each weight is gathered where it first meets the data.

That is after any cast, and one layer at a time. Left alone, the compiler moves activations in place
of weights, or gathers before the cast. An operation that is not known here runs as it was traced,
on gathered weights.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradtx.jaxprs.equations import PRODUCTS
from gradtx.jaxprs.graph import Graph, Marked, Node, Remat, Scan, Value
from gradtx.jaxprs.interpreter import bind
from gradtx.tree.shards import MeshAxes, Split, as_axes, spec_of


class Weight(NamedTuple):
    """Made of weights alone: how it is split as it is stored, and once gathered, if known."""

    stored: Split | None = None
    gathered: Split | None = None

    def changed(self, change: Callable[[Split], Split | None]) -> "Weight":
        return Weight(*(None if split is None else change(split) for split in self))


# An array's origin is a Weight, DATA, or None for anything else.
DATA = "data"
type Origin = Weight | str | None
# A table with this many times the size of all its lookups is not gathered.
_SPARSE = 8


class Gathering:
    """An `Apply` for a graph whose inputs have these origins.

    Attributes:
        has_model_axes: Whether any weight stays split while it is used.
        mapped: The mesh axes that a `vmap` around the graph will add to each sharding constraint.
    """

    def __init__(
        self, graph: Graph, origins: Sequence[Origin], has_model_axes: bool, mapped: MeshAxes
    ) -> None:
        self.has_model_axes, self.mapped = has_model_axes, mapped
        self._origins = dict(zip(graph.inputs, origins, strict=True))
        self._uses: dict[Node, dict[int, Weight]] = {}
        for node in graph.nodes:
            self._origins.update(zip(node.outputs, self._follow(node), strict=True))

    def __call__(self, node: Node, args: list[jax.Array]) -> list[jax.Array]:
        if node in self._uses:
            return self._use(node, args)
        if node.name != "sharding_constraint":
            return bind(node, args)
        # Flax's boxes ask for the stored sharding, which would gather the weight too early.
        if isinstance(self[node.inputs[0]], Weight):
            return args
        sharding = node.eqn.params["sharding"]
        if self.mapped:
            kept = (_without(self.mapped, axes) for axes in sharding.spec)
            sharding = sharding.update(spec=jax.P(*kept))
        return bind(node, args, sharding=sharding)

    def __getitem__(self, value: Value) -> Origin:
        scan = value.node
        if not isinstance(scan, Scan):
            return self._origins.get(value)
        if value in scan.outputs:
            inner = value.links[0]
            origin = self[inner.links[1] if inner in scan.carries else inner]
            return Weight() if isinstance(origin, Weight) else origin
        origin = self[value.links[0]]
        if isinstance(origin, Weight):
            return origin.changed(lambda split: split[1:]) if value in scan.slices else origin
        # A carry may start from zeros, and hold data from the second round on.
        return DATA if _size(value) > 1 else origin

    def _follow(self, node: Node) -> list[Origin]:
        """The origins of a node's outputs."""
        origins = [self[value] for value in node.inputs]
        weights = {i: origin for i, origin in enumerate(origins) if isinstance(origin, Weight)}
        if not weights:
            return [DATA if DATA in origins else None] * len(node.outputs)
        grows = sum(map(_size, node.outputs)) > sum(_size(node.inputs[i]) for i in weights)
        if DATA in origins or (None in origins if node.name in PRODUCTS else grows):
            if not _is_sparse_lookup(node, weights):
                self._uses[node] = weights
            return [DATA] * len(node.outputs)
        largest = max(weights, key=lambda i: (_size(node.inputs[i]), any(weights[i].stored or ())))
        follow = functools.partial(_followed, node, node.inputs[largest].shape)
        return [weights[largest].changed(functools.partial(follow, x.shape)) for x in node.outputs]

    def _use(self, node: Node, args: list[jax.Array]) -> list[jax.Array]:
        weights = self._uses[node]
        splits = {
            index: weight.gathered or ()
            for index, weight in weights.items()
            if jnp.ndim(args[index]) and (weight.gathered is not None or not self.has_model_axes)
        }
        # Scattered straight into shards, a lookup's gradient would gather the whole batch.
        gather = _pin if node.name == "gather" else _gather

        def use(*shards: jax.Array) -> list[jax.Array]:
            # Pinned as a shard first, or the compiler may gather it before its cast.
            whole = {
                index: gather(
                    _in_two_steps(_pin(shard, weights[index].stored), weights[index]), split
                )
                for (index, split), shard in zip(splits.items(), shards, strict=True)
            }
            return bind(node, [whole.get(index, arg) for index, arg in enumerate(args)])

        # The backward pass gathers again. Otherwise it would keep the whole model from the forward.
        is_matrix = any(sum(size > 1 for size in args[index].shape) > 1 for index in splits)
        # A scan keeps every round's residuals, even inside a remat.
        blocks = [block for block in node.blocks if not isinstance(block, Marked)]
        if is_matrix and not (blocks and isinstance(blocks[-1], Remat)) and not node.eqn.effects:
            use = jax.checkpoint(use)
        return use(*(args[index] for index in splits))


def _is_sparse_lookup(node: Node, weights: dict[int, Weight]) -> bool:
    """Whether a lookup takes so few rows of a table sharded by rows that they should travel."""
    if node.name != "gather" or set(weights) != {0} or not (stored := weights[0].stored):
        return False
    rows = node.eqn.params["dimension_numbers"].collapsed_slice_dims
    is_by_rows = {axis for axis, own in enumerate(stored) if own} <= set(rows) and any(stored)
    return is_by_rows and _SPARSE * _size(node.outputs[0]) <= _size(node.inputs[0])


def _without(dropped: MeshAxes, entry: Any) -> Any:
    if entry is jax.P.UNCONSTRAINED:
        return entry
    return tuple(axis for axis in as_axes(entry) if axis not in dropped) or None


def _size(value: Value) -> int:
    return math.prod(value.shape)


def _pin(value: jax.Array, split: Split | None) -> jax.Array:
    return value if split is None else jax.lax.with_sharding_constraint(value, spec_of(split))


def _in_two_steps(shard: jax.Array, weight: Weight) -> jax.Array:
    """XLA scatters a gradient along one axis at a time, and would all-reduce it for two at once."""
    pairs = list(zip(weight.stored or (), weight.gathered or (), strict=False))
    sharded = [axis for axis, (stored, gathered) in enumerate(pairs) if stored != gathered]
    if len(sharded) < 2:
        return shard
    return _pin(shard, tuple(pair[axis != sharded[0]] for axis, pair in enumerate(pairs)))


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _gather(shard: jax.Array, split: Split) -> jax.Array:
    return _pin(shard, split)


@_gather.defjvp
def _gather_jvp(split: Split, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    # Constrained too, the gradient would be all-reduced whole, and not reduce-scattered.
    return _gather(*primals, split), tangents[0]


def _followed(node: Node, old: Sequence[int], new: Sequence[int], split: Split) -> Split | None:
    """The split of a result that is made of weights, or None if it cannot be followed."""
    if node.name == "transpose":
        return tuple(split[axis] for axis in node.eqn.params["permutation"])
    if new == old:
        return split
    result: list[Any] = [()] * len(new)
    for axis, axes in enumerate(split):
        if axes:
            # Slicing and reshaping keep the order of the axes that have one size.
            before, after = ([a for a, n in enumerate(s) if n == old[axis]] for s in (old, new))
            if len(before) != len(after):
                return None
            result[after[before.index(axis)]] = axes
    return tuple(result)
