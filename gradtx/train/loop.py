"""The loop over microbatches, which adds up their gradients and reduces them over devices once."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradtx.base import PyTree
from gradtx.base.dtypes import is_trainable, widen
from gradtx.jaxprs.joins import Join
from gradtx.sharding.mesh import size_of, without_axes
from gradtx.train.accumulators import Accumulators, Microbatch, Part
from gradtx.train.objective import Inputs, Objective
from gradtx.train.tracing import in_shard_map, with_gathers
from gradtx.train.trained import trained_leaves
from gradtx.tree.norms import norm_of_leaves
from gradtx.tree.shards import MeshAxes, Split, mesh_axes_of, spec_of, varying_axes

type Grads = list[jax.Array]


@jax.tree_util.register_static
class _Static(int):
    """A number that passes through JAX's transformations as it is."""


class Sums(NamedTuple):
    """What the loop gives. All but `grads` have a first axis over the microbatches.

    Attributes:
        parts: The microbatches' results. The model state's axis is over the devices.
        norms: Those of the microbatches' gradients, if the noise is measured.
        overwritten: The gradients that are their leaves' new values, and are not in `grads`.
        nbytes: The size of the accumulators on one device.
    """

    parts: Part
    grads: Grads | None = None
    norms: Any = None
    overwritten: Any = None
    nbytes: int = _Static(0)


@dataclasses.dataclass(frozen=True)
class Loop:
    """Where the microbatches run.

    Attributes:
        apart: The mesh axes along which devices run microbatches of their own, and reduce the
            gradient once, after the loop. Each microbatch spans the other data axes.
        uses_vmap: Whether they do so under `vmap`, and not in `shard_map`. Only that allows a
            loss with sharding constraints on those axes, but XLA partitions convolutions badly.
    """

    objective: Objective
    apart: MeshAxes = ()
    uses_vmap: bool = False

    @property
    def manual(self) -> MeshAxes:
        """The axes of the loop's `shard_map`."""
        return () if self.uses_vmap else self.apart

    @property
    def spanned(self) -> MeshAxes:
        return tuple(axis for axis in self.objective.axes if axis not in self.apart)

    @property
    def count(self) -> int:
        """How many microbatches the caller's arrays hold."""
        return self.objective.microbatches * self._devices_along(self.apart)

    def _devices_along(self, axes: MeshAxes) -> int:
        return size_of(axes, self.objective.mesh.shape if self.objective.mesh else {})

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
        part = with_gathers(self.objective, part, self.apart) if self.spanned else part
        if not self.apart:
            return self._run(part, inputs, shared, each)
        run = functools.partial(self._run, part)
        sums = (self._in_vmap if self.uses_vmap else self._in_shard_map)(run, inputs, shared, each)
        return sums._replace(grads=sums.grads and self._reduced(sums.grads, inputs.params))

    def spread(self, join: Join, whole: Any, axes: MeshAxes = ()) -> jax.Array:
        """Each microbatch's rows of an array, on the devices that will run it."""
        parts = join.spread(whole, self.count, axes)
        if not (self.apart and self.spanned and join.kind == "rows"):
            return parts
        free: list[Any] = [jax.P.UNCONSTRAINED] * (parts.ndim - 1)
        free[join.axis] = self.spanned
        return jax.lax.with_sharding_constraint(parts, jax.P(self.apart, *free))

    def _in_shard_map(
        self, run: Callable[..., Sums], inputs: Inputs, shared: PyTree, each: Microbatch
    ) -> Sums:
        def on_device(*given: Any) -> Sums:
            sums = run(*given)
            return sums._replace(grads=jax.tree.map(lambda grad: grad[None], sums.grads))

        whole, own = jax.P(), jax.P(self.apart)
        return in_shard_map(on_device, self.apart, (whole, whole, own), own)(inputs, shared, each)

    def _in_vmap(
        self, run: Callable[..., Sums], inputs: Inputs, shared: PyTree, each: Microbatch
    ) -> Sums:
        count = self.objective.microbatches
        each = jax.tree.map(lambda x: x.reshape(self.count // count, count, *x.shape[1:]), each)
        sums = jax.vmap(run, (None, None, 0), spmd_axis_name=self.apart)(inputs, shared, each)
        others = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), sums._replace(grads=None))
        return others._replace(grads=sums.grads)

    def _own_splits(self, params: PyTree) -> list[Split]:
        """How each trained leaf is split among the devices that share a microbatch."""
        pairs = zip(self.objective.splits, jax.tree.leaves(params), strict=True)
        return [without_axes(split, self.apart) for split, leaf in pairs if is_trainable(leaf)]

    def _reduced(self, grads: Grads, params: PyTree) -> Grads:
        """The sums over the first axis, each scattered into the optimizer's shards if it can be."""
        axes, shards = self.apart, self.objective.shards
        if shards is None:
            return [grad.sum(0) for grad in grads]
        stored = self._own_splits(params)
        scattered = {
            leaf: axis
            for leaf, pair in enumerate(zip(stored, shards, strict=True))
            for axis, (before, after) in enumerate(zip(*pair, strict=True))
            if before + axes == after
        }

        def reduce(grads: Grads) -> Grads:
            scatter = functools.partial(jax.lax.psum_scatter, axis_name=axes, tiled=True)
            sums = jax.lax.psum({i: x[0] for i, x in enumerate(grads) if i not in scattered}, axes)
            sums |= {i: scatter(grads[i][0], scatter_dimension=a) for i, a in scattered.items()}
            return [sums[leaf] for leaf in range(len(grads))]

        ins = [spec_of((axes, *split)) for split in stored]
        outs = [spec_of((shards if i in scattered else stored)[i]) for i in range(len(grads))]
        # With any axis left Auto, XLA would gather along it before it scatters.
        every_axis = jax.sharding.get_abstract_mesh().axis_names
        return in_shard_map(reduce, every_axis, (ins,), outs)(grads)

    def _run(
        self, part: Callable[..., Part], inputs: Inputs, shared: PyTree, each: Microbatch
    ) -> Sums:
        if each.cotangents is None:

            def forward(state: PyTree, row: PyTree) -> tuple[PyTree, Part]:
                result = part(inputs._replace(model_state=state), (shared, row))
                return result.model_state, result._replace(model_state=None)

            return Sums(self._scan(forward, inputs.model_state, each.row)[1])
        objective, weights = self.objective, trained_leaves(inputs.params)
        splits = objective.shards
        if self.apart:
            splits = self._own_splits(inputs.params) if objective.shards else None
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

        zeros = accumulators.zeros()
        (totals, state), results = self._scan(add, (zeros, inputs.model_state), each)
        grads = [widen(totals.get(i, jnp.zeros_like(x))) for i, x in enumerate(weights)]
        state = jax.tree.map(lambda leaf: leaf[None], state)
        parts, norms, overwritten = results
        shards = {i: self._devices_along(mesh_axes_of(splits[i])) if splits else 1 for i in zeros}
        nbytes = _Static(sum(x.size * x.dtype.itemsize // shards[i] for i, x in zeros.items()))
        return Sums(parts._replace(model_state=state), grads, norms, overwritten, nbytes)

    def _scan(self, body: Callable[..., Any], carry: PyTree, rows: PyTree) -> tuple[Any, Any]:
        if self.objective.microbatches > 1:
            return jax.lax.scan(body, carry, rows)
        carry, results = body(carry, jax.tree.map(lambda x: x[0], rows))
        return carry, jax.tree.map(lambda x: jnp.asarray(x)[None], results)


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
