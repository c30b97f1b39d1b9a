"""Which matrices `find_axes` calls embeddings and heads."""

import equinox as eqx
import jax
import numpy as np
import pytest

import gradtx
from tests.trees import random_tree


def kernel(*shape):
    return {"kernel": shape}


TABLE, E = {"Embed_0": {"embedding": (50, 8)}}, "Embed_0"
STACK = {"kernel": (2, 8, 50), "bias": (2, 50)}


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        (
            {"wte": {"weight": (50, 8)}, "lm_head": kernel(8, 64)},
            {"lm_head": "head", "wte": "embedding"},
        ),
        (
            {"pos_embedding": (1, 9, 8), "embedding": kernel(12, 8), "patch_embed": {"w": (4, 8)}},
            {"pos_embedding": "embedding"},
        ),
        (
            TABLE | {"wpe": (99, 8), "out": kernel(8, 50)},
            {E: "embedding", "wpe": "embedding", "out": "head"},
        ),
        ({f"Dense_{n}": kernel(8, 8) for n in (2, 10)}, {"Dense_10": "head"}),
        (TABLE | {"Dense_0": kernel(8, 32), "Dense_1": kernel(32, 8)}, {E: "tied"}),
        (TABLE | {"ups": [kernel(8, 50)] * 2, "out": kernel(8, 50)}, {E: "tied"}),
        (TABLE | {"ups": STACK, "out": kernel(8, 50)}, {E: "tied"}),
        ({"embed": (33, 32), "Dense_0": kernel(32, 32)}, {"embed": "embedding", "Dense_0": "head"}),
        ({"block": {"Dense_0": kernel(8, 4)}}, {}),
        ({"layers_0": kernel(8, 8), "layers_2": kernel(8, 3)}, {"layers_2": "head"}),
    ],
    ids=[
        "names",
        "patches",
        "mirror",
        "last",
        "tied",
        "mirrors",
        "scanned mirrors",
        "square",
        "none",
        "sequence",
    ],
)
def test_roles(shapes, expected):
    kinds = {p.split("/")[0]: a.kind for p, a in gradtx.find_axes(random_tree(0, shapes)).items()}
    assert {name: kind for name, kind in kinds.items() if kind != "matrix"} == expected


def test_a_declared_kind_stands():
    params = random_tree(0, {"head": (4, 4), "last": (4, 4)})
    axes = {"head": gradtx.Axes(kind="matrix"), "last": gradtx.Axes(kind="head")}
    assert [each.kind for each in gradtx.find_axes(params, axes=axes).values()] == [
        "matrix",
        "head",
    ]


def test_the_last_layer_of_an_equinox_mlp_is_its_head():
    model = eqx.filter(eqx.nn.MLP(4, 3, 8, 2, key=jax.random.key(0)), eqx.is_array)
    heads = [path for path, axes in gradtx.find_axes(model).items() if axes.kind == "head"]
    assert heads == ["layers/2/weight"]


def summary(shapes):
    found = gradtx.find_axes(jax.tree.map(np.zeros, shapes, is_leaf=lambda x: isinstance(x, tuple)))
    return {path: (axes.kind, *axes.inputs) for path, axes in found.items() if axes.inputs}


def test_a_flat_dict_from_pytorch_reads_as_a_nested_one():
    shapes = {
        "embed_tokens.weight": (50, 8),
        "layers.0.up_proj.weight": (32, 8),
        "layers.0.down_proj.weight": (8, 32),
        "lm_head.weight": (50, 8),
    }
    kinds = ("embedding", 0), ("matrix", 1), ("matrix", 1), ("head", 1)
    assert summary(shapes) == dict(zip(shapes, kinds, strict=True))


def test_a_bias_shows_how_its_own_kernel_and_all_weights_lie():
    gpt2 = {"c_fc": {"kernel": (32, 8), "bias": (32,)}, "lm_head": kernel(8, 50)}
    assert summary(gpt2) == {"c_fc/kernel": ("matrix", 1), "lm_head/kernel": ("head", 0)}
    torch = {"a": {"weight": (32, 8), "bias": (32,)}, "b": {"weight": (8, 32)}, "plain": (8, 32)}
    assert summary(torch) == {
        "a/weight": ("matrix", 1),
        "b/weight": ("matrix", 1),
        "plain": ("matrix", 0),
    }


@pytest.mark.parametrize("name", ["tok_emb", "emb", "W_E"])
def test_only_the_table_of_tokens_is_tied(name):
    shapes = {name: (50, 8), "embed_positions": (9, 8), "token_type": {"embedding": (2, 8)}}
    assert [*summary(shapes).values()].count(("embedding", 0)) == 2
    assert summary(shapes)[name] == ("tied", 0)


def test_a_head_is_read_in_either_layout_and_inside_a_sequence():
    assert summary({"wte": (50, 8), "lm_head": (50, 8)})["lm_head"] == ("head", 1)
    assert summary({"classifier": [{"scale": (8,)}, kernel(8, 3)]}) == {
        "classifier/1/kernel": ("head", 0)
    }


def test_the_recipe_refuses_an_unnamed_matrix_far_longer_than_the_others():
    params = random_tree(0, {"shared": (4096, 8), "up": (8, 32)})
    with pytest.raises(ValueError, match=r'whether "shared".* is an embedding.*find_axes'):
        gradtx.large_batch_optimizer(8, 25).init(params)
    gradtx.large_batch_optimizer(8, 25, axes={"shared": gradtx.Axes(kind="tied")}).init(params)
    gradtx.muon(0.1).init(params)
