"""ONNX Runtime's Inverse, by Gauss-Jordan elimination with partial pivoting."""

from onnx2jax import core
from onnx2jax.core import ShapeError, Value
from onnx2jax.ops.registry import MICROSOFT, operator


def _clear_column(rows: Value, k: Value) -> list[Value]:
    """One step of elimination on [batch, n, 2n], which makes column `k` that of the identity.

    The pivot is the column's largest element among the rows that have not been used.
    """
    number = core.iota(rows.shape[1], k.dtype)
    column = core.gather(core.stop_gradient(rows), [k], 2, in_range=True)
    best = core.argmax(core.where(number >= k, abs(column), -1), 1)[:, None]
    order = core.where(core.equal(number, k), best, core.where(core.equal(number, best), k, number))
    rows = core.gather(rows, [order], 1, batch=1, in_range=True)
    pivot_row = core.gather(rows, [k[None]], 1, in_range=True)
    pivot_row = pivot_row / core.gather(pivot_row, [k[None]], 2, in_range=True)
    cleared = rows - core.gather(rows, [k[None]], 2, in_range=True) * pivot_row
    return [core.where(core.equal(number, k)[:, None], pivot_row, cleared)]


@operator("Inverse", domain=MICROSOFT)
def inverse(x: Value) -> Value:
    """The inverse of each matrix. A singular one gives infinities and NaNs."""
    core.check_kind("an inverse", x.type, "f")
    if x.rank < 2 or core.differ(x.shape[-1], x.shape[-2]):
        raise ShapeError(f"an inverse needs square matrices, not {x}")
    if x.size == 0:
        return x
    size = x.shape[-1]
    matrices = core.reshape(core.widen(x), (core.product(x.shape[:-2]), size, size))
    identity = core.broadcast_to(core.one_hot(core.iota(size), size, 1, matrices.dtype), matrices.shape)
    (rows,) = core.scan(_clear_column, [core.concat([matrices, identity], 2)], [core.iota(size)], size)
    return core.convert(core.reshape(core.narrow(rows, 2, size, size), x.shape), x.dtype)
