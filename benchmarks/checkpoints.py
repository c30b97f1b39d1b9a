"""What saving and restoring cost in time and host memory, beside plain Orbax."""

import argparse
import json
import resource
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import psutil

import gradtx
from benchmarks.timing import machine, ratio_text, seconds, summary, table

# Gigabytes and leaves.
STATES = [(0.2, 48), (2.0, 48), (0.2, 480)]
DEVICES, ROUNDS = 4, 7


def shapes(gigabytes: float, leaves: int) -> dict[str, Any]:
    """Parameters and two moments, split over the devices."""
    mesh = jax.sharding.Mesh(jax.devices(), "data")
    rows = DEVICES * round(gigabytes * 1e9 / leaves / 4 / 512 / DEVICES)
    leaf = jax.ShapeDtypeStruct(
        (rows, 512), jnp.float32, sharding=jax.NamedSharding(mesh, jax.P("data"))
    )
    return {part: {f"w{i}": leaf for i in range(leaves // 3)} for part in ("params", "mu", "nu")}


def random_state(like: dict[str, Any]) -> dict[str, Any]:
    leaves, tree = jax.tree.flatten(like)
    draw = jax.jit(
        lambda seed: jax.random.normal(jax.random.key(seed), leaves[0].shape),
        out_shardings=leaves[0].sharding,
    )
    return tree.unflatten([draw(seed).block_until_ready() for seed in range(len(leaves))])


_negate = jax.jit(jnp.negative, donate_argnums=0)


def step(state: Any) -> Any:
    """Donates all of the state, as a training step does."""
    return jax.block_until_ready(jax.tree.map(_negate, state))


def savers(folder: Path) -> dict[str, tuple[Callable[..., Any], ...]]:
    """For each library: a background save, the wait for it, and a restore."""

    def orbax(name: str, **options: Any) -> tuple[Callable[..., Any], ...]:
        checkpointer = ocp.AsyncCheckpointer(ocp.PyTreeCheckpointHandler(**options))
        paths: list[Path] = []

        def save(state: Any) -> None:
            paths.append(folder / f"{name}_{len(paths)}")
            checkpointer.save(paths[-1], state)

        def wait() -> None:
            checkpointer.wait_until_finished()
            if len(paths) > 1:
                shutil.rmtree(paths[-2])

        def restore(like: Any) -> Any:
            requests = ocp.checkpoint_utils.construct_restore_args(like)
            path = next(folder.glob(f"{name}_*"))
            return checkpointer.restore(path, ocp.args.PyTreeRestore(like, requests))

        return save, wait, restore

    return {
        "gradtx": (
            lambda state: gradtx.save(folder / "gradtx", state, keep=1, background=True),
            gradtx.wait_for_saves,
            lambda like: gradtx.restore(folder / "gradtx", like),
        ),
        "Orbax": orbax("default"),
        "Orbax, uncompressed": orbax("raw", use_compression=False),
    }


def times(like: Any, folder: Path) -> dict[str, dict[str, list[float]]]:
    state, contenders = step(random_state(like)), savers(folder)
    found: dict[str, dict[str, list[float]]] = {name: {} for name in contenders}
    for number in range(ROUNDS + 1):
        for name in list(contenders)[:: 1 if number % 2 else -1]:
            save, wait, restore = contenders[name]
            blocking = seconds(save, state)[0] + seconds(wait)[0]
            restoring, restored = seconds(restore, like)
            if not jax.tree.all(jax.tree.map(np.array_equal, restored, state)):
                raise AssertionError(f"{name} restored other values")
            del restored
            usual, state = seconds(step, step(state))
            call = seconds(save, state)[0]
            next_step, state = seconds(step, state)
            wait()
            row = {"call": call, "held": call + next_step - usual, "blocking": blocking}
            for key, value in (row | {"restore": restoring}).items() if number else ():
                found[name].setdefault(key, []).append(value)
    return found


def memory(like: Any, folder: Path, name: str, action: str) -> float:
    """The peak above the start, in a process that has done nothing else, over the state's size."""
    save, wait, restore = savers(folder)[name]
    state = step(random_state(like)) if action == "save" else jnp.zeros(1).block_until_ready()
    before = psutil.Process().memory_info().rss
    if action == "save":
        save(state)
        step(state)
        wait()
    else:
        jax.block_until_ready(restore(like))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return (peak - before) / sum(4 * leaf.size for leaf in jax.tree.leaves(like))


def measure(*arguments: Any) -> Any:
    command = [sys.executable, "-m", __spec__.name, "--measure", json.dumps(arguments)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("docs", nargs="?")
    parser.add_argument("--measure", type=json.loads, help=argparse.SUPPRESS)
    jax.config.update("jax_num_cpu_devices", DEVICES)
    if task := parser.parse_args().measure:
        size, folder, *rest = task
        print(json.dumps((memory if rest else times)(shapes(*size), Path(folder), *rest)))
        return
    rows = []
    for size in STATES:
        with tempfile.TemporaryDirectory() as folder:
            found = measure(size, folder)
        for name, own in found.items():
            with tempfile.TemporaryDirectory() as folder:
                peaks = [f"{measure(size, folder, name, a):.2f}" for a in ("save", "restore")]
            cells = [
                f"{np.median(values):.3f} s"
                if name == "gradtx"
                else ratio_text(summary(np.divide(values, found["gradtx"][key])))
                for key, values in own.items()
            ]
            rows.append(["{} GB, {:,} leaves".format(*size), name, *cells, *peaks])
    header = ["State", "Library", "The call", "With the next step", "Blocking save", "Restore"]
    print(f"Measured on {machine('orbax-checkpoint')}, in {ROUNDS} rounds.\n")
    print(table([*header, "Memory to save", "Memory to restore"], rows))


if __name__ == "__main__":
    main()
