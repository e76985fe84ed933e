"""Operators on weights that are quantized in blocks, as exported language models have them."""

from onnx2jax import core
from onnx2jax.core import InvalidModelError, ShapeError, Size, UnsupportedError, Value, dtypes
from onnx2jax.core.dtypes import FLOAT32, INT64, UINT8
from onnx2jax.ops.quantization.packing import regroup_bits
from onnx2jax.ops.quantization.quantize import dequantize, spread
from onnx2jax.ops.registry import MICROSOFT, Fixed, operator

# The values of the sixteen codes in bitsandbytes' FP4 and NF4 formats, by `quant_type`.
_BNB4_LEVELS = {
    0: [sign * n / 12 for sign in (1, -1) for n in (0, 0.0625, 8, 12, 4, 6, 2, 3)],
    1: [
        -1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0,
        0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0,
    ],
}  # fmt: skip


@operator("MatMulNBits", domain=MICROSOFT)
def matmul_n_bits(
    a: Value,
    b: Value,
    scales: Fixed,
    zero_points: Fixed | None = None,
    g_idx: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    accuracy_level: int = 0,
    bits: int = 4,
    weight_prepacked: int = 0,
) -> Value:
    """The product of `a` and a weight that is stored as codes of a few bits, with a scale for each block.

    `accuracy_level` only permits a lower precision for `a`, which keeps its own here.
    """
    core.check_choice("bits", bits, range(2, 9))
    if weight_prepacked:
        raise UnsupportedError("the weights are in a CUDA kernel's layout: export with weight_prepacked=0")
    blocks = _block_count(K, block_size)
    if b.size == 0:  # an optional projection, left out
        core.check_shape("A", a, (*a.shape[:-1], K))
        y = core.full((*a.shape[:-1], N), 0, a.dtype)
    else:
        codes = regroup_bits(_matrix("B", b, N, core.ceil_div(blocks * block_size * bits, 8)), 8, bits, K)
        scales, zeros = _matrix("scales", scales, N, blocks), _zero_points(zero_points, N, blocks, bits)
        groups = None if g_idx is None else core.narrow(core.flatten(g_idx), 0, 0, K)
        if groups is None:
            weights = dequantize(codes, scales, zeros, block_size=block_size)
        else:  # each row names its block
            groups = core.check_index(groups, blocks, "group")
            weights = dequantize(codes, *(core.gather(x, [groups], 1) for x in (scales, zeros)), block_size=1)
        weights = core.dequantized(
            weights,
            codes,
            {"scales": scales, "zeros": zeros, "groups": groups},
            axis=1,
            block_size=block_size,
            bits=bits,
        )
        y = a @ core.transpose(weights, (1, 0))
    if bias is None:
        return y
    core.check_shape("the bias", bias, [N])
    return y + bias


@operator("MatMulBnb4", domain=MICROSOFT)
def matmul_bnb4(
    a: Value,
    b: Value,
    absmax: Fixed,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    training_mode: int = 0,
    transB: int = 1,
) -> Value:
    """The product with a weight in one of the 4-bit formats of bitsandbytes.

    Blocks run through the flattened weights, and a byte has its first code in its high half.
    """
    core.check_choice("quant_type", quant_type, _BNB4_LEVELS)
    pairs = regroup_bits(_matrix("B", b, core.ceil_div(N * K, 2), 1), 8, 4, 2)
    codes = core.flatten(core.reverse(pairs, 1))[None, : N * K]
    levels = core.constant(_BNB4_LEVELS[quant_type], FLOAT32)
    absmax = _matrix("absmax", absmax, 1, _block_count(N * K, block_size))
    weights = core.gather(levels, [codes], in_range=True) * spread(
        "absmax", core.widen(absmax), codes, 1, block_size
    )
    weights = core.dequantized(
        weights, codes, {"scales": absmax, "levels": levels}, axis=1, block_size=block_size, bits=4
    )
    weights = core.reshape(core.convert(weights, a.dtype), (N, K))
    return a @ (core.transpose(weights, (1, 0)) if transB else weights)


@operator("GatherBlockQuantized", domain=MICROSOFT)
def gather_block_quantized(
    data: Fixed,
    indices: Value,
    scales: Fixed,
    zero_points: Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    """Only the chosen rows are dequantized, so the table stays small.

    An index out of range is an error. ONNX Runtime gives zeros, which would pass for a token's embedding.
    """
    axis, blocked = (core.normalize_axis(a, data.rank) for a in (gather_axis, quantize_axis))
    packed, size = data.dtype == UINT8 and bits != 8, data.shape[axis]
    if packed:
        core.check_choice("bits", bits, (2, 4, 8))
    if packed and axis in (blocked, data.rank - 1):
        raise InvalidModelError(f"gather_axis is {gather_axis}, but that axis is packed or quantized")
    shape = (*data.shape[:-1], data.shape[-1] * 8 // bits) if packed else data.shape
    if block_size == 0 and dtypes.is_float(data.dtype):
        block_size = max(int(shape[blocked]), 1)
    scales = core.broadcast_to(
        scales, core.replaced(shape, blocked, _block_count(shape[blocked], block_size))
    )

    index = core.clip(core.wrap_index(core.convert(core.flatten(indices), INT64), size), 0, size - 1)
    codes = core.gather(data, [index], axis, in_range=True)
    if axis == blocked:
        index, block_size = index / block_size, 1
    scales = core.gather(scales, [index], axis, in_range=True)
    zeros = None if zero_points is None else core.gather(zero_points, [index], axis, in_range=True)
    if packed:
        codes = regroup_bits(codes, 8, bits, shape[-1])
        zeros = None if zeros is None else regroup_bits(zeros, 8, bits, scales.shape[-1])
    if zeros is None and data.dtype == UINT8:
        zeros = core.constant(2 ** (bits - 1), UINT8)
    y = dequantize(codes, scales, zeros, axis=blocked, block_size=block_size)
    return core.reshape(y, (*shape[:axis], *indices.shape, *shape[axis + 1 :]))


def _block_count(size: Size, block_size: int) -> Size:
    if block_size < 1:
        raise InvalidModelError(f"block_size is {block_size}, but must be positive")
    return core.ceil_div(size, block_size)


def _matrix(name: str, x: Value, rows: Size, columns: Size) -> Value:
    """Reshapes an operand to [rows, columns]. Exporters may store it flat, or with more axes."""
    if core.differ(x.size, rows * columns):
        raise ShapeError(f"{name} is {x}, but must have {rows} × {columns} elements")
    return core.reshape(x, (rows, columns))


def _zero_points(stored: Value | None, rows: int, blocks: Size, bits: int) -> Value:
    """The zero point of each block, as [rows, blocks]. By default it is the middle code.

    Integer ones are packed like the weights, with each row starting a new byte.
    """
    if stored is None:
        return core.full((rows, blocks), 2 ** (bits - 1), UINT8)
    if stored.dtype != UINT8:
        return _matrix("zero_points", stored, rows, blocks)
    return regroup_bits(
        _matrix("zero_points", stored, rows, core.ceil_div(blocks * bits, 8)), 8, bits, blocks
    )
