"""The decoder of `benchmarks.decoder` in PyTorch, trained by its fused AdamW."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from benchmarks.decoder import DEPTH


def _norm(x: Any, scale: Any) -> Any:
    return functional.rms_norm(x.float(), scale.shape, scale, 1e-6).to(x.dtype)


def _layer(x: Any, w: dict[str, Any]) -> Any:
    h = _norm(x, w["n1"])
    heads = ((h @ w[n].bfloat16()).unflatten(-1, (-1, DEPTH)).transpose(1, 2) for n in "qkv")
    mixed = functional.scaled_dot_product_attention(*heads, is_causal=True)
    x = x + mixed.transpose(1, 2).flatten(2) @ w["o"].bfloat16()
    h = _norm(x, w["n2"])
    hidden = functional.silu(h @ w["gate"].bfloat16()) * (h @ w["up"].bfloat16())
    return x + hidden @ w["down"].bfloat16()


class _Loss:
    """As with a JAX array, the host waits for it only when it is asked to."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __float__(self) -> float:
        return self._value.item()

    block_until_ready = __float__


def training_step(params: Any, tokens: np.ndarray, rate: float) -> Callable[[], Any]:
    """A function that takes one step and returns its loss."""
    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    stacks = params["blocks"]
    layers = [{name: stack[n] for name, stack in stacks.items()} for n in range(len(stacks["q"]))]
    p = jax.tree.map(
        lambda x: torch.tensor(np.asarray(x), device=device, requires_grad=True),
        params | {"blocks": layers},
    )
    leaves, batch = jax.tree.leaves(p), torch.tensor(tokens, device=device).long()
    optimizer = torch.optim.AdamW(leaves, rate, weight_decay=1e-4, fused=True)

    def step() -> _Loss:
        x = p["embed"].bfloat16()[batch[:, :-1]]
        for weights in p["blocks"]:
            x = checkpoint(_layer, x, weights, use_reentrant=False)
        logits = (_norm(x, p["norm"]) @ p["head"].bfloat16()).float()
        loss = functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(leaves, 1.0)
        optimizer.step()
        return _Loss(loss.detach())

    return step
