"""Float32 copies of narrow parameters, which keep the steps that rounding would lose."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradtx.base import checks
from gradtx.base.dtypes import is_narrow, widen
from gradtx.base.protocol import PyTree, Transform
from gradtx.engine.flow import Flow, Task
from gradtx.engine.leaf import Call, Leaf, Moments, Operands
from gradtx.engine.rule import moment_at
from gradtx.engine.scope import Scope
from gradtx.engine.stage import Pending, Stage, as_transform
from gradtx.tree.paths import FlatTree


class MasterWeightsState(NamedTuple):
    master: PyTree


def first_masters(scope: Scope) -> PyTree:
    """A float32 copy of each narrow parameter and holes for the rest, or None if none is narrow."""
    narrow = scope.only(index for index in scope.active if is_narrow(scope.params[index]))
    return narrow.map(lambda param: param) if narrow.active else None


def current_master(master: jax.Array, param: jax.Array, dtype: Any) -> jax.Array:
    """`master` where the parameter is still its rounding to `dtype`, and the parameter elsewhere.

    So weights that the user loads, prunes or clips between steps stay as the user set them.
    """
    precision = jnp.finfo(dtype)
    spacing = float(precision.eps) * (jnp.abs(param) + float(precision.tiny))
    return jnp.where(jnp.abs(master - param) <= spacing, master, param)


def _step_master(step: jax.Array, leaf: Leaf, *, master: jax.Array) -> tuple[jax.Array, Moments]:
    if leaf.param is None:
        # Without the barrier a GPU may skip the rounding, as excess precision.
        param = widen(jax.lax.optimization_barrier(master.astype(leaf.dtype)))
    else:
        param = leaf.param
        master = current_master(master, param, leaf.dtype)
    # Taken from the new master alone, the update needs no copy of the step or of the old master.
    master = master + step
    return master - param, {"master": master}


class _MasterWeights(Stage):
    def __init__(self) -> None:
        self._name = checks.caller()

    def init(self, scope: Scope) -> MasterWeightsState:
        if type(scope.tree.tree).__name__ == "_ParamsPlaceholder":
            # optax.tree_map_params is probing. A plain leaf here has it pass over the copies,
            # whose holes would not match the user's tree.
            return MasterWeightsState(0)
        return MasterWeightsState(first_masters(scope))

    def run(self, flow: Flow, scope: Scope, state: MasterWeightsState) -> Pending:
        masters = FlatTree(state.master)
        new: dict[int, Moments] = {}
        for index in scope.active:
            stored = flow.params.get(index, flow.tree.leaves[index])
            if masters.get(flow.tree.keys[index]) is None:
                self._check_wide(flow, index)
                continue
            if index not in flow.params and not is_narrow(stored):
                raise ValueError(
                    f'{self._name}: needs the parameters to tell how "{flow.tree.paths[index]}" '
                    "is rounded. Call update(grads, state, params)."
                )
            new[index] = {"master": moment_at(self._name, flow, index, masters)}
            task = Task(Call(_step_master), Operands({}, dict(new[index])), new[index])
            flow.queue(index, task, last=True)
            flow.dtypes[index] = jnp.result_type(stored)
        return lambda: MasterWeightsState(
            masters.replace({flow.tree.keys[i]: moments["master"] for i, moments in new.items()})
        )

    def _check_wide(self, flow: Flow, index: int) -> None:
        if is_narrow(flow.params.get(index)):
            raise ValueError(
                f'{self._name}: "{flow.tree.paths[index]}" is {flow.params[index].dtype}, but '
                "was wider when init saw it. Cast the parameters before calling init."
            )
        if flow.dtypes[index].itemsize < 4:
            flow.dtypes[index] = jnp.dtype(jnp.float32)


@checks.names_errors
def keep_master_weights() -> Transform:
    """Add the steps to a float32 copy of each narrow parameter, and move the parameter to it.

    In bfloat16, `1 − 0.001` is 1, so small steps vanish without this. The ready-made optimizers
    include it. In a gradtx chain it acts last, wherever it stands. Nothing may follow it in
    Optax's chain, or follow a wrapper such as `accumulate` that holds it.
    Float32 leaves have no copy and cost nothing.

    Examples:
        >>> tx = gradtx.chain(gradtx.scale(-0.001), gradtx.keep_master_weights())
        >>> w = jnp.ones((), jnp.bfloat16)
        >>> state = tx.init(w)
        >>> for _ in range(100):
        ...     updates, state = tx.update(jnp.ones_like(w), state, w)
        ...     w = gradtx.apply_updates(w, updates)
        >>> round(float(w), 2)
        0.9
    """
    return as_transform(_MasterWeights())
