"""Run what the study still lacks, then write docs/study.md's tables and plot from what there is."""

import argparse
from pathlib import Path

import jax
from tqdm import tqdm

from benchmarks.pages import DOCS
from benchmarks.study import report
from benchmarks.study.ledger import Ledger
from benchmarks.study.methods import FACTORS, METHODS
from benchmarks.study.search import Cell
from benchmarks.study.workloads import DEBIAN_FOLDER, WORKLOADS

RUNS = DOCS / "study-runs.csv"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, default=DEBIAN_FOLDER, help="the folder with Fashion-MNIST's files")
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    add("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    add("--factors", nargs="+", type=int, choices=FACTORS, default=FACTORS)
    add("--seeds", type=int, default=3, help="0 trains nothing")
    add("--no-report", action="store_true", help="do not write the page")
    args = parser.parse_args()
    ledger = Ledger(RUNS)
    plan = [
        (WORKLOADS[workload], name, factor)
        for workload in args.workloads
        for factor in args.factors
        for name in args.methods
        if factor in METHODS[name].factors and workload in METHODS[name].workloads and args.seeds
    ]
    try:
        for workload, method, factor in (progress := tqdm(plan, unit="cell")):
            progress.set_description(f"{workload.name}, {factor}×, {method}")
            cell = Cell(workload, method, factor, args.data, ledger)
            for seed in range(args.seeds):
                cell.run(cell.settings, seed)
            jax.clear_caches()
        if not args.no_report:
            report.write(ledger.records())
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
