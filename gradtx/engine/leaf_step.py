"""The function that runs all of one leaf's rules, and stores their moments."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.base.dtypes import is_trainable, real_dtype, wide_dtype, widen
from gradtx.engine.divisors import divisors
from gradtx.engine.leaf import Leaf
from gradtx.engine.storage import Place, Quantized, Rounding, Storage
from gradtx.tree.axes import Axes
from gradtx.tree.shards import Split

type Moments = dict[str, jax.Array]
type LeafRule = Callable[..., tuple[jax.Array, Moments]]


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

    @property
    def is_quantized(self) -> bool:
        return any(_quantized(call.moments) for call in self.calls)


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
    unknown: list[Moments] = [{}] * len(step.calls)
    first = _run(step, totals, unknown)
    if not step.is_quantized:
        return first
    # New codes need their group's new scale, and perhaps a norm. Left alone, XLA would keep the
    # moments in float32 until it has those, so each pass computes them again from the codes.
    totals = [*totals, *(own.value for own in first.sums[len(totals) :])]
    trial = _run(step := _anew(step), totals, unknown) if first.sums else first
    scales = [{name: x.scales for name, x in _quantized(new).items()} for new in trial.moments]
    return _run(_anew(step), totals, scales)._replace(sums=first.sums)


def _anew(step: LeafStep) -> LeafStep:
    """`step`, with codes that the compiler cannot tell to be the same."""
    old = jax.tree.map(jax.lax.optimization_barrier, [_quantized(c.moments) for c in step.calls])
    calls = [replace(c, moments=c.moments | own) for c, own in zip(step.calls, old, strict=True)]
    return replace(step, calls=calls)


def _quantized(moments: Mapping[str, Any]) -> dict[str, Quantized]:
    return {name: x for name, x in moments.items() if isinstance(x, Quantized)}


def _run(step: LeafStep, totals: Sequence[jax.Array], scales: Sequence[Moments]) -> LeafResult:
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
        place = Place(step.shape, stored.shape, step.split)
        for call, own_scales in zip(step.calls, scales, strict=True):
            leaf = Leaf(*known, call.axes, call.marks, stored.shape, step.split, total)
            old = {k: call.storage.load(v, place) for k, v in call.moments.items()}
            arguments = dict(call.options) | old
            arguments |= {
                k: in_precision_of(v, dtype) for k, v in (call.scalars | call.arrays).items()
            }
            # Only the last pass, which knows the scales, makes codes that are kept.
            divides_by = _divisors(call, update, leaf, arguments) if own_scales else set()
            update, new = call.rule(update, leaf, **arguments)
            if jnp.shape(update) != stored.shape:
                raise TypeError(
                    f"per_leaf: the rule turned an update of shape {stored.shape} into one of "
                    f"{jnp.shape(update)}. It may be given a shard, so pass arrays as constants."
                )
            results.append(_stored(call, old, new, place, own_scales, divides_by))
            if call.record is not None:
                results[-1][call.record] = leaf._per_layer(new[call.record]).astype(jnp.float32)
    return LeafResult(update, results, sums)


def _divisors(call: RuleCall, update: jax.Array, leaf: Leaf, arguments: Moments) -> set[str]:
    # This trace is only read, so its sums must not join those that the step totals.
    alone = replace(leaf, _total=lambda value, over: value)

    def new_moments(old: Moments) -> Moments:
        _, new = call.rule(update, alone, **arguments | old)
        return {name: new[name] for name in old}

    return divisors(new_moments, {name: arguments[name] for name in _quantized(call.moments)})


def in_precision_of(value: jax.Array, dtype: np.dtype) -> jax.Array:
    """A float64 learning rate must not turn a float32 leaf into a float64 one."""
    return value.astype(real_dtype(dtype)) if jnp.issubdtype(value.dtype, jnp.floating) else value


def _stored(
    call: RuleCall, old: Moments, new: Moments, place: Place, scales: Moments, divides_by: set[str]
) -> Moments:
    stored = {}
    for number, (name, was) in enumerate(old.items()):
        if was is not None:
            if new[name].shape != was.shape or is_trainable(new[name]) > is_trainable(was):
                raise TypeError(
                    f"per_leaf: the moment {name} is stored as {was.dtype}{list(was.shape)}, which "
                    f"cannot hold the rule's {new[name].dtype}{list(new[name].shape)}. Call init "
                    "with the same tree as update, and build the moment as the rule returns it."
                )
            seed = None if call.seed is None else call.seed + number
            rounding = Rounding(seed, scales.get(name), is_divisor=name in divides_by)
            stored[name] = call.storage.store(new[name], call.moments[name], place, rounding)
    return stored
