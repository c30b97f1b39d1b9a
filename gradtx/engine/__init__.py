"""Rules, their declared state, and how a chain runs them.

An algorithm is written once, as a *rule* for one array. A chain of transforms does not pass a tree
from one to the next. Each transform only queues its rule at the leaves that it applies to, and each
leaf's queue runs as one function when the values are needed:

    chain(scale_by_adam(), masked(add_decayed_weights(0.1), "kernel"), scale(-0.01))

    kernel: [adam, decay, scale]        bias: [adam, scale]

So the engine sees all that happens to a leaf, and can load and store its moments in any format, or
sum its norms over shards, without the rule knowing. `Flow` holds the queues, `Scope` the leaves
that a transform applies to, and `Stage` is the inside of a transform.
"""

from gradtx.engine.declarations import declare_state
from gradtx.engine.flow import Flow
from gradtx.engine.leaf import Leaf
from gradtx.engine.leaf_step import Moments, RuleCall
from gradtx.engine.rule import per_leaf
from gradtx.engine.scope import Scope
from gradtx.engine.stage import Pending, Stage, Wrapper, as_stage, as_transform

__all__ = [
    "Flow", "Leaf", "Moments", "Pending", "RuleCall", "Scope", "Stage", "Wrapper",
    "as_stage", "as_transform", "declare_state", "per_leaf",
]  # fmt: skip
