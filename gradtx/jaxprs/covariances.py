"""The covariances of each matrix's inputs and of its outputs' gradients, taken as gradients.

Each side of a matrix gets a *probe*: an array of zeros with the shape of that side's covariances.
Where the matrix meets the data, `y = x @ w`, the probes are tied to `y` by an identity function
whose backward pass gives them `xᵀx` and `δᵀδ` as their cotangents:

    covariances = jax.grad(lambda probes: run_with_probes(graph, arrays, probes, ...))(zeros)

So no activation is kept longer than the backward pass keeps it, and all that sums a gradient over
scans, microbatches and devices sums the covariances too. Rows whose `δ` is 0, as padding's is, are
left out. A lookup counts as a product with one-hot rows. A side whose order the trace does not show
keeps a covariance of 0.
"""

import collections
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.base.dtypes import wide_dtype
from gradtx.jaxprs.graph import Graph, Node, Scan, Value, ancestors
from gradtx.jaxprs.interpreter import Key, Stage, Step, bind, context_of, whole_step
from gradtx.jaxprs.marking import per_example
from gradtx.jaxprs.uses import Product, products_in
from gradtx.jaxprs.views import Dimension
from gradtx.tree.matrices import Matrices, Side
from gradtx.tree.shards import with_auto_axes

# For one leaf: an array for its inputs, and then one for the outputs of each fused part. Each has
# the leaf's layers and experts, then an axis over the side's blocks, and then two for a block.
type Covariances = list[jax.Array]


class _Site(NamedTuple):
    """One side of a matrix at one product.

    Attributes:
        is_data: Whether the product sums over this side, so that the data lies along it.
        order: The positions of the side's elements in a row of the data or of the cotangent.
        sides: The side's blocks, in each fused part.
        probes: Those of the parts, with an axis for each scan over layers and one for the experts.
    """

    product: Product
    is_data: bool
    order: np.ndarray
    sides: Sequence[Side]
    probes: dict[Key, jax.Array]


def zero_covariances(matrices: Matrices, dtype: Any) -> Covariances:
    stack, sides = matrices.grids[0][:-2], (matrices.rows, *matrices.columns)
    return [jnp.zeros((*stack, side.blocks, side.length, side.length), dtype) for side in sides]


def run_with_probes(
    graph: Graph,
    arrays: Sequence[jax.Array],
    probes: Mapping[int, Covariances],
    matrices: Mapping[int, Matrices],
    batch: Iterable[int],
) -> list[jax.Array]:
    """The graph's outputs. The keys and `batch` are positions among its inputs."""
    sites = collections.defaultdict(list)
    given: dict[Key, Any] = {(x, None): y for x, y in zip(graph.inputs, arrays, strict=True)}
    products = products_in(graph, probes, batch)
    # A tied embedding is measured as the head, since counts and gradients have no common scale.
    multiplied = {each.view.leaf for each in products if each.node.name != "gather"}
    for product in products:
        if product.node.name == "gather" and product.view.leaf in multiplied:
            continue
        for site in _sites(product, matrices[product.view.leaf], probes[product.view.leaf]):
            sites[product.node].append(site)
            given |= site.probes

    def resolve(key: Key) -> Step | None:
        step = whole_step(key[0])
        if not (step and step.node and step.node in sites):
            return step
        own = sites[step.node]
        needs = [*step.needs, *(key for site in own for key in site.probes)]
        return step._replace(needs=needs, run=lambda _, args: _probed(own, args))

    # The step itself prints and logs, so effects run here only if a result may depend on them.
    has_read = any(x.node in graph.effects for x in ancestors(graph.outputs))
    effects = filter(None, map(whole_step, graph.effects if has_read else ()))
    return Stage(graph.body, [(x, None) for x in graph.outputs], resolve, effects)(given, bind)


def _positions(
    dimensions: Sequence[Dimension], axes: Sequence[int], shape: Sequence[int]
) -> np.ndarray | None:
    """Each element's flat position along these axes of the leaf, or None if that is not known."""
    strides = {a: math.prod(shape[b] for b in axes[n + 1 :]) for n, a in enumerate(axes)}
    positions = np.zeros((), int)
    for axis, size, step in itertools.chain(*dimensions):
        if size > 1 and not (step and axis in strides):
            return None
        steps = np.arange(size)[:: -1 if step < 0 else 1] * abs(step)
        positions = np.add.outer(positions, steps * strides.get(axis or 0, 0))
    return positions.reshape([math.prod(x.size for x in own) for own in dimensions])


def _sites(product: Product, matrices: Matrices, probes: Covariances) -> Iterator[_Site]:
    view, weight, shape = product.view, product.weight, matrices.shape
    experts = tuple(x for index in weight.batched for x in view.dimensions[index])
    layers = _positions([*(own for own, _ in view.picks), experts], matrices.axes.stack, shape)
    picks = [pick for _, pick in view.picks]
    scans = tuple(pick for pick in picks if isinstance(pick, Scan))
    if layers is None or None in picks or not set(scans) <= set(product.node.blocks):
        return
    layers = layers[tuple(pick if isinstance(pick, int) else slice(None) for pick in picks)]
    free = [index for index in weight.places.values() if index not in weight.batched]
    sides = (
        (matrices.axes.inputs, [matrices.rows], probes[:1]),
        (matrices.axes.outputs, matrices.columns, probes[1:]),
    )
    for (axes, parts, own), is_data in itertools.product(sides, (True, False)):
        dimensions = [view.dimensions[index] for index in (weight.summed if is_data else free)]
        positions = _positions(dimensions, axes, shape)
        if positions is not None and positions.size == math.prod(shape[a] for a in axes) > 1:
            # Inside these scans, the interpreter slices an array that it is given.
            stacked: dict[Key, jax.Array] = {
                (Value(jax.typeof(x), scans), None): _taken(x.reshape(-1, *x.shape[-3:]), layers, 0)
                for x in own
            }
            yield _Site(product, is_data, np.argsort(positions, None), parts, stacked)


def _taken(x: jax.Array, indices: np.ndarray, axis: int) -> jax.Array:
    """`jnp.take`, as a reshape where that is all it does."""
    if np.array_equal(indices.ravel(), np.arange(x.shape[axis])):
        return x.reshape(*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    return jnp.take(x, indices, axis)


def _probed(sites: Sequence[_Site], args: list[jax.Array]) -> list[jax.Array]:
    node = sites[0].product.node
    operands, probes = args[: len(node.inputs)], args[len(node.inputs) :]
    # The weight is left out, or the backward pass would have to keep it gathered.
    data = operands[node.inputs.index(sites[0].product.data.value)], *operands[2:]
    types = list(map(jax.typeof, probes))

    def backward(data: Any, cotangent: jax.Array) -> Any:
        def covariances(data: Any, cotangent: jax.Array) -> list[jax.Array]:
            found = (x for site in sites for x in _covariances(site, cotangent, *data))
            return [x.astype(like.dtype) for x, like in zip(found, types, strict=True)]

        mesh, specs = jax.typeof(cotangent).sharding.mesh, [x.sharding.spec for x in types]
        run = with_auto_axes(covariances, mesh, specs) if mesh.explicit_axes else covariances
        return cotangent, None, run(data, cotangent)

    tie = jax.custom_vjp(lambda result, data, probes: result)
    tie.defvjp(lambda result, data, probes: (result, data), backward)
    (result,) = bind(node, operands)
    with context_of(node):
        return [per_example(tie)(result, data, probes)]  # a covariance is a sum over the rows


def _covariances(
    site: _Site, cotangent: jax.Array, data: jax.Array, *groups: jax.Array
) -> Iterator[jax.Array]:
    """For each part, an array of (experts, blocks, length, length)."""
    x, delta = _rows(site.product, data, cotangent)
    is_used = (delta != 0).any(-1, keepdims=True)
    is_diagonal = site.is_data and site.product.node.name == "gather"
    if is_diagonal:  # that of one-hot rows, which holds the tokens' counts
        x = jnp.zeros(len(site.order)).at[x.ravel()].add(is_used.ravel().astype(float))[None, None]
    elif site.is_data:
        x = jnp.where(jnp.repeat(is_used, x.shape[1] // delta.shape[1], 1), x, 0)
    rows = _taken(x if site.is_data else delta, site.order, 2)
    ends = list(itertools.accumulate(side.size for side in site.sides))
    for side, part in zip(site.sides, jnp.split(rows, ends[:-1], 2), strict=True):
        blocks, dtype = side.cut(part, 2), wide_dtype(part)
        if is_diagonal:
            yield blocks[:, 0, :, :, None] * jnp.eye(side.length, dtype=dtype)[None, None]
        elif groups:
            each = jax.lax.map(functools.partial(_by_group, groups[0]), blocks[0].swapaxes(0, 1))
            yield each.swapaxes(0, 1)
        else:
            yield jnp.einsum("etbi,etbj->ebij", blocks, blocks, preferred_element_type=dtype)


def _by_group(sizes: jax.Array, rows: jax.Array) -> jax.Array:
    numbers = jax.lax.RaggedDotDimensionNumbers((((0,), (0,)), ((), ())), [0], [])
    return jax.lax.ragged_dot_general(
        rows, rows, sizes, numbers, preferred_element_type=wide_dtype(rows)
    )


def _rows(product: Product, data: jax.Array, cotangent: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The data and the cotangent as (experts, tokens, features), with their tokens in one order."""
    weight, places = product.weight, product.weight.places
    free = [place for place, index in places.items() if index not in weight.batched]
    delta = _matrix(cotangent, [place for place in places if place not in free], free)
    if product.node.name == "gather":
        indexed = product.node.eqn.params["dimension_numbers"].start_index_map
        return data[..., indexed.index(weight.summed[0])].reshape(1, -1, 1), delta
    if product.node.name != "conv_general_dilated":
        return _matrix(data, product.data.batched, product.data.summed), delta
    patches = _matrix(_patches(product.node, data), [], free)
    # The groups of a grouped convolution share one covariance, as more tokens.
    inputs = math.prod(weight.value.shape[index] for index in weight.summed)
    return patches.reshape(1, -1, inputs), delta


def _matrix(x: jax.Array, first: Sequence[int], last: Sequence[int]) -> jax.Array:
    between = [index for index in range(x.ndim) if index not in (*first, *last)]
    sizes = (math.prod(x.shape[index] for index in own) for own in (first, between, last))
    return x.transpose(*first, *between, *last).reshape(*sizes)


def _patches(node: Node, images: jax.Array) -> jax.Array:
    """Laid out as the convolution's result, with channels and then the window as the features."""
    params, numbers = node.eqn.params, node.eqn.params["dimension_numbers"]
    window = [node.inputs[1].shape[index] for index in numbers.rhs_spec[2:]]
    names = ("window_strides", "padding", "lhs_dilation", "rhs_dilation", "dimension_numbers")
    return jax.lax.conv_general_dilated_patches(images, window, **{x: params[x] for x in names})
