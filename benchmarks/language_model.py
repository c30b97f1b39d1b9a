"""The language model's loss, split and in bfloat16, beside its loss on one device in float32."""

import tempfile

import jax
import numpy as np
from matplotlib.figure import Figure

from benchmarks.pages import DOCS, write_section
from benchmarks.timing import machine, table
from examples import language_model, texts

RUNS = {
    "1 device, float32": "--devices 1 --microbatches 1 --dtype float32",
    "8 devices × 4 microbatches, float32": "--devices 8 --microbatches 4 --dtype float32",
    "8 devices × 4 microbatches, bfloat16": "--devices 8 --microbatches 4 --dtype bfloat16",
}


def losses_of(options: str) -> np.ndarray:
    with tempfile.TemporaryDirectory() as out:
        args = language_model.argument_parser().parse_args(
            [*options.split(), "--steps", "150", "--out", out]
        )
        data = texts.sequences(texts.read_documents(texts.standard_library()), args.length)
        losses = np.array(language_model.train(args, data))
    if len(losses) < args.steps:
        raise KeyboardInterrupt
    return losses


def main() -> None:
    jax.config.update("jax_num_cpu_devices", 8)
    curves = {name: losses_of(options) for name, options in RUNS.items()}
    reference, rows = next(iter(curves.values())), []
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    left, right = figure.subplots(1, 2)
    for number, (name, losses) in enumerate(curves.items()):
        left.plot(losses, ["-", "--", ":"][number], label=name)
        gaps = np.abs(losses / reference - 1)
        if number:
            right.semilogy(np.where(gaps, gaps, np.nan), f"C{number}")
        rows.append(
            [name, f"{losses[-10:].mean():.4f}", f"{100 * gaps.max():.2g}%" if number else ""]
        )
    left.set(xlabel="step", ylabel="training loss")
    right.set(xlabel="step", ylabel="relative difference from 1 device")
    left.legend(fontsize=8)
    figure.savefig(DOCS / "figures" / "language_model.png", dpi=100)
    text = f"Measured on {machine('flax')}.\n\n![The three losses](figures/language_model.png)\n\n"
    text += table(["Run", "Mean loss of the last 10 steps", "Largest difference at any step"], rows)
    write_section(DOCS / "examples.md", "language_model", text)


if __name__ == "__main__":
    main()
