"""Muon's direction: momentum, with every singular value of each matrix brought near 1."""

import dataclasses
import math
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.base import checks
from gradtx.base.dtypes import real_dtype, widen
from gradtx.base.numerics import above_zero, increment, safe_sqrt, zero_count
from gradtx.base.protocol import EmptyState, PyTree, Scalar, Transform
from gradtx.engine.flow import Flow
from gradtx.engine.leaf import Leaf, Moments
from gradtx.engine.rule import per_leaf
from gradtx.engine.scope import Scope
from gradtx.engine.stage import Pending, Stage, as_transform
from gradtx.optimizers.adam import first_moment, first_moment_scalars
from gradtx.sharding.matrices import map_matrices
from gradtx.tree.axes import MatrixAxes, holds_matrices
from gradtx.tree.norms import sum_of_squares
from gradtx.tree.paths import FlatTree
from gradtx.tree.selection import Choice, Selection, values_by_leaf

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


class MuonState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    mu: PyTree


def _momentum(
    g: jax.Array, leaf: Leaf, *, mu: jax.Array, **scalars: Any
) -> tuple[jax.Array, Moments]:
    mu, mu_hat = first_moment(g, mu, **scalars)
    return mu_hat, {"mu": mu}


def muon_momentum(beta: Scalar, mu_dtype: Any, nesterov: bool) -> Transform:
    """Adam's `m̂`, without its second moment."""
    beta, nesterov = checks.decay("beta", beta), checks.flag("nesterov", nesterov)
    mu_dtype = checks.storage_dtype("mu_dtype", mu_dtype)

    def begin(state: MuonState) -> tuple[MuonState, dict[str, Any]]:
        count = increment(state.count)
        return state._replace(count=count), first_moment_scalars(beta, count, nesterov)

    return per_leaf(
        _momentum,
        init=lambda leaves: MuonState(zero_count(), leaves.full(0, mu_dtype)),
        begin=begin,
        moments=["mu"],
        constants={"b1": beta},
    )


def _gram(x: jax.Array) -> jax.Array:
    return x @ x.conj().mT


def _divisor(x: jax.Array, preconditioning: str, eps: Scalar) -> jax.Array:
    """What to divide each matrix by, or each of its rows, so that no singular value exceeds 1."""
    if preconditioning == "frobenius":
        return safe_sqrt(sum_of_squares(x, 1))[:, None, None] + eps
    if preconditioning == "spectral":
        return jnp.linalg.matrix_norm(x, ord=2, keepdims=True) + eps
    if preconditioning == "aol":
        return jnp.sqrt(jnp.maximum(jnp.abs(_gram(x)).sum(-1, keepdims=True), eps))
    return jnp.sqrt(jnp.maximum(safe_sqrt(sum_of_squares(_gram(x), 1)), eps))[:, None, None]


def _newton_schulz(x: jax.Array, coefficients: jax.Array) -> tuple[jax.Array, None]:
    a, b, c = coefficients
    gram = _gram(x)
    return a * x + (b * gram + c * (gram @ gram)) @ x, None


class MatrixChoice:
    """Which leaves hold matrices, and along which of their axes."""

    def __init__(self, dimension_numbers: Any, stacked: Choice) -> None:
        self._subject = f"{checks.caller()}: the dimension numbers"
        self._numbers = dimension_numbers
        self._stacked = Selection.of("stacked", stacked, default=False)

    def of(self, tree: FlatTree, shapes: dict[int, tuple[int, ...]]) -> dict[int, MatrixAxes]:
        """The axes of those leaves, among the ones with these whole `shapes`, that hold any."""
        if self._numbers is None:
            layers = self._stacked.stacked_axes(tree, list(shapes))
            return {
                index: MatrixAxes.of_layer(shape, layers[index])
                for index, shape in shapes.items()
                if holds_matrices(shape, layers[index])
            }
        found = {}
        for index, given in values_by_leaf(self._subject, self._given, tree, list(shapes)).items():
            if given.numbers is not None:
                rows, columns = given.numbers.reduction_axis, given.numbers.output_axis
                if (axes := MatrixAxes.named(rows, columns, len(shapes[index]))) is None:
                    raise ValueError(
                        f'{self._subject} do not fit "{tree.paths[index]}" of shape '
                        f"{shapes[index]}. Name distinct axes that it has, or give None for Adam."
                    )
                found[index] = axes
        return found

    def among(self, scope: Scope, excluded: Selection) -> set[int]:
        """The positions of the parameters that hold matrices, apart from the `excluded` ones."""
        kept = scope.without(excluded, self._stacked.stacked_axes(scope.tree, scope.active))
        return set(self.of(scope.tree, {i: jnp.shape(scope.params[i]) for i in kept.active}))

    def _given(self, params: PyTree) -> PyTree:
        def is_entry(node: Any) -> bool:
            return node is None or hasattr(node, "reduction_axis")

        numbers = self._numbers
        if callable(numbers) and jax.tree_util.all_leaves([numbers]):
            numbers = numbers(params)
        return jax.tree.map(
            lambda node: _Given(node if is_entry(node) else None), numbers, is_leaf=is_entry
        )


@dataclasses.dataclass(frozen=True)
class _Given:
    """Makes one leaf of Optax's dimension numbers, which are a tuple, and of None."""

    numbers: Any


@dataclasses.dataclass(frozen=True, eq=False)
class _Orthogonalise(Stage):
    matrices: MatrixChoice
    coefficients: jax.Array | np.ndarray
    eps: Scalar
    preconditioning: str
    adaptive: bool
    consistent_rms: Scalar | None

    def init(self, scope: Scope) -> EmptyState:
        return EmptyState()

    def run(self, flow: Flow, scope: Scope, state: EmptyState) -> Pending:
        for index in scope.active:
            flow.check_open(index)
        views = self.matrices.of(scope.tree, {i: flow.whole_shape(i) for i in scope.active})
        updates = [widen(update) for update in flow.values(scope.only(views)).values()]
        splits = [flow.splits[index] for index in views]
        results = map_matrices(self._direction, updates, splits, list(views.values()))
        for index, result in zip(views, results, strict=True):
            flow.put(index, result)
        return lambda: state

    def _direction(self, stack: jax.Array) -> jax.Array:
        _, inputs, outputs = stack.shape
        # The products are cheapest with the short side first.
        x = stack.mT if inputs > outputs else stack
        eps = jnp.asarray(self.eps, real_dtype(x.dtype))
        x = x / _divisor(x, self.preconditioning, eps).astype(x.dtype)
        x, _ = jax.lax.scan(_newton_schulz, x, jnp.asarray(self.coefficients, x.dtype))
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


@checks.names_errors
def orthogonalise(
    ns_coeffs: Any = STANDARD,
    ns_steps: int = 5,
    eps: Scalar = 1e-8,
    *,
    adaptive: bool = False,
    preconditioning: Preconditioning = "frobenius",
    weight_dimension_numbers: Any = None,
    consistent_rms: Scalar | None = None,
    stacked: Choice = None,
) -> Transform:
    """Turn each matrix `USVᵀ` into nearly `UVᵀ`, times `√max(1, columns/rows)`. Vectors pass.

    After `X ← X / (‖X‖ + ε)`, each Newton-Schulz step is `X ← aX + (bA + cA²)X` with `A = XXᵀ`.
    A kernel's matrix is its first or last axis, whichever is longer, against all the others. On a
    mesh or under `shard_optimizer`, the matrices are dealt out among the devices.

    Args:
        ns_coeffs: `(a, b, c)`, or one such row for each step, or "standard" or "dion".
        ns_steps: The number of steps.
        eps: `ε`.
        adaptive: Whether to multiply the result by its inner product with the input.
        preconditioning: The first division: by the "frobenius", "spectral" or "schatten" (4) norm,
            or row by row ("aol").
        weight_dimension_numbers: To name the axes yourself: a (prefix) tree of
            `optax.contrib.MuonDimensionNumbers` and None, or a function that gives one.
        consistent_rms: If given, scale each matrix to about this root mean square instead.
        stacked: The leaves whose leading axis counts layers or experts.

    Examples:
        >>> tx, matrix = gradtx.orthogonalise("dion"), jnp.diag(jnp.array([30.0, -1.0]))
        >>> np.diag(tx.update(matrix, tx.init(matrix))[0]).round(1).tolist()
        [1.0, -1.0]
    """
    checks.one_of("preconditioning", preconditioning, ("frobenius", "spectral", "aol", "schatten"))
    rms = None if consistent_rms is None else checks.positive("consistent_rms", consistent_rms)
    return as_transform(
        _Orthogonalise(
            MatrixChoice(weight_dimension_numbers, stacked),
            _coefficients(ns_coeffs, ns_steps),
            above_zero(checks.non_negative("eps", eps)),
            preconditioning,
            checks.flag("adaptive", adaptive),
            rms,
        )
    )
