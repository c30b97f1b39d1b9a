"""An exponential moving average (EMA) of the weights, in float32."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradtx.base import AnyTransform, PyTree, Scalar, Transform, checks
from gradtx.base.dtypes import as_float, is_trainable
from gradtx.base.extras import is_instance, is_optax_probe
from gradtx.base.numerics import debias_factor, increment, zero_count
from gradtx.engine import (
    Flow,
    Leaf,
    Moments,
    Pending,
    Scope,
    Stage,
    Wrapper,
    as_stage,
    as_transform,
    declare_state,
    per_leaf,
)
from gradtx.engine.declarations import instances
from gradtx.precision.chain_end import at_chain_end
from gradtx.precision.optax_wrappers import is_followed_in_optax_chain, wrapper_that_changes_updates
from gradtx.precision.real_steps import has_updated, holds_back_a_group, may_hold_back
from gradtx.precision.rounding import added_at_random
from gradtx.tree import FlatTree
from gradtx.tree.paths import is_box, require_alike, unbox


@declare_state("average_weights", average="moment", count="count", inner_state="inner")
class AverageWeightsState(NamedTuple):
    """`average` is debiased already, and starts as the first weights."""

    average: PyTree
    count: jax.Array  # type: ignore[assignment]
    inner_state: Any


def _average(
    update: jax.Array, leaf: Leaf, *, average: jax.Array, share: Scalar, seed: jax.Array
) -> tuple[jax.Array, Moments]:
    change = (share * (leaf.param + update - average)).astype(average.dtype)
    # At a decay of 0.9999, any gap under 0.06% gives a change that rounding to the nearest drops.
    return update, {"average": added_at_random(average, change, leaf._place, seed)}


@dataclasses.dataclass
class _AverageWeights(Wrapper):
    decay: Scalar

    def init(self, scope: Scope) -> AverageWeightsState:
        if not is_optax_probe(scope.tree.tree):
            _refuse_unseen_changes()
        # A copy, so that the state can be donated beside the parameters.
        first = self.trained(scope).map(jnp.copy)
        return AverageWeightsState(first, zero_count(), self.inner.init(scope))

    def run(self, flow: Flow, scope: Scope, state: AverageWeightsState) -> Pending:
        # Not in `init`, so that a stored state of such a run can still be opened and moved.
        if holds_back_a_group(state.inner_state):
            raise ValueError(
                "average_weights: a group of leaves accumulates or skips steps by itself, so the "
                "leaves have no steps in common to average. Put average_weights inside each group, "
                "or the accumulating or skipping wrapper around all the groups."
            )
        pending, trained = self.inner.run(flow, scope, state.inner_state), self.trained(scope)
        own: list[Pending] = []

        def average() -> None:
            counts: Any = True
            if may_hold_back(state.inner_state):
                flow.values(scope)  # the inner state is known only once its rules have run
                counts = has_updated(state.inner_state, pending())
            own.append(self._rule(counts).run(flow, trained, state))

        key = 1, id(own)  # after the master weights, whose update is the true one
        at_chain_end(flow, trained.active, key, average)
        return lambda: own[0]()._replace(inner_state=pending())

    @checks.blaming("average_weights")
    def _rule(self, counts: Any) -> Stage:
        def begin(state: AverageWeightsState) -> tuple[AverageWeightsState, dict[str, Any]]:
            count = increment(state.count)
            share = (1 - as_float(self.decay)) * debias_factor(self.decay, count)
            scalars = {"share": jnp.where(counts, share, 0), "seed": count.astype(jnp.uint32)}
            return state._replace(count=jnp.where(counts, count, state.count)), scalars

        return as_stage("the average", per_leaf(_average, begin=begin, needs_params=True))


def _refuse_unseen_changes() -> None:
    if is_followed_in_optax_chain():
        raise ValueError(
            "average_weights: it would not see a later transform in optax.chain. Wrap the "
            "whole chain, or use gradtx.chain."
        )
    if wrapper := wrapper_that_changes_updates():
        raise ValueError(
            f"average_weights: it would not see how Optax's {wrapper} changes the updates. Put "
            f"average_weights around {wrapper}."
        )


@checks.checked
def average_weights(tx: AnyTransform, decay: checks.Decay) -> Transform:
    """Keep a debiased moving average of the weights after each update, for `averaged_params`.

    It takes 4 bytes for each parameter that `tx` does not `freeze`, and is sharded like the
    moments. The updates are unchanged. A call does not count as a step if `tx` holds it back, by
    `accumulate`, `skip_nonfinite` or `with_loss_scaling`, or by Optax's `MultiSteps`, `apply_every`
    or `apply_if_finite`. The average is rounded stochastically, so that it never stalls.
    With 8-bit state outside `data_parallel`, it averages the bfloat16 weights and not the master
    weights.

    Args:
        tx: The optimizer, gradtx's or Optax's.
        decay: `β`. After step `T`, the weights after step `t` count in proportion to `βᵀ⁻ᵗ`.

    Examples:
        >>> tx, w = gradtx.average_weights(gradtx.sgd(1.0), decay=0.5), 0.0
        >>> state = tx.init(w)
        >>> for _ in range(2):
        ...     updates, state = tx.update(-3.0, state, w)
        ...     w = gradtx.apply_updates(w, updates)
        >>> float(w), float(gradtx.averaged_params(state))
        (6.0, 5.0)
    """
    return as_transform(_AverageWeights(as_stage("tx", tx), decay))


def restarted_at(opt_state: Any, params: PyTree) -> Any:
    """A state from `init`, with averages that start from these parameters."""
    weights = FlatTree(params)

    def restart(node: Any) -> Any:
        if not isinstance(node, AverageWeightsState):
            return node
        old = FlatTree(node.average)
        first = {
            k: jax.device_put(jnp.array(weights.get(k), x.dtype), x.sharding)
            for k, x in old.arrays().items()
        }
        return node._replace(
            average=old.replace(first), inner_state=restarted_at(node.inner_state, params)
        )

    return jax.tree.map(restart, opt_state, is_leaf=lambda x: isinstance(x, AverageWeightsState))


def _without_nnx_boxes(tree: PyTree) -> PyTree:
    """`nnx.Optimizer` puts its own boxes on a state, and a model with those has no `Param`."""
    boxes = jax.tree.leaves(tree, is_leaf=is_box)
    return unbox(tree) if any(is_instance(x, "flax.nnx", "Variable") for x in boxes) else tree


def _copy(leaf: Any) -> Any:
    return jnp.copy(leaf) if isinstance(leaf, jax.Array) else leaf


@checks.checked
def averaged_params(state: PyTree, params: PyTree = None) -> PyTree:
    """The parameters as `average_weights` has averaged them, in at least float32.

    They are copies, which outlive a step that donates the state.

    Args:
        state: An optimizer's state, or anything that holds one, such as a `TrainState`.
        params: The parameters, from which frozen and integer leaves are taken. By default they
            are `state.params`. They are needed only if there are such leaves.

    Examples:
        >>> tx = gradtx.average_weights(gradtx.adam(0.1), decay=0.99)
        >>> dp = gradtx.data_parallel(lambda w, x: jnp.mean((w - x) ** 2), tx)
        >>> state, _ = dp.step(dp.init(0.0), np.ones(8 * jax.device_count()))
        >>> round(float(dp.evaluate(state, [np.ones(3)], params=gradtx.averaged_params(state))), 3)
        0.81
    """
    is_own = isinstance(state, AverageWeightsState)
    found = [state] if is_own else instances(state, AverageWeightsState).values()
    trees = [FlatTree(each.average) for each in found]
    checks.require(trees, "the state has no average. Wrap the optimizer in average_weights.")
    averages = {keys: x for tree in trees for keys, x in tree.arrays().items()}
    checks.require(
        len(averages) == sum(len(tree.arrays()) for tree in trees),
        "the state has several averages of one leaf. Pass the AverageWeightsState that you want.",
    )
    params = getattr(state, "params", None) if params is None else params
    like = FlatTree(_without_nnx_boxes(trees[0].tree) if params is None else params)
    if params is None:
        missing = [
            k
            for k, x in zip(like.keys, like.leaves, strict=True)
            if x is not None and k not in averages
        ]
        checks.require(not missing, "some leaves are frozen or integers, so pass params too.")
    else:
        given = {k: x for k, x in like.arrays().items() if k in averages and is_trainable(x)}
        require_alike({"the average": averages, "params": given}, "Pass the trained parameters.")
    return jax.tree.map(_copy, like.replace(averages))
