"""Check that the documented equivalents of PyTorch's optimizers give its numbers.

PyTorch is not among gradtx's requirements: install it to run this.
"""

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import optim

import gradtx

STEPS = 200
RATE = gradtx.step_decay_schedule(0.05, every=30, factor=0.5)
PAIRS = {
    "SGD": ({}, gradtx.sgd(RATE)),
    "SGD dampened": (
        {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1},
        gradtx.sgd(RATE, 0.9, dampening=0.3, weight_decay=0.1),
    ),
    "SGD Nesterov": (
        {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1},
        gradtx.sgd(RATE, 0.9, nesterov=True, weight_decay=0.1),
    ),
    "Adagrad": ({}, gradtx.adagrad(RATE, 0.0, 1e-10, eps_in_sqrt=False)),
    "RMSprop": ({}, gradtx.rmsprop(RATE, 0.99, eps_in_sqrt=False)),
    "Adam": ({}, gradtx.adam(RATE)),
    "AdamW": ({}, gradtx.adamw(RATE, weight_decay=0.01)),
}


def main() -> None:
    rng = np.random.default_rng(0)
    start, grads = rng.normal(size=100), rng.normal(size=(STEPS, 100))
    with jax.enable_x64():
        for name, (arguments, tx) in PAIRS.items():
            theirs, ours = torch.tensor(start), jnp.asarray(start)
            optimizer = getattr(optim, name.split()[0])([theirs], lr=0.05, **arguments)
            scheduler = optim.lr_scheduler.StepLR(optimizer, 30, 0.5)
            state = tx.init(ours)
            for grad in grads:
                theirs.grad = torch.tensor(grad)
                optimizer.step()
                scheduler.step()
                updates, state = tx.update(jnp.asarray(grad), state, ours)
                ours = gradtx.apply_updates(ours, updates)
            print(f"{name}: largest difference {np.abs(ours - theirs.numpy()).max():.1e}")
            np.testing.assert_allclose(ours, theirs.numpy(), rtol=0, atol=1e-12)


if __name__ == "__main__":
    main()
