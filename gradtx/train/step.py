"""The training step of `data_parallel`, as a pure function of global arrays."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from gradtx.base import PyTree, Scalar, Transform
from gradtx.base.dtypes import typed_like, widen_tree
from gradtx.base.numerics import divide_or, increment
from gradtx.combinators.bad_steps import judge
from gradtx.combinators.conditional import Skippable
from gradtx.combinators.example_count import count_skipped
from gradtx.engine import Flow, Scope, as_stage
from gradtx.engine.flow import Gate
from gradtx.optimizers.metrics import metrics as optimizer_metrics
from gradtx.optimizers.whitened_muon import Whitened
from gradtx.precision.loss_scaling import LossScaling
from gradtx.precision.master_weights import read_masters, write_masters
from gradtx.sharding.block_devices import knowing_splits
from gradtx.sharding.placement import Placement
from gradtx.train.frozen import frozen_leaves, unfrozen_scope
from gradtx.train.gradient import Aux, Gradient, gradient
from gradtx.train.objective import Inputs, Objective, fold_keys, total, with_keys_of
from gradtx.train.state import TrainState
from gradtx.train.traced_axes import refuse_misreading
from gradtx.train.trained import gradient_tree, trained_leaves, with_trained_leaves
from gradtx.tree import Axes, Keys
from gradtx.tree.axes import Role
from gradtx.tree.axis_spec import using_traced_roles
from gradtx.tree.norms import norm_of_leaves
from gradtx.tree.shards import spec_of, with_auto_axes
from gradtx.tree.updates import apply_updates

type Keywords = Mapping[str, Any]


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Training:
    """The step for one kind of state. The fields not listed are `data_parallel`'s arguments.

    Attributes:
        objective: The loss, which knows how the parameters and their gradients are split.
        placement: How the optimizer's work is split.
        shardings: A sharding for each array of the state.
        traced_roles: The roles that `init` read from the loss, or None if it had no batch.
        assumed_axes: Without those, what the optimizer took the leaves for.
        whitened: The leaves whose covariances the optimizer needs.
    """

    objective: Objective
    placement: Placement
    shardings: TrainState
    traced_roles: Mapping[Keys, Role] | None
    assumed_axes: Mapping[Keys, Axes]
    whitened: Mapping[Keys, Whitened]
    tx: Transform
    skip_nonfinite: bool
    spike_factor: Scalar | None
    loss_scaling: LossScaling
    sam_radius: Scalar | None

    @functools.cached_property
    def structure(self) -> Any:
        return jax.tree.structure(self.shardings)

    @functools.cached_property
    def unplaced_axes(self) -> set[Any]:
        """The mesh axes that split neither the batch nor any weight."""
        used = {*self.objective.axes, *jax.tree.leaves(list(self.objective.splits))}
        return {axis for axis, size in self.placement.mesh.shape.items() if size > 1} - used

    @functools.cached_property
    def jitted(self) -> Any:
        """`step` on the state's flat leaves, which spares each call a walk over the tree."""
        outputs = jax.tree.leaves(self.shardings), None, self.placement.replicated
        return jax.jit(self._flat_step, donate_argnums=0, out_shardings=outputs)

    def trace(self, state: TrainState, *others: PyTree) -> jax.stages.Traced:
        """The step for these shapes and shardings. A call that follows reuses the work."""
        has_failed = jax.ShapeDtypeStruct((), bool, sharding=self.placement.replicated)
        return self.jitted.trace(jax.tree.leaves(state), *others, has_failed)

    def lower(self, state: TrainState, *others: PyTree) -> jax.stages.Lowered:
        return self.trace(state, *others).lower()

    def on_mesh(self, function: Callable[..., Any], out_shardings: PyTree = ()) -> Any:
        """`function` with Auto axes, where the optimizer is told its leaves' splits and axes."""
        placement = self.placement
        splits = {(k, x.shape): placement.split(k) for k, x in placement.params.arrays().items()}

        def run(*args: Any) -> Any:
            with knowing_splits(splits), using_traced_roles(self.traced_roles or {}):
                return function(*args)

        specs = jax.tree.map(lambda each: getattr(each, "spec", each), out_shardings)
        return with_auto_axes(run, placement.mesh.abstract_mesh, specs)

    def _flat_step(
        self, leaves: Sequence[Any], batch: PyTree, loss_args: Any, tx_args: Any, has_failed: Any
    ) -> tuple[list[jax.Array], dict[str, Any], jax.Array]:
        whole, examples = jax.P(), jax.P(self.objective.axes)
        run = self.on_mesh(self.step, (self.shardings, whole, Aux(whole, examples), whole))
        state, metrics, outputs, fails = run(
            self.structure.unflatten(leaves), batch, loss_args, tx_args
        )
        aux = outputs.joined()
        named = {} if aux is None else aux if isinstance(aux, dict) else {"aux": aux}
        # The step's own metrics keep their names, which programs that log them rely on.
        named = {f"aux/{name}" if name in metrics else name: x for name, x in named.items()}
        return jax.tree.leaves(state), metrics | named, has_failed | fails

    def step(
        self, state: TrainState, batch: PyTree, loss_args: Keywords, tx_args: Keywords
    ) -> tuple[TrainState, dict[str, Any], Aux, jax.Array]:
        """The next state, the metrics, the auxiliary outputs and whether the update failed."""
        scope = unfrozen_scope(self.tx, state.params, state.opt_state, tx_args)
        found, norm = self.gradient(state, scope, batch, loss_args)
        if self.assumed_axes:
            refuse_misreading(
                state.params, self.assumed_axes, found.report.read_roles(state.params)
            )
        metrics = {f"loss/{name}": term for name, term in found.terms.items() if name}
        metrics["loss"] = total(found.terms)
        keywords = {"value": metrics["loss"], "weight": found.weight}
        if found.squares is not None:
            keywords["noise"] = found.squares.noise(norm)
        sharded = state._replace(params=self._in_shards(state.params))
        trained = Scope.of_params(sharded.params).only(scope.active)
        weights = read_masters("data_parallel", trained, state.master)
        if self.sam_radius is not None:
            factor = divide_or(0, self.sam_radius, norm)
            # From the master weights, so that a move too small for bfloat16 is right on average.
            pairs = zip(trained_leaves(weights), found.grads, strict=True)
            uphill = [weight + factor.astype(grad.dtype) * grad for weight, grad in pairs]
            params = typed_like(state.params, with_trained_leaves(state.params, uphill))
            second, norm = self.gradient(state._replace(params=params), scope, batch, loss_args)
            found = found._replace(grads=second.grads)
        update = functools.partial(self._updated, sharded, weights, found, {**keywords, **tx_args})
        if self.skip_nonfinite:
            frozen = frozen_leaves(scope)
            new, has_failed = self._unless_bad(update, sharded, found, frozen, norm)
            metrics |= optimizer_metrics(new.skips)
        else:
            new, has_failed = update(None, found.grads), jnp.array(False)
        if found.loss_scale is not None:
            metrics["loss_scale"] = state.loss_scale.scale
            following = self.loss_scaling.next_state(state.loss_scale, jnp.isfinite(norm))
            new = new._replace(loss_scale=following)
        metrics = optimizer_metrics(new.opt_state) | metrics | {"grad_norm": norm}
        return new._replace(step=increment(state.step)), metrics, found.aux, has_failed

    def gradient(
        self, state: TrainState, scope: Scope, batch: PyTree, loss_args: Keywords
    ) -> tuple[Gradient, jax.Array]:
        """The batch's results, with the gradient in the optimizer's shards, and its norm."""
        objective = dataclasses.replace(
            self.objective, frozen=frozen_leaves(scope), seed=state.step
        )
        found = gradient(objective, inputs_of(state, loss_args), batch, self.loss_scale(state))
        # For a complex leaf, the direction of steepest ascent is the conjugate of JAX's gradient.
        grads = self._in_shards([grad.conj() for grad in found.grads])
        counted = [grad for index, grad in enumerate(grads) if index not in objective.frozen]
        norm = norm_of_leaves(counted, [()] * len(counted), may_overflow=True)
        return found._replace(grads=grads), norm

    def loss_scale(self, state: TrainState) -> jax.Array | None:
        """Scaling finds its level by overflowing, so it is safe only where that is skipped."""
        return state.loss_scale.scale if self.skip_nonfinite else None

    def _updated(
        self,
        state: TrainState,
        weights: PyTree,
        found: Gradient,
        keywords: Keywords,
        gate: Gate | None,
        grads: list[jax.Array],
    ) -> TrainState:
        """The state after an update. The optimizer sees no dtype below float32."""
        flow = Flow("data_parallel", gradient_tree(state.params, grads), weights, keywords)
        flow.gate = gate
        updates, opt_state = as_stage("tx", self.tx).update(flow, state.opt_state)
        leaves = dict(enumerate(trained_leaves(apply_updates(weights, updates))))
        moved = with_trained_leaves(weights, list((leaves | found.overwritten).values()))
        params, master = write_masters(
            self._in_shards(moved), state.params, state.master, state.step
        )
        return state._replace(
            params=params,
            opt_state=typed_like(state.opt_state, opt_state),
            master=master,
            model_state=with_keys_of(state.model_state, found.model_state),
        )

    def _unless_bad(
        self,
        update: Callable[..., TrainState],
        state: TrainState,
        found: Gradient,
        frozen: frozenset[int],
        norm: jax.Array,
    ) -> tuple[TrainState, jax.Array]:
        """The state after an update or a skip, and whether a usable gradient gave a bad update."""
        statistics = trained_leaves((found.model_state, found.overwritten))
        is_usable = _all(found.weight != 0, jnp.isfinite(norm), *map(jnp.isfinite, statistics))
        skippable = Skippable(update, lambda _: state, is_usable, grads := found.grads)
        # With a finite gradient, what goes wrong is a hyperparameter, and that reaches every leaf.
        # So the smallest one shows it, and the compiler drops the rest of this trial.
        moving = (i for i, grad in enumerate(grads) if grad.size and i not in frozen)
        probe = sorted(moving, key=lambda i: grads[i].size)[:1]
        trial = skippable.trial(
            [g if i in probe else jnp.zeros_like(g) for i, g in enumerate(grads)]
        )
        is_sound = _is_sound(state, trial, probe)
        is_good, skips = judge(
            state.skips, jnp.where(is_usable & is_sound, norm, jnp.inf), self.spike_factor
        )
        new = skippable.only_if(is_good, grads)
        opt_state = count_skipped(new.opt_state, jnp.where(is_good, 0, found.weight))
        return new._replace(skips=skips, opt_state=opt_state), is_usable & ~is_sound

    def _in_shards(self, params: PyTree) -> PyTree:
        specs = list(map(spec_of, self.objective.shards or ()))
        return with_trained_leaves(
            params, jax.lax.with_sharding_constraint(trained_leaves(params), specs)
        )


def inputs_of(state: TrainState, loss_args: Keywords) -> Inputs:
    """What the loss gets on this step."""
    return Inputs(
        params=state.params,
        model_state=fold_keys(state.model_state, state.step),
        key=None if state.key is None else jax.random.fold_in(state.key, state.step),
        loss_args=loss_args,
    )


def _is_sound(old: TrainState, new: TrainState, probe: list[int]) -> jax.Array:
    """Whether the learning rates and the update of these leaves are finite."""
    before, after = trained_leaves(old.params), trained_leaves(new.params)
    rates = [
        v for k, v in optimizer_metrics(new.opt_state).items() if k.startswith("learning_rate")
    ]
    kept = [
        jnp.isfinite(widen_tree(after[i])) | ~jnp.isfinite(widen_tree(before[i])) for i in probe
    ]
    return _all(*kept, *map(jnp.isfinite, rates))


def _all(*conditions: jax.Array) -> jax.Array:
    return functools.reduce(jnp.logical_and, map(jnp.all, conditions), jnp.array(True))
