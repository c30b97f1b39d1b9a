"""Which operations keep the examples apart, so that a microbatch can run them by itself.

This is an allow-list. An operation that is not here runs on the whole batch, which is always right.

An example axis need not have one entry for each example. Its *width* is the number of adjacent
entries that belong to one example: 1 in the batch itself, T after `(B, T)` is flattened, and 1/4
after a reshape into groups of four. The axis may also run through the batch several times, as after
a concatenation of chosen and rejected answers. A rule relates the widths of its arrays.
"""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from fractions import Fraction
from typing import Any

import jax

from gradtx.jaxprs import positions
from gradtx.jaxprs.comparison import Comparison
from gradtx.jaxprs.equations import primitives
from gradtx.jaxprs.graph import Node, Value

type Width = Fraction


@dataclasses.dataclass(frozen=True)
class Rule:
    """How a node runs on a microbatch.

    Attributes:
        inputs: The arrays that it reads.
        ratios: The widths of its arrays, up to a common factor.
        join: For a node that reduces over the examples, how the microbatches' results combine.
        start: Where it begins to read along its first input's example axis.
        run: What to run in place of the node's resized equation.
        is_positional: Whether its result depends on where the microbatch lies in the batch.
    """

    inputs: Sequence[Value]
    ratios: Mapping[Value, Width]
    join: str | None = None
    start: int = 0
    run: positions.Run | None = None
    is_positional: bool = False


# Shapes alone make these keep any example axis.
ELEMENTWISE = primitives(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e
    bitcast_convert_type broadcast_in_dim cbrt ceil clamp clz complex conj convert_element_type
    copy cos cosh device_put digamma div eq eq_to erf erf_inv erfc exp exp2 expm1 floor fma ge
    gt igamma igammac imag integer_pow is_finite layout_constraint le le_to lgamma log log1p
    log2 logistic lt lt_to max min mul name ne neg nextafter not one_minus_square or polygamma
    polynomial population_count pow ppermute pvary random_clone random_unwrap random_wrap real
    reduce_precision rem reshard round rsqrt select_n sharding_constraint shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sqrt square squeeze stack stage
    stop_gradient sub tan tanh threefry2x32 transpose xor zeta"""
)
JOINS = {
    "reduce_sum": "sum",
    "reduce_max": "max",
    "reduce_or": "max",
    "reduce_min": "min",
    "reduce_and": "min",
    # `vmap` leaves these with the mapped axis's position in place of its name.
    "psum": "sum",
    "psum_invariant": "sum",
    "pmax": "max",
    "pmin": "min",
}
# For each of these, the parameters that name the axes of its first input along which it mixes.
_MIXED_AXES = {
    **dict.fromkeys((*JOINS, "reduce_prod", "reduce_xor", "argmax", "argmin"), ("axes",)),
    **dict.fromkeys(("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"), ("axis",)),
    **dict.fromkeys(("top_k", "unstack"), ("axis",)),
    **dict.fromkeys(("all_gather", "all_gather_invariant"), ("all_gather_dimension",)),
    "all_to_all": ("split_axis", "concat_axis"),
    "approx_top_k": ("reduction_dimension",),
    "reduce_scatter": ("scatter_dimension",),
    "rev": ("dimensions",),
    "sort": ("dimension",),
}
_OF_MATRICES = ("cholesky", "eigh", "lu", "qr", "svd", "triangular_solve")
_WINDOWS = ("reduce_window_sum", "reduce_window_max", "reduce_window_min", "reduce_window")
_SCATTERS = {"scatter-add": "sum", "scatter-max": "max", "scatter-min": "min"}


class _Reader:
    """One node with its example axes. Each method returns the node's rule, if it has one."""

    def __init__(self, node: Node, comparison: Comparison) -> None:
        self.node, self.comparison, self.axes = node, comparison, comparison.axes
        self.params = node.eqn.params
        self.axis = self.axes.get(node.inputs[0]) if node.inputs else None
        self.out_axis = self.axes.get(node.outputs[0])

    def rule(
        self, ratio: Callable[[Value, int], Width] | None = None, **fields: Any
    ) -> Rule | None:
        """By default all arrays run through the batch equally often: widths go by length."""
        inputs = fields.pop("inputs", self.node.inputs)
        if not self.comparison.fits(*inputs, *self.node.outputs):
            return None
        if any((x in self.axes) == bool(fields.get("join")) for x in self.node.outputs):
            return None
        ratios = {
            x: ratio(x, self.axes[x]) if ratio else Fraction(x.shape[self.axes[x]])
            for x in (*inputs, *self.node.outputs)
            if x in self.axes
        }
        return Rule(inputs, ratios, **fields)

    def unless_along(self, axes: Collection[int]) -> Rule | None:
        return None if self.axis is None or self.axis in axes else self.rule()

    def side_by_side(self, **fields: Any) -> Rule | None:
        """For operations that join or cut stretches of the example axis."""
        is_kept = self.axis is not None and self.axis == self.out_axis
        return self.rule(lambda *_: Fraction(1), **fields) if is_kept else None

    def along_axes(self) -> Rule | None:
        mixed = jax.tree.leaves([self.params[name] for name in _MIXED_AXES[self.node.name]])
        is_logical = self.node.name in ("reduce_or", "reduce_and")
        is_bitwise = is_logical and self.node.outputs[0].aval.dtype != bool
        if self.axis in mixed and self.node.name in JOINS and not is_bitwise:
            return self.rule(join=JOINS[self.node.name])
        return self.unless_along(mixed)

    def along_last_axes(self) -> Rule | None:
        rank = len(self.node.inputs[0].shape)
        return self.unless_along(range(rank - len(self.params.get("fft_lengths", "mn")), rank))

    def window(self) -> Rule | None:
        names = ("window_dimensions", "window_strides", "base_dilation", "window_dilation")
        each = zip(self.params["padding"], *(self.params[name] for name in names), strict=True)
        return self.unless_along([a for a, own in enumerate(each) if own != ((0, 0), 1, 1, 1, 1)])

    def pad(self) -> Rule | None:
        return self.unless_along([a for a, x in enumerate(self.params["padding_config"]) if any(x)])

    def reshape(self) -> Rule | None:
        if self.params["dimensions"] is not None:
            return None
        # An example's stretch of the flattened array stays as long as it was.
        return self.rule(lambda x, axis: Fraction(1, math.prod(x.shape[axis + 1 :]) or 1))

    def slice(self) -> Rule | None:
        if self.axis is None or (self.params["strides"] or {self.axis: 1})[self.axis] != 1:
            return None
        return self.side_by_side(start=self.params["start_indices"][self.axis])

    def tile(self) -> Rule | None:
        if self.axis is None:  # a broadcast, as of a class token
            return self.rule() if self.node.inputs[0].shape[self.out_axis or 0] == 1 else None
        return self.side_by_side()

    def _covers_axis(self, window: Value) -> bool:
        """Whether a slice or an update spans the whole example axis of the first input."""
        own = self.node.inputs[0]
        return (
            self.axis is not None
            and window in self.axes
            and window.shape[self.axes[window]] == own.shape[self.axis]
        )

    def dynamic_slice(self) -> Rule | None:
        is_update = self.node.name == "dynamic_update_slice"
        window = self.node.inputs[1] if is_update else self.node.outputs[0]
        return self.rule() if self._covers_axis(window) and self.axes[window] == self.axis else None

    def dot_general(self) -> Rule | None:
        return self.rule(join="sum" if self.out_axis is None else None)

    def convolution(self) -> Rule | None:
        (batch, feature, *_), (_, kernel_input, *_), _ = self.params["dimension_numbers"]
        axes = self.axis, self.axes.get(self.node.inputs[1])
        if axes == (feature, kernel_input):  # as in the kernel's gradient
            return self.rule(join="sum") if self.params["feature_group_count"] == 1 else None
        return (
            self.rule() if axes == (batch, None) and self.params["batch_group_count"] == 1 else None
        )

    def gather(self) -> Rule | None:
        numbers, (_, indices) = self.params["dimension_numbers"], self.node.inputs
        if self.axis is None:
            return self.rule() if self.axes.get(indices, 1e9) < len(indices.shape) - 1 else None
        if self.axis in numbers.start_index_map:
            is_row = self.axis in numbers.collapsed_slice_dims
            return self._by_position(numbers.start_index_map) if is_row else None
        is_whole = self.params["slice_sizes"][self.axis] == self.node.inputs[0].shape[self.axis]
        return self.rule() if is_whole or self.axis in numbers.operand_batching_dims else None

    def scatter(self) -> Rule | None:
        numbers, (operand, indices, updates) = self.params["dimension_numbers"], self.node.inputs
        if self.axis is None:
            join, axis = _SCATTERS.get(self.node.name), self.axes.get(indices)
            is_listed = axis is not None and axis < len(indices.shape) - 1
            counts_once = join != "sum" or positions.is_zero(operand)
            return self.rule(join=join) if join and is_listed and counts_once else None
        if self.axis in numbers.scatter_dims_to_operand_dims:
            is_row = self.axis in numbers.inserted_window_dims
            return self._by_position(numbers.scatter_dims_to_operand_dims) if is_row else None
        is_window = indices not in self.axes and self.axis not in numbers.inserted_window_dims
        is_apart = is_window or self.axis in numbers.operand_batching_dims
        return self.rule() if is_apart and self._covers_axis(updates) else None

    def _by_position(self, indexed: Sequence[int]) -> Rule | None:
        """For `logits[arange(B), labels]`, where each example picks from its own row."""
        operand, indices, *updates = self.node.inputs
        columns, own = positions.columns_of(indices), indexed.index(self.axis or 0)
        if len(columns) != len(indexed) or not self._covers_axis(indices):
            return None
        if not positions.is_position(columns.pop(own), self.axes):
            return None
        run = positions.with_own_rows(self.node, self.comparison, own)
        return self.rule(inputs=[operand, *columns, *updates], run=run)

    def iota(self) -> Rule | None:
        if self.params["dimension"] != self.out_axis:
            return self.rule()
        return self.rule(run=positions.iota(self.node, self.comparison), is_positional=True)

    def random(self) -> Rule | None:
        """Only Threefry's draws depend on nothing but the key and their position."""
        key = self.node.outputs[0] if self.node.name == "random_seed" else self.node.inputs[0]
        if key.aval.dtype != jax.random.key_dtype("threefry2x32"):
            return None
        if key in self.axes or (self.node.name == "random_fold_in" and self.out_axis is not None):
            return self.rule()
        if self.node.name not in ("random_bits", "random_split"):
            return None
        run = positions.draws(self.node, self.comparison)
        return run and self.rule(run=run, is_positional=True)


_READERS: dict[str, Callable[[_Reader], Rule | None]] = {
    **dict.fromkeys(ELEMENTWISE, _Reader.rule),
    **dict.fromkeys(_MIXED_AXES, _Reader.along_axes),
    **dict.fromkeys((*_OF_MATRICES, "fft"), _Reader.along_last_axes),
    **dict.fromkeys(_WINDOWS, _Reader.window),
    **dict.fromkeys(("concatenate", "split"), _Reader.side_by_side),
    **dict.fromkeys(("dynamic_slice", "dynamic_update_slice"), _Reader.dynamic_slice),
    **dict.fromkeys((*_SCATTERS, "scatter", "scatter-mul", "scatter-sub"), _Reader.scatter),
    **dict.fromkeys(("random_bits", "random_split"), _Reader.random),
    **dict.fromkeys(("random_fold_in", "random_gamma", "random_seed"), _Reader.random),
    "conv_general_dilated": _Reader.convolution,
    "dot_general": _Reader.dot_general,
    "gather": _Reader.gather,
    "iota": _Reader.iota,
    "optimization_barrier": _Reader.rule,
    "pad": _Reader.pad,
    "reshape": _Reader.reshape,
    "slice": _Reader.slice,
    "tile": _Reader.tile,
}


def rule_for(node: Node, comparison: Comparison) -> Rule | None:
    """The rule of a node that has a twin and touches an example axis."""
    reader = _READERS.get(node.name)
    if reader is None or comparison.resized(node) is None:
        return None
    return reader(_Reader(node, comparison))


def opaque_rule(node: Node, comparison: Comparison) -> Rule | None:
    """The rule that a node would have, if its body keeps the examples apart."""
    arrays, axes = (*node.inputs, *node.outputs), comparison.axes
    ratios = {x: Fraction(x.shape[axes[x]]) for x in arrays if x in axes}
    return Rule(node.inputs, ratios) if comparison.fits(*node.inputs) else None
