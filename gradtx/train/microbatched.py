"""Microbatches inside a loss that needs the whole batch."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from gradtx.base import PyTree, checks
from gradtx.base.dtypes import typed_like, widen
from gradtx.data import batch_size_of
from gradtx.train.cutting.trace_check import mixing_in
from gradtx.train.microbatches import from_microbatches, into_microbatches
from gradtx.train.trained import trained_leaves, with_trained_leaves


@checks.checked
def microbatched(
    fn: Callable[..., PyTree], microbatches: checks.Count, *, per_microbatch: bool = False
) -> Callable[..., PyTree]:
    """`fn`, run on one microbatch at a time, in the forward and in the backward pass.

    Use it inside a loss that mixes examples, such as a contrastive one, for the part of the model
    that does not. The result and its gradient are exact. It holds one microbatch's activations at
    a time, and pays with a second forward pass. It refuses an `fn` whose trace does not show that
    it keeps the examples apart, but lets BatchNorm take a microbatch's statistics.

    Args:
        fn: `fn(params, batch, **keywords)` returns a tree of arrays with an entry for each example.
            A `key` is varied for each microbatch, and other keywords are passed whole.
        microbatches: Into how many parts to cut the batch, which need not divide.
        per_microbatch: Whether you mean `fn` of each microbatch, whatever it does with them.

    Examples:
        >>> embed = gradtx.microbatched(lambda w, x: w * x, 2)
        >>> embed(2.0, jnp.arange(4.0)).tolist()
        [0.0, 2.0, 4.0, 6.0]
    """

    def run(params: PyTree, batch: PyTree, **keywords: Any) -> PyTree:
        examples = batch_size_of("microbatched", batch)
        size = examples + -examples % microbatches
        if size > examples:  # as an evaluation's last batch is; repeats are safer than zeros
            batch = jax.tree.map(lambda x: jnp.asarray(x)[jnp.arange(size) % examples], batch)
        stored = trained_leaves(params)
        # The loop sums the gradient in the dtype of the arrays that it closes over.
        wide = [widen(leaf) for leaf in stored]

        @jax.checkpoint
        def on_part(numbered: tuple[jax.Array, PyTree]) -> PyTree:
            number, part = numbered
            key = keywords.get("key")
            own = keywords if key is None else keywords | {"key": jax.random.fold_in(key, number)}
            outputs = fn(with_trained_leaves(params, typed_like(stored, wide)), part, **own)
            for path, leaf in jax.tree.leaves_with_path(outputs):
                if jnp.shape(leaf)[:1] != (size // microbatches,):
                    raise ValueError(
                        f"microbatched: the output{jax.tree_util.keystr(path)} has shape "
                        f"{jnp.shape(leaf)}, and not an entry for each of a microbatch's "
                        f"{size // microbatches} examples. Take means and sums outside."
                    )
            return outputs

        parts = jnp.arange(microbatches), into_microbatches(batch, microbatches)
        outputs = from_microbatches(jax.lax.map(on_part, parts))
        bound, first = functools.partial(fn, **keywords), jax.tree.map(lambda x: x[0], parts[1])
        if microbatches > 1 and not per_microbatch and (cause := mixing_in(bound, params, first)):
            raise ValueError(
                f"microbatched: fn {cause}, but it sees one microbatch at a time. "
                "Do that outside, on its outputs. If you mean it, pass per_microbatch=True."
            )
        return jax.tree.map(lambda x: x[:examples], outputs) if size > examples else outputs

    return run
