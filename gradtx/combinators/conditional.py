"""Running an update on some steps only."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.base import PyTree
from gradtx.base.checks import is_traced
from gradtx.base.dtypes import is_key, typed_like
from gradtx.engine import Flow, Scope, Stage
from gradtx.engine.flow import Gate
from gradtx.jaxprs.replay import Replay
from gradtx.tree.shards import varying_like, zeros_of


class Skippable:
    """An update that nearly always runs. It is traced once, however often it is called.

    On an accelerator it is skipped by a select, which fuses into the update, where a branch would
    make the host wait. On a CPU it is skipped by a branch, since a select makes XLA copy the state.

    Args:
        update: `update(gate, *args)` returns the new arrays.
        skipped: Given their types, it returns the arrays of a skipped step.
        is_good: A predicate of the type that will decide.
        args: Arguments of the types that it will be given.
    """

    def __init__(
        self,
        update: Callable[..., PyTree],
        skipped: Callable[[PyTree], PyTree],
        is_good: jax.Array,
        *args: PyTree,
    ) -> None:
        def selected(is_good: jax.Array, *args: PyTree) -> PyTree:
            new = update(gate := Gate(is_good), *args)
            old = skipped(jax.tree.map(jax.typeof, new))
            return jax.tree.map(functools.partial(_selected, gate), new, old)

        self._selected, self._skipped = Replay(selected, is_good, *args), skipped

    def trial(self, *args: PyTree) -> PyTree:
        """What the update would give. The compiler drops all of it that is not read."""
        return self._selected.without_effects(np.True_, *args)

    def only_if(self, is_good: jax.Array, *args: PyTree) -> PyTree:
        def in_a_branch() -> PyTree:
            return jax.lax.cond(
                is_good,
                lambda: self._selected(varying_like(np.True_, jax.typeof(is_good)), *args),
                lambda: self._skipped(self._selected.types),
            )

        return jax.lax.platform_dependent(
            cpu=in_a_branch, default=lambda: self._selected(is_good, *args)
        )


def _selected(gate: Gate, new: jax.Array, old: jax.Array) -> jax.Array:
    if id(new) in gate.selected:
        return new
    if is_key(new):
        return jax.lax.select(gate.is_open, new, old)
    return jnp.where(gate.is_open, new, old)


def run_if(
    due: jax.Array,
    inner: Stage,
    flow: Flow,
    scope: Scope,
    state: Any,
    fork: Callable[[], Flow],
    *,
    is_mostly_due: bool = False,
) -> Any:
    """If `due`, run `inner` on the flow that `fork` makes. Otherwise change nothing.

    The updates, which are zeros if it is not due, go into `flow`. Returns the inner state.
    """
    types: list[Any] = []

    def run(gate: Gate | None = None) -> Any:
        own = fork()
        own.gate = gate
        pending = inner.run(own, scope, state)
        results = own.handed_on(scope), typed_like(state, pending())
        types.append(jax.tree.map(jax.typeof, results))
        return results

    def rest(_: Any = None) -> Any:
        if not types:
            jax.eval_shape(run)
        update_types, state_types = types[0]
        zeros = {index: zeros_of(described) for index, described in update_types.items()}
        return zeros, jax.tree.map(varying_like, state, state_types)

    if not is_traced(due):  # outside `jit`, both branches would be compiled anew on every call
        updates, new = run() if due else rest()
    elif is_mostly_due:
        updates, new = Skippable(run, rest, due).only_if(due)
    else:
        updates, new = jax.lax.cond(due, run, rest)
    for index, update in updates.items():
        flow.put(index, update)
    return new
