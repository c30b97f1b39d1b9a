"""What the layouts of Flax's and Equinox's layers tell about a leaf's axes."""

import collections
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from gradtx.base.extras import is_instance
from gradtx.tree.axes import Axes
from gradtx.tree.paths import FlatTree, Keys, is_box

Shape = tuple[int, ...]

_MATRIX, _VECTOR = Axes(kind="matrix"), Axes(kind="vector")
_ATTENTION = ("query", "key", "value", "out")
# Flax's names for leaves that are never a stack of vectors.
_NAMED_MATRICES = ("kernel", "embedding", "lora_a", "lora_b")
_EQUINOX_NORMS = ("LayerNorm", "RMSNorm", "GroupNorm", "BatchNorm")
_EQUINOX_MATRICES = ("Linear", "Conv", "ConvTranspose", "Embedding", "GRUCell", "LSTMCell")


def read_layouts(tree: FlatTree, declared: Mapping[int, Axes]) -> dict[int, Axes]:
    """The declared axes, with all that is certain added. An ambiguous leaf has no `kind`."""
    boxes, layers = tree.enclosing(is_box), tree.enclosing(_is_equinox_layer)
    said, found = {}, {}
    for index, axes in declared.items():
        said[index] = axes = axes | Axes(layers=_named_axes(boxes[index], axes, "layers", "layer"))
        found[index] = _certain(tree, index, axes, layers[index])
        # Last, because any matrix may be sharded over a mesh axis of this name.
        experts = _named_axes(boxes[index], axes, "experts", "expert", "exp")
        if found[index] is None and experts and len(axes.own(len(tree.shapes[index]))) > 2:
            said[index] = axes | Axes(experts=experts)
            found[index] = _certain(tree, index, said[index], layers[index])
    stacks = {index: (found[index] or said[index]).stack for index in said}
    shared = _shared_stacks(tree, stacks)
    # A norm's scale of rank 2 proves no stack, but is reason enough not to guess beside it.
    scales = [i for i in said if tree.keys[i][-1:] == ("scale",) and len(tree.shapes[i]) > 1]
    suspected = _shared_stacks(tree, stacks | {index: stacks[index] or (0,) for index in scales})
    result, by_bias = {}, functools.cache(functools.partial(_weights_have_outputs_first, tree))
    for index, axes in said.items():
        own = found[index]
        if own is None and (axes.kind or not set(suspected(index)) - set(axes.stack)):
            own = _by_convention(tree, index, axes, by_bias)
        if own is not None and own.kind == "vector" and not own.stack:
            own |= Axes(layers=shared(index))
        result[index] = own or _ambiguous(axes)
    return result


def _is_equinox_layer(node: Any) -> bool:
    return is_instance(node, "equinox.nn", *_EQUINOX_NORMS, *_EQUINOX_MATRICES)


def _named_axes(box: Any, axes: Axes, *wanted: str) -> list[int]:
    """The undeclared axes to which a Flax box gives one of these names."""
    names = getattr(box, "names", None) or getattr(box, "out_sharding", None)
    if axes.inputs or not isinstance(names, tuple | list):
        return []
    return [axis for axis, name in enumerate(names) if name in wanted and axis not in axes.stack]


def _certain(tree: FlatTree, index: int, axes: Axes, layer: Any) -> Axes | None:
    """What the leaf's name, layer and siblings settle, or None if they say nothing."""
    keys, shape = tree.keys[index], tree.shapes[index]
    name, sizes = "".join(keys[-1:]), [shape[axis] for axis in axes.own(len(shape))]
    if axes.kind == "vector" or 0 in shape:
        return _ambiguous(axes) | _VECTOR
    if axes.inputs:
        return axes | _MATRIX
    if len(sizes) != 2 and sum(size > 1 for size in sizes) < 2:
        return None if axes.kind and len(sizes) > 1 else _ambiguous(axes) | _VECTOR
    is_norm = is_instance(layer, "equinox.nn", *_EQUINOX_NORMS)
    if not axes.kind and (is_norm or name in ("bias", "bias_n", "scale")):
        return axes | _VECTOR
    if layer is not None:
        return _equinox_weight(layer, shape, axes)
    # A bias is as long as its matrix's outputs, however that is stored.
    is_first = _has_outputs_first(tree, keys) if name in ("kernel", "weight") else None
    if is_first is not None and not axes.stack:
        return axes | Axes(inputs=int(is_first), outputs=int(not is_first), kind="matrix")
    if len(sizes) == 2 and name in _NAMED_MATRICES:
        return _matrix(axes | Axes(kind="embedding" if name == "embedding" else None), shape, 1)
    if name != "kernel":
        return None
    readings = list(_attention(tree, keys, axes)) or list(_beside_bias(tree, keys, axes))
    if len(readings) == 1:
        return readings[0]
    is_contradicted = readings or _shape_at(tree, *keys[:-1], "bias")
    return _ambiguous(axes) if is_contradicted else None


def _has_outputs_first(tree: FlatTree, keys: Keys) -> bool | None:
    """What the bias beside a matrix says, or None if there is none or it fits both axes."""
    shape, bias = _shape_at(tree, *keys) or (), _shape_at(tree, *keys[:-1], "bias")
    fits = [(size,) == bias for size in shape]
    return fits[0] if len(fits) == 2 and sum(fits) == 1 else None


def _weights_have_outputs_first(tree: FlatTree) -> bool:
    """Whether the leaves named `weight` lie as in PyTorch, going by all layers that show it."""
    shown = set()
    for keys in tree.arrays():
        shape = tree.shapes[tree.position[keys]]
        if keys[-1:] == ("weight",) and len(shape) == 2 and shape[0] != shape[1]:
            # A layer with one of these names widens its input.
            widens = keys[-2:-1] in (("up_proj",), ("gate_proj",))
            shown.add(shape[0] > shape[1] if widens else _has_outputs_first(tree, keys))
    return shown - {None} == {True}


def _ambiguous(axes: Axes) -> Axes:
    return Axes(axes.layers, axes.experts, parts=axes.parts)


def _matrix(axes: Axes, shape: Shape, outputs: int, more_layers: Iterable[int] = ()) -> Axes:
    """Flax's order: the inputs, and then this many outputs."""
    axes = Axes(layers=sorted({*axes.layers, *more_layers} - {*axes.experts})) | axes
    own = axes.own(len(shape))
    return axes | Axes(inputs=own[:-outputs], outputs=own[-outputs:], kind="matrix")


def _equinox_weight(layer: Any, shape: Shape, axes: Axes) -> Axes:
    """Equinox puts the outputs first, and `filter_vmap` puts layers before them."""
    own = axes.own(len(shape))
    extra = len(own) - 2 - getattr(layer, "num_spatial_dims", 0)
    counts = [getattr(layer, n, None) for n in ("out_features", "out_channels", "num_embeddings")]
    counts += [gates * getattr(layer, "hidden_size", 0) for gates in (3, 4)] + [1] * (
        "scalar" in counts
    )
    if extra < 0 or (extra and shape[own[extra]] not in counts):
        return _ambiguous(axes)
    axes = Axes(layers=sorted(axes.layers + own[:extra])) | axes
    if is_instance(layer, "equinox.nn", "Embedding"):
        return _matrix(axes | Axes(kind="embedding"), shape, 1)
    return axes | Axes(inputs=own[extra + 1 :], outputs=own[extra], kind="matrix")


def _shape_at(tree: FlatTree, *keys: str) -> Shape | None:
    return None if tree.get(keys) is None else tree.shapes[tree.position[keys]]


def _unstacked(axes: Axes, *shapes: Shape) -> Iterator[tuple[Shape, list[Shape]]]:
    """Each set of axes that may count layers in all of `shapes`, with one layer's shapes."""
    alike = [a for a, sizes in enumerate(zip(*shapes, strict=False)) if len(set(sizes)) == 1]
    for count in range(len(alike) + 1):
        for stack in itertools.combinations(alike, count):
            if set(axes.stack) <= set(stack):
                yield stack, [tuple(n for a, n in enumerate(s) if a not in stack) for s in shapes]


def _attention(tree: FlatTree, keys: Keys, axes: Axes) -> Iterator[Axes]:
    """Flax's attention has a query of (in, heads, depth) and an out of (heads, depth, out)."""
    query, out = (_shape_at(tree, *keys[:-2], name, "kernel") for name in ("query", "out"))
    shape, bias = tree.shapes[tree.position[keys]], _shape_at(tree, *keys[:-2], "out", "bias")
    if not (query and out and len(keys) > 1 and keys[-2] in _ATTENTION):
        return
    for stack, (q, o, own) in _unstacked(axes, query, out, shape):
        has_heads = len(q) == len(o) == len(own) == 3 and q[1:] == o[:2]
        if has_heads and (bias is None or len(bias) == len(stack) + 1):
            yield _matrix(axes, shape, 1 if keys[-2] == "out" else 2, stack)


def _beside_bias(tree: FlatTree, keys: Keys, axes: Axes) -> Iterator[Axes]:
    """A bias has its kernel's layers and outputs, and none of its inputs."""
    shape, bias = tree.shapes[tree.position[keys]], _shape_at(tree, *keys[:-1], "bias")
    for stack, (kernel, outputs) in _unstacked(axes, shape, bias) if bias else ():
        if 0 < len(outputs) < len(kernel) and kernel[-len(outputs) :] == outputs:
            yield _matrix(axes, shape, len(outputs), stack)


def _by_convention(
    tree: FlatTree, index: int, axes: Axes, has_outputs_first: Callable[[], bool]
) -> Axes | None:
    """A matrix or a convolution, going by the leaf's own shape and name."""
    keys, shape = tree.keys[index], tree.shapes[index]
    own = axes.own(len(shape))
    sizes = [shape[axis] for axis in own]
    if len(sizes) < 2:
        return None
    if len(sizes) == 2 and keys[-1:] == ("weight",) and has_outputs_first():
        return axes | Axes(inputs=own[1], outputs=own[0]) | _MATRIX
    if set(sizes[:-2]) <= {1}:
        return _matrix(axes, shape, 1)
    # A leaf that is itself named so may lie either way, and counts if only one of them fits.
    leading, trailing = (_is_convolution((*keys, ""), x) for x in (sizes[:-2], sizes[2:]))
    if leading != trailing:
        return (
            _matrix(axes, shape, 1) if leading else axes | Axes((), (), own[1:], own[0]) | _MATRIX
        )
    # PyTorch's `weight` ends with the window. Flax's `kernel` and Haiku's `w` start with it.
    if keys[-1:] == ("weight",) and _is_convolution(keys, sizes[2:]):
        return axes | Axes(inputs=own[1:], outputs=own[0]) | _MATRIX
    is_cube = len(sizes) > 3 and len(set(sizes[:-2])) == 1
    if keys[-1:] in (("kernel",), ("w",)) and (
        _is_convolution(keys, sizes[:-2])
        or ((is_cube or _is_convolution(keys, ())) and _has_plain_norm(tree, keys, sizes, axes))
    ):
        return _matrix(axes, shape, 1)
    return None


def _is_convolution(keys: Keys, window: Sequence[int]) -> bool:
    """Whether the module's name says so, and these lengths have no axis of layers among them."""
    pattern = r"(?<![a-z])(?:de)?conv(?:transpose)?(?:(\d)_?d|(?![a-z]))"
    named = re.search(pattern, "".join(keys[-2:-1]).lower())
    if named and named[1]:
        return len(window) == int(named[1])
    return bool(named) and len(window) <= 2 and len(set(window) - {1}) <= 1


def _has_plain_norm(tree: FlatTree, keys: Keys, sizes: Sequence[int], axes: Axes) -> bool:
    """A scan around a convolution would have stacked the norm that follows it too."""
    return any(
        other[: len(keys) - 2] == keys[:-2] and len(other) == len(keys) and other[-1] == "scale"
        for other, shape in zip(tree.keys, tree.shapes, strict=True)
        if len(shape) == len(axes.stack) + 1 and shape[-1] == sizes[-1]
    )


def _shared_stacks(tree: FlatTree, stacks: Mapping[int, Shape]) -> Callable[[int], Shape]:
    """A function from a leaf to the axes that count layers in another leaf of its module.

    An axis counts only if it has one size in all the module's leaves, as `scan` would make it.
    """
    members: dict[Keys, list[Shape]] = collections.defaultdict(list)
    stacked: dict[Keys, set[int]] = collections.defaultdict(set)
    for keys in tree.arrays():
        for depth in range(len(keys)):
            members[keys[:depth]].append(tree.shapes[tree.position[keys]])
            stacked[keys[:depth]].update(stacks.get(tree.position[keys], ()))

    @functools.cache
    def of_module(keys: Keys) -> set[int]:
        return {a for a in stacked[keys] if len({shape[a : a + 1] for shape in members[keys]}) == 1}

    def of_leaf(index: int) -> Shape:
        keys = tree.keys[index]
        return tuple(sorted(set().union(*(of_module(keys[:n]) for n in range(len(keys))))))

    return of_leaf
