"""Chooses the form, or strategy, of each convolution on a CPU. The choice depends on shapes alone.

`benchmarks/operators.py` times every form that applies, and is where the thresholds come from.
"""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

from onnx2jax import core
from onnx2jax.core import Conv, Node, Shape, Size, Value, dtypes
from onnx2jax.rewrite.cpu.conv_depthwise import depthwise
from onnx2jax.rewrite.cpu.conv_gradients import with_fast_gradients
from onnx2jax.rewrite.cpu.conv_groups import by_groups
from onnx2jax.rewrite.cpu.conv_products import im2col, patches
from onnx2jax.rewrite.cpu.conv_ranks import by_planes, one_row
from onnx2jax.rewrite.cpu.conv_transpose import by_phases
from onnx2jax.rewrite.cpu.conv_winograd import SPAN, by_tiles
from onnx2jax.rewrite.rules import Site

Strategy: TypeAlias = Callable[[Conv, Value, Value, Shape], Value]

_MAX_TAPS = 81  # each is a term of the compiled loop
_FEW_WINDOWS = 256
_MAX_COPY = 2**21  # elements that a strategy may spread its input into


def choose_convolutions(node: Node, site: Site) -> Value | None:
    if any(0 in x.shape for x in (*node.inputs, *node.outputs)):
        return None
    match node:
        case Node(Conv() as op, (x, kernel)):
            return convolve(op, x, kernel)
        case Node(core.ConvTranspose(groups=1) as op, (x, kernel)) if set(op.dilations) == {1}:
            return by_phases(op, x, kernel, convolve) if core.is_static(kernel.shape) else None
    return None


def direct(op: Conv, x: Value, kernel: Value, shape: Shape) -> Value:
    return core.apply(op, x, kernel)


def winograd(op: Conv, x: Value, kernel: Value, shape: Shape) -> Value:
    return by_tiles(op, x, kernel, shape, _by_strategy)


def planes(op: Conv, x: Value, kernel: Value, shape: Shape) -> Value:
    return by_planes(op, x, kernel, shape, partial(_by_strategy, plain_sums=True))


def groups(op: Conv, x: Value, kernel: Value, shape: Shape) -> Value:
    return by_groups(op, x, kernel, shape, partial(convolve, plain_sums=True))


def applicable(op: Conv, x: Value, kernel: Value) -> list[Strategy]:
    """The strategies that compute this convolution."""
    if not core.is_static(kernel.shape) or 0 in kernel.shape or 0 in x.shape or not dtypes.is_float(x.dtype):
        return [direct]
    window, dense = kernel.shape[:-2], op.groups == 1
    axes = list(zip(window, op.strides, op.dilations, strict=True))
    sized, is_wide = core.is_static(x.shape), x.dtype.itemsize >= 4
    conditions: dict[Strategy, bool] = {
        direct: True,
        depthwise: kernel.shape[-2] == 1 and core.product(window) <= _MAX_TAPS,
        patches: dense and all(width == 1 or (width, 1) == (stride, step) for width, stride, step in axes),
        im2col: dense and sized,
        winograd: dense and sized and is_wide and 1 < window[0] < SPAN and axes[0][1:] == (1, 1),
        one_row: dense and sized and len(axes) == 1,
        planes: dense and sized and is_wide and len(axes) > 2,
        groups: not dense and sized,
    }
    return [strategy for strategy, holds in conditions.items() if holds]


def choose(op: Conv, x: Value, kernel: Value, shape: Shape, plain_sums: bool = False) -> Strategy:
    """`plain_sums` rules out Winograd. A part of a convolution needs it: the whole may be of integers."""
    options = [direct] if 0 in shape else applicable(op, x, kernel)
    windows, is_image = core.product(shape[:-1]), kernel.rank > 3
    may_round = not plain_sums and not _holds_integers(x)
    suited: dict[Strategy, bool] = {  # the best first
        patches: True,
        depthwise: op.groups > 1,
        groups: is_image,
        winograd: winograd in options and is_image and may_round and _suits_winograd(windows, kernel.shape),
        im2col: im2col in options and is_image and _suits_im2col(windows, kernel.shape),
        one_row: op.strides == (1,),
        planes: True,
        direct: True,
    }
    return next(strategy for strategy, suits in suited.items() if suits and strategy in options)


def _suits_winograd(windows: Size, kernel: Shape) -> bool:
    """Enough channels to hide the transforms, and enough tiles to repay reading a larger kernel."""
    return min(kernel[-2:]) >= 24 and windows >= 192


def _suits_im2col(windows: Size, kernel: Shape) -> bool:
    """XLA's own kernel is slow on small images."""
    return windows <= _FEW_WINDOWS and windows * core.product(kernel[:-1]) <= _MAX_COPY


def _holds_integers(x: Value) -> bool:
    """Their product must stay exact."""
    return isinstance(x.op, core.Convert) and dtypes.is_integer(x.inputs[0].dtype)


def _by_strategy(op: Conv, x: Value, kernel: Value, plain_sums: bool = False) -> Value:
    shape = op.infer(x.type, kernel.type).shape
    return choose(op, x, kernel, shape, plain_sums)(op, x, kernel, shape)


def convolve(op: Conv, x: Value, kernel: Value, plain_sums: bool = False) -> Value:
    """With its gradients spelled out, unless it is a matrix product, whose own are fast."""
    shape = op.infer(x.type, kernel.type).shape
    strategy = choose(op, x, kernel, shape, plain_sums)
    if strategy is depthwise:
        has_rule = op.groups == shape[-1]
    else:
        has_rule = op.groups == 1 and strategy not in (patches, im2col)
    is_sized = core.is_static(x.shape + kernel.shape) and 0 not in shape
    if not (has_rule and is_sized and x.node.varies and x.dtype in (dtypes.FLOAT32, dtypes.FLOAT64)):
        return strategy(op, x, kernel, shape)
    y = strategy(op, core.stop_gradient(x), core.stop_gradient(kernel), shape)
    # JAX transposes a gradient twice, which takes seconds for Winograd's many steps.
    return with_fast_gradients(op, x, kernel, y, partial(_by_strategy, plain_sums=True))
