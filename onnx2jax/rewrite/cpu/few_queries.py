"""Multiplies a decode step's few queries by the keys as they lie in the cache.

XLA on a CPU wants a batched product's right operand with the summed axis first, and would copy all the keys
into that layout on every step.
"""

from onnx2jax import core
from onnx2jax.core import Binary, Broadcast, Dot, Node, Transpose, Value
from onnx2jax.rewrite.rules import Site, only_on

_FEW_QUERIES = 16  # enough for one token's queries in all the heads that share a key
_MANY_KEYS = 4  # there must be at least this many keys for each query


@only_on(Dot)
def few_queries(node: Node, site: Site) -> Value | None:
    """Swaps the operands of a product of few queries and many keys, since the left one is read in place.

    A scale on the keys moves to the queries.
    """
    match node:
        case Node(Dot(((summed,), (axis,)), (batch, paired)) as op, (queries, keys)) if (
            batch == paired == tuple(range(keys.rank - 2))
            and batch
            and core.is_static(queries.shape + keys.shape)
        ):
            rows = core.product(core.without(queries.shape, (*batch, summed)))
            count = keys.shape[2 * len(batch) + 1 - axis]
            if rows > _FEW_QUERIES or count < _MANY_KEYS * rows or not keys.node.varies:
                return None
            if isinstance(keys.op, Transpose) and keys.op.perm == (*batch, keys.rank - 1, keys.rank - 2):
                axis, keys = keys.op.perm[axis], keys.inputs[0]
            if axis != keys.rank - 1:
                return None
            match keys:
                case Value(Binary("mul"), (plain, Value(Broadcast(), (scale,)))) if (
                    scale.size == 1 and keys.dtype == core.dtypes.FLOAT32
                ):
                    keys, queries = plain, queries * core.reshape(scale, ())
            scores = core.apply(Dot(((axis,), (summed,)), op.batch, op.dtype), keys, queries)
            return core.moveaxis(scores, len(batch), -1)
    return None
