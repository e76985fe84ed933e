"""What the onnx package knows of an operator: its attributes, its arity and its types."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import SupportsInt, cast

import onnx
from onnx import AttributeProto
from onnx.defs import OpSchema

from onnx2jax.core import InvalidModelError, Kind, ShapeError, UnsupportedError, dtypes
from onnx2jax.core.dtypes import DType
from onnx2jax.reader.graph import Declared, OnnxNode, declared
from onnx2jax.reader.limits import MAX_RANK

NEWEST_OPSETS = {
    "": 29,
    "ai.onnx.ml": 5,
    "ai.onnx.preview": 1,
    "ai.onnx.preview.training": 1,
    "com.microsoft": 1,
}
_INSTALLED_OPSETS = {"": onnx.defs.onnx_opset_version(), "ai.onnx.ml": onnx.defs.onnx_ml_opset_version()}


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else str(name)


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {domain_of(entry.domain): entry.version for entry in imports}


def check_opset(domain: str, version: int) -> None:
    if version > NEWEST_OPSETS.get(domain, version):
        raise UnsupportedError(
            f"the model uses opset {version} of {domain or 'ai.onnx'}, and the newest that onnx2jax knows is "
            f"{NEWEST_OPSETS[domain]}. Upgrade onnx2jax, or export with an older opset"
        )
    if version < 1 and domain in NEWEST_OPSETS:
        raise InvalidModelError(f"{version} is not an opset of {domain or 'ai.onnx'}")


@lru_cache(maxsize=1024)
def _schema(domain: str, op_type: str, opset: int) -> OpSchema | None:
    if domain not in NEWEST_OPSETS or not onnx.defs.has(op_type, opset, domain):
        return None
    return onnx.defs.get_schema(op_type, opset, domain)


@lru_cache(maxsize=1024)
def _attribute_types(schema: OpSchema) -> dict[str, tuple[int, bool]]:
    return {name: (int(cast(SupportsInt, a.type)), a.required) for name, a in schema.attributes.items()}


@lru_cache(maxsize=1024)
def _exact_schema(domain: str, op_type: str, opset: int) -> OpSchema | None:
    """The operator's schema, or None if the onnx package is too old to know what the opset has changed."""
    return _schema(domain, op_type, opset) if opset <= _INSTALLED_OPSETS.get(domain, opset) else None


def has_schema(node: OnnxNode) -> bool:
    return _exact_schema(node.domain, node.op_type, node.opset) is not None


def means_the_same(node: OnnxNode, opset: int) -> bool:
    """Whether the node's operator has the same version in that opset as in its own."""
    if max(node.opset, opset) > _INSTALLED_OPSETS.get(node.domain, math.inf):
        return node.opset == opset
    own, other = (_schema(node.domain, node.op_type, n) for n in (node.opset, opset))
    return (own and own.since_version) == (other and other.since_version)


def check_node(node: OnnxNode) -> None:
    """Checks a node's attributes and arity against the schema of its own version.

    An operator's function cannot, since it accepts the attributes of several versions.
    """
    schema = _exact_schema(node.domain, node.op_type, node.opset)
    if schema is None:
        return
    known = _attribute_types(schema)
    for attribute in node.attribute_protos:
        if attribute.name not in known:
            listed = ", ".join(sorted(known)) or "none"
            raise InvalidModelError(f'unknown attribute "{attribute.name}"; this version has: {listed}')
        if attribute.type != known[attribute.name][0]:
            want, got = (
                AttributeProto.AttributeType.Name(t) for t in (known[attribute.name][0], attribute.type)
            )
            raise InvalidModelError(f'attribute "{attribute.name}" must be {want}, not {got}')
    given = {attribute.name for attribute in node.attribute_protos}
    for name, (_, required) in known.items():
        if required and name not in given:
            raise InvalidModelError(f'the required attribute "{name}" is missing')
    for what, names, most in (
        ("inputs", node.inputs, schema.max_input),
        ("outputs", node.outputs, schema.max_output),
    ):
        if any(names[most:]):
            raise InvalidModelError(f"it has {len(names)} {what}, but at most {most} are allowed")
    if node.operator == "If" and len({len(a.g.output) for a in node.attribute_protos}) > 1:
        raise InvalidModelError("its branches have different numbers of outputs")


def check_operand(node: OnnxNode, index: int, dtype: DType) -> None:
    """Refuse a kind of element that the operator is not defined on, such as integers for Sqrt.

    Another width of an allowed kind has an evident meaning, and so has what a later opset allows.
    An operator that takes every wide kind only moves elements, so it can move narrow ones too.
    """
    allowed = _allowed_kinds(node.domain, node.op_type, node.opset, index)
    if allowed and _kind(dtype) not in allowed and not all(kind in allowed for kind in _WIDE_KINDS):
        wide = [kind for kind in allowed if kind in _WIDE_KINDS] or allowed
        raise ShapeError(
            f'input {index} ("{node.inputs[index]}") is {dtypes.dtype_name(dtype)}, but the operator takes '
            f"{' or '.join(wide)} there. Insert a Cast"
        )


_WIDE_KINDS = {"floats": "f", "integers": "iu", "complex numbers": "c", "booleans": "b", "strings": "O"}


@lru_cache(maxsize=64)
def _kind(dtype: DType) -> str:
    """The kind of an element type, such as "floats". A type for quantized values is a kind of its own."""
    if dtype in dtypes.STANDARD_FLOATS:
        return "floats"
    wide = (kind for kind, letters in _WIDE_KINDS.items() if dtype.kind in letters)
    return dtype.name if dtypes.is_float(dtype) else next(wide, dtype.name)


@lru_cache(maxsize=4096)
def _allowed_kinds(domain: str, op_type: str, opset: int, index: int) -> tuple[str, ...]:
    own = _exact_schema(domain, op_type, opset)
    if own is None or not own.inputs:
        return ()
    newest = _schema(domain, op_type, NEWEST_OPSETS[domain]) or own
    name = own.inputs[min(index, len(own.inputs) - 1)].name
    types = {text for x in (*own.inputs, *newest.inputs) if x.name == name for text in x.types}
    elements = {text[len("tensor(") : -1].upper() for text in types if text.startswith("tensor(")}
    codes = {code for element, code in onnx.TensorProto.DataType.items() if element in elements}
    return tuple(sorted({_kind(onnx.helper.tensor_dtype_to_np_dtype(code)) for code in codes}))


def infer_types(node: OnnxNode, inputs: Sequence[Declared | None]) -> list[Declared]:
    """The onnx package's view of the node's outputs, for when the expansion cannot decide them."""
    outputs = [f"y{i}" for i in range(len(node.outputs))]
    found = [Declared(name) for name in node.outputs]
    schema = _schema(node.domain, node.op_type, node.opset)
    if node.op_type in ("If", "Loop", "Scan", "SequenceMap") and node.subgraphs:
        results = node.subgraphs[0].outputs[node.op_type == "Loop" :]  # after a loop's condition
        outer: tuple[Kind, ...] = ("sequence",) if node.op_type == "SequenceMap" else ()
        typed = [Declared(x.name, outer + y.kinds, y.dtype) for x, y in zip(found, results, strict=False)]
        return typed + found[len(typed) :]
    if schema is None:
        return found
    types = {f"x{i}": type_proto(_harmless(x)) for i, x in enumerate(inputs) if x}
    names = [f"x{i}" if x else "" for i, x in enumerate(inputs)]
    proto = onnx.NodeProto(op_type=node.op_type, domain=node.domain, input=names, output=outputs)
    proto.attribute.extend(node.attribute_protos)
    try:
        inferred = onnx.shape_inference.infer_node_outputs(schema, proto, types)
    except Exception:  # C++ errors arrive as many types, and a call checks the node in any case
        return found
    return [
        declared(x.name, inferred[y]) if y in inferred else x for x, y in zip(found, outputs, strict=True)
    ]


def _harmless(value: Declared) -> Declared:
    """Drops the length of a long list of integers from its type, since onnx may take it for a rank."""
    match value.shape:
        case (int(length),) if value.dtype == dtypes.INT64 and length > 2 * MAX_RANK:
            return replace(value, shape=(None,))
    return value


def type_proto(value: Declared) -> onnx.TypeProto:
    code = 0 if value.dtype is None else onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
    proto = onnx.helper.make_tensor_type_proto(code, value.shape)
    for kind in reversed(value.kinds[:-1]):
        wrap = (
            onnx.helper.make_optional_type_proto
            if kind == "optional"
            else onnx.helper.make_sequence_type_proto
        )
        proto = wrap(proto)
    return proto
