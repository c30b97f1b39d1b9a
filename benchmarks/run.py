"""Run the benchmarks one after another, and write their tables into docs/benchmarks.md."""

import argparse
import subprocess
import sys

from benchmarks.pages import DOCS, write_section

SECTIONS = [
    "steps",
    "bits",
    "page_faults",
    "compiling",
    "training",
    "parallel",
    "hybrid",
    "noise",
    "traffic",
    "links",
    "reduction",
    "checkpoints",
    "step_features",
    "features",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    for section in parser.parse_args().only:
        # A process each, because the number of simulated devices is fixed when JAX starts.
        command = [sys.executable, "-m", f"benchmarks.{section}", str(DOCS)]
        text = subprocess.run(command, stdout=subprocess.PIPE, encoding="utf-8", check=True).stdout
        write_section(DOCS / "benchmarks.md", section, text)


if __name__ == "__main__":
    main()
