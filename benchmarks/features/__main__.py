"""Print the tables of the features outside the training step."""

from benchmarks.features import planning, probes, steps, trees
from benchmarks.features.report import DEEP, SIZES, print_tables

RUNS = {"100 steps": lambda: [100], "10⁵ steps": lambda: [10**5]}

print_tables(
    {
        "Optimizer's step": (steps.FEATURES, SIZES),
        "Probe": (probes.FEATURES, SIZES),
        "On trees": (trees.FEATURES, SIZES | {"1,000 leaves": DEEP}),
        "On a run": (planning.FEATURES, RUNS),
    }
)
