"""Running a traced loss again with some operations changed. This is the only use of `jax.extend`.

For FSDP, each weight is gathered where it first meets the data, and so after any cast and one layer
at a time. An operation that is not known here runs as it was, on gathered weights.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Literal

from gradtx.base import PyTree
from gradtx.train.trained import trained_leaves, with_trained_leaves
from gradtx.tree.programs import traced_shape
from gradtx.tree.shards import MeshAxes, Split, spec_of

REMAT = ("remat2", "checkpoint")
_OPENED = ("jit", "scan", *REMAT)
_PRODUCTS = ("dot_general", "conv_general_dilated")


class Weight(NamedTuple):
    """Made of weights alone: how it is split as it is stored, and once gathered, if known."""

    stored: Split | None = None
    gathered: Split | None = None

    def changed(self, change: Callable[[Split], Split | None]) -> "Weight":
        return Weight(*(None if split is None else change(split) for split in self))


# A value's origin is a Weight, DATA, or None for anything else.
DATA = "data"


def _pin(value: jax.Array, split: Split | None) -> jax.Array:
    return value if split is None else jax.lax.with_sharding_constraint(value, spec_of(split))


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _gather(shard: jax.Array, split: Split) -> jax.Array:
    return _pin(shard, split)


@_gather.defjvp
def _gather_jvp(split: Split, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    # Constrained too, the gradient would be all-reduced whole, and not reduce-scattered.
    return _gather(*primals, split), tangents[0]


def bind(eqn: Any, args: Sequence[Any], **changed: Any) -> list[Any]:
    result = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params | changed))
    return list(result) if eqn.primitive.multiple_results else [result]


def _size(variable: Any) -> int:
    return math.prod(traced_shape(variable))


@dataclasses.dataclass(frozen=True)
class Replay:
    """What to change.

    Attributes:
        data_axes: Axis names to bind with size 1, for a layer that averages over them by name.
        has_model_axes: Whether any weight stays split while it is used.
        guard_division: Whether a scalar divisor of 0 counts as 1, so that an empty mean is 0.
        fix_random_bits: Whether all random bits are the same, so that no shape changes a draw.
        expose: Gives the trace further outputs. A list of those is returned beside the result.
    """

    data_axes: MeshAxes = ()
    has_model_axes: bool = False
    guard_division: bool = False
    fix_random_bits: bool = False
    expose: Callable[[Any], Any] | None = None
    _in_remat: bool = False

    def __call__(
        self, function: Callable[..., PyTree], args: PyTree, origins: Sequence[Any]
    ) -> Any:
        """`function(*args)`, given the origin of each leaf of `args`."""
        traced, shapes = jax.make_jaxpr(
            function, axis_env=[(axis, 1) for axis in self.data_axes], return_shape=True
        )(*args)
        count, traced = len(traced.out_avals), self.expose(traced) if self.expose else traced
        values, _ = self._run(traced, jax.tree.leaves(args), origins)
        result = jax.tree.unflatten(jax.tree.structure(shapes), values[:count])
        return (result, values[count:]) if self.expose else result

    def of_loss(self, loss_fn: Callable[..., Any]) -> Callable[..., Any]:
        """`loss_fn(params, batch, **keywords)`, replayed. Its other leaves need not be arrays."""

        def replayed(params: PyTree, batch: PyTree, **given: Any) -> Any:
            def loss(trained: list[jax.Array], batch: PyTree, given: dict[str, Any]) -> Any:
                return loss_fn(with_trained_leaves(params, trained), batch, **given)

            arguments = trained_leaves(params), batch, given
            return self(loss, arguments, [None] * len(jax.tree.leaves(arguments)))

        return replayed

    def _run(self, closed: Any, values: Sequence[Any], origins: Sequence[Any]) -> tuple[Any, Any]:
        jaxpr, consts = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
        known = {var: (const, None) for var, const in zip(jaxpr.constvars, consts, strict=True)}
        known |= zip(jaxpr.invars, zip(values, origins, strict=True), strict=True)

        def read(variables: Sequence[Any]) -> tuple[list[Any], list[Any]]:
            pairs = [
                (var.val, None) if isinstance(var, Literal) else known[var] for var in variables
            ]
            return [value for value, _ in pairs], [origin for _, origin in pairs]

        for eqn in jaxpr.eqns:
            name = str(eqn.source_info.name_stack)
            with eqn.ctx.manager, jax.named_scope(name) if name else contextlib.nullcontext():
                results = self._equation(eqn, *read(eqn.invars))
            known |= zip(eqn.outvars, zip(*results, strict=True), strict=True)
        return read(jaxpr.outvars)

    def _equation(self, eqn: Any, args: list[Any], origins: list[Any]) -> tuple[Any, Any]:
        name, count = eqn.primitive.name, len(eqn.outvars)
        weights = {i: origin for i, origin in enumerate(origins) if isinstance(origin, Weight)}
        is_changed = weights or self.guard_division or self.fix_random_bits or self._named(eqn)
        if name in _OPENED and is_changed:
            return self._opened(eqn, args, origins)
        if name == "random_bits" and self.fix_random_bits:
            quarter = 2 ** (eqn.params["bit_width"] - 2)  # so that dropout keeps everything
            return [jnp.full_like(bits, quarter) for bits in self._bind(eqn, args)], [None]
        if name == "div" and self.guard_division and not jnp.ndim(args[1]):
            args = [args[0], jnp.where(args[1] == 0, jnp.ones_like(args[1]), args[1])]
        if not weights:
            return self._bind(eqn, args), [DATA if DATA in origins else None] * count
        grows = sum(map(_size, eqn.outvars)) > sum(_size(eqn.invars[i]) for i in weights)
        if DATA in origins or (None in origins if name in _PRODUCTS else grows):
            return self._use(eqn, args, weights), [DATA] * count
        if name == "sharding_constraint":
            # Flax's boxes ask for the stored sharding, which would gather the weight too early.
            return args, origins
        largest = max(weights, key=lambda i: (_size(eqn.invars[i]), any(weights[i].stored or ())))
        follow = functools.partial(_followed, eqn, eqn.invars[largest].aval.shape)
        results = [weights[largest].changed(functools.partial(follow, out)) for out in eqn.outvars]
        return self._bind(eqn, args), results

    def _named(self, eqn: Any) -> list[Any]:
        names = {getattr(effect, "name", None) for effect in eqn.effects}
        return [axis for axis in self.data_axes if axis in names]

    def _bind(self, eqn: Any, args: Sequence[Any]) -> list[Any]:
        """Only this operation is mapped: around the whole loss, `vmap` would reach too much."""
        run, axes = functools.partial(bind, eqn, args), self._named(eqn)
        for axis in axes:
            run = jax.vmap(run, axis_name=axis, axis_size=1)
        return [result[(0,) * len(axes)] for result in run()] if axes else run()

    def _use(self, eqn: Any, args: list[Any], weights: dict[int, Weight]) -> list[Any]:
        splits = {
            index: weight.gathered or ()
            for index, weight in weights.items()
            if jnp.ndim(args[index]) and (weight.gathered is not None or not self.has_model_axes)
        }
        # Scattered straight into shards, a lookup's gradient would gather the whole batch.
        gather = _pin if eqn.primitive.name == "gather" else _gather

        def use(*shards: jax.Array) -> list[Any]:
            # Pinned as a shard first, or the compiler may gather it before its cast.
            whole = {
                index: gather(_pin(shard, weights[index].stored), split)
                for (index, split), shard in zip(splits.items(), shards, strict=True)
            }
            return self._bind(eqn, [whole.get(index, arg) for index, arg in enumerate(args)])

        # The backward pass gathers again. Otherwise it would keep the whole model from the forward.
        is_matrix = any(sum(size > 1 for size in args[index].shape) > 1 for index in splits)
        if is_matrix and not self._in_remat and not eqn.effects:
            use = jax.checkpoint(use)
        return use(*(args[index] for index in splits))

    def _opened(self, eqn: Any, args: list[Any], origins: list[Any]) -> tuple[Any, Any]:
        old, name = eqn.params["jaxpr"], eqn.primitive.name
        variables, found = getattr(old, "jaxpr", old).invars, []

        def inside(origin: Any, outer: Any, inner: Any) -> Any:
            if isinstance(origin, Weight) and inner.aval.ndim < outer.aval.ndim:
                return origin.changed(lambda split: split[1:])
            # A carry may start from zeros, and hold data from the second round on.
            return DATA if origin is None and name == "scan" and _size(inner) > 1 else origin

        # A scan keeps every round's residuals, even inside a remat.
        in_remat = name in REMAT or (self._in_remat and name != "scan")

        def body(*values: Any) -> Any:
            replay = dataclasses.replace(self, _in_remat=in_remat)
            results, own = replay._run(
                old, values, list(map(inside, origins, eqn.invars, variables))
            )
            found.extend(own)
            return results

        new = jax.make_jaxpr(body)(*(var.aval for var in variables))
        if new.consts:
            return self._use(eqn, args, {}), [DATA] * len(eqn.outvars)
        results = bind(eqn, args, jaxpr=new if type(new) is type(old) else new.jaxpr)
        return results, [Weight() if name == "scan" and isinstance(o, Weight) else o for o in found]


def _followed(eqn: Any, shape: Sequence[int], out: Any, split: Split) -> Split | None:
    """The split of a result that is made of weights, or None if it cannot be followed."""
    new = traced_shape(out)
    if eqn.primitive.name == "transpose":
        return tuple(split[axis] for axis in eqn.params["permutation"])
    if new == tuple(shape):
        return split
    result: list[Any] = [()] * len(new)
    for axis, axes in enumerate(split):
        if axes:
            # Slicing and reshaping keep the order of the axes that have one size.
            before, after = ([a for a, n in enumerate(s) if n == shape[axis]] for s in (shape, new))
            if len(before) != len(after):
                return None
            result[after[before.index(axis)]] = axes
    return tuple(result)
