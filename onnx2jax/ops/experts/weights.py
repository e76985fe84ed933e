"""The formats in which the experts' matrices are stored. A matrix is unpacked only once it is chosen."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from onnx2jax import core
from onnx2jax.core import InvalidModelError, ShapeError, Size, UnsupportedError, Value
from onnx2jax.core.dtypes import FLOAT32, UINT8
from onnx2jax.ops.quantization.packing import regroup_bits
from onnx2jax.ops.quantization.quantize import dequantize, spread

# From an expert's number to its [outputs, inputs] matrix in n planes. Plane i has every nth column from i.
Matrices: TypeAlias = Callable[[Value], list[Value]]
StackShape: TypeAlias = tuple[Size, Size, Size]  # experts, outputs, inputs

FP4_BLOCKS = {"fp4": 32, "nvfp4": 16}
_FP4_LEVELS = [sign * x for sign in (1, -1) for x in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]


def of_expert(stack: Value, number: Value) -> Value:
    return core.dynamic_slice(stack, 0, number, 1)[0]


@dataclass(frozen=True)
class Stack:
    """One layer of all the experts, as the node's inputs give it. `bits` is None for plain floats."""

    name: str
    weights: Value
    bias: Value | None
    bits: int | None = None
    scales: Value | None = None
    zero_points: Value | None = None
    global_scale: Value | None = None

    def elements(self) -> Size:
        """The number of elements in one expert's matrix."""
        core.check_rank(f"{self.name}_experts_weights", self.weights, 3)
        stored = core.product(self.weights.shape[1:])
        return stored if self.bits is None else stored * 8 // self.bits

    def checked(self, part: str, x: Value | None, *shape: Size) -> Value:
        if x is None:
            raise InvalidModelError(f"{self.name}_{part} is missing, but this quant_type needs it")
        core.check_shape(f"{self.name}_{part}", x, shape)
        return x

    def refuse(self, **unused: Value | None) -> None:
        for part, x in unused.items():
            if x is not None:
                raise InvalidModelError(f"{self.name}_{part} is given, but this quant_type takes none")


def floats(stack: Stack, shape: StackShape) -> Matrices:
    """Reads experts whose weights are plain floats.

    Older files declare the last two axes the other way round, but store the same numbers.
    """
    count, outputs, inputs = shape
    if stack.weights.shape != (count, inputs, outputs):
        stack.checked("experts_weights", stack.weights, *shape)
    return lambda number: [core.reshape(of_expert(stack.weights, number), (outputs, inputs))]


def integers(stack: Stack, shape: StackShape, *, block_size: int) -> Matrices:
    """Reads experts with integer codes. Each row is packed on its own, and without blocks has one scale.

    Each field of a byte gives a plane, since XLA is several times slower if it must interleave the fields.
    """
    (count, outputs, inputs), bits = shape, stack.bits or 8
    stack.refuse(global_scale=stack.global_scale)
    packed = (count, outputs, core.ceil_div(inputs * bits, 8))
    if stack.weights.shape != packed and stack.weights.shape == (count, inputs, outputs * bits // 8):
        raise prepacked_error()
    if stack.weights.dtype != UINT8:
        raise ShapeError(f"{stack.name}_experts_weights is {stack.weights}, but must be uint8")
    stack.checked("experts_weights", stack.weights, *packed)
    grid = (outputs, core.ceil_div(inputs, block_size)) if block_size else (outputs,)
    scales = stack.checked("scales", stack.scales, count, *grid)
    if stack.zero_points is not None:
        stack.checked("zero_points", stack.zero_points, count, *grid[:-1], core.ceil_div(grid[-1] * bits, 8))

    def matrix(number: Value) -> list[Value]:
        stored = of_expert(stack.weights, number)
        if 8 % bits == 0 and inputs % (8 // bits) == 0 and block_size % (8 // bits) == 0:
            planes = [
                core.binary("shift_right", stored, shift) & (2**bits - 1) for shift in range(0, 8, bits)
            ]
        else:
            planes = [regroup_bits(stored, 8, bits, inputs)]
        zeros = core.constant(2 ** (bits - 1), UINT8)
        if stack.zero_points is not None:
            zeros = regroup_bits(of_expert(stack.zero_points, number), 8, bits, grid[-1])
        scale = core.widen(of_expert(scales, number))
        size = block_size // len(planes)
        return [dequantize(codes, scale, zeros, axis=len(grid) - 1, block_size=size) for codes in planes]

    return matrix


def fp4(stack: Stack, shape: StackShape, *, block_size: int, by_rows: bool) -> Matrices:
    """Reads experts whose weights are 4-bit floats.

    A byte holds two neighbours of a column, or of a row if `by_rows`. The declared shape is the same.
    """
    count, outputs, inputs = shape
    stack.refuse(zero_points=stack.zero_points)
    stack.checked("experts_weights", stack.weights, count, inputs, core.ceil_div(outputs, 2))
    scales = stack.checked("scales", stack.scales, count, outputs, core.ceil_div(inputs, block_size))
    overall = stack.checked("global_scale", stack.global_scale, count)

    def matrix(number: Value) -> list[Value]:
        stored = of_expert(stack.weights, number)
        if by_rows:
            codes = regroup_bits(core.reshape(stored, (outputs, inputs // 2)), 8, 4, inputs)
        else:
            codes = core.transpose(regroup_bits(stored, 8, 4, outputs), (1, 0))
        levels = core.gather(core.constant(_FP4_LEVELS, FLOAT32), [codes], in_range=True)
        scale = core.convert(of_expert(scales, number), FLOAT32) * of_expert(overall, number)
        return [dequantize(levels, scale, block_size=block_size)]

    return matrix


def fp8(stack: Stack, shape: StackShape, *, block_size: int) -> Matrices:
    """Reads experts whose weights are float8, with a scale for each square block, or else for each expert."""
    count, outputs, inputs = shape
    stack.refuse(zero_points=stack.zero_points)
    if stack.weights.dtype.name != "float8_e4m3fn":
        raise ShapeError(f"{stack.name}_experts_weights is {stack.weights}, but must be float8e4m3fn")
    stack.checked("experts_weights", stack.weights, *shape)
    if block_size:
        rows, columns = (core.ceil_div(size, block_size) for size in (outputs, inputs))
        scales = stack.checked("scales", stack.scales, count, rows, columns)
    else:
        scales = stack.checked("global_scale", stack.global_scale, count)

    def matrix(number: Value) -> list[Value]:
        scale = core.widen(of_expert(scales, number))
        if block_size:
            scale = spread("the scale", scale, core.full((outputs, columns), 0, FLOAT32), 0, block_size)
        return [dequantize(of_expert(stack.weights, number), scale, block_size=block_size)]

    return matrix


def prepacked_error() -> UnsupportedError:
    return UnsupportedError(
        "the experts' weights are in a CUDA kernel's layout: export for the CPU, or with weights_prepacked=0"
    )
