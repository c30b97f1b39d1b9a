"""The part of `large_batch_optimizer` that reads the model: a method and a step for each leaf."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from gradtx.base import PyTree, Scalar, ScalarOrSchedule, Transform, checks
from gradtx.base.dtypes import is_trainable
from gradtx.base.numerics import abs_square, safe_sqrt
from gradtx.combinators.chain import chain, optimizer
from gradtx.combinators.masks import Partition
from gradtx.engine import (
    Flow,
    Leaf,
    Moments,
    Pending,
    Scope,
    Stage,
    as_stage,
    as_transform,
    declare_state,
    per_leaf,
)
from gradtx.optimizers.adam import scale_by_adam
from gradtx.optimizers.learning_rate import multiply, scale_by_learning_rate
from gradtx.optimizers.matrix_rule import PerMatrix
from gradtx.optimizers.muon import muon_momentum
from gradtx.optimizers.newton_schulz import orthogonalise_times_norm, step_size
from gradtx.optimizers.shampoo import scale_by_shampoo
from gradtx.optimizers.stale_momentum import momentum_of_share_norm
from gradtx.optimizers.weight_decay import add_decayed_weights
from gradtx.tree import Axes, AxisSpec, Selection
from gradtx.tree.matrices import Matrices

type Method = Literal["shampoo", "muon", "adamw"]

_B2 = 0.95
# Small, because the clipped gradient is.
_EPS = 1e-12
_SMALLEST_BLOCK, _LARGEST_BLOCK = 256, 1024
_LEAST_EMBEDDING = 0.01


_UPGRADE = (
    "If gradtx 0.2's large_batch_optimizer made this state: the recipe has changed, and the "
    "changelog gives the chain that continues it."
)


@declare_state("large_batch_optimizer", upgrade=_UPGRADE, recipe_2="inner")
class LargeBatchState(NamedTuple):
    recipe_2: Any


@declare_state("embedding_scale", first_rms="moment")
class EmbeddingScaleState(NamedTuple):
    first_rms: PyTree  # 0 until the first step


def _unset(leaves: Scope) -> EmbeddingScaleState:
    return EmbeddingScaleState(
        leaves.full(0, jnp.float32, real=True, without=lambda shape, axes: axes.own(len(shape)))
    )


def _times_first_rms(g: jax.Array, leaf: Leaf, *, first_rms: jax.Array, factor: Scalar) -> Any:
    own = leaf.axes.own(len(leaf.shape))
    rms = jnp.maximum(safe_sqrt(leaf.mean(abs_square(leaf.param), own)), _LEAST_EMBEDDING)
    first_rms = jnp.where(first_rms == 0, rms, first_rms)
    return factor * first_rms * g, {"first_rms": first_rms}


def _by_token(g: jax.Array, leaf: Leaf, *, size: int) -> tuple[jax.Array, Moments]:
    """Shampoo's direction, with a root mean square of at most 2 in each token's row."""
    matrices = Matrices(leaf.shape, leaf.axes, size)
    matrix, block = matrices.parts[0], (matrices.rows.length, matrices.columns[0].length)
    return 2 * math.sqrt(block[1]) / step_size(matrix, block, None) * g, {}


def _over_inputs(g: jax.Array, leaf: Leaf, *, factor: Scalar) -> tuple[jax.Array, Moments]:
    inputs, outputs = leaf.axes.sides(leaf.shape)
    # As a head, a tied embedding sums over its columns.
    return factor / (outputs if leaf.axes.kind == "tied" else inputs) * g, {}


def _spectral(g: jax.Array, leaf: Leaf, *, factor: Scalar) -> tuple[jax.Array, Moments]:
    inputs, outputs = leaf.axes.sides(leaf.shape)
    return factor * math.sqrt(min(4 * outputs / inputs, 1)) * g, {}


@dataclasses.dataclass(frozen=True, eq=False)
class ByRole(Stage):
    """The recipe after clipping, which it builds when it sees the leaves."""

    batch_size: int
    tokens_per_example: int | None
    method: Method | None
    learning_rates: Mapping[Method, ScalarOrSchedule]
    factors: Mapping[str, Scalar]
    momentum: Scalar
    weight_decay: ScalarOrSchedule
    excluded: Selection
    axes: AxisSpec

    def holds(self, kind: type[Stage]) -> bool:
        """Its parts do not exist yet."""
        return kind is PerMatrix or super().holds(kind)

    def init(self, scope: Scope) -> LargeBatchState:
        return LargeBatchState(self._stage(scope).init(scope))

    def run(self, flow: Flow, scope: Scope, state: Any) -> Pending:
        if not isinstance(state, LargeBatchState):
            raise ValueError(f"large_batch_optimizer: its init did not make this state. {_UPGRADE}")
        pending = self._stage(scope).run(flow, scope, state.recipe_2)
        return lambda: LargeBatchState(pending())

    @checks.blaming("large_batch_optimizer")
    def _stage(self, scope: Scope) -> Stage:
        tree, rest = scope.tree, scope.apart_from(scope.chosen(self.excluded).active)
        # The whole model counts, so that freezing a leaf does not change how the others move.
        model = self.axes.found(tree, [i for i, x in enumerate(tree.leaves) if is_trainable(x)])
        views = {i: model.get(i, own) for i, own in self.axes.matrices(tree, rest.active).items()}
        self.axes.refuse_doubtful_kinds(tree, model, views)
        self.axes.assume(tree, views, kinds=True)
        roles: dict[int, Any] = dict.fromkeys(scope.active, "vector")
        roles |= {i: "head" if axes.kind == "tied" else axes.kind for i, axes in views.items()}
        widths: dict[Any, int] = {}
        for index, axes in model.items():
            short = min(axes.sides(tree.shapes[index]))
            widths[axes.kind] = max(widths.get(axes.kind, 1), short)
        width = widths.get("matrix") or max(widths.values(), default=1)
        has_tokens = "embedding" in widths or "tied" in widths
        tokens = self.batch_size * (self.tokens_per_example or (width if has_tokens else 1))
        method = self.method or _affordable(tokens, width)
        block_size = min(max(4 * width, _SMALLEST_BLOCK), _LARGEST_BLOCK)
        spec = AxisSpec(reader=lambda tree, among: {i: views.get(i, Axes()) for i in among})
        whitened = "shampoo" if method == "shampoo" else "adamw"
        directions = {"matrix": method, "embedding": whitened, "head": "adamw", "vector": "adamw"}
        return as_stage(
            "the recipe",
            optimizer(
                _partition(
                    self._directions(block_size, spec), {i: directions[roles[i]] for i in roles}
                ),
                _partition(self._sizes(method, block_size, spec), roles),
                scale_by_learning_rate(self.learning_rates[method]),
            ),
        )

    def _directions(self, block_size: int, spec: AxisSpec) -> dict[str, Transform]:
        """All of them, used or not, so that the state's outline is the same for every model."""
        beta = self.momentum
        return {
            "shampoo": scale_by_shampoo(
                beta, beta, stronger=True, block_size=block_size, axes=spec
            ),
            "muon": chain(
                muon_momentum(beta, None, True, rule=momentum_of_share_norm, axes=spec),
                orthogonalise_times_norm(spec),
            ),
            "adamw": scale_by_adam(beta, _B2, _EPS, nesterov=True),
        }

    def _sizes(self, method: Method, block_size: int, spec: AxisSpec) -> dict[str, Transform]:
        def scaled(role: str, rule: Any, factor: float, **more: Any) -> Transform:
            constants = {"factor": factor * self.factors[role]}
            return per_leaf(rule, constants=constants, axes=spec, **more)

        hidden = {"shampoo": (_spectral, 14), "muon": (_spectral, 5), "adamw": (_over_inputs, 64)}
        decay = add_decayed_weights(self.weight_decay)
        return {
            "matrix": chain(scaled("matrix", *hidden[method]), decay),
            "embedding": chain(
                per_leaf(
                    _by_token, constants={"size": block_size}, mask=method == "shampoo", axes=spec
                ),
                scaled("embedding", _times_first_rms, 30, init=_unset, needs_params=True),
            ),
            "head": chain(scaled("head", _over_inputs, 96), decay),
            "vector": scaled("vector", multiply, 1),
        }


def _partition(transforms: Mapping[str, Transform], labels: Mapping[int, str]) -> Transform:
    stages: Any = {label: as_stage(label, tx) for label, tx in transforms.items()}
    return as_transform(Partition(stages, lambda scope: labels))


def _affordable(tokens: int, width: int) -> Method:
    """The strongest method whose arithmetic stays below the gradient's, of 6 for each token."""
    if tokens >= 128 * min(width, _LARGEST_BLOCK):
        return "shampoo"
    return "muon" if tokens >= 8 * width else "adamw"
