"""The compiled step for one kind of state, and where that state's arrays belong."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from gradtx.base import PyTree
from gradtx.base.dtypes import is_trainable
from gradtx.data import batch_size_of
from gradtx.sharding.matrices import knowing_splits
from gradtx.sharding.placement import Placement
from gradtx.train.cutting.example_check import Findings, refuse_findings, try_examples
from gradtx.train.frozen import unfrozen_scope
from gradtx.train.mesh_gradient import Layout
from gradtx.train.objective import Objective
from gradtx.train.outputs import Outputs
from gradtx.train.state import TrainState
from gradtx.train.step import Training
from gradtx.tree import FlatTree
from gradtx.tree.programs import flops
from gradtx.tree.shards import with_auto_axes


class Program:
    """A step on the state's flat leaves, which spares each call a walk over the tree.

    Attributes:
        shardings: A sharding for each array of the TrainState.
        step: The jitted `step(leaves, batch, loss_args, tx_args, problem)`.
        traced_step: The same for a caller's own `jit`, which has no examples to try the loss on.
    """

    def __init__(
        self,
        training: Training,
        shapes: TrainState,
        placement: Placement,
        layout: Layout,
        shard: str,
    ) -> None:
        self.placement = placement
        stored = placement if shard == "params" else dataclasses.replace(placement, data_axes=())
        self.whole = NamedSharding(placement.mesh, PartitionSpec())
        self.shardings = jax.tree.map(lambda _: self.whole, shapes)._replace(
            params=stored.of_params(shapes.params),
            opt_state=placement.of_state(shapes.opt_state),
            master=placement.of_params(shapes.master),
        )
        params = placement.params.arrays()
        self.layout = dataclasses.replace(
            layout,
            splits=[stored.split(keys) for keys in params],
            shards=[placement.split(keys) for keys, leaf in params.items() if is_trainable(leaf)],
        )
        self.structure: Any
        self.flat_shardings, self.structure = jax.tree.flatten(self.shardings)
        self.specs = jax.tree.map(lambda sharding: sharding.spec, self.shardings)
        trying = dataclasses.replace(training.objective, tries_examples=True)
        self._training = dataclasses.replace(training, objective=trying)
        self.step, self.traced_step = self._jitted(self._training), self._jitted(training)
        self._is_checked = False

    def telling_splits(self) -> AbstractContextManager[Any]:
        """On an Auto mesh, the optimizer cannot see by itself how its leaves are sharded."""
        params = self.placement.params.arrays()
        return knowing_splits({(k, x.shape): self.placement.split(k) for k, x in params.items()})

    def _jitted(self, training: Training) -> Any:
        def step(*arguments: Any) -> Any:
            return self._step(training, *arguments)

        outputs = (self.flat_shardings, None, self.whole)
        return jax.jit(step, donate_argnums=0, out_shardings=outputs)

    def _step(
        self,
        training: Training,
        leaves: Sequence[Any],
        batch: PyTree,
        loss_args: Any,
        tx_args: Any,
        problem: jax.Array,
    ) -> tuple[list[jax.Array], dict[str, Any], jax.Array]:
        whole, examples = PartitionSpec(), PartitionSpec(self.layout.axes)
        run = with_auto_axes(
            functools.partial(training.step, self.layout),
            self.layout.mesh,
            (self.specs, whole, Outputs(whole, examples), whole),
        )
        state = jax.tree.unflatten(self.structure, leaves)
        with self.telling_splits():
            state, metrics, outputs, found = run(state, batch, loss_args, tx_args)
        aux = outputs.joined()
        named = {} if aux is None else aux if isinstance(aux, dict) else {"aux": aux}
        if taken := sorted(metrics.keys() & named.keys()):
            raise ValueError(
                f"data_parallel: the step reports {taken[0]!r} itself. Rename it in aux."
            )
        return jax.tree.leaves(state), metrics | named, jnp.maximum(problem, found)

    def flops(
        self, state: TrainState, batch: PyTree, loss_args: Any, tx_args: Any
    ) -> tuple[int, int]:
        """Those of a step's gradients and of its optimizer, over all devices."""
        # The trial that decides on skipping would count as a second update.
        training = dataclasses.replace(self._training, skip_nonfinite=False)

        def count(function: Callable[..., Any]) -> int:
            run = with_auto_axes(lambda *given: function(*given) and (), self.layout.mesh, ())
            with self.telling_splits():
                return flops(jax.make_jaxpr(run)(state, batch, loss_args, tx_args))

        def gradient(
            objective: Objective, state: TrainState, batch: PyTree, loss_args: Any, _: Any
        ) -> Any:
            return self.layout.means(objective, training.inputs(state, loss_args), batch)

        def only_unfrozen(params: PyTree, *rest: Any, **given: Any) -> Any:
            flat = FlatTree(params)
            stopped = {flat.keys[i]: jax.lax.stop_gradient(flat.leaves[i]) for i in frozen}
            return training.objective.loss_fn(flat.replace(stopped), *rest, **given)

        passes = 1 if training.sam_radius is None else 2
        traced = needed = passes * count(functools.partial(gradient, training.objective))
        scope = unfrozen_scope(training.tx, state.params, state.opt_state, tx_args)
        # The step traces the gradients of frozen leaves too, and the compiler drops them.
        if frozen := set(scope.params) - set(scope.active):
            objective = training.objective.with_loss(only_unfrozen)
            needed = passes * count(functools.partial(gradient, objective))
        return needed, count(functools.partial(training.step, self.layout)) - traced

    def check_first_batch(
        self, leaves: Sequence[Any], batch: PyTree, loss_args: Any, *rest: Any
    ) -> None:
        """If the batch is cut, try the loss on real examples. Its trace is checked in any case."""
        if self._is_checked:
            return
        self.step.trace(leaves, batch, loss_args, *rest)
        state, objective = jax.tree.unflatten(self.structure, leaves), self._training.objective
        is_cut = objective.microbatches > 1 or self._training.noise_scale
        if is_cut and objective.must_be_mean:
            half = max(batch_size_of(objective.caller, batch) // objective.microbatches // 2, 1)
            spanning = objective.with_loss(self.layout.on_global_arrays(objective.loss_fn))

            def tried(state: TrainState, batch: PyTree, loss_args: Any) -> Findings:
                return try_examples(spanning, half, self._training.inputs(state, loss_args), batch)

            run = with_auto_axes(tried, self.layout.mesh, PartitionSpec())
            refuse_findings(
                objective, jax.jit(run, out_shardings=self.whole)(state, batch, loss_args)
            )
        self._is_checked = True
