"""A Linen network in a pmap loop of your own, with a split optimizer state and a checkpoint."""

import tempfile

import flax.linen as nn
import jax
import optax

import gradtx
from examples import datasets

jax.config.update("jax_num_cpu_devices", 4)  # used only where there is no GPU or TPU
training, held_out = datasets.digits()
model = nn.Sequential([lambda x: x.reshape(len(x), -1), nn.Dense(128), nn.gelu, nn.Dense(10)])


def loss_fn(params, batch):
    logits = model.apply(params, batch["image"])
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]).mean()


rate = gradtx.warmup_cosine_decay_schedule(0.0, 0.03, 20, 200)
tx = gradtx.shard_optimizer(gradtx.lamb(rate, exclude=gradtx.vectors), "data")


def step(params, opt_state, batch):
    # These are the whole batch's loss and gradient already: no pmean.
    loss, grads = gradtx.value_and_grad(loss_fn, "data", microbatches=2)(params, batch)
    updates, opt_state = tx.update(grads, opt_state, params)
    return gradtx.apply_updates(params, updates), opt_state, loss


step = jax.pmap(step, "data", donate_argnums=(0, 1))
start = model.init(jax.random.key(0), training["image"][:1])
params = gradtx.replicate(start)
opt_state = jax.pmap(tx.init, "data")(params)
for batch in gradtx.minibatches(training, 256, steps=200, last="drop"):
    params, opt_state, loss = step(params, opt_state, gradtx.split_batch(batch))
    loss.block_until_ready()  # only simulated CPU devices need this: a long queue can hang them

# Without its device axis, the checkpoint fits any number of devices.
specs = (jax.P(), gradtx.state_specs(tx, start, {"data": jax.device_count()}))
whole = gradtx.unreplicate((params, opt_state), specs)
with tempfile.TemporaryDirectory() as directory:
    gradtx.save(directory, whole)
    params, opt_state = gradtx.replicate(gradtx.restore(directory, whole), specs)

guesses = model.apply(gradtx.unreplicate(params), held_out["image"]).argmax(-1)
print(f"held-out accuracy {(guesses == held_out['label']).mean():.1%}")
