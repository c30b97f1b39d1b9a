"""Train a byte-level transformer on all devices. After Ctrl-C or SIGTERM, start it to go on."""

import argparse
import json
import signal
import zlib
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from tensorboardX import SummaryWriter
from tqdm import tqdm

import gradtx
from examples import texts


class Block(nn.Module):
    dtype: str

    @nn.compact
    def __call__(self, x, mask):
        types, width = {"dtype": self.dtype, "param_dtype": self.dtype}, x.shape[-1]
        attention = nn.MultiHeadAttention(4, use_bias=False, force_fp32_for_softmax=True, **types)
        x += attention(nn.LayerNorm(**types)(x), mask=mask)
        hidden = nn.gelu(nn.Dense(4 * width, **types)(nn.LayerNorm(**types)(x)))
        return x + nn.Dense(width, **types)(hidden), None


class Transformer(nn.Module):
    layers: int
    width: int
    dtype: str

    @nn.compact
    def __call__(self, tokens):
        types, length = {"dtype": self.dtype, "param_dtype": self.dtype}, tokens.shape[1]
        x = nn.Embed(texts.BOUNDARY + 1, self.width, **types, name="bytes")(tokens)
        x += nn.Embed(length, self.width, **types, name="positions")(jnp.arange(length))
        blocks = nn.scan(
            Block,
            variable_axes={"params": 0},
            split_rngs={"params": True},
            in_axes=nn.broadcast,
            length=self.layers,
        )
        x, _ = blocks(self.dtype, name="blocks")(x, nn.make_causal_mask(tokens))
        return nn.Dense(texts.BOUNDARY + 1, **types, name="head")(nn.LayerNorm(**types)(x))


def count_tokens(batch):
    return batch["mask"].sum()


def train(args: argparse.Namespace, data: texts.Data) -> list[float]:
    """Train from the last checkpoint to the end, or until interrupted. Returns the losses."""
    model = Transformer(args.layers, args.width, args.dtype)

    def loss_fn(params, batch):
        logits = model.apply({"params": params}, batch["inputs"]).astype(jnp.float32)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"])
        return jnp.sum(losses * batch["mask"]) / count_tokens(batch)

    tx = gradtx.large_batch_optimizer(args.batch, args.steps)
    mesh = jax.sharding.Mesh(jax.devices()[: args.devices], "data")
    microbatches = max(args.microbatches, 2)  # the noise scale needs two parts
    dp = gradtx.data_parallel(
        loss_fn, tx, mesh, microbatches, count_tokens, "params", noise_scale=True
    )

    def first_params():
        # Drawn in float32, so that runs in either dtype start from the same place.
        variables = model.clone(dtype="float32").init(jax.random.key(0), data["inputs"][:1])
        return jax.tree.map(lambda x: x.astype(args.dtype), variables["params"])

    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct((args.batch, args.length), x.dtype), data)
    print(dp.plan(first_params, shapes), flush=True)
    checkpoints = args.out / "checkpoints"
    if gradtx.list_checkpoints(checkpoints):
        # Into shapes, so that the devices never hold two states.
        state = gradtx.restore(checkpoints, dp.init(jax.eval_shape(first_params), batch=shapes))
    else:
        state = dp.init(first_params, batch=shapes)

    held_out = len(data["mask"]) // 20 + 1
    training = jax.tree.map(lambda x: x[:-held_out], data)
    first, losses = int(state.step), []
    batches = gradtx.minibatches(training, args.batch, steps=args.steps, last="drop", start=first)
    print(f"From step {first} of {args.steps}, on {mesh.size} devices", flush=True)

    # From here on, SIGTERM and Ctrl-C wait for the step's end, since a step uses up its state.
    gradtx.preempted(first)
    signal.signal(signal.SIGINT, lambda *_: signal.raise_signal(signal.SIGTERM))
    with (
        SummaryWriter(str(args.out / "tensorboard"), purge_step=first + 1, flush_secs=5) as board,
        tqdm(batches, initial=first, total=args.steps, unit="step") as progress,
    ):
        for step, batch in enumerate(progress, first + 1):
            state, metrics = dp.step(state, batch)
            metrics = jax.device_get(metrics)
            losses.append(float(metrics["loss"]))
            for name, value in metrics.items():
                board.add_scalar(name, value, step)
            progress.set_postfix({k: f"{metrics[k]:.3g}" for k in ("loss", "noise_scale")}, False)
            stopping = gradtx.preempted(step)
            if stopping or step == args.steps or step % args.save_every == 0:
                gradtx.save(checkpoints, state, step=step, background=not stopping)
            if stopping:
                print(f"Stopped after step {step}. Run the command again to go on.")
                return losses
    rows = jax.tree.map(lambda x: x[-held_out:], data)
    size = min(args.batch // args.microbatches, held_out)
    print(f"Held-out loss {dp.evaluate(state, gradtx.minibatches(rows, size, shuffle=False)):.4f}")
    gradtx.wait_for_saves()
    return losses


def check_same_run(args: argparse.Namespace, data: texts.Data) -> None:
    """The checkpoint holds the state, and not the settings that give it its meaning."""
    settings = {
        key: getattr(args, key) for key in ("steps", "batch", "length", "layers", "width", "dtype")
    }
    settings["text"] = zlib.crc32(data["targets"])
    path = args.out / "settings.json"
    if path.exists() and gradtx.list_checkpoints(args.out / "checkpoints"):
        before = json.loads(path.read_text())
        if changed := [key for key in settings if settings[key] != before[key]]:
            raise ValueError(
                f"{args.out} holds a run with another --{changed[0]}. Use a new --out."
            )
    else:
        args.out.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(settings))


def argument_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--text", type=Path, nargs="+", help="files or folders; without, Python's standard library")
    add("--out", type=Path, default=Path("out/language_model"), help="for checkpoints and metrics")
    add("--steps", type=int, default=300, help="in the whole run")
    add("--batch", type=int, default=64, help="sequences in a step, over all devices")
    add("--length", type=int, default=64, help="bytes in a sequence")
    add("--layers", type=int, default=3, help="transformer blocks")
    add("--width", type=int, default=96, help="a multiple of 4")
    add("--dtype", choices=["bfloat16", "float32"], default="bfloat16", help="of the whole model")
    add("--devices", type=int, help="how many to use, simulated if there is no GPU; without, all")
    add("--microbatches", type=int, default=2, help="on each device; the noise scale needs 2")
    add("--save-every", type=int, default=100, help="steps between checkpoints")
    return parser


def main() -> None:
    parser = argument_parser()
    args = parser.parse_args()
    if bad := [name for name, value in vars(args).items() if isinstance(value, int) and value < 1]:
        parser.error(f"--{bad[0].replace('_', '-')} must be 1 or more")
    if args.devices:
        jax.config.update("jax_num_cpu_devices", args.devices)
    try:
        data = texts.sequences(
            texts.read_documents(args.text or texts.standard_library()), args.length
        )
        check_same_run(args, data)
        train(args, data)
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
