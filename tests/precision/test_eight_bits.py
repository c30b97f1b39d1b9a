"""`narrow_moments(tx, bits=8)` with every optimizer, mesh and framework."""

import functools
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding

import gradtx
from tests.catalogue import NOISE, OPTIMIZERS, TRANSFORMS, with_keywords
from tests.tokens import mesh_of
from tests.trees import assert_close, assert_equal, gradients, lenient, random_tree, train

BF16 = jnp.bfloat16
eight = functools.partial(gradtx.narrow_moments, bits=8)
MODEL = {"kernel": (64, 72), "bias": (72,)}
# On 3 or 8 devices these shard across groups, between them, through them, and not at all.
SHAPES = {"rows": (120, 40), "between": (7, 768), "through": (37, 120), "prime": (4099,)}


def bytes_of(tree):
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def assert_same_state(actual, expected):
    """But for the rare element that a fused product tips to the next code."""
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        assert np.mean(np.asarray(a) != np.asarray(b)) < 3e-3


@pytest.mark.parametrize(
    ("tx", "most"),
    [(gradtx.adamw(0.1), 5.25), (gradtx.muon(0.1), 4.25), (gradtx.sgd(0.1, 0.9), 4.25)],
    ids=["adamw", "muon", "momentum"],
)
def test_bytes_a_parameter(tx, most):
    shapes = {"embed": (50_257, 768), "kernel": (768, 3072), "bias": (3072,)}
    params = {name: jax.ShapeDtypeStruct(shape, BF16) for name, shape in shapes.items()}
    dp = gradtx.data_parallel(lambda p, x: 0.0, optax.chain(optax.clip(1.0), eight(tx)))
    for held in (params, jax.eval_shape(eight(tx).init, params)), dp.init(params):
        assert most - 0.25 < bytes_of(held) / sum(p.size for p in params.values()) <= most


@pytest.mark.slow
@pytest.mark.parametrize("name", [*OPTIMIZERS, "large_batch_optimizer", "adascale", "accumulate"])
def test_every_optimizer_moves_as_in_float32(name):
    own = {"shampoo": gradtx.shampoo(0.02), "adascale": gradtx.adascale(0.1, 4, 0.9)}
    tx = (TRANSFORMS | own)[name]
    tx, narrow = (with_keywords(each, noise=NOISE) for each in (tx, eight(tx)))
    params, grads = random_tree(0, MODEL, scale=0.1), gradients(8, MODEL)
    (exact, wide), (found, state) = train(tx, params, grads), train(narrow, params, grads)
    error, change = (jnp.linalg.norm(x["kernel"] - exact["kernel"]) for x in (found, params))
    assert 0 < error < 0.06 * change
    assert bytes_of(state) < bytes_of(wide) - 0.7 * bytes_of(params["kernel"])
    if name == "nesterov":
        assert_close(*map(gradtx.nesterov_weights, (found, exact), (state, wide)), atol=0.3)


@pytest.mark.compiler
def test_a_large_leaf_takes_its_turn_on_a_cpu_with_the_same_result():
    tx, shapes = eight(gradtx.lamb(0.1, record_ratios=True)), {"a": (256, 128), "b": (130, 257)}
    params = random_tree(0, shapes, BF16)
    arguments = random_tree(1, shapes, BF16), tx.init(params), params
    assert "cond" in jax.jit(tx.update).lower(*arguments).compile().as_text()
    found, expected = jax.jit(tx.update)(*arguments), tx.update(*arguments)
    assert_close(gradtx.metrics(found[1]), gradtx.metrics(expected[1]))
    assert_same_state(*((u, s.inner_state[0], s.inner_state[-1]) for u, s in (found, expected)))


def test_a_compiled_init_leaves_no_large_constant_to_reduce():
    tx, w = eight(gradtx.adagrad(0.1)), jnp.zeros((64, 100))
    reductions = re.findall(r"stablehlo.reduce\(.*", jax.jit(tx.init).lower(w).as_text())
    assert reductions and not any("64x" in line for line in reductions)
    assert_equal(jax.jit(tx.init)(w), tx.init(w))


def test_a_users_own_rule_and_what_keeps_its_precision():
    def rule(g, leaf, *, mu, nu):
        return nu, {"mu": mu + g, "nu": nu + g}

    def init(leaves):
        return optax.ScaleByRStdDevState(leaves.full(1, jnp.float32), leaves.full(1))

    tx = eight(gradtx.per_leaf(rule, init=init, moments=["mu", "nu"]))
    ones = jax.tree.map(jnp.ones_like, random_tree(0, MODEL))
    updates, state = tx.update(ones, tx.update(ones, tx.init(ones))[1])
    assert_equal(updates, jax.tree.map(lambda x: 2 * x, ones))
    mu, nu = state.inner_state
    assert [x.dtype.name for x in (mu["kernel"], nu.codes["bias"], nu.codes["kernel"])] == [
        "float32",
        "float32",
        "uint8",
    ]


def linear_loss(params, batch):
    """Its gradient is the batch's first example, however the batch is split."""
    return sum((params[k].astype(jnp.float32) * batch[k].sum(0)).sum() for k in params)


def trainer(tx, devices, shard="params"):
    return gradtx.data_parallel(linear_loss, tx, mesh_of(devices), shard=shard)


def stepped(dp, steps, state=None):
    state = state or dp.init(random_tree(0, SHAPES, BF16))
    for step in steps:
        first = random_tree(step + 1, SHAPES)
        batch = jax.tree.map(lambda g: jnp.zeros((24, *g.shape)).at[0].set(g), first)
        state, _ = dp.step(state, batch)
    return state


@pytest.mark.slow
@pytest.mark.parametrize("bits", [8, 16])
def test_a_run_resumes_on_any_number_of_devices_with_the_same_state(bits, tmp_path):
    tx = gradtx.narrow_moments(gradtx.adamw(0.01), bits)
    expected = stepped(trainer(tx, 1), range(4))
    gradtx.save(tmp_path, stepped(trainer(tx, 3, "state"), range(2)))
    dp = trainer(tx, 8)
    found = stepped(dp, range(2, 4), gradtx.restore(tmp_path, stepped(dp, ())))
    if bits == 16:
        assert_close(found.master, expected.master, atol=1e-4)
        found, expected = found.opt_state, expected.opt_state
    else:
        specs = {k: x.sharding.spec for k, x in found.opt_state.inner_state[0].mu.scales.items()}
        assert specs == {"rows": jax.P("data"), "between": jax.P(None, "data")} | dict.fromkeys(
            ["through", "prime"], jax.P()
        )
        found, expected = (state._replace(skips=None) for state in (found, expected))
    assert_same_state(found, expected)


@pytest.mark.slow
@pytest.mark.parametrize(("bits", "devices"), [(8, 3), (8, 8), (16, 8)])
def test_shard_optimizer_stores_the_same_state(bits, devices):
    tx = gradtx.narrow_moments(gradtx.lamb(0.01), bits)
    params, grads = random_tree(0, SHAPES, BF16), gradients(3, SHAPES, BF16)
    sharded, mesh = gradtx.shard_optimizer(tx, "data"), mesh_of(devices)
    specs = jax.P(), gradtx.state_specs(sharded, params, mesh)
    run = jax.shard_map(
        functools.partial(train, sharded), mesh=mesh, in_specs=jax.P(), out_specs=specs
    )
    found, expected = (f(params, grads)[1] for f in (jax.jit(run), functools.partial(train, tx)))
    if bits == 16:
        found, expected = found.inner_state[0], expected.inner_state[0]
    assert_same_state(found, expected)


def test_an_explicit_mesh():
    mesh = jax.make_mesh((8,), ("x",), (AxisType.Explicit,))
    specs = {"rows": jax.P("x"), "between": jax.P(None, "x"), "through": jax.P(None, "x")}
    shapes, tx = {name: SHAPES[name] for name in specs}, eight(gradtx.adamw(0.01))
    params, grads = random_tree(0, shapes, BF16), gradients(3, shapes, BF16)
    expected = train(tx, params, grads)
    with jax.set_mesh(mesh):
        params = jax.device_put(params, {k: NamedSharding(mesh, s) for k, s in specs.items()})
        grads = jax.device_put(grads, {k: jax.P(None, *s) for k, s in specs.items()})
        found = train(tx, params, grads)
    assert_same_state(found, expected)


@pytest.mark.slow
@pytest.mark.parametrize("bits", [(32, 8, 16), (16, 8, 32), (8, 8, 8)], ids=str)
def test_adopt_state_moves_a_run_between_formats(bits):
    def optimizer(bits):
        tx = gradtx.adamw(gradtx.linear_schedule(1e-3, 0.0, 8))
        return tx if bits == 32 else gradtx.narrow_moments(tx, bits)

    start, grads = random_tree(0, SHAPES, BF16), gradients(6, SHAPES, BF16)
    params, own, run = start, None, None
    for part, each in enumerate(bits):
        tx, steps = optimizer(each), range(2 * part, 2 * part + 2)
        own = own and gradtx.adopt_state(tx.init(params), own)
        params, own = train(tx, params, jax.tree.map(lambda g, s=steps: g[np.array(s)], grads), own)
        dp = trainer(tx, (1, 3, 8)[part])
        run = stepped(dp, steps, run and gradtx.adopt_state(stepped(dp, ()), run))
    wide, dp = optimizer(32), trainer(optimizer(32), 1)
    assert run.step == 6
    found = gradtx.adopt_state(wide.init(params), own)[-1], gradtx.adopt_state(stepped(dp, ()), run)
    expected = train(wide, start, grads)[1][-1], stepped(dp, range(6))
    for ours, exact in zip(found, expected, strict=True):
        for name, master in exact.master.items():
            # A lost master weight would be off by about the whole change.
            error, change = (
                np.abs(x - master) for x in (ours.master[name], start[name].astype("f"))
            )
            assert np.median(error) < 0.03 * np.median(change)


def test_a_state_of_another_format_is_refused_with_the_way_out(tmp_path):
    tx, params = gradtx.adam(0.1), random_tree(0, MODEL, BF16)
    with pytest.raises(TypeError, match="adopt_state"):
        eight(tx).update(params, gradtx.narrow_moments(tx).init(params), params)
    with pytest.raises(TypeError, match="adopt_state"):
        tx.update(params, eight(tx).init(params).inner_state, params)
    with pytest.raises(ValueError, match="needs the parameters"):
        eight(tx).update(params, eight(tx).init(params))
    with pytest.raises(ValueError, match="bits must be"):
        gradtx.narrow_moments(tx, 4)
    gradtx.save(tmp_path, tx.init(params))
    with pytest.raises(ValueError, match="adopt_state"):
        gradtx.restore(tmp_path, eight(tx).init(params))


def test_optax_can_map_over_the_state():
    tx, params = eight(gradtx.adam(0.1)), random_tree(0, MODEL)
    sizes = optax.tree_map_params(tx, lambda _, p: p.size, tx.init(params), params)
    assert sizes.inner_state[0].mu.codes == {"kernel": 64 * 72, "bias": 72}


def test_flax_trains_with_it():
    x, tx = random_tree(0, (8, 64), BF16), eight(gradtx.adamw(1e-2))
    init = nn.with_partitioning(nn.initializers.lecun_normal(), (None, None))
    with lenient():
        boxed = nn.Dense(64, kernel_init=init, param_dtype=BF16).init(jax.random.key(0), x)
        updates, _ = jax.jit(tx.update)(boxed, tx.init(boxed), boxed)
        assert jax.tree.structure(updates) == jax.tree.structure(boxed)
        model = nnx.Linear(64, 64, param_dtype=BF16, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

        @nnx.jit
        def step(model, optimizer):
            loss, grads = nnx.value_and_grad(lambda m: jnp.square(m(x)).mean())(model)
            optimizer.update(model, grads)
            return loss

        losses = [step(model, optimizer) for _ in range(10)]
    assert losses[-1] < 0.2 * losses[0]


@pytest.mark.parametrize(("bits", "error"), [(8, 1e-5), (16, 0.35)])
def test_centered_rmsprop_does_not_divide_by_a_rounding_error(bits, error):
    """In 16 bits the variance is still rough. With no floor under it, the error is twentyfold."""
    tx, w = gradtx.rmsprop(1.0, centered=True), jnp.zeros((64, 64))
    grads = 1 + 0.2 * random_tree(0, (300, 64, 64))
    found, exact = (train(each, w, grads)[0] for each in (gradtx.narrow_moments(tx, bits), tx))
    assert_close(found, exact, rtol=error)
