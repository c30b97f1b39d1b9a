"""Work that needs a chain's final update, wherever in the chain its transform stands."""

import dataclasses
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from gradtx.engine import Flow, Pending, Scope, Stage
from gradtx.engine.declarations import instances
from gradtx.tree import FlatTree


@dataclasses.dataclass
class _End:
    """`claims` has a new object for a leaf whenever an action on it is put off."""

    claims: dict[int, object] = dataclasses.field(default_factory=dict)
    actions: dict[tuple[int, Hashable], Callable[[], None]] = dataclasses.field(
        default_factory=dict
    )


# For each flow that a chain is running.
_ends: weakref.WeakKeyDictionary[Flow, _End] = weakref.WeakKeyDictionary()


def at_chain_end(
    flow: Flow, leaves: Iterable[int], key: tuple[int, Hashable], action: Callable[[], None]
) -> None:
    """Put off `action`. They run in the order of `key[0]`, and the last with one key wins."""
    if flow in _ends:
        _ends[flow].claims |= dict.fromkeys(leaves, object())
        _ends[flow].actions[key] = action
    else:
        action()


def run_to_end(
    flow: Flow, scope: Scope, links: Iterable[tuple[Stage, Any]], last: Any
) -> list[Pending]:
    """Run a chain's stages, each with its state, and then what they have put off.

    Inside a wrapper that has a flow of its own that has run already, so nothing may follow.
    `last` has the classes of those stages' states, whose first field is like the parameters.
    """
    outermost = flow not in _ends
    claims = _ends.setdefault(flow, _End()).claims
    pending, final = [], dict[int, Any]()
    for stage, state in links:
        before = dict(claims)
        pending.append(stage.run(flow, scope, state))
        for found in instances(state, last).values():
            for index in map(scope.tree.position.get, FlatTree(found[0]).arrays()):
                if index in flow.dtypes and claims.get(index) is before.get(index):
                    final.setdefault(index, flow.peek(index))
        if changed := [i for i, done in final.items() if i in claims or flow.peek(i) is not done]:
            raise ValueError(
                f"{flow.name}: a wrapped optimizer has already moved its master weight or average "
                f'of "{scope.tree.paths[changed[0]]}", so a later transform would be lost. Move '
                "that transform inside the wrapper, as in skip_nonfinite(chain(tx, it))."
            )
    if outermost:
        actions = _ends.pop(flow).actions
        for key in sorted(actions, key=lambda key: key[0]):
            actions[key]()
    return pending
