"""Fine-tune distilgpt2 with its lower half frozen, with gradtx and with Optax side by side."""

import argparse
import fnmatch
import functools
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure
from tqdm import tqdm

import gradtx
from examples import gpt2, texts

LENGTH = 64


def sequences(tokenizer, documents):
    tokens = np.concatenate([tokenizer.encode(each.decode("utf-8-sig")).ids for each in documents])
    return tokens[: len(tokens) - len(tokens) % (LENGTH + 1)].reshape(-1, LENGTH + 1)


def next_token_loss(config, params, rows):
    logits = gpt2.logits(config, params, rows[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, rows[:, 1:]).mean()


def lower_half(config):
    return ["wte/*", "wpe/*", *(f"h/{layer}/*" for layer in range(config["n_layer"] // 2))]


def optimizers(params, frozen, steps):
    """The same optimizer from each library."""
    rate = optax.warmup_cosine_decay_schedule(0.0, 0.005, steps // 10, steps)
    ours = gradtx.chain(
        gradtx.clip_by_global_norm(1.0),
        gradtx.lamb(rate, weight_decay=0.01),
        gradtx.freeze(frozen),
    )
    # Optax's freeze would leave the frozen gradients in the clipped norm, and give them moments.
    trained = optax.chain(optax.clip_by_global_norm(1.0), optax.lamb(rate, weight_decay=0.01))
    labels = {path: any(fnmatch.fnmatch(path, glob) for glob in frozen) for path in params}
    return {
        gradtx: ours,
        optax: optax.partition({False: trained, True: optax.set_to_zero()}, labels),
    }


def run(library, tx, loss_fn, params, batches):
    """Yields each step's loss and seconds."""

    @jax.jit(donate_argnums=(0, 1))
    def step(params, opt_state, batch):
        loss, grads = jax.value_and_grad(loss_fn)(params, batch)
        updates, opt_state = tx.update(grads, opt_state, params)
        return library.apply_updates(params, updates), opt_state, loss

    params, opt_state = jax.tree.map(jnp.copy, params), tx.init(params)
    for batch in batches:
        start = time.perf_counter()
        params, opt_state, loss = jax.block_until_ready(step(params, opt_state, batch))
        yield float(loss), time.perf_counter() - start


def report(results: np.ndarray, path: Path) -> None:
    (ours, theirs), (our_times, their_times) = results.T
    low, middle, high = np.percentile(their_times[1:] / our_times[1:], [25, 50, 75])
    tenth = len(ours) // 10 + 1
    print(f"Mean loss: {ours[:tenth].mean():.3f} at first, {ours[-tenth:].mean():.3f} at the end")
    print(f"Largest difference from Optax's loss: {np.abs(ours - theirs).max():.1e}")
    print(f"Step: {np.median(our_times[1:]):.2f} s")
    print(f"Optax ÷ gradtx: {middle:.2f} ({low:.2f}–{high:.2f})")
    figure = Figure(figsize=(7, 3), layout="constrained")
    axes = figure.subplots()
    axes.plot(ours, label="gradtx")
    axes.plot(theirs, "k.", label="Optax")
    axes.set(xlabel="step", ylabel="training loss")
    axes.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--text", type=Path, nargs="+", help="UTF-8 files, or folders of them")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--plot", type=Path, default=Path("out/fine_tune.png"))
    args = parser.parse_args()
    if args.steps < 2:
        parser.error("--steps must be 2 or more")
    try:
        documents = texts.read_documents(args.text or texts.standard_library())
        config, params, tokenizer = gpt2.load(args.model)
        rows = sequences(tokenizer, documents)
        batches = list(gradtx.minibatches(rows, args.batch, steps=args.steps, last="drop"))
    except UnicodeDecodeError as error:
        parser.error(f"the file that starts with {error.object[:30]!r} is not UTF-8. Convert it.")
    except (OSError, ValueError) as error:
        parser.error(str(error))
    loss_fn, frozen = functools.partial(next_token_loss, config), lower_half(config)
    runs = [
        run(*pair, loss_fn, params, batches)
        for pair in optimizers(params, frozen, args.steps).items()
    ]
    # In turns, so that both see the same machine.
    report(np.array(list(tqdm(zip(*runs, strict=True), total=args.steps))), args.plot)


if __name__ == "__main__":
    main()
