"""Run what the study still lacks, then write docs/study.md's table and plot from what there is."""

import argparse
from pathlib import Path

import jax
from tqdm import tqdm

from benchmarks.study import costs, report
from benchmarks.study.ledger import Ledger
from benchmarks.study.methods import FACTORS, METHODS
from benchmarks.study.search import Cell
from benchmarks.study.workloads import DEBIAN_FOLDER, WORKLOADS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, default=DEBIAN_FOLDER, help="the folder with Fashion-MNIST's files")
    add("--runs", type=Path, default=Path("out/study"), help="where finished runs are kept")
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    add("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    add("--factors", nargs="+", type=int, choices=FACTORS, default=FACTORS)
    add("--seeds", type=int, default=3, help="0 trains nothing")
    add("--no-report", action="store_true", help="neither time the steps nor write the page")
    args = parser.parse_args()
    ledger = Ledger(args.runs)
    plan = [
        (WORKLOADS[workload], method, factor)
        for workload in args.workloads
        for factor in args.factors
        for method in args.methods
        if factor in METHODS[method].factors and args.seeds > 0
    ]
    try:
        for workload, method, factor in (progress := tqdm(plan, unit="cell")):
            progress.set_description(f"{workload.name}, {factor}×, {method}")
            cell = Cell(workload, method, factor, args.data, ledger)
            for seed in range(args.seeds):
                cell.run(cell.settings, seed)
            jax.clear_caches()
        if not args.no_report:
            costs.measure(args.workloads, args.data, ledger)
            report.write(ledger.records())
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
