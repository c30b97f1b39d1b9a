"""The loop over microbatches, which adds up their gradients and reduces them over devices once."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradtx.base import PyTree
from gradtx.base.dtypes import is_trainable, typed_like, wide_dtype, widen
from gradtx.train.objective import Inputs, Objective
from gradtx.train.tracing import in_shard_map, with_gathers
from gradtx.train.trained import overwritten_leaves, trained_leaves, with_trained_leaves
from gradtx.tree.norms import norm_of_leaves
from gradtx.tree.shards import MeshAxes, spec_of, varying_axes, varying_like

type Grads = list[jax.Array]


class Part(NamedTuple):
    """What a microbatch gives: results that have a cotangent, others, and the next model state."""

    live: list[Any]
    others: PyTree
    model_state: PyTree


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

        A microbatch that `is_empty` adds no NaN to the gradient, and leaves the model state alone.
        Where the caller is mapped, the gradient is still this device's own.
        """
        each = rows, cotangents, is_empty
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

    def _run(self, part: Callable[..., Part], inputs: Inputs, shared: PyTree, each: Any) -> Sums:
        weights, overwritten = trained_leaves(inputs.params), overwritten_leaves(inputs.params)

        def add(carry: tuple[Any, PyTree], own: Any) -> tuple[Any, Any]:
            (totals, state), (row, cotangents, is_empty) = carry, own

            def run(weights: Grads) -> tuple[list[Any], Part]:
                frozen = self.objective.frozen
                own = [
                    jax.lax.stop_gradient(x) if i in frozen else x for i, x in enumerate(weights)
                ]
                params = with_trained_leaves(inputs.params, own)
                result = part(inputs._replace(params=params, model_state=state), (shared, row))
                return result.live, result

            if cotangents is None:
                _, result = run(weights)
                return (None, result.model_state), (result._replace(model_state=None), None, None)
            live, back, result = jax.vjp(run, weights, has_aux=True)
            pairs = zip(typed_like(live, cotangents), live, strict=True)
            (grads,) = back([varying_like(x, jax.typeof(y)) for x, y in pairs])
            new_values = [widen(grads[index]) for index in overwritten]
            grads = [widen(grad) for grad in self._placed(grads)]
            grads = [jnp.zeros_like(g) if i in overwritten else g for i, g in enumerate(grads)]
            new_state = result.model_state
            if is_empty is not None:
                # The mean over no tokens is 0/0, and zero times its gradient is still NaN.
                grads = [jnp.where(is_empty & ~jnp.isfinite(grad), 0, grad) for grad in grads]
                new_state = jax.tree.map(
                    lambda old, new: jnp.where(is_empty, old, new) if is_trainable(old) else new,
                    state,
                    new_state,
                )
            norm = noise_norm(self.objective, grads, weights)
            if totals is not None:
                grads = self._placed([a + b for a, b in zip(totals, grads, strict=True)])
            return (grads, new_state), (result._replace(model_state=None), norm, new_values)

        if self.objective.microbatches == 1:
            carry, results = add((None, inputs.model_state), jax.tree.map(lambda x: x[0], each))
            results = jax.tree.map(lambda x: jnp.asarray(x)[None], results)
        else:
            zeros = self._placed([jnp.zeros_like(leaf, wide_dtype(leaf)) for leaf in weights])
            first = None if each[1] is None else zeros, inputs.model_state
            carry, results = jax.lax.scan(add, first, each)
        state = jax.tree.map(lambda leaf: leaf[None], carry[1])
        return Sums(results[0]._replace(model_state=state), carry[0], *results[1:])

    def _placed(self, grads: Grads) -> Grads:
        if self.by_device or self.objective.shards is None:
            return grads
        return jax.lax.with_sharding_constraint(grads, list(map(spec_of, self.objective.shards)))


def _reduced(grads: Grads, axes: MeshAxes, scattered: dict[int, int]) -> Grads:
    whole = jax.lax.psum({i: grad for i, grad in enumerate(grads) if i not in scattered}, axes)
    return [
        jax.lax.psum_scatter(grad, axes, scatter_dimension=scattered[i], tiled=True)
        if i in scattered
        else whole[i]
        for i, grad in enumerate(grads)
    ]


def noise_norm(objective: Objective, grads: Grads, weights: Sequence[jax.Array]) -> Any:
    """The norm of the measured gradients, also where `shard_map` has split the parameters."""
    if not objective.measures_noise:
        return None
    chosen = [index for index in range(len(weights)) if index not in objective.frozen]
    split = [varying_axes(weights[index]) - set(objective.axes) for index in chosen]
    model_axes = [tuple(sorted(axes, key=str)) for axes in split]
    return norm_of_leaves([grads[index] for index in chosen], model_axes, may_overflow=True)
