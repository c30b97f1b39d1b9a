"""Which of the recipe's methods a step's tokens pay for, and how often to refresh whitened Muon."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from gradtx.base.peak_rates import BFLOAT16, FLOAT32, TF32
from gradtx.tree.matrices import Matrices, sample_tokens

type Method = Literal["whitened", "shampoo", "muon", "adamw"]

LARGEST_BLOCK = 1024
# With fewer tokens a step, the covariances are too rough to be worth their roots.
_FEWEST_TOKENS = 512
# This much takes an H100 0.1 ms at its peak rate, which launching a step's kernels hides.
_NEGLIGIBLE = 1e11
_PRODUCTS_IN_A_ROOT = 37


def untraced_method(tokens: float, width: int) -> Method:
    """The strongest method whose arithmetic stays below the gradient's, of 6 for each token."""
    if tokens >= 128 * min(width, LARGEST_BLOCK):
        return "shampoo"
    return "muon" if tokens >= 8 * width else "adamw"


class Costs(NamedTuple):
    """Whitened Muon's products, as the bfloat16 flops that would take as long.

    Attributes:
        tokens: Those that pass a weight in one step, on average.
        gradient: The products of a step's gradient, which is taken to be in bfloat16.
    """

    tokens: float
    gradient: float
    step: float
    refresh: float

    @classmethod
    def of(cls, leaves: Sequence[Matrices], tokens: float) -> "Costs":
        step = roots = 0
        for leaf in leaves:
            for (*stack, rows, columns), side in zip(leaf.grids, leaf.columns, strict=True):
                m, n = sorted((leaf.rows.length, side.length))
                # Five Newton-Schulz steps, and P and Q twice.
                block = 5 * (4 * m * m * n + 2 * m**3) + 4 * m * n * (m + n)
                step += math.prod(stack) * rows * columns * block
                roots += math.prod(stack) * (rows * leaf.rows.length**3 + columns * side.length**3)
        # A lookup multiplies nothing.
        multiplied = (leaf for leaf in leaves if leaf.axes.kind != "embedding")
        a_token = 6 * BFLOAT16 * sum(math.prod(leaf.shape) for leaf in multiplied)
        sample = min(sample_tokens(leaves), tokens)
        refresh = 2 * _PRODUCTS_IN_A_ROOT * FLOAT32 * roots + a_token * sample
        return cls(tokens, a_token * tokens, TF32 * step, refresh)

    def method(self) -> Method:
        """Muon costs about three quarters as much as whitened Muon, so one limit serves both."""
        if self.step > max(self.gradient, min(8 * self.gradient, _NEGLIGIBLE)):
            return "adamw"
        return "whitened" if self.tokens >= _FEWEST_TOKENS else "muon"

    def refresh_every(self, total_steps: int) -> int:
        """Seldom enough to add 3% to the gradient, but at least 16 times in a run."""
        cheap = math.ceil(self.refresh / max(0.03 * self.gradient, 1))
        return max(min(cheap, total_steps // 16), 4)
