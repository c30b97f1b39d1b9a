"""The updates on their way through a transform, during one call of `update`."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from gradtx.base import PyTree
from gradtx.base.dtypes import common_dtype, is_array, is_trainable
from gradtx.engine.execution import run_steps, takes_sums
from gradtx.engine.leaf_step import LeafStep, Moments, RuleCall
from gradtx.engine.scope import Scope
from gradtx.tree.paths import FlatTree
from gradtx.tree.shards import mesh_axes_of, varying_axes


@dataclasses.dataclass
class Gate:
    """The predicate that decides whether the step is taken or skipped.

    Attributes:
        selected: By `id`, the arrays of the new state that a stage has already chosen by `is_open`.
            A stage that updates a large state in a loop does so, since a select after the loop
            would keep a copy of the old state alive.
    """

    is_open: jax.Array
    selected: dict[int, jax.Array] = dataclasses.field(default_factory=dict)


class Flow:
    """Rules queue up at each leaf, and run as one function when someone needs the values.

    That is all there is to joining: a chain only queues its rules in order, and a step that reads
    the whole tree, such as global clipping or a foreign transform, ends the run by asking.
    """

    def __init__(
        self, name: str, updates: PyTree, params: PyTree, keywords: Mapping[str, Any]
    ) -> None:
        self.name = name
        self.tree = FlatTree(updates)
        self.param_tree = None if params is None else FlatTree(params)
        self.keywords = dict(keywords)
        self.gate: Gate | None = None
        self.params: dict[int, Any] = {}
        self.dtypes: dict[int, Any] = {}  # in which each update is handed on
        self._updates: dict[int, Any] = dict(enumerate(self.tree.leaves))
        self._queued: dict[int, list[tuple[RuleCall, Moments]]] = {}
        for index, update in enumerate(self.tree.leaves):
            if is_array(update):
                param = self._param_for(index)
                if is_trainable(param) and jnp.result_type(update) != jax.dtypes.float0:
                    self.put(index, jnp.asarray(update))
                else:
                    self._updates[index] = _no_change(param)
        self.scope = Scope.of(self.tree, self.dtypes, {})

    def _param_for(self, index: int) -> Any:
        """The parameter of an update, or the update itself where there are no parameters."""
        update = self.tree.leaves[index]
        if self.param_tree is None:
            return update
        param = self.param_tree.get(self.tree.keys[index])
        if param is None:
            raise ValueError(
                f'{self.name}: there is a gradient for "{self.tree.paths[index]}" but no such '
                "parameter. Pass the tree that the gradient was taken of."
            )
        if jnp.shape(param) != jnp.shape(update):
            raise ValueError(
                f'{self.name}: the gradient of "{self.tree.paths[index]}" has shape '
                f"{jnp.shape(update)} but the parameter has {jnp.shape(param)}. Make them equal."
            )
        self.params[index] = jnp.asarray(param)
        return param

    def queue(self, index: int, call: RuleCall) -> Moments:
        """Add a rule at a leaf. The dict will hold its new moments once it has run."""
        moments: Moments = {}
        self._queued.setdefault(index, []).append((call, moments))
        return moments

    def put(self, index: int, update: jax.Array) -> None:
        """Replace an update that has no rules waiting."""
        self._updates[index] = update
        self.dtypes[index] = common_dtype(update, self.params.get(index, update))

    def peek(self, index: int) -> jax.Array | None:
        """An update as it stands, or None if it has rules waiting."""
        return None if index in self._queued else self._updates[index]

    def weight(self, name: str) -> jax.Array | None:
        """The examples or tokens behind these updates, if the caller has said."""
        if "weight" not in self.keywords:
            return None
        weight = jnp.asarray(self.keywords["weight"], jnp.float32)
        if weight.shape != ():
            raise ValueError(f"{name}: weight must be one number, not shape {weight.shape}.")
        return weight

    def shape(self, index: int) -> tuple[int, ...]:
        """The shape of this device's shard."""
        return self._updates[index].shape

    def require_known_shards(
        self, scope: Scope, reduced: Callable[[int], bool] = lambda index: True
    ) -> None:
        """Refuse to reduce a leaf that differs between devices in a way that nobody declared."""
        for index in scope.active:
            unknown = varying_axes(self._updates[index]) - set(mesh_axes_of(scope.split(index)))
            if unknown and reduced(index):
                raise ValueError(
                    f'{self.name}: the gradient of "{self.tree.paths[index]}" differs along the '
                    f"mesh axis {min(unknown, key=str)!r}, so its norm would cover one device "
                    "only. If it is a shard, use gradtx.shard_optimizer(tx, axis, param_specs=...)."
                    " If it is one device's gradient, pmean it first. If each device is meant to "
                    "train by itself, give shard_map check_vma=False."
                )

    def values(self, scope: Scope) -> dict[int, jax.Array]:
        """The updates of `scope` so far, after running its queued rules. They stay wide."""
        waiting = {i: self._queued.pop(i) for i in scope.active if i in self._queued}
        steps = {
            index: LeafStep(
                [call for call, _ in queued],
                self._updates[index],
                self.params.get(index),
                scope.tree.shapes[index],
                scope.split(index),
            )
            for index, queued in waiting.items()
        }
        self.require_known_shards(scope.only(steps), lambda index: takes_sums(steps[index]))
        for index, result in zip(steps, run_steps(list(steps.values())), strict=True):
            self._updates[index] = result.update
            for (_, moments), new in zip(waiting[index], result.moments, strict=True):
                moments.update(new)
        return {index: self._updates[index] for index in scope.active}

    def handed_on(self, scope: Scope) -> dict[int, jax.Array]:
        """The updates of `scope` so far, in the dtypes that others expect of them."""
        return {
            index: value if value.dtype == self.dtypes[index] else value.astype(self.dtypes[index])
            for index, value in self.values(scope).items()
        }

    def result(self) -> PyTree:
        """The tree that `update` returns."""
        return self.tree.rebuild((self._updates | self.handed_on(self.scope)).values())

    def fork(self, updates: Mapping[int, Any], params: Iterable[tuple[int, Any]] = ()) -> "Flow":
        """A separate flow for an inner transform, with other updates and maybe other `params`."""
        fork = copy.copy(self)
        fork._updates, fork._queued, fork.params = dict(updates), {}, self.params | dict(params)
        fork.dtypes, fork.keywords = dict(self.dtypes), dict(self.keywords)
        return fork


def _no_change(param: Any) -> Any:
    """The update of a leaf that is not trained: a zero that leaves its dtype alone."""
    dtype = jnp.result_type(param)
    if not (jnp.issubdtype(dtype, jnp.number) or dtype == jnp.bool_):
        return jnp.zeros(jnp.shape(param), jnp.int32)
    return jnp.zeros_like(param)
