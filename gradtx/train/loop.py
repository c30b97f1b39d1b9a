"""The loop over microbatches, which adds up their gradients and reduces them over devices once."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradtx.base import PyTree
from gradtx.base.dtypes import is_trainable, widen
from gradtx.train.accumulators import Accumulators, Microbatch, Part
from gradtx.train.objective import Inputs, Objective
from gradtx.train.tracing import in_shard_map, with_gathers
from gradtx.train.trained import trained_leaves
from gradtx.tree.norms import norm_of_leaves
from gradtx.tree.shards import MeshAxes, varying_axes

type Grads = list[jax.Array]


class Sums(NamedTuple):
    """What the loop gives. All but `grads` have a first axis over the microbatches.

    Attributes:
        parts: The microbatches' results. The model state's axis is over the devices.
        norms: Those of the microbatches' gradients, if the noise is measured.
        overwritten: The gradients that are their leaves' new values, and are not in `grads`.
    """

    parts: Part
    grads: Grads | None = None
    norms: Any = None
    overwritten: Any = None


@dataclasses.dataclass(frozen=True)
class Loop:
    """Where the microbatches run.

    Attributes:
        by_device: Whether each device of the mesh runs its own inside `shard_map`. The gradient is
            then reduced once, after the loop. Otherwise each microbatch spans the devices.
    """

    objective: Objective
    by_device: bool

    @property
    def count(self) -> int:
        """How many microbatches the caller's arrays hold."""
        return self.objective.microbatches * (self.objective.devices if self.by_device else 1)

    @property
    def parts(self) -> int:
        """How many there are on all devices."""
        return self.count * (self.objective.devices if self.objective.mapped_axes else 1)

    def numbers(self) -> jax.Array:
        axes, numbers = self.objective.mapped_axes, jnp.arange(self.count, dtype=jnp.int32)
        return numbers + self.count * jax.lax.axis_index(axes) if axes else numbers

    def __call__(
        self,
        part: Callable[[Inputs, PyTree], Part],
        inputs: Inputs,
        shared: PyTree,
        rows: PyTree,
        cotangents: list[Any] | None = None,
        is_empty: jax.Array | None = None,
    ) -> Sums:
        """Call `part(inputs, (shared, row))` for each row, and pull back any cotangents.

        Where the caller is mapped, the gradient is still this device's own.
        """
        each = Microbatch(rows, self.numbers(), cotangents, is_empty)
        if not self.by_device:
            return self._run(with_gathers(self.objective, part), inputs, shared, each)
        axes, shards = self.objective.axes, self.objective.shards or ()
        scattered = {
            index: split.index(axes) for index, split in enumerate(shards) if axes in split
        }

        def on_device(*given: Any) -> Sums:
            sums = self._run(part, *given)
            return sums._replace(grads=sums.grads and _reduced(sums.grads, axes, scattered))

        whole, own = jax.P(), jax.P(axes)
        specs = [
            jax.P(*[None] * scattered[index], axes) if index in scattered else whole
            for index in range(len(trained_leaves(inputs.params)))
        ]
        outs = Sums(own, None if cotangents is None else specs, own, own)  # type: ignore[arg-type]
        return in_shard_map(on_device, axes, (whole, whole, own), outs)(inputs, shared, each)

    def _run(
        self, part: Callable[..., Part], inputs: Inputs, shared: PyTree, each: Microbatch
    ) -> Sums:
        if each.cotangents is None:

            def forward(state: PyTree, row: PyTree) -> tuple[PyTree, Part]:
                result = part(inputs._replace(model_state=state), (shared, row))
                return result.model_state, result._replace(model_state=None)

            return Sums(self._scan(forward, inputs.model_state, each.row)[1])
        objective, weights = self.objective, trained_leaves(inputs.params)
        splits = None if self.by_device else objective.shards
        row = jax.tree.map(lambda x: x[0], each.row)
        accumulators = Accumulators(objective, part, inputs, shared, row, splits)

        def add(carry: tuple[Any, PyTree], batch: Microbatch) -> tuple[Any, Any]:
            totals, state = carry
            own = inputs._replace(model_state=state)
            totals, result, grads, new_values = accumulators.add(totals, own, batch)
            new_state = result.model_state
            if (is_empty := batch.is_empty) is not None:
                new_state = jax.tree.map(
                    lambda old, new: jnp.where(is_empty, old, new) if is_trainable(old) else new,
                    state,
                    new_state,
                )
            norm = noise_norm(objective, grads, weights)
            return (totals, new_state), (result._replace(model_state=None), norm, new_values)

        (totals, state), results = self._scan(add, (accumulators.zeros(), inputs.model_state), each)
        grads = [widen(totals.get(i, jnp.zeros_like(x))) for i, x in enumerate(weights)]
        state = jax.tree.map(lambda leaf: leaf[None], state)
        return Sums(results[0]._replace(model_state=state), grads, *results[1:])

    def _scan(self, body: Callable[..., Any], carry: PyTree, rows: PyTree) -> tuple[Any, Any]:
        if self.objective.microbatches > 1:
            return jax.lax.scan(body, carry, rows)
        carry, results = body(carry, jax.tree.map(lambda x: x[0], rows))
        return carry, jax.tree.map(lambda x: jnp.asarray(x)[None], results)


def _reduced(grads: Grads, axes: MeshAxes, scattered: dict[int, int]) -> Grads:
    whole = jax.lax.psum({i: grad for i, grad in enumerate(grads) if i not in scattered}, axes)
    return [
        jax.lax.psum_scatter(grad, axes, scatter_dimension=scattered[i], tiled=True)
        if i in scattered
        else whole[i]
        for i, grad in enumerate(grads)
    ]


def noise_norm(
    objective: Objective, grads: Mapping[int, jax.Array], weights: Sequence[jax.Array]
) -> Any:
    """The norm of the measured gradients, also where `shard_map` has split the parameters."""
    if not objective.measures_noise:
        return None
    chosen = sorted(grads.keys() - objective.frozen)
    split = [varying_axes(weights[index]) - set(objective.axes) for index in chosen]
    model_axes = [tuple(sorted(axes, key=str)) for axes in split]
    return norm_of_leaves([grads[index] for index in chosen], model_axes, may_overflow=True)
