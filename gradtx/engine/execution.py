"""Runs the queued rules of many leaves."""

from collections.abc import Sequence

import jax

from gradtx.base.checks import is_traced
from gradtx.engine import cpu
from gradtx.engine.leaf import Job, LeafResult, run_rules
from gradtx.tree.shards import axes_of, sum_over_devices


def run_jobs(jobs: Sequence[Job]) -> list[LeafResult]:
    """The result of each job, with the norms of split leaves taken over all their pieces."""
    tuned = {index: job for index, job in enumerate(jobs) if _has_a_schedule_to_tune(job)}
    results = {index: run_rules(job) for index, job in enumerate(jobs) if index not in tuned}
    if tuned:
        chosen = jax.lax.platform_dependent(
            cpu=lambda: _without_sums(cpu.run_in_turns(list(tuned.values()))),
            default=lambda: _without_sums([run_rules(job) for job in tuned.values()]),
        )
        results |= dict(zip(tuned, chosen, strict=True))
    return _with_whole_norms(jobs, [results[index] for index in range(len(jobs))])


def _has_a_schedule_to_tune(job: Job) -> bool:
    """Only norms need scratch memory, and only a compiled step has a schedule."""
    if not is_traced(job.update) or axes_of(job.split):
        return False
    return bool(run_rules.eval_shape(job).own_sums)


def _without_sums(results: list[LeafResult]) -> list[LeafResult]:
    return [result._replace(own_sums=[]) for result in results]


def _with_whole_norms(jobs: Sequence[Job], results: list[LeafResult]) -> list[LeafResult]:
    """Run the split leaves again, with their sums of squares totalled over the devices.

    A norm may depend on an earlier one, so each round settles one. The compiler drops what was
    computed from a piece's own norms, and merges the work that repeats.
    """
    whole_sums: list[list[jax.Array]] = [[] for _ in jobs]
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
            results[index] = run_rules(jobs[index], whole_sums[index])
    return results
