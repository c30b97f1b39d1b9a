"""Microbatches, hybrid sharding and unusual placements, compiled for H100s."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding

import gradtx
from benchmarks.h100 import fsdp, hybrid, memory, recipe
from gradtx.engine.declarations import instances
from gradtx.sharding.programs import collectives, operations, peak_bytes
from tests.trees import lenient


@pytest.mark.parametrize(
    ("form", "case", "limit"),
    [
        (memory.EIGHT, memory.SEVENTY._replace(microbatches=64), 73e9),
        ("float32", fsdp.SEVENTY_EIGHT_ON_16._replace(microbatches=4), 87e9),
    ],
    ids=["70B on 8", "78B on 16"],
)
def test_microbatches_need_no_second_gradient(form, case, limit):
    with lenient():
        dp, shapes = memory.trainer("AdamW", form, case)
        compiled = dp.lower(dp.init(shapes), fsdp.batch_of(case)).compile()
    assert peak_bytes(compiled) <= limit
    assert all(each.kind != "conditional" for each in operations(compiled.as_text()))


@pytest.mark.parametrize("microbatches", [1, 32])
def test_hybrid_sharding_sends_about_a_byte_a_parameter_between_hosts(microbatches):
    with lenient():
        dp, shapes, batch = hybrid.trainer(8, microbatches)
        plan, text = dp.plan(shapes, batch), dp.lower(dp.init(shapes), batch).compile().as_text()
        one_host = fsdp.cost_by_hand(fsdp.CASES["6.7B on 8"])
    assert 0.5 < plan.sent_between_hosts / plan.parameters <= 1.1
    assert plan.peak <= one_host.peak
    assert all(each.kind != "conditional" for each in operations(text))


def mesh_of(shape, *names):
    return Mesh(np.reshape(gradtx.compile_only_devices("h100", int(np.prod(shape))), shape), names)


def placed(mesh, shape, *spec):
    return jax.ShapeDtypeStruct(shape, jnp.float32, sharding=NamedSharding(mesh, jax.P(*spec)))


def test_a_large_table_sends_only_the_rows_that_are_looked_up():
    mesh = mesh_of(8, "data")
    dp = gradtx.data_parallel(
        lambda w, ids: jnp.sin(w[ids]).mean(), gradtx.sgd(0.1), mesh, shard="params"
    )
    plan = dp.plan(placed(mesh, (2**24, 128), "data"), jax.ShapeDtypeStruct((4096,), jnp.int32))
    assert plan.sent < 8e6


@pytest.mark.parametrize("is_pinned", [False, True])
def test_the_gradients_of_experts_are_reduce_scattered(is_pinned):
    mesh = mesh_of((8, 8), "fsdp", "expert")

    def pin(x):
        return jax.lax.with_sharding_constraint(x, jax.P("expert", "fsdp")) if is_pinned else x

    def loss_fn(w, x):
        chosen = jax.nn.one_hot(x[..., :16].argmax(-1), 16)
        places = jax.nn.one_hot(jnp.cumsum(chosen, 1).astype(int) - 1, 4)  # a capacity of 4
        tokens = pin(jnp.einsum("btd,bte,btec->ebcd", x, chosen, places))
        return jnp.tanh(pin(jnp.einsum("ebcd,edf->ebcf", tokens, w))).mean()

    dp = gradtx.data_parallel(
        loss_fn, gradtx.sgd(0.1), mesh, axis_name=mesh.axis_names, shard="params"
    )
    experts = placed(mesh, (16, 1024, 4096), "expert", None if is_pinned else "fsdp")
    text = (
        dp.lower(dp.init(experts), jax.ShapeDtypeStruct((64, 32, 1024), jnp.float32))
        .compile()
        .as_text()
    )
    large = {each.kind for each in collectives(text) if each.operand_bytes >= 4 * experts.size / 8}
    assert "reduce-scatter" in large and "all-reduce" not in large


def test_a_plan_says_that_it_cannot_count_cudnns_attention():
    mesh = mesh_of((4, 2), "data", "model")
    shapes, loss_fn = fsdp.SEVEN(lambda x: x, layers=2, kernel="cudnn")
    for name in "qkv":
        shapes["blocks"][name] = placed(mesh, shapes["blocks"][name].shape, None, None, "model")
    dp = gradtx.data_parallel(loss_fn, gradtx.sgd(0.1), mesh, 2, shard="params")
    with lenient():
        plan = dp.plan(shapes, jax.ShapeDtypeStruct((8, 2049), jnp.int32))
    assert "without the kernels dot_product_attention" in str(plan)


def test_the_recipes_default_is_cheap_by_peak_rates_and_has_no_conditional():
    with lenient():
        dp, shapes, batch = recipe.trainer(2**17)
        plan, state = dp.plan(shapes, batch), dp.init(shapes, batch=batch)
        text = dp.lower(state, batch).compile().as_text()
    assert instances(state.opt_state, gradtx.states.WhitenedMuonState)
    assert plan.optimizer_share <= 0.2
    assert plan.peak <= 20e9  # Shampoo's is 20.8 GB
    assert all(each.kind != "conditional" for each in operations(text))
