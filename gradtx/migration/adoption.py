"""Carrying moments and step counts from one optimizer's state into another's."""

import collections
import fnmatch
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from gradtx.base import PyTree, checks
from gradtx.base.dtypes import is_array, is_trainable, widen
from gradtx.combinators.accumulation import AccumulateState
from gradtx.engine.declarations import MOMENTS, NESTED, Role, declaration_of, instances
from gradtx.engine.storage import MomentTree, elements
from gradtx.migration.conversion import master_like, moment_like
from gradtx.migration.new_elements import grown_like, has_grown
from gradtx.migration.optax_states import (
    INJECTED,
    as_accumulate,
    as_factored,
    foreign_declaration,
    without_scheduled_values,
)
from gradtx.optimizers.sgd import MOMENTUM
from gradtx.precision.averaging import restarted_at
from gradtx.precision.master_weights import MASTER_WEIGHTS, MasterWeightsState
from gradtx.sharding.hosts import put
from gradtx.train.state import TrainState
from gradtx.tree import FlatTree, Keys
from gradtx.tree.paths import require_alike, unbox


class _Entry(NamedTuple):
    """One array of a state. `place` says where in the chain its transform stands."""

    place: Keys
    name: str
    field: str
    kind: str
    role: Role
    value: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return jnp.shape(elements(self.value))

    @property
    def is_count(self) -> bool:
        """AdaScale's place in its schedule is no whole number, and is matched like a moment."""
        return self.role in ("count", "step") and not is_trainable(self.value)


_Pairs = list[tuple[_Entry, _Entry]]


def _map_entries(
    function: Callable[[_Entry], Any], node: Any, place: Keys = (), after_rate: bool = False
) -> Any:
    """Replace each array of a state by what `function` makes of its entry."""
    if hasattr(node, "_fields"):
        kind, roles, *_ = declaration_of(node) or foreign_declaration(node)
        # Momentum after the learning rate, as in LARS, has another sign and unit than before it.
        kind += " after the learning rate" if kind == MOMENTUM and after_rate else ""
        if kind == INJECTED:  # one algorithm's learning rate does not suit another
            inner = {e.kind for e in _entries(node.inner_state) if e.role in MOMENTS}
            kind += f"({', '.join(sorted(inner - {MASTER_WEIGHTS}))})"

        def mapped(field: str, value: Any) -> Any:
            if roles[field] in NESTED:
                return _map_entries(function, value, (*place, field), after_rate)
            flat = MomentTree(value)
            return flat.replace(
                {
                    keys: function(
                        _Entry(place, "/".join((field, *keys)), field, kind, roles[field], x)
                    )
                    for keys, x in flat.moments().items()
                    if is_array(elements(x))
                }
            )

        return type(node)(*map(mapped, node._fields, node))
    if isinstance(node, dict):
        return {k: _map_entries(function, v, (*place, str(k)), after_rate) for k, v in node.items()}
    if isinstance(node, tuple | list):
        last = sum(not isinstance(each, MasterWeightsState) for each in node) - 1
        rates = [(d := declaration_of(each)) and d.fields("learning_rate") for each in node]
        # A constant scale leaves no mark, but a step that ends a chain must come after it.
        return type(node)(
            _map_entries(function, each, (*place, str(i)), 0 < i == last or any(rates[:i]))
            for i, each in enumerate(node)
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
    return [entry for entry in found if entry.role not in ("learning_rate", "report", "setting")]


def _converted(old: Any, new: Any, kind: type, convert: Callable[[Any], Any]) -> Any:
    """`old` with its states of one of Optax's classes converted, unless `new` has those too."""
    while not instances(new, kind) and instances(old, kind):
        old = jax.tree.map(
            lambda node: convert(node) if isinstance(node, kind) else node,
            old,
            is_leaf=lambda node: isinstance(node, kind),
        )
    return old


def _are_in_like_places(takers: list[_Entry], givers: list[_Entry]) -> bool:
    """Whether the entries pair up in order: by their places, or by their groups' labels alone."""

    def labels(entries: list[_Entry]) -> list[Keys]:
        return [tuple(key for key in entry.place if not key.isdigit()) for entry in entries]

    return (
        len(takers) == len(givers) == 1
        or [entry.place for entry in takers] == [entry.place for entry in givers]
        or (labels(takers) == labels(givers) and len(set(labels(takers))) == len(takers))
    )


def _match_moments(new: list[_Entry], old: list[_Entry]) -> _Pairs:
    """Each new entry that has an old one of its kind, field and parameter, with that one."""
    groups: dict[Any, tuple[list[_Entry], ...]] = collections.defaultdict(lambda: ([], []))
    for side, entries in enumerate((new, old)):
        for entry in entries:
            groups[entry.kind, entry.name][side].append(entry)
    pairs: _Pairs = []
    for (kind, name), (takers, givers) in groups.items():
        if takers and givers:
            checks.require(
                _are_in_like_places(takers, givers),
                f'the match is ambiguous: "{name}" of {kind} occurs {len(givers)} times in the '
                f"old state and {len(takers)} in the new. Adopt each part of the chain by itself.",
            )
            pairs += zip(takers, givers, strict=True)
    for taker, giver in pairs:
        shape, was = taker.shape, giver.shape
        # Optax drops the axis along which a factor has size 1.
        fitting = [shape] + [shape[:a] + shape[a + 1 :] for a, n in enumerate(shape) if n == 1]
        checks.require(
            was in fitting or (taker.role in MOMENTS and has_grown(was, shape)),
            f'"{taker.name}" had shape {was} and now has {shape}. '
            "To start it afresh, name it in drop.",
        )
    return pairs


def _check_nothing_is_lost(old_state: Any, old: list[_Entry], pairs: _Pairs) -> None:
    carried = {id(giver) for _, giver in pairs}
    windows = instances(old_state, AccumulateState | optax.MultiStepsState)
    finished = {place for place, window in windows.items() if int(unbox(window.mini_step)) == 0}
    for entry in old:
        checks.require(
            id(entry) in carried or entry.role == "statistic" or entry.place in finished,
            f'"{entry.name}" of {entry.kind} has no place in the new state and would be lost. '
            f'If that is meant, pass drop="{entry.field}".',
        )


def _counts(
    new: list[_Entry], old: list[_Entry], pairs: _Pairs, step: int | None
) -> Iterator[tuple[_Entry, int]]:
    """Each new count that continues an old one, with its value."""
    counts = {entry.place: int(entry.value) for entry in old if entry.is_count}
    schedules = {e.place: counts[e.place] for e in old if e.is_count and e.role == "step"}
    carried = {id(taker) for taker, _ in pairs}
    for entry in (e for e in new if e.role in ("count", "step") and id(e) not in carried):
        if entry.role == "count":
            # A bias correction counts the steps that its own moments have seen.
            sources = {giver.place for taker, giver in pairs if taker.place == entry.place}
            if not sources:
                continue
            values = {counts[place] for place in sources if place in counts}
        else:
            values = set(schedules.values()) if step is None else {step}
            if len(values) > 1 and entry.place in schedules:
                values = {schedules[entry.place]}
        if len(values) != 1:
            values = (values or set(counts.values())) if step is None else {step}
        checks.require(
            len(values) == 1,
            f"the step count for {entry.kind} is ambiguous: the old state has "
            f"{sorted(values) or 'none'}. Pass the number of steps taken as step=.",
        )
        yield entry, values.pop()


def _carried(entry: _Entry, value: Any) -> Any:
    convert = master_like if entry.kind == MASTER_WEIGHTS else moment_like
    if has_grown(jnp.shape(elements(value)), entry.shape):
        return grown_like(entry.value, value, convert, is_square=entry.role == "square")
    return convert(entry.value, value)


def _with_run_of(new: TrainState, old: TrainState) -> TrainState:
    """`new`, with all of `old` but the optimizer's state."""
    params, masters, fresh = FlatTree(old.params), FlatTree(old.master), FlatTree(new.master)
    wanted = FlatTree(new.params).arrays()
    require_alike({"the old run": params.arrays(), "the new": wanted}, "Adopt only opt_state.")
    checks.require(
        all(params.get(keys).dtype == leaf.dtype for keys, leaf in wanted.items()),
        "the runs' parameters differ in dtypes. Adopt only opt_state.",
    )

    def replicated(leaf: Any) -> jax.Array:
        return put(jnp.copy(leaf), new.step.sharding)

    def master(keys: Keys, template: jax.Array) -> jax.Array:
        # A parameter that was frozen until now is its own master weight.
        param, own = params.get(keys), masters.get(keys)
        return master_like(template, widen(param) if own is None else own, param)

    rest = jax.tree.map(replicated, old._replace(params=None, opt_state=None, master=None))
    return rest._replace(
        params=jax.tree.map(moment_like, new.params, old.params),
        opt_state=new.opt_state,
        master=fresh.replace({keys: master(keys, x) for keys, x in fresh.arrays().items()}),
    )


@checks.checked
def adopt_state(
    new_state: PyTree,
    old_state: PyTree,
    *,
    drop: str | Collection[str] = (),
    step: checks.Whole | None = None,
    examples: checks.Whole | None = None,
) -> PyTree:
    """`new_state`, with the moments and step counts of `old_state`.

    Use it after editing a chain, to move a running job from Optax, or to move one between 32, 16
    and 8 bits. A moment goes to the transform of its kind that has the same parameter. Schedules
    continue from the old step, and `optax.inject_hyperparams` keeps its values. A leaf may have
    gained rows at the end of one axis. It raises an error if a match is ambiguous, or if a moment
    that is not in `drop` would be lost.

    Args:
        new_state: What the new optimizer's `init` returned for the current parameters.
        old_state: The old optimizer's state, gradtx's or Optax's. If both are states of
            `data_parallel`, the parameters, master weights and all else are carried too.
        drop: Old moments to leave behind: field names, such as `"nu"`, or globs on the field and
            the parameter's path, such as `"*/head/*"`.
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
    if isinstance(new_state, TrainState) and isinstance(old_state, TrainState):
        run = _with_run_of(new_state, old_state)
        given = restarted_at(run.opt_state, run.params), old_state.opt_state
        return run._replace(opt_state=adopt_state(*given, drop=drop, step=step, examples=examples))
    globs = [drop] if isinstance(drop, str) else list(drop)
    if instances(new_state, AccumulateState):
        old_state = _converted(old_state, new_state, optax.MultiStepsState, as_accumulate)
    old_state = _converted(old_state, new_state, optax.FactoredState, as_factored)
    new, old = _entries(new_state), _entries(without_scheduled_values(old_state))
    kept = [entry for entry in old if not entry.is_count]
    for glob in globs:
        dropped = {id(e) for e in old if e.field == glob or fnmatch.fnmatchcase(e.name, glob)}
        checks.require(dropped, f'drop="{glob}" matches nothing in the old state.')
        kept = [entry for entry in kept if id(entry) not in dropped]
    pairs = _match_moments([entry for entry in new if not entry.is_count], kept)
    _check_nothing_is_lost(old_state, kept, pairs)
    values = {taker[:2]: giver.value for taker, giver in pairs}
    values |= {entry[:2]: count for entry, count in _counts(new, old, pairs, step)}
    for entry in (e for e in new if e.role == "examples"):
        if examples is not None:
            values[entry[:2]] = float(examples)
        checks.require(
            entry[:2] in values,
            "the old state counts no examples, so count_examples would start again. "
            "Pass the examples or tokens seen so far as examples=.",
        )
    return _map_entries(
        lambda entry: _carried(entry, values[entry[:2]]) if entry[:2] in values else entry.value,
        new_state,
    )
