"""Turns a product by a weight, a convolution or a pool into a kernel, with the elementwise steps after it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from onnx2jax import core
from onnx2jax.core import Conv, ConvTranspose, Dot, Node, TensorType, Value
from onnx2jax.core.dtypes import FLOAT32, FLOAT64, INT8, INT32, UINT8
from onnx2jax.core.kernels.formulas import INT16, Formula
from onnx2jax.core.kernels.ops import (
    WINOGRAD_POINTS,
    CodedProduct,
    Depthwise,
    Kernel,
    Panels,
    Product,
    Slide,
    Winograd,
)
from onnx2jax.core.kernels.views import View
from onnx2jax.rewrite.cpu.conv_transpose import by_phases
from onnx2jax.rewrite.kernels.operands import Operands
from onnx2jax.rewrite.kernels.regions import is_sized
from onnx2jax.rewrite.rules import Site

_FEW_CHANNELS = 8  # an image with no more is read in whatever layout it has
_MAX_TAPS = 1024  # each has an address for every row of a task
_MAX_ACROSS, _MAX_EDGE = 31, 32  # a depthwise line's taps and padding, which its code spells out
# With fewer, Winograd's transforms or its larger weights cost too much.
_WINOGRAD_CHANNELS, _WINOGRAD_PATCHES = 16, 12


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


def narrow_transposed(node: Node, site: Site) -> Value | None:
    """Gives a transposed convolution with few channels a set of them for each phase, to fill its vectors."""
    match node:
        case Node(ConvTranspose(groups=1) as op, (x, kernel)) if set(op.dilations) == {1} and is_sized(node):
            is_narrow = kernel.shape[-1] <= _FEW_CHANNELS and math.prod(op.strides) > 1
            return by_phases(op, x, kernel, core.apply) if is_narrow and not kernel.node.varies else None
    return None


def builder_for(node: Node) -> Builder | None:
    """The function that builds the node's kernel from its operands, or None if it has no kernel."""
    match node:
        case Node(core.PackedDot(code_type=None, transposed=False) as op, (x, *_)) if x.dtype == FLOAT32:
            if {"scales", "zeros", "offsets"}.issuperset(op.parts) and node.outputs[0].dtype == FLOAT32:
                return lambda operands, ending: _coded_product(op, operands, ending)
        case Node(Dot(((summed,), (0,)), ((), ())), (x, weight)) if (
            _are_bytes(x, weight) and summed == x.rank - 1
        ):
            return lambda operands, ending: _byte_product(operands[0].inputs[0], operands[1], ending)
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
    return len(slides) <= 2 and s.taps <= _MAX_ACROSS and max(s.before, after) <= _MAX_EDGE


def _matrix_product(op: Dot, x: Value, weight: Value, ending: Ending) -> Kernel:
    ((summed,), (own,)), operands = op.contract, ending.operands
    depth, x = int(x.shape[summed]), core.moveaxis(x, summed, -1)
    rows, matrix = operands.view(x, [depth]), core.reshape(core.moveaxis(weight, own, 0), (1, depth, -1))
    head = operands.processor, (ending.result,), int(x.size) // depth
    return Product(
        *head, rows, (), depth, 1, False, operands.panels(matrix), *ending.of(int(matrix.shape[2]))
    )


def _are_bytes(x: Value, weight: Value) -> bool:
    """Whether they are unsigned bytes and a weight of signed ones, which have been widened to 32 bits."""
    sources = [y.inputs[0].dtype for y in (x, weight) if y.op == core.Convert(INT32)]
    return sources == [UINT8, INT8] and not weight.node.varies


def _byte_product(x: Value, weight: Value, ending: Ending) -> Kernel:
    """Without VNNI, the instruction on bytes would saturate, so the rows are widened to 16 bits."""
    operands = ending.operands
    word = 4 if operands.processor.has_vnni else 2
    spare, depth = -int(x.shape[-1]) % word, -(-int(x.shape[-1]) // word)
    x = core.pad_axis(x if word == 4 else core.convert(x, INT16), -1, 0, spare)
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
        return operands.panels(core.broadcast_to(part, (1, depth // block, columns)))

    rows = operands.view(core.pad_axis(x, -1, 0, depth - op.rows), [depth])
    head = operands.processor, (ending.result,), int(x.size) // op.rows, rows, depth, op.bits, block
    weights = operands.panels(words[None]), panels("scales"), panels("zeros")
    return CodedProduct(
        *head, *weights, panels("offsets") if "offsets" in parts else None, *ending.of(columns)
    )


def _convolution(
    op: Conv | ConvTranspose, slides: tuple[Slide, ...], x: Value, kernel: Value, ending: Ending
) -> Kernel:
    operands, transposed, depth = (
        ending.operands,
        isinstance(op, ConvTranspose),
        int(x.shape[-1]) // op.groups,
    )
    if transposed:
        grouped = core.moveaxis(core.reshape(kernel, (-1, op.groups, depth, kernel.shape[-1])), 1, 0)
    else:
        grouped = core.moveaxis(
            core.reshape(kernel, (-1, depth, op.groups, kernel.shape[-1] // op.groups)), 2, 0
        )
    columns = int(grouped.shape[-1])
    if depth == columns == 1 and not transposed and _is_short(slides):
        return _depthwise(slides, x, "sum", core.reshape(kernel, (1, -1, op.groups)), ending)
    is_thin = x.shape[-1] <= _FEW_CHANNELS and not transposed
    if is_thin:
        x, slides = _padded(x, slides)
    image = operands.view(x, core.static(x.shape[1:]), lambda steps: is_thin or steps[-1] == 1)
    head, finish = (
        (operands.processor, (ending.result,), int(x.shape[0]), image, slides, depth),
        ending.finish(op.groups * columns),
    )
    weights = operands.panels(core.reshape(grouped, (op.groups, -1, columns)))
    if op.groups == 1 and not (transposed or ending.needs_whole_sums) and _suits_winograd(x, slides, columns):
        return Winograd(*head, operands.panels(_transformed(kernel)), weights, finish)
    return Product(*head, op.groups, transposed, weights, finish, ending.real_rows(op.groups * columns))


def _padded(x: Value, slides: Sequence[Slide]) -> tuple[Value, tuple[Slide, ...]]:
    """Pads an image in its own layout, so that the kernel need not test each tap of a few channels."""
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
    is_wide = min(int(x.shape[-1]), columns) >= _WINOGRAD_CHANNELS
    return is_plain and is_wide and patches * int(x.shape[0]) >= _WINOGRAD_PATCHES and 8 * patches < pixels


def _transformed(kernel: Value) -> Value:
    """Winograd's form of a 3×3 kernel, as one group of 36 matrices."""
    points = [0, *(sign * point for point in WINOGRAD_POINTS for sign in (1, -1))]
    rows = [np.array([1, p, p * p]) / math.prod(p - q for q in points if q != p) for p in points]
    along = np.array([*rows, [0, 0, 1]], FLOAT64)
    both = core.constant(np.kron(along, along), FLOAT32)
    return core.reshape(both @ core.reshape(kernel, (9, -1)), (1, -1, kernel.shape[-1]))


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
