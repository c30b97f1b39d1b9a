"""Train a Flax NNX network with LAMB over all devices, at a small and at a large batch."""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from matplotlib.figure import Figure
from tqdm import tqdm

import gradtx
from examples import datasets


class Network(nnx.Module):
    def __init__(self, pixels: int, classes: int, rngs: nnx.Rngs):
        self.first = nnx.Linear(pixels, 256, rngs=rngs)
        self.second = nnx.Linear(256, 128, rngs=rngs)
        self.norm = nnx.LayerNorm(128, rngs=rngs)
        self.head = nnx.Linear(128, classes, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        hidden = nnx.gelu(self.first(images.reshape(len(images), -1)))
        return self.head(nnx.gelu(self.norm(self.second(hidden))))


def train(training: datasets.Data, held_out: datasets.Data, batch_size: int, epochs: int):
    """The training loss and the held-out accuracy after each epoch."""
    network = Network(training["image"][0].size, int(training["label"].max()) + 1, nnx.Rngs(0))
    graph, params = nnx.split(network)

    def loss_fn(params, batch):
        logits = nnx.merge(graph, params)(batch["image"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]).mean()

    def accuracy(params, batch):
        return jnp.mean(nnx.merge(graph, params)(batch["image"]).argmax(-1) == batch["label"])

    batches = gradtx.minibatches(training, batch_size, epochs=epochs, last="drop")
    steps = len(batches)
    peak = min(0.005 * (batch_size / 64) ** 0.5, 0.03)  # the square-root rule, with a cap
    rate = gradtx.warmup_cosine_decay_schedule(0.0, peak, steps // 10, steps)
    tx = gradtx.chain(
        gradtx.clip_by_global_norm(1.0),
        gradtx.lamb(rate, weight_decay=0.01, exclude=gradtx.vectors),
    )
    dp = gradtx.data_parallel(loss_fn, tx)
    state = dp.init(params)

    losses, history = [], []
    progress = tqdm(batches, desc=f"batch {batch_size:>5}", unit="step")
    for batch in progress:
        state, metrics = dp.step(state, batch)
        losses.append(metrics["loss"])
        if len(losses) == steps // epochs:
            history.append((np.mean(losses), dp.evaluate(state, [held_out], accuracy)))
            progress.set_postfix_str("loss {:.3f}, held-out {:.1%}".format(*history[-1]), False)
            losses = []
    return np.array(history)


def plot(histories: dict[int, np.ndarray], path: Path) -> None:
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    loss_axes, error_axes = figure.subplots(1, 2)
    for batch_size, history in histories.items():
        epochs = np.arange(1, len(history) + 1)
        loss_axes.semilogy(epochs, history[:, 0], label=f"batch {batch_size}")
        error_axes.plot(epochs, 100 * history[:, 1])
    final = min(history[-1, 1] for history in histories.values())
    loss_axes.set(xlabel="epoch", ylabel="training loss")
    error_axes.set(xlabel="epoch", ylabel="held-out accuracy, %", ylim=(100 * final - 12, None))
    error_axes.set_ylim(top=min(100, 100 * max(h[:, 1].max() for h in histories.values()) + 1))
    loss_axes.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, metavar="DIR", help="MNIST-format files to train on")
    parser.add_argument("--batches", type=int, nargs="+", help="64 512; with --data, 256 4096")
    parser.add_argument("--epochs", type=int, help="60; with --data, 10")
    parser.add_argument("--cpu-devices", type=int, default=4, help="simulated if there is no GPU")
    parser.add_argument("--plot", type=Path, default=Path("out/digits.png"))
    args = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", args.cpu_devices)

    try:
        data = datasets.mnist_format(args.data) if args.data else datasets.digits()
        sizes = args.batches or ([256, 4096] if args.data else [64, 512])
        # A batch must split evenly over the devices.
        sizes = [size + -size % jax.device_count() for size in sizes]
        epochs = (10 if args.data else 60) if args.epochs is None else args.epochs
        if epochs < 1:
            parser.error("--epochs must be 1 or more")
        for size in sizes:
            gradtx.minibatches(data[0], size)  # refuses a bad size before any training
    except (OSError, ValueError) as error:
        parser.error(str(error))

    print(f"{len(data[0]['label'])} images on {jax.device_count()} {jax.default_backend()} devices")
    histories = {size: train(*data, size, epochs) for size in sizes}
    for size, history in histories.items():
        print(f"batch {size:>5}: held-out accuracy {history[-1, 1]:.1%}")
    plot(histories, args.plot)
    print(f"plot saved to {args.plot}")


if __name__ == "__main__":
    main()
