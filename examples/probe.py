"""Probe a model, derive momentum SGD's settings for a larger batch, and try them."""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import gradtx
from examples import datasets
from examples.digits import Network

MOMENTUM = 0.9
# Curvature changes during training, so the rate keeps some distance from the limit.
SAFETY = 0.5


class Task:
    def __init__(self, training: datasets.Data, held_out: datasets.Data):
        self.training, self.held_out = training, held_out
        network = Network(training["image"][0].size, int(training["label"].max()) + 1, nnx.Rngs(0))
        self.graph, self.params = nnx.split(network)

    def loss(self, params, batch):
        logits = nnx.merge(self.graph, params)(batch["image"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]).mean()

    def accuracy(self, params, batch):
        logits = nnx.merge(self.graph, params)(batch["image"])
        return jnp.mean(logits.argmax(-1) == batch["label"])

    def train(self, batch_size, learning_rate, warmup_steps, total_steps, stop_at=None):
        """The last parameters, the last metrics and the held-out accuracy."""
        rate = gradtx.warmup_cosine_decay_schedule(0.0, learning_rate, warmup_steps, total_steps)
        tx = gradtx.sgd(rate, MOMENTUM)
        dp = gradtx.data_parallel(self.loss, tx, microbatches=2, noise_scale=True)
        state, steps = dp.init(self.params), stop_at or total_steps
        for batch in gradtx.minibatches(self.training, batch_size, steps=steps, last="drop"):
            state, metrics = dp.step(state, batch)
        return state.params, metrics, dp.evaluate(state, [self.held_out], self.accuracy)


def suggest(task: Task, settings: dict, batch_size: int, target: int) -> dict:
    """Train through the warm-up at the known settings, measure there, and rescale."""
    params, metrics, _ = task.train(batch_size, **settings, stop_at=settings["warmup_steps"])
    rows = next(gradtx.minibatches(task.training, min(len(task.training["label"]), 4096)))
    top = gradtx.sharpness(task.loss, params, rows)
    limit = gradtx.max_stable_learning_rate(top, MOMENTUM)
    report = gradtx.layer_report(params, jax.grad(task.loss)(params, rows), exclude=gradtx.vectors)
    print(f"After {settings['warmup_steps']} steps at batch {batch_size}:")
    print(f"  noise scale      {metrics['noise_scale']:.0f} rows")
    print(f"  stability limit  {limit:.3g} (sharpness {top:.3g})")
    print(f"  limiting layer   {report.limiting['name']}\n\n{report}\n")
    if target > metrics["noise_scale"]:
        print(f"Batch {target} is above the noise scale, so at equal epochs expect some loss.")
    return gradtx.rescale(settings, batch_size, target, "linear", max_learning_rate=SAFETY * limit)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, metavar="DIR", help="MNIST-format files to train on")
    parser.add_argument("--batch", type=int, default=32, help="the size that --rate is tuned for")
    parser.add_argument("--rate", type=float, default=0.02)
    parser.add_argument("--target", type=int, default=512, help="the batch size to move to")
    parser.add_argument("--epochs", type=int, help="30; with --data, 5")
    args = parser.parse_args()
    try:
        task = Task(*(datasets.mnist_format(args.data) if args.data else datasets.digits()))
        epochs = (5 if args.data else 30) if args.epochs is None else args.epochs
        steps = len(gradtx.minibatches(task.training, args.batch, epochs=epochs, last="drop"))
        known = {"learning_rate": args.rate, "warmup_steps": -(-steps // 10), "total_steps": steps}
        gradtx.minibatches(task.training, args.target)  # refuses a bad size before any training
        if args.target % (2 * jax.device_count()):
            parser.error(f"--target must be a multiple of {2 * jax.device_count()}")
        uncapped = gradtx.rescale(known, args.batch, args.target, "linear")
        suggested = suggest(task, known, args.batch, args.target)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    print(f"Suggested for batch {args.target}: {suggested}\n")
    for name, size, settings in [
        ("known", args.batch, known),
        ("same rate", args.target, uncapped | {"learning_rate": args.rate}),
        ("linear rule", args.target, uncapped),
        ("suggested", args.target, suggested),
    ]:
        print(f"{name:<12} batch {size:>5}, rate {settings['learning_rate']:<6.3g}", end=" ")
        try:
            print(f"held-out accuracy {task.train(size, **settings)[2]:.1%}")
        except FloatingPointError:
            print("diverged")


if __name__ == "__main__":
    main()
