"""Turns a product by a weight, a convolution or a pool into a kernel, with the elementwise steps after it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from onnx2jax import core
from onnx2jax.core import Conv, ConvTranspose, Dot, Node, TensorType, Value
from onnx2jax.core.dtypes import FLOAT16, FLOAT32, INT8, INT32, UINT8, DType
from onnx2jax.core.kernels.formulas import INT16, Formula
from onnx2jax.core.kernels.ops import (
    MAX_SPELLED_TAPS,
    CodedProduct,
    Depthwise,
    Kernel,
    Panels,
    Product,
    Slide,
    ToWinograd,
    Winograd,
)
from onnx2jax.core.kernels.views import View
from onnx2jax.rewrite.cpu.conv_transpose import by_phases
from onnx2jax.rewrite.kernels.operands import Operands, unwidened
from onnx2jax.rewrite.kernels.regions import is_sized
from onnx2jax.rewrite.rules import Site, only_on

FEW_CHANNELS = 8  # an image with no more is read in whatever layout it has
_MAX_TAPS = 1024  # each has an address for every row of a task
_MAX_EDGE = 32  # the padding of a depthwise line, which its code spells out
# With fewer, Winograd's transforms or its larger weights cost too much.
_WINOGRAD_CHANNELS, _WINOGRAD_PATCHES = 16, 12
_MAX_WINOGRAD_MATRIX = 512**2  # elements; its weights are 36 such matrices in float32, beside the plain ones


@dataclass(frozen=True)
class Ending:
    """What follows a product. `finish` gives the formula for rows of so many columns."""

    operands: Operands
    result: TensorType
    finish: Callable[[int], Formula]
    needs_whole_sums: bool  # whether a later step would show it if a whole sum were inexact
    is_real: Value | None  # false in the rows that are padding

    def real_rows(self, columns: int) -> View | None:
        view = None if self.is_real is None else self.operands.view(self.is_real, [columns], lambda _: True)
        return view if view and (view.steps == (0,) or columns == 1) else None

    def of(self, columns: int) -> tuple[Formula, View | None]:
        return self.finish(columns), self.real_rows(columns)


Builder: TypeAlias = Callable[[Sequence[Value], Ending], Kernel]


@only_on(ConvTranspose)
def narrow_transposed(node: Node, site: Site) -> Value | None:
    """Gives a transposed convolution with few channels a set of them for each phase, to fill its vectors."""
    match node:
        case Node(ConvTranspose(groups=1) as op, (x, kernel)) if set(op.dilations) == {1} and is_sized(node):
            is_narrow = kernel.shape[-1] <= FEW_CHANNELS and math.prod(op.strides) > 1
            return by_phases(op, x, kernel, core.apply) if is_narrow and not kernel.node.varies else None
    return None


def builder_for(node: Node) -> Builder | None:
    """The function that builds the node's kernel from its operands, or None if it has no kernel."""
    match node:
        case Node(core.PackedDot(code_type=None, transposed=False) as op, (x, *_)) if x.dtype == FLOAT32:
            if {"scales", "zeros", "offsets"}.issuperset(op.parts) and node.outputs[0].dtype == FLOAT32:
                return lambda operands, ending: _coded_product(op, operands, ending)
        case Node(Dot(((summed,), (0,)), ((), ())), (x, weight)) if summed == x.rank - 1:
            if _narrow_types(x, weight) == (UINT8, INT8):
                return lambda operands, ending: _byte_product(operands[0], operands[1], ending)
        case Node(Conv() as whole, (x, kernel)) if _narrow_types(x, kernel) in (
            (INT16, INT8),
            (INT16, INT16),
        ):
            is_paired = kernel.shape[-2] % 2 == 0 and kernel.shape[-2] > FEW_CHANNELS
            return _convolution_builder(whole, x, kernel, node.outputs[0]) if is_paired else None
    if not all(x.dtype == FLOAT32 for x in (*node.inputs, *node.outputs)):
        return None
    match node:
        case Node(Dot(((_,), (_,)), ((), ())) as dot, (_, weight)) if not weight.node.varies:
            return lambda operands, ending: _matrix_product(dot, operands[0], operands[1], ending)
        case Node(Conv() | ConvTranspose() as conv, (x, kernel)) if not kernel.node.varies:
            return _convolution_builder(conv, x, kernel, node.outputs[0])
        case Node(core.ReduceWindow() as pool, (x,)) if x.rank in (3, 4):
            return _pool_builder(pool, x, node.outputs[0])
    return None


def _convolution_builder(op: Conv | ConvTranspose, x: Value, kernel: Value, y: Value) -> Builder | None:
    if not core.is_static(sum(op.pads, ())) or math.prod(core.static(kernel.shape[:-2])) > _MAX_TAPS:
        return None
    slides = _slides(x.shape[1:], y.shape[1:], kernel.shape, op.strides, op.dilations, op.pads)
    if isinstance(op, ConvTranspose) and any(s.results < s.stride for s in slides):
        return None
    return lambda operands, ending: _convolution(op, slides, operands[0], operands[1], ending)


def _pool_builder(op: core.ReduceWindow, x: Value, y: Value) -> Builder | None:
    if not core.is_static(sum(op.pads, ())):
        return None
    first, *slides, last = _slides(x.shape, y.shape, op.window, op.strides, op.dilations, op.pads)
    if any(s != Slide(s.size, s.size, 1, 1, s.dilation, 0) for s in (first, last)) or not _is_short(slides):
        return None
    return lambda operands, ending: _depthwise(tuple(slides), operands[0], op.name, None, ending)


def _slides(
    sizes: core.Shape,
    counts: core.Shape,
    window: core.Shape,
    strides: Sequence[int],
    dilations: Sequence[int],
    pads: Sequence[tuple[core.Size, core.Size]],
) -> tuple[Slide, ...]:
    axes = zip(sizes, counts, window, strides, dilations, (before for before, _ in pads), strict=False)
    return tuple(Slide(*core.static(axis)) for axis in axes)


def _is_short(slides: Sequence[Slide]) -> bool:
    s = slides[-1]
    after = (s.results - 1) * s.stride + (s.taps - 1) * s.dilation - s.before - s.size
    return len(slides) <= 2 and s.taps <= MAX_SPELLED_TAPS and max(s.before, after) <= _MAX_EDGE


def _matrix_product(op: Dot, x: Value, weight: Value, ending: Ending) -> Kernel:
    ((summed,), (own,)), operands = op.contract, ending.operands
    depth, x = int(x.shape[summed]), core.moveaxis(x, summed, -1)
    rows = operands.view(x, [depth])
    matrix = core.reshape(core.moveaxis(unwidened(weight, FLOAT16), own, 0), (1, depth, -1))
    head = operands.processor, (ending.result,), int(x.size) // depth
    return Product(
        *head, rows, (), depth, 1, False, operands.panels(matrix), *ending.of(int(matrix.shape[2]))
    )


def _narrow_types(x: Value, weight: Value) -> tuple[DType, ...]:
    """The types from which a product's input and weight have been widened to int32, if both have."""
    if weight.node.varies or not x.op == weight.op == core.Convert(INT32):
        return ()
    return x.inputs[0].dtype, weight.inputs[0].dtype


def _byte_product(x: Value, weight: Value, ending: Ending) -> Kernel:
    """Without VNNI, the instruction on bytes would saturate, so the rows are widened to 16 bits."""
    operands = ending.operands
    word = 4 if operands.processor.has_vnni else 2
    spare, depth = -int(x.shape[-1]) % word, -(-int(x.shape[-1]) // word)
    x = core.pad_axis(core.convert(unwidened(x, UINT8), UINT8 if word == 4 else INT16), -1, 0, spare)
    matrix = core.reshape(core.pad_axis(weight.inputs[0], 0, 0, spare), (1, depth * word, -1))
    head, rows = (
        (operands.processor, (ending.result,), int(x.size // x.shape[-1])),
        operands.view(x, [depth * word]),
    )
    return Product(
        *head, rows, (), depth, 1, False, operands.panels(matrix, word), *ending.of(int(matrix.shape[2]))
    )


def _coded_product(op: core.PackedDot, given: Sequence[Value], ending: Ending) -> Kernel:
    (x, words, *rest), operands = given, ending.operands
    depth, columns = int(words.shape[0]) * core.WORD_BITS // op.bits, int(words.shape[1])
    block, parts = min(op.block, depth), dict(zip(op.parts, rest, strict=True))

    def panels(name: core.Part) -> Panels:
        part = core.convert(parts[name], FLOAT32)
        if name == "zeros" and part.size == 1:
            return Panels(operands.add(part), FLOAT32, 1, 1)
        return operands.panels(core.broadcast_to(part, (depth // block, columns))[None])

    rows = operands.view(core.pad_axis(x, -1, 0, depth - op.rows), [depth])
    head = operands.processor, (ending.result,), int(x.size) // op.rows, rows, depth, op.bits, block
    weights = operands.panels(words[None]), panels("scales"), panels("zeros")
    return CodedProduct(
        *head, *weights, panels("offsets") if "offsets" in parts else None, *ending.of(columns)
    )


def _convolution(
    op: Conv | ConvTranspose, slides: tuple[Slide, ...], x: Value, kernel: Value, ending: Ending
) -> Kernel:
    operands, transposed, word = ending.operands, isinstance(op, ConvTranspose), 1
    if x.dtype == INT32:
        x, kernel, word = core.convert(unwidened(x, INT16), INT16), kernel.inputs[0], 2
    depth, stored = int(x.shape[-1]) // op.groups, unwidened(kernel, FLOAT16)
    if transposed:
        grouped = core.moveaxis(core.reshape(stored, (-1, op.groups, depth, kernel.shape[-1])), 1, 0)
    else:
        grouped = core.moveaxis(
            core.reshape(stored, (-1, depth, op.groups, kernel.shape[-1] // op.groups)), 2, 0
        )
    columns = int(grouped.shape[-1])
    if depth == columns == 1 and not transposed and len(slides) <= 2:
        if not _is_short(slides):
            x, slides = _padded(x, slides)
        return _depthwise(slides, x, "sum", core.reshape(stored, (1, -1, op.groups)), ending)
    is_thin = x.shape[-1] <= FEW_CHANNELS and not transposed
    if is_thin:
        x, slides = _padded(x, slides)
    image = operands.view(x, core.static(x.shape[1:]), lambda steps: is_thin or steps[-1] == 1)
    head = operands.processor, (ending.result,), int(x.shape[0]), image, slides, depth // word
    finish = ending.finish(op.groups * columns)
    weights = operands.panels(grouped, word)
    is_plain = op.groups == word == 1 and not (transposed or ending.needs_whole_sums)
    if is_plain and _suits_winograd(x, slides, columns):
        matrices = operands.add(core.apply(ToWinograd(), operands[weights.operand]))
        return Winograd(*head, replace(weights, operand=matrices, dtype=FLOAT32), weights, finish)
    return Product(*head, op.groups, transposed, weights, finish, ending.real_rows(op.groups * columns))


def _padded(x: Value, slides: Sequence[Slide]) -> tuple[Value, tuple[Slide, ...]]:
    """Pads an image in its own layout, so that the kernel need not test each tap."""
    if not any(s.is_padded for s in slides):
        return x, tuple(slides)
    sizes = [(s.results - 1) * s.stride + (s.taps - 1) * s.dilation + 1 for s in slides]
    pads = [
        (0, 0),
        *((s.before, size - s.before - s.size) for s, size in zip(slides, sizes, strict=True)),
        (0, 0),
    ]
    if isinstance(x.op, core.Transpose):
        x = core.transpose(
            core.pad(x.inputs[0], [pads[x.op.perm.index(i)] for i in range(x.rank)]), x.op.perm
        )
    else:
        x = core.pad(x, pads)
    return x, tuple(s._replace(size=size, before=0) for s, size in zip(slides, sizes, strict=True))


def _suits_winograd(x: Value, slides: Sequence[Slide], columns: int) -> bool:
    patches, pixels = (math.prod(-(-s.results // size) for s in slides) for size in (4, 1))
    is_plain = [(s.taps, s.stride, s.dilation) for s in slides] == [(3, 1, 1)] * 2
    depth = int(x.shape[-1])
    has_width = min(depth, columns) >= _WINOGRAD_CHANNELS and depth * columns <= _MAX_WINOGRAD_MATRIX
    return is_plain and has_width and patches * int(x.shape[0]) >= _WINOGRAD_PATCHES and 8 * patches < pixels


def _depthwise(
    slides: tuple[Slide, ...], x: Value, combine: core.ReduceName, weight: Value | None, ending: Ending
) -> Kernel:
    assert combine == "sum" or combine == "max"
    operands, channels = ending.operands, int(x.shape[-1])
    slides = (Slide(1, 1, 1, 1, 1, 0), *slides)[-2:]
    image = operands.view(x, [*(s.size for s in slides), channels])
    weights = None if weight is None else operands.panels(weight, width=channels)
    head = operands.processor, (ending.result,), int(x.shape[0])
    return Depthwise(*head, image, slides, channels, combine, weights, ending.finish(channels))
