"""Which form each convolution and pool takes on CPU. The choice depends on shapes alone.

`benchmarks/operators.py` times every form that applies, and is where the thresholds come from.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from onnx2jax import core
from onnx2jax.core import Conv, Graph, Node, Shape, Size, Value, dtypes
from onnx2jax.rewrite.conv_gradients import with_fast_gradients
from onnx2jax.rewrite.conv_products import im2col, patches
from onnx2jax.rewrite.conv_transpose import by_phases
from onnx2jax.rewrite.depthwise import depthwise
from onnx2jax.rewrite.pooling import shifted_slices
from onnx2jax.rewrite.transform import Rule
from onnx2jax.rewrite.winograd import TILE, winograd

Strategy: TypeAlias = Callable[[Conv, Value, Value, Shape], Value]

_MAX_TAPS = 81  # each is a term of the compiled loop
_MAX_POOL_TAPS = 27
_FEW_WINDOWS = 256
_MAX_COPY = 2**21  # elements that a strategy may spread its input into


def direct(op: Conv, x: Value, kernel: Value, shape: Shape) -> Value:
    return core.apply(op, x, kernel)


def applicable(op: Conv, x: Value, kernel: Value) -> list[Strategy]:
    """The strategies that compute this convolution."""
    if not core.is_static(kernel.shape) or 0 in kernel.shape or 0 in x.shape or not dtypes.is_float(x.dtype):
        return [direct]
    window, dense = kernel.shape[:-2], op.groups == 1
    axes = list(zip(window, op.strides, op.dilations, strict=True))
    sized = core.is_static(x.shape)
    conditions: dict[Strategy, bool] = {
        direct: True,
        depthwise: kernel.shape[-2] == 1 and core.product(window) <= _MAX_TAPS,
        patches: dense and all(width == 1 or (width, 1) == (stride, step) for width, stride, step in axes),
        im2col: dense and sized,
        winograd: dense and sized and axes == [(3, 1, 1)] * 2 and x.dtype.itemsize >= 4,
    }
    return [strategy for strategy, holds in conditions.items() if holds]


def choose(op: Conv, x: Value, kernel: Value, shape: Shape) -> Strategy:
    options = applicable(op, x, kernel)
    windows, channels = core.product(shape[:-1]), kernel.shape[-2:]
    if patches in options:
        return patches
    if depthwise in options and op.groups > 1:
        return depthwise
    if winograd in options and _suits_winograd(windows, *channels) and not _is_rounded(x):
        return winograd
    if im2col in options and _suits_im2col(windows, kernel.shape):
        return im2col
    return direct


def _suits_winograd(windows: Size, inputs: Size, outputs: Size) -> bool:
    """Enough channels to hide the transforms, and enough tiles to repay reading a kernel 4 times as large."""
    spread = windows * max(inputs, outputs) * 9 // 4
    return (
        min(inputs, outputs) >= 64
        and inputs * outputs <= 256**2
        and windows >= 12 * TILE**2
        and spread <= _MAX_COPY
    )


def _suits_im2col(windows: Size, kernel: Shape) -> bool:
    """XLA's own kernel is slow on small images, and in one dimension."""
    is_slow = windows <= _FEW_WINDOWS or (len(kernel) == 3 and kernel[-1] >= 128)
    return is_slow and windows * core.product(kernel[:-1]) <= _MAX_COPY


def _is_rounded(x: Value) -> bool:
    """Whether `x` holds integers, whose product must stay exact."""
    return isinstance(x.op, core.Convert) and dtypes.is_integer(x.node.inputs[0].dtype)


def _by_strategy(op: Conv, x: Value, kernel: Value) -> Value:
    shape = op.infer(x.type, kernel.type).shape
    return (direct if 0 in shape else choose(op, x, kernel, shape))(op, x, kernel, shape)


def convolve(op: Conv, x: Value, kernel: Value) -> Value:
    """The forms that are matrix products have fast gradients already."""
    y = _by_strategy(op, x, kernel)
    if not core.is_static(x.shape + kernel.shape) or not y.size or not x.node.varies or x.dtype.itemsize < 4:
        return y
    strategy = choose(op, x, kernel, y.shape)
    is_plain = op.groups == 1 if strategy is direct else strategy is depthwise and op.groups == y.shape[-1]
    return with_fast_gradients(op, x, kernel, y, _by_strategy) if is_plain and dtypes.is_float(x.dtype) else y


def cpu_strategies(graph: Graph) -> Rule:
    return _strategy


def _strategy(node: Node, operands: Sequence[Value]) -> Value | None:
    op, shape = node.op, node.outputs[0].shape
    if any(0 in x.shape for x in (*operands, *node.outputs)):
        return None
    match op:
        case Conv():
            return convolve(op, *operands)
        case core.ConvTranspose(groups=1) if set(op.dilations) == {1} and core.is_static(operands[1].shape):
            return by_phases(op, operands[0], operands[1], convolve)
        case core.ReduceWindow() if core.product(op.window) <= _MAX_POOL_TAPS:
            return shifted_slices(op, operands[0], shape)
    return None
