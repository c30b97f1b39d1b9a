"""However the work is split, the result is that of one device on the whole batch."""

import jax
import optax
import pytest
from jax.sharding import AxisType, NamedSharding

import gradtx
from tests.pairs import all_pairs
from tests.tokens import BATCHES, OPTIMIZERS, PARAMS, count, loss_fn, mesh_of, on_one_device, run
from tests.trees import assert_close, lenient

P = jax.P
SPLITS = {"devices": [1, 3, 8], "microbatches": [1, 2]}
SHARDS, AXIS_TYPES = ["none", "state", "params"], [AxisType.Auto, AxisType.Explicit]


def assert_same_run(name, params, state, losses):
    assert_close((params, state, losses), on_one_device(name), rtol=1e-4, atol=1e-5)


@pytest.mark.compiler
@all_pairs(name=OPTIMIZERS, shard=SHARDS, **SPLITS)
def test_data_parallel(name, shard, microbatches, devices):
    dp = gradtx.data_parallel(
        loss_fn, OPTIMIZERS[name], mesh_of(devices), microbatches, count, shard
    )
    state, losses = run(dp)
    assert_same_run(name, state.params, state.opt_state, losses)
    assert state.step == 3


@pytest.mark.slow
@all_pairs(
    mode=["pmap", "shard_map", "shard_map unchecked"],
    name=["sgd", "lamb", "shampoo"],
    sharded=[False, True],
    **SPLITS,
)
def test_own_mapped_loop(mode, name, sharded, microbatches, devices):
    mesh = mesh_of(devices)
    tx = gradtx.shard_optimizer(OPTIMIZERS[name], "data") if sharded else OPTIMIZERS[name]
    specs = gradtx.state_specs(tx, PARAMS, mesh)
    loss_and_grad = gradtx.value_and_grad(loss_fn, "data", microbatches, count)

    def step(params, state, batch):
        loss, grads = loss_and_grad(params, batch)
        updates, state = tx.update(grads, state, params)
        return gradtx.apply_updates(params, updates), state, loss

    if mode == "pmap":
        on = {"devices": list(mesh.devices)}
        init, step = (jax.pmap(function, "data", **on) for function in (tx.init, step))
        params, batches = (
            gradtx.replicate(PARAMS, **on),
            [gradtx.split_batch(b, **on) for b in BATCHES],
        )
    else:
        on = {"mesh": mesh, "check_vma": mode == "shard_map"}
        init = jax.jit(jax.shard_map(tx.init, in_specs=P(), out_specs=specs, **on))
        ins, outs = (P(), specs, P("data")), (P(), specs, P())
        step = jax.jit(jax.shard_map(step, in_specs=ins, out_specs=outs, **on))
        params, batches = jax.device_put(PARAMS, NamedSharding(mesh, P())), BATCHES
    state, losses = init(params), []
    for batch in batches:
        params, state, loss = step(params, state, batch)
        losses.append(loss)
    if mode == "pmap":
        params, state, losses = gradtx.unreplicate((params, state, losses), (P(), specs, P()))
    assert_same_run(name, params, state, losses)


@pytest.mark.slow
@all_pairs(axis_type=AXIS_TYPES, name=["sgd", "lamb", "shampoo"], **SPLITS)
def test_own_jit_loop(axis_type, name, microbatches, devices):
    mesh, tx = jax.make_mesh((devices,), ("data",), (axis_type,)), OPTIMIZERS[name]

    @jax.jit
    def step(params, state, batch):
        loss, grads = gradtx.value_and_grad(loss_fn, None, microbatches, count)(params, batch)
        updates, state = tx.update(grads, state, params)
        return gradtx.apply_updates(params, updates), state, loss

    with jax.set_mesh(mesh):
        params = jax.device_put(PARAMS, P())
        state, losses = tx.init(params), []
        for batch in BATCHES:
            params, state, loss = step(params, state, jax.device_put(batch, P("data")))
            losses.append(loss)
    assert_same_run(name, params, state, losses)


MODEL_SPECS = dict.fromkeys(PARAMS, P()) | {"blocks": P(None, None, "model"), "mix": P("model")}


@pytest.mark.slow
@all_pairs(axis_type=AXIS_TYPES, span_devices=[False, True], shard=SHARDS)
def test_a_model_axis(axis_type, span_devices, shard):
    mesh = jax.make_mesh((4, 2), ("data", "model"), (axis_type,) * 2)
    params = jax.device_put(PARAMS, {k: NamedSharding(mesh, s) for k, s in MODEL_SPECS.items()})
    dp = gradtx.data_parallel(
        loss_fn, OPTIMIZERS["lamb"], mesh, 2, count, shard, span_devices=span_devices
    )
    state, losses = run(dp, params)
    assert_same_run("lamb", state.params, state.opt_state, losses)
    split = P(None, "data", "model")
    mu = state.opt_state[1].mu["blocks"]
    assert mu.sharding.spec == (MODEL_SPECS["blocks"] if shard == "none" else split)
    assert state.params["blocks"].sharding.spec == (
        split if shard == "params" else MODEL_SPECS["blocks"]
    )
    assert_close(dp.evaluate(state, BATCHES[:1]), loss_fn(jax.device_get(state.params), BATCHES[0]))


@pytest.mark.parametrize(("span_devices", "spec"), [(False, P(None, "model")), (True, P("data"))])
def test_a_loss_that_names_explicit_axes(span_devices, spec):
    mesh = jax.make_mesh((4, 2), ("data", "model"))
    weights, rows = PARAMS["mix"], PARAMS["blocks"][0]

    def plain(w, x, **annotation):
        return jax.numpy.tanh(jax.numpy.dot(x, w, **annotation)).mean()

    dp = gradtx.data_parallel(
        lambda w, x: plain(w, x, out_sharding=spec),
        gradtx.sgd(1.0),
        mesh,
        span_devices=span_devices,
        explicit_sharding=True,
    )
    state, _ = dp.step(dp.init(jax.device_put(weights, NamedSharding(mesh, P("model")))), rows)
    assert_close(state.params, weights - jax.grad(plain)(weights, rows))


def test_two_data_axes():
    mesh = jax.make_mesh((2, 4), ("host", "chip"))
    dp = gradtx.data_parallel(
        loss_fn, OPTIMIZERS["lamb"], mesh, 2, count, "params", axis_name=("host", "chip")
    )
    state, losses = run(dp)
    assert_same_run("lamb", state.params, state.opt_state, losses)


@pytest.mark.parametrize("check_vma", [True, False])
def test_parameters_that_are_already_split_in_shard_map(check_vma):
    mesh = jax.make_mesh((4, 2), ("data", "model"), (AxisType.Auto,) * 2)
    specs = MODEL_SPECS | {"blocks": P("model"), "embed": P(None, ("model", "data"))}
    tx = gradtx.shard_optimizer(OPTIMIZERS["lamb"], "data", param_specs=specs)
    outs = (specs, gradtx.state_specs(tx, PARAMS, mesh, specs))
    grads = jax.grad(loss_fn)(PARAMS, BATCHES[0])

    def first_step(tx):
        return lambda grads, params: tx.update(grads, tx.init(params), params)

    mapped = jax.shard_map(
        first_step(tx), mesh=mesh, in_specs=(specs, specs), out_specs=outs, check_vma=check_vma
    )
    assert_close(jax.jit(mapped)(grads, PARAMS), first_step(OPTIMIZERS["lamb"])(grads, PARAMS))


def test_an_optax_optimizer_that_factors_its_state():

    tx = optax.adafactor(0.1, min_dim_size_to_factor=4)
    with lenient():
        runs = [run(gradtx.data_parallel(loss_fn, tx, mesh_of(n), 1, count)) for n in (1, 8)]
    assert_close(*runs, rtol=1e-4, atol=1e-5)
