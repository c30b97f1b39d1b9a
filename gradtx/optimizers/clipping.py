"""Clipping, element by element or by the norm of the whole tree."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from gradtx.base import Scalar, Transform, checks
from gradtx.engine import (
    Flow,
    Leaf,
    Moments,
    Pending,
    RuleCall,
    Scope,
    Stage,
    as_transform,
    declare_state,
    per_leaf,
)
from gradtx.optimizers.learning_rate import multiply
from gradtx.tree.norms import norm_of_leaves


@declare_state("clipping", grad_norm="report")
class ClipByGlobalNormState(NamedTuple):
    grad_norm: Scalar = 0.0


def _clip(g: jax.Array, leaf: Leaf, *, limit: Scalar) -> tuple[jax.Array, Moments]:
    if jnp.iscomplexobj(g):
        return g * (limit / jnp.maximum(jnp.abs(g), limit)), {}
    return jnp.clip(g, -limit, limit), {}


@checks.checked
def clip(max_delta: checks.Limit) -> Transform:
    """Limit the magnitude of each element to `max_delta`.

    Examples:
        >>> tx = gradtx.clip(1.0)
        >>> tx.update(jnp.array([-3.0, 0.5]), tx.init(jnp.zeros(2)))[0].tolist()
        [-1.0, 0.5]
    """
    return per_leaf(_clip, constants={"limit": max_delta})


@dataclasses.dataclass
class _ClipByGlobalNorm(Stage):
    max_norm: Scalar

    def init(self, scope: Scope) -> ClipByGlobalNormState:
        return ClipByGlobalNormState(jnp.zeros((), jnp.float32))

    def run(self, flow: Flow, scope: Scope, state: ClipByGlobalNormState) -> Pending:
        updates = list(flow.values(scope).values())
        flow.require_known_shards(scope)
        norm = norm_of_leaves(updates, scope.mesh_axes())
        limit = jnp.asarray(self.max_norm, norm.dtype)
        within = norm <= limit
        factor = jnp.where(within, 1, limit / jnp.where(within, 1, norm))
        for index in scope.active:
            flow.queue(index, RuleCall(multiply, scalars={"factor": factor}))
        return lambda: ClipByGlobalNormState(norm.astype(jnp.float32))


@checks.checked
def clip_by_global_norm(max_norm: checks.Limit) -> Transform:
    """Scale all leaves together so that their norm is at most `max_norm`.

    The norm before clipping is kept for `metrics`. To only measure it, pass an infinite `max_norm`.

    Paper: [Pascanu et al., 2012](https://arxiv.org/abs/1211.5063).

    Examples:
        >>> tx = gradtx.clip_by_global_norm(2.5)
        >>> updates, state = tx.update(jnp.array([3.0, 4.0]), tx.init(jnp.zeros(2)))
        >>> updates.tolist(), float(gradtx.metrics(state)["grad_norm"])
        ([1.5, 2.0], 5.0)
    """
    return as_transform(_ClipByGlobalNorm(max_norm))
