"""Which matrices `find_axes` calls embeddings and heads."""

import pytest

import gradtx
from tests.trees import random_tree


def kernel(*shape):
    return {"kernel": shape}


TABLE = {"Embed_0": {"embedding": (50, 8)}}


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        ({"wte": {"weight": (50, 8)}, "lm_head": kernel(8, 64)}, ["lm_head/kernel", "wte/weight"]),
        ({"pos_embedding": (1, 9, 8), "embedding": kernel(12, 8)}, ["pos_embedding"]),
        (TABLE | {"out": kernel(8, 50), "up": kernel(8, 32)}, ["Embed_0/embedding", "out/kernel"]),
        ({"params": {f"Dense_{n}": kernel(8, 8) for n in (2, 10)}}, ["params/Dense_10/kernel"]),
        (TABLE | {"Dense_0": kernel(8, 32), "Dense_1": kernel(32, 8)}, ["Embed_0/embedding"]),
        (TABLE | {"ups": [kernel(8, 50)] * 2}, ["Embed_0/embedding"]),
        ({"block": {"Dense_0": kernel(8, 4)}}, []),
    ],
    ids=["names", "patches", "mirror", "last", "tied", "two mirrors", "none"],
)
def test_roles(shapes, expected):
    found = gradtx.find_axes(random_tree(0, shapes))
    assert [path for path, axes in found.items() if axes.kind != "matrix"] == expected
    for path in expected:
        assert found[path].kind == ("head" if path.endswith("kernel") else "embedding")


def test_a_declared_kind_stands():
    params = random_tree(0, {"head": (4, 4), "last": (4, 4)})
    axes = {"head": gradtx.Axes(kind="matrix"), "last": gradtx.Axes(kind="head")}
    assert [each.kind for each in gradtx.find_axes(params, axes=axes).values()] == [
        "matrix",
        "head",
    ]
