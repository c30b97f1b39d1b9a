"""Train in several processes, and resume from the last checkpoint if there is one.

On one machine, with CPU processes standing in for hosts:

    python -m examples.multi_process --process 0 & python -m examples.multi_process --process 1

On a TPU pod or under Slurm, start it once on every host, or for every GPU, with --cluster and a
--checkpoints folder that all can reach. Only the call of jax.distributed.initialize changes.
"""

import argparse

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import gradtx
from examples import datasets
from examples.digits import Network

parser = argparse.ArgumentParser(usage=__doc__)
where = parser.add_mutually_exclusive_group(required=True)
where.add_argument("--cluster", action="store_true", help="let JAX find the other processes")
where.add_argument("--process", type=int, choices=[0, 1], help="which of two local ones this is")
parser.add_argument("--port", type=int, default=29500)
parser.add_argument("--checkpoints", default="out/multi_process")
args = parser.parse_args()

if args.cluster:
    jax.distributed.initialize()
else:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    address = f"127.0.0.1:{args.port}"
    jax.distributed.initialize(
        coordinator_address=address,
        coordinator_bind_address=address,
        num_processes=2,
        process_id=args.process,
        cluster_detection_method="deactivate",
    )

# Every process loads the same data and builds the same parameters.
training, held_out = datasets.digits()
graph, params = nnx.split(Network(pixels=64, classes=10, rngs=nnx.Rngs(0)))


def loss_fn(params, batch):
    logits = nnx.merge(graph, params)(batch["image"])
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]).mean()


def accuracy(params, batch):
    return jnp.mean(nnx.merge(graph, params)(batch["image"]).argmax(-1) == batch["label"])


rate = gradtx.warmup_cosine_decay_schedule(0.0, 0.02, 10, 100)
dp = gradtx.data_parallel(loss_fn, gradtx.lamb(rate, exclude=gradtx.vectors))
state = gradtx.restore(args.checkpoints, dp.init(params), missing_ok=True)

# 256 is the global batch, of which each process gets its own rows.
first = int(state.step)
batches = gradtx.minibatches(training, 256, steps=100, last="drop", start=first)
for step, batch in enumerate(batches, start=first + 1):
    state, _ = dp.step(state, batch)
    # SIGTERM to any process stops all of them at one step. The exit waits for the save.
    stopping = gradtx.preempted(step)
    if stopping or step % 50 == 0:
        gradtx.save(args.checkpoints, state, step=step, background=True)
    if stopping:
        raise SystemExit

score = dp.evaluate(state, gradtx.minibatches(held_out, 256, shuffle=False), accuracy)
if jax.process_index() == 0:
    print(f"steps {first} to 100 on {jax.device_count()} devices: held-out accuracy {score:.1%}")
