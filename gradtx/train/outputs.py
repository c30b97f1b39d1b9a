"""How the auxiliary outputs of a batch's parts become those of the whole batch.

Arrays with an entry for each example are put back in order, and others get their `Reduction`.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradtx.base import PyTree
from gradtx.base.dtypes import is_key, is_trainable, widen
from gradtx.base.numerics import weighted
from gradtx.data import batch_size_of
from gradtx.train.objective import OTHER_SIZE
from gradtx.tree.shards import MeshAxes, sum_over_devices


class Mean(NamedTuple):
    """A mean over the count of this term of the loss, or else over `elements` of each example."""

    term: str | None
    elements: float = 1


# "sum", "max", "min", "first", "comoment", or "total" for a sum over all devices. With
# None, a float is averaged like the loss, an integer is summed, and a boolean is true if any is.
type Reduction = str | Mean | None


class Outputs(NamedTuple):
    """One tree in two halves. Each has None where the other has the leaf."""

    shared: PyTree
    per_example: PyTree

    def joined(self) -> PyTree:
        return jax.tree.map(
            lambda a, b: b if a is None else a, self.shared, self.per_example, is_leaf=_is_none
        )

    def of_shared(self, each: Sequence[Any]) -> list[Any]:
        """From an entry for each leaf of the whole tree, or none, those of the shared leaves."""
        is_shared = (
            jax.tree.map(lambda _: True, self.shared),
            jax.tree.map(lambda _: False, self.per_example),
        )
        return list(itertools.compress(each, jax.tree.leaves(Outputs(*is_shared).joined())))

    def replaced(self, values: Mapping[int, jax.Array]) -> "Outputs":
        """With new shared leaves, by their positions in the whole tree."""
        leaves, treedef = jax.tree.flatten(self.shared)
        positions = self.of_shared(range(len(jax.tree.leaves(self))))
        return self._replace(shared=jax.tree.unflatten(treedef, map(values.get, positions, leaves)))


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
    examples, larger = batch_size_of(caller, batch), outputs
    if any(size % examples == 0 for leaf in jax.tree.leaves(outputs) for size in leaf.shape):
        doubled = jax.tree.map(lambda x: jnp.concatenate([x, x]), batch)
        try:
            larger = jax.eval_shape(outputs_of, doubled)
        except OTHER_SIZE as error:
            raise ValueError(
                f"{caller}: an output has an axis as long as the batch, and the function runs at "
                "no other batch size that would show whether that axis counts examples. Take "
                "sizes from the batch's shape, as in x.reshape(len(x), -1)."
            ) from error

    def is_per_example(path: Any, leaf: jax.Array, other: Any) -> bool:
        grows = leaf.shape != jnp.shape(other)
        if grows and leaf.shape != (examples, *other.shape[1:]):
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


def combine(
    stacked: PyTree,
    shares: jax.Array,
    axes: MeshAxes,
    reductions: Sequence[Reduction] = (),
    *,
    term_shares: Mapping[str, jax.Array] = MappingProxyType({}),
    saturate: bool = True,
) -> PyTree:
    """Reduce leaves that have one entry for each part, here and over the mapped `axes`.

    Args:
        stacked: The parts' outputs, stacked along axis 0.
        shares: Each part's share of the whole batch's weight.
        axes: The mapped axes along which the other parts lie.
        reductions: For each leaf, if any has one.
        term_shares: Each part's share of each term's weight.
        saturate: Whether to see to it that a sum of integers does not wrap round.
    """
    leaves, treedef = jax.tree.flatten(stacked)
    results, sums = {}, {}
    equal = jnp.full_like(shares, 1 / (len(shares) * (jax.lax.axis_size(axes) if axes else 1)))
    for index, (leaf, how) in enumerate(itertools.zip_longest(leaves, reductions)):
        share = (
            shares
            if not isinstance(how, Mean)
            else equal
            if how.term is None
            else term_shares[how.term]
        )
        share = share.reshape(-1, *[1] * (leaf.ndim - 1))
        if how == "first" or is_key(leaf):
            results[index] = _first(leaf[0], axes)
        elif how in ("max", "min"):
            own = leaf.astype(jnp.int32) if leaf.dtype == jnp.bool_ else leaf
            own = own.max(0) if how == "max" else own.min(0)
            across = jax.lax.pmax if how == "max" else jax.lax.pmin
            results[index] = (across(own, axes) if axes else own).astype(leaf.dtype)
        elif how == "comoment":
            results[index] = joined_comoments(
                leaf, lambda x: sum_over_devices([x.sum(0)], [axes])[0]
            )
        elif how == "total":
            results[index] = jax.lax.pmax(leaf.sum(0), axes)
        elif is_trainable(leaf):
            sums[index, "own"] = (widen(leaf) if how == "sum" else weighted(leaf, share)).sum(0)
        else:
            counted = leaf if how == "sum" else jnp.where(share == 0, jnp.zeros_like(leaf), leaf)
            sums[index, "own"] = counted.sum(0)
            sums |= {(index, "rough"): widen(counted).sum(0)} if saturate else {}
    totals = dict(zip(sums, sum_over_devices(list(sums.values()), [axes] * len(sums)), strict=True))
    for index, leaf in enumerate(leaves):
        if index not in results:
            results[index] = _exact(totals[index, "own"], totals.get((index, "rough")), leaf.dtype)
    return jax.tree.unflatten(treedef, [results[index] for index in range(len(leaves))])


def comoment(x: jax.Array, y: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """A stack of the sum of `(x - mean(x)) * (y - mean(y))`, both means, and the count."""
    x, y = widen(x), widen(y)
    a, b = x.mean(axes, keepdims=True), y.mean(axes, keepdims=True)
    products = jnp.sum((x - a) * (y - b), axes)
    count = jnp.full_like(products, x.size / products.size)
    return jnp.stack([products, a.squeeze(axes), b.squeeze(axes), count])


def joined_comoments(parts: Any, total: Callable[[Any], Any]) -> Any:
    """That of all parts, which `total` sums over. It takes no difference of large sums."""
    (products, a, b, count), stack = parts.swapaxes(0, 1), parts.__array_namespace__().stack
    whole, *sums = total(stack([count, count * a, count * b], axis=1))
    mean_a, mean_b = (each / whole for each in sums)
    between = count * (a - mean_a[None]) * (b - mean_b[None])
    return stack([total(products + between), mean_a, mean_b, whole])


def _first(value: jax.Array, axes: MeshAxes) -> jax.Array:
    """That of the first device."""
    if not axes:
        return value
    if is_key(value):
        data = _first(jax.random.key_data(value), axes)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(value))
    own = jnp.where(jax.lax.axis_index(axes) == 0, value, jnp.zeros_like(value))
    return jax.lax.psum(own, axes).astype(value.dtype)


def _exact(total: jax.Array, rough: jax.Array | None, dtype: Any) -> jax.Array:
    """A sum of integers stops at its dtype's limit, and does not wrap round."""
    if rough is None or dtype == jnp.bool_:
        return total if rough is None else total > 0
    limit = jnp.iinfo(total.dtype).max
    return jnp.where(jnp.abs(rough - widen(total)) > limit / 2, total.dtype.type(limit), total)


def has_overflowed(combined: PyTree) -> jax.Array:
    """Sums have at least 32 bits, so a narrower integer at its limit is only a maximum."""
    integers = [x for x in jax.tree.leaves(combined) if jnp.issubdtype(x.dtype, jnp.integer)]
    counts = [x for x in integers if x.dtype.itemsize >= 4]
    return jnp.array(
        [(x == x.dtype.type(jnp.iinfo(x.dtype).max)).any() for x in counts], bool
    ).any()
