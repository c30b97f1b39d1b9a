"""Carrying moments and step counts from one optimizer's state into another's."""

import collections
import fnmatch
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.base import checks
from gradtx.base.dtypes import is_array, widen
from gradtx.base.protocol import PyTree
from gradtx.train.global_batch import put
from gradtx.tree.paths import FlatTree, Keys

# States that mean the same under another name, Optax's or ours.
_SAME_KIND = {
    "DampenedTraceState": "TraceState",
    "LookAheadState": "TraceState",
    "ScaleByRmsWithCountState": "ScaleByRmsState",
    "ScaleByRStdDevState": "ScaleByRmsState",
    "ScaleByRStdDevWithCountState": "ScaleByRmsState",
}
_RATES = {"ConstantRateState", "ScheduledRateState"}
# Settings and reports, which stay as the new optimizer has them.
_NOT_CARRIED = {
    "hyperparams",
    "ns_coeffs",
    "last_momentum",
    "last_rate",
    "last_gain",
    "grad_norm",
    "ratios",
}
# Bookkeeping that is carried where it has a place, and is no loss where it has none.
_DISPENSABLE = {"SkipCountState", "ApplyIfFiniteState", "NarrowMomentsState", "NoiseState"}
# The second is AdaScale's place in its schedule.
_STEP_COUNTS = {"count", "base_steps"}
_WINDOWS = {"AccumulateState", "MultiStepsState"}


class _Entry(NamedTuple):
    """One array of a state. `place` says where in the chain its transform stands."""

    place: Keys
    kind: str
    field: str
    keys: Keys
    value: Any

    @property
    def name(self) -> str:
        return "/".join((self.field, *self.keys))


def _map_entries(
    function: Callable[[_Entry], Any], node: Any, place: Keys = (), after_rate: bool = False
) -> Any:
    """Replace each array of a state by what `function` makes of its entry."""
    if hasattr(node, "_fields"):
        kind = _SAME_KIND.get(type(node).__name__, type(node).__name__)
        # Momentum after the rate, as in LARS, has another sign and unit than momentum before it.
        kind += " after the rate" if kind == "TraceState" and after_rate else ""

        def mapped(field: str, value: Any) -> Any:
            is_state = isinstance(value, tuple) and type(value).__name__.endswith("State")
            if is_state or "state" in field:
                return _map_entries(function, value, (*place, field), after_rate)
            flat = FlatTree(value)
            return flat.rebuild(
                function(_Entry(place, kind, field, keys, leaf)) if is_array(leaf) else leaf
                for keys, leaf in zip(flat.keys, flat.leaves, strict=True)
            )

        return type(node)(*(mapped(*pair) for pair in zip(node._fields, node, strict=True)))
    if isinstance(node, dict):
        return {k: _map_entries(function, v, (*place, str(k)), after_rate) for k, v in node.items()}
    if isinstance(node, tuple | list):
        kinds = [
            type(each).__name__ for each in node if type(each).__name__ != "MasterWeightsState"
        ]
        # Optax's constant rate leaves no mark, but a step that ends a chain must come after it.
        late = [
            0 < i == len(kinds) - 1 or not _RATES.isdisjoint(kinds[:i]) for i in range(len(node))
        ]
        return type(node)(
            _map_entries(function, each, (*place, str(i)), late[i]) for i, each in enumerate(node)
        )
    if jax.tree.leaves(node):
        raise TypeError(
            f'adopt_state: a state has a bare {type(node).__name__} at "{"/".join(place)}". Pass '
            "what an optimizer's init or update returned. Restore a checkpoint into that first."
        )
    return node


def _entries(state: Any) -> list[_Entry]:
    found: list[_Entry] = []
    _map_entries(found.append, state)
    return [entry for entry in found if entry.field not in _NOT_CARRIED]


def _as_accumulate(old: list[_Entry]) -> Iterator[_Entry]:
    """optax.MultiSteps keeps a running mean, where `accumulate` keeps a sum and its weight."""
    calls = {entry.place: entry.value for entry in old if entry.field == "mini_step"}
    for entry in old:
        if entry.kind != "MultiStepsState":
            yield entry
            continue
        entry = entry._replace(kind="AccumulateState")
        if entry.field == "acc_grads":
            entry = entry._replace(
                field="grad_sum", value=widen(entry.value) * int(calls[entry.place])
            )
        if entry.field == "mini_step":
            yield entry._replace(field="total_weight")
        yield entry


def _match_moments(new: list[_Entry], old: list[_Entry]) -> list[tuple[_Entry, _Entry]]:
    """Each new entry that has an old one of its kind, field and parameter, with that one."""
    groups: dict[Any, tuple[list[_Entry], ...]] = collections.defaultdict(lambda: ([], []))
    for side, entries in enumerate((new, old)):
        for entry in entries:
            groups[entry.kind, entry.name][side].append(entry)
    pairs: list[tuple[_Entry, _Entry]] = []
    for (kind, name), (takers, givers) in groups.items():
        if takers and givers:
            checks.require(
                len(takers) == len(givers) == 1
                or [entry.place for entry in takers] == [entry.place for entry in givers],
                f'the match is ambiguous: "{name}" of {kind} occurs {len(givers)} times in the '
                f"old state and {len(takers)} in the new. Adopt each part of the chain by itself.",
            )
            pairs += zip(takers, givers, strict=True)
    for taker, giver in pairs:
        checks.require(
            jnp.shape(taker.value) == jnp.shape(giver.value),
            f'"{taker.name}" had shape {jnp.shape(giver.value)} and now has '
            f"{jnp.shape(taker.value)}. To start it afresh, name it in drop.",
        )
    return pairs


def _check_nothing_is_lost(old: list[_Entry], pairs: list[tuple[_Entry, _Entry]]) -> None:
    carried = {id(giver) for _, giver in pairs}
    between_windows = {e.place for e in old if e.field == "mini_step" and int(e.value) == 0}
    for entry in old:
        checks.require(
            id(entry) in carried
            or entry.kind in _DISPENSABLE
            or (entry.kind, entry.field) == ("CountExamplesState", "excess")
            or (entry.kind in _WINDOWS and entry.place in between_windows),
            f'"{entry.name}" of {entry.kind} has no place in the new state and would be lost. '
            f'If that is meant, pass drop="{entry.field}".',
        )


def _counts(
    new: list[_Entry], old: list[_Entry], pairs: list[tuple[_Entry, _Entry]], step: int | None
) -> Iterator[tuple[_Entry, int]]:
    """Each new count that continues an old one, with its value."""
    old_counts = {entry.place: int(entry.value) for entry in old if entry.field == "count"}
    old_moments, new_moments = (
        {e.place for e in side if e.field != "count"} for side in (old, new)
    )
    schedules = {place: n for place, n in old_counts.items() if place not in old_moments}
    carried = {id(taker) for taker, _ in pairs}
    for entry in (e for e in new if e.field in _STEP_COUNTS and id(e) not in carried):
        if entry.field == "count" and entry.place in new_moments:
            # A bias correction counts the steps that its own moments have seen.
            sources = {giver.place for taker, giver in pairs if taker.place == entry.place}
            if not sources:
                continue
            values = {old_counts[place] for place in sources if place in old_counts}
        else:
            values = set(schedules.values()) if step is None else {step}
            if len(values) > 1 and entry.place in schedules:
                values = {schedules[entry.place]}
        values = values or (set(old_counts.values()) if step is None else {step})
        if len(values) != 1 and step is not None:
            values = {step}
        checks.require(
            len(values) == 1,
            f"the step count for {entry.kind} is ambiguous: the old state has "
            f"{sorted(values) or 'none'}. Pass the number of steps taken as step=.",
        )
        yield entry, values.pop()


def _like(template: Any, value: Any) -> jax.Array:
    """A copy of `value` with the dtype and sharding of `template`."""
    copy = jnp.array(value, jnp.result_type(template))
    if isinstance(template, jax.Array) and template.committed:
        return put(copy, template.sharding)
    return jnp.asarray(np.asarray(copy)) if copy.committed else copy


@checks.names_errors
def adopt_state(
    new_state: PyTree,
    old_state: PyTree,
    *,
    drop: str | Collection[str] = (),
    step: int | None = None,
    examples: int | None = None,
) -> PyTree:
    """`new_state`, with the moments and step counts of `old_state`.

    Use it after editing a chain, or to move a running job from Optax. A moment goes to the
    transform of its kind that has the same parameter. Schedules continue from the old step. What
    has no old counterpart stays fresh. It refuses to guess, and to lose a moment unasked.

    Args:
        new_state: What the new optimizer's `init` returned.
        old_state: The old optimizer's state, gradtx's or Optax's.
        drop: Old moments to leave behind: field names, such as "nu", or globs on the field and
            the parameter's path, such as "*/head/*".
        step: Where schedules continue. It is needed if the old state counts no steps.
        examples: Where `count_examples` continues. It is needed if the old state has no such count.

    Examples:
        >>> old_tx = optax.adam(0.1)
        >>> _, old_state = old_tx.update(1.0, old_tx.init(0.0))
        >>> tx = gradtx.chain(gradtx.clip(1.0), gradtx.adam(gradtx.linear_schedule(1.0, 0.0, 4)))
        >>> _, state = tx.update(1.0, gradtx.adopt_state(tx.init(0.0), old_state))
        >>> float(gradtx.metrics(state)["learning_rate"])
        0.75
    """
    globs = [drop] if isinstance(drop, str) else list(drop)
    step = None if step is None else checks.count("step", step, 0)
    new, old = _entries(new_state), _entries(old_state)
    if any(entry.kind == "AccumulateState" for entry in new):
        old = list(_as_accumulate(old))
    kept = [entry for entry in old if entry.field != "count"]
    for glob in globs:
        dropped = {id(e) for e in old if e.field == glob or fnmatch.fnmatchcase(e.name, glob)}
        checks.require(dropped, f'drop="{glob}" matches nothing in the old state.')
        kept = [entry for entry in kept if id(entry) not in dropped]
    pairs = _match_moments([entry for entry in new if entry.field != "count"], kept)
    _check_nothing_is_lost(kept, pairs)
    values = {taker[:4]: giver.value for taker, giver in pairs}
    values |= {entry[:4]: count for entry, count in _counts(new, old, pairs, step)}
    for entry in (e for e in new if (e.kind, e.field) == ("CountExamplesState", "examples")):
        if examples is not None:
            values[entry[:4]] = float(checks.count("examples", examples, 0))
        checks.require(
            entry[:4] in values,
            "the old state counts no examples, so count_examples would start again. "
            "Pass the rows or tokens seen so far as examples=.",
        )
    return _map_entries(
        lambda entry: _like(entry.value, values[entry[:4]]) if entry[:4] in values else entry.value,
        new_state,
    )
