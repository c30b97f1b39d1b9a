"""The part of `large_batch_optimizer` that reads the model: a method and a step for each leaf."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gradtx.base import Scalar, ScalarOrSchedule, Transform, checks
from gradtx.base.dtypes import is_trainable
from gradtx.combinators.chain import chain, optimizer
from gradtx.combinators.masks import Partition
from gradtx.engine import (
    Flow,
    Pending,
    Scope,
    Stage,
    as_stage,
    as_transform,
    declare_state,
    per_leaf,
)
from gradtx.engine.declarations import instances
from gradtx.optimizers import step_sizes
from gradtx.optimizers.adam import scale_by_adam
from gradtx.optimizers.choice import LARGEST_BLOCK, Costs, Method, untraced_method
from gradtx.optimizers.learning_rate import multiply, scale_by_learning_rate
from gradtx.optimizers.matrix_rule import PerMatrix
from gradtx.optimizers.muon import muon_momentum
from gradtx.optimizers.newton_schulz import orthogonalise_times_norm
from gradtx.optimizers.shampoo import scale_by_shampoo
from gradtx.optimizers.stale_momentum import momentum_of_share_norm
from gradtx.optimizers.weight_decay import add_decayed_weights
from gradtx.optimizers.whitened_muon import (
    WhitenedMuonState,
    scale_by_whitened_muon,
    whitened_blocks,
)
from gradtx.tree import Axes, AxisSpec, Selection
from gradtx.tree.axes import Role
from gradtx.tree.axis_spec import traced_roles
from gradtx.tree.matrices import tokens_on_average

_B2 = 0.95
# Small, because the clipped gradient is.
_EPS = 1e-12
_SMALLEST_BLOCK = 256
_TABLES = {"embedding", "tied"}
# The kinds of leaf that take each method's direction. The others take Adam's.
_KINDS_OF = {
    "whitened": ("matrix", "embedding", "head"),
    "shampoo": ("matrix", "embedding"),
    "muon": ("matrix",),
    "adamw": (),
}


_UPGRADE = (
    "If large_batch_optimizer made this state, give dp.init a batch only if that run did, and pass "
    "that run's method=. For a state from an earlier release, the changelog gives the chain or the "
    "axes that continue it."
)


@declare_state("large_batch_optimizer", upgrade=_UPGRADE, recipe_2="inner")
class LargeBatchState(NamedTuple):
    recipe_2: Any


@declare_state("large_batch_optimizer", upgrade=_UPGRADE, whitened="inner")
class WhitenedRecipeState(NamedTuple):
    whitened: Any


@declare_state("large_batch_optimizer", upgrade=_UPGRADE, traced="inner")
class TracedRecipeState(NamedTuple):
    """That of a run whose step sizes depend on the traced loss, so that it cannot go on without."""

    traced: Any


class _Sizes(NamedTuple):
    """The rules for a method's step sizes, each with its factor on the learning rate."""

    matrix: tuple[Any, float]
    head: tuple[Any, float] = step_sizes.over_inputs, 96
    embedding: float = 30


_SIZES = {
    "whitened": _Sizes((step_sizes.by_first_size, 14), (step_sizes.by_first_size, 20), 55),
    "shampoo": _Sizes((step_sizes.spectral, 14)),
    "muon": _Sizes((step_sizes.spectral, 5)),
    "adamw": _Sizes((step_sizes.over_inputs, 64)),
}
_TRACED_ADAMW = _Sizes((step_sizes.over_root_of_inputs, 13), (step_sizes.over_root_of_inputs, 20))


class _Choice(NamedTuple):
    """What the recipe decides for a model."""

    method: Method
    block_size: int
    refresh_every: int = 1
    is_traced_adamw: bool = False
    decays_more: bool = False

    @property
    def state_class(self) -> Any:
        if self.is_traced_adamw or self.decays_more:
            return TracedRecipeState
        return WhitenedRecipeState if self.method == "whitened" else LargeBatchState


@dataclasses.dataclass(frozen=True, eq=False)
class ByRole(Stage):
    """The recipe after clipping, which it builds when it sees the leaves."""

    batch_size: int
    total_steps: int
    tokens_per_example: int | None
    method: Method | None
    learning_rates: Mapping[Method, ScalarOrSchedule]
    factors: Mapping[str, Scalar]
    momentum: Scalar
    weight_decays: tuple[ScalarOrSchedule, ScalarOrSchedule]  # without BatchNorm, and with it
    excluded: Selection
    axes: AxisSpec

    def holds(self, kind: type[Stage]) -> bool:
        """Its parts do not exist yet."""
        return kind is PerMatrix or super().holds(kind)

    def init(self, scope: Scope) -> Any:
        stage, choice = self._stage(scope)
        return choice.state_class(stage.init(scope))

    def run(self, flow: Flow, scope: Scope, state: Any) -> Pending:
        if not isinstance(state, LargeBatchState | WhitenedRecipeState | TracedRecipeState):
            raise ValueError(f"large_batch_optimizer: its init did not make this state. {_UPGRADE}")
        pending = self._stage(scope, state)[0].run(flow, scope, state[0])
        return lambda: type(state)(pending())

    @checks.blaming("large_batch_optimizer")
    def _stage(self, scope: Scope, state: Any = None) -> tuple[Stage, _Choice]:
        tree, rest = scope.tree, scope.apart_from(scope.chosen(self.excluded).active)
        traced = {i: traced_roles()[k] for i, k in enumerate(tree.keys) if k in traced_roles()}
        # The whole model counts, so that freezing a leaf does not change how the others move.
        model = self.axes.found(tree, [i for i, x in enumerate(tree.leaves) if is_trainable(x)])
        views = {i: model.get(i, own) for i, own in self.axes.matrices(tree, rest.active).items()}
        self.axes.refuse_doubtful_kinds(tree, model, views)
        self.axes.assume(tree, views, kinds=True)
        roles: dict[int, Any] = dict.fromkeys(scope.active, "vector")
        roles |= {i: "head" if axes.kind == "tied" else axes.kind for i, axes in views.items()}
        choice = self._choice(tree.shapes, model, traced, state)
        checks.require(
            state is None or isinstance(state, choice.state_class),
            "this state was made with the traced loss, or for another method. Call "
            "dp.init(params, batch=batch) on this data_parallel first. Shapes will do.",
        )
        spec = AxisSpec(reader=lambda tree, among: {i: views.get(i, Axes()) for i in among})
        directions = dict.fromkeys(self.factors, "adamw")
        directions |= dict.fromkeys(_KINDS_OF[choice.method], choice.method)
        steps = optimizer(
            _partition(self._directions(choice, spec), {i: directions[roles[i]] for i in roles}),
            _partition(self._sizes(choice, spec), roles),
            scale_by_learning_rate(self.learning_rates[choice.method]),
        )
        return as_stage("the recipe", steps), choice

    def _choice(
        self,
        shapes: Sequence[tuple[int, ...]],
        model: Mapping[int, Axes],
        traced: Mapping[int, Role],
        state: Any,
    ) -> _Choice:
        widths: dict[Any, int] = {}
        for index, axes in model.items():
            widths[axes.kind] = max(widths.get(axes.kind, 1), min(axes.sides(shapes[index])))
        width = widths.get("matrix") or max(widths.values(), default=1)
        guess = self.tokens_per_example or (width if widths.keys() & _TABLES else 1)
        method = self.method or untraced_method(self.batch_size * guess, width)
        block_size = min(max(4 * width, _SMALLEST_BLOCK), LARGEST_BLOCK)
        matrices = [
            whitened_blocks(shapes[i], x, LARGEST_BLOCK) for i, x in model.items() if x.inputs
        ]
        if not matrices:
            return _Choice(method, block_size)
        seen = self.tokens_per_example or tokens_on_average((shapes[i], traced[i]) for i in traced)
        costs = Costs.of(matrices, self.batch_size * (seen or guess))
        # Whitened Muon's state, or one from before the trace was read, decides for itself.
        if traced and not self.method:
            if instances(state, WhitenedMuonState):
                method = "whitened"
            elif not isinstance(state, LargeBatchState) or costs.method() == "muon":
                method = costs.method()
        is_traced = bool(traced) and not isinstance(state, LargeBatchState)
        return _Choice(
            method,
            LARGEST_BLOCK if method == "whitened" else block_size,
            costs.refresh_every(self.total_steps),
            is_traced_adamw=is_traced and method == "adamw",
            decays_more=is_traced and any(role.has_statistics for role in traced.values()),
        )

    def _directions(self, choice: _Choice, spec: AxisSpec) -> dict[str, Transform]:
        """Also those that no leaf uses, so that the state's outline is the same for every model."""
        beta, size = self.momentum, choice.block_size
        adam = {"adamw": scale_by_adam(beta, _B2, _EPS, nesterov=True)}
        if choice.method == "whitened":
            every = choice.refresh_every
            return {"whitened": scale_by_whitened_muon(beta, refresh_every=every, axes=spec)} | adam
        return {
            "shampoo": scale_by_shampoo(beta, beta, stronger=True, block_size=size, axes=spec),
            "muon": chain(
                muon_momentum(beta, None, True, rule=momentum_of_share_norm, axes=spec),
                orthogonalise_times_norm(spec),
            ),
        } | adam

    def _sizes(self, choice: _Choice, spec: AxisSpec) -> dict[str, Transform]:
        def scaled(role: str, rule: Any, factor: float) -> Transform:
            keeps_rms = rule in (step_sizes.times_first_rms, step_sizes.by_first_size)
            state: Any = {"init": step_sizes.unset, "needs_params": True} if keeps_rms else {}
            constants = {"factor": factor * self.factors[role]}
            return per_leaf(rule, constants=constants, axes=spec, **state)

        method = choice.method
        sizes = _TRACED_ADAMW if choice.is_traced_adamw else _SIZES[method]
        rows = step_sizes.unit_rms if method == "whitened" else step_sizes.by_token
        is_by_matrix = "embedding" in _KINDS_OF[method]
        decay = add_decayed_weights(self.weight_decays[choice.decays_more])
        return {
            "matrix": chain(scaled("matrix", *sizes.matrix), decay),
            "embedding": chain(
                per_leaf(rows, constants={"size": choice.block_size}, mask=is_by_matrix, axes=spec),
                scaled("embedding", step_sizes.times_first_rms, sizes.embedding),
            ),
            "head": chain(scaled("head", *sizes.head), decay),
            "vector": scaled("vector", multiply, 1),
        }


def _partition(transforms: Mapping[str, Transform], labels: Mapping[int, str]) -> Transform:
    stages: Any = {label: as_stage(label, tx) for label, tx in transforms.items()}
    return as_transform(Partition(stages, lambda scope: labels))
