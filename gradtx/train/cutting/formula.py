"""Outputs that are functions of batch statistics, as a perplexity is of a mean.

Each part returns the statistics, and the function runs once, on those of the whole batch.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.base.dtypes import is_trainable, wide_dtype, widen
from gradtx.train.cutting.bodies import bodies_of
from gradtx.train.outputs import comoment
from gradtx.train.replay import REMAT, Replay, bind
from gradtx.tree.inlining import inlined
from gradtx.tree.programs import traced_shape

# An operation's name and an input of it. From an output, the turns back to a statistic are the same
# in a trace of any batch size.
type Turn = tuple[str, int]

# They say where a part's value is, and not what it is.
_PLACING = ("pvary", "sharding_constraint", "reshard", "mesh_cast", "device_put")
_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "cond", *REMAT)


class Source(NamedTuple):
    """Where a statistic is: one route back from an output, or two for a comoment over `axes`.

    The whole batch's comoment is then summed over its `later` axes, as in R² for several targets.
    """

    output: int
    routes: tuple[tuple[Turn, ...], ...]
    axes: tuple[int, ...] | None = None
    later: tuple[int, ...] = ()


class Origins:
    """The operation that made each variable of a trace."""

    def __init__(self, jaxpr: Any) -> None:
        self._made = {var: eqn for eqn in jaxpr.eqns for var in eqn.outvars}

    def of(self, var: Any) -> Any:
        return None if hasattr(var, "val") else self._made.get(var)

    def unplaced(self, var: Any) -> Any:
        while (eqn := self.of(var)) and eqn.primitive.name in _PLACING:
            var = eqn.invars[eqn.outvars.index(var)]
        return var


def can_run(eqn: Any) -> bool:
    """Whether an operation can be part of a formula: no loop, collective or callback."""
    inner = [each for body in bodies_of(eqn) for each in body.eqns]
    is_plain = not (inner or eqn.effects) or eqn.primitive.name in _CALLS
    return is_plain and all(map(can_run, inner))


@dataclasses.dataclass(frozen=True, eq=False)
class Formula:
    """The end of a trace, from `invars`, which are its statistics, to `outvars`.

    Attributes:
        sources: Where each statistic is.
        positions: Which of the outputs it gives.
    """

    invars: Sequence[Any]
    eqns: Sequence[Any]
    outvars: Sequence[Any]
    sources: Sequence[Source]
    positions: Sequence[int]

    def __call__(self, statistics: Sequence[Any]) -> Mapping[int, jax.Array]:
        """The outputs by their positions, from the whole batch's statistics."""
        pairs = zip(statistics, self.sources, strict=True)
        inputs = [x if source.axes is None else x[0].sum(source.later) for x, source in pairs]
        return dict(zip(self.positions, _run(self, inputs), strict=True))

    @functools.cached_property
    def compiled(self) -> Callable[[Sequence[Any]], Mapping[int, jax.Array]]:
        return jax.jit(self.__call__)

    @functools.cached_property
    def outline(self) -> Any:
        """Equal for two formulas that compute the same."""
        operands = [var for eqn in self.eqns for var in eqn.invars]
        numbers = [np.asarray(var.val).tobytes() for var in operands if hasattr(var, "val")]
        settings = [str(eqn.params) for eqn in self.eqns if not bodies_of(eqn)]
        return self.sources, list(map(traced_shape, operands)), numbers, settings

    def with_statistics(self, caller: str, loss_fn: Callable[..., Any]) -> Callable[..., Any]:
        """`loss_fn`, with `(aux, statistics)` in place of its `aux`."""

        def find(traced: Any) -> Any:
            jaxpr = inlined(traced)
            follow = functools.partial(_follow, caller, jaxpr, Origins(jaxpr))
            found = [follow(x.output, route) for x in self.sources for route in x.routes]
            jaxpr.outvars = [*jaxpr.outvars, *found]
            return jaxpr

        def loss(*args: Any, **given: Any) -> Any:
            (*results, aux), found = Replay(expose=find).of_loss(loss_fn)(*args, **given)
            values = map(_on_this_mesh, found)
            statistics = [
                next(values) if axes is None else comoment(next(values), next(values), axes)
                for _, _, axes, _ in self.sources
            ]
            return *results, (aux, statistics)

        return loss


def _on_this_mesh(value: Any) -> Any:
    """A value from inside a loss with `explicit_sharding` is typed for the Explicit mesh."""
    mesh = jax.typeof(value).sharding.mesh
    is_here = mesh.empty or mesh == jax.sharding.get_abstract_mesh()
    return value if is_here else jax.reshard(value, jax.P())


def _follow(caller: str, jaxpr: Any, origins: Origins, output: int, turns: Sequence[Turn]) -> Any:
    var = jaxpr.outvars[output]
    for name, position in turns:
        eqn = origins.of(origins.unplaced(var))
        if eqn is None or eqn.primitive.name != name:
            raise ValueError(
                f"{caller}: an output is computed by other code at this batch size than at others, "
                "so its parts cannot be combined. Return the sums or means that it is made from."
            )
        var = eqn.invars[position]
    return var


def _run(jaxpr: Any, inputs: Sequence[Any]) -> list[Any]:
    """In float32 at least, since the whole batch's sums may not fit a part's dtype."""
    jaxpr, consts = getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())
    known = dict(zip(getattr(jaxpr, "constvars", ()), consts, strict=True))
    known |= zip(jaxpr.invars, inputs, strict=True)

    def read(var: Any) -> Any:
        value = var.val if hasattr(var, "val") else known[var]
        return widen(value) if is_trainable(var.aval) else jnp.asarray(value, var.aval.dtype)

    for eqn in jaxpr.eqns:
        known |= zip(eqn.outvars, _apply(eqn, list(map(read, eqn.invars))), strict=True)
    return list(map(read, jaxpr.outvars))


def _apply(eqn: Any, args: list[Any]) -> list[Any]:
    name, bodies = eqn.primitive.name, bodies_of(eqn)
    if name in _PLACING:
        return args
    if name == "cond":
        choices = zip(*(_run(body, args[1:]) for body in bodies), strict=True)
        return [jax.lax.select_n(args[0], *each) for each in choices]
    if name in _CALLS:
        return _run(bodies[0], args)
    changed = dict.fromkeys(eqn.params.keys() & {"sharding", "out_sharding"})
    if name == "convert_element_type" and is_trainable(eqn.outvars[0].aval):
        changed["new_dtype"] = wide_dtype(eqn.outvars[0].aval)
    return bind(eqn, args, **changed)
