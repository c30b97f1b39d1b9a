"""Runs the queued rules of many leaves."""

from collections.abc import Sequence

import jax

from gradtx.base.checks import is_traced
from gradtx.engine.cpu import run_in_turns
from gradtx.engine.leaf_step import LeafResult, LeafStep, run_rules
from gradtx.tree.shards import mesh_axes_of, sum_over_devices


def takes_sums(step: LeafStep) -> bool:
    return bool(run_rules.eval_shape(step).sums)


def run_steps(steps: Sequence[LeafStep]) -> list[LeafResult]:
    """The result of each step, with the sums of a shard taken over the whole leaf."""
    # Only sums and 8-bit moments need scratch memory. Only a compiled step has an order to tune.
    tuned = {
        index: step
        for index, step in enumerate(steps)
        if is_traced(step.update)
        and not any(step.split)
        and (step.is_quantized or takes_sums(step))
    }
    results = {index: run_rules(step) for index, step in enumerate(steps) if index not in tuned}
    if tuned:
        chosen = jax.lax.platform_dependent(
            cpu=lambda: [r._replace(sums=[]) for r in run_in_turns(list(tuned.values()))],
            default=lambda: [run_rules(step)._replace(sums=[]) for step in tuned.values()],
        )
        results |= dict(zip(tuned, chosen, strict=True))
    return _with_totals(steps, [results[index] for index in range(len(steps))])


def _with_totals(steps: Sequence[LeafStep], results: list[LeafResult]) -> list[LeafResult]:
    """Run the shards again, with their sums totalled over the devices.

    A sum may depend on an earlier one, so each round settles one. The compiler drops what was
    computed from a shard's own sums, and merges the work that repeats.
    """
    totals: list[list[jax.Array]] = [[] for _ in steps]
    while waiting := {
        index: results[index].sums[len(totals[index])]
        for index, step in enumerate(steps)
        if any(step.split) and len(totals[index]) < len(results[index].sums)
    }:
        axes = [mesh_axes_of([steps[i].split[a] for a in own.over]) for i, own in waiting.items()]
        summed = sum_over_devices([own.value for own in waiting.values()], axes)
        for index, total in zip(waiting, summed, strict=True):
            totals[index].append(total)
            results[index] = run_rules(steps[index], totals[index])
    return results
