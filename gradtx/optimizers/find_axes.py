"""`find_axes`: what each leaf's axes mean, as the matrix optimizers see them."""

from collections.abc import Callable
from typing import Any

import jax

from gradtx.base import PyTree, checks
from gradtx.base.dtypes import is_array, is_trainable
from gradtx.base.tables import table_text
from gradtx.jaxprs.uses import roles_of
from gradtx.tree import Axes, AxesByGlob, AxisSpec, Choice, FlatTree, Keys
from gradtx.tree.axes import Role
from gradtx.tree.axis_spec import using_traced_roles


class FoundAxes(dict[str, Axes]):
    """Axes by path, which print as a table.

    Attributes:
        tokens: For each traced matrix, how many tokens or examples of the batch pass through it.
    """

    shapes: dict[str, tuple[int, ...]]
    tokens: dict[str, int]

    def __repr__(self) -> str:
        names = ["layers", "experts", "inputs", "outputs", "parts"]
        names = [name for name in names if any(getattr(axes, name) for axes in self.values())]
        lines = [["leaf", "shape", "kind", *names, *["tokens"] * bool(self.tokens)]]
        for path, axes in self.items():
            cells = [",".join(map(str, getattr(axes, name))) for name in names]
            cells += [str(self.tokens.get(path, ""))] * bool(self.tokens)
            lines.append([path, str(self.shapes[path]), axes.kind or "ambiguous", *cells])
        return table_text(lines, "<" * len(lines[0]))


def _roles(function: Callable[..., Any], params: PyTree, batch: PyTree) -> dict[Keys, Role]:
    """How `function(params, batch)` uses each leaf. Shapes will do for the arrays."""
    tree = FlatTree(params)
    # Leaves that are no arrays, such as an Equinox model's activations, stay outside the trace.
    arrays = {keys: leaf for keys, leaf in tree.arrays().items() if hasattr(leaf, "shape")}

    def call(leaves: list[Any], batch: PyTree) -> list[Any]:
        results = function(tree.replace(dict(zip(arrays, leaves, strict=True))), batch)
        return list(filter(is_array, jax.tree.leaves(results)))

    program = jax.make_jaxpr(call)(list(arrays.values()), batch)
    weights = [index for index, leaf in enumerate(arrays.values()) if is_trainable(leaf)]
    data = range(len(arrays), len(arrays) + len(jax.tree.leaves(batch)))
    paths = list(arrays)
    return {paths[index]: role for index, role in roles_of(program, weights, data).items()}


@checks.checked
def find_axes(
    params: PyTree,
    loss_fn: Callable[..., Any] | None = None,
    batch: PyTree = None,
    *,
    stacked: Choice = None,
    axes: AxesByGlob = None,
) -> FoundAxes:
    """What each leaf's axes mean, as a dict of `Axes` that prints as a table.

    With a loss and a batch, it reads that from how the loss uses each weight, whatever its name or
    layout. Pass the result as `axes` to any optimizer in a loop of your own. Without them it shows
    what Muon would assume. LARS and LAMB use only what they are told.

    Args:
        params: The parameters, or their shapes.
        loss_fn: `loss_fn(params, batch)`, or the model's forward pass. It is traced, and not run.
        batch: A batch, or its shapes.
        stacked: The leaves whose leading axis counts layers: short for `Axes(layers=0)`.
        axes: A dict from globs to `Axes`, which win over what is found. Where several globs match,
            the first to say a thing wins.

    Examples:
        >>> params = {"a": jnp.ones((100, 8)), "b": jnp.ones((32, 8)), "c": jnp.ones((32, 5))}
        >>> logits = lambda params, ids: jnp.tanh(params["a"][ids] @ params["b"].T) @ params["c"]
        >>> gradtx.find_axes(params, logits, jnp.zeros((4, 16), int))
        leaf  shape     kind       inputs  outputs  tokens
        a     (100, 8)  embedding  0       1        64
        b     (32, 8)   matrix     1       0        64
        c     (32, 5)   head       0       1        64
    """
    checks.require((loss_fn is None) == (batch is None), "pass both loss_fn and batch, or neither.")
    tree, roles = FlatTree(params), _roles(loss_fn, params, batch) if loss_fn else {}
    trained = [index for index, leaf in enumerate(tree.leaves) if is_trainable(leaf)]
    with using_traced_roles(roles):
        found = AxisSpec.of(stacked, axes).found(tree, trained)
    result = FoundAxes({tree.paths[index]: each for index, each in found.items()})
    result.shapes = dict(zip(tree.paths, tree.shapes, strict=True))
    result.tokens = {"/".join(keys): int(x.tokens) for keys, x in roles.items() if x.tokens}
    return result
