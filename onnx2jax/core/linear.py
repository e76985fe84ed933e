"""Products, convolutions and transforms. Convolutions are channels-last."""

from collections.abc import Sequence
from dataclasses import dataclass

from onnx2jax.core.checks import broadcast_shapes, check_sizes, common_dtype, common_shape
from onnx2jax.core.dim import Size, differ
from onnx2jax.core.dtypes import DType
from onnx2jax.core.elementwise import check_kind
from onnx2jax.core.errors import ShapeError
from onnx2jax.core.graph import Op, TensorType, Value, apply
from onnx2jax.core.layout import broadcast_to, reshape, window_count, without
from onnx2jax.core.sources import full

AxisPair = tuple[tuple[int, ...], tuple[int, ...]]


@dataclass(frozen=True)
class Dot(Op):
    """A general matrix product, which sums over the `contract` axes and pairs up the `batch` axes.

    The result's axes are the batch axes, then the left operand's free ones, then the right's.
    """

    contract: AxisPair
    batch: AxisPair = ((), ())
    dtype: DType | None = None  # the type of the sums and the result; None for the operands' type

    def infer(self, *operands: TensorType) -> TensorType:
        a, b = operands
        check_kind("a matrix product", a, "ifc")
        for i, j in zip(*self.contract, strict=True):
            if differ(a.shape[i], b.shape[j]):
                raise ShapeError(f"cannot contract {a} with {b}: {a.shape[i]} is not {b.shape[j]}")
        sides = list(zip(operands, self.batch, self.contract, strict=True))
        batch = common_shape("a product's batch", *(tuple(x.shape[i] for i in axes) for x, axes, _ in sides))
        left, right = (without(x.shape, paired + summed) for x, paired, summed in sides)
        dtype = common_dtype("a matrix product", a, b)
        return TensorType(dtype if self.dtype is None else self.dtype, batch + left + right)


@dataclass(frozen=True)
class _Convolution(Op):
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[tuple[Size, Size], ...]
    groups: int = 1
    dtype: DType | None = None  # the type of the sums and the result; None for the operands' type

    def _checked_dtype(self, x: TensorType, kernel: TensorType, channels: Size, grouped: Size) -> DType:
        check_kind("a convolution", x, "if")
        common_dtype("a convolution", x, kernel)
        if differ(x.shape[-1], channels):
            raise ShapeError(f"the input has {x.shape[-1]} channels, but the kernel expects {channels}")
        if differ(grouped % self.groups, 0):
            raise ShapeError(f"{grouped} channels cannot be split into {self.groups} groups")
        return x.dtype if self.dtype is None else self.dtype


@dataclass(frozen=True)
class Conv(_Convolution):
    """Convolves an input [batch, *space, in] with a kernel [*window, in / groups, out]."""

    def infer(self, *operands: TensorType) -> TensorType:
        x, kernel = operands
        dtype = self._checked_dtype(x, kernel, kernel.shape[-2] * self.groups, kernel.shape[-1])
        axes = zip(x.shape[1:-1], kernel.shape[:-2], self.strides, self.dilations, self.pads, strict=True)
        return TensorType(dtype, (x.shape[0], *(window_count(*axis) for axis in axes), kernel.shape[-1]))


@dataclass(frozen=True)
class ConvTranspose(_Convolution):
    """The transposed convolution of an input [batch, *space, in] with a kernel [*window, in, out / groups].

    Input position i and kernel position k add to output position i * stride + k * dilation.
    Then `pads` are cropped from the ends; a negative amount adds zeros.
    """

    def infer(self, *operands: TensorType) -> TensorType:
        x, kernel = operands
        dtype = self._checked_dtype(x, kernel, kernel.shape[-2], kernel.shape[-2])
        axes = zip(x.shape[1:-1], kernel.shape[:-2], self.strides, self.dilations, self.pads, strict=True)
        space = [
            (n - 1) * stride + (k - 1) * step + 1 - low - high for n, k, stride, step, (low, high) in axes
        ]
        return TensorType(dtype, check_sizes((x.shape[0], *space, kernel.shape[-1] * self.groups)))


@dataclass(frozen=True)
class Fft(Op):
    """The complex Fourier transform along the last axis. The inverse divides by the length."""

    inverse: bool = False

    def infer(self, *operands: TensorType) -> TensorType:
        check_kind("a Fourier transform", operands[0], "c")
        return operands[0]


@dataclass(frozen=True)
class Det(Op):
    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        check_kind("a determinant", x, "f")
        if len(x.shape) < 2 or differ(x.shape[-1], x.shape[-2]):
            raise ShapeError(f"a determinant needs square matrices, not {x}")
        return TensorType(x.dtype, x.shape[:-2])


def dot(
    a: Value,
    b: Value,
    contract: tuple[Sequence[int], Sequence[int]],
    batch: tuple[Sequence[int], Sequence[int]] = ((), ()),
) -> Value:
    """Builds a Dot. `contract` and `batch` each list axes of `a`, then the matching axes of `b`."""
    return apply(Dot((tuple(contract[0]), tuple(contract[1])), (tuple(batch[0]), tuple(batch[1]))), a, b)


def matmul(a: Value, b: Value) -> Value:
    """NumPy's matmul."""
    if not (a.rank and b.rank):
        raise ShapeError(f"cannot multiply {a} by {b} as matrices: one is a scalar")
    if b.rank <= 2 or a.rank == 1:
        return dot(a, b, ([a.rank - 1], [max(b.rank - 2, 0)]))
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    if all(size == 1 for size in b.shape[:-2]):
        return reshape(matmul(a, reshape(b, b.shape[-2:])), (*batch, a.shape[-2], b.shape[-1]))
    a, b = (broadcast_to(x, batch + x.shape[-2:]) for x in (a, b))
    return dot(a, b, ([a.rank - 1], [b.rank - 2]), (range(len(batch)), range(len(batch))))


def conv(
    x: Value,
    kernel: Value,
    strides: Sequence[int],
    dilations: Sequence[int],
    pads: Sequence[tuple[Size, Size]],
    groups: int = 1,
    *,
    transposed: bool = False,
) -> Value:
    """Builds a Conv, or with `transposed` a ConvTranspose. Their docstrings give the layouts."""
    op = ConvTranspose if transposed else Conv
    y = apply(op(tuple(strides), tuple(dilations), tuple(pads), groups), x, kernel)
    return full(y.shape, 0, y.dtype) if transposed and 0 in x.shape else y  # XLA would get the shape wrong


def fft(x: Value, inverse: bool = False) -> Value:
    return apply(Fft(inverse), x)


def det(x: Value) -> Value:
    return apply(Det(), x)
