"""What each form of a convolution costs, as the sum of the kernels that it runs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import TypeAlias

from onnx2jax.rewrite.cpu import costs
from onnx2jax.rewrite.cpu.conv_groups import merge_count
from onnx2jax.rewrite.cpu.conv_rows import computed_outputs
from onnx2jax.rewrite.target import Target


@dataclass(frozen=True)
class Sizes:
    """The sizes of a convolution that its cost depends on. The channels are those of one group."""

    target: Target
    batch: int
    padded: tuple[int, ...]
    result: tuple[int, ...]
    window: tuple[int, ...]
    strides: tuple[int, ...]
    inputs: int
    outputs: int
    groups: int
    overlaps: tuple[int, ...]  # for each tap, how many results see the image through it, at stride 1

    @property
    def read(self) -> int:
        """The number of input pixels that it reads, padding included."""
        return self.batch * prod(self.padded)

    @property
    def written(self) -> int:
        return self.batch * prod(self.result)

    @property
    def taps(self) -> int:
        return prod(self.window)

    def padding(self) -> float:
        """The time to pad the input, in the loop that makes it, which every form must run."""
        return costs.loop(self.target, self.read, self.inputs * self.groups)

    def ending(self, terms: int = 1) -> float:
        """The time of the loop that adds the bias, and also the last `terms` of the convolution."""
        return costs.loop(self.target, self.written, self.outputs * self.groups, terms)

    def guarding(self) -> float:
        """The time to test the input for pixels that Winograd's method would spread."""
        return costs.loop(self.target, self.read, self.inputs)

    def fetching(self, taps: int | None = None) -> float:
        return costs.time_to_fetch_weight(
            self.target, (taps or self.taps) * self.inputs * self.outputs * self.groups
        )


def _direct(s: Sizes) -> float:
    kernel = costs.convolution(s.target, s.written, s.result[-1], s.taps, s.inputs, s.outputs)
    if prod(s.result) < s.taps:  # XLA takes the smaller operand for the kernel, and reverses the other
        kernel += costs.shuffle(s.target, s.taps * s.inputs * s.outputs)
    return s.padding() + s.fetching() + kernel + s.ending()


def _joined_rows(s: Sizes) -> float:
    run, outputs = s.window[1] * s.inputs, computed_outputs(s.outputs, s.target.lanes)
    kernel = costs.convolution(s.target, s.written, s.result[1], s.window[0], run, outputs)
    return s.padding() + s.fetching() + kernel + s.ending()


def _im2col(s: Sizes) -> float:
    size = s.written * s.taps * s.inputs
    copies = costs.gather(s.target, s.written * s.taps, s.inputs) + costs.scratch(size)
    product = costs.product(s.target, s.written, s.taps * s.inputs, s.outputs)
    return s.padding() + copies + s.fetching() + product + s.ending()


def _by_taps(s: Sizes) -> float:
    product = costs.product(s.target, s.read, s.inputs, s.taps * s.outputs, s.groups)
    product += costs.scratch(s.read * s.groups * (s.inputs + s.taps * s.outputs))
    if s.groups == 1:
        return s.padding() + s.fetching() + product + s.ending(s.taps)
    before = costs.loop(s.target, s.read * s.groups, s.inputs)
    return before + s.fetching() + product + costs.loop(s.target, s.written * s.groups, s.outputs, s.taps)


def _overlaps(s: Sizes) -> float:
    def tap(rows: int) -> float:
        product = min(costs.layer(s.target, rows, s.inputs, s.outputs).values())
        return costs.loop(s.target, rows, s.inputs) + product + s.ending(2)

    return sum(tap(s.batch * size) for size in s.overlaps) + s.ending(s.taps)


def _across_groups(s: Sizes) -> float:
    moves = sum(costs.shuffle(s.target, n * s.groups) for n in (s.read * s.inputs, s.written * s.outputs))
    return s.padding() + moves + costs.loop(s.target, s.written * s.outputs, s.groups, s.taps * s.inputs)


def _groups(s: Sizes) -> float:
    count = merge_count(s.groups, s.inputs)
    one = replace(s, inputs=s.inputs * count, outputs=s.outputs * count, groups=1)
    each = min(_direct(one), _im2col(one)) + costs.STEP
    return s.padding() + s.groups // count * each + 2 * s.ending()


def _row_tiles(s: Sizes, span: int = 6) -> float:
    count = -(-s.result[0] // (span + 1 - s.window[0]))
    rows, taps = s.batch * count * prod(s.padded[1:]), s.taps // s.window[0]
    mix = costs.loop(s.target, rows, s.inputs, span)
    each = mix + costs.convolution(s.target, rows // prod(s.strides), rows, taps, s.inputs, s.outputs)
    return s.padding() + s.guarding() + s.fetching(span * taps) + span * each + s.ending(span)


def _square_tiles(s: Sizes, span: int) -> float:
    down, across = (-(-size // (span + 1 - taps)) for size, taps in zip(s.result, s.window, strict=True))
    strips, tiles = s.batch * span * down, s.batch * down * across
    mixes = [(strips * s.padded[1], s.inputs), (span**2 * tiles, s.inputs), (strips * s.result[1], s.outputs)]
    transforms = sum(costs.loop(s.target, rows, width, span) for rows, width in mixes)
    product = min(costs.layer(s.target, tiles, s.inputs, s.outputs, span**2).values())
    product += costs.scratch(2 * span**2 * tiles * max(s.inputs, s.outputs))
    return s.padding() + s.guarding() + transforms + product + s.ending(span)


Estimate: TypeAlias = Callable[[Sizes], float]

ESTIMATES: Mapping[str, Estimate] = {
    "direct": _direct,
    "one_row": _direct,
    "joined_rows": _joined_rows,
    "im2col": _im2col,
    "by_taps": _by_taps,
    "overlaps": _overlaps,
    "across_groups": _across_groups,
    "groups": _groups,
    "row_tiles": _row_tiles,
    "small_tiles": partial(_square_tiles, span=4),
    "large_tiles": partial(_square_tiles, span=6),
}
