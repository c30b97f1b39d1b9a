"""What stops a large batch: curvature, uneven layers and sharp minima."""

import dataclasses
from pathlib import Path
from typing import Any

import jax
import numpy as np
from matplotlib.figure import Figure

import gradtx
from benchmarks.study.runs import Trainer
from benchmarks.study.workloads import WORKLOADS, fashion_mnist
from benchmarks.timing import table

MLP = WORKLOADS["mlp"]


def _first(count: int, data: Any) -> Any:
    return jax.tree.map(lambda x: x[:count], data)


def stability(folder: Path, figure: Figure) -> str:
    """Accuracy against the batch size, with a fixed, scaled or capped learning rate"""

    def optimizer(trainer: Trainer, rate: Any) -> Any:
        warmup = trainer.steps // 10
        return gradtx.sgd(gradtx.warmup_cosine_decay_schedule(0, rate, warmup, trainer.steps), 0.9)

    short, sizes, rate = dataclasses.replace(MLP, epochs=5), 32 * 2 ** np.arange(8), 0.02
    trainers = [Trainer(short, folder, int(size), optimizer) for size in sizes]
    base, settings = trainers[0], {"rate": rate}
    batch = _first(4096, base.splits["training"])
    first = gradtx.sharpness(MLP.loss, base.start(settings, 0).params, batch)
    warm, _ = base.advance(settings, base.start(settings, 0), base.order(0, base.steps // 10))
    top = gradtx.sharpness(MLP.loss, warm.params, batch)
    limit = gradtx.max_stable_learning_rate(top, 0.9)
    axes, scaled = figure.subplots(), rate * sizes / 32
    rules = {
        "the same learning rate": [rate] * len(sizes),
        "learning rate ∝ batch": scaled.tolist(),
    }
    rules["∝ batch, capped at half the limit"] = np.minimum(scaled, limit / 2).tolist()
    rows, known = [], {}
    for (name, rates), style in zip(rules.items(), ["o-", "s-", "x--"], strict=True):
        for trainer, own in zip(trainers, rates, strict=True):
            if (trainer, own) not in known:
                state, _ = trainer.train({"rate": own}, 0)
                known[trainer, own] = trainer.scores(state, "validation")["accuracy"]
        accuracies = [known[pair] for pair in zip(trainers, rates, strict=True)]
        axes.semilogx(sizes, accuracies, style, label=name)
        rows.append([name, *(f"{value:.1f}" for value in accuracies)])
    axes.axvline(
        32 * limit / rate, color="gray", linestyle=":", label="the scaled one meets the limit"
    )
    axes.set(xlabel="batch size", ylabel="validation accuracy, %", ylim=(70, 91))
    axes.set_xticks(sizes, map(str, sizes))
    axes.minorticks_off()
    axes.legend(loc="lower left")
    return (
        f"The sharpness is {first:.1f} at the start, and {top:.1f} after batch 32's warm-up. The "
        f"latter gives a limit of {limit:.2f}, which the scaled learning rate meets at a batch of "
        f"{32 * limit / rate:.0f}.\n\n" + table(["Accuracy at batch", *map(str, sizes)], rows)
    )


def layers(folder: Path, figure: Figure) -> str:
    """The ratio of weight norm to gradient norm in each of a transformer's matrices"""
    workload = WORKLOADS["transformer"]
    trainer = Trainer(workload, folder, 32, lambda _: gradtx.adam(0.003))
    batch, spreads = _first(1024, trainer.splits["training"]), []
    figure.set_figheight(4.2)
    pair = figure.subplots(1, 2, sharex=True, sharey=True)
    for axes, steps in zip(pair, (0, 300), strict=True):
        state = trainer.start({}, 0)
        if steps:
            state, _ = trainer.advance({}, state, trainer.order(0, steps))
        grads = jax.jit(jax.grad(workload.loss))(state.params, batch)
        report = gradtx.layer_report(state.params, grads, exclude=gradtx.vectors)
        gradtx.plot.layer_ratios(report, axes).set_title(f"after {steps} steps")
        spreads.append(max(row["ratio"] for row in report) / report.limiting["ratio"])
    return (
        "The largest ratio is {:.0f} times the least at the start, "
        "and {:.0f} times after 300 steps of Adam."
    ).format(*spreads)


def _small_fashion_mnist(folder: Path) -> dict[str, Any]:
    splits = fashion_mnist(folder)
    return splits | {"training": _first(8192, splits["training"])}


def minima(folder: Path, figure: Figure) -> str:
    """The loss along the line from a small-batch solution to a large-batch one"""

    def optimizer(trainer: Trainer) -> Any:
        return gradtx.adam(
            gradtx.linear_schedule(0.001, 0, trainer.steps // 4, trainer.steps * 3 // 4)
        )

    rows, ends = [], []
    for size, epochs in [(32, 40), (2048, 300)]:
        workload = dataclasses.replace(MLP, load=_small_fashion_mnist, epochs=epochs)
        trainer = Trainer(workload, folder, size, optimizer)
        data = trainer.splits["training"]
        for seed in (1, 0):
            state, _ = trainer.train({}, seed)
            test = trainer.scores(state, "test")
            rows.append(
                [
                    str(size),
                    str(seed),
                    f"{trainer.scores(state, 'training')['loss']:.3f}",
                    f"{test['accuracy']:.1f}",
                    f"{gradtx.sharpness(MLP.loss, state.params, data, microbatches=8):.0f}",
                    f"{gradtx.keskar_sharpness(MLP.loss, state.params, data, microbatches=8):.1f}",
                ]
            )
        ends.append(state.params)
    slices = {
        split: gradtx.loss_slice(
            MLP.loss, *ends, trainer.splits[split], positions=np.linspace(-0.5, 1.5, 41)
        )
        for split in ("training", "test")
    }
    axes = gradtx.plot.loss_slices(slices, figure.subplots())
    axes.set_yscale("log")
    axes.set_xlabel("position: 0 is batch 32's solution, and 1 is batch 2,048's")
    header = ["Batch", "Seed", "Training loss", "Test accuracy, %", "Sharpness", "Keskar's measure"]
    return table(header, sorted(rows, key=lambda row: (int(row[0]), row[1])))
