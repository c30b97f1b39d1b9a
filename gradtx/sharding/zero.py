"""Splitting an optimizer's state and work inside the user's own `pmap` or `shard_map`."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

from gradtx.base import AnyTransform, PyTree, Transform, checks
from gradtx.base.dtypes import is_array
from gradtx.engine import Flow, Pending, Scope, Wrapper, as_stage, as_transform
from gradtx.engine.stage import Foreign
from gradtx.sharding.block_devices import collecting_owners
from gradtx.sharding.mesh import free_axes, mapped_size, size_of, split_further
from gradtx.sharding.owners import block_state_splits
from gradtx.tree import FlatTree
from gradtx.tree.patterns import values_by_leaf
from gradtx.tree.shards import (
    MeshAxes,
    Split,
    as_axes,
    gathered,
    mesh_axes_of,
    own_shard,
    spec_of,
    split_of,
)


def _given_splits(param_specs: PyTree, tree: FlatTree, among: tuple[int, ...]) -> dict[int, Split]:
    specs = PartitionSpec() if param_specs is None else param_specs
    found = values_by_leaf("shard_optimizer: param_specs", specs, tree, among)
    return {index: split_of(spec, jnp.ndim(tree.leaves[index])) for index, spec in found.items()}


@dataclasses.dataclass
class _Sharded(Wrapper):
    axes: MeshAxes
    param_specs: PyTree

    def _cuts(self, scope: Scope) -> tuple[Scope, dict[int, Split]]:
        """The scope of the shards, and how each leaf is cut to get its shard."""
        devices = mapped_size(self.axes)
        if devices is None:
            raise ValueError(
                f"shard_optimizer: there is no mapped axis {self.axes[0]!r} here. Call "
                "init and update inside a pmap or shard_map with that axis, or use data_parallel."
            )
        given = _given_splits(self.param_specs, scope.tree, scope.active)
        cuts, splits = {}, {}
        for index, split in given.items():
            shape = jnp.shape(scope.tree.leaves[index])
            is_cut = set(mesh_axes_of(split)) & set(self.axes)
            axis = None if is_cut else min(free_axes(shape, split, devices), default=None)
            cuts[index] = split_further((), len(shape), axis, self.axes)
            splits[index] = split_further(split, len(shape), axis, self.axes)
        return dataclasses.replace(scope.as_shards(given), splits=splits), cuts

    def init(self, scope: Scope) -> Any:
        scope, cuts = self._cuts(scope)
        shards = {index: own_shard(scope.params[index], cut) for index, cut in cuts.items()}
        return self.inner.init(dataclasses.replace(scope, params=shards))

    def run(self, flow: Flow, scope: Scope, state: Any) -> Pending:
        updates = flow.values(scope)
        scope, cuts = self._cuts(scope)
        own = flow.fork(
            {index: own_shard(update, cuts[index]) for index, update in updates.items()},
            ((i, own_shard(param, cuts[i])) for i, param in flow.params.items() if i in cuts),
        )
        pending = self.inner.run(own, scope, state)
        for index, update in own.handed_on(scope).items():
            if any(cuts[index]):
                update = gathered(update, self.axes, cuts[index].index(self.axes))
            flow.put(index, update)
        return pending


@checks.checked
def shard_optimizer(
    tx: AnyTransform, axis_name: Any, *, elementwise: bool = False, param_specs: PyTree = None
) -> Transform:
    """Let each device hold and update one shard of the optimizer's state.

    Call `init` and `update` inside `pmap` or `shard_map`. `update` takes the averaged gradient and
    returns whole updates. Trust ratios and global clipping use the norms of whole leaves. A leaf
    with no dimension that divides stays whole on every device. `state_specs` describes the state.

    Paper: [Rajbhandari et al., 2019](https://arxiv.org/abs/1910.02054).

    Args:
        tx: The transform.
        axis_name: The mapped axis.
        elementwise: Your word that the transforms in `tx` that are not gradtx's take no norm or
            other reduction, as with `optax.adamw`. gradtx transforms inside them stay right.
        param_specs: In `shard_map`, the `in_specs` of parameters that are already split, so that
            their norms cover all shards. Their updates are returned split in the same way.

    Examples:
        >>> tx = gradtx.shard_optimizer(gradtx.clip_by_global_norm(1.0), "data")
        >>> grads = gradtx.replicate(jnp.ones(8))
        >>> updates, _ = jax.pmap(lambda g: tx.update(g, tx.init(g)), "data")(grads)
        >>> round(float(gradtx.global_norm(gradtx.unreplicate(updates))), 4)
        1.0
    """
    inner, axes = as_stage("tx", tx), as_axes(axis_name)
    checks.require(len(axes) == 1, f"axis_name must name one mapped axis, not {axis_name!r}.")
    checks.require(
        elementwise or not inner.holds(Foreign),
        "tx holds a transform that is not gradtx's. If it takes a norm, it would see only one "
        "shard of each leaf and be silently wrong. Use gradtx's version, or data_parallel, or "
        "pass elementwise=True if it works element by element.",
    )
    return as_transform(_Sharded(inner, axes, param_specs))


def state_specs(
    tx: AnyTransform, params: PyTree, mesh: Mesh | Mapping[Any, int], param_specs: PyTree = None
) -> PyTree:
    """How the state of `tx`, which uses `shard_optimizer`, is split: a PartitionSpec for each leaf.

    These are the state's `in_specs` and `out_specs` for `shard_map`, and the `specs` for
    `replicate` and `unreplicate`. Outside the mapped function the state then has whole shapes.

    Args:
        tx: The transform.
        params: The whole parameters, or their shapes.
        mesh: The mesh, or for `pmap` the size of its axis, as in `{"data": 8}`.
        param_specs: As given to `shard_optimizer`.

    Examples:
        >>> tx = gradtx.shard_optimizer(gradtx.trace(0.9), "data")
        >>> gradtx.state_specs(tx, jnp.ones((3, 8)), {"data": 4}).trace == jax.P(None, "data")
        True
    """
    sizes = dict(mesh if isinstance(mesh, Mapping) else mesh.shape)
    tree = FlatTree(params)
    arrays = tuple(index for index, leaf in enumerate(tree.leaves) if is_array(leaf))
    given = _given_splits(param_specs, tree, arrays)

    @functools.cache
    def shapes_with(mapped: MeshAxes) -> PyTree:
        """One device's state if only the `mapped` axes had more than one device."""
        now = {axis: size if axis in mapped else 1 for axis, size in sizes.items()}

        def own_shape(leaf: Any, split: Split) -> jax.ShapeDtypeStruct:
            shape = [
                n // size_of(axes, now) for n, axes in zip(jnp.shape(leaf), split, strict=True)
            ]
            return jax.ShapeDtypeStruct(shape, jnp.result_type(leaf))

        devices = AbstractMesh(tuple(now.values()), tuple(now))
        whole = PartitionSpec()
        init = jax.shard_map(
            tx.init, mesh=devices, in_specs=whole, out_specs=whole, check_vma=False
        )
        own = {tree.keys[i]: own_shape(tree.leaves[i], split) for i, split in given.items()}
        with jax.sharding.use_abstract_mesh(devices):
            return jax.eval_shape(init, tree.replace(own))

    # MeshAxes that share a dimension are listed in the order that `param_specs` gives them.
    orders = [axes for split in given.values() for axes in split]

    def spec(whole: Any, shard: Any, *shards: Any) -> PartitionSpec:
        split = []
        for dimension, size in enumerate(whole.shape):
            axes = {a for a, p in zip(sizes, shards, strict=True) if p.shape[dimension] != size}
            # 8-bit scales may divide over each of two mesh axes, and not over both.
            axes = axes if shard.shape[dimension] != size else set()
            split.append(next((o for o in orders if set(o) == axes), tuple(axes)))
        return spec_of(tuple(split))

    shapes = shapes_with(())
    # Where a block's state lives depends on all mesh axes at once.
    with collecting_owners() as owners:
        shards = shapes_with(tuple(sizes))
    specs = jax.tree.map(spec, shapes, shards, *(shapes_with((axis,)) for axis in sizes))
    of_blocks = block_state_splits(shapes, owners, sizes)
    return FlatTree(specs).replace({keys: spec_of(split) for keys, split in of_blocks})
