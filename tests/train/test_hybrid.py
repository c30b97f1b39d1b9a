"""Hybrid sharding: weights are sharded inside a host, and the gradient crosses hosts once."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

import gradtx
from gradtx.sharding import topology
from gradtx.sharding.programs import bytes_between_hosts
from gradtx.sharding.replica_groups import replica_groups
from tests import mixing, tokens
from tests.pairs import all_pairs
from tests.trees import assert_close, assert_equal, lenient

P, AXES = jax.P, ("host", "local")
OPTIMIZERS = tokens.OPTIMIZERS | {"muon": tokens.MUON}


def mesh_of(shape=(2, 4), kind=AxisType.Auto):
    return jax.make_mesh(shape, (*AXES, "model")[: len(shape)], (kind,) * len(shape))


def hybrid(loss_fn, tx, mesh=None, microbatches=2, **options):
    options |= {"shard": "params", "shard_over": "local"}
    return gradtx.data_parallel(loss_fn, tx, mesh or mesh_of(), microbatches, **options)


def constrained(loss_fn):
    return lambda params, batch: loss_fn(params, jax.lax.with_sharding_constraint(batch, P(AXES)))


@pytest.mark.slow
@all_pairs(
    name=OPTIMIZERS,
    microbatches=[1, 3],
    wrap=["plain", "constrained"],
    model_axis=[False, True],
    kind=[AxisType.Auto, AxisType.Explicit],
)
def test_the_run_is_that_of_one_device(name, microbatches, wrap, model_axis, kind):
    mesh, params = mesh_of((2, 2, 2) if model_axis else (2, 4), kind), dict(tokens.PARAMS)
    if model_axis:
        params["blocks"] = jax.device_put(
            params["blocks"], NamedSharding(mesh, P(None, None, "model"))
        )
    loss_fn = constrained(tokens.loss_fn) if wrap == "constrained" else tokens.loss_fn
    state, losses = tokens.run(hybrid(loss_fn, OPTIMIZERS[name], mesh, microbatches), params)
    assert_close((state.params, state.opt_state, losses), tokens.on_one_device(name), 1e-4, 1e-5)


@pytest.mark.parametrize(
    "wrap", [lambda loss_fn: loss_fn, constrained], ids=["plain", "constrained"]
)
def test_draws_outputs_and_a_contrastive_loss_are_the_whole_batchs(wrap):
    def loss_fn(params, batch):
        kept = jax.random.bernoulli(jax.random.key(0), 0.8, batch["x"].shape)
        batch = batch | {"x": jnp.where(kept, batch["x"], 0)}
        return mixing.contrastive(params, batch), batch["x"] @ params["left"]

    dp = hybrid(wrap(loss_fn), gradtx.sgd(1.0), has_aux=True)
    state, metrics = dp.step(dp.init(mixing.PARAMS), mixing.BATCHES[0])
    grads, rows = jax.grad(loss_fn, has_aux=True)(mixing.PARAMS, mixing.BATCHES[0])
    expected = jax.tree.map(jnp.subtract, mixing.PARAMS, grads), rows
    assert_close((state.params, metrics["aux"]), expected, 1e-4, 1e-4)


def layers(w, x):
    return jax.lax.scan(lambda x, own: (jnp.tanh(x @ own), None), x, w)[0].mean()


STACK = (0.1 * np.random.default_rng(0).normal(size=(2, 128, 128))).astype("f")


@pytest.mark.compiler
@pytest.mark.parametrize("loss_fn", [layers, constrained(layers)], ids=["plain", "constrained"])
def test_the_gradient_crosses_hosts_once(loss_fn):
    dp = hybrid(loss_fn, gradtx.adam(0.1), microbatches=8)
    state = dp.init(STACK)
    assert state.params.sharding.spec == P(None, "local")
    assert state.opt_state[0].mu.sharding.spec == P(None, "local", "host")
    compiled = dp.lower(state, np.ones((64, 128), "f")).compile()
    # One shard of the gradient is scattered, and one of the weights is gathered.
    assert 2 <= bytes_between_hosts(compiled, [0] * 4 + [1] * 4) / (STACK.nbytes / 4) < 2.1


@pytest.mark.slow
def test_8_bit_state_trains_as_under_fsdp_and_restores_on_another_mesh(tmp_path):
    tx, params = gradtx.narrow_moments(gradtx.adam(1e-3), 8), STACK.astype(jnp.bfloat16)
    rows = np.random.default_rng(1).normal(size=(16, 128)).astype("f")
    dps = hybrid(layers, tx), gradtx.data_parallel(layers, tx, tokens.mesh_of(2), 2, shard="params")
    with lenient():
        ours, theirs = (tokens.run(dp, params, [rows] * 3)[0] for dp in dps)
        gradtx.save(tmp_path, ours)
        restored = gradtx.restore(tmp_path, theirs)
        assert_equal(restored, ours)
        dps[1].step(restored, rows)
    moves = [np.asarray(x.params, "f") - np.asarray(params, "f") for x in (ours, theirs)]
    assert np.linalg.norm(moves[0] - moves[1]) < 0.1 * np.linalg.norm(moves[1])


def test_with_no_mesh_it_builds_one():
    dp = gradtx.data_parallel(layers, gradtx.sgd(0.1), shard="params", shard_over="local")
    assert dict(dp.mesh.shape) == {"host": 1, "local": 8}
    assert dict(gradtx.hybrid_mesh(model=2).shape) == {"host": 1, "local": 4, "model": 2}


def test_gpus_with_a_process_each_are_grouped_by_machine():
    client = SimpleNamespace(runtime_type="pjrt_ifrt")
    gpus = [
        SimpleNamespace(platform="gpu", client=client, process_index=n, slice_index=1 - n // 2)
        for n in range(4)
    ]
    hosts = topology._by_host(gpus[::-1])
    assert [[gpu.process_index for gpu in own] for own in hosts] == [[0, 1], [2, 3]]
    with pytest.raises(ValueError, match=r"the hosts have \[1, 2\] devices"):
        gradtx.hybrid_mesh(gpus[1:])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"shard_over": "local"}, 'needs shard="params"'),
        ({"shard_over": "chip", "shard": "params"}, "not among the data axes"),
    ],
)
def test_bad_options_are_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        gradtx.data_parallel(layers, gradtx.sgd(0.1), **options)


@pytest.mark.parametrize(
    ("text", "groups"),
    [
        ("replica_groups={{0,2},{1,3}}, dimensions={0}", [[0, 2], [1, 3]]),
        ("replica_groups={}, to_apply=%add", [[0, 1, 2, 3]]),
        ("replica_groups=[2,2]<=[4]", [[0, 1], [2, 3]]),
        ("replica_groups=[2,2]<=[2,2]T(1,0)", [[0, 2], [1, 3]]),
        ("replica_groups=mesh['a'=2,'b'=2] {'a'}, x={0}", [[0, 2], [1, 3]]),
        ("replica_groups=mesh['a'=2,'b'=2], device_ids=([2,2]T(1,0)) {'a'}", [[0, 1], [2, 3]]),
        ("replica_groups=mesh['a'=4] {'a':(2)2}", [[0, 1], [2, 3]]),
        ("source_target_pairs={{0,1},{1,0}}", [[0, 1], [1, 0]]),
    ],
)
def test_every_form_of_a_collectives_groups_is_read(text, groups):
    assert [list(own) for own in replica_groups(text, 4)] == groups
