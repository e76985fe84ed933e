"""Takes the weights out of a ModelProto. Each leaves a marker with a unique name, for `save` to refill."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto

from onnx2jax.core.dtypes import STRING, Array
from onnx2jax.reader.limits import check_nesting
from onnx2jax.reader.tensors import TensorReader
from onnx2jax.reader.wire import RawData

_MARKER = "onnx2jax.weight"
_PARAMETER = re.compile(r"\.(weight|bias|[wb]_\d+)$")  # as PyTorch and Paddle name theirs


@dataclass(frozen=True)
class Holder:
    """A graph or a function body."""

    nodes: Iterable[NodeProto]
    graph: GraphProto | None = None
    prefix: str = ""
    depth: int = 0
    defaults: Iterable[AttributeProto] = ()  # of a function's attributes

    @property
    def attributes(self) -> list[AttributeProto]:
        return [*(a for node in self.nodes for a in node.attribute), *self.defaults]


def holders(model: ModelProto) -> Iterator[Holder]:
    """All graphs and function bodies. Outer ones are first, so main weights keep their names."""
    queue = [Holder(model.graph.node, model.graph)]
    queue += [
        Holder(f.node, prefix=f"{text_of(f.name)}/", defaults=f.attribute_proto) for f in model.functions
    ]
    for holder in queue:
        check_nesting(holder.depth)
        yield holder
        for attribute in holder.attributes:
            for graph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                queue.append(Holder(graph.node, graph, holder.prefix, holder.depth + 1))


def dense_tensors(model: ModelProto) -> Iterator[TensorProto]:
    for holder in holders(model):
        values = (a.t for a in holder.attributes if a.HasField("t"))
        yield from (*(holder.graph.initializer if holder.graph else ()), *values)


def external_tensors(model: ModelProto) -> list[TensorProto]:
    return [tensor for tensor in dense_tensors(model) if tensor.data_location == TensorProto.EXTERNAL]


def marked_tensors(model: ModelProto) -> Iterator[tuple[str, TensorProto]]:
    for tensor in dense_tensors(model):
        if (name := marker_of(tensor)) is not None:
            yield name, tensor


def marker_of(tensor: TensorProto) -> str | None:
    entries = tensor.external_data
    return entries[0].value if len(entries) == 1 and entries[0].key == _MARKER else None


def mark(tensor: TensorProto, name: str) -> None:
    del tensor.external_data[:]
    tensor.external_data.add(key=_MARKER, value=name)


def detach_weights(model: ModelProto, reader: TensorReader, raw: RawData) -> dict[str, Array]:
    """Takes out every initializer, and every Constant that may be a weight, and returns them by name.

    Other tensors that have external data end up inline. The arrays take over the memory in `raw`.
    """
    arrays: dict[str, Array] = {}

    def detach(array: Array, tensor: TensorProto, name: str) -> None:
        unique = name if name not in arrays else f"{name}#{len(arrays)}"
        while unique in arrays:
            unique += "'"
        arrays[unique] = array
        for field in ("raw_data", "float_data", "int32_data", "int64_data", "uint64_data", "double_data"):
            tensor.ClearField(field)
        del tensor.string_data[:], tensor.dims[:]
        tensor.ClearField("data_location")
        tensor.dims.extend(array.shape)
        tensor.data_type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        mark(tensor, unique)

    for holder in holders(model):
        if graph := holder.graph:
            for tensor, value in _read_initializers(graph, reader, {} if holder.depth else raw):
                detach(value, tensor, holder.prefix + text_of(tensor.name))
            for sparse in graph.sparse_initializer:
                name = text_of(sparse.values.name)
                detach(reader.sparse(sparse), graph.initializer.add(name=name), holder.prefix + name)
            del graph.sparse_initializer[:]
        for node in holder.nodes:
            is_constant = node.op_type == "Constant" and node.domain in ("", "ai.onnx") and node.output
            for attribute in node.attribute:
                array = _weight_in(node, attribute, reader) if is_constant else None
                if array is not None:
                    attribute.CopyFrom(AttributeProto(name="value", type=AttributeProto.TENSOR))
                    detach(array, attribute.t, holder.prefix + text_of(node.output[0]))
                else:
                    _make_inline(attribute, reader)
        for attribute in holder.defaults:
            _make_inline(attribute, reader)
    return arrays


def _read_initializers(
    graph: GraphProto, reader: TensorReader, raw: RawData
) -> list[tuple[TensorProto, Array]]:
    """Reads the initializers, and removes from `graph` any that repeats another in name and value."""
    arrays, repeats, latest = [], [], dict[str, Array]()
    for index, tensor in enumerate(graph.initializer):
        array = reader.dense(tensor, raw.pop(index, None))
        if tensor.name in latest and _is_same(latest[tensor.name], array):
            repeats.append(index)
        else:
            latest[tensor.name] = array
            arrays.append(array)
    for index in reversed(repeats):
        del graph.initializer[index]
    return list(zip(graph.initializer, arrays, strict=True))


def _is_same(a: Array, b: Array) -> bool:
    """Whether two arrays have the same bits, so that NaN is the same as NaN."""
    if (a.dtype, a.shape) != (b.dtype, b.shape):
        return False
    return np.array_equal(a, b) if a.dtype == STRING else a.tobytes() == b.tobytes()


def _make_inline(attribute: AttributeProto, reader: TensorReader) -> None:
    """Puts an attribute's external data inline. That also removes any marker that came with the file."""
    if attribute.HasField("t") and attribute.t.external_data:
        attribute.t.CopyFrom(onnx.numpy_helper.from_array(reader.dense(attribute.t)))


def _weight_in(node: NodeProto, attribute: AttributeProto, reader: TensorReader) -> Array | None:
    """A Constant's value, if it has several elements or a parameter's name."""
    is_dense = attribute.name == "value" and attribute.HasField("t")
    if is_dense and (_has_several(attribute.t.dims) or _PARAMETER.search(text_of(node.output[0]))):
        return reader.dense(attribute.t)
    if attribute.name == "sparse_value" and _has_several(attribute.sparse_tensor.dims):
        return reader.sparse(attribute.sparse_tensor)
    if attribute.name == "value_floats" and len(attribute.floats) > 1:
        return np.array(attribute.floats, np.float32)
    return None


def _has_several(dims: Sequence[int]) -> bool:
    return min(dims, default=0) > 0 and max(dims) > 1


def text_of(name: str | bytes) -> str:
    """Decodes a string of the file. Protobuf hands over one that is not UTF-8 as bytes."""
    return name if isinstance(name, str) else name.decode(errors="backslashreplace")
