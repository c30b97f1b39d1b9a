"""What a rule sees of one leaf, and the function that runs a row of rules on it."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.base.dtypes import real_dtype, wide_dtype, widen
from gradtx.base.numerics import safe_sqrt
from gradtx.engine.rounding import round_stochastically
from gradtx.tree.norms import sum_of_squares
from gradtx.tree.shards import Split

Moments: TypeAlias = dict[str, jax.Array]
LeafRule: TypeAlias = Callable[..., tuple[jax.Array, Moments]]


class Leaf:
    """The parameter that a rule is updating.

    Attributes:
        param: Its value in at least float32, or None if `update` was given no parameters.
        dtype: The dtype in which it is stored, or its gradient's if there are no parameters.
        marks: The names of the rule's `marks` that choose this leaf.
    """

    def __init__(
        self, param: Any, dtype: np.dtype, call: "Call", measure: Callable[..., jax.Array]
    ) -> None:
        self.param = param
        self.dtype = dtype
        self.marks = call.marks
        self._stacked_axes = call.stacked_axes
        self._measure = measure

    def norms(self, *arrays: jax.Array) -> list[jax.Array]:
        """The Euclidean norm of each array, shaped to broadcast against it.

        A stacked leaf has one norm for each layer. A leaf that is split over devices has the norm
        of the whole, so ask for all norms in one call: each call costs one collective a step.
        """
        sums = self._measure(arrays, self._stacked_axes)
        layer_axes = tuple(range(self._stacked_axes, arrays[0].ndim))
        return [jnp.expand_dims(norm, layer_axes) for norm in safe_sqrt(sums)]


class Call(NamedTuple):
    """The static part of one rule's work on one leaf. Leaves that agree in it share a trace."""

    rule: LeafRule
    options: tuple[tuple[str, Any], ...] = ()
    marks: frozenset[str] = frozenset()
    stacked_axes: int = 0


class Operands(NamedTuple):
    """The arrays of one rule's work on one leaf."""

    scalars: Mapping[str, jax.Array]
    moments: Moments
    rounding_seed: jax.Array | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Job:
    """All the queued rules of one leaf."""

    calls: tuple[Call, ...] = dataclasses.field(metadata={"static": True})
    operands: list[Operands]
    update: jax.Array
    param: jax.Array | None
    split: Split = dataclasses.field(metadata={"static": True})


class LeafResult(NamedTuple):
    """`own_sums` has what each call of `Leaf.norms` measured on this piece of the leaf."""

    update: jax.Array
    moments: list[Moments]
    own_sums: list[jax.Array]


@jax.jit
def run_rules(job: Job, whole_sums: Sequence[jax.Array] = ()) -> LeafResult:
    """Pass the update through the rules in at least float32. Jobs of one shape share one trace.

    Args:
        job: The rules and their arrays.
        whole_sums: The answers to the first calls of `Leaf.norms`. Later calls measure this piece.
            A caller that holds only a piece totals `own_sums` over the pieces and runs this again.
    """
    own_sums: list[jax.Array] = []

    def measure(arrays: Sequence[jax.Array], stacked_axes: int) -> jax.Array:
        own = jnp.stack([sum_of_squares(array, stacked_axes) for array in arrays])
        own_sums.append(own)
        return whole_sums[len(own_sums) - 1] if len(own_sums) <= len(whole_sums) else own

    stored = job.update if job.param is None else job.param
    new_moments = []
    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.promote_types(wide_dtype(job.update), wide_dtype(stored))
        update = job.update.astype(dtype)
        param = None if job.param is None else widen(job.param)
        for call, (scalars, moments, seed) in zip(job.calls, job.operands, strict=True):
            arguments = dict(call.options) | {k: widen(v) for k, v in moments.items()}
            arguments |= {k: _in_precision(v, dtype) for k, v in scalars.items()}
            update, new = call.rule(update, Leaf(param, stored.dtype, call, measure), **arguments)
            new_moments.append(_store(new, moments, seed))
    return LeafResult(update, new_moments, own_sums)


def _in_precision(scalar: jax.Array, dtype: np.dtype) -> jax.Array:
    """A float64 rate must not turn a float32 leaf into a float64 one."""
    floating = jnp.issubdtype(scalar.dtype, jnp.floating)
    return scalar.astype(real_dtype(dtype)) if floating else scalar


def _store(new: Moments, old: Moments, seed: jax.Array | None) -> Moments:
    stored = dict(new)
    for number, (name, before) in enumerate(old.items()):
        if seed is not None and before.dtype == jnp.bfloat16:
            stored[name] = round_stochastically(new[name], seed + number)
        else:
            stored[name] = new[name].astype(before.dtype)
    return stored
