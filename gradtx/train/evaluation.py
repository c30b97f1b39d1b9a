"""An evaluation over batches of any sizes, with the result of one batch of all their examples.

It is the training step's split with the batches as its microbatches. Each batch runs the loop's
body, the host joins the results, and the tail runs at the end, traced at the total size. That size
is known last, so the loop's body may use nothing that depends on it.

Batches of different sequence lengths have no joint trace. Each length gets its own, and they must
agree on the tail, apart from the counts of elements that a mean divides by. Those are added up.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.base import PyTree
from gradtx.base.dtypes import is_trainable
from gradtx.data import batch_size_of
from gradtx.jaxprs.comparison import Comparison, Sizes
from gradtx.jaxprs.graph import ancestors
from gradtx.jaxprs.interpreter import run_graph, traced
from gradtx.jaxprs.joins import Join, in_64_bits, joined_on_host
from gradtx.jaxprs.split import Prepared, Split, Unsplittable
from gradtx.jaxprs.zones import Knowledge
from gradtx.train.averaged import kinds_of_outputs
from gradtx.train.gradient import explaining
from gradtx.train.objective import Inputs, Objective, total
from gradtx.train.tracing import Traces, with_gathers
from gradtx.tree.shards import with_auto_axes

_CALLER = "data_parallel"
_LENGTHS_DIFFER = (
    "the batches' sequence lengths differ, and a result's shape or formula depends on the length"
)
_PAD_THEM = "Pad them to one length, or sum over all axes before you divide."


@dataclasses.dataclass(eq=False)
class _Length:
    """The traces for one shape of example.

    An array's name is its position in the trace for `sample` examples. Compiled programs know
    arrays and lengths only by such numbers, since JAX's caches would keep any object alive.
    """

    traces: Traces
    sample: int
    number: int

    def split(self, whole: int, part: int) -> tuple[Split, list[int]]:
        """The stages, and the names of their crossings."""
        sample = self.sample if whole != self.sample else 2 * self.sample
        large, small = (self.traces.at_other_size(size) for size in (whole, sample))
        comparison = Comparison(large, small, Sizes(whole, sample, part, part, is_final=False))
        zones = self.traces.zones(comparison, Knowledge.POSITION, varied=())
        split = Split(zones, functools.partial(self.traces.at_other_size, part))
        values = [each.value for each in split.crossings]
        named = values if whole == self.sample else [comparison.values[x] for x in values]
        return split, list(map(self.traces.at(self.sample).values.index, named))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Measured:
    """One batch's arrays, each with its name and the way to join it."""

    arrays: list[Any]
    weights: Any
    length: int = dataclasses.field(metadata={"static": True})
    joins: tuple[tuple[int, Join], ...] = dataclasses.field(metadata={"static": True})


class Evaluation:
    """`eval_fn`, or else the loss, over any batches. It keeps its compiled programs."""

    def __init__(
        self, objective: Objective, eval_fn: Callable[..., PyTree] | None, per_batch: bool
    ) -> None:
        self._objective, self._is_loss, self._per_batch = objective, eval_fn is None, per_batch
        self._function = functools.partial(objective.call, eval_fn or objective.loss_fn)
        self._lengths: dict[Hashable, _Length] = {}
        self._measure = self._jitted(self._measured, static_argnums=0)
        self._finish = self._jitted(self._finished, static_argnums=0)

    def _jitted(self, function: Callable[..., PyTree], **options: Any) -> Any:
        def run(setting: Hashable, *args: PyTree) -> PyTree:
            def whole(*args: PyTree) -> PyTree:
                return jax.lax.with_sharding_constraint(function(setting, *args), jax.P())

            assert self._objective.mesh
            return with_auto_axes(whole, self._objective.mesh, jax.P())(*args)

        return jax.jit(run, **options)

    def __call__(self, inputs: Inputs, batches: Iterable[PyTree]) -> PyTree:
        """What one batch of all the examples would give, as NumPy values."""
        batches = iter(batches)
        if not (first := list(itertools.islice(batches, 2))):
            raise ValueError(
                "data_parallel: evaluate got no examples. "
                "An iterator such as minibatches is used up after one pass: make a new one."
            )
        found: list[_Measured] = []
        sizes: dict[int, int] = {}
        with explaining(_CALLER, "per_batch", "batch"):
            for batch in itertools.chain(first, batches):
                start = np.uint32(sum(sizes.values()))
                found.append(own := self._measure(len(first) == 1, inputs, batch, start))
                sizes[own.length] = sizes.get(own.length, 0) + batch_size_of(_CALLER, batch)
                # One result stays in flight, so the devices work while the next batch loads.
                found[-2:-1] = jax.device_get(found[-2:-1])
            found[-1] = jax.device_get(found[-1])
            if found[0].weights is not None:
                leaves = _mean_of_batches(found)
            else:
                leaves = self._from_totals(inputs, found, tuple(sizes.items()))
        return [*self._lengths.values()][found[0].length].traces.structure.unflatten(leaves)

    def _measured(self, is_alone: bool, inputs: Inputs, batch: PyTree, start: Any) -> _Measured:
        # Inside a program, a batch that does not divide can still be spread over the devices.
        batch = jax.lax.with_sharding_constraint(batch, jax.P(self._objective.axes))
        size, leaves = batch_size_of(_CALLER, batch), jax.tree.leaves(batch)
        outline = jax.tree.structure((inputs, batch)), *map(jax.typeof, jax.tree.leaves(inputs))
        outline += tuple((leaf.shape[1:], leaf.dtype) for leaf in leaves)
        if outline not in self._lengths:
            traces = Traces(self._objective, self._function, inputs, batch, is_split=True)
            self._lengths[outline] = _Length(traces, max(size, 2), len(self._lengths))
        length = self._lengths[outline]
        length.traces.at(size)  # so that an error in the function is raised as it is
        if is_alone or self._per_batch or self._needs_its_batch(length):
            return self._by_itself(length, is_alone, inputs, batch)
        split, names = length.split(2 * length.sample, size)

        def part(inputs: Inputs, data: Any) -> list[Any]:
            given = dict(zip(split.graph.inputs[-len(leaves) :], data[0], strict=True))
            rows = Prepared([], [given[each.value] for each in split.rows])
            return split.part(range(len(names)), jax.tree.leaves(inputs), rows, data[1])[0]

        arrays = with_gathers(self._objective, part)(inputs, (leaves, start))
        joins = tuple(zip(names, (each.join for each in split.crossings), strict=True))
        return _Measured(arrays, None, length.number, joins)

    def _needs_its_batch(self, length: _Length) -> bool:
        """Whether this is a training loss that compares all pairs, and so is for one batch."""
        if not self._is_loss:
            return False
        split, _ = length.split(2 * length.sample, length.sample)
        outputs = length.traces.structure.unflatten(split.graph.outputs)
        twins = split.zones.comparison.values
        loss = jax.tree.leaves(outputs[0] if self._objective.has_aux else outputs)
        shapes = ((x.shape, twins[x].shape) for x in ancestors(loss) if x in twins)
        return any(np.count_nonzero(np.subtract(*pair)) > 1 for pair in shapes)

    def _by_itself(self, length: _Length, is_alone: bool, inputs: Inputs, batch: Any) -> _Measured:
        size, traces = batch_size_of(_CALLER, batch), length.traces
        graph = traces.at(size)
        run = with_gathers(self._objective, lambda *given: run_graph(graph, jax.tree.leaves(given)))
        weights: list[Any]
        if is_alone:
            joins, weights = [Join("first")] * len(graph.outputs), [1.0] * len(graph.outputs)
        else:
            joins = [Join(kind, 0, size) for kind, _ in kinds_of_outputs(traces, size)]
            terms = self._objective.weights(inputs, batch)
            paths = jax.tree.leaves_with_path(traces.structure.unflatten(graph.outputs))
            # A result under a term's name has that term's weight.
            names = (getattr(path[-1], "key", "") if path else "" for path, _ in paths)
            weights = [terms.get(name, total(terms)) for name in names]
        return _Measured(
            run(inputs, batch), jnp.array(weights), length.number, tuple(enumerate(joins))
        )

    def _from_totals(self, inputs: Inputs, found: Sequence[_Measured], sizes: Any) -> list[Any]:
        ends = self._finish.eval_shape(sizes, inputs, None)
        parts: list[list[tuple[Join, Any]]] = [[] for _ in ends.names[0]]
        names = dict(zip((length for length, _ in sizes), ends.names, strict=True))
        for each in found:
            own = {name: (join, x) for (name, join), x in zip(each.joins, each.arrays, strict=True)}
            if not own.keys() >= set(names[each.length]):
                raise Unsplittable(
                    "the function to evaluate runs different operations on batches of different "
                    "sizes"
                )
            for collected, name in zip(parts, names[each.length], strict=True):
                collected.append(own[name])
        totals = list(map(joined_on_host, parts))
        narrowed = [x.astype(each[0][1].dtype) for x, each in zip(totals, parts, strict=True)]
        for wide, narrow, is_read in zip(totals, narrowed, ends.is_read, strict=True):
            if is_read and not is_trainable(narrow) and np.any(wide != narrow):
                raise OverflowError(
                    f"data_parallel: a count over all of evaluate's batches does not fit "
                    f"{narrow.dtype}, and a result is computed from it. Count in floats."
                )
        outputs = jax.device_get(self._finish(sizes, inputs, narrowed).outputs)
        pairs = zip(outputs, ends.totals, strict=True)
        return [in_64_bits(x if index is None else totals[index]) for x, index in pairs]

    def _finished(self, sizes: Any, inputs: Inputs, totals: list[Any] | None) -> "_Ends":
        """The tail for these lengths and numbers of examples. With no totals, only its outline."""
        whole, arrays = sum(size for _, size in sizes), jax.tree.leaves(inputs)
        lengths = [[*self._lengths.values()][number] for number, _ in sizes]
        tails = [_Tail(*length.split(whole, length.sample)) for length in lengths]
        if len(tails) > 1 and len({tail.text(arrays) for tail in tails}) > 1:
            raise Unsplittable(_LENGTHS_DIFFER, _PAD_THEM)
        counts = np.dot([size for _, size in sizes], [[*x.counts.values()] for x in tails])
        split = tails[0].split
        values = [each.value for each in split.crossings]
        return _Ends(
            outputs=None if totals is None else tails[0](arrays, totals, counts),
            names=tuple(tuple(tail.names) for tail in tails),
            totals=tuple(values.index(x) if x in values else None for x in split.graph.outputs),
            is_read=tuple(len(split.graph.descendants([x])) > 1 for x in values),
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Ends:
    """The tail's outputs, and what the host must know of it.

    Attributes:
        names: For each length, the names of the totals that it takes.
        totals: For each output, the total that it is, if any. That one keeps its 64 bits.
        is_read: For each total, whether anything is computed from it.
    """

    outputs: Any
    names: tuple[tuple[int, ...], ...] = dataclasses.field(metadata={"static": True})
    totals: tuple[int | None, ...] = dataclasses.field(metadata={"static": True})
    is_read: tuple[bool, ...] = dataclasses.field(metadata={"static": True})


class _Tail:
    """A tail as a function of its totals and of its counts of elements."""

    def __init__(self, split: Split, names: list[int]) -> None:
        self.split, self.names = split, names
        each = ((x, split.zones.comparison.count_per_example(x)) for x in split.tail.constants)
        self.counts = {value: count for value, count in each if count is not None}

    def __call__(self, arrays: list[Any], totals: list[Any], counts: Iterable[Any]) -> list[Any]:
        numbers = {
            value: jnp.asarray(
                count if is_trainable(value.aval) else round(count), value.aval.dtype
            )
            for value, count in zip(self.counts, counts, strict=True)
        }
        return self.split.finish(self.split.tail, arrays, totals, constants=numbers)

    def text(self, arrays: list[Any]) -> Hashable:
        totals = self.split.total_types()
        graph, _ = traced(functools.partial(self, counts=[1] * len(self.counts)), arrays, totals)
        constants = (x.constant for x in graph.values if isinstance(x.constant, np.ndarray))
        return str(graph.program), *(x.tobytes() for x in constants)


def _mean_of_batches(found: Sequence[_Measured]) -> list[Any]:
    def outline(each: _Measured) -> list[Any]:
        pairs = zip(each.joins, each.arrays, strict=True)
        return [(join.kind, x.shape[join.kind == "rows" :]) for (_, join), x in pairs]

    if any(outline(each) != outline(found[0]) for each in found):
        raise ValueError(f"data_parallel: in evaluate, {_LENGTHS_DIFFER}. {_PAD_THEM}")
    leaves = []
    for index, (_, join) in enumerate(found[0].joins):
        parts = [(each.joins[index][1], each.arrays[index]) for each in found]
        if join.kind == "mean":
            weights = np.array([each.weights[index] for each in found], float)
            shares = zip(weights / (weights.sum() or np.nan), parts, strict=True)
            parts = [(Join("sum"), w * in_64_bits(x)) for w, (_, x) in shares if w]
        leaves.append(in_64_bits(joined_on_host(parts)))
    return leaves
