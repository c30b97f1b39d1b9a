"""What the axes of real layers mean, and that each layer, expert and part steps as if alone."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import gradtx
from gradtx import Axes
from tests.tokens import mesh_of
from tests.trees import assert_close, first_update, gradients, lenient, random_tree, train

KEY = jax.random.key(0)
IN_OUT, OUT_IN = "0>1", "1>0"
ATTENTION = {"key": "0>12", "out": "01>2", "query": "0>12", "value": "0>12"}


def shapes(tree):
    return random_tree(0, tree)


def linen(module, *shape):
    return lambda: jax.eval_shape(module.init, KEY, jnp.ones(shape))["params"]


def scanned(module, axis, *shape):
    class Step(nn.Module):
        @nn.compact
        def __call__(self, x):
            return module()(x), None

    options = {"variable_axes": {"params": axis}, "split_rngs": {"params": True}, "length": 3}
    return linen(nn.scan(Step, **options, metadata_params={nn.PARTITION_NAME: "layers"})(), *shape)


def of_nnx(layer, *arguments, **options):
    return lambda: nnx.state(layer(*arguments, **options, rngs=nnx.Rngs(0)), nnx.Param)


def of_equinox(layer, *arguments, layers=None, **options):
    def build(key):
        return eqx.filter(layer(*arguments, **options, key=key), eqx.is_inexact_array)

    return lambda: jax.vmap(build)(jax.random.split(KEY, layers)) if layers else build(KEY)


def summary(axes):
    stack, inputs, outputs = ("".join(map(str, a)) for a in (axes.stack, axes.inputs, axes.outputs))
    return f"{stack}:" * bool(stack) + f"{inputs}>{outputs}" if axes.kind else "?"


BOXED = nn.with_partitioning(nn.initializers.zeros, ("embed", "mlp"))
LAYERS = {
    "Dense": (linen(nn.Dense(4), 8), [IN_OUT]),
    "Embed": (lambda: nn.Embed(9, 4).init(KEY, jnp.array([1])), [IN_OUT]),
    "DenseGeneral": (linen(nn.DenseGeneral((2, 4)), 8), ["0>12"]),
    "Conv1d": (linen(nn.Conv(2, (5,)), 1, 9, 4), ["01>2"]),
    "Conv2d to 1": (linen(nn.Conv(1, (3, 3)), 1, 9, 9, 64), ["012>3"]),
    "Conv2d, no bias or name": (linen(nn.Conv(1, (3, 3), use_bias=False), 1, 9, 9, 64), ["?"]),
    "named Conv2d": (lambda: shapes({"Conv_0": {"kernel": (4, 4, 3, 8)}}), ["012>3"]),
    "named Conv2d, 1 × 7": (lambda: shapes({"conv1": {"kernel": (1, 7, 6, 4)}}), ["012>3"]),
    "Haiku's Conv2d": (lambda: shapes({"conv2_d": {"w": (3, 5, 6, 4)}}), ["012>3"]),
    "named Conv1d": (lambda: shapes({"Conv_0": {"kernel": (4, 6, 8)}}), ["01>2"]),
    "attention": (linen(nn.MultiHeadAttention(4), 5, 16), [*ATTENTION.values()]),
    "attention, no bias": (
        linen(nn.MultiHeadAttention(2, use_bias=False), 5, 16),
        [*ATTENTION.values()],
    ),
    "scanned Dense": (scanned(lambda: nn.Dense(8), 0, 8), ["0:1>2"]),
    "scanned along 1": (scanned(lambda: nn.Dense(8), 1, 8), ["1:0>2"]),
    "scanned Conv": (scanned(lambda: nn.Conv(4, (3, 3)), 0, 1, 5, 5, 4), ["0:123>4"]),
    "scanned attention": (
        scanned(lambda: nn.MultiHeadAttention(2, use_bias=False), 0, 5, 8),
        ["0:1>23", "0:12>3", "0:1>23", "0:1>23"],
    ),
    "scanned, in boxes": (
        scanned(lambda: nn.Dense(8, use_bias=False, kernel_init=BOXED), 1, 8),
        ["1:0>2"],
    ),
    "nnx.Linear": (of_nnx(nnx.Linear, 8, 4), [IN_OUT]),
    "nnx.Conv": (of_nnx(nnx.Conv, 8, 2, (3, 3)), ["012>3"]),
    "nnx attention": (of_nnx(nnx.MultiHeadAttention, 4, 16), [*ATTENTION.values()]),
    "eqx Linear": (of_equinox(eqx.nn.Linear, 8, 4), [OUT_IN]),
    "eqx Embedding": (of_equinox(eqx.nn.Embedding, 8, 4), [IN_OUT]),
    "eqx Conv1d": (of_equinox(eqx.nn.Conv1d, 8, 2, 4, use_bias=False), ["12>0"]),
    "eqx Conv2d": (of_equinox(eqx.nn.Conv2d, 8, 2, 3), ["123>0"]),
    "eqx attention": (of_equinox(eqx.nn.MultiheadAttention, 2, 8), [OUT_IN] * 4),
    "eqx stacked": (of_equinox(eqx.nn.Linear, 8, 4, layers=3), ["0:2>1"]),
    "positions": (lambda: shapes({"positions": (1, 9, 4)}), ["01>2"]),
    "PyTorch's convolution": (lambda: shapes({"conv1.weight": (8, 4, 3, 3)}), ["123>0"]),
    "scanned, no bias": (scanned(lambda: nn.Dense(8, use_bias=False), 0, 8), ["?"]),
    "a norm beside a 2 × 2": (
        lambda: shapes({"down": {"kernel": (2, 2, 4, 8)}, "norm": {"scale": (8,)}}),
        ["012>3"],
    ),
    "a norm beside a 3 × 7 × 7": (
        lambda: shapes({"Conv_0": {"kernel": (3, 7, 7, 4, 8)}, "norm": {"scale": (8,)}}),
        ["0123>4"],
    ),
    "eqx stacked GRU": (of_equinox(eqx.nn.GRUCell, 4, 8, layers=3), ["0:2>1"] * 2),
    "scanned 1 × 1": (lambda: shapes({"Conv_0": {"kernel": (5, 1, 1, 8, 8)}}), ["?"]),
    "scanned 3 × 3": (lambda: shapes({"Conv_0": {"kernel": (3, 3, 3, 8, 8)}}), ["?"]),
    "scanned pointwise": (lambda: shapes({"pwconv1": {"kernel": (6, 8, 8)}}), ["?"]),
    "scanned conv1d": (lambda: shapes({"conv1d": {"kernel": (4, 4, 8, 8)}}), ["?"]),
    "experts in a box": (
        lambda: {"kernel": nn.Partitioned(jnp.ones((4, 6, 8)), ("expert",))},
        ["0:1>2"],
    ),
    "sharded over the experts' axis": (
        lambda: {
            "kernel": nn.Partitioned(jnp.ones((6, 4, 8)), ("expert",)),
            "bias": jnp.ones((4, 8)),
        },
        ["0>12"],
    ),
    "experts": (lambda: shapes({"up": {"kernel": (8, 8, 16, 32)}}), ["?"]),
    "as many layers as inputs": (lambda: shapes({"kernel": (4, 4, 8), "bias": (4, 8)}), ["?"]),
    "a gain among layers": (
        lambda: shapes({"gain": (3, 8), "up": {"kernel": (3, 8, 4), "bias": (3, 4)}}),
        ["?", "0:1>2"],
    ),
    "a window among layers": (
        lambda: shapes({"conv": {"kernel": (3, 3, 3, 4, 4)}, "norm": {"scale": (3, 4)}}),
        ["?"],
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_what_is_found(name):
    build, expected = LAYERS[name]
    with lenient():
        params = build()
    found = gradtx.find_axes(params)
    assert [summary(axes) for axes in found.values() if axes.kind != "vector"] == expected
    assert all(axes.kind == "vector" for path, axes in found.items() if path.endswith("bias"))
    assert gradtx.find_axes(params, axes=found) == found


def steps(tx, params, grads):
    with lenient():
        return jax.tree.map(jnp.subtract, train(tx, params, grads)[0], params)


@pytest.mark.parametrize(
    "wrap", [lambda k: {"conv": {"kernel": k}}, lambda k: {"kernel": k, "bias": jnp.ones(1)}]
)
def test_a_convolution_to_one_channel_is_one_column(wrap):
    kernel = random_tree(0, (3, 3, 64, 1))
    update = jax.tree.leaves(first_update(gradtx.muon(1.0), wrap(kernel), wrap(kernel)))[-1]
    with lenient():
        column = kernel.reshape(576, 1)
        assert_close(update.reshape(576, 1), first_update(optax.contrib.muon(1.0), column, column))
    assert round(float(jnp.linalg.norm(update)), 2) == 0.70


def test_equinox_steps_as_flax_does():
    layer = eqx.nn.Linear(32, 8, key=KEY)
    flax = {"kernel": layer.weight.T, "bias": layer.bias}
    with lenient():
        expected = first_update(optax.contrib.muon(1.0), flax, flax)
    assert_close(first_update(gradtx.muon(1.0), layer, layer).weight.T, expected["kernel"])


OPTIMIZERS = {
    "muon": lambda **told: gradtx.muon(0.1, weight_decay=0.1, **told),
    "shampoo": lambda **told: gradtx.shampoo(0.1, eps=0.1, block_size=4, **told),
    "recipe": lambda **told: gradtx.large_batch_optimizer(64, 9, max_grad_norm=np.inf, **told),
    "lamb": lambda **told: gradtx.lamb(0.1, weight_decay=0.1, exclude=gradtx.vectors, **told),
    "lars": lambda **told: gradtx.lars(1.0, 0.1, trust_coefficient=0.1, **told),
    "adafactor": lambda **told: gradtx.adafactor(0.1, 3, **told),
}


def assert_as_if_alone(together, alone, tree, apart):
    """`apart(leaf, shift)` cuts a leaf up. Its axes are one further back in stacked gradients."""

    def cut(tree, shift=0):
        each = jax.tree.map(lambda leaf: apart(leaf, shift), tree)
        return jax.tree.transpose(jax.tree.structure(tree), None, each)

    params, grads = shapes(tree), gradients(4, tree)
    expected = steps(alone, cut(params), cut(grads, 1))
    assert_close(cut(steps(together, params, grads)), expected, rtol=1e-4, atol=2e-5)


def along(*axes):
    def apart(leaf, shift):
        front = jnp.moveaxis(leaf, [axis + shift for axis in axes], range(len(axes)))
        return list(front.reshape(-1, *front.shape[len(axes) :]))

    return apart


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize(
    ("tree", "told", "stack"),
    [
        ({"w": (16, 3, 32), "gain": (32, 3)}, {"axes": {"*": Axes(layers=1)}}, (1,)),
        ({"w": (2, 6, 5, 4)}, {"stacked": "w", "axes": {"w": Axes(experts=1)}}, (0, 1)),
        ({"w": (4, 6, 2)}, {"axes": {"w": Axes(inputs=0, outputs=1)}}, (2,)),
    ],
    ids=["axis 1", "experts", "the rest"],
)
def test_declared_layers_step_as_if_alone(name, tree, told, stack):
    assert_as_if_alone(OPTIMIZERS[name](**told), OPTIMIZERS[name](), tree, along(*stack))


@pytest.mark.parametrize("name", ["muon", "recipe"])
def test_scanned_layers_are_found_or_refused(name):
    tx = OPTIMIZERS[name]()
    assert_as_if_alone(tx, tx, {"kernel": (3, 8, 4), "bias": (3, 4), "scale": (3, 8)}, along(0))
    with pytest.raises(ValueError, match=r'cannot tell the axes of "experts".* with stacked='):
        tx.init(shapes({"experts": (4, 8, 16)}))
    OPTIMIZERS[name](exclude="experts").init(shapes({"experts": (4, 8, 16)}))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["muon", "recipe", "lamb", "lars"])
@pytest.mark.parametrize(("parts", "ends"), [((8, 4, 4), [8, 12]), (2, [8])])
def test_the_parts_of_a_fused_matrix_step_as_if_alone(name, parts, ends):
    tx = OPTIMIZERS[name](stacked="*", axes={"*": Axes(parts=parts)})
    tree = {"kernel": (2, 6, 16), "bias": (2, 16)}
    alone = OPTIMIZERS[name](stacked="*")
    assert_as_if_alone(tx, alone, tree, lambda leaf, shift: jnp.split(leaf, ends, -1))


def test_a_declared_kind():
    params = shapes({"query": {"bias": (2, 4)}, "out": {"bias": (4,)}})
    found = gradtx.find_axes(params, axes={"*/bias": Axes(kind="matrix")})
    assert [axes.kind for axes in found.values()] == ["vector", "matrix"]
    tx = gradtx.add_decayed_weights(1.0, exclude=gradtx.vectors, axes=gradtx.find_axes(params))
    assert_close(first_update(tx, params, params), params)
    with pytest.raises(ValueError, match=r"^adafactor: the parts of a fused matrix"):
        gradtx.adafactor(0.1, 2, axes={"query/*": Axes(parts=2)}).init(params)


def test_lamb_keeps_optaxs_numbers_unless_told():
    tree = {"kernel": (3, 8, 4), "bias": (3, 4)}
    params, grads = shapes(tree), gradients(3, tree)
    assert_close(steps(gradtx.lamb(0.1), params, grads), steps(optax.lamb(0.1), params, grads))
    told = gradtx.lamb(0.1, axes=gradtx.find_axes(params))
    assert_as_if_alone(told, optax.lamb(0.1), tree, along(0))


@pytest.mark.parametrize("spec", [jax.P(), jax.P(None, None, "data")], ids=str)
def test_ratios_and_reports_of_layers_and_parts_also_on_shards(spec):
    w, g = random_tree(0, (16, 3, 32)), random_tree(1, (16, 3, 32))
    told = {"axes": {"*": Axes(layers=1, parts=(20, 12))}}
    norms = [[np.linalg.norm(p, axis=(0, 2)) for p in np.split(x, [20], -1)] for x in (w, g)]
    expected = (np.array(norms[0]) / np.array(norms[1])).T
    tx = gradtx.scale_by_trust_ratio(record_ratios=True, **told)
    tx = gradtx.shard_optimizer(tx, "data", param_specs=spec)

    @jax.jit
    @jax.shard_map(mesh=mesh_of(4), in_specs=(spec, spec), out_specs=jax.P())
    def ratios(w, g):
        return gradtx.metrics(tx.update(g, tx.init(w), w)[1])["trust_ratio"]

    assert_close(ratios(w, g), expected)
    report = gradtx.layer_report(w, g, **told)
    assert_close(np.array([row["ratio"] for row in report]), expected.ravel())


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        (lambda: {"w": Axes(layers=3)}, 'do not fit "w"'),
        (lambda: {"w": Axes(layers=0), "*": Axes(inputs=-3)}, 'do not fit "w"'),
        (lambda: {"w": Axes(layers=0, parts=(4, 5))}, "do not divide axis 2"),
        (lambda: {"w": Axes(layers=0, parts=3)}, "do not divide axis 2"),
        (lambda: {"v": Axes(layers=0)}, "matches no parameter"),
        (lambda: {"w": 0}, "must be a dict from globs"),
        (lambda: {"w": Axes(layers=True)}, "layers must be one or more integers"),
        (lambda: {"w": Axes(kind="bias")}, "kind must be"),
    ],
)
@pytest.mark.parametrize("name", ["muon", "lamb"])
def test_a_bad_declaration(name, axes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        OPTIMIZERS[name](axes=axes()).init(shapes({"w": (2, 4, 8)}))


@pytest.mark.parametrize(
    "tx",
    [optax.MultiSteps(gradtx.lamb(0.1, stacked="w"), 2), optax.lamb(0.1)],
    ids=["declared inside Optax's wrapper", "found"],
)
def test_the_layer_axis_is_sharded_last(tx):
    params = shapes({"w": (8, 16, 3), "up": {"kernel": (8, 16, 3), "bias": (8, 3)}})
    state = gradtx.data_parallel(lambda p, x: 0.0, tx, shard="params").init(params)
    path = ("w",) if isinstance(tx, optax.MultiSteps) else ("up", "kernel")
    for tree in (state.params, optax.tree.get(state.opt_state, "mu")):
        leaf = tree[path[0]] if len(path) == 1 else tree[path[0]][path[1]]
        assert leaf.sharding.spec == jax.P(None, "data")
        assert tree["up"]["bias"].sharding.spec == jax.P("data")
