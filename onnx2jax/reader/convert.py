"""Turns protos into an OnnxGraph: names made unique, functions inlined, attributes decoded."""

from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto

from onnx2jax.core import Error, InvalidModelError
from onnx2jax.reader.codebooks import codebook
from onnx2jax.reader.functions import function_key, functions_to_inline
from onnx2jax.reader.graph import Declared, OnnxGraph, OnnxNode, declared, in_order, pruned
from onnx2jax.reader.limits import MAX_NESTING, MAX_NODES, check_limit
from onnx2jax.reader.schemas import NEWEST_OPSETS, check_node, check_opset, domain_of, opsets_of
from onnx2jax.reader.skeleton import marker_of, text_of
from onnx2jax.reader.tensors import TensorReader


@dataclass(frozen=True)
class _Scope:
    names: ChainMap[str, str]  # from the file's names to unique ones
    opsets: Mapping[str, int]
    arguments: Mapping[
        str, tuple[AttributeProto, "_Scope"]
    ]  # a function's attributes, and where they were written
    path: str = ""  # the function calls around here, to prefix node names
    depth: int = 0


class Converter:
    def __init__(self, model: ModelProto, opaque: Iterable[tuple[str, str]] = ()) -> None:
        """Calls of the `opaque` functions are kept as nodes."""
        self.weights: dict[str, str] = {}  # from a tensor's name to its weight's
        self._functions = functions_to_inline(model, set(opaque))
        self._taken: set[str] = set()
        self._nodes = 0
        self._tensors = TensorReader(None)
        scope = _Scope(ChainMap(), opsets_of(model.opset_import) or {"": 1}, {})
        self.graph = self._graph(model.graph, scope)
        own = [
            *(tensor.name for tensor in model.graph.initializer),
            *(y for n in model.graph.node for y in n.output),
        ]
        self.main_weights = [name for name in own if name in self.weights]

    def _define(self, name: str, scope: _Scope) -> str:
        if name in scope.names.maps[0]:
            raise InvalidModelError(f'tensor "{text_of(name)}" is defined twice')
        unique = text_of(name)
        while unique in self._taken:
            unique += f"#{len(self._taken)}"
        self._taken.add(unique)
        scope.names[name] = unique
        return unique

    def _graph(self, proto: GraphProto, outer: _Scope) -> OnnxGraph:
        check_limit("levels of nested subgraphs and functions", outer.depth, MAX_NESTING)
        scope = replace(outer, names=outer.names.new_child(), depth=outer.depth + 1)
        inputs = [declared(self._define(x.name, scope), x.type) for x in proto.input]
        defaults = {x.name for x in proto.input}
        for tensor in proto.initializer:
            name = scope.names[tensor.name] if tensor.name in defaults else self._define(tensor.name, scope)
            self.weights[name] = self._marker(tensor)
        if outer.depth:  # old files list a subgraph's weights among its inputs too
            inputs = [x for x in inputs if x.name not in self.weights]
        nodes = self._body(proto.node, scope)
        outputs = [declared(_look_up(y.name, scope, "an output of the graph"), y.type) for y in proto.output]
        graph = OnnxGraph(tuple(inputs), in_order(_with_gradient_bodies(nodes)), tuple(outputs))
        return pruned(graph) if outer.depth else graph

    def _marker(self, tensor: onnx.TensorProto) -> str:
        if (marker := marker_of(tensor)) is None:
            raise InvalidModelError(f'cannot use the initializer "{tensor.name}" of a default attribute')
        return marker

    def _body(self, protos: Sequence[NodeProto], scope: _Scope) -> list[OnnxNode]:
        for name in (name for proto in protos for name in proto.output if name):
            self._define(name, scope)
        return [node for proto in protos for node in self._node(proto, scope)]

    def _node(self, proto: NodeProto, scope: _Scope) -> list[OnnxNode]:
        domain, op_type = domain_of(text_of(proto.domain)), text_of(proto.op_type)
        name = scope.path + text_of(proto.name or next(filter(None, proto.output), op_type))
        inputs = tuple(
            x and _look_up(x, scope, f'an input of node "{name}" ({op_type})') for x in proto.input
        )
        outputs = tuple(y and scope.names[y] for y in proto.output)
        attributes = _bound_attributes(proto, scope)
        if function := self._functions.get(function_key(proto)):
            return self._inline(function, name, inputs, outputs, attributes, scope)
        if op_type == "Constant" and not domain and len(attributes) == 1 and any(outputs):
            ((value, _),) = attributes.values()
            if (marker := marker_of(value.t)) is not None:
                self.weights[outputs[0]] = marker
                return []
        if domain in NEWEST_OPSETS and domain not in scope.opsets and domain != "com.microsoft":
            raise InvalidModelError(f'node "{name}" ({op_type}) needs an opset of {domain or "ai.onnx"}')
        check_opset(domain, opset := scope.opsets.get(domain, 1))
        protos = [attribute for attribute, _ in attributes.values()]
        node = self._numbered(OnnxNode(name, domain, op_type, opset, inputs, outputs, {}, 0, protos))
        try:
            check_node(node)
            attributes.pop("consumed_inputs", None)  # a hint about memory, from before opset 6
            values = {key: self._attribute(*bound) for key, bound in attributes.items()}
        except Error as error:
            raise type(error)(f"{node}: {error}") from None
        if node.operator == "DequantizePacked":
            values["codebook"] = codebook(str(values.get("format")))
        return [replace(node, attributes=values)]

    def _numbered(self, node: OnnxNode) -> OnnxNode:
        self._nodes += 1
        check_limit("nodes after inlining", self._nodes, MAX_NODES)
        return replace(node, number=self._nodes)

    def _inline(
        self,
        function: FunctionProto,
        name: str,
        inputs: Sequence[str],
        outputs: Sequence[str],
        attributes: Mapping[str, tuple[AttributeProto, _Scope]],
        caller: _Scope,
    ) -> list[OnnxNode]:
        check_limit("levels of nested subgraphs and functions", caller.depth, MAX_NESTING)
        if any(inputs[len(function.input) :]) or any(outputs[len(function.output) :]):
            raise InvalidModelError(f'node "{name}" has more inputs or outputs than function {function.name}')
        defaults = {a.name: (a, caller) for a in function.attribute_proto}
        if unknown := attributes.keys() - defaults.keys() - set(function.attribute):
            raise InvalidModelError(
                f'node "{name}": function {function.name} has no attribute "{min(unknown)}"'
            )
        names = dict.fromkeys(function.input, "") | dict(zip(function.input, inputs, strict=False))
        opsets = {**caller.opsets, **opsets_of(function.opset_import)}
        scope = _Scope(ChainMap(names), opsets, {**defaults, **attributes}, f"{name}/", caller.depth + 1)
        nodes = self._body(function.node, scope)
        for inner, outer in zip(function.output, outputs, strict=False):
            if outer:
                source = _look_up(inner, scope, f"an output of function {function.name}")
                copy = OnnxNode(name, "", "Identity", NEWEST_OPSETS[""], (source,), (outer,), {}, 0, ())
                nodes.append(self._numbered(copy))
        return nodes

    def _attribute(self, attribute: AttributeProto, scope: _Scope) -> object:
        match attribute.type:
            case AttributeProto.INT:
                return attribute.i
            case AttributeProto.FLOAT:
                return attribute.f
            case AttributeProto.STRING:
                return text_of(attribute.s)
            case AttributeProto.INTS:
                return tuple(attribute.ints)
            case AttributeProto.FLOATS:
                return tuple(attribute.floats)
            case AttributeProto.STRINGS:
                return tuple(map(text_of, attribute.strings))
            case AttributeProto.TENSOR:
                return self._tensors.dense(attribute.t)
            case AttributeProto.TENSORS:
                return tuple(map(self._tensors.dense, attribute.tensors))
            case AttributeProto.SPARSE_TENSOR:
                return self._tensors.sparse(attribute.sparse_tensor)
            case AttributeProto.GRAPH:
                return self._graph(attribute.g, scope)
            case AttributeProto.TYPE_PROTO:
                return declared("", attribute.tp).dtype
        raise InvalidModelError(f'attribute "{attribute.name}" has no type, or one that no operator takes')


def _look_up(name: str, scope: _Scope, role: str) -> str:
    if name not in scope.names:
        raise InvalidModelError(f'"{text_of(name)}", {role}, is undefined: no input, weight or node makes it')
    return scope.names[name]


def _bound_attributes(node: NodeProto, scope: _Scope) -> dict[str, tuple[AttributeProto, _Scope]]:
    """With references to a function's attributes resolved. One that the caller omits is left out."""
    bound = {}
    for attribute in node.attribute:
        name = text_of(attribute.name)
        if not attribute.ref_attr_name:
            bound[name] = attribute, scope
        elif attribute.ref_attr_name in scope.arguments:
            argument, written_in = scope.arguments[attribute.ref_attr_name]
            renamed = AttributeProto()
            renamed.CopyFrom(argument)
            renamed.name = name
            bound[name] = renamed, replace(written_in, depth=scope.depth)
    return bound


def _with_gradient_bodies(nodes: list[OnnxNode]) -> list[OnnxNode]:
    """Gradient names part of the graph around it. It gets that part as a subgraph, in `function`."""
    result = []
    for node in nodes:
        if node.operator == "ai.onnx.preview.training.Gradient":
            xs, zs = (node.attributes.get(key, ()) for key in ("xs", "zs"))
            assert isinstance(xs, tuple) and isinstance(zs, tuple)
            others = in_order([other for other in nodes if other is not node])
            body = OnnxGraph(tuple(map(Declared, xs + zs)), others, (Declared(str(node.attributes["y"])),))
            node = replace(node, attributes={**node.attributes, "function": pruned(body, xs + zs)})
        result.append(node)
    return result
