"""Splits off the work on weights alone, such as transposing a kernel, so that it runs only once."""

import hashlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import jax
import numpy as np

from onnx2jax import core
from onnx2jax.core import Graph, Node, Value, dtypes
from onnx2jax.lowering import Context, evaluate
from onnx2jax.runtime.inputs import Tensor

_MAX_GROWTH = 16  # unpacking or transforming a weight enlarges it by less; spreading it over a batch, by more
_MAX_FREE_SLICE = 4096
_SMALL = 2**18  # for up to so many elements, XLA would take longer to compile than NumPy takes to compute
_MANY_LAYERS = 8  # so many that are prepared alike share a program, which saves compiling and scratch memory


class Preparation:
    """The largest expressions of weights and constants that a graph uses, and the means to compute them.

    `values` has them by key. A graph may spell one several times, and `keys` has the key of each spelling.
    """

    def __init__(self, graph: Graph, context: Context) -> None:
        keys = expression_keys(graph)
        self.keys = {x: keys[x] for x in _worth_keeping(graph, keys)}
        self.values = values = {key: x for x, key in self.keys.items()}
        self.weights = {key: Graph((), (x,)).weights for key, x in values.items()}
        self.context = context

        def prepare_weights(wanted: tuple[str, ...], weights: Mapping[str, Tensor]) -> list[jax.Array]:
            return evaluate(Graph((), tuple(values[key] for key in wanted)), context, (), weights)

        self._compiled = jax.jit(prepare_weights, static_argnums=0)
        self._recipes: dict[str, Callable[..., list[jax.Array]]] = {}

    def compute(self, wanted: Sequence[str], weights: Mapping[str, Tensor]) -> dict[str, jax.Array]:
        """Computes some values. Whether NumPy or XLA does it never depends on earlier calls."""
        nodes = core.ancestors(self.values[key] for key in wanted)
        with jax.enable_x64(any(self.context.is_wide(y) for node in nodes for y in node.outputs)):
            return self._compute(wanted, weights)

    def _compute(self, wanted: Sequence[str], weights: Mapping[str, Tensor]) -> dict[str, jax.Array]:
        small = _in_numpy([self.values[key] for key in wanted], weights, self.context)
        found = {key: small[x] for key in wanted if (x := self.values[key]) in small}
        recipes = {key: _recipe(self.values[key]) for key in wanted if key not in found}
        repeats = Counter(recipe.digest for recipe in recipes.values())
        for key, recipe in recipes.items():
            if repeats[recipe.digest] >= _MANY_LAYERS:
                run = self._recipes.setdefault(
                    recipe.digest, jax.jit(partial(evaluate, recipe, self.context))
                )
                (found[key],) = run([weights[name] for name in self.weights[key]])
        if rest := tuple(key for key in wanted if key not in found):
            used = {name: weights[name] for key in rest for name in self.weights[key]}
            found.update(zip(rest, self._compiled(rest, used), strict=True))
        return found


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
        beneath[x] = max((beneath[y] for y in x.inputs), default=own)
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


def _in_numpy(
    wanted: Sequence[Value], weights: Mapping[str, Tensor], context: Context
) -> dict[Value, jax.Array]:
    """Computes those of `wanted` that NumPy can, from small weights on the CPU."""

    def is_small(y: Value) -> bool:
        return y.size <= _SMALL and y.dtype.kind in "biuf" and context.dtype(y.dtype) == y.dtype

    nodes = core.ancestors(wanted)
    stored = {n.outputs[0]: weights[n.op.name] for n in nodes if isinstance(n.op, core.Weight)}
    given = {y: np.asarray(x, y.dtype) for y, x in stored.items() if is_small(y) and _is_on_host(x)}
    arrays = core.evaluate_in_numpy(wanted, given, is_small)
    return {y: jax.device_put(np.array(arrays[y], order="C")) for y in wanted if y in arrays}


def _is_on_host(array: Tensor) -> bool:
    """Whether NumPy may prepare from it. What is prepared from a committed array stays on its device."""
    return isinstance(array, np.ndarray) or (
        not array.committed and all(d.platform == "cpu" for d in array.devices())
    )
