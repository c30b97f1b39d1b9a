"""Clipping, element by element or by the norm of the whole tree."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from gradtx.base import checks
from gradtx.base.protocol import Scalar, Transform
from gradtx.engine.flow import Flow, Task
from gradtx.engine.leaf import Call, Leaf, Moments, Operands
from gradtx.engine.rule import per_leaf
from gradtx.engine.scope import Scope
from gradtx.engine.stage import Pending, Stage, as_transform
from gradtx.optimizers.learning_rate import multiply
from gradtx.tree.norms import norm_of_leaves


class ClipByGlobalNormState(NamedTuple):
    grad_norm: jax.Array

    def reported(self) -> dict[str, jax.Array]:
        return {"grad_norm": self.grad_norm}


def _clip(g: jax.Array, leaf: Leaf, *, limit: Scalar) -> tuple[jax.Array, Moments]:
    if jnp.iscomplexobj(g):
        return g * (limit / jnp.maximum(jnp.abs(g), limit)), {}
    return jnp.clip(g, -limit, limit), {}


@checks.names_errors
def clip(max_delta: Scalar) -> Transform:
    """Limit the magnitude of each element to `max_delta`.

    Examples:
        >>> tx = gradtx.clip(1.0)
        >>> tx.update(jnp.array([-3.0, 0.5]), tx.init(jnp.zeros(2)))[0].tolist()
        [-1.0, 0.5]
    """
    return per_leaf(_clip, constants={"limit": checks.limit("max_delta", max_delta)})


class _ClipByGlobalNorm(Stage):
    def __init__(self, max_norm: Scalar) -> None:
        self._max_norm = max_norm

    def init(self, scope: Scope) -> ClipByGlobalNormState:
        return ClipByGlobalNormState(jnp.zeros((), jnp.float32))

    def run(self, flow: Flow, scope: Scope, state: ClipByGlobalNormState) -> Pending:
        norm = norm_of_leaves(list(flow.values(scope).values()), flow.axes(scope))
        limit = jnp.asarray(self._max_norm, norm.dtype)
        within = norm <= limit
        factor = jnp.where(within, 1, limit / jnp.where(within, 1, norm))
        task = Task(Call(multiply), Operands({"factor": factor}, {}), {})
        for index in scope.active:
            flow.queue(index, task)
        return lambda: ClipByGlobalNormState(norm.astype(jnp.float32))


@checks.names_errors
def clip_by_global_norm(max_norm: Scalar) -> Transform:
    """Scale all leaves together so that their norm is at most `max_norm`.

    The norm before clipping is kept for `metrics`. With `max_norm=float("inf")` that is all.

    Examples:
        >>> tx = gradtx.clip_by_global_norm(2.5)
        >>> updates, state = tx.update(jnp.array([3.0, 4.0]), tx.init(jnp.zeros(2)))
        >>> updates.tolist(), float(gradtx.metrics(state)["grad_norm"])
        ([1.5, 2.0], 5.0)
    """
    return as_transform(_ClipByGlobalNorm(checks.limit("max_norm", max_norm)))
