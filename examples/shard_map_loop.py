"""An NNX network in a shard_map loop of your own, with a split optimizer state."""

import jax
import optax
from flax import nnx

import gradtx
from examples import datasets
from examples.digits import Network

jax.config.update("jax_num_cpu_devices", 4)  # used only where there is no GPU or TPU
training, held_out = datasets.digits()
graph, params = nnx.split(Network(pixels=64, classes=10, rngs=nnx.Rngs(0)))


def loss_fn(params, batch):
    logits = nnx.merge(graph, params)(batch["image"])
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]).mean()


mesh = jax.make_mesh((jax.device_count(),), ("data",))
rate = gradtx.cosine_onecycle_schedule(200, peak_value=0.02)
tx = gradtx.shard_optimizer(gradtx.lamb(rate, exclude=gradtx.vectors, max_grad_norm=1.0), "data")
whole, rows, pieces = jax.P(), jax.P("data"), gradtx.state_specs(tx, params, mesh)


@jax.jit(donate_argnums=(0, 1))
@jax.shard_map(in_specs=(whole, pieces, rows), out_specs=(whole, pieces))
def step(params, opt_state, batch):
    _, grads = gradtx.value_and_grad(loss_fn, "data")(params, batch)
    updates, opt_state = tx.update(grads, opt_state, params)
    return gradtx.apply_updates(params, updates), opt_state


with jax.set_mesh(mesh):
    params = jax.device_put(params, whole)
    opt_state = jax.jit(jax.shard_map(tx.init, in_specs=whole, out_specs=pieces))(params)
    for batch in gradtx.minibatches(training, 256, steps=200, last="drop"):
        params, opt_state = step(params, opt_state, jax.device_put(batch, rows))
        jax.block_until_ready(params)  # only for simulated CPU devices: a long queue can hang them

guesses = nnx.merge(graph, jax.device_get(params))(held_out["image"]).argmax(-1)
print(f"held-out accuracy {(guesses == held_out['label']).mean():.1%}")
