"""Runs each leaf's rules: traced once for each shape, and in an order that suits the platform."""

import functools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from gradtx.core.checks import is_traced
from gradtx.core.layout import Split, axes_of, sum_over_devices, varying_axes
from gradtx.core.leaf import Call, LeafResult, Operands, run_rules

# Smaller leaves need too little scratch memory to be worth a turn of their own.
_TAKES_TURNS_FROM = 2**15


class Job(NamedTuple):
    """All the queued rules of one leaf."""

    calls: tuple[Call, ...]
    operands: list[Operands]
    update: jax.Array
    param: jax.Array | None
    split: Split


def run_jobs(jobs: Sequence[Job]) -> list[LeafResult]:
    """The result of each job, with the norms of split leaves taken over all their pieces."""
    results = _run_in_turn(jobs)
    whole_sums: list[list[jax.Array]] = [[] for _ in jobs]
    # A norm may depend on an earlier one, so each round settles one. The compiler drops the
    # results that were computed from a piece's own norms, and merges the work that repeats.
    while waiting := [
        index
        for index, job in enumerate(jobs)
        if axes_of(job.split) and len(whole_sums[index]) < len(results[index].own_sums)
    ]:
        parts = [results[index].own_sums[len(whole_sums[index])] for index in waiting]
        axes = [
            axes_of(jobs[index].split[part.ndim - 1 :])  # layers on other devices are other layers
            for index, part in zip(waiting, parts, strict=True)
        ]
        for index, total in zip(waiting, sum_over_devices(parts, axes), strict=True):
            whole_sums[index].append(total)
            job = jobs[index]
            results[index], _ = _run(*job[:4], whole_sums[index], None)
    return results


def _run_in_turn(jobs: Sequence[Job]) -> list[LeafResult]:
    """Make each large leaf wait for the norms of the one before it.

    Left alone, XLA's CPU scheduler computes every leaf's direction before any norm, and so needs
    scratch memory for the whole model. In turns, all leaves reuse one buffer.
    """
    results = []
    signals: dict[Hashable, jax.Array | None] = {}
    for job in jobs:
        large = job.update.size >= _TAKES_TURNS_FROM
        if large and is_traced(job.update) and not axes_of(job.split):
            # A signal must not make a replicated leaf look as if it differed between devices.
            kind = varying_axes(job.update)
            result, signal = _run(*job[:4], [], signals.get(kind))
            if signal is not None:
                signals[kind] = signal
        else:
            result, _ = _run(*job[:4], [], None)
        results.append(result)
    return results


@functools.partial(jax.jit, static_argnames="calls")
def _run(
    calls: tuple[Call, ...],
    operands: list[Operands],
    update: jax.Array,
    param: jax.Array | None,
    whole_sums: list[jax.Array],
    signal: jax.Array | None,
) -> tuple[LeafResult, jax.Array | None]:
    """Run the rules after `signal`, and return the next signal if they took a norm.

    A signal is "a sum of squares is negative". That is always false, even for NaN, so no value
    crosses between leaves, but the compiler cannot know it before it has the sum.
    """
    if signal is not None:
        update = jax.lax.platform_dependent(
            update, signal, cpu=lambda u, never: jnp.where(never, 0, u), default=lambda u, _: u
        )
    result = run_rules(calls, operands, update, param, whole_sums)
    return result, jnp.any(result.own_sums[-1] < 0) if result.own_sums else None
