"""Finds the nodes that multiply by a weight, whatever it passes through on its way there."""

from collections.abc import Iterator
from dataclasses import dataclass

from onnx2jax import core
from onnx2jax.core import dtypes
from onnx2jax.expand import SymbolicExpansion
from onnx2jax.reader import OnnxGraph, OnnxNode
from onnx2jax.runtime.program import Program

# These hand on their first input, in another type or layout.
CARRIERS = {
    "Cast", "CastLike", "DequantizeLinear", "Identity", "QuantizeLinear", "Reshape", "Squeeze", "Transpose",
    "Unsqueeze", "com.microsoft.DequantizeLinear", "com.microsoft.QuantizeLinear",
}  # fmt: skip
# Products of floats and a weight that stays in integers, with its scales as the third input.
_PACKED = {"com.microsoft.MatMulNBits", "com.microsoft.MatMulBnb4", "com.microsoft.DynamicQuantizeMatMul"}


@dataclass(frozen=True)
class Product:
    """A multiplication of `data` by a weight. Its `result` is linear in `data`, apart from a bias.

    The weight is a kernel, or a matrix of shape [inputs, outputs] whichever way it is stored. The node
    multiplies by that matrix from the right or, with `on_left`, by its transpose from the left.
    """

    weight: str
    result: str
    data: str
    operand: str  # the tensor that the node reads, which carriers have made of the weight
    type: core.TensorType
    groups: int = 0  # of a convolution, and 0 for a matrix
    on_left: bool = False
    transposes_data: bool = False
    transposes_weight: bool = False  # whether it is stored as [outputs, inputs]
    factor: float = 1.0


def weight_products(program: Program) -> list[Product]:
    """All products by a weight in the graph and its subgraphs."""
    finder = _Finder(program)
    found = (product for node in finder.nodes for product in finder.products(node))
    return list(dict.fromkeys(found))


class _Finder:
    def __init__(self, program: Program) -> None:
        self.nodes = program.graph.all_nodes()
        self._weights = {x: w for x, w in program.model.weights.items() if x not in program.options.constants}
        self._custom = program.options.custom_ops
        self._makers = {y: node for node in self.nodes for y in node.outputs}
        self._values = fixed_values(program, self.nodes)

    def products(self, node: OnnxNode) -> Iterator[Product]:
        if (node.domain, node.op_type) in self._custom or len(node.inputs) < 2:
            return
        if node.operator in ("MatMul", "Gemm"):
            yield from self._matrices(node)
        elif node.operator == "Conv":
            yield from self._kernel(node)
        elif node.operator in _PACKED:
            yield from self._packed(node)
        elif node.operator == "Mul":
            yield from self._rescaled(node)

    def _matrices(self, node: OnnxNode) -> Iterator[Product]:
        flips = [bool(node.attributes.get(name)) for name in ("transA", "transB")]
        for side in (1, 0):
            (weight, is_flipped), x = self._source(node.inputs[side]), self._values.get(node.inputs[side])
            if weight and x is not None and _is_float_matrix(x):
                is_reversed, factor = flips[side] != (side == 0), node.attributes.get("alpha", 1.0)
                assert isinstance(factor, float)
                yield Product(
                    weight,
                    node.outputs[0],
                    node.inputs[1 - side],
                    node.inputs[side],
                    core.TensorType(x.dtype, x.shape[-2:][::-1] if is_reversed else x.shape[-2:]),
                    on_left=side == 0,
                    transposes_data=flips[1 - side],
                    transposes_weight=is_flipped != is_reversed,
                    factor=factor,
                )
                return

    def _kernel(self, node: OnnxNode) -> Iterator[Product]:
        (weight, _), x = self._source(node.inputs[1]), self._values.get(node.inputs[1])
        if weight and x is not None and isinstance(groups := node.attributes.get("group", 1), int):
            yield Product(weight, node.outputs[0], node.inputs[0], node.inputs[1], x.type, groups)

    def _packed(self, node: OnnxNode) -> Iterator[Product]:
        (weight, _), codes, scales = self._source(node.inputs[1]), *map(self._values.get, node.inputs[1:3])
        if weight and codes is not None and scales is not None and codes.size:
            sizes = tuple(n for name in "KN" if isinstance(n := node.attributes.get(name), int))
            shape = (sizes if node.attributes.get("transB", 1) else sizes[::-1]) or codes.shape
            if len(shape) == 2:
                yield Product(
                    weight,
                    node.outputs[0],
                    node.inputs[0],
                    node.inputs[1],
                    core.TensorType(scales.dtype, shape),
                )

    def _rescaled(self, node: OnnxNode) -> Iterator[Product]:
        """Yields the product of a chain of DynamicQuantizeLinear, MatMulInteger, Cast and the Mul `node`."""
        cast = self._maker(node.inputs[0], "Cast")
        product = cast and self._maker(cast.inputs[0], "MatMulInteger")
        scales = self._maker(node.inputs[1], "Mul")
        quantize = product and self._maker(product.inputs[0], "DynamicQuantizeLinear")
        if not (product and quantize and scales and set(quantize.outputs[1:2]) & set(scales.inputs)):
            return
        (weight, is_flipped), x = self._source(product.inputs[1]), self._values.get(product.inputs[1])
        if weight and x is not None and x.rank == 2:
            type_ = core.TensorType(dtypes.FLOAT32, x.shape)
            yield Product(
                weight,
                node.outputs[0],
                quantize.inputs[0],
                product.inputs[1],
                type_,
                transposes_weight=is_flipped,
            )

    def _maker(self, tensor: str, *operators: str) -> OnnxNode | None:
        node = self._makers.get(tensor)
        return node if node is not None and node.operator in operators else None

    def _source(self, tensor: str) -> tuple[str | None, bool]:
        """The weight that a tensor is made of, and whether it is that weight's transpose."""
        is_flipped = False
        while (node := self._makers.get(tensor)) and node.operator in CARRIERS:
            is_flipped ^= node.operator == "Transpose" and node.attributes.get("perm", (1, 0)) == (1, 0)
            tensor = node.inputs[0]
        return self._weights.get(tensor), is_flipped


def _is_float_matrix(x: core.Value) -> bool:
    """Whether it is a matrix of floats, or a batch of just one."""
    return x.rank >= 2 and core.product(x.shape[:-2]) == 1 and x.dtype in dtypes.STANDARD_FLOATS


def fixed_values(program: Program, nodes: list[OnnxNode]) -> dict[str, core.Value]:
    """The graph's values of static shape, and those that subgraphs make of weights alone, by name.

    Only their types are needed.
    """
    items = program.expand_symbolic().items
    known, chain = set(items), []
    for node in nodes:
        is_new = known.isdisjoint(node.outputs)
        if is_new and node.operator in {*CARRIERS, "Constant"} and known.issuperset(node.needs):
            known.update(node.outputs)
            chain.append(node)
    expansion = SymbolicExpansion(program.operators)
    with core.within(core.Scope(expansion, core.parameter(core.KEY))):
        expanded = expansion.run(OnnxGraph((), tuple(chain), ()), items)
    return {name: x for name, x in expanded.items() if isinstance(x, core.Value) and core.is_static(x.shape)}
