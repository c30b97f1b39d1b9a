"""How steps with norms or 8-bit moments are arranged on a CPU. No other platform runs this code.

Left alone, XLA's CPU scheduler stores every leaf's direction before it takes any norm, and pays a
page fault for each page of that scratch memory on every step. So steps take turns here: each waits
for a signal from the one before it, and all reuse one buffer that stays in the cache.

A signal is "a sum exceeds infinity". That is always false, even for NaN, so no value crosses
between leaves, but the compiler cannot know it before it has the sum.
"""

import collections
import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from gradtx.base.dtypes import is_low_precision
from gradtx.engine.leaf_step import LeafResult, LeafStep, run_rules
from gradtx.tree.norms import SMALL, like_groups
from gradtx.tree.shards import varying_axes, varying_like, zeros_of

# A float32 buffer of this many elements is more than glibc's malloc keeps for reuse.
_HUGE = 2**23
_SLICES = 16
# Each place in a stack needs kernels of its own, which pay only if several stacks share them.
_MANY = 128


def run_in_turns(steps: Sequence[LeafStep]) -> list[LeafResult]:
    """The result of each step."""
    results: dict[int, LeafResult] = {}
    # One for each set of varying axes: a replicated leaf must not come to look as if it varied.
    signals: dict[Hashable, jax.Array] = {}
    for members in like_groups([step.update for step in steps], _kinds(steps)):
        group = [steps[index] for index in members]
        first, axes = group[0], varying_axes(group[0].update)
        signal = signals.get(axes, jnp.array(False))
        if len(group) > 1:
            done, signals[axes] = _together(group, signal)
        elif first.update.size >= SMALL:
            done, signals[axes] = _arrangement(first)(first, signal)
        else:
            done = [run_rules(first)]
        results |= dict(zip(members, done, strict=True))
    return [results[index] for index in range(len(steps))]


def _kinds(steps: Sequence[LeafStep]) -> list[Hashable]:
    """The same for steps that are worth stacking together."""
    kinds = [_kind(step) for step in steps]
    counts = collections.Counter(kinds)
    return [
        kind if counts[kind] >= _MANY and not steps[index].is_quantized else index
        for index, kind in enumerate(kinds)
    ]


def _kind(step: LeafStep) -> Hashable:
    """Equal for steps that differ only in the values of their leaves."""
    scalars = tuple(map(id, jax.tree.leaves([call.scalars for call in step.calls])))
    leaves, treedef = jax.tree.flatten(step)
    return treedef, scalars, tuple(map(jax.typeof, leaves))


def _arrangement(step: LeafStep) -> Callable[..., tuple[list[LeafResult], jax.Array]]:
    if step.is_quantized:
        return _in_a_branch
    axis = _axis_to_slice(step)
    return _alone if axis is None else functools.partial(_in_slices, axis=axis)


def _axis_to_slice(step: LeafStep) -> int | None:
    """For a huge leaf, an axis that its first sum runs over."""
    # A slice of a leaf that the compiler has spread over devices would have to be gathered.
    mesh = jax.typeof(step.update).sharding.mesh
    is_whole_here = mesh.size <= 1 or mesh.are_all_axes_manual
    if step.update.size < _HUGE or not is_whole_here or any(c.axes.parts for c in step.calls):
        return None
    over = run_rules.eval_shape(step).sums[0].over
    return max(over, key=lambda axis: min(step.shape[axis], _SLICES), default=None)


def _after(signal: jax.Array, step: LeafStep) -> LeafStep:
    # A low-precision parameter is widened into scratch memory for its norm, so that must wait too.
    param = step.param
    if param is not None and is_low_precision(param):
        param = jnp.where(signal, 0, param)
    return replace(step, update=jnp.where(signal, 0, step.update), param=param)


def _signal(*values: jax.Array) -> jax.Array:
    return jnp.any(jnp.concatenate([x.ravel().real for x in values], dtype=jnp.float32) > jnp.inf)


def _corner(array: jax.Array) -> jax.Array:
    array = jnp.atleast_1d(array)
    return array[(*[0] * (array.ndim - 1), slice(2))]


def _sliced(step: LeafStep, axis: int, cut: Callable[[jax.Array], jax.Array]) -> LeafStep:
    """`step` with `cut` applied to each array that runs along the leaf's `axis`."""
    return jax.tree.map(lambda x: cut(x) if jnp.ndim(x) and x.shape[axis] > 1 else x, step)


@jax.jit
def _alone(step: LeafStep, signal: jax.Array) -> tuple[list[LeafResult], jax.Array]:
    result = run_rules(_after(signal, step))
    # A moment that comes after the norms, as LARS's does, reads the scratch buffer last.
    last = [_corner(moment) for moment in jax.tree.leaves(result.moments)[-1:]]
    return [result], _signal(result.sums[-1].value, *last)


@jax.jit
def _in_a_branch(step: LeafStep, signal: jax.Array) -> tuple[list[LeafResult], jax.Array]:
    """Several kernels read the old codes, so XLA copies them. A branch keeps that in its turn."""
    result = run_rules(step)._replace(sums=[])  # only for its types

    def never() -> LeafResult:
        other = jax.tree.map(lambda x: zeros_of(jax.typeof(x)), result)
        for call, moments in zip(step.calls, other.moments, strict=True):
            for name in call.moments.keys() & moments.keys():
                types = jax.tree.map(jax.typeof, moments[name])
                moments[name] = jax.tree.map(varying_like, call.moments[name], types)
        return other

    signal |= _signal(_corner(step.update))
    result = jax.lax.cond(signal, never, lambda: run_rules(step)._replace(sums=[]))
    return [result], _signal(_corner(result.update))


@functools.partial(jax.jit, static_argnames="axis")
def _in_slices(step: LeafStep, signal: jax.Array, axis: int) -> tuple[list[LeafResult], jax.Array]:
    """Take a huge leaf's first norms a slice at a time, then run it whole with them known.

    The slices are unrolled, because XLA copies a donated array that a loop reads.
    """
    shape = step.update.shape
    length = -(-shape[axis] // _SLICES)
    total: Any = 0
    for start in range(0, shape[axis], length):
        cut = functools.partial(
            jax.lax.dynamic_slice_in_dim,
            start_index=jnp.where(signal, 0, start),
            slice_size=min(length, shape[axis] - start),
            axis=axis,
        )
        part = run_rules(_after(signal, _sliced(step, axis, cut)))
        total = total + part.sums[0].value
        # With no other reader of the direction, XLA would move the rules into its reduction, and
        # fill a buffer for each of their constants.
        signal = _signal(total, _corner(part.update))
    return [run_rules(_after(signal, step), [total])], signal


@jax.jit
def _together(steps: list[LeafStep], signal: jax.Array) -> tuple[list[LeafResult], jax.Array]:
    """Stack small steps of one kind, so that their norms take a few kernels and not a few each."""

    def with_scalars(step: LeafStep, scalars: Sequence[Any]) -> LeafStep:
        calls = [replace(call, scalars=s) for call, s in zip(step.calls, scalars, strict=True)]
        return replace(step, calls=calls)

    def stack(first: jax.Array, *others: jax.Array) -> jax.Array:
        return jnp.stack([jnp.where(signal, 0, first), *others])

    shared = [call.scalars for call in steps[0].calls]
    bare = [with_scalars(step, [{}] * len(shared)) for step in steps]
    stacked = jax.tree.map(stack, *bare)
    result = jax.vmap(lambda step: run_rules(with_scalars(step, shared)))(stacked)
    leaves, treedef = jax.tree.flatten(result._replace(sums=[]))
    each = zip(*map(jnp.unstack, leaves), strict=True)
    return [jax.tree.unflatten(treedef, values) for values in each], _signal(result.sums[-1].value)
