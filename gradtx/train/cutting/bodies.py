"""The functions inside a call, a branch or a loop, and the owners of what goes in and comes out."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradtx.train.cutting import owners
from gradtx.train.cutting.dependence import Dependence
from gradtx.tree.programs import called_by, traced_shape


def bodies_of(eqn: Any) -> list[Any]:
    """The functions that give an operation's outputs. A kernel or a reduction has none."""
    name = eqn.primitive.name
    if name.startswith(("scatter", "reduce", "select_and")):
        return []
    bodies = [eqn.params["body_jaxpr"]] if name == "while" else called_by(eqn)
    sizes = [(len(body.invars), len(body.outvars)) for body in bodies]
    is_call = name in ("cond", "while") or sizes == [(len(eqn.invars), len(eqn.outvars))]
    return bodies if is_call else []


def entered(eqn: Any, given: list[Dependence], n: int) -> list[Dependence]:
    """The inputs as the body has them: one round's slice in a scan, or one device's shard."""
    inputs, rounds = list(given), rounds_of(eqn, given)
    # A round that straddles two examples shows the most.
    held = [owners.pooled(x, range(1, x.ndim)).ravel() for x in rounds.values()]
    chosen = int(np.argmax(held[0] == owners.SEVERAL)) if held else 0
    for position, (each, var) in enumerate(zip(given, bodies_of(eqn)[0].invars, strict=True)):
        if each.owners is None:
            continue
        if position in rounds:
            own = owners.anonymous(owners.compact(np.asarray(each.owners[chosen])), n)
        elif each.owners.ndim > len(traced_shape(var)):
            own = np.asarray(each.owners[0])
        elif np.greater(each.owners.shape, traced_shape(var)).any():
            own = owners.block(each.owners, traced_shape(var), n)
        else:
            continue
        inputs[position] = each._replace(owners=own)
    return inputs


def rounds_of(eqn: Any, given: Sequence[Dependence]) -> dict[int, np.ndarray]:
    """The owners of the inputs from which each round of a scan gets other examples."""
    pairs = enumerate(zip(given, bodies_of(eqn)[0].invars, strict=True))
    return {
        position: each.owners
        for position, (each, var) in pairs
        if each.owners is not None and each.owners.ndim > var.aval.ndim and len(each.owners) > 1
    }


def stacked_owners(
    own: np.ndarray, rounds: dict[int, np.ndarray], shape: Sequence[int]
) -> owners.Owners:
    """Those of a scan's stacked output, from one round's."""
    if not rounds:
        return own[None]
    source = next(iter(rounds.values()))
    source = owners.pooled(source, range(1, source.ndim)) if own.size == 1 else source
    stacked = owners.placed(source, range(source.ndim), shape)
    return stacked if stacked is not None and stacked.shape[1:] == own.shape else None


def unsharded(shard: owners.Owners, given: Sequence[Dependence], out: Any) -> owners.Owners:
    """Those of an output that is put together from the devices' shards: an input's, if they fit."""
    if shard is None:
        return None
    wholes = (owners.placed(each.owners, range(shard.ndim), traced_shape(out)) for each in given)
    varying = np.greater(shard.shape, 1)
    return next(
        (x for x in wholes if x is not None and all(np.greater(x.shape, 1) == varying)), None
    )
