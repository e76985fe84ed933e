"""Reads a model file with each large weight going straight into memory that JAX can adopt.

Protobuf's parser would hold the file, its message and the arrays at once. So this walks the wire format as
far as the raw data of the main graph's initializers, and leaves everything else to that parser.
"""

import os
from typing import BinaryIO, TypeAlias

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto

from onnx2jax.core.dtypes import Array
from onnx2jax.core.memory import aligned_zeros

RawData: TypeAlias = dict[int, Array]  # the bytes of initializers, by their positions in the main graph

_VARINT, _SIZED, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}  # the wire types
_LARGE = 2**12  # bytes
_MAX_FIELDS, _MAX_TENSOR_FIELDS = 2**20, 256  # more are too slow to walk in Python


def read_apart(file: BinaryIO) -> tuple[ModelProto, RawData]:
    """The model without its large `raw_data`, and that data.

    It raises ValueError or protobuf's DecodeError for a file that it cannot walk.
    """
    rest, graphs = _split(file, range(file.seek(0, os.SEEK_END)), ModelProto.GRAPH_FIELD_NUMBER)
    model, raw = ModelProto.FromString(rest), RawData()
    for graph in graphs:
        rest, tensors = _split(file, graph, GraphProto.INITIALIZER_FIELD_NUMBER)
        model.graph.MergeFromString(rest)
        for tensor in tensors:
            if len(tensor) < _LARGE:
                rest, data = _read(file, tensor), list[range]()
            else:
                rest, data = _split(file, tensor, TensorProto.RAW_DATA_FIELD_NUMBER, _MAX_TENSOR_FIELDS)
            if data:
                raw[len(model.graph.initializer)] = _read_aligned(file, data[-1])
            model.graph.initializer.add().MergeFromString(rest)
    return model, raw


def _split(
    file: BinaryIO, message: range, number: int, limit: int = _MAX_FIELDS
) -> tuple[bytes, list[range]]:
    """A message without the fields that have this number, and where the contents of those lie."""
    others, found = list[range](), list[range]()
    start = kept = message.start
    for _ in range(limit):
        if start == message.stop:
            return b"".join(_read(file, span) for span in (*others, range(kept, start))), found
        file.seek(start)
        field, kind = divmod(_varint(file), 8)
        if kind not in (_VARINT, _SIZED, *_FIXED_SIZES):
            break
        size = _FIXED_SIZES.get(kind) or _varint(file)
        if (end := file.tell() + (0 if kind == _VARINT else size)) > message.stop:
            break
        if (field, kind) == (number, _SIZED):
            others.append(range(kept, start))
            found.append(range(end - size, kept := end))
        start = end
    raise ValueError("the message is damaged, or has too many fields")


def _varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        (byte,) = file.read(1)
        value |= (byte & 127) << shift
        if byte < 128:
            return value
    raise ValueError("a number is too long")


def _read(file: BinaryIO, span: range) -> bytes:
    file.seek(span.start)
    return file.read(len(span))


def _read_aligned(file: BinaryIO, span: range) -> Array:
    data = aligned_zeros((len(span),), np.dtype(np.uint8))
    file.seek(span.start)
    if file.readinto(data.data) != len(span):  # type: ignore[attr-defined]
        raise ValueError("the file has been cut short")
    return data
