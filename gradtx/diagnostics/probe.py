"""The loss on one batch, as a function of the weights alone: what the probes share."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from gradtx.base import PyTree, checks
from gradtx.base.dtypes import is_trainable, widen, widen_tree
from gradtx.data import batch_size_of
from gradtx.jaxprs.searches import uses_float16
from gradtx.sharding.hosts import put
from gradtx.sharding.mesh import data_axes, size_of
from gradtx.train.feeder import Feeder
from gradtx.train.objective import Objective
from gradtx.train.parameters import refuse_model_state, refuse_settings
from gradtx.train.trained import trained_leaves, with_trained_leaves
from gradtx.train.value_and_grad import differentiate
from gradtx.tree.shards import MeshAxes

Weights = list[jax.Array]


@dataclasses.dataclass(frozen=True)
class Loss:
    """The user's loss, as a function of the weights. `leaves` has 0.0 where those belong."""

    caller: str
    loss_fn: Callable[..., Any]
    weight_fn: Callable[[PyTree], Any] | None
    loss_per_microbatch: bool
    axes: MeshAxes
    structure: Any
    leaves: tuple[Any, ...]

    @property
    def is_fixed(self) -> bool:
        """Whether a trace stays right. Unless it is jitted, a function may read what changes."""
        functions = [f for f in (self.loss_fn, self.weight_fn) if f is not None]
        is_jitted = all(isinstance(f, jax.stages.Wrapped) for f in functions)
        return is_jitted and all(map(is_trainable, self.leaves))

    def __call__(self, weights: Weights, batch: PyTree) -> jax.Array:
        def loss_of(weights: Weights) -> jax.Array:
            leaves = with_trained_leaves(self.leaves, weights)
            loss = self.loss_fn(jax.tree.unflatten(self.structure, leaves), wide_batch)
            if isinstance(loss, tuple):
                raise TypeError(f"{self.caller}: loss_fn must return the loss alone, not a tuple.")
            return loss

        wide_batch = widen_tree(batch)
        if uses_float16(loss_of, weights):
            raise ValueError(
                f"{self.caller}: the loss computes in float16, where small derivatives round to 0. "
                "Pass the same model with dtype=float32."
            )
        return loss_of(weights)

    def value_and_grad(self, microbatches: int, *, noise: bool = False) -> Callable[..., Any]:
        """`gradtx.value_and_grad` of the loss, as a function of the weights and the batch."""
        objective = Objective(
            caller=self.caller,
            loss_fn=self,
            weight_fn=self.weight_fn,
            microbatches=microbatches,
            loss_per_microbatch=self.loss_per_microbatch,
            span_devices=None if self.axes else True,
            axes=self.axes,
        )
        return functools.partial(differentiate, objective, noise=noise)


def _program(function: Callable[..., Any], *given: Any) -> Callable[..., Any]:
    # Second differences are lost in TF32 or bfloat16, the defaults on a GPU and a TPU.
    return jax.jit(jax.default_matmul_precision("highest")(functools.partial(function, *given)))


_kept_program = functools.lru_cache(16)(_program)


class Landscape:
    """A loss with its batch and weights in place. Both reach it in at least float32."""

    def __init__(
        self,
        loss_fn: Callable[..., Any],
        params: PyTree,
        batch: PyTree,
        weight_fn: Callable[[PyTree], Any] | None,
        loss_per_microbatch: bool,
        mesh: Mesh | None,
        axis_name: Any,
    ) -> None:
        self._name = checks.caller()
        refuse_settings(self._name, params)
        refuse_model_state(self._name, params, "bind it in loss_fn")
        batch_size_of(self._name, batch)
        self._axes = () if mesh is None else data_axes(mesh, axis_name)
        leaves, structure = jax.tree.flatten(params)
        # A kept program must not keep the weights alive.
        others = tuple(0.0 if is_trainable(leaf) else leaf for leaf in leaves)
        self._loss = Loss(
            self._name, loss_fn, weight_fn, loss_per_microbatch, self._axes, structure, others
        )
        self.devices = 1 if mesh is None else size_of(self._axes, mesh.shape)
        self._mesh = _mesh_under(params) if mesh is None else mesh
        self.weights = self.weights_of(params)
        checks.require(self.weights, "params has no floating arrays.")
        self.batch = (
            jax.tree.map(jnp.asarray, batch)
            if mesh is None
            else Feeder(self._name, mesh, self._axes).batch(batch, 1)
        )

    def weights_of(self, params: PyTree) -> Weights:
        """The trained leaves of `params`, on the mesh if there is one."""
        weights = [widen(leaf) for leaf in trained_leaves(params)]
        if self._mesh is None:
            return weights
        whole = NamedSharding(self._mesh, PartitionSpec())
        return [w if self._is_on_mesh(w) else put(w, whole) for w in weights]

    def _is_on_mesh(self, array: jax.Array) -> bool:
        return getattr(array.sharding, "mesh", None) == self._mesh

    def compiled(self, function: Callable[..., Any], *settings: Hashable) -> Callable[..., Any]:
        """`function(loss, *settings, weights, batch, ...)` under `jit`, as one of the rest."""
        build = _kept_program if self._loss.is_fixed else _program
        jitted = build(function, self._loss, *settings)

        def call(*arguments: Any) -> Any:
            with contextlib.nullcontext() if self._mesh is None else jax.set_mesh(self._mesh):
                return jitted(self.weights, self.batch, *arguments)

        return call


def _mesh_under(params: PyTree) -> Mesh | None:
    """The mesh of parameters that a training step has left on one."""
    leaves = [leaf for leaf in trained_leaves(params) if not checks.is_traced(leaf)]
    meshes = (getattr(getattr(leaf, "sharding", None), "mesh", None) for leaf in leaves)
    return next((mesh for mesh in meshes if mesh is not None), None)


def random_like(weights: Weights, seed: int) -> Weights:
    """Standard normal arrays with the types of `weights`."""
    keys = jax.random.split(jax.random.key(seed), len(weights))
    return [
        jnp.zeros_like(w) + jax.random.normal(keys[index], w.shape, w.dtype)
        for index, w in enumerate(weights)
    ]
