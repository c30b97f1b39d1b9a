"""Trying a loss on real examples, for what its trace cannot show.

With `F` the weight times the loss, and `u` and `v` two sets of examples, a weighted mean has
`F(u,v) = F(u) + F(v)`.
"""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.base import PyTree
from gradtx.base.dtypes import widen
from gradtx.base.numerics import weighted
from gradtx.data import batch_size_of
from gradtx.train.cutting.combining import combining
from gradtx.train.cutting.output_check import misjudged, refuse_misjudged
from gradtx.train.cutting.reading import read
from gradtx.train.cutting.trace_check import SUM, can_be_tried, refuse
from gradtx.train.cutting.trials import runs_on, steady, taken, tolerance_of
from gradtx.train.objective import Inputs, Objective
from gradtx.train.trained import trained_leaves, with_trained_leaves
from gradtx.tree.programs import draws_random_numbers


class Findings(NamedTuple):
    """What the examples showed, or None for what was not tried.

    Attributes:
        by_place: The loss changes as they trade places.
        by_number: It changes with their number.
        is_sum: It doubles with their number.
        misjudged: For each doubt about an auxiliary output, whether it would be combined wrongly.
    """

    by_place: jax.Array | None = None
    by_number: jax.Array | None = None
    is_sum: jax.Array | None = None
    misjudged: Mapping[str, jax.Array] = {}


@dataclasses.dataclass(frozen=True)
class _Trial:
    objective: Objective
    inputs: Inputs
    batch: PyTree

    def totals(self, arrangements: np.ndarray) -> tuple[jax.Array, jax.Array]:
        """`F` and the weight, for each row of indices and each term."""

        def of(examples: jax.Array) -> tuple[jax.Array, jax.Array]:
            part = taken(self.batch, examples)
            terms = self.objective(self.inputs, part)[0]
            weights = self.objective.weights(self.inputs, part)
            each = jnp.stack([weighted(terms[name], weights[name]) for name in weights])
            return each, jnp.stack(list(weights.values()))

        return jax.lax.map(of, arrangements)


def try_examples(objective: Objective, size: int, inputs: Inputs, batch: PyTree) -> Findings:
    """Try the loss on two sets of `size` examples."""
    drawn = np.random.default_rng(0).permutation(batch_size_of(objective.caller, batch))
    sets = drawn[: 2 * size].reshape(2, size)
    part = taken(batch, sets.ravel())
    reading = read(objective, inputs, part)
    if not can_be_tried(inputs, reading):
        return Findings()
    if any(term.normalised for term in reading.terms):
        refuse(objective, "normalises by a batch statistic, with no model state")
    trial = _Trial(objective, inputs._replace(params=_disturbed(inputs.params)), batch)
    traced = jax.make_jaxpr(lambda: trial.totals(sets.reshape(1, -1)))()

    # At one size, an example's own rounding to 16 bits is the same everywhere, and cancels.
    cancels = reading.terms and not any(x.degree is None or x.rounded for x in reading.terms)
    is_random = draws_random_numbers(traced)
    by_place = _changes_by_place(
        trial, sets, is_random, tolerance_of(traced, 16 if cancels else 32)
    )
    findings = Findings(by_place, misjudged=misjudged(objective, inputs, part, combining(reading)))
    if not (reading.doubts and runs_on(objective, inputs, taken(batch, sets[0]))):
        return findings
    trial = dataclasses.replace(trial, objective=steady(objective))
    # As devices cut a batch, and as microbatches do.
    whole, weights = trial.totals(np.array([sets.ravel(), sets.T.ravel()]))
    halves = trial.totals(sets)[0].sum(0, keepdims=True)
    slack = _slack(whole, weights, tolerance_of(traced, 32))
    by_number, is_sum = jnp.abs(whole - halves) > slack, jnp.abs(whole - 2 * halves) < slack
    return findings._replace(by_number=by_number.any(), is_sum=is_sum.any())


def _changes_by_place(
    trial: _Trial, sets: np.ndarray, is_random: bool, tolerance: float
) -> jax.Array:
    """`F(u,u) + F(v,v) = F(u,v) + F(v,u)`, and the same if every other example trades places.

    No shape or key changes, so that holds with dropout. Without it, no order changes `F`.
    """
    u, v = sets
    rows = np.array([[u, u], [v, v], [u, v], [v, u]]).reshape(4, -1)
    alternating = np.where(np.arange(sets.size) % 2, rows[:2], rows[1::-1])
    f, weights = trial.totals(np.vstack([rows, alternating, np.roll(rows[2], 1)]))
    gaps = [f[0] + f[1] - f[n] - f[n + 1] for n in (2, 4)]
    gaps += [] if is_random else [f[2] - f[3], f[2] - f[6]]
    return (jnp.abs(jnp.stack(gaps)) > _slack(f, weights, tolerance)).any()


def _slack(f: jax.Array, weights: jax.Array, tolerance: float) -> jax.Array:
    return (tolerance * jnp.abs(f).max(0) + 1e-6 * weights.max(0).astype(f.dtype))[None]


def _disturbed(params: PyTree) -> PyTree:
    """At the first parameters, a head of zeros or PPO's ratio of 1 makes any loss look alike."""

    def disturb(leaf: jax.Array) -> jax.Array:
        wide = widen(leaf)
        places = (jax.lax.broadcasted_iota(wide.dtype, wide.shape, a) for a in range(wide.ndim))
        wave = jnp.sin(sum((a + 1) * (place + 1) ** 2 for a, place in enumerate(places)) + 1.0)
        return jnp.where(wide == 0, 0.02 * wave, wide * (1 + 0.2 * wave)).astype(
            jnp.result_type(leaf)
        )

    return with_trained_leaves(params, list(map(disturb, trained_leaves(params))))


def refuse_findings(objective: Objective, findings: Findings) -> None:
    if findings.by_number and findings.is_sum:
        refuse(objective, SUM)
    if findings.by_place:
        refuse(objective, "changes when examples trade places between parts")
    if findings.by_number:
        refuse(objective, "changes with the number of examples")
    refuse_misjudged(objective.caller, findings.misjudged, "loss_per_microbatch")
