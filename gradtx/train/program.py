"""The compiled step for one kind of state, and where that state's arrays belong."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from gradtx.base import PyTree
from gradtx.base.dtypes import is_trainable
from gradtx.jaxprs.searches import flops
from gradtx.sharding.matrices import knowing_splits
from gradtx.sharding.placement import Placement
from gradtx.train.accumulated import Report
from gradtx.train.frozen import unfrozen_scope
from gradtx.train.gradient import Aux, gradient
from gradtx.train.objective import Objective
from gradtx.train.state import TrainState
from gradtx.train.step import Training
from gradtx.tree import FlatTree
from gradtx.tree.shards import with_auto_axes


class Program:
    """A step on the state's flat leaves, which spares each call a walk over the tree.

    Attributes:
        shardings: A sharding for each array of the TrainState.
        step: The jitted `step(leaves, batch, loss_args, tx_args, has_failed)`.
        training: The settings, with an objective that knows how the parameters are split.
    """

    def __init__(
        self,
        training: Training,
        shapes: TrainState,
        placement: Placement,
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
        objective = dataclasses.replace(
            training.objective,
            splits=[stored.split(keys) for keys in params],
            shards=[placement.split(keys) for keys, leaf in params.items() if is_trainable(leaf)],
        )
        self.structure: Any
        self.flat_shardings, self.structure = jax.tree.flatten(self.shardings)
        self.specs = jax.tree.map(lambda sharding: sharding.spec, self.shardings)
        self.training = dataclasses.replace(training, objective=objective)
        outputs = (self.flat_shardings, None, self.whole)
        self.step = jax.jit(self._step, donate_argnums=0, out_shardings=outputs)

    def telling_splits(self) -> AbstractContextManager[Any]:
        """On an Auto mesh, the optimizer cannot see by itself how its leaves are sharded."""
        params = self.placement.params.arrays()
        return knowing_splits({(k, x.shape): self.placement.split(k) for k, x in params.items()})

    def _step(
        self,
        leaves: Sequence[Any],
        batch: PyTree,
        loss_args: Any,
        tx_args: Any,
        has_failed: jax.Array,
    ) -> tuple[list[jax.Array], dict[str, Any], jax.Array]:
        whole, examples = PartitionSpec(), PartitionSpec(self.training.objective.axes)
        specs = self.specs, whole, Aux(whole, examples), whole
        run = with_auto_axes(self.training.step, self.placement.mesh.abstract_mesh, specs)
        state = jax.tree.unflatten(self.structure, leaves)
        with self.telling_splits():
            state, metrics, outputs, fails = run(state, batch, loss_args, tx_args)
        aux = outputs.joined()
        named = {} if aux is None else aux if isinstance(aux, dict) else {"aux": aux}
        # The step's own metrics keep their names, which programs that log them rely on.
        named = {f"aux/{name}" if name in metrics else name: x for name, x in named.items()}
        return jax.tree.leaves(state), metrics | named, has_failed | fails

    def costs(
        self, state: TrainState, batch: PyTree, loss_args: Any, tx_args: Any
    ) -> tuple[int, int, Report]:
        """The flops of a step's gradients and of its optimizer on all devices, and a report."""
        # The trial that decides on skipping would count as a second update.
        training = dataclasses.replace(self.training, skip_nonfinite=False)
        mesh, reports = self.placement.mesh.abstract_mesh, []

        def count(function: Callable[..., Any]) -> int:
            run = with_auto_axes(lambda *given: (function(*given), ())[1], mesh, ())
            with self.telling_splits():
                return flops(jax.make_jaxpr(run)(state, batch, loss_args, tx_args))

        def differentiate(
            objective: Objective, state: TrainState, batch: PyTree, loss_args: Any, _: Any
        ) -> Any:
            reports.append(gradient(objective, training.inputs(state, loss_args), batch).report)

        def only_unfrozen(params: PyTree, *rest: Any, **given: Any) -> Any:
            flat = FlatTree(params)
            stopped = {flat.keys[i]: jax.lax.stop_gradient(flat.leaves[i]) for i in frozen}
            return training.objective.loss_fn(flat.replace(stopped), *rest, **given)

        passes = 1 if training.sam_radius is None else 2
        traced = needed = passes * count(functools.partial(differentiate, training.objective))
        scope = unfrozen_scope(training.tx, state.params, state.opt_state, tx_args)
        # The step traces the gradients of frozen leaves too, and the compiler drops them.
        if frozen := set(scope.params) - set(scope.active):
            objective = dataclasses.replace(training.objective, loss_fn=only_unfrozen)
            needed = passes * count(functools.partial(differentiate, objective))
        return needed, count(training.step) - traced, reports[0]
