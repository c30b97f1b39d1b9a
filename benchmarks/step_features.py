"""Print the tables of the training step's features."""

from benchmarks.features import accumulation, training, whitening
from benchmarks.features.report import SIZES, print_tables

if __name__ == "__main__":
    print_tables(
        {
            "`dp.step`, with": (accumulation.FEATURES, SIZES),
            "Whitened Muon": (whitening.FEATURES, SIZES),
            "Other calls": (training.FEATURES, SIZES),
        }
    )
