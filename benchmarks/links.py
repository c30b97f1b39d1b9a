"""The bytes that cross a real link between two hosts, beside those that the plan gives.

Each host is a process with two CPU devices, in a network namespace of its own. A virtual Ethernet
cable joins the two, and the kernel counts its bytes. It needs Linux, `unshare`, `ip` and `tc`.
"""

import functools
import json
import os
import socket
import subprocess
import sys

import jax
import numpy as np

import gradtx
from benchmarks import decoder
from benchmarks.timing import machine, seconds, table

MICROBATCHES, STEPS, RATE = 8, 3, "200mbit"
ADDRESSES = "10.0.0.1", "10.0.0.2"
# For each way of sharding, `shard_over`, and the devices in a ring that crosses the link.
SHARDINGS = {"Hybrid": ("local", 2), "FSDP over both": (None, 4)}
_THIS = sys.executable, "-m", "benchmarks.links"


def _run(command: str) -> str:
    return subprocess.check_output(command.split(), text=True)


def _sent() -> int:
    return json.loads(_run("ip -json -stats link show cable"))[0]["stats64"]["tx"]["bytes"]


def _measure(host: int) -> None:
    results = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Gloo prints its connections
    # Gloo listens on the address that the host's name resolves to.
    socket.sethostname(ADDRESSES[host])
    _run(f"ip address add {ADDRESSES[host]}/24 dev cable")
    for link in ("lo", "cable"):
        _run(f"ip link set {link} up")
    _run(f"tc qdisc add dev cable root tbf rate {RATE} burst 256kb latency 100ms")
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        f"{ADDRESSES[0]}:9000", 2, host, cluster_detection_method="deactivate"
    )

    shapes, loss_fn = decoder.plain(lambda x: x, 256, 1024, 4, vocabulary=256)
    rng, rows = np.random.default_rng(0), []
    params = jax.tree.map(lambda x: 0.02 * rng.standard_normal(x.shape, np.float32), shapes)
    batch = rng.integers(0, 256, (4 * MICROBATCHES, 33), np.int32)
    build = functools.partial(gradtx.data_parallel, shard="params", axis_name=("host", "local"))
    for name, (shard_over, ring) in SHARDINGS.items():
        dp = build(
            loss_fn, gradtx.adamw(1e-3), gradtx.hybrid_mesh(), MICROBATCHES, shard_over=shard_over
        )
        # The plan has one device's whole buffers. A ring of n devices sends (n − 1) / n of them.
        planned = 2 * dp.plan(params, batch).sent_between_hosts * (ring - 1) / ring
        own, times = np.split(batch, 2)[host], []
        _, (state, _) = seconds(dp.step, dp.init(params), own)
        before = _sent()
        for _ in range(STEPS):
            time, (state, _) = seconds(dp.step, state, own)
            times.append(time)
        counted = (_sent() - before) / STEPS
        rows.append(
            [name, f"{planned / 1e6:.1f}", f"{counted / 1e6:.1f}", f"{np.median(times):.2f}"]
        )
    if host == 0:
        print(f"Measured on {machine()}, over {STEPS} steps.\n", file=results)
        print(
            table(["Sharding", "Planned, MB", "Counted, MB", "Step, s"], rows),
            file=results,
            flush=True,
        )


def _first_host() -> None:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(["unshare", "--net", "--uts", *_THIS, "second"], **pipes) as second:
        try:
            second.stdout.readline()
            _run(f"ip link add name cable type veth peer name cable netns {second.pid}")
            second.stdin.close()
            _measure(0)
            jax.distributed.shutdown()
        except BaseException:
            second.kill()
            raise


def _second_host() -> None:
    print("My namespace is ready for the cable.", flush=True)
    sys.stdin.read()
    _measure(1)


if __name__ == "__main__":
    if sys.argv[1:] == ["first"]:
        _first_host()
    elif sys.argv[1:] == ["second"]:
        _second_host()
    else:
        subprocess.run(
            ["unshare", "--map-root-user", "--net", "--uts", *_THIS, "first"], check=True
        )
