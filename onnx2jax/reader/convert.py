"""Turns protos into an OnnxGraph: names made unique, functions inlined, attributes decoded."""

from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto

from onnx2jax.core import Error, InvalidModelError
from onnx2jax.reader.codebooks import codebook
from onnx2jax.reader.functions import function_key, functions_to_inline
from onnx2jax.reader.graph import Declared, OnnxGraph, OnnxNode, declared, in_order, pruned
from onnx2jax.reader.limits import check_nesting, check_node_count
from onnx2jax.reader.schemas import NEWEST_OPSETS, check_node, check_opset, domain_of, opsets_of
from onnx2jax.reader.skeleton import marker_of, text_of
from onnx2jax.reader.tensors import TensorReader

_MAX_PATH = 500  # characters


@dataclass(frozen=True)
class _Scope:
    names: ChainMap[str, str]  # from the file's names to unique ones
    opsets: Mapping[str, int]
    arguments: "_Attributes"  # those of the function being inlined
    path: str = ""  # the function calls around here, to prefix node names
    depth: int = 0


_Attributes: TypeAlias = Mapping[str, tuple[AttributeProto, _Scope]]  # each with where it was written


class Converter:
    """Converts one model. The results are its `graph`, `weights`, `main_weights` and `opsets`."""

    def __init__(self, model: ModelProto, opaque: Iterable[tuple[str, str]] = ()) -> None:
        """Calls of the `opaque` functions are kept as nodes."""
        self.weights: dict[str, str] = {}  # from a tensor's name to its weight's
        self._functions = functions_to_inline(model, set(opaque))
        self._taken: set[str] = set()
        self._nodes = 0
        self._tensors = TensorReader()
        self.opsets = opsets_of(model.opset_import) or {"": 1}
        scope = _Scope(ChainMap(), self.opsets, {})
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
        check_nesting(outer.depth)
        scope = replace(outer, names=outer.names.new_child(), depth=outer.depth + 1)
        inputs = [declared(self._define(x.name, scope), x.type) for x in proto.input]
        defaults = {x.name for x in proto.input}
        for tensor in proto.initializer:
            name = scope.names[tensor.name] if tensor.name in defaults else self._define(tensor.name, scope)
            marker = marker_of(tensor)
            assert marker is not None
            self.weights[name] = marker
        if outer.depth:  # old files list a subgraph's weights among its inputs too
            inputs = [x for x in inputs if x.name not in self.weights]
        nodes = self._body(proto.node, scope)
        outputs = [declared(_look_up(y.name, scope, "an output of the graph"), y.type) for y in proto.output]
        graph = OnnxGraph(tuple(inputs), in_order(self._with_gradient_bodies(nodes)), tuple(outputs))
        return pruned(graph) if outer.depth else graph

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
        if self._functions and (function := self._functions.get(function_key(proto))):
            return self._inline(function, name, inputs, outputs, attributes, scope)
        if domain in NEWEST_OPSETS:
            attributes = {key: bound for key, bound in attributes.items() if not _is_note(key)}
        if op_type == "Constant" and not domain and len(attributes) == 1 and outputs and outputs[0]:
            ((value, _),) = attributes.values()
            if (marker := marker_of(value.t)) is not None:
                self.weights[outputs[0]] = marker
                return []
        if not domain and domain not in scope.opsets:
            raise InvalidModelError(f'node "{name}" ({op_type}) needs an opset of ai.onnx')
        # Another domain that the file does not import is taken at its newest, as in ONNX Runtime.
        check_opset(domain, opset := scope.opsets.get(domain, NEWEST_OPSETS.get(domain, 1)))
        protos = [attribute for attribute, _ in attributes.values()]
        values: dict[str, object] = {}
        number, notes = self._count(1), tuple(proto.metadata_props)
        node = OnnxNode(name, domain, op_type, opset, inputs, outputs, values, number, protos, notes)
        try:
            check_node(node)
            attributes.pop("consumed_inputs", None)  # a hint about memory, from before opset 6
            values.update((key, self._attribute(*bound)) for key, bound in attributes.items())
            if node.operator == "DequantizePacked":
                values["codebook"] = codebook(str(values.get("format")))
        except Error as error:
            raise type(error)(f"{node}: {error}") from None
        return [node]

    def _count(self, more: int) -> int:
        self._nodes += more
        check_node_count(self._nodes)
        return self._nodes

    def _with_gradient_bodies(self, nodes: list[OnnxNode]) -> list[OnnxNode]:
        """Gives each Gradient node the part of the graph that it differentiates, as its `function`."""
        gradients = {node for node in nodes if node.operator == "ai.onnx.preview.training.Gradient"}
        self._count(len(gradients) * len(nodes))
        return [_with_function(node, nodes) if node in gradients else node for node in nodes]

    def _inline(
        self,
        function: FunctionProto,
        name: str,
        inputs: Sequence[str],
        outputs: Sequence[str],
        attributes: _Attributes,
        caller: _Scope,
    ) -> list[OnnxNode]:
        check_nesting(caller.depth)
        if any(inputs[len(function.input) :]) or any(outputs[len(function.output) :]):
            raise InvalidModelError(f'node "{name}" has more inputs or outputs than function {function.name}')
        defaults = {a.name: (a, caller) for a in function.attribute_proto}
        if unknown := {key for key in attributes if not _is_note(key)} - {*defaults, *function.attribute}:
            raise InvalidModelError(
                f'node "{name}": function {function.name} has no attribute "{min(unknown)}"'
            )
        names = dict.fromkeys(function.input, "") | dict(zip(function.input, inputs, strict=False))
        opsets = {**caller.opsets, **opsets_of(function.opset_import)}
        scope = _Scope(
            ChainMap(names), opsets, {**defaults, **attributes}, f"{name[-_MAX_PATH:]}/", caller.depth + 1
        )
        nodes = self._body(function.node, scope)
        for inner, outer in zip(function.output, outputs, strict=False):
            if outer:
                source = _look_up(inner, scope, f"an output of function {function.name}")
                number, opset = self._count(1), NEWEST_OPSETS[""]
                nodes.append(OnnxNode(name, "", "Identity", opset, (source,), (outer,), {}, number, ()))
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


def _is_note(attribute: str) -> bool:
    """Whether an attribute has a name that ONNX leaves to tools, for their own remarks on a node."""
    return attribute.startswith("__")


def _look_up(name: str, scope: _Scope, role: str) -> str:
    try:
        return scope.names[name]
    except KeyError:
        raise InvalidModelError(
            f'"{text_of(name)}", {role}, is undefined: no input, weight or node makes it'
        ) from None


def _bound_attributes(node: NodeProto, scope: _Scope) -> dict[str, tuple[AttributeProto, _Scope]]:
    """A node's attributes, with references to its function's attributes resolved.

    A reference to one that the caller omits is left out.
    """
    bound = {}
    for attribute in node.attribute:
        if (name := text_of(attribute.name)) in bound:
            raise InvalidModelError(f'node "{node.name}" ({node.op_type}) has the attribute "{name}" twice')
        if not attribute.ref_attr_name:
            bound[name] = attribute, scope
        elif attribute.ref_attr_name in scope.arguments:
            argument, written_in = scope.arguments[attribute.ref_attr_name]
            renamed = AttributeProto()
            renamed.CopyFrom(argument)
            renamed.name = name
            bound[name] = renamed, replace(written_in, depth=scope.depth)
    return bound


def _with_function(node: OnnxNode, nodes: list[OnnxNode]) -> OnnxNode:
    xs, zs = (node.attributes.get(key, ()) for key in ("xs", "zs"))
    assert isinstance(xs, tuple) and isinstance(zs, tuple)
    others = in_order([other for other in nodes if other is not node])
    body = OnnxGraph(tuple(map(Declared, xs + zs)), others, (Declared(str(node.attributes["y"])),))
    return replace(node, attributes={**node.attributes, "function": pruned(body, xs + zs)})
