"""Tracing a loss at two batch sizes, and what that says of its terms and other outputs."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from gradtx.base import PyTree, checks
from gradtx.data import batch_size_of
from gradtx.train.cutting.dependence import Dependence, Doubt
from gradtx.train.cutting.reader import Reader
from gradtx.train.objective import OTHER_SIZE, Inputs, Objective, Terms
from gradtx.train.trained import trained_leaves, with_trained_leaves
from gradtx.tree.shards import MeshAxes


class Reading(NamedTuple):
    """The dependences of a loss's terms and of its auxiliary outputs.

    There are none for a loss that runs at only one batch size, and so has no other value.

    Attributes:
        paths: Those of the outputs.
        counts: For each term's weight, the leaves of the batch that it depends on.
        traces: The two that were read. The auxiliary outputs come last in them.
        has_state: Whether the loss has a float model state, where BatchNorm's statistics go.
        values_of: `Reader.values`, for these traces in another form.
    """

    terms: Sequence[Dependence] = ()
    outputs: Sequence[Dependence] = ()
    paths: Sequence[Any] = ()
    counts: Mapping[str, frozenset[int]] = {}
    traces: Sequence[Any] = ()
    has_state: bool = False
    values_of: Any = None

    @property
    def doubts(self) -> set[Doubt]:
        return {doubt for term in self.terms for doubt in term.doubts}


def read(objective: Objective, inputs: Inputs, part: PyTree, axes: MeshAxes = ()) -> Reading:
    """Trace the loss on batches like `part`. The batch is split over the mapped `axes`."""
    trained, leaves = trained_leaves(inputs.params), jax.tree.leaves(part)

    def outputs(trained: list[jax.Array], batch: PyTree) -> tuple[Terms, PyTree, PyTree]:
        own = inputs._replace(params=with_trained_leaves(inputs.params, trained))
        terms, _, aux = objective(own, batch)
        return terms, objective.weights(own, batch), aux

    @functools.cache
    def traced(n: int) -> Any:
        batch = jax.tree.map(lambda x: jax.typeof(x).update(shape=(n, *x.shape[1:])), part)
        try:
            return jax.make_jaxpr(outputs, return_shape=True)(trained, batch)
        except OTHER_SIZE:
            return None

    def at(n: int) -> Reading:
        (small, shapes), (large, _) = traced(n), traced(2 * n)
        places = np.arange(n, dtype=np.int32)
        given = [Dependence(trained=True, smooth=True)] * len(trained) + [
            Dependence(frozenset([i]), owners=places.reshape(n, *[1] * (leaf.ndim - 1)))
            for i, leaf in enumerate(leaves)
        ]
        reader = Reader(n, axes, objective.microbatches)
        found = iter(reader.outputs(small, large, given))
        terms, weights = ({name: next(found) for name in names} for names in shapes[:2])
        return Reading(
            [_as_term(term, weights.get(name, Dependence())) for name, term in terms.items()],
            list(found),
            [path for path, _ in jax.tree.leaves_with_path(shapes[2])],
            {name: weight.data for name, weight in weights.items()},
            (small, large),
            bool(trained_leaves(inputs.model_state)),
            functools.partial(reader.values, inputs=given),
        )

    examples = batch_size_of(objective.caller, part)
    size = max(examples, 2)  # an axis of size 1 is traced otherwise than a longer one
    if not (traced(size) and traced(2 * size)):
        constants = traced(examples)[0].consts if traced(examples) else ()
        is_outside = any(checks.is_traced(x) and x.shape[:1] == (examples,) for x in constants)
        return Reading([Dependence(degree=None).doubting(Doubt.OUTSIDE)] if is_outside else [])
    reading = at(size)
    for factor in (2, 4, 16, 64, 256, 1024):
        doubts = {doubt for each in (*reading.terms, *reading.outputs) for doubt in each.doubts}
        # A loss that works in chunks may have a remainder at only one of two sizes.
        may_match = Doubt.UNROLLED in doubts and factor <= 4
        may_outgrow = Doubt.PADDED in doubts and Doubt.UNROLLED not in doubts
        if not ((may_match or may_outgrow) and traced(factor * size) and traced(2 * factor * size)):
            break
        reading = at(factor * size)
    return reading


def _as_term(term: Dependence, weight: Dependence) -> Dependence:
    """With the doubts that only the end of the loss raises."""
    if term.gathered or (term.shared and not term.data):  # it has fetched the whole batch itself
        return term._replace(degree=None, doubts=frozenset(), normalised=False)
    if term.owners is not None:
        term = term.doubting(Doubt.BY_PLACE)
    if term.degree is None:
        return term.doubting(Doubt.UNSCALED)
    is_unlike = term.data and term.trained and bool(weight.data) != any(term.divisors)
    return term.doubting(Doubt.MISWEIGHTED) if is_unlike else term
