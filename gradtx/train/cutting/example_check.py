"""Trying a loss on real examples, for what its trace cannot show."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.base import PyTree
from gradtx.base.dtypes import is_key, is_low_precision, is_trainable
from gradtx.base.numerics import weighted
from gradtx.data import batch_size_of
from gradtx.train.cutting.trace_check import SUM, Reading, doubts_of, read, refuse
from gradtx.train.objective import Inputs, Objective
from gradtx.train.replay import Replay
from gradtx.tree.programs import any_value


class Findings(NamedTuple):
    """Whether the loss changes as examples trade places, or with their number, and `misjudged`."""

    by_place: jax.Array
    by_number: jax.Array
    is_sum: jax.Array
    misjudged: jax.Array


def try_examples(objective: Objective, size: int, inputs: Inputs, batch: PyTree) -> Findings:
    """Try the loss on two sets of `size` examples, `u` and `v`.

    With `F` the weight times the loss, a weighted mean has `F(u,u) + F(v,v) = F(u,v) + F(v,u)`, and
    the same if every other example trades places. No shape or key changes, so that holds with
    dropout. Where the trace leaves a doubt, `F(u,v) = F(u) + F(v)` is tried too.
    """
    drawn = np.random.default_rng(0).permutation(batch_size_of(objective.caller, batch))
    u, v = sets = drawn[: 2 * size].reshape(2, size)
    pairs = np.array([[u, u], [v, v], [u, v], [v, u]]).reshape(4, -1)
    pairs = np.vstack([pairs, np.where(np.arange(2 * size) % 2, pairs[:2], pairs[1::-1])])
    part = _taken(batch, pairs[2])
    reading = read(objective, inputs, part)
    if any(term.normalised and not term.gathered for term in reading.terms):
        refuse(objective, "normalises by a batch statistic, with no model state")

    def totals(objective: Objective, examples: jax.Array) -> tuple[jax.Array, jax.Array]:
        part = _taken(batch, examples)
        terms, weights = objective(inputs, part)[0], objective.weights(inputs, part)
        each = jnp.stack([weighted(terms[name], weights[name]) for name in weights])
        return each, jnp.stack(list(weights.values()))

    # An example's own rounding is the same in each arrangement, and cancels.
    is_fine = reading.terms and not any(x.degree is None or x.rounded for x in reading.terms)
    traced = jax.make_jaxpr(functools.partial(totals, objective))(pairs[0])
    f, weights = jax.lax.map(functools.partial(totals, objective), pairs)

    def slack(f: jax.Array, least_bytes: int) -> jax.Array:
        is_coarse = any_value(
            traced,
            lambda x: not is_key(x) and is_low_precision(x) and x.dtype.itemsize < least_bytes,
        )
        tolerance = 2e-2 if is_coarse else 1e-4
        return tolerance * jnp.abs(f).max(0) + 1e-6 * weights.max(0).astype(f.dtype)

    gaps = jnp.abs(jnp.stack([f[0] + f[1] - f[n] - f[n + 1] for n in (2, 4)]))
    by_place = (gaps.max(0) > slack(f, 2 if is_fine else 4)).any()
    by_number = is_sum = jnp.array(False)
    steady = objective.with_loss(Replay(fix_random_bits=True).of_loss(objective.loss_fn))
    if any(map(doubts_of, reading.terms)) and _runs_on(objective, inputs, _taken(batch, u)):
        halves = jax.lax.map(functools.partial(totals, steady), sets)[0]
        # As devices cut a batch, and as microbatches do.
        whole = jax.lax.map(
            functools.partial(totals, steady), np.array([sets.ravel(), sets.T.ravel()])
        )[0]
        limit = slack(jnp.vstack([whole, halves]), 4)[None]
        by_number = (jnp.abs(whole - halves.sum(0, keepdims=True)) > limit).any()
        is_sum = (jnp.abs(whole - 2 * halves.sum(0, keepdims=True)) < limit).any()
    return Findings(by_place, by_number, is_sum, misjudged(steady, inputs, part, reading))


def misjudged(objective: Objective, inputs: Inputs, part: PyTree, reading: Reading) -> jax.Array:
    """Whether an output that a loop hides is a sum or an extreme, against its dtype's rule."""
    size = batch_size_of(objective.caller, part) // 2
    sets = np.arange(2 * size).reshape(size, 2).T
    if not (any(reading.hidden) and size and _runs_on(objective, inputs, _taken(part, sets[0]))):
        return jnp.array(False)

    def outputs(examples: np.ndarray | jax.Array) -> list[jax.Array]:
        return list(map(jnp.asarray, jax.tree.leaves(objective(inputs, _taken(part, examples))[2])))

    each = zip(outputs(sets.T.ravel()), jax.lax.map(outputs, sets), reading.hidden, strict=True)
    found = [
        _is_misjudged(x, *two) for x, two, hidden in each if hidden and x.shape == two.shape[1:]
    ]
    return jnp.array(found, bool).any()


def _is_misjudged(whole: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
    if not is_trainable(whole):
        return jnp.any((whole != a + b) & (a != b) & ((whole == a) | (whole == b)))
    rounding = 8 * jnp.finfo(whole.dtype).eps * jnp.abs(whole)
    low, high = jnp.minimum(a, b), jnp.maximum(a, b)

    def is_near(value: jax.Array) -> jax.Array:
        return jnp.abs(whole - value) <= rounding

    is_sum = is_near(a + b).all() & ~is_near(jnp.clip(whole, low, high)).all()
    return is_sum | (
        (is_near(low).all() | is_near(high).all()) & (high - low > 64 * rounding).any()
    )


def _taken(batch: PyTree, examples: np.ndarray | jax.Array) -> PyTree:
    return jax.tree.map(lambda x: x[examples], batch)


def _runs_on(objective: Objective, inputs: Inputs, part: PyTree) -> bool:
    """A loss that works in chunks may not run on half as many examples."""
    try:
        jax.eval_shape(lambda: objective(inputs, part))
    except (TypeError, ValueError, AssertionError):
        return False
    return True


def refuse_findings(objective: Objective, findings: Findings) -> None:
    if findings.by_place:
        refuse(objective, "changes when examples trade places between parts")
    if findings.by_number:
        refuse(objective, SUM if findings.is_sum else "changes with the number of examples")
    if findings.misjudged:
        refuse_outputs(objective.caller)


def refuse_outputs(caller: str) -> None:
    raise ValueError(
        f"{caller}: an output is a sum, a maximum or a minimum over the examples, but a Python "
        "loop or a while loop over them hides which, so the parts' values cannot be combined. "
        "Loop with lax.scan, lax.map or vmap, or return a mean."
    )
