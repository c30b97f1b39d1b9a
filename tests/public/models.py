"""Small Flax models from transformers 4.57, unmodified, each with a loss as its users write it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import transformers

_RNG = np.random.default_rng(0)
BATCH = {
    "ids": _RNG.integers(1, 30, (8, 6)),
    "mask": (np.arange(6) < _RNG.integers(2, 7, (8, 1))).astype(np.int32),
    "pixels": _RNG.normal(size=(8, 3, 8, 8)).astype(np.float32),
}
_LAYERS = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "attention_dropout": 0.1,
}
_TEXT = {"vocab_size": 32, "max_position_embeddings": 32, **_LAYERS}
_IMAGES = {"image_size": 8, "patch_size": 4, **_LAYERS}


def _token_loss(model, params, batch, rng):
    ids, mask = batch["ids"], batch["mask"]
    logits = model(ids, mask, params=params, dropout_rng=rng, train=True).logits
    return (optax.softmax_cross_entropy_with_integer_labels(logits, ids) * mask).sum() / mask.sum()


def _contrastive_loss(model, params, batch, rng):
    inputs = batch["ids"], batch["pixels"], batch["mask"]
    logits = model(*inputs, params=params, dropout_rng=rng, train=True).logits_per_text
    return -jnp.mean(jnp.diag(jax.nn.log_softmax(logits, 0) + jax.nn.log_softmax(logits, 1)))


def _image_loss(model, params, batch, rng):
    logits = model(batch["pixels"], params=params, dropout_rng=rng, train=True).logits
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["ids"][:, 0] % 2).mean()


_MODELS = {
    "vit": ("FlaxViTForImageClassification", _IMAGES, _image_loss),
    "gpt2": (
        "FlaxGPT2LMHeadModel",
        {"vocab_size": 32, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2},
        _token_loss,
    ),
    "bert": ("FlaxBertForMaskedLM", _TEXT, _token_loss),
    "llama": ("FlaxLlamaForCausalLM", _TEXT, _token_loss),
    "clip": (
        "FlaxCLIPModel",
        {"text_config": _TEXT, "vision_config": _IMAGES, "projection_dim": 8},
        _contrastive_loss,
    ),
}


def public_model(name):
    """Random parameters, and `loss_fn(params, batch, rng)` with dropout on."""
    class_name, settings, loss = _MODELS[name]
    kind, rng = getattr(transformers, class_name), np.random.default_rng(0)
    model = kind(kind.config_class(**settings), _do_init=False)
    shapes = dict(model.params_shape_tree)
    params = jax.tree.map(lambda x: 0.3 * rng.normal(size=x.shape).astype(np.float32), shapes)
    return params, functools.partial(loss, model)
