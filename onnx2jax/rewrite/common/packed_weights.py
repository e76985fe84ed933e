"""Keeps large quantized weights in their few bits, rather than have them prepared as floats."""

from onnx2jax import core
from onnx2jax.core import WORD_BITS, Dot, Gather, Node, Value
from onnx2jax.core.dtypes import FLOAT32, INT32, INT64, UINT8
from onnx2jax.rewrite.common.coded_matrix import CodedMatrix, coded_matrix, packed
from onnx2jax.rewrite.rules import Declined, Site, only_on

_LARGE_WEIGHT = 2**16  # a smaller one stays in cache as floats, and unpacking would only add steps
_SMALL = Declined("the weight is small")


@only_on(Dot)
def packed_products(node: Node, site: Site) -> Value | Declined | None:
    """Unpacks a weight inside its product. With few rows that is faster too, since less memory is read."""
    match node:
        case Node(Dot(((i,), (j,)), ((), ()), None), (x, weight)) if x.node.varies and weight.rank == 2:
            return _product(core.moveaxis(x, i, -1), weight, j, site)
        case Node(Dot(((j,), (i,)), ((), ()), None), (weight, x)) if x.node.varies and weight.rank == 2:
            y = _product(core.moveaxis(x, i, -1), weight, j, site)
            return core.moveaxis(y, -1, 0) if isinstance(y, Value) else y
    return None


def _product(x: Value, weight: Value, summed: int, site: Site) -> Value | Declined | None:
    if (matrix := coded_matrix(weight)) is None:
        return None
    if weight.size < _LARGE_WEIGHT:
        return _SMALL
    matrix, axis = matrix.with_blocks_down(summed)
    stored = packed(matrix)
    op = core.PackedDot(
        rows=matrix.shape[0],
        bits=stored.bits,
        block=stored.block,
        parts=tuple(stored.parts),
        code_type=matrix.code_type,
        transposed=axis != summed,
        tile_bytes=site.target.block_bytes if site.target.platform == "cpu" else None,
    )
    return core.apply(op, x, stored.words, *stored.parts.values())


@only_on(Gather)
def packed_lookups(node: Node, site: Site) -> Value | Declined | None:
    """Takes rows of a quantized table first, and dequantizes only those."""
    match node:
        case Node(Gather(axis, batch=0), (table, index)) if index.node.varies and table.rank == 2:
            if (matrix := coded_matrix(table)) is None or "groups" in matrix.tables:
                return None
            if table.size < _LARGE_WEIGHT:
                return _SMALL
            index = core.convert(core.flatten(index), INT64)
            valid = core.along((index >= 0) & (index < table.shape[axis]), axis, 2)
            rows = core.where(valid, _dequantized_rows(matrix, index, axis), float("nan"))
            return core.reshape(core.convert(rows, table.dtype), node.outputs[0].shape)
    return None


def _dequantized_rows(matrix: CodedMatrix, index: Value, axis: int) -> Value:
    def spread(part: Value) -> Value:
        if part.shape[axis] != 1:
            part = core.gather(part, [index / matrix.block if axis == matrix.axis else index], axis)
        if axis != matrix.axis and part.shape[matrix.axis] != 1:
            blocks = core.iota(matrix.shape[matrix.axis], INT32) / matrix.block
            part = core.gather(part, [blocks], matrix.axis, in_range=True)
        return core.convert(part, FLOAT32)

    fields, parts = _taken_fields(matrix, index, axis), {k: spread(x) for k, x in matrix.by_block.items()}
    if "levels" in matrix.tables:
        y = core.gather(matrix.tables["levels"], [fields])
    elif matrix.code_type is not None:
        y = core.convert(core.bitcast(core.convert(fields, UINT8), matrix.code_type), FLOAT32)
    else:
        y = core.convert(fields, FLOAT32) + matrix.least
    y = (y - parts["zeros"] if "zeros" in parts else y) * parts["scales"]
    return y + parts["offsets"] if "offsets" in parts else y


def _taken_fields(matrix: CodedMatrix, index: Value, axis: int) -> Value:
    """Gathers the codes at `index` along `axis`, as int32 numbers that count from 0.

    They come from the file's own tensor where that holds a code in each element, and else from packed words.
    """
    source = matrix.codes
    while isinstance(source.op, core.Reshape | core.Transpose):
        source = source.inputs[0]
    if isinstance(source.op, core.Weight):
        return matrix.fields(core.gather(matrix.codes, [index], axis))
    down, blocked = matrix.with_blocks_down(1 - axis)
    stored = packed(down)
    per_word = WORD_BITS // stored.bits
    if blocked == axis:
        rows, words = index, stored.words
    else:
        rows, words = core.iota(down.shape[0]), core.gather(stored.words, [index], 1)
    shifts = core.convert(core.binary("rem", rows, per_word), INT32)[:, None] * stored.bits
    fields = core.binary("shift_right", core.gather(words, [rows / per_word]), shifts) & (2**stored.bits - 1)
    return core.moveaxis(fields, 0, blocked)
