"""Running an inner transform on some steps only."""

from collections.abc import Callable
from typing import Any

import jax

from gradtx.base.checks import is_traced
from gradtx.base.dtypes import typed_like
from gradtx.engine import Flow, Scope, Stage
from gradtx.tree.shards import varying_like, zeros_of


def run_if(
    due: jax.Array, inner: Stage, flow: Flow, scope: Scope, state: Any, fork: Callable[[], Flow]
) -> Any:
    """If `due`, run `inner` on the flow that `fork` makes. Otherwise change nothing.

    The updates, which are zeros if it is not due, go into `flow`. Returns the inner state.
    """
    results: list[Any] = []

    def run() -> Any:
        own = fork()
        pending = inner.run(own, scope, state)
        updates = own.handed_on(scope)
        new_state = typed_like(state, pending())
        results.append(jax.tree.map(jax.typeof, (updates, new_state)))
        return updates, new_state

    def rest() -> Any:
        if not results:
            jax.eval_shape(run)
        update_types, state_types = results[0]
        zeros = {index: zeros_of(described) for index, described in update_types.items()}
        return zeros, jax.tree.map(varying_like, state, state_types)

    # Outside `jit`, `cond` would compile both branches anew on every call.
    updates, state = jax.lax.cond(due, run, rest) if is_traced(due) else run() if due else rest()
    for index, update in updates.items():
        flow.put(index, update)
    return state
