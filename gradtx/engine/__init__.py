"""Rules, their declared state, and how a chain runs them."""

from gradtx.engine.flow import Flow
from gradtx.engine.leaf import Leaf
from gradtx.engine.leaf_step import Moments, RuleCall
from gradtx.engine.rule import per_leaf
from gradtx.engine.scope import Scope
from gradtx.engine.stage import Pending, Stage, Wrapper, as_stage, as_transform
from gradtx.engine.state import declare_state

__all__ = [
    "Flow", "Leaf", "Moments", "Pending", "RuleCall", "Scope", "Stage", "Wrapper",
    "as_stage", "as_transform", "declare_state", "per_leaf",
]  # fmt: skip
