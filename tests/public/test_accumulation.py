"""Gradient accumulation on public models, against plain JAX on the whole batch."""

import jax
import pytest

from tests.public.models import BATCH, public_model
from tests.train.losses import stepped
from tests.trees import assert_close, lenient


# On 2 devices, 4 microbatches have one example a device, and 2 have two.
@pytest.mark.parametrize(
    ("name", "splits"),
    [
        ("gpt2", {"state": 4, "params": 2}),
        ("bert", {"state": 2, "params": 4}),
        ("llama", {"state": 4, "params": 2}),
        ("clip", {"state": 2, "params": 4}),
    ],
)
def test_with_dropout_on(name, splits):
    with lenient():
        (params, loss_fn), key = public_model(name), jax.random.key(1)
        plain = jax.jit(jax.value_and_grad(loss_fn))
        loss, grads = plain(params, BATCH, key)
        assert abs(loss - plain(params, BATCH, jax.random.key(2))[0]) > 1e-5
        for shard, count in splits.items():
            options = {"microbatches": count, "shard": shard}
            found, metrics = stepped(loss_fn, params, BATCH, 2, {"rng": key}, **options)
            assert_close((metrics["loss"], found), (loss, grads), 1e-4, 1e-6)
