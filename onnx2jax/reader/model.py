"""The reader's entry point."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol

import onnx
from google.protobuf import message

from onnx2jax.core import UnsupportedError
from onnx2jax.core.dtypes import Array
from onnx2jax.reader.convert import Converter
from onnx2jax.reader.files import Source, parse_apart
from onnx2jax.reader.graph import OnnxGraph
from onnx2jax.reader.skeleton import detach_weights, text_of
from onnx2jax.reader.tensors import TensorReader


class Change(Protocol):
    """A change to a model's graph. It is a frozen dataclass, whose text says all that it does."""

    def __call__(self, model: "OnnxModel") -> "OnnxModel": ...


@dataclass(frozen=True, eq=False)
class OnnxModel:
    """A model apart from its weights."""

    skeleton: bytes  # the file, with a marker in place of each weight
    graph: OnnxGraph
    weights: Mapping[str, str]  # from tensor names to weight names; calls of one function share weights
    main_weights: tuple[str, ...]  # the tensors among those that are not in a subgraph
    metadata: Mapping[str, str]
    opsets: Mapping[str, int] = field(default_factory=dict)
    changes: tuple[Change, ...] = ()  # what has been done to the skeleton's graph, in order

    def changed(self, change: Change) -> "OnnxModel":
        return replace(change(self), changes=(*self.changes, change))

    @staticmethod
    def from_skeleton(skeleton: bytes, opaque: Iterable[tuple[str, str]]) -> "OnnxModel":
        proto = onnx.ModelProto.FromString(skeleton)
        converter = Converter(proto, opaque)
        metadata = {text_of(entry.key): text_of(entry.value) for entry in proto.metadata_props}
        return OnnxModel(
            skeleton,
            converter.graph,
            converter.weights,
            tuple(converter.main_weights),
            metadata,
            converter.opsets,
        )


def read_model(source: Source, opaque: Iterable[tuple[str, str]] = ()) -> tuple[OnnxModel, dict[str, Array]]:
    """The model and its weights. Calls of the functions named in `opaque` are not inlined."""
    proto, folders, raw = parse_apart(source)
    arrays = detach_weights(proto, TensorReader(folders), raw)
    try:
        # Protobuf frees nothing of a message until all of it goes, so the graph is made from a copy.
        skeleton = proto.SerializeToString(deterministic=True)
        del proto
        return OnnxModel.from_skeleton(skeleton, opaque), arrays
    except message.Error:
        raise UnsupportedError("the graph is nested too deeply, or is too large, for protobuf") from None
