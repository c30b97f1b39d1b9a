"""Master weights of low-precision parameters, which keep the steps that rounding would lose."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradtx.base import PyTree, Transform, checks
from gradtx.base.dtypes import is_low_precision, typed_like, widen
from gradtx.base.extras import is_optax_probe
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
)
from gradtx.engine.rule import moments_at, seed_for
from gradtx.engine.storage import MomentTree, Place, Storage
from gradtx.precision.chain_end import at_chain_end
from gradtx.precision.corrections import corrected, correction_of, is_correction, split_weight
from gradtx.precision.optax_wrappers import is_followed_in_optax_chain, wrapper_that_changes_updates
from gradtx.precision.rounding import scramble
from gradtx.tree import FlatTree

MASTER_WEIGHTS = "master weights"


@declare_state(MASTER_WEIGHTS, master="moment")
class MasterWeightsState(NamedTuple):
    master: PyTree


def first_masters(scope: Scope, storages: Mapping[str, Storage]) -> PyTree:
    """A float32 copy or a correction for each low-precision parameter, or None if there is none.

    `storages` has the formats that differ from the scope's, by path.
    """

    def first(index: int) -> jax.Array:
        param, storage = scope.params[index], storages.get(scope.tree.paths[index], scope.storage)
        if storage.has_correction(jnp.result_type(param), scope.tree.shapes[index]):
            return jnp.zeros_like(param, jnp.int8)
        return widen(param)

    low = {index: first(index) for index in scope.active if is_low_precision(scope.params[index])}
    return scope.only(low).tree_of(low) if low else None


def _current(master: jax.Array, param: jax.Array, dtype: Any) -> jax.Array:
    """`master` where the parameter is still its rounding to `dtype`, and the parameter elsewhere.

    So weights that the user loads, prunes or clips between steps stay as the user set them.
    """
    if is_correction(master):
        return corrected(param, master)
    precision = jnp.finfo(dtype)
    spacing = float(precision.eps) * (jnp.abs(param) + float(precision.tiny))
    return jnp.where(jnp.abs(master - param) <= spacing, master, param)


def _has_master(name: str, masters: MomentTree, scope: Scope, index: int, param: Any) -> bool:
    found = masters.get(scope.tree.keys[index]) is not None
    if is_low_precision(param) and not found:
        raise ValueError(
            f'{name}: "{scope.tree.paths[index]}" is {param.dtype}, but was wider or frozen when '
            "init saw it. Cast the parameters before calling init."
        )
    return found


def read_masters(name: str, trained: Scope, master: PyTree) -> PyTree:
    """The parameters in at least float32, from the master weights of the `trained` ones."""
    masters, weights = MomentTree(master), {i: widen(p) for i, p in trained.params.items()}
    for index in trained.active:
        param = trained.params[index]
        if _has_master(name, masters, trained, index, param):
            own = masters.get(trained.tree.keys[index])
            weights[index] = _current(own, weights[index], param.dtype)
    return trained.tree.replace({trained.tree.keys[i]: weight for i, weight in weights.items()})


def write_masters(
    weights: PyTree, params: PyTree, master: PyTree, step: jax.Array
) -> tuple[PyTree, PyTree]:
    """The parameters and master weights that hold `weights`, which came from `read_masters`."""
    masters, wide = FlatTree(master), FlatTree(weights)
    new, rounded = {keys: wide.get(keys) for keys in masters.arrays()}, {}
    for keys, old in masters.arrays().items():
        if is_correction(old):
            seed = seed_for(scramble(step.astype(jnp.uint32)), *keys, "master")
            weight, rounded[keys] = split_weight(new[keys], Place.whole(old.shape), seed)
            new[keys] = correction_of(weight, rounded[keys])
    return typed_like(params, wide.replace(rounded)), masters.replace(new)


def _step_master(step: jax.Array, leaf: Leaf, *, master: jax.Array) -> tuple[jax.Array, Moments]:
    if leaf.param is None:
        # Without the barrier a GPU may skip the rounding, as excess precision.
        param = widen(jax.lax.optimization_barrier(master.astype(leaf.dtype)))
    else:
        param = leaf.param
        master = _current(master, param, leaf.dtype)
    # Taken from the new master alone, the update needs no copy of the step or of the old master.
    master = master + step
    return master - param, {"master": master}


def _step_correction(
    step: jax.Array, leaf: Leaf, *, master: jax.Array, place: Place, seed: jax.Array
) -> tuple[jax.Array, Moments]:
    weight, wanted = split_weight(corrected(leaf.param, master) + step, place, seed)
    # A step as large as the parameter is rounded on its way there. A cast might be optimised away.
    update = jax.lax.reduce_precision(wanted - leaf.param, 8, 7)
    param = jax.lax.reduce_precision(leaf.param + update, 8, 7)
    return update, {"master": correction_of(weight, param)}


class _MasterWeights(Stage):
    def __init__(self) -> None:
        self._name = checks.caller()

    def init(self, scope: Scope) -> MasterWeightsState:
        if is_optax_probe(scope.tree.tree):
            # A plain leaf has the probe pass over the copies, whose holes would not match.
            return MasterWeightsState(0)
        masters = first_masters(scope, {})
        if masters is not None and is_followed_in_optax_chain():
            raise ValueError(
                f"{self._name}: some parameters have low precision, so its updates come from "
                "float32 master weights, which a later transform in Optax's chain or named_chain "
                "cannot reach. Use gradtx.chain, or make this the last link."
            )
        if masters is not None and (wrapper := wrapper_that_changes_updates()):
            raise ValueError(
                f"{self._name}: some parameters have low precision, so its updates come from "
                f"float32 master weights, and Optax's {wrapper} does not add those updates to the "
                "parameters as they are. Keep the parameters in float32, or use "
                "gradtx.data_parallel, which keeps the master weights outside the optimizer."
            )
        return MasterWeightsState(masters)

    def run(self, flow: Flow, scope: Scope, state: MasterWeightsState) -> Pending:
        masters = MomentTree(state.master)
        new: dict[Any, Moments] = {}
        for index in scope.active:
            stored = flow.params.get(index, flow.tree.leaves[index])
            if not _has_master(self._name, masters, scope, index, flow.params.get(index)):
                if flow.dtypes[index].itemsize < 4:
                    flow.dtypes[index] = jnp.dtype(jnp.float32)
                continue
            moments = moments_at(self._name, flow, index, {"master": masters})
            call = RuleCall(_step_master, moments=moments)
            has_correction = is_correction(moments["master"])
            if index not in flow.params and (has_correction or not is_low_precision(stored)):
                raise ValueError(
                    f'{self._name}: needs the parameters to tell how "{flow.tree.paths[index]}" '
                    "is rounded. Call update(grads, state, params)."
                )
            flow.dtypes[index] = jnp.result_type(stored)
            if has_correction:
                if scope.seed is None or jnp.result_type(stored) != jnp.bfloat16:
                    raise TypeError(
                        f'{self._name}: "{flow.tree.paths[index]}" has an 8-bit master weight, '
                        "which needs a bfloat16 parameter and narrow_moments(tx, bits=8). To "
                        "change the format, use gradtx.adopt_state."
                    )
                seed = seed_for(scope.seed, flow.tree.paths[index], "master")
                options = (("place", scope.place(index, stored)),)
                call = RuleCall(_step_correction, options, {"seed": seed}, moments=moments)

            def move(index: int = index, call: RuleCall = call) -> None:
                new[flow.tree.keys[index]] = flow.queue(index, call)

            at_chain_end(flow, [index], (0, index), move)
        return lambda: MasterWeightsState(masters.replace({k: m["master"] for k, m in new.items()}))


@checks.checked
def keep_master_weights() -> Transform:
    """Add the steps to a float32 copy of each low-precision parameter, and move it to that copy.

    In bfloat16, `1 − 0.001` is 1, so small steps vanish without this. The ready-made optimizers
    include it. In a gradtx chain it acts last, wherever it stands. A transform that follows it in
    Optax's chain, or follows a wrapper such as `accumulate` that holds it, is refused.
    Float32 and frozen leaves have no copy and cost nothing.

    Paper: [Micikevicius et al., 2017](https://arxiv.org/abs/1710.03740).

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
