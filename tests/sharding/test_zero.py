"""Norms of leaves that the user's own `shard_map` has split."""

import jax
import jax.numpy as jnp
import pytest

import gradtx
from tests.tokens import mesh_of
from tests.trees import assert_close, first_update, random_tree

W, G = random_tree(0, (8, 4)), random_tree(1, (8, 4))
SPLIT = jax.P("data")
REDUCING = [gradtx.clip_by_global_norm(1.0), gradtx.lamb(0.1), gradtx.muon(0.1), gradtx.adafactor()]


def on_shards(tx):
    options = {"mesh": mesh_of(4), "in_specs": (SPLIT, SPLIT), "out_specs": SPLIT}
    return jax.jit(jax.shard_map(lambda w, g: first_update(tx, w, g), **options))(W, G)


@pytest.mark.parametrize("tx", REDUCING, ids=lambda tx: tx.update.name)
def test_a_norm_of_undeclared_shards_is_refused(tx):
    with pytest.raises(ValueError, match=r"differs along the mesh axis 'data'.* param_specs"):
        on_shards(tx)
    told = gradtx.shard_optimizer(tx, "data", param_specs=SPLIT)
    assert_close(on_shards(told), first_update(tx, W, G), atol=2e-5)


def test_an_elementwise_optimizer_needs_no_declaration():
    assert_close(on_shards(gradtx.adamw(0.1)), first_update(gradtx.adamw(0.1), W, G))


def test_an_overflowing_norm_as_an_accelerator_takes_it(monkeypatch):
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda default, **others: default())
    tx = gradtx.shard_optimizer(gradtx.clip_by_global_norm(1.0), "data", param_specs=SPLIT)
    options = {"mesh": mesh_of(4), "in_specs": SPLIT, "out_specs": SPLIT}
    clip = jax.jit(jax.shard_map(lambda g: tx.update(g, tx.init(g))[0], **options))
    for size in (1.0, 1e25):
        assert_close(clip(size * G), G / jnp.linalg.norm(G))
    assert "cond" not in str(clip.trace(G).jaxpr)
