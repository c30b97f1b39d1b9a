"""Reading an optimizer's state."""

import collections
from typing import Any

import jax
import optax

from gradtx.base import PyTree
from gradtx.engine.declarations import Declaration, declaration_of, find_states
from gradtx.tree import FlatTree
from gradtx.tree.paths import unbox

_OPTAX_INJECTED = (optax.InjectHyperparamsState, optax.InjectStatefulHyperparamsState)


def _declaration(node: Any) -> Declaration | None:
    if isinstance(node, optax.PartitionState):
        return Declaration("partition", {"inner_states": "groups"})
    if isinstance(node, _OPTAX_INJECTED) and "learning_rate" in node.hyperparams:
        return Declaration("injected", {}, lambda s: {"": s.hyperparams["learning_rate"]})
    return declaration_of(node)


def _reported(state: Any, declared: Declaration) -> dict[str, jax.Array]:
    rates = [unbox(getattr(state, field)) for field in declared.fields("learning_rate")]
    values = {"learning_rate": rates[0]} if rates else {}
    if declared.metrics is not None:
        return values | dict(declared.metrics(unbox(state)))
    reports = FlatTree({field: getattr(state, field) for field in declared.fields("report")})
    return values | {"/".join(keys): value for keys, value in reports.arrays().items()}


def metrics(opt_state: PyTree) -> dict[str, jax.Array]:
    """What the last step did, as a flat dict. It works under `jit`.

    | Key | Value | Present with |
    |---|---|---|
    | `learning_rate` | The one last applied; before any step, the first | any optimizer |
    | `grad_norm` | The global norm before clipping | `clip_by_global_norm`, `max_grad_norm` |
    | `trust_ratio/<path>` | One ratio for each layer of the leaf | `record_ratios=True` |
    | `noise_scale`, `grad_variance`, `grad_signal` | Smoothed over steps | `track_noise` |
    | `gain`, `base_steps` | The last gain, and the sum of all | `adascale` |
    | `examples` | The examples or tokens seen | `count_examples` |
    | `skipped`, `skipped_in_a_row` | The steps left out | `skip_nonfinite`, `with_loss_scaling` |
    | `loss_scale` | The factor of `scale_loss` | `with_loss_scaling` |

    If several transforms report one name, each gets its `partition` label, as in
    `learning_rate/head`. If that is not enough, the later ones are numbered: `grad_norm/2`.

    Args:
        opt_state: An optimizer's state, or any tree that holds one, such as the state of an
            Optax wrapper, a `TrainState` or an `nnx.Optimizer`.

    Examples:
        >>> tx = gradtx.chain(gradtx.clip_by_global_norm(1.0), gradtx.sgd(0.5))
        >>> _, state = tx.update(jnp.array([3.0, 4.0]), tx.init(jnp.zeros(2)))
        >>> {name: float(value) for name, value in gradtx.metrics(state).items()}
        {'grad_norm': 5.0, 'learning_rate': 0.5}
    """
    found, groups = collections.defaultdict(list), set()
    for keys, state in find_states(opt_state, _declaration):
        declared: Any = _declaration(state)
        groups |= {(*keys, field) for field in declared.fields("groups")}
        labels = [key for depth, key in enumerate(keys) if keys[:depth] in groups]
        for name, value in _reported(state, declared).items():
            found[name].append((labels, value))
    # An injected learning rate counts only if no transform reports its own.
    if injected := found.pop("", None):
        found.setdefault("learning_rate", injected)
    values: dict[str, jax.Array] = {}
    for name, entries in found.items():
        seen: collections.Counter[str] = collections.Counter()
        for labels, value in entries:
            key = "/".join((name, *labels)) if len(entries) > 1 else name
            seen[key] += 1
            values[key if seen[key] == 1 else f"{key}/{seen[key]}"] = value
    return values
