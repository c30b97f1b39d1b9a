"""Random trees, dtypes, chains and splits, against each rule alone in float64 on one device."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradtx
from tests.tokens import mesh_of
from tests.trees import assert_close, gradients, random_tree, train

STEPS = 4


def random_shapes(rng):
    def shape(ranks):
        return tuple(rng.choice([1, 2, 3, 4, 6, 8], rng.choice(ranks)).tolist())

    blocks = {f"w{n}": (int(rng.choice([2, 3])), *shape([0, 1, 2])) for n in range(2)}
    return {"blocks": blocks, "rest": [shape([0, 1, 2, 3]) for _ in range(rng.integers(1, 4))]}


def random_rules(rng):
    def choice():
        return [gradtx.vectors, "blocks/*", "rest/0", None][rng.integers(4)]

    makers = [
        lambda: gradtx.trace(rng.uniform(), bool(rng.integers(2))),
        lambda: gradtx.ema(rng.uniform(0, 0.9)),
        lambda: gradtx.scale_by_rss(),
        lambda: gradtx.scale_by_rms(eps=0.01),
        lambda: gradtx.scale_by_adam(b2=0.9, eps=0.1, nesterov=bool(rng.integers(2))),
        lambda: gradtx.scale_by_trust_ratio(exclude=choice(), stacked="blocks/*", eps=0.1),
        lambda: gradtx.scale_by_trust_ratio(max_ratio=2.0, eps=0.1),
        lambda: gradtx.add_decayed_weights(rng.uniform(), choice()),
        lambda: gradtx.clip(rng.uniform(0.5, 2)),
        lambda: gradtx.clip_by_global_norm(rng.uniform(1, 20)),
        lambda: gradtx.masked(gradtx.clip_by_global_norm(1.0), choice() or True),
    ]
    rules = [makers[n]() for n in rng.integers(len(makers), size=rng.integers(2, 6))]
    return [*rules, gradtx.scale_by_learning_rate(gradtx.cosine_decay_schedule(0.01, 6))]


def unjoined_in_float64(rules, params, gradient_at):
    """Each rule by a call of its own. `gradient_at(step, params)` gives a step's gradient."""
    with jax.enable_x64():
        params = jax.tree.map(lambda w: np.asarray(w).astype(np.float64), params)
        states, updates = [rule.init(params) for rule in rules], [jax.jit(r.update) for r in rules]
        for step in range(STEPS):
            grads = jax.tree.map(
                lambda g: np.asarray(g).astype(np.float64), gradient_at(step, params)
            )
            for n, update in enumerate(updates):
                grads, states[n] = update(grads, states[n], params)
            params = jax.tree.map(np.add, params, grads)
    return params


def draw(seed):
    rng = np.random.default_rng(seed)
    shapes = random_shapes(rng)
    dtypes = [jnp.float32, jnp.bfloat16, jnp.float16][: rng.choice([1, 3])]
    params = jax.tree.map(
        lambda w: w.astype(dtypes[rng.integers(len(dtypes))]), random_tree(seed, shapes)
    )
    return rng, shapes, params, random_rules(rng)


def assert_trained_alike(result, expected):
    """To float32's precision, or to two steps of a narrow leaf's own."""
    for ours, theirs in zip(jax.tree.leaves(result), jax.tree.leaves(expected), strict=True):
        slack = max(2e-5, 2 * float(jnp.finfo(ours.dtype).eps))
        assert_close(ours, theirs, slack, slack / 10)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(16))
def test_a_joined_and_sharded_chain(seed):
    rng, shapes, params, rules = draw(seed)
    grads = jax.tree.map(lambda g, w: g.astype(w.dtype), gradients(STEPS, shapes), params)
    tx = gradtx.chain(*rules, gradtx.keep_master_weights())
    sharded = jax.shard_map(
        lambda p, g: train(gradtx.shard_optimizer(tx, "data"), p, g)[0],
        mesh=mesh_of(rng.choice([2, 3, 4])),
        in_specs=jax.P(),
        out_specs=jax.P(),
    )
    expected = unjoined_in_float64(rules, params, lambda t, _: jax.tree.map(lambda g: g[t], grads))
    assert_trained_alike(train(tx, params, grads)[0], expected)
    assert_trained_alike(jax.jit(sharded)(params, grads), expected)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(100, 116))
def test_a_split_training_step(seed):
    rng, shapes, params, rules = draw(seed)
    devices, microbatches = int(rng.choice([1, 2, 3, 4, 8])), int(rng.choice([1, 2, 3]))
    # Each row brings its own gradient, in quarters, so that narrow dtypes add little rounding.
    slopes = jax.tree.map(lambda g: jnp.round(4 * jnp.tanh(g)) / 4 + 2, gradients(72, shapes))
    batches = [{"slopes": slopes, "weights": rng.integers(0, 3, 72) ** 2.0} for _ in range(STEPS)]

    def loss_fn(params, batch):
        def rows(w, slope):
            return (slope * w.astype(float)[None]).reshape(len(slope), -1).sum(1)

        each = functools.reduce(
            jnp.add, jax.tree.leaves(jax.tree.map(rows, params, batch["slopes"]))
        )
        return (each * batch["weights"]).sum() / batch["weights"].sum()

    def gradient_at(step, _):
        return jax.tree.map(lambda g: np.average(g, 0, batches[step]["weights"]), slopes)

    dp = gradtx.data_parallel(
        loss_fn,
        gradtx.chain(*rules),
        mesh_of(devices),
        microbatches,
        lambda batch: batch["weights"].sum(),
        rng.choice(["none", "state", "params"]),
        loss_scaling=gradtx.LossScaling(initial=64),
    )
    state = dp.init(params)
    for batch in batches:
        state, _ = dp.step(state, batch)
    assert_trained_alike(state.params, unjoined_in_float64(rules, params, gradient_at))
