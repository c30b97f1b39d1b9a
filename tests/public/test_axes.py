"""Each leaf's role in public models. The tables are written from the models' source."""

import fnmatch
import functools

import jax
import pytest

import gradtx
from gradtx import Axes
from tests.public.models import BATCH, public_model
from tests.trees import lenient

DENSE = Axes(inputs=0, outputs=1, kind="matrix")
# GPT-2's FlaxConv1D stores outputs × inputs, and transposes that.
CONV_1D = Axes(inputs=1, outputs=0, kind="matrix")
PATCHES = Axes(inputs=(0, 1, 2), outputs=3, kind="matrix")
TABLE, TIED, HEAD = (Axes(kind=kind) | DENSE for kind in ("embedding", "tied", "head"))
# The first glob that matches counts, and all other leaves are vectors.
EXPECTED = {
    "gpt2": {
        "*/wte/*": TIED,
        "*/wpe/*": TABLE,
        "*/c_attn/kernel": Axes(parts=(16, 16, 16)) | CONV_1D,
        "*/kernel": CONV_1D,
    },
    "bert": {"*/word_embeddings/*": TIED, "*/embedding": TABLE, "*/kernel": DENSE},
    "llama": {"*/embed_tokens/*": TABLE, "lm_head/*": HEAD, "*/kernel": DENSE},
    "vit": {
        "*/projection/kernel": PATCHES,
        "*/position_embeddings": Axes(inputs=(0, 1), outputs=2, kind="embedding"),
        "classifier/kernel": HEAD,
        "*/kernel": DENSE,
    },
    "clip": {
        "*/embedding": TABLE,
        "*/patch_embedding/*": PATCHES,
        "*_projection/kernel": HEAD,
        "*/kernel": DENSE,
    },
}


@pytest.mark.parametrize("name", EXPECTED)
def test_every_leaf_is_read(name):
    with lenient():
        params, loss_fn = public_model(name)
        found = gradtx.find_axes(params, functools.partial(loss_fn, rng=jax.random.key(0)), BATCH)
    for path, axes in found.items():
        matches = (own for glob, own in EXPECTED[name].items() if fnmatch.fnmatch(path, glob))
        assert (path, axes) == (path, next(matches, Axes(kind="vector")))
