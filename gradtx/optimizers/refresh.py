"""Taking new covariances into whitened Muon's state, and the steps on which that is due."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradtx.base import PyTree
from gradtx.base.numerics import divide_or
from gradtx.base.roots import inverse_fourth_root
from gradtx.engine import Moments, declare_state
from gradtx.jaxprs.covariances import Covariances
from gradtx.optimizers.factors import first_side, packed, unpacked
from gradtx.optimizers.matrix_rule import per_matrix, places_of
from gradtx.optimizers.whitened_muon import Whitened, WhitenedMuonState
from gradtx.sharding.block_devices import knowing_splits
from gradtx.tree import Axes, AxisSpec, FlatTree, Keys
from gradtx.tree.axis_spec import using_traced_roles
from gradtx.tree.matrices import Matrix
from gradtx.tree.shards import Split

_DAMPING = 0.01


def early_refreshes(every: int) -> list[int]:
    """The steps 1, 2, 3, 4, 6, 8, 12 and so on, since the activations change fastest at first."""
    return sorted(
        {n << k for n in (1, 3) for k in range(every.bit_length() + 1) if n << k < 2 * every}
    )


@declare_state("covariances", side="block")
class _Sides(NamedTuple):
    side: PyTree


def _next_side(new: jax.Array, matrix: Matrix, *, side: jax.Array) -> tuple[jax.Array, Moments]:
    size, (old, _) = jnp.trace(new), unpacked(side)
    factor = (old + divide_or(0, new, size)) / 2
    damping = _DAMPING * jnp.trace(factor).real / len(factor)
    root = inverse_fourth_root(factor + damping * jnp.eye(len(factor), dtype=factor.dtype))
    # An idle expert keeps what it knew, and so does a side that saw an overflow.
    is_usable = (size > 0) & jnp.isfinite(new).all() & jnp.isfinite(size)
    return new, {"side": jnp.where(is_usable, packed(factor, root), side)}


def with_covariances(
    opt_state: PyTree,
    whitened: Mapping[Keys, Whitened],
    covariances: Mapping[Keys, Covariances],
    splits: Mapping[Keys, list[Split]],
) -> PyTree:
    """The state with these covariances averaged in, and new roots. `splits` are theirs."""

    def is_whitened(node: Any) -> bool:
        return isinstance(node, WhitenedMuonState)

    def refreshed(state: WhitenedMuonState) -> WhitenedMuonState:
        fields = list(map(FlatTree, state))
        sources = {
            (field, place): (keys, field * (1 + part))
            for keys in covariances
            for part, place in enumerate(places_of(keys, whitened[keys].matrices))
            for field in (0, 1)
            if fields[field].get(place) is not None
        }
        sides = _refreshed(
            [fields[field].get(place) for field, place in sources],
            [covariances[keys][side] for keys, side in sources.values()],
            [splits[keys][side] for keys, side in sources.values()] if splits else [],
        )
        new = dict(zip(sources, sides, strict=True))
        return WhitenedMuonState(
            *(
                tree.replace({place: x for (own, place), x in new.items() if own == field})
                for field, tree in enumerate(fields)
            )
        )

    return jax.tree.map(
        lambda node: refreshed(node) if is_whitened(node) else node, opt_state, is_leaf=is_whitened
    )


def _refreshed(sides: list[Any], covariances: list[Any], splits: list[Split]) -> list[Any]:
    """Each block of a covariance is a matrix, so `per_matrix` shares them out among the devices."""

    def stacks(tree: FlatTree, among: Any) -> dict[int, Axes]:
        return {index: Axes(inputs=-2, outputs=-1, kind="matrix") for index in among}

    tx = per_matrix(
        _next_side,
        init=lambda blocks: _Sides(blocks.each(lambda block: first_side(block, 0))),
        axes=AxisSpec(reader=stacks),
    )
    pairs = zip(sides, covariances, strict=True)
    state = _Sides([x.reshape(*new.shape[:-2], 1, 1, *x.shape[-2:]) for x, new in pairs])
    known: Any = {((str(i),), covariances[i].shape): split for i, split in enumerate(splits)}
    with knowing_splits(known), using_traced_roles({}):
        _, state = tx.update(covariances, state)
    return [new.reshape(old.shape) for old, new in zip(sides, state.side, strict=True)]
