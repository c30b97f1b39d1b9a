"""The user's loss function and its settings, behind one calling convention."""

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gradtx.base import PyTree
from gradtx.base.dtypes import as_float, is_array, is_key, is_trainable, widen
from gradtx.data import batch_size_of
from gradtx.sharding.mesh import size_of, without_axes
from gradtx.tree.shards import MeshAxes, Split, mesh_axes_of, spec_of

# A loss's terms, or their weights, by name. A plain loss is one term, named "".
type Terms = dict[str, jax.Array]
_KEYWORDS = (
    "gradtx calls loss_fn(params, batch). It adds key= and model_state= only if you gave them to "
    "dp.init, and the entries of loss_args= if you passed that. evaluate passes no key."
)


class Inputs(NamedTuple):
    """What a loss is taken of, apart from the batch. All its leaves are arrays."""

    params: PyTree
    model_state: PyTree = None
    key: PyTree = None
    loss_args: PyTree = None

    def given_to(self, function: Callable[..., Any], batch: PyTree) -> Any:
        # Built anew, because NNX lets a function change only variables that were made in its trace.
        own, batch = jax.tree.map(lambda leaf: leaf, (self, batch))
        given = {"model_state": own.model_state, "key": own.key}
        given = {name: value for name, value in given.items() if value is not None}
        keywords = dict(**given, **own.loss_args or {})
        try:
            return function(own.params, batch, **keywords)
        except TypeError as error:
            if _rejects(function, keywords):
                error.add_note(_KEYWORDS)
            raise


def _rejects(function: Callable[..., Any], keywords: dict[str, Any]) -> bool:
    try:
        inspect.signature(function).bind(None, None, **keywords)
    except (TypeError, ValueError):  # the second if it has no signature
        return True
    return False


class Results(NamedTuple):
    """What a loss returns."""

    terms: Terms
    model_state: PyTree
    aux: PyTree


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


@dataclasses.dataclass(frozen=True, kw_only=True)
class Objective:
    """A loss function, and how to split its batch. Most fields are `data_parallel`'s arguments.

    Attributes:
        is_auto: Whether gradtx chooses `microbatches`, so that no result may depend on it.
        mesh: The mesh of the batch's global arrays. Use the objective inside `with_auto_axes`.
        axes: The axes along which the examples lie. With no mesh, the caller is mapped over them.
        splits: How each leaf of the parameters is stored, on a mesh.
        shards: How each trained leaf's gradient is to be split, or None to leave that open.
        frozen: The positions, among the trained leaves, of those that need no gradient.
        narrow: The positions of those whose gradients may be summed in bfloat16.
        seed: For the stochastic rounding of those sums.
    """

    caller: str
    loss_fn: Callable[..., Any]
    weight_fn: Callable[..., Any] | None = None
    has_aux: bool = False
    microbatches: int = 1
    is_auto: bool = False
    loss_per_microbatch: bool = False
    span_devices: bool | None = None
    explicit_sharding: bool = False
    mesh: jax.sharding.AbstractMesh | None = None
    axes: MeshAxes = ()
    splits: Sequence[Split] = ()
    shards: Sequence[Split] | None = None
    frozen: frozenset[int] = frozenset()
    narrow: frozenset[int] = frozenset()
    seed: Any = 0
    measures_noise: bool = False

    def __call__(self, inputs: Inputs, batch: PyTree) -> Results:
        result = self.call(self.loss_fn, inputs, batch)
        has_state = inputs.model_state is not None
        names = ["loss"] + ["model_state"] * has_state + ["aux"] * self.has_aux
        if len(names) > 1 and not (isinstance(result, tuple) and len(result) == len(names)):
            raise TypeError(
                f"{self.caller}: loss_fn must return ({', '.join(names)}), but it returned "
                f"{_described(result)}."
            )
        results = dict(zip(names, result if len(names) > 1 else [result], strict=True))
        return Results(
            {name: self._checked(term) for name, term in _terms(results["loss"]).items()},
            self._like(inputs.model_state, results["model_state"]) if has_state else None,
            results.get("aux"),
        )

    def call(self, function: Callable[..., Any], inputs: Inputs, batch: PyTree) -> Any:
        """Call a function as the loss is called, with Explicit axes if the user asked for those."""
        mesh = jax.sharding.get_abstract_mesh()
        explicit = self.mesh.explicit_axes if self.mesh else ()
        explicit = tuple(axis for axis in explicit if axis in mesh.auto_axes)
        if not explicit:
            return inputs.given_to(function, batch)
        if not self.explicit_sharding:
            try:
                return inputs.given_to(function, batch)
            except ValueError as error:
                hint = "If the loss uses out_sharding= or reshard, pass explicit_sharding=True."
                error.add_note(hint)
                raise
        others = [axis for axis in mesh.axis_names if axis not in explicit]
        specs = [spec_of(without_axes(split, others)) for split in self.splits]
        params = jax.tree.unflatten(jax.tree.structure(inputs.params), specs)
        divides = batch_size_of(self.caller, batch) % self.devices == 0
        examples = spec_of(without_axes((self.axes if divides else (),), others))
        return jax.sharding.explicit_axes(
            lambda inputs, batch: inputs.given_to(function, batch),
            axes=explicit,
            in_sharding=(Inputs(params, jax.P(), jax.P(), jax.P()), examples),
        )(inputs, batch)

    @property
    def devices(self) -> int:
        if self.mesh is None:
            return jax.lax.axis_size(self.axes) if self.axes else 1
        return size_of(self.axes, self.mesh.shape)

    @property
    def mapped_axes(self) -> MeshAxes:
        return self.axes if self.mesh is None else ()

    @property
    def is_averaged(self) -> bool:
        """Whether the user asked for the mean of the microbatches' own losses."""
        return self.loss_per_microbatch or self.span_devices is False

    @property
    def is_fsdp(self) -> bool:
        return any(set(mesh_axes_of(split)) & set(self.axes) for split in self.splits)

    @property
    def replica_axes(self) -> MeshAxes:
        """The data axes along which every weight is whole."""
        used = {axis for split in self.splits for axis in mesh_axes_of(split)}
        return tuple(axis for axis in self.axes if axis not in used)

    def weights(self, inputs: Inputs, batch: PyTree) -> Terms:
        """What `weight_fn` counts in `batch`, for each term of the loss."""
        if self.weight_fn is None:
            return {"": as_float(batch_size_of(self.caller, batch))}
        named = inspect.signature(self.weight_fn).parameters if inputs.loss_args else ()
        arguments = {
            name: value for name, value in (inputs.loss_args or {}).items() if name in named
        }
        counts = self.weight_fn(jax.tree.map(lambda leaf: leaf, batch), **arguments)
        weights = {name: as_float(count) for name, count in _terms(counts).items()}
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
        return jax.tree.map(lambda a, b: a if is_key(a) else jnp.asarray(b, a.dtype), old, new)


def _described(result: Any) -> str:
    return f"a tuple of {len(result)}" if isinstance(result, tuple) else "no tuple"


def _terms(value: Any) -> dict[str, Any]:
    return dict(sorted(value.items())) if isinstance(value, dict) else {"": value}


def total(terms: Terms) -> jax.Array:
    with jax.numpy_dtype_promotion("standard"):
        first, *others = terms.values()
        return sum(others, first)
