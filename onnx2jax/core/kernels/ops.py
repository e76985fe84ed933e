"""The kinds of kernel."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from onnx2jax.core.dim import product, static
from onnx2jax.core.dtypes import FLOAT32, Array, DType
from onnx2jax.core.graph import Op, TensorType
from onnx2jax.core.kernels.formulas import Formula
from onnx2jax.core.kernels.views import View
from onnx2jax.core.memory import aligned_zeros


@dataclass(frozen=True)
class Processor:
    """An x86-64 processor with AVX2, which has 8 lanes, or with AVX-512, which has 16."""

    lanes: int
    has_vnni: bool  # whether one instruction multiplies and adds four pairs of bytes
    cores: int

    @property
    def registers(self) -> int:
        return 2 * self.lanes

    @property
    def cache_bytes(self) -> int:
        """The usual size of a core's second-level cache, among processors with these instructions."""
        return 2**16 * self.lanes


@dataclass(frozen=True)
class Kernel(Op):
    """Work on `count` rows, images or heads that do not depend on each other. `vmap` makes more of them."""

    processor: Processor
    results: tuple[TensorType, ...]
    count: int

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return self.results


class Slide(NamedTuple):
    """How a window slides along one axis of an image. `before` is the padding at the axis's start."""

    size: int
    results: int
    taps: int
    stride: int
    dilation: int
    before: int

    @property
    def is_padded(self) -> bool:
        last = (self.results - 1) * self.stride + (self.taps - 1) * self.dilation - self.before
        return self.before > 0 or last >= self.size


@dataclass(frozen=True)
class Panels:
    """A weight of `columns` columns, stored as panels of `width` columns, each of which has all the rows.

    The last of several panels ends at the last column, and so may overlap the one before it.
    """

    operand: int
    dtype: DType
    columns: int
    width: int

    @property
    def count(self) -> int:
        return -(-self.columns // self.width)


@dataclass(frozen=True)
class ToPanels(Op):
    """Packs [group, *rows, column] as [group, panel, row, column], with `word` rows to a column.

    The rows may have several axes, since to merge those of a transposed kernel would take a copy.
    """

    width: int
    word: int

    def infer(self, *operands: TensorType) -> TensorType:
        groups, *rows, columns = operands[0].shape
        shape = groups, -(-columns // self.width), product(rows) // self.word, self.width, self.word
        return TensorType(operands[0].dtype, shape)

    def fold(self, *operands: Array) -> Array:
        (x,), width = operands, self.width
        packed = aligned_zeros(static(self.infer(TensorType(x.dtype, x.shape)).shape), x.dtype)
        whole, columns = x.shape[-1] // width, x.shape[-1]
        rows = x.reshape(*x.shape[:-2], -1, self.word, columns)
        panels = packed.reshape(*packed.shape[:2], *rows.shape[1:-2], width, self.word).swapaxes(-1, -2)
        source = np.moveaxis(rows[..., : whole * width].reshape(*rows.shape[:-1], whole, width), -2, 1)
        target = panels[:, :whole]
        if whole and self.word == 1 and x.strides[-1] == x.itemsize:  # a line moves much faster as one item
            source, target = (y.view(f"V{width * x.itemsize}") for y in (source, target))
        target[...] = source
        if whole < packed.shape[1]:
            panels[:, whole, ..., :columns] = rows[..., -width:]
        return packed

    def unpacked(self, packed: Array, columns: int) -> Array:
        """The inverse of `fold`, with the rows on one axis."""
        rows = packed.transpose(0, 2, 4, 1, 3).reshape(len(packed), -1, packed.shape[1] * self.width)
        if (overlap := -columns % self.width) == 0 or columns < self.width:
            return rows[..., :columns]
        return np.concatenate([rows[..., : -self.width], rows[..., overlap - self.width :]], 2)


@dataclass(frozen=True)
class Product(Kernel):
    """A convolution of channels-last images, or without `slides` a product of rows by a matrix.

    The weights are [group, panel, tap, depth, column]. With integers, the depth is counted in words of 32
    bits of `x`, and a weight has as many bytes as a word has elements.
    """

    x: View
    slides: tuple[Slide, ...]
    depth: int  # the input channels of one group
    groups: int
    transposed: bool
    weights: Panels
    finish: Formula  # from the sums to the result
    is_real: View | None  # false for the rows whose sums may be left at 0


@dataclass(frozen=True)
class Winograd(Kernel):
    """A 3×3 convolution of stride 1, in tiles of 4×4 pixels that take a quarter of the multiplications.

    `transformed` is [panel, 36, depth, column]. A tile in which one pixel dwarfs another, or is not finite,
    uses the plain `weights`, so that the pixel stays inside its own windows.
    """

    x: View
    slides: tuple[Slide, ...]
    depth: int
    transformed: Panels
    weights: Panels
    finish: Formula


WINOGRAD_POINTS = 0.625, 1.5  # with their negatives, 0 and infinity; they round less than 1 and 2 do


@dataclass(frozen=True)
class ToWinograd(Op):
    """Turns the panels of a 3×3 kernel into `Winograd`'s, with 36 matrices in float32 for each 9."""

    @staticmethod
    def factors() -> Array:
        """The share of each of the 9 taps in each of the 36 matrices."""
        points = [0, *(sign * point for point in WINOGRAD_POINTS for sign in (1, -1))]
        rows = [np.array([1, p, p * p]) / math.prod(p - q for q in points if q != p) for p in points]
        along = np.array([*rows, [0, 0, 1]])
        return np.kron(along, along).astype(FLOAT32)

    def infer(self, *operands: TensorType) -> TensorType:
        _, panels, rows, width, _ = operands[0].shape
        return TensorType(FLOAT32, (panels, 36, rows // 9, width))

    def fold(self, *operands: Array) -> Array:
        (x,) = operands
        result = aligned_zeros(static(self.infer(TensorType(x.dtype, x.shape)).shape), FLOAT32)
        taps = x.reshape(len(result), 9, *result.shape[2:]).astype(FLOAT32, copy=False)
        # Many small products, since for a large one BLAS would start threads and keep a buffer for each.
        np.matmul(self.factors(), taps.swapaxes(1, 2), out=result.swapaxes(1, 2))
        return result


MAX_SPELLED_TAPS = 31


@dataclass(frozen=True)
class Depthwise(Kernel):
    """A window over each channel of two-dimensional images: a convolution, or without weights a pool.

    A window that is wider than `MAX_SPELLED_TAPS` must have no padding at its sides.
    """

    x: View
    slides: tuple[Slide, ...]
    channels: int
    combine: Literal["sum", "max"]
    weights: Panels | None  # [tap, channel], as one panel
    finish: Formula


@dataclass(frozen=True)
class Rows(Kernel):
    """A formula on rows of `columns` elements, such as a normalisation or a softmax."""

    columns: int
    formula: Formula


@dataclass(frozen=True)
class ColumnSums(Kernel):
    """Sums a formula over each `length` rows in turn, in runs of `chunk` rows whose sums stay apart."""

    length: int
    chunk: int
    columns: int
    formula: Formula


_WIDEST = 16  # the lanes of a vector


class Piece(NamedTuple):
    """A box of a copy's result. It has so many `rows` for each of the kernel's `count`."""

    source: View
    target: View
    rows: int
    columns: int

    @property
    def is_straight(self) -> bool:
        """Whether a row is copied in whole vectors."""
        return self.source.steps in ((0,), (1,)) and self.target.steps == (1,)

    @property
    def is_turned(self) -> bool:
        """Whether its rows are the columns of its source, and are copied in squares."""
        size, step = self.source.rows[-1] if self.source.rows else (1, 0)
        return (
            not self.is_straight
            and (step, *self.target.steps) == (1, 1)
            and min(size, self.columns) >= _WIDEST
        )


@dataclass(frozen=True)
class Copy(Kernel):
    """Fills its result with pieces of its operands, as a Concat, a Pad or a Transpose does."""

    pieces: tuple[Piece, ...]


@dataclass(frozen=True)
class Attend(Kernel):
    """Attention for `count` heads: scores of queries and keys, a formula on them, and a product by values.

    `q` and `out` have a row for each query of each head. `k` and `v` have a row for each head, with steps
    from key to key and along a key. If there is a `length`, the keys from there on get no weight.
    """

    q: View
    k: View
    v: View
    out: View
    queries: int
    keys: int
    depth: int
    columns: int
    weigh: Formula  # from a row of scores to its probabilities
    length: View | None


@dataclass(frozen=True)
class CodedProduct(Kernel):
    """A product of rows by a quantized matrix, (codes - zeros) × scales + offsets, which stays packed.

    Each of the `words` holds the codes of consecutive rows, and each `block` rows share a row of the other
    parts. Zeros of one column serve all the weights.
    """

    x: View
    depth: int
    bits: int
    block: int
    words: Panels
    scales: Panels
    zeros: Panels
    offsets: Panels | None
    finish: Formula
    is_real: View | None


LOCAL = 2**16  # the operand number of a recurrence's first local row


class Stage(NamedTuple):
    """A part of a recurrence, which writes a formula to `target`. With `weights`, it first multiplies `x`."""

    target: View
    columns: int
    formula: Formula
    x: View | None = None
    depth: int = 0
    weights: Panels | None = None


@dataclass(frozen=True)
class Recurrence(Kernel):
    """A loop of `length` steps, such as a layer of an LSTM, for rows that never read each other.

    Each row has local rows of the types `local`, for its states and for what a step passes between stages.
    `timed` pairs each operand or result that has a slice for every step with the size of that slice.
    """

    length: int
    reverse: bool
    local: tuple[TensorType, ...]
    timed: tuple[tuple[int, int], ...]
    start: tuple[Stage, ...]
    step: tuple[Stage, ...]
    end: tuple[Stage, ...]
