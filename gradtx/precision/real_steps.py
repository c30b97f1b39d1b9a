"""Telling the calls that moved the weights from those that only accumulated, or were skipped."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from gradtx.engine.state import declaration_of, find_states
from gradtx.tree.paths import unbox

_OF_OPTAX: Mapping[type, Callable[[Any], jax.Array]] = {
    optax.MultiStepsState: lambda state: state.mini_step == 0,
    optax.ApplyEvery: lambda state: state.count == 0,
    optax.ApplyIfFiniteState: lambda state: state.last_finite,
}


def _test_of(node: Any) -> Callable[[Any], jax.Array] | None:
    declared = declaration_of(node)
    return declared.has_updated if declared else _OF_OPTAX.get(type(node))


def may_hold_back(state: Any) -> bool:
    """Whether the optimizer of this state updates nothing on some calls."""
    return any(find_states(state, _test_of))


def has_updated(state: Any) -> jax.Array:
    """Whether the call that returned this state moved the weights.

    Each wrapper and each link of a chain must have let the update through, in at least one of
    the groups that have such a wrapper.
    """
    if isinstance(state, Mapping):
        return jnp.array([has_updated(x) for x in state.values() if may_hold_back(x)]).any()
    test = _test_of(state)
    own = [test(unbox(state))] if test else []
    parts = jax.tree.leaves(state, is_leaf=lambda node: node is not state)
    return jnp.array(own + [has_updated(part) for part in parts if may_hold_back(part)]).all()
