"""An Equinox MLP that meets a bad batch, with one of Optax's own transforms in its chain."""

import equinox as eqx
import jax
import numpy as np
import optax


def main():
    rng, model = np.random.default_rng(0), eqx.nn.MLP(4, 1, 8, 2, key=jax.random.key(0))
    schedule = optax.schedules.warmup_cosine_decay_schedule(0.0, 0.02, 2, 10)
    adam = optax.inject_hyperparams(optax.nadamw)(learning_rate=schedule)
    tx = optax.apply_if_finite(optax.chain(optax.adaptive_grad_clip(0.5), adam), 3)
    first = eqx.filter(model, eqx.is_array)
    opt_state = tx.init(first)

    @eqx.filter_jit
    def make_step(model, opt_state, x):
        grads = eqx.filter_grad(lambda m: optax.huber_loss(jax.vmap(m)(x), x[:, :1]).mean())(model)
        updates, opt_state = tx.update(grads, opt_state, eqx.filter(model, eqx.is_array))
        return eqx.apply_updates(model, updates), opt_state

    for step in range(10):
        x = rng.normal(size=(16, 4)).astype(np.float32) * (np.nan if step == 4 else 1)
        model, opt_state = make_step(model, opt_state, x)
    assert opt_state.total_notfinite == 1
    assert optax.tree_utils.tree_get(opt_state, "mu").layers[0].weight.any()
    return first, eqx.filter(model, eqx.is_array)
