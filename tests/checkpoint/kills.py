"""Kill a run at random moments of its background saves, and compare it with an undisturbed one.

The run cannot rename folders. The tests make 4 kills.
For 50, run `python -m tests.checkpoint.kills`.
"""

import collections
import errno
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gradtx
from tests.processes import ROOT, free_port

STEPS_A_LIFE = 3


def refuse_to_rename_folders(event, arguments):
    """As on a bucket that is mounted as a folder."""
    if event == "os.rename" and os.path.isdir(arguments[0]):
        raise OSError(errno.ENOTSUP, "Operation not supported")


def train(directory, steps, processes, port, process):
    """Saves at every step, and prints the batch that it took and the state that it ends with."""
    import jax

    from tests.worker import join

    sys.addaudithook(refuse_to_rename_folders)
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    if processes > 1:
        join(port, process)

    import zlib

    import grain
    import jax.numpy as jnp
    import numpy as np

    def loss_fn(params, x, key):
        return jnp.mean((x[:, None] * params["w"] - jax.random.normal(key, (1, 2**19))) ** 2)

    dp = gradtx.data_parallel(loss_fn, gradtx.adam(0.1), shard="params")
    rows = grain.MapDataset.source(np.linspace(0, 1, 20, dtype=np.float32)).shuffle(0).repeat()
    # Each process is at another place in the data, so a mixed-up state would show.
    batches = iter(rows[process::processes].batch(4).to_iter_dataset())
    for _ in range(process):
        next(batches)
    state = dp.init({"w": np.ones((1, 2**19), np.float32)}, key=jax.random.key(0))
    saved = {"state": state, "data": json.dumps(batches.get_state())}
    saved = gradtx.restore(directory, saved, missing_ok=True)
    state = saved["state"]
    batches.set_state(json.loads(saved["data"]))
    for step in range(int(state.step) + 1, steps + 1):
        batch = next(batches)
        state, _ = dp.step(state, batch)
        saved = {"state": state, "data": json.dumps(batches.get_state())}
        gradtx.save(directory, saved, step=step, keep=1, background=True)
        print(f"step {step} took {batch.tolist()}", flush=True)
    leaves = jax.tree.leaves((state.params, state.opt_state))
    shards = (shard.data for leaf in leaves for shard in leaf.addressable_shards)
    print(f"step end took {[zlib.crc32(np.asarray(shard)) for shard in shards]}")


def life(directory, steps, processes, rng=None):
    """What each process printed. With `rng`, one of them is killed, and then the other."""
    port = free_port()
    running = [
        subprocess.Popen(
            [
                sys.executable,
                "-m",
                __spec__.name,
                *map(str, [directory, steps, processes, port, n]),
            ],
            cwd=ROOT,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for n in range(processes)
    ]
    try:
        first, times = "", []
        # One save starts as the one before ends, so two lines tell how long a save takes.
        while rng and len(times) < STEPS_A_LIFE:
            first += (line := running[0].stdout.readline())
            assert line, first
            times += [time.monotonic()] * line.startswith("step")
        for process in rng.sample(running, processes) if rng else ():
            time.sleep(rng.uniform(0, times[-1] - times[-2]))
            process.kill()
        for process in running:
            process.wait(300)
        outputs = [process.stdout.read() for process in running]
    finally:
        for process in running:
            process.kill()
    assert all((process.returncode == 0) == (rng is None) for process in running), outputs
    return [first + outputs[0], *outputs[1:]]


def record(outputs):
    lines = (re.findall(r"^step (\w+) took (.*\])$", text, re.MULTILINE) for text in outputs)
    return {(process, *line) for process, found in enumerate(lines) for line in found}


def trial(folder, processes, kills, seed):
    """Returns what the kills left in the directory."""
    rng, steps, left = random.Random(seed), (STEPS_A_LIFE + 4) * kills + 2, collections.Counter()
    seen, directory = set(), folder / "killed"
    for _ in range(kills):
        seen |= record(life(directory, steps, processes, rng))
        whole = len(gradtx.list_checkpoints(directory))
        assert whole
        left[f"{whole} whole, {len(list(directory.glob('gradtx_*'))) - whole} unfinished"] += 1
    outputs = life(directory, steps, processes)
    assert all("step 1 took" not in output for output in outputs), "it started afresh"
    assert seen | record(outputs) == record(life(folder / "undisturbed", steps, processes))
    assert len(os.listdir(directory)) == 1, os.listdir(directory)
    return left


if __name__ == "__main__":
    if len(sys.argv) > 1:
        train(sys.argv[1], *map(int, sys.argv[2:]))
    else:
        for seed, processes in enumerate([1, 1, 1, 2, 2], 1):
            with tempfile.TemporaryDirectory() as folder:
                print(processes, "processes:", trial(Path(folder), processes, 10, seed), flush=True)
