"""Which example each element of a traced array belongs to.

An array's owners are integers that broadcast to its shape, so they cost nothing along the axes of
the features. They are None for an array that belongs to no example, or that cannot be followed.
"""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from gradtx.tree.programs import traced_shape

type Owners = np.ndarray | None

NOBODY, SEVERAL = -1, -2
_LARGEST = 2**22


def joined(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if a is b or np.array_equal(a, b):
        return a
    return np.where((a == b) | (b == NOBODY), a, np.where(a == NOBODY, b, SEVERAL))


def pooled(owners: np.ndarray, axes: Iterable[int]) -> np.ndarray:
    """Those of a reduction, whose axes keep a size of 1."""
    if not (varying := tuple(axis for axis in axes if owners.shape[axis] > 1)):
        return owners
    high = owners.max(varying, keepdims=True)
    low = np.where(owners == NOBODY, high, owners).min(varying, keepdims=True)
    return np.where(low == high, high, SEVERAL)


def has_several(owners: Owners) -> bool:
    return owners is not None and bool(owners.min() == SEVERAL)


def spans(owners: Owners, axes: Iterable[int]) -> bool:
    """Whether different examples lie along these axes."""
    if owners is None or (reduced := pooled(owners, axes)) is owners:
        return False
    return has_several(reduced)


def is_partial(owners: Owners, n: int) -> bool:
    """Whether some of the `n` examples own more elements than others."""
    known = np.zeros(0, int) if owners is None else owners[(owners >= 0) & (owners < n)]
    return bool(np.ptp(np.bincount(known, minlength=n)))


def compact(owners: np.ndarray) -> Owners:
    if not owners.size or (owners == NOBODY).all():
        return None
    for axis in range(owners.ndim):
        if owners.shape[axis] > 1 and (owners == (first := owners.take([0], axis))).all():
            owners = first
    return owners


def anonymous(owners: Owners, n: int) -> Owners:
    """For one round of a loop, which stands for all: examples that are none of the batch's `n`."""
    return None if owners is None else np.where(owners >= 0, owners % n + n, owners)


def is_anonymous(owners: Owners, n: int) -> bool:
    return owners is not None and bool(owners.max() >= n)


def block(owners: Owners, shape: Sequence[int], n: int) -> Owners:
    """Those of a slice of this shape, whose place is known only at run time."""
    first = None if owners is None else compact(owners[tuple(map(slice, shape))])
    return anonymous(first, n) if is_partial(first, n) else first


def placed(owners: Owners, targets: Iterable[int | None], shape: Sequence[int]) -> Owners:
    """With each axis moved to its target in an array of `shape`, if those that vary fit there."""
    if owners is None:
        return None
    target_of = dict(enumerate(targets))
    moves: dict[int, Any] = {a: target_of.get(a) for a, size in enumerate(owners.shape) if size > 1}
    sizes = {target: owners.shape[axis] for axis, target in moves.items()}
    if len(sizes) < len(moves) or not sizes.items() <= dict(enumerate(shape)).items():
        return None
    if owners.ndim == len(shape) and all(axis == target for axis, target in moves.items()):
        return owners
    ordered = owners.squeeze().transpose(np.argsort(list(moves.values())))
    return ordered.reshape([sizes.get(axis, 1) for axis in range(len(shape))])


def followed(eqn: Any, given: Mapping[int, np.ndarray], output: int, n: int) -> tuple[Owners, bool]:
    """Those of an operation's output, from those of its inputs by position.

    The second result is whether it paired elements of different examples.
    """
    name, shape = eqn.primitive.name, traced_shape(eqn.outvars[output])
    if name in ("concatenate", "stack"):
        return _concatenated(eqn, given), False
    if name.startswith(("scatter", "dynamic_update")):
        given = {i: x for i, x in sorted(given.items()) if x.ndim == len(shape)}
        given = {i: given[i] for i in list(given)[:1]}
    if name == "dot_general":
        (summed, _), _ = eqn.params["dimension_numbers"]
        terms = (*shape, *(eqn.invars[0].aval.shape[axis] for axis in summed))
        moved = [placed(x, _product_axes(eqn, i), terms) for i, x in given.items()]
    else:
        moved = [_moved(eqn, given, position, output, n) for position in given]
    found = [each for each in moved if each is not None]
    if not found or math.prod(np.broadcast_shapes(*(each.shape for each in found))) > _LARGEST:
        return None, False
    owners = functools.reduce(joined, found)
    if owners.ndim == len(shape) and any(owners is each for each in given.values()):
        return owners, False
    is_paired = has_several(owners) and not all(map(has_several, found))
    owners = pooled(owners, range(len(shape), owners.ndim))
    return compact(owners.reshape(owners.shape[: len(shape)])), is_paired


def _product_axes(eqn: Any, side: int) -> list[int]:
    """Where an operand's axes go: the shared ones, each side's own, then those summed over."""
    summed, shared = eqn.params["dimension_numbers"]
    own = [
        [(i, axis) for axis in range(var.aval.ndim) if axis not in (*summed[i], *shared[i])]
        for i, var in enumerate(eqn.invars[:2])
    ]
    order = [(side, a) for a in shared[side]] + own[0] + own[1] + [(side, a) for a in summed[side]]
    return [order.index((side, axis)) for axis in range(eqn.invars[side].aval.ndim)]


def _moved(eqn: Any, given: Mapping[int, np.ndarray], position: int, output: int, n: int) -> Owners:
    name, params, owners = eqn.primitive.name, eqn.params, given[position]
    old = traced_shape(eqn.invars[position])
    new = traced_shape(eqn.outvars[output])
    # Most operations, kernels among them, leave the examples where they are.
    targets: Any = range(len(old)) if len(old) == len(new) or name.startswith("ragged") else ()
    if name == "reshape" and params["dimensions"] is None:
        return _reshaped(owners, old, new)
    if name == "dynamic_slice":
        return None if position else block(owners, new, n)
    if name in ("slice", "split", "rev", "pad", "tile", "unstack") and position == 0:
        for axis in [axis for axis, size in enumerate(owners.shape) if size > 1]:
            padded = np.insert(owners, old[axis], NOBODY, axis)
            owners = padded.take(_source_indices(eqn, axis, output), axis)
    if name == "broadcast_in_dim":
        targets = params["broadcast_dimensions"]
    elif name == "transpose":
        targets = np.argsort(params["permutation"])
    elif name == "gather":
        targets = _gathered_axes(eqn, position, 1 in given)
    elif name == "conv_general_dilated" and position == 0:
        image, _, result = params["dimension_numbers"]
        targets = np.array(result)[np.argsort(image)]
    elif dropped := dropped_axes(eqn):
        owners = pooled(owners, dropped)
        targets = [axis - sum(other < axis for other in dropped) for axis in range(len(old))]
    return placed(owners, targets, new)


def dropped_axes(eqn: Any) -> list[int]:
    """Those that an operation reduces over, or removes."""
    name = eqn.primitive.name
    key = {"squeeze": "dimensions", "reduce": "dimensions", "unstack": "axis"}.get(name)
    key = "axes" if name.startswith(("reduce_", "arg")) else key
    return np.ravel(eqn.params.get(key, ())).astype(int).tolist()


def _source_indices(eqn: Any, axis: int, output: int) -> np.ndarray:
    """The input's index for each of the output's along an axis, or -1 for padding."""
    name, params = eqn.primitive.name, eqn.params
    indices = np.arange(eqn.invars[0].aval.shape[axis])
    if name == "slice":
        stride = params["strides"][axis] if params["strides"] else 1
        return indices[params["start_indices"][axis] : params["limit_indices"][axis] : stride]
    if name == "rev":
        return indices[::-1] if axis in params["dimensions"] else indices
    if name == "tile":
        return np.tile(indices, params["reps"][axis])
    if name == "pad":
        before, _, between = params["padding_config"][axis]
        index, rest = divmod(np.arange(eqn.outvars[0].aval.shape[axis]) - before, between + 1)
        return np.where((rest == 0) & (index >= 0) & (index < len(indices)), index, -1)
    if axis != params["axis"]:
        return indices
    return np.split(indices, np.cumsum(params.get("sizes", [1] * len(indices))))[output]


def _gathered_axes(eqn: Any, position: int, has_owned_indices: bool) -> list[int | None]:
    """An index is taken to pick from its own example, as an MoE's way there and back does."""
    numbers = eqn.params["dimension_numbers"]
    batch = [axis for axis in range(eqn.outvars[0].aval.ndim) if axis not in numbers.offset_dims]
    if position:
        return [*batch]
    pairs = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    picked = None if has_owned_indices or not batch else batch[0]
    special = dict.fromkeys(numbers.collapsed_slice_dims, picked) | {a: batch[b] for a, b in pairs}
    offsets = iter(numbers.offset_dims)
    return [special[a] if a in special else next(offsets) for a in range(eqn.invars[0].aval.ndim)]


def _reshaped(owners: np.ndarray, old: Sequence[int], new: Sequence[int]) -> Owners:
    leading = max((axis + 1 for axis, size in enumerate(owners.shape) if size > 1), default=0)
    run = math.prod(old[leading:])  # adjacent elements that are sure to share an owner
    kept = next(axis for axis in range(len(new) + 1) if run % max(math.prod(new[axis:]), 1) == 0)
    if not 0 < math.prod(new[:kept]) <= _LARGEST or not run:
        return None
    flat = np.broadcast_to(owners.reshape(owners.shape[:leading]), old[:leading]).ravel()
    return flat.repeat(run // math.prod(new[kept:])).reshape((*new[:kept], *[1] * len(new[kept:])))


def _concatenated(eqn: Any, given: Mapping[int, np.ndarray]) -> Owners:
    is_stack = eqn.primitive.name == "stack"
    axis = eqn.params["axis" if is_stack else "dimension"]
    parts = {i: np.expand_dims(x, axis) if is_stack else x for i, x in given.items()}
    shape = list(np.broadcast_shapes(*(pooled(x, [axis]).shape for x in parts.values())))
    if all(x.shape[axis] == 1 for x in parts.values()):  # along the features, perhaps
        owners = functools.reduce(joined, parts.values())
        if not has_several(owners):
            return owners
    if math.prod(shape) * eqn.outvars[0].aval.shape[axis] > _LARGEST:
        return None
    pieces = []
    for position, var in enumerate(eqn.invars):
        shape[axis] = 1 if is_stack else var.aval.shape[axis]
        pieces.append(np.broadcast_to(parts.get(position, np.int32(NOBODY)), shape))
    return compact(np.concatenate(pieces, axis))
