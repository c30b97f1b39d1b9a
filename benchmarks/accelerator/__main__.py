"""Run each section in a process of its own, so that a crash or a full device stops no other."""

import argparse
import importlib
import os
import subprocess
import sys
import time
from collections.abc import Iterable

# For each section, its module here and the function that yields its lines.
SECTIONS = {
    "checks": "checks.at_both_precisions",
    "memory": "training.memory",
    "steps": "steps.in_float32",
    "bits": "steps.in_fewer_bits",
    "matrices": "steps.of_matrix_optimizers",
    "transformer": "training.beside_optax_and_pytorch",
    "optimizers": "training.with_each_optimizer",
    "checkpoints": "saving.during_training",
}


def run_here(section: str) -> None:
    # PyTorch shares the GPU.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    module, function = SECTIONS[section].split(".")
    # Each line goes out at once, so a later failure loses none.
    for line in getattr(importlib.import_module(f"{__package__}.{module}"), function)():
        print(line, flush=True)


def run_each(commands: Iterable[tuple[str, list[str]]], limit: float) -> list[str]:
    """Run the named commands in turn, and return the names of those that failed."""
    failed = []
    for name, command in commands:
        print(f"## {name}\n", flush=True)
        start = time.monotonic()
        try:
            subprocess.run(command, timeout=limit, check=True)
        except subprocess.SubprocessError as error:
            failed.append(name)
            print(f"FAILED: {error}")
        print(f"\nThis section took {time.monotonic() - start:.0f} s.\n", flush=True)
    return failed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--limit", type=float, default=600, help="the seconds for each section")
    parser.add_argument("--here", choices=SECTIONS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.here:
        return run_here(args.here)
    commands = [(name, [sys.executable, "-m", __package__, "--here", name]) for name in args.only]
    if failed := run_each(commands, args.limit):
        sys.exit(f"These sections failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
