"""Whitened Muon against its formula in float64, and on any split of the batch."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx
from gradtx.base.roots import inverse_fourth_root
from gradtx.engine.declarations import instances
from gradtx.sharding.programs import operations
from tests.tokens import mesh_of
from tests.trees import assert_close, assert_equal, lenient, random_tree

RNG = np.random.default_rng(0)
PARAMS = random_tree(0, {"up": (6, 10), "down": (10, 3)}, scale=0.5)
ROWS = (RNG.normal(size=(7, 16, 6)) * np.geomspace(3, 0.3, 6)).astype("f")


def loss_fn(params, x):
    return jnp.mean((jnp.tanh(x @ params["up"]) @ params["down"] - x[:, :3]) ** 2)


def optimizer(**options):
    return gradtx.chain(gradtx.scale_by_whitened_muon(0.8, **options), gradtx.scale(-0.05))


def root(a):
    a = a + 0.01 * np.trace(a) / len(a) * np.eye(len(a))
    values, vectors = np.linalg.eigh(a / np.linalg.norm(a))
    return vectors * (values + 1e-4) ** -0.25 @ vectors.T


def newton_schulz(x):
    x = x / np.linalg.norm(x)
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return x


def by_formula(refreshes, block=16):
    w = {name: np.asarray(x, float) for name, x in PARAMS.items()}
    momentum, factors = dict.fromkeys(w, 0), {}
    for t, x in enumerate(ROWS.astype(float)):
        hidden = np.tanh(x @ w["up"])
        error = 2 * (hidden @ w["down"] - x[:, :3]) / x[:, :3].size
        sides = {"up": (x, error @ w["down"].T * (1 - hidden**2)), "down": (hidden, error)}
        for name, both in sides.items():
            roots = [], []
            for side, rows in enumerate(both):
                for start in range(0, rows.shape[1], block):
                    own, key = rows[:, start : start + block], (name, side, start)
                    padding = min(block, rows.shape[1]) - own.shape[1]
                    if t in refreshes:
                        new = np.pad(own.T @ own, (0, padding))
                        factors[key] = (factors.get(key, 0) + new / np.trace(new)) / 2
                    size = own.shape[1]
                    roots[side].append(
                        (slice(start, start + size), root(factors[key])[:size, :size])
                    )
            g = both[0].T @ both[1]
            momentum[name] = 0.8 * momentum[name] + 0.2 * g
            m = 0.8 * momentum[name] / (1 - 0.8 ** (t + 2)) + 0.2 * g / (1 - 0.8 ** (t + 1))
            size = np.sqrt(max(1, g.shape[1] / g.shape[0]) / len(roots[0]) / len(roots[1]))
            for rows, p in roots[0]:
                for columns, q in roots[1]:
                    whitened = newton_schulz(p @ m[rows, columns] @ q)
                    step = p @ whitened @ q
                    step *= size * np.linalg.norm(whitened) / np.linalg.norm(step)
                    w[name][rows, columns] -= 0.05 * step
    return w


def trained(dp, params=PARAMS, batches=ROWS, wrap=lambda step: step, **given):
    with lenient():
        state, step = (
            dp.init(params, batch=jax.tree.map(lambda x: x[0], batches), **given),
            wrap(dp.step),
        )
        for index in range(len(jax.tree.leaves(batches)[0])):
            state, _ = step(state, jax.tree.map(lambda x, i=index: x[i], batches))
    return state


@pytest.mark.parametrize(("block", "wrap"), [(16, jax.jit), (4, lambda step: step)])
def test_it_equals_its_formula(block, wrap):
    dp = gradtx.data_parallel(loss_fn, optimizer(refresh_every=4, block_size=block), mesh_of(2))
    assert_close(trained(dp, wrap=wrap).params, by_formula({0, 1, 2, 3, 4, 6}, block), 1e-3, 2e-4)


def test_a_loop_of_ones_own_equals_the_formula():
    tx, params = optax.chain(optimizer()), PARAMS
    state = tx.init(params)
    refresh = jax.jit(lambda state, p, x: gradtx.refresh_whitening(tx, state, p, loss_fn, x))
    for t, x in enumerate(ROWS):
        state = refresh(state, params, x) if t % 3 == 0 else state
        updates, state = jax.jit(tx.update)(jax.grad(loss_fn)(params, x), state)
        params = gradtx.apply_updates(params, updates)
    assert_close(params, by_formula({0, 3, 6}), 1e-3, 2e-4)


DECODER = random_tree(
    1, {"wte": (12, 8), "up": (2, 8, 16), "down": (2, 8, 8), "head": (8, 12)}, scale=0.4
)
# The sample is 8 of these 48 examples, whatever the split.
TOKENS = {"ids": RNG.integers(0, 12, (2, 48, 17)), "mask": RNG.random((2, 48, 16)) < 0.8}


def decoder_loss(params, batch, key):
    @jax.checkpoint
    def block(x, w):
        gate, value = jnp.split(x @ w[0], 2, -1)
        return x + (jax.nn.silu(gate) * value) @ w[1], None

    x, _ = jax.lax.scan(block, params["wte"][batch["ids"][:, :-1]], (params["up"], params["down"]))
    x = x if key is None else x * jax.random.bernoulli(key, 0.9, x.shape)
    nll = optax.softmax_cross_entropy_with_integer_labels(x @ params["head"], batch["ids"][:, 1:])
    return (nll * batch["mask"]).sum() / batch["mask"].sum()


@functools.cache
def decoder_run(devices=1, has_dropout=True, **options):
    loss = decoder_loss if has_dropout else lambda p, b, key: decoder_loss(p, b, None)
    dp = gradtx.data_parallel(loss, optimizer(), mesh_of(devices), **options)
    return trained(dp, DECODER, TOKENS, key=jax.random.key(0))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"devices": 4, "shard": "params", "microbatches": 12},
        {"devices": 2, "shard": "state", "microbatches": 2, "noise_scale": True},
        {"devices": 6, "shard": "none", "has_dropout": False},
    ],
    ids=str,
)
def test_the_split_changes_nothing(options):
    found, expected = decoder_run(**options), decoder_run(1, options.get("has_dropout", True))
    assert_close(found.params, expected.params, 1e-3, 1e-4)
    covariances = (
        instances(x.opt_state, gradtx.states.WhitenedMuonState) for x in (found, expected)
    )
    assert_close(*(list(each.values()) for each in covariances), 1e-3, 1e-3)


def test_a_batch_with_nan_leaves_the_covariances_and_a_resumed_run_keeps_its_schedule():
    def new_dp():
        return gradtx.data_parallel(loss_fn, optimizer(refresh_every=3), mesh_of(1))

    dp = new_dp()
    state = trained(dp, batches=ROWS[:3])
    before = jax.device_get(state)
    assert_equal(dp.step(state, np.nan * ROWS[0])[0].opt_state, before.opt_state)
    state, other = before, new_dp()
    other.init(PARAMS, batch=ROWS[0])
    for x in ROWS[3:]:
        state, _ = other.step(state, x)
    assert_close(state.params, by_formula({0, 1, 2, 3, 4, 6}), 1e-3, 2e-4)


def test_the_refresh_repeats_no_effect_and_the_step_has_no_branch(accelerator_branches):
    calls = []

    def loss(params, x):
        jax.debug.callback(lambda: calls.append(1))
        return loss_fn(params, x)

    dp = gradtx.data_parallel(loss, optimizer(), mesh_of(1))
    state = trained(dp, batches=ROWS[:2])
    jax.effects_barrier()
    assert len(calls) == 2
    kinds = {each.kind for each in operations(dp.lower(state, ROWS[0]).compile().as_text())}
    assert "conditional" not in kinds


def test_refresh_whitening_refuses_what_it_cannot_do():
    def refresh(tx, x):
        return gradtx.refresh_whitening(tx, tx.init(PARAMS), PARAMS, loss_fn, x)

    with pytest.raises(ValueError, match="whitens none of these"):
        refresh(gradtx.muon(0.1), ROWS[0])
    with pytest.raises(ValueError, match="inside pmap or shard_map"):
        jax.pmap(functools.partial(refresh, optimizer()))(ROWS[:2])


def test_the_sample_keeps_pairs_and_a_skipped_step_forgets_it():
    """The sample is 32 of 128 examples. Only the odd ones have a second feature."""

    def loss(w, x):
        return jnp.sin(x @ w).mean()

    x = np.tile(np.eye(2, dtype="f"), (64, 1))
    dp = gradtx.data_parallel(loss, optimizer(), mesh_of(1))

    def covariance(batch):
        state, _ = dp.step(dp.init(jnp.ones((2, 4)), batch=x), batch)
        (own,) = instances(state.opt_state, gradtx.states.WhitenedMuonState).values()
        return np.diag(own.inputs[0, 0, :2])

    assert_close(covariance(x), np.full(2, 0.25))
    x[-1] = np.nan
    assert not covariance(x).any()


def test_a_loss_that_cannot_be_split_or_resized_is_still_refreshed():
    def normalised(params, x):
        return loss_fn(params, x - jnp.tanh(x @ params["up"]).mean())

    def fixed(params, x):
        if len(x) != 384:
            raise RuntimeError
        return loss_fn(params, x)

    batches = np.resize(ROWS, (1, 384, 6))
    for loss in (normalised, fixed):
        dp = gradtx.data_parallel(loss, optimizer(), mesh_of(3))
        jax.eval_shape(dp.step, dp.init(PARAMS, batch=batches[0]), batches[0])


def test_a_loss_on_groups_is_refreshed_in_microbatches_that_keep_them():
    def listwise(params, x):
        scores = (jnp.tanh(x @ params["a"]) @ params["b"]).mean((1, 2)).reshape(-1, 8)
        return -jax.nn.log_softmax(scores)[:, 0].mean()

    params, x = random_tree(0, {"a": (6, 12), "b": (12, 4)}), random_tree(1, (192, 4, 6))
    tx, states = gradtx.scale_by_whitened_muon(), []
    for microbatches in (1, 12):
        dp = gradtx.data_parallel(listwise, tx, mesh_of(1), microbatches)
        states.append(dp.step(dp.init(params, batch=x), x)[0].opt_state)
    assert_close(*states, 1e-3, 1e-4)


def test_a_narrow_table_has_short_blocks():
    shapes = jax.eval_shape(optimizer().init, jax.ShapeDtypeStruct((2**20, 16), jnp.float32))
    assert sum(x.size for x in jax.tree.leaves(shapes)) < 18 * 2**24


@pytest.mark.parametrize("size", [511, 512])
def test_a_root_is_the_same_by_products_and_by_eigenvectors(size):
    rows = np.random.default_rng(0).normal(size=(300, size)) / np.arange(1, size + 1)
    covariance = rows.T @ rows
    values, vectors = np.linalg.eigh(covariance / np.linalg.norm(covariance))
    root = jax.jit(inverse_fourth_root)(covariance.astype("f"))
    assert_close(root, vectors * (values + 1e-4) ** -0.25 @ vectors.T, 1e-3, 1e-2)
