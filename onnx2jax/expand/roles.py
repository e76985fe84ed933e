"""Sorts a file's tensors into constants of the program, trainable params, and buffers."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

from onnx2jax.core import dtypes
from onnx2jax.core.dtypes import Array
from onnx2jax.expand.learned import Judge
from onnx2jax.expand.nodes import Operators, operator_of
from onnx2jax.reader import OnnxGraph, OnnxModel, OnnxNode

# An integer tensor up to this size is part of the program, where it can fold into shapes.
MAX_CONSTANT_SIZE = 128
# Why a tensor is not a param, if it feeds an input that its operator marks with a role.
DECIDES_SHAPE = "a size, or a factor of one"
FIXED_INPUT = "a statistic, a quantization scale or a setting"


@dataclass(frozen=True)
class WeightRoles:
    """The names of the params and buffers. All other weights are constants of the program, or unused."""

    params: tuple[str, ...]
    buffers: tuple[str, ...]
    # For each float weight in use that is not a param, what it is instead.
    reasons: Mapping[str, str] = field(default_factory=dict, repr=False, compare=False)

    def only(self, kept: Collection[str]) -> "WeightRoles":
        """The roles of the weights in `kept`."""
        params, buffers = (tuple(x for x in names if x in kept) for names in (self.params, self.buffers))
        return WeightRoles(params, buffers, {x: why for x, why in self.reasons.items() if x in kept})


def weight_roles(
    model: OnnxModel,
    graph: OnnxGraph,
    arrays: Mapping[str, Array],
    constants: Collection[str],
    custom: Operators,
    trainable: Callable[[str], bool] | None,
) -> WeightRoles:
    """Sorts the weights that `graph`, a part of the model, uses. The inputs in `constants` have fixed values.

    The params are the float weights for which `trainable` is true, or without it those that were learned.
    """
    nodes, weights = graph.all_nodes(), model.weights
    shaping, fixed = _marked_tensors(nodes, _varying(graph, nodes, {*weights, *constants}), custom)
    used = {weights[name] for name in graph.last_use if name in weights and name not in constants}
    sizes, settings = ({weights[name] for name in marked if name in weights} for marked in (shaping, fixed))
    running = {
        weights.get(x) for node in nodes if node.operator == "BatchNormalization" for x in node.inputs[3:]
    }
    judge, params, buffers, reasons = Judge(model, arrays, custom), [], [], {}
    for name, array in arrays.items():
        if name not in used or array.dtype == dtypes.STRING:
            continue
        if name in sizes:
            if array.dtype in dtypes.STANDARD_FLOATS:
                reasons[name] = DECIDES_SHAPE
        elif array.dtype in dtypes.STANDARD_FLOATS:
            reason = FIXED_INPUT if name in settings else judge.why_not_learned(name)
            if reason is None if trainable is None else trainable(name):
                params.append(name)
                continue
            reasons[name] = reason or "left out by trainable="
            if array.size > 1 or name in running:
                buffers.append(name)
        elif array.size > MAX_CONSTANT_SIZE and not _needs_64_bits(array) and not _is_zero_point(array):
            buffers.append(name)
    return WeightRoles(tuple(params), tuple(buffers), reasons)


def _is_zero_point(array: Array) -> bool:
    """Whether `array` holds the zero points of a symmetric quantization, which are all 0.

    As a constant, they spare a product a correction.
    """
    return array.ndim == 1 and array.dtype in (dtypes.INT8, dtypes.UINT8) and not array.any()


def _needs_64_bits(array: Array) -> bool:
    """Whether an integer tensor has values that do not fit in 32 bits.

    Such a tensor cannot be a leaf: with x64 off, `jax.jit` would wrap its values around unseen.
    """
    if array.dtype not in (dtypes.INT64, dtypes.UINT64):
        return False
    low, high = dtypes.finite_range(dtypes.INT32 if array.dtype == dtypes.INT64 else dtypes.UINT32)
    return int(array.min()) < low or int(array.max()) > high


def _uses_data(node: OnnxNode) -> bool:
    return node.operator not in ("Shape", "Size")


def _varying(graph: OnnxGraph, nodes: list[OnnxNode], constant: set[str]) -> set[str]:
    """The tensors that depend on an input's elements, not just on its shape."""
    varying = {x.name for x in graph.inputs} - constant
    varying.update(x.name for node in nodes for body in node.subgraphs for x in body.inputs)
    for node in nodes:
        if _uses_data(node) and not varying.isdisjoint(node.needs):
            varying.update(node.outputs)
    return varying


def _marked_tensors(nodes: list[OnnxNode], varying: set[str], custom: Operators) -> tuple[set[str], set[str]]:
    """The tensors that feed a shape without any input's data, and those that feed statistics or scales.

    A network whose output decides a length, as in speech synthesis, stays trainable.
    """
    shaping: set[str] = set()
    fixed: set[str] = set()
    for node in reversed(nodes):
        operator = operator_of(node, custom)
        for index, name in enumerate(node.inputs):
            if operator and name not in varying and (role := operator.role(index)):
                (shaping if role.decides_shape else fixed).add(name)
        for marked in (shaping, fixed):
            if _uses_data(node) and not marked.isdisjoint(filter(None, node.outputs)):
                marked.update(node.inputs, (y.name for body in node.subgraphs for y in body.outputs))
    return shaping, fixed
