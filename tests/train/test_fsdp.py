"""Sharded parameters: where they live, that each is gathered where it is used, and plans."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding

import gradtx
from gradtx.sharding.programs import collectives
from tests.pairs import all_pairs
from tests.tokens import mesh_of
from tests.trees import assert_close, lenient, random_tree

P = jax.P
KEY, LAYERS, WIDTH, WORDS = jax.random.key(0), 8, 64, 101
TOKENS = np.random.default_rng(0).integers(0, WORDS, (16, 2))
X = np.random.default_rng(0).normal(size=(16, WIDTH)).astype("f")


@pytest.fixture(autouse=True)
def _frameworks_are_not_strict():
    with lenient():
        yield


@jax.custom_vjp
def kernel(x, w):
    return x @ w


kernel.defvjp(lambda x, w: (x @ w, (x, w)), lambda saved, g: (g @ saved[1].T, saved[0].T @ g))


def plain(body):
    params = random_tree(0, {"embed": (WORDS, WIDTH), "blocks": (LAYERS, WIDTH, WIDTH)}, scale=0.2)
    return params, lambda p, t: jnp.mean(
        (body(p["embed"][t[:, 0]], p["blocks"]) @ p["embed"].T) ** 2
    )


def scanned(times, wrap=lambda layer: layer):
    layer = wrap(lambda x, w: (jnp.tanh(times(x, w)), None))
    return lambda: plain(lambda x, blocks: jax.lax.scan(layer, x, blocks)[0])


def unrolled(x, blocks):
    for w in blocks:
        x = jnp.tanh(x @ w)
    return x


def in_shard_map(x, w):
    if jax.sharding.get_abstract_mesh().empty:
        return x @ w
    return jax.shard_map(jnp.matmul, in_specs=(P("data"), P()), out_specs=P("data"))(x, w)


def linen():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x):
            return jnp.tanh(nn.Dense(WIDTH, use_bias=False)(nn.LayerNorm()(x))), None

    class Model(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            options = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
            x, _ = nn.scan(nn.remat(Block), **options, length=LAYERS)()(
                nn.Embed(WORDS, WIDTH)(tokens)
            )
            return jnp.mean(nn.Dense(WORDS)(x) ** 2)

    return Model().init(KEY, TOKENS), Model().apply


def of_nnx():
    blocks = nnx.vmap(lambda rngs: nnx.Linear(WIDTH, WIDTH, rngs=rngs))(
        nnx.Rngs(jax.random.split(KEY, LAYERS))
    )
    graph, params = nnx.split(blocks)
    layer = nnx.remat(lambda x, block: jnp.tanh(block(x)))
    scan = nnx.scan(layer, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
    return params, lambda p, t: jnp.mean(
        scan(jax.nn.one_hot(t[:, 0], WIDTH), nnx.merge(graph, p)) ** 2
    )


MODELS = {
    "scan": scanned(jnp.matmul),
    "scan and remat": scanned(jnp.matmul, jax.checkpoint),
    "custom_vjp": scanned(kernel),
    "shard_map": scanned(in_shard_map),
    "branch": scanned(
        lambda x, w: jax.lax.cond(x.size > w[0, 0], jnp.matmul, lambda x, w: x, x, w)
    ),
    "scan inside remat": lambda: plain(
        jax.checkpoint(lambda x, w: jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, w)[0])
    ),
    "merged low-rank update": scanned(lambda x, w: x @ (w + w[:, :2] @ w[:2])),
    "unrolled": lambda: plain(unrolled),
    "linen": linen,
    "nnx": of_nnx,
}


@pytest.mark.slow
@pytest.mark.compiler
@pytest.mark.parametrize("microbatches", [1, 2])
@pytest.mark.parametrize("name", MODELS)
def test_no_device_holds_the_stack_and_the_step_is_one_devices(name, microbatches):
    params, loss_fn = MODELS[name]()
    dp = gradtx.data_parallel(loss_fn, gradtx.sgd(1.0), None, microbatches, shard="params")
    state, stack = dp.init(params), LAYERS * WIDTH * WIDTH * 4
    text = dp.lower(state, TOKENS).compile().as_text()
    gathers = [each for each in collectives(text) if each.kind == "all-gather"]
    assert WIDTH * WIDTH * 4 <= max(each.result_bytes for each in gathers) < stack / 2
    assert f"f32[{LAYERS},{WIDTH},{WIDTH}]" not in text
    expected = jax.tree.map(jnp.subtract, params, jax.jit(jax.grad(loss_fn))(params, TOKENS))
    assert_close(dp.step(state, TOKENS)[0].params, expected, 1e-4, 1e-5)


def test_a_loss_with_a_shard_map_of_its_own_takes_microbatches():
    params, loss_fn = MODELS["shard_map"]()
    dp = gradtx.data_parallel(loss_fn, gradtx.sgd(1.0), microbatches=2)
    expected = jax.tree.map(jnp.subtract, params, jax.grad(loss_fn)(params, TOKENS))
    assert_close(dp.step(dp.init(params), TOKENS)[0].params, expected, 1e-4, 1e-5)


def test_a_weight_is_gathered_after_its_cast():
    def loss_fn(w, x):
        return jnp.mean(x.astype(jnp.bfloat16) @ w.astype(jnp.bfloat16), dtype=float)

    dp = gradtx.data_parallel(loss_fn, gradtx.sgd(1.0), shard="params")
    lines = dp.lower(dp.init(X.T), X).as_text().splitlines()
    whole = [line for line in lines if "sharding_constraint" in line and "[{}, {}]" in line]
    assert whole and all("bf16" in line for line in whole)


def two_axes(kind="Auto"):
    return jax.make_mesh((4, 2), ("data", "model"), (getattr(AxisType, kind),) * 2)


def linear_loss(params, x):
    return jnp.mean(jnp.tanh(x @ jax.tree.leaves(params)[0]))


def by_nnx(spec):
    init = nnx.with_partitioning(nnx.initializers.ones, tuple(spec))
    return nnx.state(nnx.Linear(WIDTH, 16, use_bias=False, kernel_init=init, rngs=nnx.Rngs(0)))


GIVEN = {
    "placed": lambda spec: jax.device_put(X.T, spec),
    "NNX": by_nnx,
    "Linen": lambda spec: nn.Partitioned(X.T, tuple(spec)),
    "logical": lambda spec: nn.LogicallyPartitioned(
        X.T, ("a", "b"), rules=tuple(zip("ab", spec, strict=True))
    ),
}


@all_pairs(how=GIVEN, spec=[P(None, "data"), P("model", "data")], shard=["none", "state", "params"])
def test_given_shardings_are_kept(how, spec, shard):
    with jax.set_mesh(mesh := two_axes()):
        params = GIVEN[how](spec)

    def loss_fn(params, x):  # so that something uses the model axis
        return linear_loss(params, jax.lax.with_sharding_constraint(x, P(None, "model")))

    dp = gradtx.data_parallel(loss_fn, gradtx.sgd(1.0, 0.9), mesh, 2, shard=shard)
    state, _ = dp.step(dp.init(params), X)
    for tree in (state.params, state.opt_state[0]):
        assert jax.tree.leaves(tree)[0].sharding.spec == spec
    w = np.asarray(jax.tree.leaves(params)[0])
    assert_close(jax.tree.leaves(state.params), [w - jax.grad(linear_loss)(w, X)])


@pytest.mark.parametrize("shard", ["state", "params"])
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_a_jitted_init_keeps_a_model_axis(kind, shard):
    dp = gradtx.data_parallel(linear_loss, gradtx.adam(0.1), two_axes(kind), shard=shard)
    state = jax.jit(dp.init)(jax.device_put(X.T, NamedSharding(dp.mesh, P("model"))))
    assert state.params.sharding.spec[0] == "model"
    state, _ = dp.step(state, X)
    assert state.opt_state[0].mu.sharding.spec == P("model", "data")
    assert state.params.sharding.spec == (P("model", "data") if shard == "params" else P("model"))


def test_optaxs_factors_follow_the_model_axis():
    dp = gradtx.data_parallel(linear_loss, optax.adafactor(0.1, 8), two_axes())
    factors = dp.init(jax.device_put(X.T, NamedSharding(dp.mesh, P("model")))).opt_state[0]
    assert (factors.v_col.sharding.spec, factors.v_row.sharding.spec) == (P("model"), P("data"))


def test_a_model_is_initialised_straight_into_its_shards():
    is_traced = []

    def make():
        is_traced.append(isinstance(jnp.zeros(()) + 1, jax.core.Tracer))
        return {
            "w": jax.random.normal(KEY, (1024, 1024)),
            "v": nn.Partitioned(jnp.ones((8, 8)), (None, "data")),
        }

    state = gradtx.data_parallel(linear_loss, gradtx.sgd(0.1), shard="params").init(make)
    assert (state.params["w"].sharding.spec, state.params["v"].value.sharding.spec) == (
        P("data"),
        P(None, "data"),
    )
    assert all(is_traced)
    assert_close(state.params, make())


@pytest.mark.compiler
def test_a_plan_from_shapes_matches_the_real_state():
    params = {"kernel": np.ones((WIDTH, 1024), "f"), "odd": np.ones((101, 101), "f")}
    shapes = jax.eval_shape(lambda: params), jax.eval_shape(lambda: X)
    dp = gradtx.data_parallel(linear_loss, gradtx.adam(0.1), mesh_of(8), shard="params")
    before = jax.live_arrays()
    plan, lowered = dp.plan(*shapes), dp.lower(jax.eval_shape(dp.init, shapes[0]), shapes[1])
    assert all(x.size < 100 or id(x) in map(id, before) for x in jax.live_arrays())
    state = dp.init(params)
    assert plan.held == sum(leaf.addressable_data(0).nbytes for leaf in jax.tree.leaves(state))
    assert lowered.as_text() == dp.lower(state, X).as_text()
    assert plan.peak > plan.held + params["kernel"].nbytes <= plan.held + plan.sent
    assert sorted(plan.replicated) == ["opt_state/0/mu/odd", "opt_state/0/nu/odd", "params/odd"]
    assert plan.fits is None and "params/odd  40.8 kB" in str(plan)


def test_a_plan_leaves_out_the_products_for_frozen_leaves_gradients():
    def flops(tx):
        dp = gradtx.data_parallel(lambda p, x: (x @ p["a"] @ p["b"]).mean(), tx, mesh_of(1))
        plan = dp.plan(dict.fromkeys("ab", jnp.ones((8, 8))), jnp.ones((8, 8)))
        return plan.gradient_flops / (2 * 8**3), plan.optimizer_flops

    assert flops(gradtx.sgd(0.1)) == (5, 0)
    assert flops(gradtx.chain(gradtx.sgd(0.1), gradtx.freeze("a"))) == (3, 0)


def test_a_state_of_shapes_cannot_step():
    dp = gradtx.data_parallel(lambda w, x: (w * x).mean(), gradtx.sgd(0.1))
    with pytest.raises(TypeError, match="only shapes"):
        dp.step(dp.init(jax.ShapeDtypeStruct((), jnp.float32)), jnp.ones(8))
