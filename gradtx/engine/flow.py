"""The updates on their way through a transform, during one call of `update`."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradtx.base.dtypes import common_dtype, is_array, is_trainable
from gradtx.base.protocol import PyTree
from gradtx.engine.execution import run_jobs
from gradtx.engine.leaf import Call, Job, Moments, Operands
from gradtx.engine.scope import Scope
from gradtx.engine.state import find_states
from gradtx.tree.paths import FlatTree
from gradtx.tree.shards import SPLITS_KEYWORD, Axes, Split, axes_of


class Task(NamedTuple):
    """One rule waiting at one leaf. `moments` receives what the rule returns."""

    call: Call
    operands: Operands
    moments: Moments


class Flow:
    """Rules queue up at each leaf, and run as one function when someone needs the values.

    That is all there is to joining: a chain only queues its rules in order, and a step that reads
    the whole tree, such as global clipping or a foreign transform, ends the run by asking.
    """

    def __init__(
        self, name: str, updates: PyTree, params: PyTree, keywords: Mapping[str, Any]
    ) -> None:
        self.tree = FlatTree(updates)
        self.param_tree = None if params is None else FlatTree(params)
        self.keywords = dict(keywords)
        self.params: dict[int, Any] = {}
        self.dtypes: dict[int, Any] = {}  # in which each update is handed on
        self._updates: dict[int, Any] = dict(enumerate(self.tree.leaves))
        self._queued: dict[int, list[Task]] = {}
        self._last: dict[int, Task] = {}
        self._name = name
        self._final: set[int] = set()
        given_splits = self.keywords.pop(SPLITS_KEYWORD, {})
        self.splits: dict[int, Split] = {
            index: given_splits.get(keys, ()) for index, keys in enumerate(self.tree.keys)
        }
        trained = []
        for index, update in enumerate(self.tree.leaves):
            if is_array(update):
                param = self._param_for(name, index)
                if is_trainable(param) and jnp.result_type(update) != jax.dtypes.float0:
                    trained.append(index)
                    self.put(index, jnp.asarray(update))
                else:
                    self._updates[index] = _no_change(param)
        self.scope = Scope(self.tree, tuple(trained))

    def _param_for(self, name: str, index: int) -> Any:
        """The parameter of an update, or the update itself where there are no parameters."""
        update = self.tree.leaves[index]
        if self.param_tree is None:
            return update
        param = self.param_tree.get(self.tree.keys[index])
        if param is None:
            raise ValueError(
                f'{name}: there is a gradient for "{self.tree.paths[index]}" but no such '
                "parameter. Pass the tree that the gradient was taken of."
            )
        if jnp.shape(param) != jnp.shape(update):
            raise ValueError(
                f'{name}: the gradient of "{self.tree.paths[index]}" has shape '
                f"{jnp.shape(update)} but the parameter has {jnp.shape(param)}. Make them equal."
            )
        self.params[index] = jnp.asarray(param)
        return param

    def queue(self, index: int, task: Task, *, last: bool = False) -> None:
        """Add a rule at a leaf. A `last` one waits until the flow finishes."""
        self.check_open(index)
        if last:
            self._last[index] = task
        else:
            self._queued.setdefault(index, []).append(task)

    def close_mastered(self, scope: Scope, state: Any) -> None:
        """Note the updates that a wrapper with this `state` has already added to master weights."""
        for _, found in find_states(
            state, lambda node: getattr(node, "_fields", ()) == ("master",)
        ):
            masters = FlatTree(found.master)
            self._final |= {i for i in scope.active if masters.get(self.tree.keys[i]) is not None}

    def check_open(self, index: int) -> None:
        """Refuse to change an update that its master weight would then not follow."""
        if index in self._final:
            raise ValueError(
                f'{self._name}: "{self.tree.paths[index]}" is narrow, and a wrapped optimizer has '
                "already moved its master weight, so a later transform would be ignored or stop "
                "it. Move that transform inside the wrapper, as in skip_nonfinite(chain(tx, it))."
            )

    def put(self, index: int, update: jax.Array) -> None:
        """Replace an update that has no rules waiting."""
        self._updates[index] = update
        self.dtypes[index] = common_dtype(update, self.params.get(index, update))

    def weight(self, name: str) -> jax.Array | None:
        """The rows or tokens behind these updates, if the caller has said."""
        if "weight" not in self.keywords:
            return None
        weight = jnp.asarray(self.keywords["weight"], jnp.float32)
        if weight.shape != ():
            raise ValueError(f"{name}: weight must be one number, not shape {weight.shape}.")
        return weight

    def shape(self, index: int) -> tuple[int, ...]:
        return self._updates[index].shape

    def whole_shape(self, index: int) -> tuple[int, ...]:
        """The shape of a leaf with its pieces on other devices."""
        pieces = {d: jax.lax.axis_size(axes) for d, axes in enumerate(self.splits[index]) if axes}
        return tuple(size * pieces.get(d, 1) for d, size in enumerate(self.shape(index)))

    def axes(self, scope: Scope) -> list[Axes]:
        """The mapped axes over which each leaf of `scope` is split."""
        return [axes_of(self.splits[index]) for index in scope.active]

    def values(self, scope: Scope) -> dict[int, jax.Array]:
        """The updates of `scope` so far, after running its queued rules. They stay wide."""
        waiting = {i: self._queued.pop(i) for i in scope.active if i in self._queued}
        jobs = [
            Job(
                tuple(task.call for task in tasks),
                [task.operands for task in tasks],
                self._updates[index],
                self.params.get(index),
                self.splits[index],
            )
            for index, tasks in waiting.items()
        ]
        for (index, tasks), result in zip(waiting.items(), run_jobs(jobs), strict=True):
            self._updates[index] = result.update
            for task, moments in zip(tasks, result.moments, strict=True):
                task.moments.update(moments)
        return {index: self._updates[index] for index in scope.active}

    def handed_on(self, scope: Scope) -> dict[int, jax.Array]:
        """The updates of `scope` so far, in the dtypes that others expect of them."""
        return {
            index: value if value.dtype == self.dtypes[index] else value.astype(self.dtypes[index])
            for index, value in self.values(scope).items()
        }

    def finish(self, scope: Scope) -> dict[int, jax.Array]:
        """Run all that is left, and return the final updates of `scope`."""
        while self._last:
            self.queue(*self._last.popitem())
        return self.handed_on(scope)

    def result(self) -> PyTree:
        """The tree that `update` returns."""
        return self.tree.rebuild((self._updates | self.finish(self.scope)).values())

    def fork(
        self, updates: Mapping[int, jax.Array], piece_of: Callable[[int, Any], Any] | None = None
    ) -> "Flow":
        """A separate flow for an inner transform, on whole parameters or on pieces of them."""
        fork = copy.copy(self)
        fork._updates, fork._queued, fork._last = dict(updates), {}, {}
        fork.dtypes, fork.splits = dict(self.dtypes), dict(self.splits)
        fork.keywords, fork._final = dict(self.keywords), set(self._final)
        if piece_of is not None:
            fork.params = {i: piece_of(i, p) if i in updates else p for i, p in self.params.items()}
        return fork


def _no_change(param: Any) -> Any:
    """The update of a leaf that is not trained: a zero that leaves its dtype alone."""
    dtype = jnp.result_type(param)
    if not (jnp.issubdtype(dtype, jnp.number) or dtype == jnp.bool_):
        return jnp.zeros(jnp.shape(param), jnp.int32)
    return jnp.zeros_like(param)
