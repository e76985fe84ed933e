"""A stage rewritten for one target, and split into work on weights alone and the rest."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import jax

from onnx2jax import core
from onnx2jax.core import Graph, Node, Value
from onnx2jax.lowering import Context, evaluate
from onnx2jax.runtime.cache import Cache
from onnx2jax.runtime.inputs import Tensor
from onnx2jax.runtime.small_weights import prepare_small

# Unpacking or transforming a weight enlarges it by less than this. Spreading it over a batch is not kept.
_MAX_GROWTH = 16
_MAX_FREE_SLICE = 4096


@dataclass(frozen=True)
class Prepared:
    """A value that depends on weights and constants alone. Equal expressions have equal keys."""

    value: Value
    key: str
    weights: frozenset[str]


def prepared_values(graph: Graph) -> list[Prepared]:
    """The largest such expressions that the rest of `graph` uses."""
    known: dict[Value, Prepared] = {}
    stored: dict[Value, int] = {}  # elements in the weights and constants beneath
    for node in graph.nodes:
        if _can_prepare(node) and all(x in known for x in node.inputs):
            beneath = max((stored[x] for x in node.inputs), default=int(node.outputs[0].size))
            own = [node.op.name] if isinstance(node.op, core.Weight) else []
            weights = frozenset(own).union(*(known[x].weights for x in node.inputs))
            for i, y in enumerate(node.outputs):
                text = repr((node.op, i, [known[x].key for x in node.inputs]))
                known[y] = Prepared(y, hashlib.blake2b(text.encode(), digest_size=12).hexdigest(), weights)
                stored[y] = 0 if isinstance(node.op, core.Iota) else beneath
    wanted, for_gradients = set[Value](), set[Value]()
    for x in known:
        for user in graph.users.get(x, ()):
            if user is None or user.outputs[0] not in known:
                (for_gradients if _only_gradients_read(user, x) else wanted).add(x)
    roots: list[Prepared] = []
    for value in reversed(known):  # only what is kept must be small: scales may be spread on the way to it
        if value not in wanted:
            if value not in for_gradients:
                continue
            if value.node.inputs:  # not worth a copy: a gradient rearranges its kernel on each call anyway
                for_gradients.update(value.node.inputs)
                continue
        if _is_free(value) or value.size > _MAX_GROWTH * stored[value]:
            wanted.update(value.node.inputs)
        elif known[value].weights or stored[value] > core.MAX_FOLDED_SIZE:
            roots.append(known[value])
    return roots[::-1]


def _only_gradients_read(user: Node | None, x: Value) -> bool:
    return user is not None and isinstance(user.op, core.Bilinear) and x is not user.inputs[0]


def _is_free(value: Value) -> bool:
    """Whether it costs nothing inside the program, where XLA merges it into its user."""
    if isinstance(value.op, core.Slice):
        return value.size <= _MAX_FREE_SLICE
    if isinstance(value.op, core.Unary):
        return value.op.name == "stop_gradient"
    return isinstance(value.op, core.Broadcast | core.Reshape | core.Barrier)


def _can_prepare(node: Node) -> bool:
    if isinstance(node.op, core.Custom) or any(map(core.holds_dims, node.outputs)):
        return False
    sizes = jax.tree.leaves([list(vars(node.op).values()), [y.shape for y in node.outputs]])
    return not any(isinstance(size, core.Dim | Graph) for size in sizes)


class Variant:
    def __init__(self, graph: Graph, context: Context) -> None:
        self.graph = graph
        self.context = context
        self.prepared = prepared_values(graph)
        self._preparers: Cache[tuple[str, ...], Callable[..., list[jax.Array]]] = Cache(4)

    @cached_property
    def compiled(self) -> Callable[..., list[jax.Array]]:
        """Takes the prepared weights, then the stage's inputs."""
        graph = Graph((*(p.value for p in self.prepared), *self.graph.inputs), self.graph.outputs)
        context = self.context

        def onnx_model(*arrays: Tensor) -> list[jax.Array]:
            return evaluate(graph, context, arrays)

        return jax.jit(onnx_model)

    def prepare(self, wanted: Sequence[Prepared], weights: Mapping[str, Tensor]) -> list[jax.Array]:
        found = prepare_small([p.value for p in wanted], weights, self.context)
        if rest := [p for p in wanted if p.value not in found]:
            found.update(zip((p.value for p in rest), self._prepare_compiled(rest, weights), strict=True))
        return [found[p.value] for p in wanted]

    def _prepare_compiled(self, wanted: Sequence[Prepared], weights: Mapping[str, Tensor]) -> list[jax.Array]:
        graph, context = Graph((), tuple(p.value for p in wanted)), self.context

        def prepare_weights(weights: Mapping[str, Tensor]) -> list[jax.Array]:
            return evaluate(graph, context, (), weights)

        function = self._preparers.add(tuple(p.key for p in wanted), jax.jit(prepare_weights))
        return function({name: weights[name] for p in wanted for name in p.weights})

    def run(
        self,
        context: Context,
        ready: Mapping[str, Tensor],
        weights: Mapping[str, Tensor],
        inputs: Sequence[Tensor],
    ) -> list[jax.Array]:
        """All of it in the current trace, but for the prepared weights that are `ready`."""
        given = [p for p in self.prepared if p.key in ready]
        graph = Graph((*(p.value for p in given), *self.graph.inputs), self.graph.outputs)
        return evaluate(graph, context, [*(ready[p.key] for p in given), *inputs], weights)
