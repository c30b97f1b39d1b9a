"""Fit logistic regression by SGD with a falling rate, in a plain JAX loop."""

import jax
import jax.numpy as jnp
import optax
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split

import gradtx

x, y = load_breast_cancer(return_X_y=True)  # UCI; Wolberg, Street and Mangasarian
x, held_out_x, y, held_out_y = train_test_split(x, y, random_state=0)
mean, spread = x.mean(0), x.std(0)


def logits(params, x):
    return (x - mean) / spread @ params["weights"] + params["bias"]


def loss_fn(params, batch):
    return optax.sigmoid_binary_cross_entropy(logits(params, batch[0]), batch[1]).mean()


tx = gradtx.sgd(gradtx.inverse_power_schedule(0.5, power=0.75, timescale=50))


@jax.jit
def step(params, opt_state, batch):
    updates, opt_state = tx.update(jax.grad(loss_fn)(params, batch), opt_state)
    return gradtx.apply_updates(params, updates), opt_state


params = {"weights": jnp.zeros(x.shape[1]), "bias": jnp.zeros(())}
opt_state = tx.init(params)
for batch in gradtx.minibatches((x, y), batch_size=16, epochs=20):
    params, opt_state = step(params, opt_state, batch)

print(f"last rate {gradtx.metrics(opt_state)['learning_rate']:.3f}")
print(f"held-out accuracy {((logits(params, held_out_x) > 0) == held_out_y).mean():.1%}")
