"""Where one operation makes an example's part in the loss depend on other examples.

Cutting a batch gives each example other neighbours, and another place.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradtx.train.cutting.dependence import Dependence, Doubt, inherited, is_float
from gradtx.train.cutting.owners import dropped_axes, followed, has_several, is_partial, spans
from gradtx.train.cutting.statistics import EXTREMES, MOVES
from gradtx.tree.programs import traced_shape

_RANKING = ("sort", "top_k", "approx_top_k")
_RUNNING = ("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp")
_LINEAR = MOVES | {"add", "sub", "neg", "reduce_sum", "psum"}
_INDEXING = ("gather", "scatter", "dynamic_", "ragged_")
_KERNELS = ("pallas_call", "ffi_call")

_COMPARED = "compares examples with each other, as a contrastive loss does"
_LOOKED_UP = "looks values up in a leaf of the batch, which belongs in loss_args"
_PAIRED = "pairs examples by their place in the batch"
_IN_GROUPS = "works on groups of adjacent examples, which need an axis of their own in the batch"


def without_indices(eqn: Any, given: Sequence[Dependence]) -> list[Dependence]:
    """The inputs, with fewer doubts about those that are indices, whose values a trace lacks."""
    name, inputs = eqn.primitive.name, list(given)
    first = 0 if name in _KERNELS else 1 if name.startswith(_INDEXING) else len(inputs)
    for position, var in enumerate(eqn.invars[first:], first):
        if not is_float(var):
            index = given[position]
            doubts = index.doubts & {Doubt.COUNTED, Doubt.FED_BACK}
            inputs[position] = inherited([index])._replace(
                doubts=doubts, owners=index.owners, number=index.number
            )
    return inputs


def numbers_places(eqn: Any, twin: Any, n: int) -> bool:
    """Whether an operation on constants gives each of the `n` places a value of its own."""
    name = eqn.primitive.name
    small, large = traced_shape(eqn.outvars[0]), traced_shape(twin.outvars[0])
    if name == "iota":
        return small[eqn.params["dimension"]] != large[eqn.params["dimension"]]
    if name == "tile" and n in eqn.params["reps"]:  # a copy for each, as of a class token
        return False
    sources = list(zip(eqn.invars, twin.invars, strict=True))
    if name.startswith(("scatter", "dynamic_update")):
        sources = sources[1:]
    elif name not in ("concatenate", "pad", "reshape", "tile", "slice", "dynamic_slice"):
        return False
    is_passed_on = any(_has_examples(traced_shape(a), traced_shape(b), n) for a, b in sources)
    return _has_examples(small, large, n) and not is_passed_on


def _has_examples(shape: Sequence[int], twin: Sequence[int], n: int) -> bool:
    return (n, 2 * n) in zip(shape, twin, strict=False)


def with_mixing(
    eqn: Any, given: Sequence[Dependence], output: int, value: Dependence, growth: float, n: int
) -> Dependence:
    """`value`, that of an output, with its owners and with any mixing that the operation adds."""
    name, out = eqn.primitive.name, eqn.outvars[output]
    if name == "random_fold_in":  # random numbers depend on the split in any case
        value = value._replace(doubts=value.doubts - {Doubt.BY_PLACE})
    if value.gathered or not value.data:
        return value
    if growth >= 4 and value.trained and is_float(out):
        return value._replace(mixed=value.mixed or _COMPARED)
    if _is_lookup(eqn, given):
        return value._replace(mixed=value.mixed or _LOOKED_UP)
    if (pooled := _pooled(eqn, given, value)) is not None:
        return pooled
    owned = {position: x.owners for position, x in enumerate(given) if x.owners is not None}
    if not owned:
        return value
    owners, is_paired = followed(eqn, owned, output, n)
    # A statistic of the whole batch belongs to no example.
    is_whole = bool(value.statistic) and not any(each.statistic for each in given)
    value = value._replace(owners=None if is_whole else owners)
    if (is_whole and any(is_partial(x, n) for x in owned.values())) or _picks_by_place(eqn, given):
        value = value.doubting(Doubt.BY_PLACE)
    cause = _on_groups(eqn, given) or _along_examples(eqn, given[0], is_whole)
    if is_paired and (name != "add" or growth > 1):  # else it is a sum over them
        cause = cause or (_IN_GROUPS if name == "dot_general" else _PAIRED)
    elif cause and _is_choice(eqn, out, given[0]):
        is_count = name in _RUNNING and given[0].trained
        return value.doubting(Doubt.COUNTED if is_count else Doubt.ROUTED)
    return value._replace(mixed=value.mixed or cause)


def _pooled(eqn: Any, given: Sequence[Dependence], value: Dependence) -> Dependence | None:
    """The maximum of the chunks' maxima is the batch's, whichever examples share a chunk."""
    name, varying = eqn.primitive.name, [each for each in given if each.data]
    first, kind = varying[0], EXTREMES.get(name)
    if len(varying) > 1 or has_several(first.owners):
        return None
    if first.pooling and (name in MOVES or kind == first.pooling):
        is_whole = bool(value.statistic)
        return value._replace(mixed=None) if is_whole else value._replace(pooling=first.pooling)
    is_pooling = kind and name.startswith("reduce") and spans(first.owners, dropped_axes(eqn))
    if is_pooling and not (first.mixed or value.statistic):
        return value._replace(mixed=_IN_GROUPS, pooling=kind)
    return None


def _is_choice(eqn: Any, out: Any, first: Dependence) -> bool:
    """An MoE sorts and counts its tokens' choices to find their places. Those have no gradient."""
    name, of_floats = eqn.primitive.name, is_float(eqn.invars[0])
    if name.endswith("top_k") or (name == "sort" and of_floats and first.trained):
        return False
    return not first.smooth and (first.trained or not (of_floats and is_float(out)))


def _is_lookup(eqn: Any, given: Sequence[Dependence]) -> bool:
    if eqn.primitive.name != "gather" or eqn.invars[0].aval.ndim != 1:
        return False
    table, indices = given
    is_other = indices.data and not table.data & indices.data
    return bool(spans(table.owners, [0]) and is_other and not (table.trained or indices.trained))


def _picks_by_place(eqn: Any, given: Sequence[Dependence]) -> bool:
    """Whether it indexes the examples' axis alone, and not by their data, as a shuffle does."""
    name, numbers = eqn.primitive.name, eqn.params.get("dimension_numbers")
    if not name.startswith(("gather", "scatter")) or given[1].data:
        return False
    axes = numbers.start_index_map if name == "gather" else numbers.scatter_dims_to_operand_dims
    return len(axes) == 1 and spans(given[0].owners, axes)


def _on_groups(eqn: Any, given: Sequence[Dependence]) -> str | None:
    """Sums over groups of examples may only become terms of a sum over the batch."""
    name, sums = eqn.primitive.name, [has_several(each.owners) for each in given]
    if not any(sums):
        return None
    is_alone = sum(each.owners is not None for each in given) == 1
    is_scaled = is_alone and (name in ("mul", "dot_general") or (name == "div" and sums[0]))
    terms = zip(given, sums, strict=True)
    is_linear = name in _LINEAR and all(several or x.owners is None for x, several in terms)
    return None if is_scaled or is_linear else _IN_GROUPS


def _along_examples(eqn: Any, first: Dependence, is_whole: bool) -> str | None:
    name, params, rank = eqn.primitive.name, eqn.params, len(traced_shape(eqn.invars[0]))
    if name in (*_RANKING, *_RUNNING):
        axis = next(params[k] for k in ("dimension", "axis", "reduction_dimension") if k in params)
        if not spans(first.owners, [axis % rank]):
            return None
        if name in _RANKING:
            return "ranks the examples, as a median or hard-example mining does"
        return "takes a running sum or maximum over the examples, as Cox's likelihood does"
    if name != "reduce_sum" and not is_whole and spans(first.owners, dropped_axes(eqn)):
        return _IN_GROUPS
    return _PAIRED if spans(first.owners, _window_axes(eqn)) else None


def _window_axes(eqn: Any) -> Sequence[int]:
    """The axes along which a convolution, a pooling or a transform reads several elements."""
    if eqn.primitive.name == "conv_general_dilated":
        image, kernel, _ = eqn.params["dimension_numbers"]
        pairs = zip(image[2:], kernel[2:], strict=True)
        return [axis for axis, own in pairs if eqn.invars[1].aval.shape[own] > 1]
    if eqn.primitive.name == "fft":
        return range(-len(eqn.params["fft_lengths"]), 0)
    return np.flatnonzero(np.array(eqn.params.get("window_dimensions", ())) > 1).tolist()
