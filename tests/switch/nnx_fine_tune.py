"""An NNX model with a frozen embedding, and a learning rate that the loop reads and lowers."""

import jax
import numpy as np
import optax
from flax import nnx


class Model(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(11, 8, rngs=rngs)
        self.body = nnx.Linear(8, 8, rngs=rngs)
        self.head = nnx.Linear(8, 11, rngs=rngs)

    def __call__(self, tokens):
        return self.head(nnx.gelu(self.body(self.embed(tokens))))


def optimizer_for(learning_rate):
    parts = {
        "embed": optax.set_to_zero(),
        "body": optax.sgd(learning_rate, momentum=0.9, nesterov=True),
        "head": optax.lamb(learning_rate, weight_decay=0.01),
    }
    return optax.multi_transform(
        parts, lambda params: jax.tree.map_with_path(lambda path, _: path[0].key, params)
    )


@nnx.jit
def train_step(model, optimizer, tokens):
    def loss_fn(model):
        logits = model(tokens[:, :-1])
        return optax.losses.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    optimizer.update(model, nnx.grad(loss_fn)(model))


def main():
    rng, model = np.random.default_rng(0), Model(nnx.Rngs(0))
    first = nnx.to_pure_dict(nnx.state(model))
    tx = optax.inject_hyperparams(optimizer_for)(learning_rate=0.1)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    for _ in range(8):
        train_step(model, optimizer, rng.integers(0, 11, (4, 6)))
        optimizer.opt_state.hyperparams["learning_rate"][...] *= 0.8
    return first, nnx.to_pure_dict(nnx.state(model))
