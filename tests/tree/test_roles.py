"""Which matrices `find_axes` calls embeddings and heads."""

import equinox as eqx
import jax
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
            {"pos_embedding": "tied"},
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
