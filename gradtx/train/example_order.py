"""Where a traced loss lets the order of the examples count, as a shift or a group of them does.

Cutting a batch gives each example other neighbours. Only the batch's own axis is followed: once a
loss has joined it with another, as with flattened tokens or DPO's pairs, nothing is claimed.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

_RANKING = ("sort", "top_k", "approx_top_k")
_RUNNING = ("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp")
_CHOOSING = ("reduce_max", "reduce_min", "argmax", "argmin", *_RANKING, *_RUNNING)
_INDEXING = ("gather", "scatter", "dynamic_", "pad", "concatenate")
_LINEAR = ("convert_element_type", "broadcast_in_dim", "reshape", "squeeze", "neg", "reduce_sum")

_BY_PLACE = "pairs examples by their place in the batch"
_IN_GROUPS = "works on groups of adjacent examples, which need an axis of their own in the batch"


class Order(NamedTuple):
    """`place` has the examples that a value holds, unless it has all in their order.

    `grouped` examples were reshaped into (groups, members), and `pooled` ones summed in each group.
    """

    place: tuple[int, ...] | None = None
    grouped: bool = False
    pooled: bool = False


class Operand(NamedTuple):
    """An input that depends on the batch, with its shapes at a batch of `n` and of `2n`."""

    position: int
    order: Order
    shape: tuple[int, ...]
    twin: tuple[int, ...]
    is_float: bool
    trained: bool
    smooth: bool

    @property
    def grows(self) -> bool:
        return self.shape != self.twin

    @property
    def doubled(self) -> list[int]:
        pairs = enumerate(zip(self.shape, self.twin, strict=False))
        return [axis for axis, (n, m) in pairs if 0 < 2 * n == m]

    def examples(self, n: int) -> int | None:
        return next((axis for axis in self.doubled if self.shape[axis] == n), None)

    def members(self, n: int) -> int | None:
        """The axis within a group."""
        axes = self.doubled if self.order.grouped else ()
        pairs = ((axis + 1, self.shape[axis : axis + 2]) for axis in axes)
        return next((a for a, sizes in pairs if sizes[0] < n == math.prod(sizes)), None)


def _axes(eqn: Any, rank: int) -> list[int]:
    names = "dimension", "dimensions", "axis", "axes", "reduction_dimension"
    named = next((eqn.params[name] for name in names if name in eqn.params), -1)
    return [int(axis) % max(rank, 1) for axis in np.ravel(named)]


def mixing(eqn: Any, operands: Sequence[Operand], n: int) -> str | None:
    """How this operation makes an example's part in the loss depend on its neighbours."""
    name, first = eqn.primitive.name, operands[0]
    if any(each.order.pooled for each in operands) and not _is_linear(eqn, operands):
        return _IN_GROUPS
    if name in _CHOOSING and first.position == 0 and first.is_float:
        axes = _axes(eqn, len(first.shape))
        if name in _RANKING and first.trained and first.shape[axes[0]] != first.twin[axes[0]]:
            return "ranks the examples, as a median or hard-example mining does"
        # An MoE counts its tokens' choices only to group them, and those have no gradient.
        if name in _RUNNING and first.examples(n) in axes and (first.smooth or not first.trained):
            return "takes a running sum or maximum over the examples, as Cox's likelihood does"
        if first.members(n) in axes and not set(first.doubled) & set(axes):
            return _IN_GROUPS
    if first.position == 0 and first.examples(n) in _window_axes(eqn):
        return _BY_PLACE
    if name == "dot_general" and len(operands) == 2:
        sides = zip(operands, *eqn.params["dimension_numbers"], strict=True)
        if all(x.members(n) not in (None, *summed, *shared) for x, summed, shared in sides):
            return _IN_GROUPS
    grown = [each for each in operands if each.grows]
    known = {x.order.place for x in grown if x.order.place or x.examples(n) is not None}
    return _BY_PLACE if len(known) > 1 and not name.startswith(_INDEXING) else None


def _window_axes(eqn: Any) -> list[int]:
    """The axes along which a convolution or a pooling reads several elements."""
    if eqn.primitive.name == "conv_general_dilated":
        image, kernel, _ = eqn.params["dimension_numbers"]
        pairs = zip(image[2:], kernel[2:], strict=True)
        return [axis for axis, own in pairs if eqn.invars[1].aval.shape[own] > 1]
    return [axis for axis, size in enumerate(eqn.params.get("window_dimensions", ())) if size > 1]


def _is_linear(eqn: Any, operands: Sequence[Operand]) -> bool:
    """Whether sums over groups stay terms of a sum over the batch."""
    name, first = eqn.primitive.name, operands[0]
    if name in ("add", "sub"):
        return all(each.order.pooled for each in operands)
    is_scaled = name == "mul" or (name, first.position) == ("div", 0)
    is_spread = eqn.outvars[0].aval.size > math.prod(first.shape)
    # A batch statistic, such as a count, is the same for all groups.
    is_alone = not any(each.grows for each in operands[1:])
    return (is_scaled or name in _LINEAR) and is_alone and not is_spread


def order_of(eqn: Any, operands: Sequence[Operand], n: int, output: int, grows: bool) -> Order:
    """That of one output, which `grows` if it is larger for a larger batch."""
    name, first = eqn.primitive.name, operands[0]
    if name == "reduce_sum" and grows and first.members(n) in _axes(eqn, len(first.shape)):
        return Order(pooled=jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.inexact))
    place = _place(eqn, operands, n, output, grows)
    # Whether the reshaped axis was really cut into groups, `members` tells from the shapes.
    is_regrouped = name == "reshape" and first.examples(n) is not None
    return Order(
        None if place and len(place) == n and place == tuple(range(n)) else place,
        grows and (is_regrouped or any(each.order.grouped for each in operands)),
        grows and any(each.order.pooled for each in operands),
    )


def _place(eqn: Any, operands: Sequence[Operand], n: int, output: int, grows: bool) -> Any:
    name, first = eqn.primitive.name, operands[0]
    if name in ("slice", "split", "rev"):
        held = np.array(first.order.place if len(first.order.place or ()) == n else range(n))
        if (axis := first.examples(n)) is not None:
            return tuple(held[_taken(eqn, axis, output)].tolist())
        if (axis := first.members(n)) is not None:
            groups = held.reshape(-1, first.shape[axis])
            return tuple(groups[:, _taken(eqn, axis, output)].ravel().tolist())
    grown = [each for each in operands if each.grows]
    places: list[Any] = [each.order.place for each in operands]
    if name == "concatenate" and len(set(places)) > 1:
        return None if None in places else sum(places, ())
    # A reduction, or a broadcast over the batch, ends the tie to particular examples.
    if grows != bool(grown) or (name.startswith(_INDEXING) and name != "concatenate"):
        return None
    inherited = {each.order.place for each in grown or operands}
    return inherited.pop() if len(inherited) == 1 else None


def _taken(eqn: Any, axis: int, output: int) -> slice:
    """What a slice, a split or a reversal takes along an axis."""
    params = eqn.params
    if eqn.primitive.name == "rev":
        return slice(None, None, -1 if axis in params["dimensions"] else 1)
    if eqn.primitive.name == "split":
        ends = np.cumsum([0, *params["sizes"]])
        return slice(*ends[output : output + 2]) if params["axis"] == axis else slice(None)
    stride = params["strides"][axis] if params["strides"] else 1
    return slice(params["start_indices"][axis], params["limit_indices"][axis], stride)
