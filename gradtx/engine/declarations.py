"""States that declare what their fields are, and finding them inside an optimizer's state."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, NamedTuple, get_args

import jax

from gradtx.base import PyTree, checks
from gradtx.tree.paths import Keys, keys_of

type Role = Literal[
    "moment", "square", "block", "count", "step", "examples", "progress", "statistic",
    "learning_rate", "report", "setting", "inner", "group", "groups",
]  # fmt: skip
MOMENTS: tuple[Role, ...] = ("moment", "square")
NESTED: tuple[Role, ...] = ("inner", "group", "groups")
type Metrics = Callable[[Any], Mapping[str, jax.Array]]


class Declaration(NamedTuple):
    kind: str
    roles: Mapping[str, Role]
    metrics: Metrics | None = None
    upgrade: str | None = None
    has_updated: Callable[[Any, Any], jax.Array] | None = None

    def fields(self, *roles: Role) -> list[str]:
        return [field for field, role in self.roles.items() if role in roles]


_declared: weakref.WeakKeyDictionary[type, Declaration] = weakref.WeakKeyDictionary()


@checks.checked
def declare_state[State: type](
    kind: str,
    /,
    *,
    metrics: Metrics | None = None,
    upgrade: str | None = None,
    has_updated: Callable[[Any, Any], jax.Array] | None = None,
    **roles: str,
) -> Callable[[State], State]:
    """Say what each field of a state is, for `per_leaf`, sharding, `adopt_state` and `metrics`.

    | Role | The field holds | `adopt_state` |
    |---|---|---|
    | `"moment"` | An array for each parameter, sharded like it | Carries it, or raises |
    | `"square"` | A moment of squared gradients, such as Adam's `v` | Also fills in new rows |
    | `"block"` | An array for each block of a matrix, from `per_matrix` | Carries it, or raises |
    | `"count"` | The steps that this state's moments have seen | Carries it with them |
    | `"step"`, `"examples"` | The place in a schedule | Continues from the old run's |
    | `"progress"` | Any other number that must not be lost | Carries it, or raises |
    | `"statistic"` | A number that can start again | Carries it if it has a place |
    | `"learning_rate"`, `"report"` | A value for `metrics` | Leaves it |
    | `"setting"` | A copy of a hyperparameter | Leaves it |
    | `"inner"` | Another transform's state | Looks inside |
    | `"group"`, `"groups"` | The same for only some leaves, or a dict of those | Looks inside |

    Args:
        kind: The algorithm's name. `adopt_state` moves fields between states of one kind.
        metrics: A function from the state to a dict of values, to show in place of its reports.
        upgrade: Advice that `restore` gives if a checkpoint has something else in this place.
        has_updated: For a wrapper that updates nothing on some calls: a function from the states
            before and after a call to whether it updated. `average_weights` counts only those.
        **roles: The role of each field of the NamedTuple that this decorates.

    Examples:
        >>> import collections
        >>> State = collections.namedtuple("State", ["loss"])
        >>> State = gradtx.declare_state("mine", loss="report")(State)
        >>> gradtx.metrics(State(0.5))
        {'loss': 0.5}
    """
    for field, role in roles.items():
        checks.one_of(f"the role of {field}", role, get_args(Role.__value__))

    def declare(state: Any) -> Any:
        fields = getattr(state, "_fields", ())
        if set(fields) != set(roles):
            raise TypeError(f"declare_state: give a role to each field of {state}: {fields}.")
        in_order: Any = {field: roles[field] for field in fields}
        _declared[state] = Declaration(kind, in_order, metrics, upgrade, has_updated)
        return state

    return declare


def declaration_of(node: Any) -> Declaration | None:
    return _declared.get(type(node))


def find_states(
    tree: PyTree, wanted: Callable[[Any], Any], above: Keys = ()
) -> Iterator[tuple[Keys, Any]]:
    """Each wanted NamedTuple, at any depth, with its keys."""
    for path, node in jax.tree.leaves_with_path(tree, is_leaf=lambda node: bool(wanted(node))):
        if wanted(node):
            yield (keys := above + keys_of(path)), node
            for field, value in node._asdict().items():
                yield from find_states(value, wanted, (*keys, field))


def instances(tree: PyTree, kind: Any) -> dict[Keys, Any]:
    """The states of a class, at any depth, by their keys."""
    return dict(find_states(tree, lambda node: isinstance(node, kind)))
