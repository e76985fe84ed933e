"""Splits off the work on weights alone, such as transposing a kernel, so that it runs only once."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import jax
import numpy as np

from onnx2jax import core
from onnx2jax.core import Graph, Node, Value, dtypes
from onnx2jax.core.kernels.ops import ToPanels, ToWinograd
from onnx2jax.lowering import Context, evaluate
from onnx2jax.runtime.inputs import Tensor, on_device

_MAX_GROWTH = 16  # unpacking or transforming a weight enlarges it by less; spreading it over a batch, by more
_MAX_FREE_SLICE = 4096
_SMALL = 2**18  # for up to so many elements, XLA would take longer to compile than NumPy takes to compute
_MANY_LAYERS = 8  # so many that are prepared alike share a program, which saves compiling and scratch memory
_QUICK_IN_NUMPY = (
    core.Weight | core.Reshape | core.Transpose | core.Slice | core.Pad | core.Concat | core.StackLayers
    | core.Broadcast | core.Convert | core.Dot | core.Words | ToPanels | ToWinograd
)  # fmt: skip


class Preparation:
    """Some expressions of weights and constants, by key, and the means to compute them."""

    def __init__(self, values: Mapping[str, Value], context: Context) -> None:
        self.values, self.context = values, context
        self.weights = {key: Graph((), (x,)).weights for key, x in values.items()}
        made = (x for x in values.values() if x.inputs)
        self.largest = max((int(x.size) * x.dtype.itemsize for x in made), default=0)  # bytes

        def prepare_weights(wanted: tuple[str, ...], weights: Mapping[str, Tensor]) -> list[jax.Array]:
            return evaluate(Graph((), tuple(values[key] for key in wanted)), context, (), weights)

        self._compiled = jax.jit(prepare_weights, static_argnums=0)
        self._recipes: dict[str, Callable[..., list[jax.Array]]] = {}

    def in_numpy(self, wanted: Sequence[str], weight: Callable[[str], Tensor]) -> dict[str, jax.Array]:
        """Computes, with no compilation, those values on the CPU that are small or only move elements."""
        values = {key: x for key in wanted if self._suits_numpy(x := self.values[key])}
        nodes = core.ancestors(values.values())
        stored = {n.outputs[0]: weight(n.op.name) for n in nodes if isinstance(n.op, core.Weight)}
        if not all(map(_is_on_host, stored.values())):
            return {}
        given = {y: np.asarray(array, y.dtype) for y, array in stored.items()}
        found = core.evaluate_in_numpy(values.values(), given, lambda _: True)
        return {key: on_device(found[x]) for key, x in values.items() if x in found}

    def _suits_numpy(self, x: Value) -> bool:
        nodes = core.ancestors([x])
        is_cheap = all(isinstance(n.op, _QUICK_IN_NUMPY) or n.outputs[0].size <= _SMALL for n in nodes)
        types = {y.dtype for node in nodes for y in node.outputs}
        return is_cheap and all(y.kind in "biuf" and self.context.dtype(y) == y for y in types)

    def in_xla(
        self, wanted: Sequence[str], weight: Callable[[str], Tensor]
    ) -> Iterator[dict[str, jax.Array]]:
        """Computes values a few at a time, so that the caller can let go of their weights in between."""
        nodes = core.ancestors(self.values[key] for key in wanted)
        is_wide = any(self.context.is_wide(y) for node in nodes for y in node.outputs)
        recipes, rest = {key: _recipe(self.values[key]) for key in wanted}, list[str]()
        repeats = Counter(recipe.digest for recipe in recipes.values())
        for key, recipe in recipes.items():
            if repeats[recipe.digest] < _MANY_LAYERS:
                rest.append(key)
                continue
            run = self._recipes.setdefault(recipe.digest, jax.jit(partial(evaluate, recipe, self.context)))
            with jax.enable_x64(is_wide):
                (result,) = run(list(map(weight, self.weights[key])))
            yield {key: result}
        if rest:
            with jax.enable_x64(is_wide):
                names = {name for key in rest for name in self.weights[key]}
                results = self._compiled(tuple(rest), {name: weight(name) for name in names})
            yield dict(zip(rest, results, strict=True))


def to_prepare(graph: Graph) -> dict[Value, str]:
    """The largest expressions of weights and constants that a graph uses, with their keys.

    A graph may spell one several times.
    """
    keys = expression_keys(graph)
    return {x: keys[x] for x in _worth_keeping(graph, keys)}


def _recipe(x: Value) -> Graph:
    """The expression with its weights for inputs, so that it is the same for all layers of one shape."""
    sources = (node.outputs[0] for node in core.ancestors([x]) if isinstance(node.op, core.Weight))
    return Graph(tuple(sources), (x,))


def expression_keys(graph: Graph) -> dict[Value, str]:
    """For each value that depends on weights and constants alone, a key that equal expressions share."""
    keys: dict[Value, str] = {}
    for node in graph.nodes:
        if isinstance(node.op, core.WithGradient) and node.inputs[0] in keys:
            keys[node.outputs[0]] = keys[node.inputs[0]]
        elif all(x in keys for x in node.inputs) and _can_prepare(node):
            for i, y in enumerate(node.outputs):
                text = repr((node.op, i, [keys[x] for x in node.inputs]))
                keys[y] = hashlib.blake2b(text.encode(), digest_size=12).hexdigest()
    return keys


def _can_prepare(node: Node) -> bool:
    if isinstance(node.op, core.Custom) or any(map(core.holds_dims, node.outputs)):
        return False
    sizes = jax.tree.leaves([list(vars(node.op).values()), [y.shape for y in node.outputs]])
    return not any(isinstance(size, core.Dim | Graph) for size in sizes)


def _worth_keeping(graph: Graph, known: Mapping[Value, str]) -> list[Value]:
    beneath: dict[Value, int] = {}  # the elements of the largest weight or constant that a value is made from
    for x in known:
        own = 0 if isinstance(x.op, core.Iota) else int(x.size)
        parts = [beneath[y] for y in dict.fromkeys(x.inputs)]
        beneath[x] = (
            sum(parts) if isinstance(x.op, core.Concat | core.StackLayers) else max(parts, default=own)
        )
    wanted = {x for x in known for user in graph.users.get(x, ()) if not user or user.outputs[0] not in known}
    kept = []
    for x in filter(wanted.__contains__, reversed(beneath)):  # what is not kept wants its operands instead
        if _is_free(x) or x.size > _MAX_GROWTH * beneath[x]:
            wanted.update(x.inputs)
        elif beneath[x] > core.MAX_FOLDED_SIZE or Graph((), (x,)).weights:
            kept.append(x)
    return kept[::-1]


def _is_free(x: Value) -> bool:
    """Whether it costs nothing inside the program, where XLA merges it into its user."""
    match x:
        case Value(core.Slice()):
            return x.size <= _MAX_FREE_SLICE
        case Value(core.Convert(), (source,)):  # a 16-bit weight stays one, unless the file casts it
            return source.dtype in dtypes.HALF_FLOATS and source.op != core.Unary("rounded")
        case Value(core.Broadcast() | core.Reshape() | core.Barrier() | core.Unary("stop_gradient")):
            return True
    return False


def _is_on_host(array: Tensor) -> bool:
    """Whether NumPy may prepare from it. What is prepared from a committed array stays on its device."""
    return isinstance(array, np.ndarray) or (
        not array.committed and all(d.platform == "cpu" for d in array.devices())
    )
