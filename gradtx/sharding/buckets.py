"""Dividing a tree's matrices into exchanges that keep all devices busy in little memory."""

import dataclasses
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from gradtx.sharding.exchange import BlockFunction, Route, Work, exchange
from gradtx.tree.shards import MeshAxes, as_varying, varying_axes

# About how many of a device's elements go into one exchange.
_BUCKET = 2**25


def on_shards(function: BlockFunction, works: Sequence[Work], mesh_axes: MeshAxes) -> list[Work]:
    """`exchange` for any leaves.

    Along those of `mesh_axes` that do not shard a leaf, its copies share out the work too.
    """
    done: dict[int, Work] = {}
    last: dict[int, Work] = {}
    for bucket in _buckets(works, mesh_axes):
        own = [works[index] for index in bucket]
        is_large = len(own) * own[0].operands[0].array.size >= _BUCKET / 8
        # A barrier would mark all its values as differing between the same devices.
        if is_large and len(set(map(varying_axes, jax.tree.leaves((own, last))))) == 1:
            # Left free, XLA starts all exchanges at once, each with its own buffers.
            own, last = jax.lax.optimization_barrier((own, last))
            done, last = done | last, {}
        results = (
            exchange(function, own, mesh_axes)
            if len(own) > 1
            else [_layer_by_layer(function, own[0], mesh_axes)]
        )
        last |= zip(bucket, results, strict=True)
    done |= last
    return [done[index] for index in range(len(works))]


def _buckets(works: Sequence[Work], mesh_axes: MeshAxes) -> Iterator[list[int]]:
    """Like leaves go together, so that layers that are not stacked have different owners too."""
    filling: dict[Hashable, list[int]] = {}
    for index, work in enumerate(works):
        arrays, structure = jax.tree.flatten(work)
        kind = structure, *map(jax.typeof, arrays)
        filling.setdefault(kind, []).append(index)
        if len(filling[kind]) * arrays[0].size >= _BUCKET:
            route = Route(work, mesh_axes)
            count = len(filling[kind]) * route.count(arrays[0])
            if _is_even(count, route.sharers):
                yield filling.pop(kind)
    yield from filling.values()


def _is_even(strips: int, devices: int) -> bool:
    """Whether padding to a multiple of `devices` adds at most an eighth."""
    return -strips % devices <= strips / 8


def _layer_by_layer(function: BlockFunction, work: Work, mesh_axes: MeshAxes) -> Work:
    """A large stack takes several turns, each of which updates its part of the state in place."""
    route, shard, stack = Route(work, mesh_axes), work.operands[0].array, work.matrices.axes.stack
    place = max(range(len(stack)), key=lambda place: shard.shape[stack[place]], default=0)
    shares = route.devices if route.home == place else 1
    layers, strips = shard.shape[stack[place]] // shares if stack else 1, route.count(shard)
    most = min(layers, shard.size // _BUCKET)
    fitting = (n for n in range(2, most + 1) if layers % n == 0)
    turns = max((n for n in fitting if _is_even(strips // n, route.sharers)), default=1)
    if turns == 1:
        return exchange(function, [work], mesh_axes)[0]
    shape = list(work.matrices.shape)
    shape[stack[place]] //= turns
    part = dataclasses.replace(
        work, matrices=dataclasses.replace(work.matrices, shape=tuple(shape))
    )
    of_operand, of_state = _Turns(stack[place], shares, turns), _Turns(place, 1, turns)
    others = [each.array for each in work.operands[:-1]]
    fixed = jax.tree.leaves(work.states) if work.is_fixed else []
    arrays, structure = jax.tree.flatten(work.outline_of_result())
    kinds = [of_operand] + [of_state] * (len(arrays) - 1)

    def turn(number: jax.Array, arrays: list[jax.Array]) -> list[jax.Array]:
        parts = [of_operand.read(x, number) for x in others]
        parts += [kind.read(x, number) for kind, x in zip(kinds, arrays, strict=True)]
        parts += [of_state.read(x, number) for x in fixed]
        own: Any = jax.tree.structure(part)
        new = jax.tree.leaves(exchange(function, [own.unflatten(parts)], mesh_axes))
        return [k.written(x, n, number) for k, x, n in zip(kinds, arrays, new, strict=True)]

    # A loop's values must vary between devices from the start as they do at its end.
    ends = jax.eval_shape(turn, 0, arrays)
    arrays = [as_varying(x, tuple(varying_axes(end))) for x, end in zip(arrays, ends, strict=True)]
    return jax.tree.unflatten(structure, jax.lax.fori_loop(0, turns, turn, arrays))


@dataclasses.dataclass(frozen=True)
class _Turns:
    """An axis of `shares` stretches, from each of which every turn takes an equal part."""

    axis: int
    shares: int
    turns: int

    def _split(self, x: jax.Array, turns: int) -> jax.Array:
        return x.reshape(*x.shape[: self.axis], self.shares, turns, -1, *x.shape[self.axis + 1 :])

    def read(self, x: jax.Array, turn: jax.Array) -> jax.Array:
        part = jax.lax.dynamic_slice_in_dim(self._split(x, self.turns), turn, 1, self.axis + 1)
        return jax.lax.collapse(part, self.axis, self.axis + 3)

    def written(self, x: jax.Array, part: jax.Array, turn: jax.Array) -> jax.Array:
        whole, part = self._split(x, self.turns), self._split(part, 1)
        return jnp.reshape(
            jax.lax.dynamic_update_slice_in_dim(whole, part, turn, self.axis + 1), x.shape
        )
