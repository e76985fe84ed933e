"""Running a model on a large batch a block of rows at a time.

A forest holds a number for each row and tree while it works, and a support vector machine one for each
row and vector. That is far more than their inputs and results. Rows do not affect one another, so a loop
over blocks of them gives the same results, and needs that memory for one block only.
"""

from collections.abc import Callable, Sequence

from onnx2jax import core
from onnx2jax.core import Size, Value
from onnx2jax.core.dtypes import INT32

# The most elements in one of a block's tensors. A batch that stays below this runs without a loop.
# Smaller blocks would suit a CPU's cache, but leave less work to share among cores or on a GPU.
_BLOCK_ELEMENTS = 2**22


def in_row_blocks(function: Callable[[Value], Sequence[Value]], x: Value, width: int) -> Sequence[Value]:
    """`function(x)`, for a function whose largest tensor has `width` elements for each row of `x`.

    Block i takes the rows i, i + count, i + 2 * count and so on. Unlike a run of neighbouring rows, these
    lie on all devices when the batch is sharded, so every device has a share of every step.
    """
    rows, limit = x.shape[0], max(_BLOCK_ELEMENTS // max(width, 1), 1)
    if core.at_most(rows, limit):
        return function(x)
    last = core.max_size(rows, 1) - 1
    count = last // limit + 1
    size = last // count + 1
    blocks = core.reshape(_with_rows(x, size * count), (size, count, *x.shape[1:]))
    results = core.scan(function, [], [core.moveaxis(blocks, 1, 0)], count, recompute=True)
    return [
        _with_rows(core.reshape(core.moveaxis(y, 0, 1), (size * count, *y.shape[2:])), rows) for y in results
    ]


def _with_rows(x: Value, rows: Size) -> Value:
    """`x` cut short, or lengthened with rows whose results will be dropped."""
    extra = rows - x.shape[0]
    if isinstance(extra, int):
        return core.pad_axis(x, 0, 0, extra) if extra > 0 else core.narrow(x, 0, 0, rows)
    # With symbolic sizes JAX cannot prove which of the two is longer, and a gather does not ask it to.
    return core.gather(x, [core.minimum(core.iota(rows, INT32), x.shape[0] - 1)], in_range=True)
