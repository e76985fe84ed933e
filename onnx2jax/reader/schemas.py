"""What the onnx package knows of an operator: its attributes, its arity and the types of its results."""

from collections.abc import Iterable, Sequence
from functools import lru_cache

import onnx
from onnx import AttributeProto
from onnx.defs import OpSchema

from onnx2jax.core import InvalidModelError, UnsupportedError
from onnx2jax.reader.graph import Declared, OnnxNode, declared

NEWEST_OPSETS = {
    "": 29,
    "ai.onnx.ml": 5,
    "ai.onnx.preview": 1,
    "ai.onnx.preview.training": 1,
    "com.microsoft": 1,
}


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
    return {name: (known.type.value, known.required) for name, known in schema.attributes.items()}


def check_node(node: OnnxNode) -> None:
    """Operators accept the attributes of several versions, so those of the node's own are checked here."""
    schema = _schema(node.domain, node.op_type, node.opset)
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


def infer_types(node: OnnxNode, inputs: Sequence[Declared | None]) -> list[Declared]:
    """The onnx package's view of the node's outputs, for when the expansion cannot decide them."""
    outputs = [f"y{i}" for i in range(len(node.outputs))]
    found = [Declared(name) for name in node.outputs]
    schema = _schema(node.domain, node.op_type, node.opset)
    if node.subgraphs:  # their results are the node's, after a loop's condition
        results = node.subgraphs[0].outputs[-len(outputs) :]
        return [Declared(x.name, y.kinds, y.dtype) for x, y in zip(found, results, strict=False)]
    if schema is None:
        return found
    types = {f"x{i}": _type_proto(x) for i, x in enumerate(inputs) if x}
    names = [f"x{i}" if x else "" for i, x in enumerate(inputs)]
    proto = onnx.NodeProto(op_type=node.op_type, domain=node.domain, input=names, output=outputs)
    proto.attribute.extend(node.attribute_protos)
    try:
        inferred = onnx.shape_inference.infer_node_outputs(schema, proto, types)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, RuntimeError):
        return found
    return [
        declared(x.name, inferred[y]) if y in inferred else x for x, y in zip(found, outputs, strict=True)
    ]


def _type_proto(value: Declared) -> onnx.TypeProto:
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
