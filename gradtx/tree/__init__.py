"""Parameter trees: paths, choices of leaves, axes, shards and norms."""

from gradtx.tree.axes import Axes
from gradtx.tree.axis_spec import AxesByGlob, AxisSpec
from gradtx.tree.paths import FlatTree, Keys
from gradtx.tree.patterns import Choice
from gradtx.tree.selection import Selection

__all__ = ["Axes", "AxesByGlob", "AxisSpec", "Choice", "FlatTree", "Keys", "Selection"]
