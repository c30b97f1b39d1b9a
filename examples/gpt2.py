"""GPT-2 in plain JAX, on weights in Hugging Face's layout."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file
from tokenizers import CompiledTokenizer, Tokenizer

FILES = ["config.json", "model.safetensors", "tokenizer.json"]


class Pretrained(NamedTuple):
    config: dict[str, Any]
    params: dict[str, jax.Array]
    tokenizer: CompiledTokenizer


def load(name: str) -> Pretrained:
    """The model in the folder `name`, or else the one of that name on huggingface.co."""
    folder = Path(name if Path(name).is_dir() else snapshot_download(name, allow_patterns=FILES))
    if missing := [file for file in FILES if not (folder / file).exists()]:
        raise FileNotFoundError(f"{name} has no {missing[0]}.")
    config = json.loads((folder / "config.json").read_bytes())
    if config.get("model_type") != "gpt2":
        raise ValueError(f"{name} is a {config.get('model_type')} model, and not a GPT-2.")
    params = {
        key.removeprefix("transformer.").replace(".", "/"): jnp.asarray(value, jnp.float32)
        for key, value in load_file(folder / "model.safetensors").items()
        # Causal masks, which older files store beside the weights.
        if not key.endswith((".attn.bias", ".attn.masked_bias"))
    }
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
    return Pretrained(config, params, tokenizer)


def logits(config: dict[str, Any], params: dict[str, jax.Array], tokens: jax.Array) -> jax.Array:
    def dense(name: str, x: jax.Array) -> jax.Array:
        return x @ params[f"{name}/weight"] + params[f"{name}/bias"]

    def norm(name: str, x: jax.Array) -> jax.Array:
        x = jax.nn.standardize(x, epsilon=config["layer_norm_epsilon"])
        return x * params[f"{name}/weight"] + params[f"{name}/bias"]

    x = params["wte/weight"][tokens] + params["wpe/weight"][: tokens.shape[1]]
    for layer in (f"h/{number}" for number in range(config["n_layer"])):
        heads = dense(f"{layer}/attn/c_attn", norm(f"{layer}/ln_1", x))
        heads = heads.reshape(*tokens.shape, 3, config["n_head"], -1)
        attended = jax.nn.dot_product_attention(*jnp.unstack(heads, axis=2), is_causal=True)
        x += dense(f"{layer}/attn/c_proj", attended.reshape(x.shape))
        hidden = jax.nn.gelu(dense(f"{layer}/mlp/c_fc", norm(f"{layer}/ln_2", x)))
        x += dense(f"{layer}/mlp/c_proj", hidden)
    return norm("ln_f", x) @ params.get("lm_head/weight", params["wte/weight"]).T
