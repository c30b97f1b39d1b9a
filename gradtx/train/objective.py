"""The user's loss function, behind one calling convention."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradtx.base import PyTree
from gradtx.base.dtypes import as_float, is_array, is_key, is_trainable, widen
from gradtx.data import batch_size_of

# A loss's means, or their weights, by name. A plain loss is one term, named "".
type Terms = dict[str, jax.Array]
# What a loss raises on a batch of a size that it was not written for.
OTHER_SIZE = (TypeError, ValueError, AssertionError)


class Inputs(NamedTuple):
    """What a loss is taken of, apart from the batch."""

    params: PyTree
    model_state: PyTree = None
    key: jax.Array | None = None
    loss_scale: jax.Array | None = None
    loss_args: Mapping[str, Any] | None = None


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

    Attributes:
        must_be_mean: False if the user has asked for the mean of the parts' losses.
        tries_examples: Whether real examples will settle what the loss's trace leaves in doubt.
        may_normalise: Whether the loss is meant to use each part's own batch statistics.
        noise_leaves: The positions, among the trained leaves, of those whose noise is measured.
    """

    caller: str
    loss_fn: Callable[..., Any]
    weight_fn: Callable[..., Any] | None
    has_aux: bool
    microbatches: int
    must_be_mean: bool
    tries_examples: bool = False
    may_normalise: bool = False
    noise_leaves: tuple[int, ...] | None = None

    @classmethod
    def of_outputs(cls, caller: str, function: Callable[..., PyTree]) -> "Objective":
        """A function's results as the auxiliary outputs of no loss, to read their trace."""
        return cls(caller, lambda *given: (0.0, function(*given)), None, True, 1, False)

    def with_loss(self, loss_fn: Callable[..., Any]) -> "Objective":
        return dataclasses.replace(self, loss_fn=loss_fn)

    def __call__(self, inputs: Inputs, batch: PyTree) -> tuple[Terms, PyTree, PyTree]:
        """The loss's terms, the new model state and the auxiliary outputs."""
        # Built anew, because NNX lets the loss change only variables that were made in its trace.
        params, model_state = jax.tree.map(lambda leaf: leaf, (inputs.params, inputs.model_state))
        given = {"model_state": model_state, "key": inputs.key}
        given = {name: value for name, value in given.items() if value is not None}
        result = self.loss_fn(params, batch, **given, **inputs.loss_args or {})
        names = ["loss"] + ["model_state"] * (model_state is not None) + ["aux"] * self.has_aux
        if len(names) > 1 and not (isinstance(result, tuple) and len(result) == len(names)):
            raise TypeError(f"{self.caller}: loss_fn must return ({', '.join(names)}).")
        results = dict(zip(names, result if len(names) > 1 else [result], strict=True))
        terms = {name: self._checked(term) for name, term in _terms(results["loss"]).items()}
        if model_state is not None:
            model_state = self._like(inputs.model_state, results["model_state"])
        return terms, model_state, results.get("aux")

    def weights(self, inputs: Inputs, batch: PyTree) -> Terms:
        """What each term of the loss of `batch` is a mean over."""
        if self.weight_fn is None:
            return {"": as_float(batch_size_of(self.caller, batch))}
        named = inspect.signature(self.weight_fn).parameters if inputs.loss_args else ()
        arguments = {
            name: value for name, value in (inputs.loss_args or {}).items() if name in named
        }
        weights = {k: as_float(v) for k, v in _terms(self.weight_fn(batch, **arguments)).items()}
        for weight in weights.values():
            if weight.shape != ():
                raise ValueError(
                    f"{self.caller}: weight_fn must return one number, not shape {weight.shape}. "
                    "Return what the loss is a mean over, such as mask.sum()."
                )
        return weights

    def _checked(self, loss: Any) -> jax.Array:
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
        return widen(loss)

    def _like(self, old: PyTree, new: PyTree) -> PyTree:
        def outline(tree: PyTree) -> Any:
            return jax.tree.structure(tree), [jnp.shape(leaf) for leaf in jax.tree.leaves(tree)]

        if outline(old) != outline(new):
            raise TypeError(
                f"{self.caller}: loss_fn must return a model state like the one it was given. "
                f"It got {jax.tree.map(jnp.shape, old)} and gave {jax.tree.map(jnp.shape, new)}."
            )
        return jax.tree.map(lambda a, b: b if is_key(a) else jnp.asarray(b, a.dtype), old, new)


def _terms(value: Any) -> dict[str, Any]:
    return dict(sorted(value.items())) if isinstance(value, dict) else {"": value}


def total(terms: Terms) -> jax.Array:
    with jax.numpy_dtype_promotion("standard"):
        first, *others = terms.values()
        return sum(others, first)
