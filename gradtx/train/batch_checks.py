"""Refusing a loss whose mean over a batch's parts would not be its value on the whole batch."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.base import PyTree
from gradtx.base.dtypes import is_key, is_low_precision
from gradtx.base.numerics import weighted
from gradtx.data import batch_size_of
from gradtx.train.loss_structure import Dependence, dependences
from gradtx.train.objective import Inputs, Objective, Terms
from gradtx.train.trained import trained_leaves, with_trained_leaves
from gradtx.tree.programs import any_value, draws_random_numbers

_SUM = "is a sum over the examples, and not a mean"


def _refuse(objective: Objective, cause: str) -> NoReturn:
    raise ValueError(
        f"{objective.caller}: the batch is cut into parts, for microbatches, devices or the noise "
        f"scale, but the loss {cause}. So the mean over the parts is not the whole batch's loss. "
        "For a mean over tokens, pass weight_fn, with a dict of weights for a dict of terms. For "
        "any other loss, keep the batch whole, and save memory with gradtx.microbatched inside "
        "the loss. If you do mean the mean over the parts, pass loss_per_microbatch=True."
    )


def _dependences(
    objective: Objective, inputs: Inputs, part: PyTree
) -> tuple[list[Dependence], ...]:
    """Those of the loss's terms and of its auxiliary outputs, or none if nothing is known."""

    @functools.cache
    def traced(examples: int) -> Any:
        def outputs(trained: list[jax.Array], batch: PyTree) -> tuple[Terms, PyTree]:
            own = inputs._replace(params=with_trained_leaves(inputs.params, trained))
            return objective(own, batch)[::2]

        batch = jax.tree.map(lambda x: jnp.concatenate([x] * (examples // len(x))), part)
        return jax.make_jaxpr(outputs, return_shape=True)(weights, batch)

    # An axis of size 1 is traced otherwise than a longer one.
    size, weights = max(batch_size_of(objective.caller, part), 2), trained_leaves(inputs.params)
    leaves = range(len(jax.tree.leaves(part)))
    given = [Dependence(trained=True, smooth=True)] * len(weights)
    given += [Dependence(frozenset([index])) for index in leaves]
    # A loss that works in chunks may have a remainder, or no full chunk, at only one of two sizes.
    for n in (size, 2 * size, 4 * size):
        try:
            (small, (terms, _)), (large, _) = traced(n), traced(2 * n)
        except (TypeError, ValueError):  # a loss for one batch size only
            break
        if found := dependences(small, large, given, n):
            return found[: len(terms)], found[len(terms) :]
    return [], []


def read_loss(objective: Objective, inputs: Inputs, part: PyTree) -> list[str | None]:
    """Refuse what the traced loss shows, and say how each auxiliary output's parts combine."""
    terms, outputs = _dependences(objective, inputs, part)
    for term in terms if objective.must_be_mean else ():
        if cause := term.mixed or term.curved:
            _refuse(objective, cause)
        if term.degree == 1 and term.trained:
            _refuse(objective, _SUM)
        if term.degree and term.trained:
            _refuse(objective, "has a term that changes with the batch size")
        if len(term.divisors) > 1:
            _refuse(objective, "adds up means over different counts")
        if any(term.divisors) and objective.weight_fn is None:
            _refuse(objective, "divides by a count that depends on the data")
    return [
        each.statistic if each.statistic in ("max", "min") else "sum" if each.degree == 1 else None
        for each in outputs
    ]


def mixing_in(function: Callable[..., PyTree], params: PyTree, part: PyTree) -> str | None:
    """How the trace of `function(params, part)` shows an example's outputs to depend on others."""
    _, outputs = _dependences(Objective.of_outputs("microbatched", function), Inputs(params), part)
    return next((each.mixed for each in outputs if each.mixed), None)


def swapped_halves(objective: Objective, size: int) -> Callable[[Inputs, PyTree], jax.Array]:
    """A function that gives whether the loss changes as examples trade places, or is a sum.

    With `F` the weight times the loss, and `u` and `v` two sets of `size` examples, a weighted mean
    has `F(u,u) + F(v,v) = F(u,v) + F(v,u)`, and the same if every other example trades places. No
    shape or key changes, so that holds with dropout.
    """

    def errors(inputs: Inputs, batch: PyTree) -> jax.Array:
        def totals(examples: jax.Array) -> tuple[jax.Array, jax.Array]:
            part = jax.tree.map(lambda x: x[examples], batch)
            terms, weights = objective(inputs, part)[0], objective.weights(inputs, part)
            each = jnp.stack([weighted(terms[name], weights[name]) for name in weights])
            return each, jnp.stack(list(weights.values()))

        drawn = np.random.default_rng(0).permutation(batch_size_of(objective.caller, batch))
        u, v = drawn[: 2 * size].reshape(2, size)
        pairs = np.array([[u, u], [v, v], [u, v], [v, u]]).reshape(4, -1)
        pairs = np.vstack([pairs, np.where(np.arange(2 * size) % 2, pairs[:2], pairs[1::-1])])
        terms, _ = _dependences(objective, inputs, jax.tree.map(lambda x: x[pairs[2]], batch))
        if any(term.normalised and not term.gathered for term in terms):
            _refuse(objective, "normalises by a batch statistic, with no model state")
        # An example's own rounding is the same in each arrangement, and cancels.
        is_known = terms and all(term.degree is not None for term in terms)
        is_fine = is_known and not any(term.rounded for term in terms)
        least_bytes = 2 if is_fine else 4
        traced = jax.make_jaxpr(totals)(pairs[0])
        is_coarse = any_value(
            traced,
            lambda x: not is_key(x) and is_low_precision(x) and x.dtype.itemsize < least_bytes,
        )
        tolerance = 2e-2 if is_coarse else 1e-4
        f, weights = jax.lax.map(totals, pairs)
        slack = tolerance * jnp.abs(f).max(0) + 1e-6 * weights.max(0).astype(f.dtype)
        gaps = jnp.abs(jnp.stack([f[0] + f[1] - f[n] - f[n + 1] for n in (2, 4)]))
        is_sum: Any = False
        if not is_known and not draws_random_numbers(traced):
            with contextlib.suppress(TypeError, ValueError):  # a loss for one batch size only
                # Twice the weight and twice the loss, for both sets.
                halves = jax.lax.map(totals, np.array([u, v]))[0]
                is_sum = (jnp.abs(f[:2] - 4 * halves) < 0.1 * jnp.abs(f[:2]) - 1e-3).all(0).any()
        return jnp.array([(gaps.max(0) > slack).any(), is_sum])

    return errors


def refuse_errors(objective: Objective, errors: jax.Array) -> None:
    changes, is_sum = np.asarray(errors)
    if changes:
        _refuse(objective, "changes when examples trade places between parts")
    if is_sum:
        _refuse(objective, _SUM)
