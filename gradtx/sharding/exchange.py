"""Sending shards of matrices to their owners and back, inside `pmap` or `shard_map`.

A rule such as Muon's needs a whole matrix, but each device has a shard of every matrix. Gathering
would give all devices all matrices. An all-to-all gives each device a few whole ones instead:

    8 layers of 1024 × 1024, on 4 devices      each holds (8, 256, 1024)
    after the all-to-all                       each holds (2, 1024, 1024), and is their *owner*

The unit that travels is a *strip*: a layer, or a row or column of its blocks if no shard cuts
through that. The way there only reorders elements and adds zeros, so its transpose is the way back.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from gradtx.sharding.owners import Owners
from gradtx.tree.matrices import Matrices, Matrix, Side
from gradtx.tree.shards import (
    MeshAxes,
    Split,
    as_varying,
    gathered,
    mesh_axes_of,
    own_shard,
    varying_axes,
)

type State = dict[str, jax.Array]
# From one block of each operand and the block's state, to a block and the new state. A pytree.
type BlockFunction = Callable[[Matrix, list[jax.Array], State], tuple[jax.Array, State]]
type _Moved = tuple[Any, Callable[[Any], Any]]  # a value, and the way back for one like it

# The elements of blocks and state that an owner works on at once, to bound its scratch memory.
_BATCH = 2**25


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sharded:
    """An array, or this device's shard of it."""

    array: Any
    split: Split = dataclasses.field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Work:
    """One leaf's operands, which are shaped like it, and a state for each of its parts.

    A state that `is_fixed` is only read, and does not travel back.
    """

    matrices: Matrices = dataclasses.field(metadata={"static": True})
    owners: Owners = dataclasses.field(metadata={"static": True})
    operands: list[Sharded]
    states: list[dict[str, Sharded]]
    is_fixed: bool = dataclasses.field(default=False, metadata={"static": True})

    def outline_of_result(self) -> "Work":
        states = [{} for _ in self.states] if self.is_fixed else self.states
        return dataclasses.replace(self, operands=self.operands[-1:], states=states)


class Route:
    """The all-to-all layout for leaves of one shape and sharding."""

    def __init__(self, work: Work, mesh_axes: MeshAxes) -> None:
        self.matrices, self.owners = work.matrices, work.owners
        self.sizes = {axis: jax.lax.axis_size(axis) for axis in sum(self.owners.split, ())}
        self.spare = tuple(axis for axis in mesh_axes if axis not in self.sizes)
        self.devices = math.prod(self.sizes[axis] for axis in self.owners.cuts)
        self.rank = len(self.matrices.grids[0])
        self.home = self.owners.home(self.matrices.grids[0], self.sizes)
        self.sharers = self.devices * math.prod(map(jax.lax.axis_size, self.spare))

    def count(self, shard: jax.Array) -> int:
        return math.prod(jax.eval_shape(self.strips, shard).shape[: self.rank])

    def strips(self, shard: jax.Array) -> jax.Array:
        """The grid's axes, and then those of a strip."""
        axes, first = self.matrices.axes, self.rank - 2
        x = shard.transpose(axes.stack + axes.inputs + axes.outputs)
        for place, side in enumerate((self.matrices.rows, self.matrices.columns[0])):
            count = len(self.owners.sides[place])
            if self.owners.separable[place]:
                x, count = side.cut(jax.lax.collapse(x, first, first + count), first), 1
            else:
                x = jnp.expand_dims(x, first)
            x, first = jnp.moveaxis(x, first, self.rank - 2 + place), first + 1 + count
        return x

    def _state_strips(self, state: jax.Array) -> jax.Array:
        """The same for a state, whose strip has rows and columns of blocks."""
        stack, own = state.shape[: self.rank - 2], state.shape[self.rank :]
        counts = zip(state.shape[self.rank - 2 : self.rank], self.owners.separable, strict=True)
        rows, columns = ((n, 1) if apart else (1, n) for n, apart in counts)
        return state.reshape(*stack, *rows, *columns, *own).swapaxes(self.rank - 1, self.rank)

    def _sent(self, strips: list[jax.Array], split: Split) -> jax.Array:
        """All strips along one axis. If they are shards, only this device's, but whole."""
        shares = self.devices if any(split) and self.home is not None else 1
        shape = (shares, -1, *strips[0].shape[self.rank :])
        x = jnp.concatenate([jnp.moveaxis(s, self.home or 0, 0).reshape(shape) for s in strips], 1)
        x = _padded(jax.lax.collapse(x, 0, 2), self.devices if any(split) else 1)
        for axis, cuts in enumerate(split, start=1):
            x = jax.lax.all_to_all(x, cuts, 0, axis, tiled=True) if cuts else x
        return x

    def send(self, operands: Sequence[Sharded]) -> _Moved:
        sides = zip(self.owners.sides, self.owners.separable, strict=True)
        split = sum((((),) if apart else side for side, apart in sides), ())
        shards = [as_varying(each.array, tuple(self.sizes)) for each in operands]
        sent = _rearranged(lambda xs: self._sent(list(map(self.strips, xs)), split), shards)
        return _shared(sent, self.spare)

    def _for_each_block(self, state: jax.Array, part: int) -> jax.Array:
        """A state that blocks share is copied only here, so that few copies exist at once."""
        shape = list(state.shape)
        for axis in (self.rank - 2, self.rank - 1):
            shape[axis] = self.matrices.grids[part][axis] // (
                self.devices if self.home == axis else 1
            )
        return jnp.broadcast_to(state, shape)

    def send_state(self, states: Sequence[Sharded], part: int) -> _Moved:
        split = ((), (), *states[0].split[self.rank :])
        shards = [as_varying(each.array, mesh_axes_of(each.split)) for each in states]
        shards = [self._for_each_block(shard, part) for shard in shards]
        sent = _rearranged(lambda xs: self._sent(list(map(self._state_strips, xs)), split), shards)
        is_replicated = self.home is None and not any(split)
        return _shared(_shared(sent, self.owners.cuts if is_replicated else ()), self.spare)


def exchange(function: BlockFunction, works: list[Work], mesh_axes: MeshAxes) -> list[Work]:
    """Apply `function` to like leaves. Each gets its result as its one operand, and new states."""
    first, route = works[0], Route(works[0], mesh_axes)
    operands = [route.send(each) for each in zip(*(work.operands for work in works), strict=True)]
    states = [
        {
            name: route.send_state([work.states[part][name] for work in works], part)
            for name in fields
        }
        for part, fields in enumerate(first.states)
    ]
    result, new = _on_strips(
        function,
        [strips for strips, _ in operands],
        [{name: strips for name, (strips, _) in part.items()} for part in states],
        first.matrices,
        first.owners.separable,
    )
    returned = (
        operands[0][1](result),
        [
            {name: part[name][1](x) for name, x in strips.items()}
            for part, strips in zip(states, new, strict=True)
        ],
    )
    structure: Any = jax.tree.structure(first.outline_of_result())
    arrays = jax.tree.leaves(returned)
    return [structure.unflatten(arrays[i :: len(works)]) for i in range(len(works))]


@functools.partial(jax.jit, static_argnums=(3, 4))
def _on_strips(
    function: BlockFunction,
    operands: list[jax.Array],
    states: list[State],
    matrices: Matrices,
    separable: tuple[bool, bool],
) -> tuple[jax.Array, list[State]]:
    def in_strip(side: Side, apart: bool) -> Side:
        return Side(side.length, 1, side.length) if apart else side

    rows = in_strip(matrices.rows, separable[0])
    columns = [in_strip(side, separable[1]) for side in matrices.columns]

    def blocks(strips: jax.Array) -> list[jax.Array]:
        ends = list(itertools.accumulate(side.size for side in columns))
        parts = jnp.split(strips.reshape(len(strips), rows.size, -1), ends[:-1], axis=2)
        grids = (rows.cut(side.cut(x, 2), 1) for x, side in zip(parts, columns, strict=True))
        return [jax.lax.collapse(grid.swapaxes(2, 3), 0, 3) for grid in grids]

    results, new_states = [], []
    for matrix, state, *own in zip(matrices.parts, states, *map(blocks, operands), strict=True):
        flat = {name: jax.lax.collapse(x, 0, 3) for name, x in state.items()}
        result, new = _in_batches(functools.partial(function, matrix), own, flat)
        results.append(result)
        new_states.append({name: x.reshape(state[name].shape) for name, x in new.items()})
    return _rearranged(blocks, operands[0])[1](results), new_states


def _in_batches(function: Callable[..., Any], blocks: list[jax.Array], state: State) -> Any:
    count, size = len(blocks[0]), sum(x.size for x in (*blocks, *state.values()))
    most = max(_BATCH * count // size, 1)
    if count <= most:
        return jax.vmap(function)(blocks, state)
    batch = max(n for n in range(1, most + 1) if count % n == 0)
    return jax.lax.map(lambda each: function(*each), (blocks, state), batch_size=batch)


def _padded(x: jax.Array, multiple: int) -> jax.Array:
    return jnp.pad(x, [(0, -len(x) % multiple)] + [(0, 0)] * (x.ndim - 1))


def _rearranged(move: Callable[[Any], Any], tree: Any) -> _Moved:
    """`move` only reorders elements and adds zeros, so its transpose undoes it."""

    def back(moved: Any) -> Any:
        axes = tuple(set().union(*map(varying_axes, jax.tree.leaves((tree, moved)))))
        like, moved = jax.tree.map(lambda x: as_varying(x, axes), (tree, moved))
        return jax.linear_transpose(move, like)(moved)[0]

    return move(tree), back


def _shared(moved: _Moved, axes: MeshAxes) -> _Moved:
    """Go on with this device's share of strips that all devices along `axes` have."""
    strips, back = moved
    if not axes:
        return moved
    own = own_shard(_padded(strips, jax.lax.axis_size(axes)), [axes])
    return own, lambda done: back(gathered(done, axes, 0)[: len(strips)])
