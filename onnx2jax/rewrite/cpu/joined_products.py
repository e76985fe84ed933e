"""Multiplies a few rows by several weights at once, such as a decode step's for queries, keys and values."""

from collections.abc import Sequence

from onnx2jax import core
from onnx2jax.core import Dot, Graph, Node, Value, dtypes
from onnx2jax.rewrite.cpu import costs
from onnx2jax.rewrite.cpu.few_rows import is_layer
from onnx2jax.rewrite.rules import Site
from onnx2jax.rewrite.target import Target

_FEW_ROWS = 32  # a short prompt then uses the copy of the weights that the steps use
_MIN_WEIGHT = 2**16  # a smaller weight may be an adapter, whose training would then copy all the others


def join_products(node: Node, site: Site) -> Value | None:
    """Replaces the products of the same few rows with one product by their concatenated weights.

    The cores then wait for each other only once, and also share a weight that is too small alone.
    """
    if not site.target.keeps_weights or (own := _weight_of(node)) is None:
        return None
    x = node.inputs[0]
    siblings = (user for user in site.users.get(x, ()) if user is not None)
    # In the order of their names, so that every program of a model prepares the same weight.
    found = sorted(filter(None, map(_weight_of, dict.fromkeys(siblings))), key=_names)
    if own not in found or not _pays(site.target, [int(weight.size) for weight, _ in found]):
        return None
    matrices = [core.moveaxis(weight, axis, 1) for weight, axis in found]
    if x not in site.memo:
        site.memo[x] = [core.dot(x, core.concat(matrices, 0), ([x.rank - 1], [1]))]
    return core.split(site.memo[x][0], [matrix.shape[0] for matrix in matrices], -1)[found.index(own)]


def _weight_of(node: Node) -> tuple[Value, int] | None:
    """The weight that the node multiplies a few rows by, and its summed axis. None for any other node."""
    match node:
        case Node(Dot((_, (axis,)), ((), ()), None) as op, (x, weight)) if is_layer(op, x, weight):
            is_few = 0 < x.size <= _FEW_ROWS * x.shape[-1]
            if is_few and weight.size >= _MIN_WEIGHT and x.dtype == dtypes.FLOAT32:
                return weight, axis
    return None


def _names(found: tuple[Value, int]) -> list[str]:
    return list(Graph((), found[:1]).weights)


def _pays(target: Target, sizes: Sequence[int]) -> bool:
    """Whether joining weights of these sizes saves a tenth of one row's time, to justify copying them."""

    def time(size: int) -> float:
        return min(costs.vector_product(target, size, parts) for parts in (1, 2))

    return time(sum(sizes)) < 0.9 * sum(map(time, sizes))
