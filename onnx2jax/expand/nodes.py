"""Calls the operator of one node. Every error of an operator gets the node's name here."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import NoneType, UnionType
from typing import TypeAlias, Union, get_args, get_origin

from onnx2jax import core
from onnx2jax.core import Error, InvalidModelError, Item, ShapeError, UnsupportedError, Value
from onnx2jax.core.checks import check_sizes
from onnx2jax.core.graph import origin
from onnx2jax.ops.registry import MICROSOFT, OPERATORS, Operator, Subgraph, find_operator
from onnx2jax.reader import OnnxGraph, OnnxNode
from onnx2jax.reader.limits import check_rank
from onnx2jax.reader.schemas import check_operand, has_schema

Operators: TypeAlias = Mapping[tuple[str, str], Operator]  # a user's own, which come first

_KINDS = {core.TensorList: "a sequence", core.Maybe: "an optional", core.Boxed: "a map", Value: "a tensor"}
_SEARCHES = ("BeamSearch", "GreedySearch", "Sampling", "WhisperBeamSearch")
_CRASHES = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    LookupError,
    MemoryError,
    RecursionError,
    TypeError,
    ValueError,
)


def operator_of(node: OnnxNode, custom: Operators) -> Operator | None:
    return custom.get((node.domain, node.op_type)) or find_operator(node.domain, node.op_type, node.opset)


def check_supported(graph: OnnxGraph, custom: Operators) -> None:
    """Refuse a graph that has unknown operators, listing them all."""
    missing = [node for node in graph.all_nodes() if operator_of(node, custom) is None]
    for node in missing:
        if node.domain == MICROSOFT and node.op_type in _SEARCHES:
            raise _search_error(node)
        if node.domain == f"{MICROSOFT}.nchwc":
            raise UnsupportedError(
                f"{node}: ONNX Runtime saved this file in a layout for one processor. Load the original "
                "file, or save it with graph_optimization_level set to ORT_ENABLE_EXTENDED"
            )
    counts = Counter(node.operator for node in missing)
    lines = []
    for node in {node.operator: node for node in reversed(missing)}.values():
        more = f" and {counts[node.operator] - 1} more" if counts[node.operator] > 1 else ""
        versions = OPERATORS.get((node.domain, node.op_type))
        lines.append(f"{node}{more}" + (f", which begins at opset {versions[0].since}" if versions else ""))
    if lines:
        raise UnsupportedError(
            f"unsupported operators: {'; '.join(reversed(lines))}. Supply them with "
            "load(..., custom_ops={(domain, name): function}), or cut them off with outputs="
        )


def _search_error(node: OnnxNode) -> Error:
    """The error for an operator that holds a whole model and its decoding loop, such as BeamSearch."""
    task = "text2text-generation" if node.attributes.get("model_type") == 1 else "text-generation"
    if node.op_type == "WhisperBeamSearch" or node.attributes.get("model_type") == 2:
        task = "automatic-speech-recognition"
    return UnsupportedError(
        f"{node}: this file has ONNX Runtime's own decoding loop built in, which is not supported. Export "
        "the plain decoder with past key values instead, as with `optimum-cli export onnx --model NAME "
        f"--task {task}-with-past FOLDER`, and run it with onnx2jax.Decoder"
    )


@contextmanager
def naming(node: OnnxNode) -> Iterator[None]:
    """Puts the node's name on every error of its operator."""
    token = origin.set(node.name)
    try:
        yield
    except Error as error:
        raise type(error)(f"{node}: {error}") from error.__cause__
    except _CRASHES as error:
        raise explain_crash(node, error) from error
    finally:
        origin.reset(token)


def explain_crash(node: OnnxNode, error: Exception) -> Error:
    """The error for an operator that crashed.

    It lacks a check or has a bug. Either is ours to mend, so a test that gets here fails.
    """
    return InvalidModelError(
        f"{node}: onnx2jax failed on this node ({error!r}). Either its inputs or attributes are "
        "malformed, or this is a fault in onnx2jax, which it surely is if ONNX Runtime runs the file"
    )


def check_against_schema(node: OnnxNode, operator: Operator, inputs: Sequence[Item | None]) -> None:
    """Checks the types of a built-in operator's inputs and attributes. A custom one may take anything."""
    for index, item in enumerate(inputs):
        if isinstance(item, Value):
            check_operand(node, index, item.dtype)
    if not has_schema(node):  # so the reader could not check these attributes
        for name, hint in operator.hints.items():
            if name in node.attributes and not _is_a(node.attributes[name], hint):
                raise InvalidModelError(f'attribute "{name}" has the wrong type')


def _is_a(value: object, hint: object) -> bool:
    if get_origin(hint) in (Union, UnionType):
        return any(_is_a(value, member) for member in get_args(hint))
    if get_origin(hint) is Sequence:
        return isinstance(value, tuple) and all(_is_a(x, *get_args(hint)) for x in value)
    if hint is float:
        return isinstance(value, int | float)
    return type(value) is hint if hint in (int, str, NoneType) else True


def call_operator(
    node: OnnxNode,
    operator: Operator,
    inputs: Sequence[Item | None],
    bind: Callable[[OnnxGraph], Subgraph],
    used: Collection[str],
) -> Sequence[Item | None]:
    """Calls a node's operator on its inputs and attributes, and checks the results.

    `bind` makes a subgraph callable, and `used` names the outputs that the operator must give.
    """
    inputs = list(inputs)
    while inputs and inputs[-1] is None:
        inputs.pop()
    inputs += [
        None for p in operator.inputs[len(inputs) :] if p.default is p.empty and p.kind != p.VAR_POSITIONAL
    ]
    arguments = [_argument(node, operator, index, item) for index, item in enumerate(inputs)]
    attributes = {key: bind(x) if isinstance(x, OnnxGraph) else x for key, x in node.attributes.items()}
    if "output_count" in operator.keywords:
        attributes["output_count"] = len(node.outputs)
    if "used_outputs" in operator.keywords:
        attributes["used_outputs"] = [index for index, name in enumerate(node.outputs) if name in used]
    _check_attributes(operator, attributes)
    result = operator.function(*arguments, **attributes)
    results = result if isinstance(result, Sequence) else [result]
    for index, name in enumerate(node.outputs):
        if name and (index >= len(results) or (results[index] is None and name in used)):
            raise InvalidModelError(f'it has no output {index} ("{name}") with these inputs and attributes')
    for y in results[: len(node.outputs)]:
        if isinstance(y, Value):  # a chain of nodes could double either without end
            check_rank(y.rank)
            check_sizes(y.shape)
    return results


def _argument(node: OnnxNode, operator: Operator, index: int, item: Item | None) -> object:
    parameter = operator.input(index)
    if parameter is None:
        raise InvalidModelError(f"it has {index + 1} or more inputs, but takes {len(operator.inputs)}")
    if item is None:
        if parameter.default is not None and not operator.accepts(index, None):
            raise InvalidModelError(f"the required input {index} ({parameter.name}) is missing")
        return None
    if not operator.accepts(index, item):
        kind = next(name for cls, name in _KINDS.items() if isinstance(item, cls))
        raise ShapeError(f'input {index} ("{node.inputs[index]}") cannot be {kind}')
    role = operator.role(index)
    return role.convert(item) if role and isinstance(item, Value) else item


def _check_attributes(operator: Operator, attributes: Mapping[str, object]) -> None:
    unknown = attributes.keys() - operator.keywords.keys()
    if unknown and not any(p.kind == p.VAR_KEYWORD for p in operator.signature.parameters.values()):
        raise UnsupportedError(f'unknown attribute "{min(unknown)}"')
    for name, is_required in operator.keywords.items():
        if is_required and name not in attributes:
            raise InvalidModelError(f'the required attribute "{name}" is missing')
