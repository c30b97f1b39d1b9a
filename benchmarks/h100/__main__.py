"""Rewrite the tables of the manual that come from compiling for H100s."""

import argparse
from importlib.metadata import version

from benchmarks.h100 import accumulation, fsdp, hybrid, matrices, memory, optimizers, recipe
from benchmarks.pages import DOCS, write_section

VERSIONS = f"\nCompiled with jax {version('jax')} and optax {version('optax')}.\n"
SECTIONS = {
    "optimizers": ("h100.md", optimizers.report),
    "fsdp": ("h100.md", fsdp.report),
    "accumulation": ("h100.md", accumulation.report),
    "hybrid": ("h100.md", hybrid.report),
    "matrices": ("h100.md", matrices.report),
    "recipe": ("h100.md", recipe.report),
    "held": ("memory.md", memory.held),
    "peaks": ("memory.md", memory.peaks),
    "one node": ("memory.md", memory.one_node),
    "largest": ("memory.md", memory.largest),
    "moved": ("8-bit.md", memory.moved),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
for section in parser.parse_args().only:
    page, report = SECTIONS[section]
    write_section(DOCS / page, section, report() + VERSIONS * (section != "held"))
