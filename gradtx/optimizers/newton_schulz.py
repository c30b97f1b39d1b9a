"""Muon's direction: every singular value of each matrix, brought near 1."""

import functools
import math
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.base import Scalar, Transform, checks
from gradtx.base.dtypes import real_dtype
from gradtx.base.numerics import above_zero, safe_sqrt
from gradtx.engine import Moments
from gradtx.optimizers.matrix_rule import per_matrix
from gradtx.tree import Axes, AxesByGlob, AxisSpec, Choice, FlatTree
from gradtx.tree.matrices import Matrix
from gradtx.tree.norms import sum_of_squares
from gradtx.tree.patterns import values_by_leaf

type Preconditioning = Literal["frobenius", "spectral", "aol", "schatten"]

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
    """What to divide the matrix by, or each of its rows, so that no singular value exceeds 1."""
    if preconditioning == "frobenius":
        return safe_sqrt(sum_of_squares(x, (0, 1))) + eps
    if preconditioning == "spectral":
        return jnp.linalg.matrix_norm(x, ord=2, keepdims=True) + eps
    if preconditioning == "aol":
        return jnp.sqrt(jnp.maximum(jnp.abs(_gram(x)).sum(-1, keepdims=True), eps))
    return jnp.sqrt(jnp.maximum(safe_sqrt(sum_of_squares(_gram(x), (0, 1))), eps))


def _newton_schulz(x: jax.Array, coefficients: jax.Array) -> jax.Array:
    # Iterating on the Gram matrix alone is cheaper, but under the TF32 and bfloat16 products of
    # accelerators it has a hundred times the error. Unrolled, the ends fuse with their neighbours.
    for a, b, c in coefficients:
        gram = _gram(x)
        x = a * x + (b * gram + c * (gram @ gram)) @ x
    return x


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


def _direction(
    update: jax.Array,
    matrix: Matrix,
    *,
    coefficients: jax.Array,
    eps: Scalar,
    preconditioning: str,
    adaptive: bool,
    consistent_rms: Scalar | None,
) -> tuple[jax.Array, Moments]:
    # The products are cheapest with the short side first.
    is_tall = matrix.inputs > matrix.outputs
    x = update.T if is_tall else update
    x = _newton_schulz(x / _divisor(x, preconditioning, eps), coefficients)
    x = x.T if is_tall else x
    if adaptive:
        x *= jnp.sum(update.conj() * x)
    return step_size(matrix, x.shape, consistent_rms) * x, {}


def standard_direction(update: jax.Array, matrix: Matrix) -> jax.Array:
    """What `orthogonalise` makes of one block, with its defaults and no `ε`."""
    settings: Any = {"preconditioning": "frobenius", "adaptive": False, "consistent_rms": None}
    steps = jnp.asarray([STANDARD] * 5, real_dtype(update.dtype))
    return _direction(update, matrix, coefficients=steps, eps=above_zero(0), **settings)[0]


def _direction_times_norm(update: jax.Array, matrix: Matrix) -> tuple[jax.Array, Moments]:
    return _divisor(update, "frobenius", 0) * standard_direction(update, matrix), {}


def orthogonalise_times_norm(axes: AxisSpec) -> Transform:
    """`orthogonalise` with its defaults, times the Frobenius norm that each matrix had."""
    return per_matrix(_direction_times_norm, axes=axes)


def step_size(matrix: Matrix, block: Sequence[int], consistent_rms: Scalar | None) -> Scalar:
    """What multiplies a block whose singular values are at most about 1."""
    if consistent_rms is not None:
        return consistent_rms * math.sqrt(max(block))
    # Blocks that all point one way add up to a spectral norm of √blocks.
    return math.sqrt(max(1, matrix.outputs / matrix.inputs) / matrix.blocks)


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
    The matrices are those of `per_matrix`, and an ambiguous leaf is refused.

    Sources: [Jordan et al., 2024](https://kellerjordan.github.io/posts/muon/) and
    [Liu et al., 2025](https://arxiv.org/abs/2502.16982).

    Args:
        ns_coeffs: `(a, b, c)`, or one such row for each step, or "standard" or "dion". The
            default is `(3.4445, -4.7750, 2.0315)`.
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
    constants = {
        "coefficients": _coefficients(ns_coeffs, ns_steps),
        "eps": above_zero(eps),
        "preconditioning": preconditioning,
        "adaptive": adaptive,
        "consistent_rms": consistent_rms,
    }
    spec = matrix_axes(stacked, axes, weight_dimension_numbers)
    return per_matrix(_direction, constants=constants, axes=spec)
