"""The user's loss function, behind one calling convention."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp

from gradtx.base import PyTree
from gradtx.base.dtypes import as_float, is_array, is_key, is_trainable


def fold_keys(tree: PyTree, number: jax.Array) -> PyTree:
    """`tree` with `number` folded into each of its typed random keys."""

    def fold(leaf: Any) -> Any:
        if not is_key(leaf):
            return leaf
        return jax.vmap(jax.random.fold_in, (0, None))(leaf.ravel(), number).reshape(leaf.shape)

    return jax.tree.map(fold, tree)


def with_keys_of(source: PyTree, tree: PyTree) -> PyTree:
    """`tree` with the random keys that `source` has in the same places."""
    return jax.tree.map(lambda old, new: old if is_key(old) else new, source, tree)


@dataclasses.dataclass(frozen=True)
class Objective:
    """A loss function with what is needed to split its batch.

    `noise_leaves` has the positions, among the trained leaves, of those whose noise is measured.
    """

    caller: str
    loss_fn: Callable[..., Any]
    weight_fn: Callable[[PyTree], Any] | None
    has_aux: bool
    microbatches: int
    noise_leaves: tuple[int, ...] | None = None

    def of(self, build_params: Callable[[Any], PyTree]) -> "Objective":
        """This objective as a function of what the parameters are built from."""

        def loss_fn(source: Any, batch: PyTree, **given: Any) -> Any:
            return self.loss_fn(build_params(source), batch, **given)

        return dataclasses.replace(self, loss_fn=loss_fn)

    def measuring(self, noise_leaves: Iterable[int]) -> "Objective":
        """This objective, with the noise of these trained leaves measured too."""
        return dataclasses.replace(self, noise_leaves=tuple(noise_leaves))

    def __call__(
        self, params: PyTree, batch: PyTree, model_state: PyTree, key: jax.Array | None
    ) -> tuple[jax.Array, PyTree, PyTree]:
        """The loss, the new model state and the auxiliary outputs."""
        given = {"model_state": model_state, "key": key}
        result = self.loss_fn(params, batch, **{k: v for k, v in given.items() if v is not None})
        names = ["loss"] + ["model_state"] * (model_state is not None) + ["aux"] * self.has_aux
        if len(names) > 1 and not (isinstance(result, tuple) and len(result) == len(names)):
            raise TypeError(f"{self.caller}: loss_fn must return ({', '.join(names)}).")
        results = dict(zip(names, result if len(names) > 1 else [result], strict=True))
        self._check_loss(results["loss"])
        if model_state is not None:
            model_state = self._like(model_state, results["model_state"])
        return results["loss"], model_state, results.get("aux")

    def weight(self, batch: PyTree, rows: int) -> jax.Array:
        """What the loss of `batch` is a mean over."""
        weight = as_float(rows if self.weight_fn is None else self.weight_fn(batch))
        if weight.shape != ():
            raise ValueError(
                f"{self.caller}: weight_fn must return one number, not shape {weight.shape}. "
                "Return what the loss is a mean over, such as mask.sum()."
            )
        return weight

    def _check_loss(self, loss: Any) -> None:
        if not is_array(loss):
            raise TypeError(
                f"{self.caller}: loss_fn must return a scalar, not a {type(loss).__name__}. "
                "To return (loss, aux), pass has_aux=True."
            )
        if jnp.shape(loss) != () or not is_trainable(loss) or jnp.iscomplexobj(loss):
            raise ValueError(
                f"{self.caller}: loss_fn must return a real scalar, not {jnp.result_type(loss)} "
                f"of shape {jnp.shape(loss)}. Return the mean over the batch."
            )

    def _like(self, old: PyTree, new: PyTree) -> PyTree:
        def outline(tree: PyTree) -> Any:
            return jax.tree.structure(tree), [jnp.shape(leaf) for leaf in jax.tree.leaves(tree)]

        if outline(old) != outline(new):
            raise TypeError(
                f"{self.caller}: loss_fn must return a model state like the one it was given. "
                f"It got {jax.tree.map(jnp.shape, old)} and gave {jax.tree.map(jnp.shape, new)}."
            )
        return jax.tree.map(lambda a, b: b if is_key(a) else jnp.asarray(b, a.dtype), old, new)
