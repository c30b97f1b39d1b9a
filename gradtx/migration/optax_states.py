"""What the fields of other libraries' states are, since those declare nothing."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from gradtx.base import MaskedNode, PyTree
from gradtx.base.dtypes import widen
from gradtx.combinators.accumulation import AccumulateState
from gradtx.engine.declarations import MOMENTS, Declaration, Role
from gradtx.optimizers.adafactor import FactoredState
from gradtx.optimizers.sgd import MOMENTUM
from gradtx.tree.paths import unbox

INJECTED = "inject_hyperparams"
# By name, because Optax keeps some of these classes private.
_KINDS = {
    "EmaState": "ema",
    "InjectHyperparamsState": INJECTED,
    "InjectStatefulHyperparamsState": INJECTED,
    "MuonState": "muon",
    "ScaleByAdamState": "adam",
    "ScaleByRmsState": "rmsprop",
    "ScaleByRmsWithCountState": "rmsprop",
    "ScaleByRStdDevState": "rmsprop",
    "ScaleByRStdDevWithCountState": "rmsprop",
    "ScaleByRssState": "adagrad",
    "TraceState": MOMENTUM,
}
# Any other field is carried as it is, since nothing says how to fill in its new rows.
_ROLES: dict[str, Role] = {
    "ema": "moment",
    "mu": "moment",
    "trace": "moment",
    "nu": "square",
    "sum_of_squares": "square",
    "ns_coeffs": "setting",
}


def foreign_declaration(state: Any) -> Declaration:
    """The declaration that an undeclared NamedTuple would have, going by Optax's habits."""
    name = type(state).__name__

    def role(field: str, value: Any) -> Role:
        if "state" in field or (
            isinstance(value, tuple) and type(value).__name__.endswith("State")
        ):
            return "inner"
        if isinstance(state, optax.ApplyIfFiniteState):
            return "statistic"
        return _ROLES.get(field, "progress")

    roles = {field: role(field, value) for field, value in state._asdict().items()}
    if "count" in roles:
        others = (role for field, role in roles.items() if field not in ("count", "hyperparams"))
        roles["count"] = "count" if {*MOMENTS, "progress"} & set(others) else "step"
    is_optax = type(state).__module__.startswith("optax.")
    return Declaration(_KINDS.get(name, name) if is_optax else name, roles)


def without_scheduled_values(state: Any) -> Any:
    """`state` with only those injected hyperparameters that are constants, or were set by hand."""

    def is_injected(node: Any) -> bool:
        return isinstance(node, optax.InjectStatefulHyperparamsState)

    def constants(node: Any) -> Any:
        if not is_injected(node):
            return node
        own = {k: x for k, x in node.hyperparams.items() if k not in node.hyperparams_states}
        return node._replace(
            hyperparams=own, inner_state=without_scheduled_values(node.inner_state)
        )

    return jax.tree.map(constants, state, is_leaf=is_injected)


def as_accumulate(state: optax.MultiStepsState) -> AccumulateState:
    """`MultiSteps` keeps a running mean, where `accumulate` keeps a sum and its weight."""
    calls = int(unbox(state.mini_step))
    sums = jax.tree.map(lambda mean: widen(mean) * calls, state.acc_grads)
    counts = state.mini_step, state.gradient_step, state.mini_step
    return AccumulateState(*counts, sums, state.inner_opt_state)


def as_factored(state: optax.FactoredState) -> FactoredState:
    """Optax's Adafactor puts an array of shape (1,) where gradtx's has a hole."""
    row, column, whole = unbox((state.v_row, state.v_col, state.v))

    def only(tree: PyTree, *, factored: bool) -> PyTree:
        def kept(moment: Any, row: Any) -> Any:
            return moment if (jnp.shape(row) != (1,)) == factored else MaskedNode()

        return jax.tree.map(kept, tree, row)

    factors = only(row, factored=True), only(column, factored=True)
    return FactoredState(state.count, *factors, only(whole, factored=False))
