"""A model's own functions, checked for recursion and size before any is inlined."""

from collections import Counter
from collections.abc import Iterable
from typing import TypeAlias

from onnx import AttributeProto, FunctionProto, ModelProto, NodeProto

from onnx2jax.core import InvalidModelError
from onnx2jax.reader.limits import BYTES_PER_NODE, check_nesting, check_node_count
from onnx2jax.reader.schemas import domain_of

FunctionKey: TypeAlias = tuple[str, str, str]
# Under None, a number of nodes. Under the name of a function's attribute, how often that is repeated.
_Size: TypeAlias = Counter[str | None]


def function_key(node: NodeProto) -> FunctionKey:
    return domain_of(node.domain), node.op_type, node.overload


def functions_to_inline(model: ModelProto, opaque: set[tuple[str, str]]) -> dict[FunctionKey, FunctionProto]:
    keyed = {(domain_of(f.domain), f.name, f.overload): f for f in model.functions}
    functions = {key: function for key, function in keyed.items() if key[:2] not in opaque}
    sizes: dict[FunctionKey, _Size] = {}

    def of_nodes(nodes: Iterable[NodeProto], calls: tuple[FunctionKey, ...], depth: int) -> _Size:
        check_nesting(depth)
        total: _Size = Counter()
        for node in nodes:
            total[None] += (
                1 + sum(len(name) + 1 for name in (node.name, *node.input, *node.output)) // BYTES_PER_NODE
            )
            if (key := function_key(node)) in functions:
                total.update(of_call(key, node, calls, depth))
            else:
                for attribute in node.attribute:
                    total.update(of_attribute(attribute, calls, depth))
        return total

    def of_call(key: FunctionKey, node: NodeProto, calls: tuple[FunctionKey, ...], depth: int) -> _Size:
        if key in calls:
            raise InvalidModelError(f"function {key[1]} calls itself, which ONNX does not allow")
        if key not in sizes:
            sizes[key] = of_nodes(functions[key].node, (*calls, key), depth + 1)
            for default in functions[key].attribute_proto:  # counted even where a call overrides it
                size = of_attribute(default, (*calls, key), depth)
                sizes[key][None] += sizes[key][default.name] * size[None]
        total: _Size = Counter({None: sizes[key][None]})
        for attribute in node.attribute:
            for what, count in of_attribute(attribute, calls, depth).items():
                total[what] += count * sizes[key][attribute.name]
        return total

    def of_attribute(attribute: AttributeProto, calls: tuple[FunctionKey, ...], depth: int) -> _Size:
        if attribute.ref_attr_name:
            return Counter([attribute.ref_attr_name])
        if attribute.HasField("g"):
            size = of_nodes(attribute.g.node, calls, depth + 1)
            size[None] += len(attribute.g.input) + len(attribute.g.initializer) + len(attribute.g.output)
            return size
        return Counter({None: attribute.ByteSize() // BYTES_PER_NODE})

    # What the main graph spells out is no larger than the file, so each such node counts as one.
    expanding = [
        node
        for node in (model.graph.node if functions else ())
        if function_key(node) in functions or any(a.HasField("g") for a in node.attribute)
    ]
    check_node_count(len(model.graph.node) + of_nodes(expanding, (), 0)[None])
    return functions
