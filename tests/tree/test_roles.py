"""Which matrices `find_axes` calls embeddings and heads."""

import jax
import numpy as np
import pytest

import gradtx
from tests.trees import random_tree


def kernel(*shape):
    return {"kernel": shape}


TABLE, E = {"Embed_0": {"embedding": (50, 8)}}, "Embed_0"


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
        (TABLE | {"wpe": (99, 8), "Dense_0": kernel(8, 32)}, {E: "tied", "wpe": "embedding"}),
        ({f"Dense_{n}": kernel(8, 8) for n in (2, 10)}, {}),
    ],
    ids=["names", "patches", "tied", "a last layer"],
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


@pytest.mark.parametrize("outputs", [50, 3])
def test_the_recipe_refuses_a_tie_if_another_matrix_may_be_the_head(outputs):
    params = random_tree(0, TABLE | {"h_0": {"up": kernel(8, 32)}, "out": kernel(8, outputs)})
    with pytest.raises(ValueError, match=r'is the head too, or whether "out/kernel".*find_axes'):
        gradtx.large_batch_optimizer(8, 25).init(params)
    gradtx.large_batch_optimizer(8, 25, axes={"out/*": gradtx.Axes(kind="head")}).init(params)
    del params["out"]
    gradtx.large_batch_optimizer(8, 25).init(params)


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
