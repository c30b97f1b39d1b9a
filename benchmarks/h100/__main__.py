"""Rewrite the tables of docs/h100.md."""

from importlib.metadata import version

from benchmarks.h100 import fsdp, matrices, optimizers
from benchmarks.pages import DOCS, write_section

VERSIONS = f"Compiled with jax {version('jax')} and optax {version('optax')}.\n\n"
write_section(DOCS / "h100.md", "optimizers", VERSIONS + optimizers.report())
write_section(DOCS / "h100.md", "fsdp", VERSIONS + fsdp.report())
write_section(DOCS / "h100.md", "matrices", VERSIONS + matrices.report())
