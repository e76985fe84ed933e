"""Turns a model whose graph was changed back into a skeleton. The functions that were inlined stay so."""

from collections.abc import Mapping

import onnx
from onnx import GraphProto, ModelProto, ValueInfoProto

from onnx2jax.core import TensorType, UnsupportedError
from onnx2jax.core.dim import static
from onnx2jax.reader.building import Names
from onnx2jax.reader.functions import function_key
from onnx2jax.reader.graph import Declared, OnnxGraph, OnnxNode
from onnx2jax.reader.model import OnnxModel
from onnx2jax.reader.schemas import domain_of, means_the_same, type_proto
from onnx2jax.reader.skeleton import holders, mark

_FREE_INITIALIZERS = 4  # the IR version from which an initializer need not be an input


def written(model: OnnxModel, types: Mapping[str, TensorType]) -> ModelProto:
    """The model's proto, with a marker in place of each weight's data.

    `types` has the type of each weight. In a graph that was changed, all weights become initializers of the
    main graph.
    """
    original = ModelProto.FromString(model.skeleton)
    if not model.changes:
        return original
    proto = ModelProto()
    proto.CopyFrom(original)
    for part in ("graph", "functions", "training_info", "opset_import"):
        proto.ClearField(part)
    proto.ir_version = max(proto.ir_version, _FREE_INITIALIZERS)
    proto.graph.doc_string = original.graph.doc_string
    proto.graph.metadata_props.extend(original.graph.metadata_props)
    writer = _Writer(model, original.graph)
    writer.weights(proto.graph, types)
    writer.graph(proto.graph, model.graph, original.graph.name or "main")
    proto.opset_import.extend(onnx.helper.make_opsetid(*entry) for entry in writer.opsets.items())
    _add_called_functions(proto, original)
    return proto


class _Writer:
    def __init__(self, model: OnnxModel, original: GraphProto) -> None:
        self.opsets = dict(model.opsets)
        self._model, self._tensors, self._nodes = model, Names.of(model), Names()
        self._ends = {x.name: x for x in (*original.input, *original.output)}

    def weights(self, proto: GraphProto, types: Mapping[str, TensorType]) -> None:
        """Adds an initializer for each weight. Tensors that share a weight become copies of the first."""
        first: dict[str, str] = {}
        for name, weight in self._model.weights.items():
            if first.setdefault(weight, name) != name:
                proto.node.add(op_type="Identity", input=[first[weight]], output=[name])
                continue
            code = onnx.helper.np_dtype_to_tensor_dtype(types[weight].dtype)
            mark(proto.initializer.add(name=name, data_type=code, dims=static(types[weight].shape)), weight)

    def graph(self, proto: GraphProto, graph: OnnxGraph, name: str) -> None:
        proto.name = name
        proto.input.extend(map(self._value, graph.inputs))
        for node in graph.nodes:
            self._node(proto, node)
        for y in graph.outputs:
            proto.output.append(self._value(y))
            if graph is not self._model.graph and y.name in graph.captures:  # a subgraph must make its own
                proto.output[-1].name = copy = self._tensors.new(y.name)
                proto.node.add(op_type="Identity", input=[y.name], output=[copy])

    def _node(self, graph: GraphProto, node: OnnxNode) -> None:
        opset = self.opsets.setdefault(node.domain, node.opset)
        if node.operator != "Identity" and not means_the_same(node, opset):
            raise UnsupportedError(
                f"cannot save {node}: it is from a function, and the rest of the file has opset {opset}. "
                "Export the model again with one opset"
            )
        proto = graph.node.add(op_type=node.op_type, input=node.inputs, output=node.outputs)
        proto.name, proto.domain = self._nodes.new(node.name), node.domain
        proto.metadata_props.extend(node.notes)
        for attribute in node.attribute_protos:
            if isinstance(body := node.attributes.get(attribute.name), OnnxGraph):
                inner = proto.attribute.add(name=attribute.name, type=attribute.type).g
                self.graph(inner, body, attribute.g.name or attribute.name)
            else:
                proto.attribute.append(attribute)

    def _value(self, value: Declared) -> ValueInfoProto:
        if "map" in value.kinds and value.name in self._ends:  # only the file has the type of its keys
            return self._ends[value.name]
        if "map" in value.kinds or value.dtype is None:
            return ValueInfoProto(name=value.name)
        return onnx.helper.make_value_info(value.name, type_proto(value))


def _add_called_functions(proto: ModelProto, original: ModelProto) -> None:
    """Copies the functions that `custom_ops` kept from being inlined, and the functions that they call."""
    unused = {(domain_of(f.domain), f.name, f.overload): f for f in original.functions}
    while called := unused.keys() & {
        function_key(node) for holder in holders(proto) for node in holder.nodes
    }:
        proto.functions.extend(unused.pop(key) for key in sorted(called))
