import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding

import gradtx
from tests.tokens import mesh_of
from tests.trees import assert_close, assert_equal

P = jax.P
MODES = ["pmap", "checked", "unchecked", "jit"]


def spread(mode, devices, function, params, batch, *others):
    """The result of `function`, which is the same on every device."""
    mesh = mesh_of(devices)

    def own(params, batch):
        return function(params, batch, *others)

    if mode == "pmap":
        on = {"devices": list(mesh.devices)}
        arguments = gradtx.replicate(params, **on), gradtx.split_batch(batch, **on)
        return gradtx.unreplicate(jax.pmap(own, "data", **on)(*arguments))
    if mode != "jit":
        specs = {"in_specs": (P(), P("data")), "out_specs": P(), "check_vma": mode == "checked"}
        own = jax.shard_map(own, mesh=mesh, **specs)
    return jax.jit(own)(params, jax.device_put(batch, NamedSharding(mesh, P("data"))))


def mean_product(w, x):
    return jnp.mean(w * x)


def masked_mean(w, batch):
    return jnp.sum(w * batch["x"] * batch["mask"]) / batch["mask"].sum()


def tokens(batch):
    return batch["mask"].sum()


@pytest.mark.parametrize("mode", MODES)
def test_the_mean_over_four_devices(mode):
    function = gradtx.value_and_grad(mean_product, "data")
    assert spread(mode, 4, function, np.float32(1), jnp.arange(1.0, 5.0)) == (2.5, 2.5)


def test_microbatches_count_by_their_tokens():
    batch = {"x": jnp.array([[4.0, 9, 9], [0, 0, 0]]), "mask": jnp.array([[1.0, 0, 0], [1, 1, 1]])}
    assert gradtx.value_and_grad(masked_mean, None, 2, tokens)(1.0, batch) == (1, 1)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("mask", "expected"), [([0, 0, 1, 0], 3), ([0, 0, 0, 0], 0)])
def test_parts_with_only_padding_add_nothing(mode, mask, expected):
    batch = {"x": jnp.arange(1.0, 5.0), "mask": jnp.array(mask, float)}
    function = gradtx.value_and_grad(masked_mean, "data", 2, tokens)
    assert spread(mode, 2, function, np.float32(1), batch) == (expected, expected)


def test_a_nan_in_real_data_is_not_hidden():
    batch = {"x": jnp.array([1.0, jnp.nan]), "mask": jnp.ones(2)}
    assert np.isnan(gradtx.value_and_grad(masked_mean, None, 2, tokens)(1.0, batch)).all()


def test_bfloat16_gradients_are_summed_in_float32():
    one, rows = jnp.ones((), jnp.bfloat16), jnp.ones(1024, jnp.bfloat16)
    _, grad = gradtx.value_and_grad(mean_product, microbatches=1024)(one, rows)
    assert (grad, grad.dtype) == (1, jnp.float32)


def with_outputs(w, batch):
    x, mask = batch["x"], batch["mask"]
    return masked_mean(w, batch), {
        "mean": masked_mean(2.0, batch),
        # As long as a part has rows, yet not per row.
        "powers": jnp.stack([masked_mean(1.0, batch), masked_mean(x, batch)]),
        "tokens": (mask > 0).sum(),
        "any_large": (x * mask > 6).any(),
    }


PADDED = {"x": jnp.arange(8.0), "mask": jnp.array([0.0, 1, 0, 1, 1, 0, 1, 1])}


@pytest.mark.parametrize("mode", MODES)
def test_auxiliary_outputs_are_those_of_the_whole_batch(mode):
    function = gradtx.value_and_grad(with_outputs, "data", 2, tokens, has_aux=True)
    expected = jax.value_and_grad(with_outputs, has_aux=True)(3.0, PADDED)
    assert_close(spread(mode, 2, function, np.float32(3), PADDED), expected)


def test_per_row_outputs_keep_their_order():
    def loss_fn(w, x):
        return mean_product(w, x), w * x

    rows = jnp.arange(24.0).reshape(12, 2)
    function = gradtx.value_and_grad(loss_fn, "data", 3, has_aux=True)
    assert_equal(spread("jit", 2, function, np.float32(2), rows)[0][1], 2 * rows)


@pytest.mark.parametrize("mode", MODES)
def test_each_microbatch_with_a_loss_of_its_own_has_its_own_key(mode):
    def loss_fn(w, rows, key):
        return jnp.mean(w[rows] * jax.random.uniform(key))

    function = gradtx.value_and_grad(loss_fn, "data", 2, loss_per_microbatch=True)
    _, draws = spread(mode, 4, function, jnp.ones(8), jnp.arange(8), jax.random.key(0))
    assert len(set(draws.tolist())) == (2 if mode == "jit" else 8)


@pytest.mark.parametrize("mode", MODES[:3])
def test_a_collective_inside_the_loss_with_uneven_weights(mode):
    def centred(w, batch, mean=lambda x: x):
        x = jnp.sin(w * batch["x"])
        return masked_mean(1.0, batch | {"x": (x - mean(x.mean())) ** 2})

    def synced(w, batch):
        return centred(w, batch, lambda x: jax.lax.pmean(x, "data"))

    function = gradtx.value_and_grad(synced, "data", weight_fn=tokens)
    assert_close(
        spread(mode, 2, function, np.float32(3), PADDED), jax.value_and_grad(centred)(3.0, PADDED)
    )


def test_leaves_that_are_not_trained():
    params = {"w": 2.0, "calls": jnp.array(3), "activation": jnp.tanh}
    function = gradtx.value_and_grad(lambda p, x: mean_product(p["w"], x), microbatches=2)
    for rows in (jnp.ones(8), jax.device_put(jnp.ones(8), NamedSharding(mesh_of(2), P("data")))):
        assert function(params, rows)[1] == {"w": 1, "calls": 0, "activation": None}


def sharded_first_update(tx, devices, params, grads, **options):
    tx = gradtx.shard_optimizer(tx, "data", **options)
    step = jax.shard_map(
        lambda p, g: tx.update(g, tx.init(p), p)[0],
        mesh=mesh_of(devices),
        in_specs=P(),
        out_specs=P(),
    )
    return jax.jit(step)(params, grads)


def test_lamb_on_a_split_leaf():
    updates = sharded_first_update(gradtx.lamb(0.1), 4, jnp.arange(1.0, 5.0), jnp.ones(4))
    assert_close(updates, np.full(4, -0.27386))


@pytest.mark.parametrize("size", [1.0, 1e20])
def test_clipping_a_split_leaf(size):
    grads = jnp.full(8, size)
    assert_close(
        np.linalg.norm(sharded_first_update(gradtx.clip_by_global_norm(1), 8, grads, grads)), 1
    )


@pytest.mark.parametrize("devices", [1, 2])
def test_lamb_on_stacked_layers(devices):
    params = jnp.array([[3.0, 4.0], [30.0, 40.0]])
    updates = sharded_first_update(
        gradtx.lamb(0.1, stacked=True), devices, params, jnp.ones((2, 2))
    )
    assert_close(updates, np.array([[-0.35355] * 2, [-3.5355] * 2]))


def test_a_foreign_transform_is_refused_unless_vouched_for():
    tx = gradtx.masked(gradtx.chain(optax.chain(optax.scale(1.0), gradtx.lamb(0.1))), True)
    with pytest.raises(ValueError, match=r"shard_optimizer: .*elementwise=True"):
        gradtx.shard_optimizer(tx, "data")
    # LAMB's norms are still those of the whole leaf, although Optax's chain stands between.
    updates = sharded_first_update(tx, 4, jnp.arange(1.0, 5.0), jnp.ones(4), elementwise=True)
    assert_close(updates, np.full(4, -0.27386))


def test_a_split_pmap_state_moves_to_another_device_count():
    tx, params = gradtx.shard_optimizer(gradtx.trace(0.5), "data"), jnp.arange(16.0).reshape(2, 8)
    _, state = jax.pmap(lambda g: tx.update(g, tx.init(g)), "data")(gradtx.replicate(params))
    with pytest.raises(ValueError, match=r"not the same on every device.*state_specs"):
        gradtx.unreplicate(state)
    whole = gradtx.unreplicate(state, gradtx.state_specs(tx, params, {"data": 8}))
    on = {"devices": jax.devices()[:2]}
    state = gradtx.replicate(whole, gradtx.state_specs(tx, params, {"data": 2}), **on)
    updates, _ = jax.pmap(tx.update, "data", **on)(gradtx.replicate(params, **on), state)
    assert_equal(gradtx.unreplicate(updates), 1.5 * params)


@pytest.mark.parametrize(
    ("arguments", "batch", "message"),
    [
        ((mean_product, "data"), np.ones(4), "no axis 'data'.*leave axis_name out"),
        ((mean_product, None, 3), np.ones(4), "4 examples do not split.*Use 3 or 6"),
        ((masked_mean,), {"x": np.ones(4), "mask": np.ones(3)}, '"mask" has 3 but "x" has 4'),
        ((jnp.multiply,), np.ones(4), r"real scalar.*shape \(4,\).*Return the mean"),
        ((with_outputs,), PADDED, "has_aux=True"),
        ((masked_mean, None, 1, lambda b: b["mask"]), PADDED, "weight_fn must return one number"),
    ],
)
def test_errors_name_the_cause_and_the_way_out(arguments, batch, message):
    with pytest.raises((TypeError, ValueError), match=f"value_and_grad: .*{message}"):
        gradtx.value_and_grad(*arguments)(1.0, batch)


def test_a_misspelt_axis_inside_a_mapped_function():
    with pytest.raises(ValueError, match=r"no axis 'dta' here, only \('data',\)"):
        spread("checked", 2, gradtx.value_and_grad(mean_product, "dta"), 1.0, jnp.ones(4))
    with pytest.raises(ValueError, match="shard_optimizer: there is no mapped axis 'data'"):
        gradtx.shard_optimizer(gradtx.adam(0.1), "data").init(jnp.ones(4))


@contextlib.contextmanager
def _refused_while_running():
    with pytest.raises(Exception, match="differs between the devices"):
        yield
    # JAX keeps each device's last callback, and `effects_barrier` would raise its error again.
    _pmapped(lambda x: jax.debug.callback(lambda: None) or x, np.ones(jax.device_count(), "f"))
    jax.effects_barrier()


def test_a_mapped_loss_that_divides_by_its_devices_own_count_is_refused():
    def on_device(w, x):
        count = (x > 0).sum(dtype=float)
        return gradtx.value_and_grad(lambda w, x: (w * x).sum() / count, "data")(w, x)

    specs = {"in_specs": (jax.P(), jax.P("data")), "out_specs": jax.P()}
    step = jax.jit(jax.shard_map(on_device, mesh=mesh_of(2), **specs))
    np.testing.assert_allclose(step(1.0, np.ones(4, "f")), [2.0, 2.0])  # the counts are equal
    with _refused_while_running():
        jax.block_until_ready(step(1.0, np.float32([1, 1, 1, 0])))


def test_pmap_refuses_a_closed_over_array_whose_rows_are_in_another_order():
    def step(x):
        own = jnp.roll(jnp.arange(8.0).reshape(4, 2), jax.lax.axis_index("data"), axis=0)
        return gradtx.value_and_grad(lambda w, x: w * x.mean() * own[0, 0], "data")(2.0, x)

    with _refused_while_running():
        jax.block_until_ready(_pmapped(step, np.ones(2 * jax.device_count(), "f")))


def test_a_mapped_loss_may_close_over_gathered_weights():
    @jax.jit
    @jax.shard_map(mesh=mesh_of(2), in_specs=jax.P("data"), out_specs=jax.P())
    def step(shard, x):
        frozen = jax.lax.all_gather(shard, "data", tiled=True)
        return gradtx.value_and_grad(lambda w, x: jnp.mean(w * (x @ frozen)), "data", 2)(2.0, x)

    frozen, x = np.float32([1, 2]), np.arange(16, dtype="f").reshape(8, 2)
    np.testing.assert_allclose(step(frozen, x)[1], (x @ frozen).mean(), rtol=1e-6)


def _pmapped(step, x):
    return jax.pmap(step, "data")(x.reshape(jax.device_count(), -1))


@pytest.mark.parametrize("microbatches", [1, 2])
def test_a_size_summed_over_the_devices_is_the_whole_batch_size(microbatches):
    def loss_fn(w, x):
        return jnp.sum(w * x) / jax.lax.psum(len(x), "data")

    x = np.arange(4.0 * jax.device_count(), dtype=np.float32)
    loss, grad = _pmapped(lambda x: gradtx.value_and_grad(loss_fn, "data", microbatches)(2.0, x), x)
    np.testing.assert_allclose([loss[0], grad[0]], [2 * x.mean(), x.mean()], rtol=1e-6)


@pytest.mark.parametrize("new_key", [jax.random.key, jax.random.PRNGKey])
def test_pmap_tells_a_devices_own_count_from_its_own_key(new_key):
    def step(x, count_of):
        count = count_of(jnp.sum(x > 2, dtype=float))
        key = jax.random.fold_in(new_key(0), jax.lax.axis_index("data"))

        def loss_fn(w, x):
            return jnp.sum(w * x) / count + jax.random.normal(key)

        return gradtx.value_and_grad(loss_fn, "data")(2.0, x)[1]

    x = np.arange(4.0 * jax.device_count(), dtype=np.float32)
    grad = _pmapped(lambda x: step(x, lambda own: jax.lax.psum(own, "data")), x)
    np.testing.assert_allclose(grad, x.sum() / (x > 2).sum(), rtol=1e-6)
    with _refused_while_running():
        jax.block_until_ready(_pmapped(lambda x: step(x, lambda own: own), x))


def _masked_by_chance(w, x, key):
    mask = jax.random.bernoulli(key, 0.5, x.shape).astype(float)
    return jnp.sum(w * x * (mask / mask.sum()))


def _own(key):
    return jax.random.fold_in(key, jax.lax.axis_index("data"))


KEYED = {
    "passed": lambda key: (_masked_by_chance, _own(key)),
    "closed over": lambda key: (functools.partial(_masked_by_chance, key=_own(key)), None),
    "made in the loss": lambda key: (lambda w, x: _masked_by_chance(w, x, _own(key)), None),
}


@pytest.mark.parametrize(
    ("check_vma", "new_key"), [(True, jax.random.PRNGKey), (False, jax.random.key)]
)
@pytest.mark.parametrize("form", KEYED)
def test_with_a_key_for_each_device_the_draws_are_the_first_devices(form, check_vma, new_key):
    @jax.jit
    @jax.shard_map(mesh=mesh_of(2), in_specs=jax.P("data"), out_specs=jax.P(), check_vma=check_vma)
    def step(x):
        loss_fn, key = KEYED[form](new_key(0))
        return gradtx.value_and_grad(loss_fn, "data", 2)(2.0, x, key)

    x = np.arange(16, dtype=np.float32)
    expected = jax.value_and_grad(_masked_by_chance)(2.0, x, jax.random.fold_in(new_key(0), 0))
    np.testing.assert_allclose(step(x), expected, rtol=1e-6)


@pytest.mark.parametrize(
    "loss_fn",
    [
        lambda w, x, count: (jnp.sum(w * x / count), 0.0),
        lambda w, x, count: (jnp.mean(w * x), x.sum() / count),
    ],
    ids=["inside the sum", "in a metric"],
)
def test_pmap_refuses_a_devices_own_count_anywhere(loss_fn):
    def step(x):
        own = functools.partial(loss_fn, count=jnp.sum(x > 2, dtype=float))
        return gradtx.value_and_grad(own, "data", has_aux=True)(2.0, x)

    with _refused_while_running():
        jax.block_until_ready(_pmapped(step, np.arange(4.0 * jax.device_count(), dtype="f")))


def test_pmap_refuses_a_closed_over_count_only_if_it_differs_between_the_devices():
    def step(x, count_of):
        count = count_of(jnp.sum(x > 2, dtype=float))
        return gradtx.value_and_grad(lambda w, x: jnp.sum(w * x) / count, "data")(2.0, x)[1]

    x = np.arange(4.0 * jax.device_count(), dtype=np.float32)
    grad = _pmapped(lambda x: step(x, lambda own: jax.lax.psum(own, "data")), x)
    np.testing.assert_allclose(grad, x.sum() / (x > 2).sum(), rtol=1e-6)
    with _refused_while_running():
        jax.block_until_ready(_pmapped(lambda x: step(x, lambda own: own), x))
