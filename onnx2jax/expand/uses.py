"""Answers what a graph does with a float tensor: whether it is a layer's weight, an exponent, a bound."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import islice

from onnx2jax.core.dtypes import Array
from onnx2jax.expand.layers import FUSED_ATTENTION, LAYERS, PRODUCTS, RECURRENT, Flow, Use
from onnx2jax.expand.nodes import Operators, operator_of
from onnx2jax.reader import OnnxModel, OnnxNode

_MOVES = ("CastLike", "Expand", "Flatten", "Slice", "Squeeze", "Tile", "Transpose", "Unsqueeze")
_MAX_STEPS = 24  # nodes that a search from one tensor visits
_COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
# The inputs that bound a result, or that fill in what a result leaves open.
_SETTINGS: Mapping[str, Collection[int]] = {
    **dict.fromkeys(("Max", "Min", "Trilu"), (0, 1)),
    **dict.fromkeys(("Scatter", "ScatterElements", "ScatterND"), (0, 2)),
    **dict.fromkeys(("Clip", "Where"), (1, 2)),
    **dict.fromkeys(RECURRENT, (5, 6)),
    **dict.fromkeys(("Loop", "Scan"), range(2**31)),
    "OneHot": (2,),
}
_NOT_NEGATIVE = ("Abs", "Clip", "Exp", "Max", "Relu", "Sigmoid", "Softmax", "Softplus", "Sqrt")


class Uses:
    """The uses of tensors in one model. Nodes that only move a tensor or change its type are passed over."""

    def __init__(self, model: OnnxModel, arrays: Mapping[str, Array], custom: Operators) -> None:
        nodes = model.graph.all_nodes()
        self._flow, self._custom = Flow.of(nodes), custom
        self._makers = {y: node for node in nodes for y in node.outputs}
        self._weights = {tensor: arrays[key] for tensor, key in model.weights.items()}
        self._inputs = {x.name for x in model.graph.inputs} - model.weights.keys()
        self._biased = {
            use: self._weights[node.inputs[1]]
            for node in nodes
            if node.op_type in PRODUCTS and node.outputs and self._weights.keys() & node.inputs[1:2]
            for use in self._flow.added_to(node)
        }

    def of(self, tensors: Sequence[str]) -> list[Use]:
        uses = (use for tensor in tensors for use in self._flow.uses(tensor, also_through=_MOVES))
        return [use for use in uses if use.node.op_type != "CastLike"]  # CastLike reads only the type

    def is_product(self, use: Use) -> bool:
        """Whether the tensor is used as a weight or a bias of a matrix product or a convolution."""
        node, position = use
        return node.op_type in ("MatMul", "Gemm", "Einsum") or position in PRODUCTS.get(node.op_type, ())

    def is_layer(self, use: Use, x: Array) -> bool:
        """Whether the tensor `x` is used where a layer has a weight or a bias."""
        node, position = use
        if use in self._biased:
            shape = self._biased[use].shape
            return x.size in (*shape[:1], *shape[-1:]) and x.ndim > 0
        if node.op_type == "Gather":
            return position == 0 and x.ndim == 2
        parts = LAYERS.get(node.op_type) or RECURRENT.get(node.op_type) or FUSED_ATTENTION.get(node.operator)
        return self.is_product(use) or position in (parts or ())

    def is_spelled_group_norm(self, use: Use) -> bool:
        """Whether the use is in an InstanceNormalization of a reshape, which is how GroupNorm is spelled.

        Its scale and bias are then constant ones and zeros.
        """
        node = use.node
        return node.op_type == "InstanceNormalization" and self._made_by(node.inputs[0]) == "Reshape"

    def is_comparison(self, use: Use) -> bool:
        return use.node.op_type in _COMPARISONS or (
            use.node.op_type == "NonMaxSuppression" and use.position > 1
        )

    def is_setting(self, use: Use) -> bool:
        """Whether the tensor is used as a bound, a threshold, a fill value or a first state."""
        return self.is_comparison(use) or use.position in _SETTINGS.get(use.node.op_type, ())

    def is_rotary_table(self, use: Use) -> bool:
        return self._parameter(use) in ("cos_cache", "sin_cache")

    def is_exponent(self, use: Use) -> bool:
        return use.node.op_type == "Pow" and use.position == 1

    def has_signed_base(self, use: Use) -> bool:
        """Whether the base of this Pow may be negative, so that its exponent must stay whole."""
        return self._made_by(use.node.inputs[0]) not in _NOT_NEGATIVE

    def must_stay_positive(self, use: Use) -> bool:
        """Whether a root, a logarithm or a division takes the tensor, or its sum with something else."""
        uses = self._after(use.node) if use.node.op_type in ("Add", "Clip", "Max") else [use]
        return any(
            node.op_type in ("Log", "Reciprocal", "Sqrt")
            or (node.op_type, position) in (("Div", 1), ("Pow", 0))
            for node, position in uses
        )

    def is_under_root(self, use: Use) -> bool:
        """Whether the tensor's root or logarithm is taken, as that of a stored variance is."""
        is_shifted = use.node.op_type == "Add" and all(map(self._is_stored, use.node.inputs))
        return any(
            x.node.op_type in ("Log", "Sqrt") for x in (self._after(use.node) if is_shifted else [use])
        )

    def shifts_scores(self, use: Use) -> bool:
        """Whether the tensor is added to scores on their way into a softmax."""
        is_added = use.node.op_type == "Add" and self._reaches(use, ("Add", "Where"), ("Softmax",))
        return is_added or self._parameter(use) in ("attn_mask", "attention_bias")

    def scales_scores(self, use: Use) -> bool:
        """Whether the tensor scales the scores, the queries or the keys of an attention."""
        through = ("Add", "Div", "Einsum", "MatMul", "Mul", "Where")
        return use.node.op_type in ("Div", "Mul") and self._reaches(use, through, ("Softmax",))

    def scales_integers(self, use: Use) -> bool:
        """Whether the tensor multiplies the scale that DynamicQuantizeLinear finds, as a weight's does."""
        makers = ((x, self._makers.get(x)) for x in use.node.inputs if use.node.op_type == "Mul")
        return any(
            node and node.op_type == "DynamicQuantizeLinear" and x in node.outputs[1:2] for x, node in makers
        )

    def is_angle(self, use: Use) -> bool:
        """Whether the tensor, or its product with positions, goes into a sine or a cosine."""
        return self._reaches(use, ("Concat", "Einsum", "MatMul", "Mul"), ("Cos", "Sin"))

    def normalises_input(self, use: Use) -> bool:
        """Whether the tensor is subtracted from an input of the model, or divides one, before any layer."""
        if use.node.op_type not in ("Div", "Sub") or use.position != 1:
            return False
        tensor = use.node.inputs[0]
        for _ in range(_MAX_STEPS):
            if self._made_by(tensor) not in (*_MOVES, "Cast", "Div", "Identity", "Mul", "Reshape", "Sub"):
                break
            tensor = self._makers[tensor].inputs[0]
        return tensor in self._inputs

    def _made_by(self, tensor: str) -> str | None:
        return self._makers[tensor].operator if tensor in self._makers else None

    def _is_stored(self, tensor: str) -> bool:
        return tensor in self._weights or self._made_by(tensor) == "Constant"

    def _parameter(self, use: Use) -> str | None:
        """The name that the operator's function has for this input."""
        operator = operator_of(use.node, self._custom)
        parameter = operator and operator.input(use.position)
        return parameter.name if parameter else None

    def _after(self, node: OnnxNode) -> list[Use]:
        return self.of([y for y in node.outputs[:1] if y])

    def _reaches(self, use: Use, through: Collection[str], ends: Collection[str]) -> bool:
        """Whether one of the operators `ends` follows soon, with only those in `through` on the way."""

        def following() -> Iterator[OnnxNode]:
            nodes = [use.node]
            for node in nodes:
                yield node
                nodes += [x.node for x in self._after(node)] if node.op_type in through else []

        return any(node.op_type in ends for node in islice(following(), _MAX_STEPS))
