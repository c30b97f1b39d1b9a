"""What the compiled step communicates and holds."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding

import gradtx
from benchmarks.models import ConvolutionalNet
from benchmarks.trees import bert_base
from gradtx.sharding.programs import collectives
from tests.tokens import BATCHES, OPTIMIZERS, PARAMS, count, loss_fn, mesh_of
from tests.trees import lenient

pytestmark = pytest.mark.compiler

P = jax.P
PARAM_BYTES = sum(leaf.nbytes for leaf in jax.tree.leaves(PARAMS))


def found_in(lowered):
    return collectives(lowered.compile().as_text())


def assert_one_reduction(found, devices):
    assert not [each for each in found if each.in_loop]
    sizes = {"all-reduce": 1, "reduce-scatter": devices}
    reduced = sum(sizes.get(each.kind, 0) * each.result_bytes for each in found)
    assert PARAM_BYTES <= reduced <= PARAM_BYTES + 200


@pytest.mark.slow
def test_a_convolutional_net_reduces_its_gradient_once():
    model, images = ConvolutionalNet(), np.ones((16, 16, 16, 3), np.float32)
    dp = gradtx.data_parallel(lambda p, x: model.apply(p, x).mean(), gradtx.sgd(0.1), mesh_of(4), 2)
    with lenient():
        found = found_in(
            dp.lower(dp.init(jax.eval_shape(model.init, jax.random.key(0), images)), images)
        )
    assert found and not any(each.in_loop for each in found)


@pytest.mark.parametrize("shard", ["none", "state"])
def test_data_parallel_reduces_the_gradient_once(shard):
    dp = gradtx.data_parallel(loss_fn, OPTIMIZERS["lamb"], mesh_of(3), 4, count, shard)
    assert_one_reduction(found_in(dp.lower(dp.init(PARAMS), BATCHES[0])), 3)


@pytest.mark.parametrize("mode", ["pmap", "checked", "unchecked", "Auto", "Explicit"])
def test_value_and_grad_reduces_the_gradient_once(mode):
    function = gradtx.value_and_grad(loss_fn, "data", 4, count)
    if mode == "pmap":
        on = {"devices": jax.devices()[:3]}
        arguments = gradtx.replicate(PARAMS, **on), gradtx.split_batch(BATCHES[0], **on)
        lowered = jax.pmap(function, "data", **on).lower(*arguments)
    elif mode.endswith("checked"):
        specs = {"in_specs": (P(), P("data")), "out_specs": P(), "check_vma": mode == "checked"}
        lowered = jax.jit(jax.shard_map(function, mesh=mesh_of(3), **specs)).lower(
            PARAMS, BATCHES[0]
        )
    else:
        mesh = jax.make_mesh((3,), ("rows",), (getattr(AxisType, mode),))
        batch = jax.device_put(BATCHES[0], NamedSharding(mesh, P("rows")))
        lowered = jax.jit(gradtx.value_and_grad(loss_fn, None, 4, count)).lower(PARAMS, batch)
    assert_one_reduction(found_in(lowered), 3)


def test_spanning_devices_does_reduce_in_the_loop():
    """The documented price, and proof that the tests above can see such a collective."""
    dp = gradtx.data_parallel(loss_fn, OPTIMIZERS["sgd"], mesh_of(3), 4, count, span_devices=True)
    assert any(each.in_loop for each in found_in(dp.lower(dp.init(PARAMS), BATCHES[0])))


def test_norm_collectives_do_not_grow_with_the_layers():
    tx = gradtx.shard_optimizer(gradtx.lamb(0.1, max_grad_norm=1.0), "data")

    def reductions(layers):
        params = [{"kernel": jnp.ones((8, 3 + n)), "bias": jnp.ones(8)} for n in range(layers)]
        step = jax.shard_map(
            lambda p: tx.update(p, tx.init(p), p)[0], mesh=mesh_of(8), in_specs=P(), out_specs=P()
        )
        lowered = jax.jit(step).lower(params)
        # Before the compiler has had a chance to merge any, and after.
        asked = lowered.as_text().count("stablehlo.all_reduce")
        return asked, sum(each.kind == "all-reduce" for each in found_in(lowered))

    # One for the ratios, one for the global norm, and one that runs only if that overflows.
    assert reductions(2) == reductions(12) == (3, 3)


def test_one_microbatchs_activations_at_a_time():
    def scratch(microbatches):
        def deep(w, x):
            for _ in range(6):
                x = jnp.tanh(x @ w)
            return x.mean()

        function = jax.jit(gradtx.value_and_grad(deep, microbatches=microbatches))
        program = function.lower(jnp.ones((16, 16)), jnp.ones((4096, 8, 16))).compile()
        return program.memory_analysis().temp_size_in_bytes

    assert scratch(16) < scratch(1) / 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tx", "shard"),
    [(gradtx.lamb(0.1), "state"), (optax.adamw(0.1), "params")],
    ids=["lamb", "optax"],
)
def test_each_of_eight_devices_holds_an_eighth_of_berts_state(tx, shard, monkeypatch):
    params = {path: np.zeros(shape, np.float32) for path, shape in bert_base().items()}
    whole = 2 * sum(leaf.nbytes for leaf in params.values())
    dp = gradtx.data_parallel(loss_fn, tx, shard=shard)
    jit, analyses = jax.jit, []

    def measured_jit(function, **options):
        def call(*arguments):
            program = jit(function, **options).lower(*arguments).compile()
            analyses.append(program.memory_analysis())
            return program(*arguments)

        return jit(function, **options) if "donate_argnums" in options else call

    monkeypatch.setattr(jax, "jit", measured_jit)
    state = dp.init(params)
    held = dict.fromkeys(jax.devices(), 0)
    for leaf in jax.tree.leaves(state.opt_state):
        for piece in leaf.addressable_shards:
            held[piece.device] += piece.data.nbytes
    assert whole / 8 <= min(held.values()) <= max(held.values()) <= 1.05 * whole / 8

    (during_init,) = analyses
    own_params = whole / 2 / (8 if shard == "params" else 1)
    made = during_init.output_size_in_bytes + during_init.temp_size_in_bytes
    assert made <= own_params + 1.05 * whole / 8


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_only_a_cpu_gets_the_cpu_schedule(platform):
    shapes = [(4096, 2048), (512, 512), (512, 512)] + [(4,)] * 128
    params = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    tx = gradtx.lamb(0.1)
    traced = jax.jit(tx.update).trace(params, jax.eval_shape(tx.init, params), params)
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    for trick in ("@_in_slices", "@_alone", "@_together", "dynamic_slice"):
        assert (trick in text) == (platform == "cpu")
