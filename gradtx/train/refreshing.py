"""Running whitened Muon's refresh before the steps on which it is due.

A conditional inside the step would make a GPU's host wait, so the host counts the steps and picks
the program. Only under the user's own `jit` is there no host to do that.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from gradtx.base import PyTree
from gradtx.engine.declarations import instances
from gradtx.optimizers.refresh import early_refreshes
from gradtx.optimizers.whitened_muon import WhitenedMuonState
from gradtx.sharding.mesh import bytes_on_device
from gradtx.train.state import TrainState
from gradtx.train.step import Training, inputs_of
from gradtx.train.whitening import refreshed


class Refresh:
    """The refresh that goes with a step. It returns only the leaves that it changes.

    Attributes:
        every: The steps from one refresh to the next, after the first few.
    """

    def __init__(self, training: Training) -> None:
        self._training = training
        self.every = min(each.refresh_every for each in training.whitened.values())
        self._early = early_refreshes(self.every)
        numbers = training.structure.unflatten(range(training.structure.num_leaves))
        self.places = jax.tree.leaves([*instances(numbers.opt_state, WhitenedMuonState).values()])
        shardings = jax.tree.leaves(training.shardings)
        self._shardings = [shardings[place] for place in self.places]
        # Nothing is donated, so the caller's state is whole if the step that follows raises.
        self.jitted = jax.jit(self._flat, out_shardings=self._shardings)
        self._unless_skipped = jax.jit(
            lambda skips, old, new: jax.tree.map(functools.partial(jnp.where, skips > 0), old, new),
            donate_argnums=2,
            out_shardings=self._shardings,
        )

    def around(
        self, step: int | None, leaves: Sequence[Any], batch: PyTree, loss_args: Any, *others: Any
    ) -> tuple[list[Any], dict[str, Any], jax.Array]:
        """The step's results, after a refresh if one is due. `step` is None if it is traced."""
        old = [leaves[place] for place in self.places]
        if step is None:
            count = self._training.structure.unflatten(leaves).step
            is_due = (count % self.every == 0) | jnp.isin(
                count, jnp.array(self._early, count.dtype)
            )
            run = functools.partial(self.jitted, leaves, batch, loss_args)
            sides = jax.lax.cond(is_due, run, lambda: old)
        elif step % self.every == 0 or step in self._early:
            sides = self.jitted(leaves, batch, loss_args)
        else:
            return self._training.jitted(leaves, batch, loss_args, *others)
        leaves, metrics, has_failed = self._training.jitted(
            self._with(leaves, sides), batch, loss_args, *others
        )
        if self._training.skip_nonfinite:
            sides = [leaves[place] for place in self.places]
            leaves = self._with(
                leaves, self._unless_skipped(metrics["skipped_in_a_row"], old, sides)
            )
        return leaves, metrics, has_failed

    def _with(self, leaves: Sequence[Any], sides: Sequence[Any]) -> list[Any]:
        new = dict(zip(self.places, sides, strict=True))
        return [new.get(place, leaf) for place, leaf in enumerate(leaves)]

    def peak(self, state: TrainState, batch: PyTree, loss_args: Any, of_step: int) -> int:
        """The peak of a step with a refresh, for these shapes. The old covariances outlive both."""
        leaves = jax.tree.leaves(state)
        sizes: Any = self.jitted.lower(leaves, batch, loss_args).compile().memory_analysis()
        own = bytes_on_device(state) + sizes.temp_size_in_bytes
        return max(of_step, own) + bytes_on_device([leaves[place] for place in self.places])

    def _flat(self, leaves: Sequence[Any], batch: PyTree, loss_args: Any) -> list[jax.Array]:
        training = self._training

        def run(state: TrainState, batch: PyTree, loss_args: Any) -> list[jax.Array]:
            given = inputs_of(state, loss_args), batch, training.loss_scale(state)
            new = refreshed(training.objective, training.whitened, state.opt_state, *given)
            leaves = jax.tree.leaves(state._replace(opt_state=new))
            return [leaves[place] for place in self.places]

        on_mesh = training.on_mesh(run, self._shardings)
        return on_mesh(training.structure.unflatten(leaves), batch, loss_args)
