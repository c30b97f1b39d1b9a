"""Telling the calls that moved the weights from those that only accumulated, or were skipped."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from gradtx.engine.declarations import declaration_of, find_states
from gradtx.tree.paths import unbox

type Test = Callable[[Any, Any], jax.Array]

_OF_OPTAX: Mapping[type, Test] = {
    optax.MultiStepsState: lambda old, new: new.gradient_step != old.gradient_step,
    optax.ApplyEvery: lambda old, new: new.count == 0,
    optax.ApplyIfFiniteState: lambda old, new: new.last_finite,
}


def _test_of(node: Any) -> Test | None:
    declared = declaration_of(node)
    return declared.has_updated if declared else _OF_OPTAX.get(type(node))


def _is_group(node: Any) -> bool:
    declared = declaration_of(node)
    return bool(declared.fields("group")) if declared else isinstance(node, optax.MaskedState)


def may_hold_back(state: Any) -> bool:
    """Whether the optimizer of this state has a wrapper that updates nothing on some calls."""
    return any(find_states(state, _test_of))


def holds_back_a_group(state: Any) -> bool:
    """Whether such a wrapper is under a mask, so that other leaves may move without it."""
    return any(may_hold_back(group) for _, group in find_states(state, _is_group))


def has_updated(old: Any, new: Any) -> jax.Array:
    """Whether all such wrappers let the update through, in the call between these states."""
    pairs = zip(*(find_states(unbox(state), _test_of) for state in (old, new)), strict=True)
    return jnp.array([test(a, b) for (_, a), (_, b) in pairs if (test := _test_of(b))]).all()
