"""Muon in the coordinates that whiten each matrix's inputs and its outputs' gradients.

Shampoo learns its factors from the mean gradient, which changes with every step. These factors are
covariances over tokens, which a large batch measures well and which change slowly. So `update`
only reads their roots, and a separate program refreshes them every few steps: `refresh.py` has
its arithmetic, and `train/whitening.py` measures the covariances.
"""

import contextvars
import dataclasses
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradtx.base import PyTree, Transform, checks
from gradtx.base.context import setting
from gradtx.base.numerics import abs_square, divide_or, safe_sqrt
from gradtx.base.roots import within_one
from gradtx.engine import Moments, Scope, as_stage, as_transform, declare_state
from gradtx.optimizers.factors import first_side, unpacked
from gradtx.optimizers.matrix_rule import Blocks, PerMatrix
from gradtx.optimizers.muon import muon_momentum
from gradtx.optimizers.newton_schulz import standard_direction
from gradtx.optimizers.stale_momentum import step_share
from gradtx.tree import Axes, AxesByGlob, AxisSpec, Choice, Keys
from gradtx.tree.matrices import Matrices, Matrix


@declare_state("whitened_muon", inputs="block", outputs="block")
class WhitenedMuonState(NamedTuple):
    """For each row and each column of blocks, a covariance and its root, packed as Shampoo's."""

    inputs: PyTree
    outputs: PyTree


class Whitened(NamedTuple):
    """What a refresh must know about a leaf."""

    matrices: Matrices
    refresh_every: int


_collected: contextvars.ContextVar[dict[Keys, Whitened]] = contextvars.ContextVar("whitened")


def collecting_whitened() -> AbstractContextManager[dict[Keys, Whitened]]:
    """Gather the leaves that the transforms initialised in here whiten."""
    return setting(_collected, {})


def whitened_blocks(shape: tuple[int, ...], axes: Axes, block_size: int) -> Matrices:
    """A narrow matrix has shorter blocks, or its covariances would be far larger than itself."""
    return Matrices(shape, axes, min(block_size, max(16 * min(axes.sides(shape)), 256)))


@dataclasses.dataclass(frozen=True, eq=False)
class _WhitenedMuon(PerMatrix):
    refresh_every: int
    is_fixed = True

    def _found(self, scope: Scope) -> tuple[Scope, dict[int, Axes], dict[int, Matrices]]:
        scope, views, _ = super()._found(scope)
        shapes, size = scope.tree.shapes, self.block_size or 0
        return scope, views, {i: whitened_blocks(shapes[i], x, size) for i, x in views.items()}

    def init(self, scope: Scope) -> Any:
        for index, matrices in self._found(scope)[2].items():
            own = Whitened(matrices, self.refresh_every)
            if _collected.get({}).setdefault(scope.tree.keys[index], own) != own:
                raise ValueError(
                    f'{self.name}: two transforms whiten "{scope.tree.paths[index]}" in different '
                    "ways. Give them the same axes, block_size and refresh_every."
                )
        return super().init(scope)


def _first_state(blocks: Blocks) -> WhitenedMuonState:
    return WhitenedMuonState(
        blocks.each_side(lambda block: first_side(block, 0), 0),
        blocks.each_side(lambda block: first_side(block, 1), 1),
    )


def _direction(
    g: jax.Array, matrix: Matrix, *, momentum: jax.Array, inputs: jax.Array, outputs: jax.Array
) -> tuple[jax.Array, Moments]:
    share = step_share(*(jnp.abs(jax.lax.stop_gradient(x)).max() for x in (g, momentum)))
    (_, p), (_, q) = unpacked(inputs), unpacked(outputs)
    whitened = standard_direction(p @ within_one(momentum) @ q, matrix)
    direction = p @ whitened @ q
    norms = (safe_sqrt(abs_square(x).sum()) for x in (whitened, direction))
    return share * divide_or(0, *norms) * direction, {}


@checks.checked
def scale_by_whitened_muon(
    beta: checks.Decay = 0.9,
    mu_dtype: checks.StorageDtype = None,
    *,
    refresh_every: checks.Count = 8,
    block_size: checks.Count = 1024,
    nesterov: bool = True,
    stacked: Choice = None,
    axes: AxesByGlob = None,
) -> Transform:
    """Turn each matrix's gradient into `P·orthogonalise(P m̂ Q)·Q`, at Muon's size. Vectors pass.

    `m̂` is Adam's first moment. `A` is the covariance of the matrix's inputs, and `B` that of its
    outputs' gradients, both over the tokens of a batch. Each is divided by its trace, and averaged
    with its last value. Then `P = (A + 0.01·mean(diag A))^−¼`, and `Q` likewise from `B`. The
    result gets the Frobenius norm of `orthogonalise(P m̂ Q)`. As in Shampoo, the update shrinks
    to 0 if the gradient stops.

    `data_parallel` measures the covariances by itself. In a loop of your own, call
    `refresh_whitening` every few steps. Until then `P` and `Q` are the identity, and this is Muon.

    Sources: [Martens and Grosse, 2015](https://arxiv.org/abs/1503.05671) for the covariances, and
    [Jordan et al., 2024](https://kellerjordan.github.io/posts/muon/).

    Args:
        beta: The decay of the momentum.
        mu_dtype: How to store the momentum; by default in at least float32.
        refresh_every: How often `data_parallel` measures the covariances. It does so more often
            at first: on steps 0, 1, 2, 3, 4, 6, 8, 12 and so on, up to twice this number.
        block_size: The longest side that is whitened as one. Larger matrices go in blocks. Above
            256, a block is also at most 16 times as long as its matrix is wide.
        nesterov: Whether the momentum is Nesterov's.
        stacked: The leaves whose leading axis counts layers or experts.
        axes: `Axes` by glob, for what `find_axes` cannot tell.

    Examples:
        >>> tx = gradtx.chain(gradtx.scale_by_whitened_muon(), gradtx.scale(-0.1))
        >>> dp = gradtx.data_parallel(lambda w, x: jnp.mean((x @ w - x) ** 2), tx)
        >>> batch = np.random.default_rng(0).normal(size=(64, 2)) * [10.0, 1.0]
        >>> state, _ = dp.step(dp.init(jnp.zeros((2, 2)), batch=batch), batch)
        >>> bool(state.params[1, 1] > 5 * state.params[0, 0] > 0)  # the weak input moves most
        True
    """
    momentum = as_stage("momentum", muon_momentum(beta, mu_dtype, nesterov))
    return as_transform(
        _WhitenedMuon(
            name=checks.caller(),
            rule=_direction,
            init_state=_first_state,
            begin=lambda state: (state, {}),
            constants={},
            beside={"momentum": momentum},
            block_size=block_size,
            axes=AxisSpec.of(stacked, axes),
            refresh_every=refresh_every,
        )
    )
