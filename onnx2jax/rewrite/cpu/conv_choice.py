"""Chooses the form of each convolution on a CPU, from its shapes and the target."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from math import prod
from typing import TypeAlias

from onnx2jax import core
from onnx2jax.core import Conv, Node, Shape, Value, dtypes
from onnx2jax.rewrite.choice import Choice
from onnx2jax.rewrite.common.whole_sums import holds_integers, needs_whole_sums
from onnx2jax.rewrite.cpu.conv_costs import ESTIMATES, Sizes
from onnx2jax.rewrite.cpu.conv_depthwise import depthwise
from onnx2jax.rewrite.cpu.conv_gradients import with_fast_gradients
from onnx2jax.rewrite.cpu.conv_groups import FEW_GROUPS, by_groups, by_vectors_of_groups, side_by_side
from onnx2jax.rewrite.cpu.conv_overlaps import by_overlaps, overlaps
from onnx2jax.rewrite.cpu.conv_products import by_taps, im2col, patches
from onnx2jax.rewrite.cpu.conv_ranks import by_planes, one_row
from onnx2jax.rewrite.cpu.conv_rows import by_joined_rows
from onnx2jax.rewrite.cpu.conv_transpose import by_phases
from onnx2jax.rewrite.cpu.conv_winograd import SPAN, by_row_tiles, by_square_tiles
from onnx2jax.rewrite.cpu.costs import SMALL_CHANNELS
from onnx2jax.rewrite.rules import Site, only_on
from onnx2jax.rewrite.target import Target

_Form: TypeAlias = Callable[[Conv, Value, Value, Shape], Value]

_MAX_TERMS = 81  # the most that one compiled loop adds up
_MAX_PRODUCTS = 9  # the most matrix products that one convolution becomes
_MAX_COPY = 2**23  # elements that a form may spread a tensor into
_WINOGRAD = ("row_tiles", "small_tiles", "large_tiles", "side_by_side")  # side_by_side may use the tiles


@only_on(Conv, core.ConvTranspose)
def choose_convolutions(node: Node, site: Site) -> Value | None:
    """Replaces a convolution, or a transposed one, with the form that the target expects to be fastest."""
    if any(0 in x.shape for x in (*node.inputs, *node.outputs)):
        return None
    # A generated kernel before or after it would hide that its sums must be whole.
    plain_sums = site.target.kernels is not None or needs_whole_sums(node, site.users)
    match node:
        case Node(Conv() as op, (x, kernel)):
            return _convolve(site.target, op, x, kernel, plain_sums)
        case Node(core.ConvTranspose(groups=1) as op, (x, kernel)) if set(op.dilations) == {1}:
            convolve = partial(_convolve, site.target, plain_sums=plain_sums)
            return by_phases(op, x, kernel, convolve) if core.is_static(kernel.shape) else None
    return None


def forms_for(target: Target) -> Mapping[str, _Form]:
    """Every form of a convolution, by name. One that is built on others chooses theirs in turn."""
    return {
        "direct": lambda op, x, kernel, shape: core.apply(op, x, kernel),
        "patches": patches,
        "depthwise": depthwise,
        "joined_rows": partial(by_joined_rows, lanes=target.lanes),
        "im2col": im2col,
        "by_taps": by_taps,
        "overlaps": by_overlaps,
        "across_groups": by_vectors_of_groups,
        "groups": partial(
            by_groups, convolve=partial(_convolve, target, plain_sums=True), merges=not target.is_partitioned
        ),
        "side_by_side": partial(side_by_side, convolve=partial(_convolve, target)),
        "row_tiles": partial(by_row_tiles, convolve=partial(_in_best_form, target)),
        "small_tiles": partial(by_square_tiles, span=4),
        "large_tiles": partial(by_square_tiles, span=SPAN),
        "one_row": one_row,
        "planes": partial(by_planes, convolve=partial(_in_best_form, target)),
    }


def _obvious(op: Conv, x: Value, kernel: Value, shape: Shape) -> str | None:
    """The form that is best whatever the sizes are, or the only usable one. None if there is a choice."""
    if not core.is_static(kernel.shape) or 0 in (*kernel.shape, *x.shape, *shape):
        return "direct"
    if not dtypes.is_float(x.dtype):
        return "direct"
    window = kernel.shape[:-2]
    axes = zip(window, op.strides, op.dilations, strict=True)
    if op.groups == 1 and all(taps == 1 or (taps, 1) == (stride, step) for taps, stride, step in axes):
        return "patches"
    if op.groups > 1 == kernel.shape[-2] and core.product(window) <= _MAX_TERMS:
        return "depthwise"
    if not core.is_static(x.shape):
        return "direct"
    if len(window) == 1 and op.groups > 1:
        return "direct"
    if len(window) > 2:
        return "groups" if op.groups > 1 else "planes" if x.dtype.itemsize >= 4 else "direct"
    return None


def _candidates(op: Conv, s: Sizes, is_wide: bool) -> list[str]:
    """The names of the forms that apply to a convolution in one or two dimensions.

    `is_wide` says that its type has at least 32 bits, which the forms that add up partial results need.
    """
    may_copy = s.groups == 1 and s.written * s.taps * s.inputs <= _MAX_COPY
    if len(s.window) == 1:
        return ["one_row" if op.strides == (1,) else "direct", *["im2col"] * may_copy]
    dense, axes = s.groups == 1, zip(s.window, op.strides, op.dilations, strict=True)
    # With a few channels, Winograd's transforms cost more than its products save.
    may_tile = dense and is_wide and min(s.inputs, s.outputs) >= 24
    down, across = (taps if may_tile and taps > 1 == stride == step else SPAN for taps, stride, step in axes)
    in_stages = s.target.keeps_barriers  # or XLA would compute one stage again for each term of the next
    spread = s.read * s.taps * s.outputs * s.groups
    is_mostly_padding = max(op.strides) == 1 and 2 * s.batch * sum(s.overlaps) < s.written * s.taps
    conditions = {
        "direct": dense,
        "groups": not dense,
        "side_by_side": 1 < s.groups <= FEW_GROUPS and min(s.inputs, s.outputs) > SMALL_CHANNELS,
        "joined_rows": dense and s.inputs <= SMALL_CHANNELS and op.dilations[1] == 1,
        "im2col": may_copy,
        "by_taps": (dense or in_stages) and is_wide and s.taps <= _MAX_TERMS and spread <= _MAX_COPY,
        "overlaps": dense and is_wide and is_mostly_padding and len(s.overlaps) <= _MAX_PRODUCTS,
        "across_groups": in_stages and not dense and is_wide and s.taps * s.inputs <= _MAX_TERMS,
        "row_tiles": down < SPAN,
        "small_tiles": in_stages and max(down, across) < 4,
        "large_tiles": in_stages and max(down, across) < SPAN,
    }
    return [name for name, holds in conditions.items() if holds]


def _estimate(name: str, op: Conv, s: Sizes, is_wide: bool) -> float:
    if name != "side_by_side":
        return ESTIMATES[name](s)
    one = replace(s, groups=1)
    return s.groups * min(ESTIMATES[form](one) for form in _candidates(op, one, is_wide)) + s.ending()


def convolution_choice(target: Target, op: Conv, x: Value, kernel: Value, plain_sums: bool = False) -> Choice:
    """The forms that apply to a convolution, with their estimated times.

    `plain_sums` rules out Winograd's method. A part of a convolution needs that, as the whole
    may be of integers.
    """
    shape, forms = op.infer(x.type, kernel.type).shape, forms_for(target)
    if (name := _obvious(op, x, kernel, shape)) is not None:
        estimates = {name: 0.0}
    else:
        (batch, *space, _), (*window, inputs, outputs) = core.static(x.shape), core.static(kernel.shape)
        padded = tuple(int(size + low + high) for size, (low, high) in zip(space, op.pads, strict=True))
        channels = inputs, outputs // op.groups, op.groups
        inside = tuple(prod(axis.size for axis in tap) for tap in overlaps(op, space, window))
        sizes = Sizes(
            target, batch, padded, core.static(shape[1:-1]), tuple(window), op.strides, *channels, inside
        )
        # The test that guards Winograd's method reads the whole batch, so devices would wait for each other.
        is_unwanted = target.is_partitioned or target.is_lean  # its tiles also take several times the memory
        ruled_out = _WINOGRAD if plain_sums or is_unwanted or holds_integers(x) else ()
        names = (name for name in _candidates(op, sizes, x.dtype.itemsize >= 4) if name not in ruled_out)
        estimates = {name: _estimate(name, op, sizes, x.dtype.itemsize >= 4) for name in names}
    bound = {name: partial(_applied, forms[name], op, shape) for name in estimates}
    return Choice(op, x, kernel, bound, estimates)


def _applied(form: _Form, op: Conv, shape: Shape, x: Value, kernel: Value) -> Value:
    return form(op, x, kernel, shape)


def _in_best_form(target: Target, op: Conv, x: Value, kernel: Value) -> Value:
    """Computes a part of a convolution, or a gradient, in its cheapest form other than Winograd's.

    JAX would take seconds to transpose Winograd's steps.
    """
    choice = convolution_choice(target, op, x, kernel, plain_sums=True)
    return choice.forms[choice.cheapest](x, kernel)


def _convolve(target: Target, op: Conv, x: Value, kernel: Value, plain_sums: bool = False) -> Value:
    """The convolution in its chosen form, with gradients spelled out unless it is a matrix product."""
    choice = convolution_choice(target, op, x, kernel, plain_sums)
    name = choice.cheapest if plain_sums else target.pick(choice)
    form, shape = choice.forms[name], op.infer(x.type, kernel.type).shape
    if name == "depthwise":
        has_rule = op.groups == shape[-1]
    else:
        has_rule = op.groups == 1 and name not in ("patches", "im2col")
    is_sized = core.is_static(x.shape + kernel.shape) and 0 not in shape
    if not (has_rule and is_sized and x.node.varies and x.dtype in (dtypes.FLOAT32, dtypes.FLOAT64)):
        return form(x, kernel)
    y = form(core.stop_gradient(x), core.stop_gradient(kernel))
    return with_fast_gradients(op, x, kernel, y, partial(_in_best_form, target))
