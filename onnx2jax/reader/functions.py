"""A model's own functions, checked for recursion and size before any is inlined."""

from collections.abc import Iterable
from typing import TypeAlias

from onnx import FunctionProto, ModelProto, NodeProto

from onnx2jax.core import InvalidModelError
from onnx2jax.reader.limits import MAX_NESTING, MAX_NODES, check_limit
from onnx2jax.reader.schemas import domain_of

FunctionKey: TypeAlias = tuple[str, str, str]


def function_key(node: NodeProto) -> FunctionKey:
    return domain_of(node.domain), node.op_type, node.overload


def functions_to_inline(model: ModelProto, opaque: set[tuple[str, str]]) -> dict[FunctionKey, FunctionProto]:
    keyed = {(domain_of(f.domain), f.name, f.overload): f for f in model.functions}
    functions = {key: function for key, function in keyed.items() if key[:2] not in opaque}
    sizes: dict[FunctionKey, int] = {}

    def count(nodes: Iterable[NodeProto], calls: tuple[FunctionKey, ...]) -> int:
        check_limit("levels of nested subgraphs and functions", len(calls), MAX_NESTING)
        total = 0
        for node in nodes:
            key = function_key(node)
            if key in calls:
                raise InvalidModelError(f"function {key[1]} calls itself, which ONNX does not allow")
            if key in functions and key not in sizes:
                sizes[key] = count(functions[key].node, (*calls, key))
            total += 1 + sizes.get(key, 0) + sum(count(a.g.node, calls) for a in node.attribute if a.g.node)
        return total

    check_limit("nodes after inlining", count(model.graph.node, ()), MAX_NODES)
    return functions
