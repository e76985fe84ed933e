"""Corrects two choices that XLA on CPU makes about what to keep in memory and what to compute again."""

from collections.abc import Sequence

from onnx2jax import core
from onnx2jax.core import Graph, Node, Value
from onnx2jax.rewrite.transform import Rule

_LARGE_BROADCAST = 2**18


def store_reduced(graph: Graph) -> Rule:
    """Keeps an elementwise result that is reduced and also used whole, as before a normalisation.

    XLA would compute it again for each user, and with it the sum of all residual layers before it.
    """

    def rule(node: Node, operands: Sequence[Value]) -> Value | None:
        if not isinstance(node.op, core.Elementwise) or not node.varies:
            return None
        kinds = {
            user is not None and isinstance(user.op, core.Reduce) for user in graph.users[node.outputs[0]]
        }
        return core.stored(core.apply(node.op, *operands)) if len(kinds) == 2 else None

    return rule


def repeat_broadcasts(graph: Graph) -> Rule:
    """Gives each user its own broadcast of, say, an attention mask. XLA would store a shared one in full.

    Each is of a barrier after the last one's, so that nothing merges them again.
    """
    sources: dict[Value, Value] = {}

    def own(old: Value, x: Value) -> Value:
        if not isinstance(x.op, core.Broadcast) or not x.node.varies or len(graph.users[old]) == 1:
            return x
        if not core.at_most(_LARGE_BROADCAST, x.size):
            return x
        sources[x] = core.stored(sources.get(x, x.node.inputs[0]))
        return core.apply(x.op, sources[x])

    def rule(node: Node, operands: Sequence[Value]) -> Value | None:
        if not isinstance(node.op, core.Elementwise):
            return None
        new = list(map(own, node.inputs, operands))
        return None if new == list(operands) else core.apply(node.op, *new)

    return rule
