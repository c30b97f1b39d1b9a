"""gradtx inside Linen, NNX and Equinox, path patterns included."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import gradtx
from tests.catalogue import RATE, TRANSFORMS
from tests.trees import assert_close, assert_equal, first_update, lenient

X = jnp.asarray(np.random.default_rng(0).normal(size=(8, 4)), jnp.float32)


@pytest.fixture(autouse=True)
def _frameworks_are_not_strict():
    with lenient():
        yield


class Linen(nn.Module):
    @nn.compact
    def __call__(self, x):
        boxed = nn.with_partitioning(nn.initializers.lecun_normal(), (None, None))
        x = nn.Dense(4, kernel_init=boxed, name="body")(x)
        return nn.Dense(2, name="head")(jnp.tanh(x))


class Nnx(nnx.Module):
    def __init__(self, **head):
        rngs = nnx.Rngs(0)
        self.body = nnx.Linear(4, 4, rngs=rngs)
        self.head = nnx.Linear(4, 2, rngs=rngs, **head)

    def __call__(self, x):
        return self.head(jnp.tanh(self.body(x)))


class Equinox(eqx.Module):
    body: eqx.nn.MLP
    value: jax.Array
    calls: jax.Array

    def __init__(self):
        self.body = eqx.nn.MLP(4, 2, 4, 1, key=jax.random.key(0))
        self.value = jnp.ones(2)
        self.calls = jnp.array(5)

    def __call__(self, x):
        return jax.vmap(self.body)(x) * self.value


def loss_of(output):
    return jnp.mean((output - 1) ** 2)


def by_path(tree):
    return dict(zip(gradtx.leaf_paths(tree), jax.tree.leaves(tree), strict=True))


def with_patterns():
    lamb = gradtx.lamb(0.1, weight_decay=0.1, exclude="*/bias", record_ratios=True)
    return gradtx.chain(gradtx.clip_by_global_norm(0.5), lamb, gradtx.freeze("head/bias"))


def test_paths_are_the_same_boxed_or_not():
    paths = ["body/bias", "body/kernel", "head/bias", "head/kernel"]
    assert gradtx.leaf_paths(Linen().init(jax.random.key(0), X)["params"]) == paths
    assert gradtx.leaf_paths(nnx.state(Nnx())) == paths
    assert gradtx.leaf_paths(nnx.as_pure(nnx.state(Nnx()))) == paths
    equinox = gradtx.leaf_paths(eqx.filter(Equinox(), eqx.is_array))
    assert (equinox[0], equinox[-2]) == ("body/layers/0/weight", "value")


@pytest.mark.slow
@pytest.mark.parametrize("name", [*TRANSFORMS, "patterns"])
def test_linen_and_nnx_step_as_plain_dicts_do(name):
    tx = TRANSFORMS.get(name) or with_patterns()

    model = Nnx()
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    start = nnx.to_pure_dict(nnx.state(model))
    boxed = jax.tree.map(lambda x: nn.Partitioned(x, (None,) * x.ndim), start)
    states = [TrainState.create(apply_fn=None, params=p, tx=tx) for p in (start, boxed)]

    @nnx.jit
    def nnx_step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: loss_of(model(X)))(model))

    @jax.jit
    def linen_step(state):
        grads = jax.grad(lambda p: loss_of(Linen().apply({"params": nn.unbox(p)}, X)))(state.params)
        return state.apply_gradients(grads=grads)

    for _ in range(2):
        nnx_step(model, optimizer)
        states = [linen_step(state) for state in states]
    assert_close(by_path(nnx.state(model)), by_path(states[0].params))
    assert_close(by_path(states[1].params), by_path(states[0].params))
    assert not np.allclose(states[0].params["body"]["kernel"], start["body"]["kernel"])
    assert_close(gradtx.metrics(optimizer), gradtx.metrics(states[0]))


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in TRANSFORMS if name != "partition"])
def test_equinox_steps_as_a_plain_dict_does(name):
    tx, model = TRANSFORMS[name], Equinox()
    grads = eqx.filter_grad(lambda model: loss_of(model(X)))(model)

    @eqx.filter_jit
    def step(model, state):
        updates, state = tx.update(grads, state, model)
        return eqx.apply_updates(model, updates), state

    moved, _ = step(model, tx.init(eqx.filter(model, eqx.is_array)))
    params = by_path(eqx.filter(model, eqx.is_inexact_array))
    # Only the model's classes say that its matrices are outputs × inputs.
    told = {"axes": {"*/weight": gradtx.Axes(outputs=0)}}
    tx = {
        "muon": gradtx.muon(RATE, weight_decay=0.1, **told),
        "orthogonalise": gradtx.orthogonalise(**told),
        "shampoo": gradtx.shampoo(RATE, eps=0.01, weight_decay=0.1, block_size=4, **told),
        "scale_by_shampoo": gradtx.scale_by_shampoo(eps=0.01, **told),
        "scale_by_whitened_muon": gradtx.scale_by_whitened_muon(block_size=4, **told),
        "large_batch_optimizer": gradtx.large_batch_optimizer(1024, 10, **told),
    }.get(name, tx)
    expected = gradtx.apply_updates(params, first_update(tx, params, by_path(grads)))
    assert_close(by_path(eqx.filter(moved, eqx.is_inexact_array)), expected)
    assert moved.calls == 5


def test_equinox_patterns_and_label_trees():
    params = eqx.filter(Equinox(), eqx.is_inexact_array)
    grads = jax.tree.map(jnp.ones_like, params)
    labels = eqx.tree_at(lambda m: m.value, jax.tree.map(lambda _: "slow", params), "fast")
    transforms = {"slow": gradtx.sgd(0.25), "fast": optax.sgd(1.0)}
    for choice in (labels, {"value": "fast", "body/*": "slow"}):
        updates = first_update(gradtx.partition(transforms, choice), params, grads)
        assert_equal(updates.value, -np.ones(2))
        assert_equal(updates.body.layers[1].bias, np.full(2, -0.25))


def test_a_mask_built_from_boxed_nnx_parameters():
    model = Nnx()
    mask = jax.tree.map(lambda leaf: leaf.ndim > 1, nnx.state(model))
    optimizer = nnx.Optimizer(model, gradtx.add_decayed_weights(1.0, mask), wrt=nnx.Param)
    model.head.bias[...] = jnp.ones(2)
    kernel = model.head.kernel[...]
    optimizer.update(model, jax.tree.map(jnp.zeros_like, nnx.state(model)))
    assert_equal((model.head.kernel[...], model.head.bias[...]), (2 * kernel, np.ones(2)))


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
def test_a_sharded_nnx_model(axis_type):
    mesh = jax.make_mesh((2,), ("model",), (getattr(jax.sharding.AxisType, axis_type),))
    init = nnx.with_partitioning(nnx.initializers.lecun_normal(), (None, "model"))

    def stepped(model):
        optimizer = nnx.Optimizer(model, with_patterns(), wrt=nnx.Param)
        grads = jax.tree.map(jnp.ones_like, nnx.state(model))
        nnx.jit(lambda model, optimizer: optimizer.update(model, grads))(model, optimizer)
        return by_path(nnx.state(model))

    with jax.set_mesh(mesh):
        sharded = stepped(Nnx(kernel_init=init))
    assert sharded["head/kernel"].sharding.spec == jax.P(None, "model")
    assert_close(sharded, stepped(Nnx()))
