"""The function that runs all of one leaf's rules, and stores their moments."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.base.dtypes import is_trainable, real_dtype, wide_dtype, widen
from gradtx.engine.leaf import Leaf
from gradtx.tree.axes import Axes
from gradtx.tree.shards import Split


@dataclasses.dataclass(frozen=True)
class Storage:
    """The default format: a moment keeps its dtype, and is rounded to the nearest value."""

    def dtype_for(self, computed: np.dtype) -> np.dtype:
        """The dtype of a moment that asks for none, and is computed in `computed`."""
        return computed

    def store(self, value: jax.Array, dtype: np.dtype, seed: jax.Array | None) -> jax.Array:
        """`value` in `dtype`. A format that rounds at random gets a `seed` for each array."""
        return value.astype(dtype)


Moments: TypeAlias = dict[str, jax.Array]
LeafRule: TypeAlias = Callable[..., tuple[jax.Array, Moments]]


def _static(**default: Any) -> Any:
    return dataclasses.field(metadata={"static": True}, **default)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RuleCall:
    """One rule at one leaf. Its arguments are `options`, `scalars`, `arrays` and `moments`.

    The last two have the leaf's rank. `record` names a result with one number for each layer.
    """

    rule: LeafRule = _static()
    options: tuple[tuple[str, Any], ...] = _static(default=())
    scalars: Moments = dataclasses.field(default_factory=dict)
    arrays: Moments = dataclasses.field(default_factory=dict)
    moments: dict[str, Any] = dataclasses.field(default_factory=dict)
    seed: jax.Array | None = None
    storage: Storage = _static(default=Storage())
    marks: frozenset[str] = _static(default=frozenset())
    axes: Axes = _static(default=Axes())
    record: str | None = _static(default=None)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LeafStep:
    """All the queued rules of one leaf. `shape` is the whole leaf's."""

    calls: list[RuleCall]
    update: jax.Array
    param: jax.Array | None
    shape: tuple[int, ...] = _static()
    split: Split = _static()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ShardSum:
    """What a rule has summed on this shard, and over which of the leaf's axes."""

    value: jax.Array
    over: tuple[int, ...] = _static()


class LeafResult(NamedTuple):
    update: jax.Array
    moments: list[Moments]
    sums: list[ShardSum]


@jax.jit
def run_rules(step: LeafStep, totals: Sequence[jax.Array] = ()) -> LeafResult:
    """Pass the update through the rules in at least float32. Like steps share one trace.

    Args:
        step: The rules and their arrays.
        totals: The whole leaf's answers to the first sums. Later ones cover this shard only.
            A caller that holds a shard totals the result's `sums`, and runs this again.
    """
    sums: list[ShardSum] = []

    def total(value: jax.Array, over: tuple[int, ...]) -> jax.Array:
        sums.append(ShardSum(value, over))
        return totals[len(sums) - 1] if len(sums) <= len(totals) else value

    stored = step.update if step.param is None else step.param
    results = []
    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.promote_types(wide_dtype(step.update), wide_dtype(stored))
        update = step.update.astype(dtype)
        known = None if step.param is None else widen(step.param), stored.dtype, step.shape
        for call in step.calls:
            leaf = Leaf(*known, call.axes, call.marks, stored.shape, step.split, total)
            arguments = dict(call.options)
            arguments |= {k: widen(v) if is_trainable(v) else v for k, v in call.moments.items()}
            arguments |= {
                k: in_precision_of(v, dtype) for k, v in (call.scalars | call.arrays).items()
            }
            update, new = call.rule(update, leaf, **arguments)
            results.append(_stored(call, new))
            if call.record is not None:
                results[-1][call.record] = leaf._per_layer(new[call.record]).astype(jnp.float32)
    return LeafResult(update, results, sums)


def in_precision_of(value: jax.Array, dtype: np.dtype) -> jax.Array:
    """A float64 learning rate must not turn a float32 leaf into a float64 one."""
    return value.astype(real_dtype(dtype)) if jnp.issubdtype(value.dtype, jnp.floating) else value


def _stored(call: RuleCall, new: Moments) -> Moments:
    stored = {}
    for number, (name, old) in enumerate(call.moments.items()):
        if old is not None:
            if new[name].shape != old.shape or is_trainable(new[name]) > is_trainable(old):
                raise TypeError(
                    f"per_leaf: the moment {name} is stored as {old.dtype}{list(old.shape)}, which "
                    f"cannot hold the rule's {new[name].dtype}{list(new[name].shape)}. Call init "
                    "with the same tree as update, and build the moment as the rule returns it."
                )
            seed = None if call.seed is None else call.seed + number
            stored[name] = call.storage.store(new[name], old.dtype, seed)
    return stored
