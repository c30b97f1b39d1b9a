"""Which leaves an optimizer leaves as they are."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from gradtx.base import PyTree, Transform
from gradtx.base.dtypes import widen_tree
from gradtx.engine import Scope, as_stage
from gradtx.engine.stage import Foreign
from gradtx.jaxprs.searches import constant_outputs
from gradtx.optimizers.gradient_noise import GradientNoise
from gradtx.train.trained import gradient_tree, trained_leaves
from gradtx.tree import FlatTree


def unfrozen_scope(
    tx: Transform, params: PyTree, opt_state: Any, tx_args: Mapping[str, Any]
) -> Scope:
    """The leaves that `tx` may move. The others' gradients are never computed."""
    stage = as_stage("tx", tx)
    scope = stage.trained(Scope.of_params(params))
    if not stage.holds(Foreign):
        return scope

    # Another library declares nothing, but the update of a leaf that it freezes is a constant.
    def updates(params: PyTree, opt_state: Any, number: jax.Array, tx_args: Any) -> list[Any]:
        wide = widen_tree(params)
        keywords = {"value": number, "weight": number, "noise": GradientNoise(*[number] * 3)}
        grads = gradient_tree(wide, trained_leaves(wide))
        found = FlatTree(tx.update(grads, opt_state, wide, **{**keywords, **tx_args})[0])
        return [found.get(scope.tree.keys[index]) for index in scope.active]

    try:
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            traced = jax.make_jaxpr(updates)(params, opt_state, jnp.ones((), jnp.float32), tx_args)
    except TypeError:  # it needs keywords that only the step has, and which then finds them all
        return scope
    constant = zip(scope.active, constant_outputs(traced), strict=True)
    return scope.apart_from(index for index, is_constant in constant if is_constant)


def frozen_leaves(scope: Scope) -> frozenset[int]:
    """The positions, among the trained leaves, of those outside the scope."""
    active = set(scope.active)
    return frozenset(place for place, index in enumerate(scope.params) if index not in active)
