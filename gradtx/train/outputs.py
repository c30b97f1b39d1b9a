"""How the auxiliary outputs of a batch's parts become those of the whole batch.

Floats are averaged with the loss's weights, integers are summed, booleans are true if any part's
is, and arrays with an entry for each example are put back in example order.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradtx.base import PyTree
from gradtx.base.dtypes import is_trainable
from gradtx.base.numerics import weighted
from gradtx.data import batch_size_of
from gradtx.tree.shards import MeshAxes, sum_over_devices


class Outputs(NamedTuple):
    """One tree in two halves. Each has None where the other has the leaf."""

    shared: PyTree
    per_example: PyTree

    def joined(self) -> PyTree:
        return jax.tree.map(
            lambda a, b: b if a is None else a, self.shared, self.per_example, is_leaf=_is_none
        )


def _is_none(node: Any) -> bool:
    return node is None


def sort_outputs(
    caller: str, outputs: PyTree, batch: PyTree, outputs_of: Callable[[PyTree], PyTree]
) -> Outputs:
    """Tell per-example outputs from the rest.

    An axis that is as long as the batch may be a coincidence, as with ten classes and ten examples.
    Only then is `outputs_of` traced again, to see which shapes grow with the batch.
    """
    outputs = jax.tree.map(jnp.asarray, outputs)
    rows, larger = batch_size_of(caller, batch), outputs
    if any(size % rows == 0 for leaf in jax.tree.leaves(outputs) for size in leaf.shape):
        doubled = jax.tree.map(lambda x: jnp.concatenate([x, x]), batch)
        larger = jax.eval_shape(outputs_of, doubled)

    def is_per_example(path: Any, leaf: jax.Array, other: Any) -> bool:
        grows = leaf.shape != jnp.shape(other)
        if grows and leaf.shape != (rows, *other.shape[1:]):
            raise ValueError(
                f"{caller}: the output{jax.tree_util.keystr(path)} of shape {leaf.shape} grows "
                "with the batch, but not by one entry an example. Put examples on axis 0, and "
                "only there."
            )
        return grows

    per_example = jax.tree.map_with_path(is_per_example, outputs, larger)
    return Outputs(
        jax.tree.map(lambda leaf, own: None if own else leaf, outputs, per_example),
        jax.tree.map(lambda leaf, own: leaf if own else None, outputs, per_example),
    )


def combine(stacked: PyTree, shares: jax.Array, axes: MeshAxes) -> PyTree:
    """Reduce leaves that have one entry for each part, here and over the mapped `axes`.

    Args:
        stacked: The parts' outputs, stacked along axis 0.
        shares: Each part's share of the whole batch's weight.
        axes: The mapped axes along which the other parts lie.
    """
    leaves, treedef = jax.tree.flatten(stacked)

    def own_total(leaf: jax.Array) -> jax.Array:
        share = shares.reshape(-1, *[1] * (leaf.ndim - 1))
        if is_trainable(leaf):
            return weighted(leaf, share).sum(0)
        return jnp.where(share == 0, jnp.zeros_like(leaf), leaf).sum(0)

    totals = sum_over_devices([own_total(leaf) for leaf in leaves], [axes] * len(leaves))
    return jax.tree.unflatten(
        treedef,
        [t > 0 if leaf.dtype == jnp.bool_ else t for leaf, t in zip(leaves, totals, strict=True)],
    )
