"""One process of a training run that resumes from its checkpoints. test_processes.py starts it."""

import argparse
import os
import signal

import jax


def die_in_the_commit_of(number):
    """Be killed with a checkpoint's data on disk, just before its manifest is written."""
    from gradtx.checkpoint import manifest

    def write_or_die(folder, *rest, write=manifest.write):
        if folder.name == f"gradtx_{number}":
            os.kill(os.getpid(), signal.SIGKILL)
        write(folder, *rest)

    manifest.write = write_or_die


def join(port, process):
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=process,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )


def train(directory, steps, shard="state"):
    """The last state, and its scores on data that splits evenly over nothing."""
    import gradtx
    from tests import tokens

    def noisy(params, batch, key):
        return tokens.loss_fn(params, batch)

    def scores(params, batch):
        return {"loss": tokens.loss_fn(params, batch), "tokens": (batch["mask"] > 0).sum()}

    dp = gradtx.data_parallel(noisy, tokens.OPTIMIZERS["lamb"], None, 2, tokens.count, shard)
    state = dp.init(tokens.PARAMS, key=jax.random.key(0))
    if directory:
        state = gradtx.restore(directory, state, missing_ok=True)
    print(f"starting at step {state.step}", flush=True)
    for batch in gradtx.minibatches(tokens.batch(0, 144), 48, steps=steps, start=state.step):
        state, _ = dp.step(state, batch)
        if directory and state.step % 2 == 0:
            gradtx.save(directory, state)
    held_out = [
        *gradtx.minibatches(tokens.batch(1, 29), 14),
        *gradtx.minibatches(tokens.batch(2, 19), 10),
    ]
    return state, dp.evaluate(state, held_out, scores)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("directory")
    parser.add_argument("--shard", default="state")
    for name in ("devices", "steps", "die-in", "port", "process"):
        parser.add_argument(f"--{name}", type=int)
    args = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", args.devices)
    if args.port:
        join(args.port, args.process)
    if args.die_in:
        die_in_the_commit_of(args.die_in)
    result = train(args.directory, args.steps, args.shard)[1]
    print(f"scores {result['loss']} {result['tokens']}")
