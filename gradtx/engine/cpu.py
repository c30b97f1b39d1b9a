"""How jobs that take norms are arranged on a CPU. No other platform runs this code.

Left alone, XLA's CPU scheduler stores every leaf's direction before it takes any norm, and pays a
page fault for each page of that scratch memory on every step. So jobs take turns here: each waits
for a signal from the one before it, and all reuse one buffer that stays in the cache.

A signal is "a sum of squares is negative". That is always false, even for NaN, so no value crosses
between leaves, but the compiler cannot know it before it has the sum.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from gradtx.base.dtypes import is_narrow
from gradtx.engine.leaf import Job, LeafResult, run_rules
from gradtx.tree.norms import SMALL, like_groups
from gradtx.tree.shards import varying_axes

# A float32 buffer of this many elements is more than glibc's malloc keeps for reuse.
_HUGE = 2**23
_SLICES = 16
# Each place in a stack needs kernels of its own, which pay only if several stacks share them.
_MANY = 128


def run_in_turns(jobs: Sequence[Job]) -> list[LeafResult]:
    """The result of each job."""
    results: dict[int, LeafResult] = {}
    # One for each set of varying axes: a replicated leaf must not come to look as if it varied.
    signals: dict[Hashable, jax.Array] = {}
    for members in like_groups([job.update for job in jobs], _kinds(jobs)):
        group = [jobs[index] for index in members]
        first, axes = group[0], varying_axes(group[0].update)
        signal = signals.get(axes, jnp.array(False))
        if len(group) > 1:
            done, signals[axes] = _together(group, signal)
        elif first.update.size >= SMALL:
            done, signals[axes] = (_in_slices if _is_huge(first) else _alone)(first, signal)
        else:
            done = [run_rules(first)]
        results |= dict(zip(members, done, strict=True))
    return [results[index] for index in range(len(jobs))]


def _kinds(jobs: Sequence[Job]) -> list[Hashable]:
    """The same for jobs that are worth stacking together."""
    kinds = [_kind(job) for job in jobs]
    counts = collections.Counter(kinds)
    return [kind if counts[kind] >= _MANY else index for index, kind in enumerate(kinds)]


def _kind(job: Job) -> Hashable:
    """Equal for jobs that differ only in the values of their leaves."""
    scalars = tuple(map(id, jax.tree.leaves([operands.scalars for operands in job.operands])))
    leaves, treedef = jax.tree.flatten(job)
    return treedef, scalars, tuple(map(jax.typeof, leaves))


def _is_huge(job: Job) -> bool:
    # A slice of a leaf that the compiler has spread over devices would have to be gathered.
    mesh = jax.typeof(job.update).sharding.mesh
    whole_here = mesh.size <= 1 or mesh.are_all_axes_manual
    return job.update.size >= _HUGE and whole_here and job.update.ndim > _layer_axes(job)


def _layer_axes(job: Job) -> int:
    return max(call.stacked_axes for call in job.calls)


def _after(signal: jax.Array, job: Job) -> Job:
    # A narrow parameter is widened into scratch memory for its norm, so that must wait too.
    param = job.param
    if param is not None and is_narrow(param):
        param = jnp.where(signal, 0, param)
    return dataclasses.replace(job, update=jnp.where(signal, 0, job.update), param=param)


def _signal(*squares: jax.Array) -> jax.Array:
    return jnp.any(jnp.concatenate([x.ravel() for x in squares], dtype=jnp.float32) < 0)


def _corner(array: jax.Array) -> jax.Array:
    return jnp.abs(array[(*[0] * (array.ndim - 1), slice(2))])


def _map_arrays(function: Callable[[jax.Array], jax.Array], job: Job) -> Job:
    """Apply `function` to each array of `job` that is shaped like its leaf."""
    operands = [own._replace(moments=jax.tree.map(function, own.moments)) for own in job.operands]
    update, param = jax.tree.map(function, (job.update, job.param))
    return dataclasses.replace(job, operands=operands, update=update, param=param)


@jax.jit
def _alone(job: Job, signal: jax.Array) -> tuple[list[LeafResult], jax.Array]:
    result = run_rules(_after(signal, job))
    # A moment that comes after the norms, as LARS's does, reads the scratch buffer last.
    last = [_corner(moment) for moment in jax.tree.leaves(result.moments)[-1:]]
    return [result], _signal(result.own_sums[-1], *last)


@jax.jit
def _in_slices(job: Job, signal: jax.Array) -> tuple[list[LeafResult], jax.Array]:
    """Take a huge leaf's first norms a slice at a time, then run it whole with them known.

    The slices are unrolled, because XLA copies a donated array that a loop reads.
    """
    shape = job.update.shape
    axis = max(range(_layer_axes(job), len(shape)), key=lambda axis: min(shape[axis], _SLICES))
    length = -(-shape[axis] // _SLICES)
    total: Any = 0
    for start in range(0, shape[axis], length):
        cut = functools.partial(
            jax.lax.dynamic_slice_in_dim,
            start_index=jnp.where(signal, 0, start),
            slice_size=min(length, shape[axis] - start),
            axis=axis,
        )
        part = run_rules(_after(signal, _map_arrays(cut, job)))
        total = total + part.own_sums[0]
        # With no other reader of the direction, XLA would move the rules into its reduction, and
        # fill a buffer for each of their constants.
        signal = _signal(total, _corner(part.update))
    return [run_rules(_after(signal, job), [total])], signal


@jax.jit
def _together(jobs: list[Job], signal: jax.Array) -> tuple[list[LeafResult], jax.Array]:
    """Stack small jobs of one kind, so that their norms take a few kernels and not a few each."""

    def with_scalars(job: Job, scalars: Sequence[Any]) -> Job:
        operands = [own._replace(scalars=s) for own, s in zip(job.operands, scalars, strict=True)]
        return dataclasses.replace(job, operands=operands)

    def stack(first: jax.Array, *others: jax.Array) -> jax.Array:
        return jnp.stack([jnp.where(signal, 0, first), *others])

    shared = [operands.scalars for operands in jobs[0].operands]
    bare = [with_scalars(job, [{}] * len(shared)) for job in jobs]
    stacked = jax.tree.map(stack, *bare)
    result = jax.vmap(lambda job: run_rules(with_scalars(job, shared)))(stacked)
    leaves, treedef = jax.tree.flatten(result._replace(own_sums=[]))
    each = zip(*map(jnp.unstack, leaves), strict=True)
    return [jax.tree.unflatten(treedef, values) for values in each], _signal(result.own_sums[-1])
