"""Muon's direction: every singular value of each matrix, brought near 1."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.base import EmptyState, Scalar, Transform, checks
from gradtx.base.dtypes import real_dtype, widen
from gradtx.base.numerics import above_zero, safe_sqrt
from gradtx.engine import Flow, Pending, Scope, Stage, as_transform
from gradtx.sharding.matrices import map_matrices
from gradtx.tree import Axes, AxesByGlob, AxisSpec, Choice, FlatTree
from gradtx.tree.norms import sum_of_squares
from gradtx.tree.patterns import values_by_leaf

Preconditioning: TypeAlias = Literal["frobenius", "spectral", "aol", "schatten"]

# Jordan et al. (2024) chose these for the steepest slope at 0. Those of Dion (Ahn et al., 2025)
# differ from step to step, and end closer to 1.
STANDARD = (3.4445, -4.7750, 2.0315)
_PRESETS = {
    "standard": STANDARD,
    "dion": (
        (4.0848, -6.8946, 2.9270),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ),
}


def _gram(x: jax.Array) -> jax.Array:
    return x @ x.conj().mT


def _divisor(x: jax.Array, preconditioning: str, eps: Scalar) -> jax.Array:
    """What to divide each matrix by, or each of its rows, so that no singular value exceeds 1."""
    if preconditioning == "frobenius":
        return safe_sqrt(sum_of_squares(x, (1, 2))) + eps
    if preconditioning == "spectral":
        return jnp.linalg.matrix_norm(x, ord=2, keepdims=True) + eps
    if preconditioning == "aol":
        return jnp.sqrt(jnp.maximum(jnp.abs(_gram(x)).sum(-1, keepdims=True), eps))
    return jnp.sqrt(jnp.maximum(safe_sqrt(sum_of_squares(_gram(x), (1, 2))), eps))


def _newton_schulz(x: jax.Array, coefficients: jax.Array) -> jax.Array:
    a, b, c = coefficients
    gram = _gram(x)
    return a * x + (b * gram + c * (gram @ gram)) @ x


def _from_dimension_numbers(numbers: Any, tree: FlatTree, among: Sequence[int]) -> dict[int, Axes]:
    def is_entry(node: Any) -> bool:
        return node is None or hasattr(node, "reduction_axis")

    def axes(node: Any) -> Axes:
        if node is None or not is_entry(node):
            return Axes(kind="vector")
        return Axes(inputs=node.reduction_axis, outputs=node.output_axis)

    if callable(numbers) and jax.tree_util.all_leaves([numbers]):
        numbers = numbers(tree.tree)
    given = jax.tree.map(axes, numbers, is_leaf=is_entry)
    return values_by_leaf(f"{checks.caller()}: the dimension numbers", given, tree, among)


def matrix_axes(stacked: Choice, axes: AxesByGlob, dimension_numbers: Any) -> AxisSpec:
    """Muon's three ways to say what the axes mean, as one."""
    if dimension_numbers is None:
        return AxisSpec.of(stacked, axes)
    reader = functools.partial(_from_dimension_numbers, dimension_numbers)
    return AxisSpec(stacked, axes, checks.blaming(checks.caller())(reader))


@dataclasses.dataclass(frozen=True, eq=False)
class _Orthogonalise(Stage):
    axes: AxisSpec
    coefficients: jax.Array | np.ndarray
    eps: Scalar
    preconditioning: str
    adaptive: bool
    consistent_rms: Scalar | None

    def init(self, scope: Scope) -> EmptyState:
        self.axes.matrices(scope.tree, scope.active)  # an ambiguous leaf is reported here
        return EmptyState()

    def run(self, flow: Flow, scope: Scope, state: EmptyState) -> Pending:
        found = self.axes.matrices(scope.tree, scope.active)
        scope = scope.only(found)
        updates = [widen(update) for update in flow.values(scope).values()]
        flow.require_known_shards(scope)
        splits = [scope.split(index) for index in found]
        results = map_matrices(self._direction, updates, splits, list(found.values()))
        for index, result in zip(found, results, strict=True):
            flow.put(index, result)
        return lambda: state

    def _direction(self, stack: jax.Array) -> jax.Array:
        _, inputs, outputs = stack.shape
        # The products are cheapest with the short side first.
        x = stack.mT if inputs > outputs else stack
        eps = jnp.asarray(self.eps, real_dtype(x.dtype))
        x = x / _divisor(x, self.preconditioning, eps).astype(x.dtype)
        # Unrolled, the first and last steps fuse with their neighbours.
        for coefficients in jnp.asarray(self.coefficients, x.dtype):
            x = _newton_schulz(x, coefficients)
        x = x.mT if inputs > outputs else x
        if self.adaptive:
            x *= jnp.sum(stack.conj() * x, axis=(1, 2), keepdims=True)
        if self.consistent_rms is None:
            return math.sqrt(max(1, outputs / inputs)) * x
        return jnp.asarray(self.consistent_rms * math.sqrt(max(inputs, outputs)), x.dtype) * x


def _coefficients(ns_coeffs: Any, ns_steps: int) -> jax.Array | np.ndarray:
    """One row of three for each step."""
    steps = checks.count("ns_steps", ns_steps)
    if isinstance(ns_coeffs, str):
        checks.one_of("ns_coeffs", ns_coeffs, _PRESETS)
        ns_coeffs = _PRESETS[ns_coeffs]
    arrays: Any = jnp if checks.is_traced(*jax.tree.leaves(ns_coeffs)) else np
    table = arrays.asarray(ns_coeffs, float)
    checks.require(
        table.shape[-1:] == (3,) and (table.ndim == 1 or (table.ndim == 2 and len(table) <= steps)),
        f"ns_coeffs must be three numbers, or at most ns_steps={steps} rows of three.",
    )
    checks.require(arrays.isfinite(table).all(), "ns_coeffs must be finite.")
    return arrays.tile(table, (steps, 1)) if table.ndim == 1 else table


@checks.checked
def orthogonalise(
    ns_coeffs: Any = STANDARD,
    ns_steps: int = 5,
    eps: checks.NonNegative = 1e-8,
    *,
    adaptive: bool = False,
    preconditioning: Preconditioning = "frobenius",
    weight_dimension_numbers: Any = None,
    consistent_rms: checks.Positive | None = None,
    stacked: Choice = None,
    axes: AxesByGlob = None,
) -> Transform:
    """Turn each matrix `USVᵀ` into nearly `UVᵀ`, times `√max(1, outputs/inputs)`. Vectors pass.

    After `X ← X / (‖X‖ + ε)`, each Newton-Schulz step is `X ← aX + (bA + cA²)X` with `A = XXᵀ`.
    The matrices are those that `find_axes` shows, and an ambiguous leaf is refused. On a mesh or
    under `shard_optimizer`, each matrix is orthogonalised on one device.

    Args:
        ns_coeffs: `(a, b, c)`, or one such row for each step, or "standard" or "dion".
        ns_steps: The number of steps.
        eps: `ε`.
        adaptive: Whether to multiply the result by its inner product with the input.
        preconditioning: The first division: by the "frobenius", "spectral" or "schatten" (4) norm,
            or row by row ("aol").
        weight_dimension_numbers: Optax's way to name the axes: a (prefix) tree of
            `optax.contrib.MuonDimensionNumbers` and None, or a function that gives one.
        consistent_rms: If given, scale each matrix to about this root mean square instead.
        stacked: The leaves whose leading axis counts layers or experts.
        axes: `Axes` by glob, for what `find_axes` cannot tell.

    Examples:
        >>> tx, matrix = gradtx.orthogonalise("dion"), jnp.diag(jnp.array([30.0, -1.0]))
        >>> np.diag(tx.update(matrix, tx.init(matrix))[0]).round(1).tolist()
        [1.0, -1.0]
    """
    return as_transform(
        _Orthogonalise(
            matrix_axes(stacked, axes, weight_dimension_numbers),
            _coefficients(ns_coeffs, ns_steps),
            above_zero(eps),
            preconditioning,
            adaptive,
            consistent_rms,
        )
    )
