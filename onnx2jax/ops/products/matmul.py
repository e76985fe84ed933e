"""Matrix products and determinants."""

from onnx2jax import core
from onnx2jax.core import ShapeError, Size, Value, dtypes
from onnx2jax.ops.registry import operator


@operator("MatMul")
def matmul(a: Value, b: Value) -> Value:
    return a @ b


@operator("Gemm", since=7)
def gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    core.check_rank("B", b, 2)
    if not a.rank:
        raise ShapeError(f"A is {a}, but must have rank 1 or more")
    y = core.dot(a, b, ([max(a.rank - 2, 0) if transA else a.rank - 1], [1 if transB else 0]))
    fractional = dtypes.is_integer(a.dtype) and (alpha % 1 or beta % 1)

    def scaled(x: Value, factor: float) -> Value:
        x = core.convert(x, dtypes.FLOAT64) if fractional else x
        return x if factor == 1 else x * factor

    y = scaled(y, alpha)
    if c is not None and beta != 0:
        y = y + core.broadcast_to(scaled(c, beta), y.shape)
    return core.convert(y, a.dtype)


@operator("Gemm", since=1)
def gemm_1(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    broadcast: int = 0,
) -> Value:
    """The versions with a `broadcast` attribute, which only permits what is always allowed here."""
    return gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)


@operator("GroupedMatMul", since=29)
def grouped_matmul(
    x: Value, weights: Value, group_indices: Value, bias: Value | None = None, *, transB: int = 0
) -> Value:
    """Multiplies rows by the matrices of the groups that they chose.

    Rows are packed into equal blocks of one group each, for a single batched product.

    That is at most twice the necessary work, however unevenly the groups are chosen.
    """
    core.check_rank("the input", x, 2)
    core.check_rank("weights", weights, 3)
    core.check_rank("group_indices", group_indices, 2)
    core.check_shape("group_indices", group_indices, (x.shape[0], group_indices.shape[1]))
    (rows, depth), groups, width = x.shape, weights.shape[0], weights.shape[1 if transB else 2]
    group_indices = core.convert(core.check_index(group_indices, groups, "group"), dtypes.INT32)
    chosen = core.flatten(group_indices)
    block = core.max_size(core.ceil_div(chosen.size, core.max_size(groups, 1)), 1)
    blocks = core.min_size(chosen.size, 2 * groups)
    slots = _block_slots(chosen, groups, block)

    owners = core.scatter(core.full([blocks], 0, dtypes.INT32), [slots / block], chosen)
    slots = core.reshape(slots, (rows, group_indices.shape[1]))
    copies = core.broadcast_to(x, (*slots.shape, depth), axes=(0, 2))
    packed = core.scatter(core.full((blocks * block, depth), 0, x.dtype), [slots], copies)
    products = core.dot(
        core.reshape(packed, (blocks, block, depth)),
        core.gather(weights, [owners], in_range=True),
        contract=([2], [2 if transB else 1]),
        batch=([0], [0]),
    )
    y = core.gather(core.reshape(products, (blocks * block, width)), [slots])
    if bias is None:
        return y
    core.check_shape("bias", bias, (groups, width))
    return y + core.gather(bias, [group_indices])


def _block_slots(chosen: Value, groups: Size, block: Size) -> Value:
    """The packed row of each choice, where every group starts a new block. An invalid one is in block -1."""
    members = core.one_hot(chosen, groups, 1, dtypes.INT32)
    room = (core.reduce_sum(members, 0) + (block - 1)) / block * block
    places = core.cumulative("sum", room, 0) - room + core.cumulative("sum", members, 0) - 1
    return core.where((chosen >= 0) & (chosen < groups), core.reduce_sum(places * members, 1), -block)


@operator("Det", since=11)
def det(x: Value) -> Value:
    return core.convert(core.det(core.widen(x)), x.dtype)
