"""Computes attention a block of heads and queries at a time.

It applies to a product, then elementwise steps around a softmax on the last axis, then a product
over that axis, however the model spelled them. The scores of a block stay in cache, and memory
grows linearly with the length of the sequence.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

from onnx2jax import core
from onnx2jax.core import Dot, Graph, Node, Value
from onnx2jax.rewrite.transform import Rule, only_user

_BLOCK = 2**20  # scores in a block
_WORTHWHILE = 2**22  # scores in all
_MIN_QUERIES = 512  # with fewer, a product spends its time packing the keys


@dataclass(frozen=True)
class _Chain:
    first: Node
    middle: list[Node]
    last: Node
    batch_rank: int


def block_attention(graph: Graph) -> Rule:
    chains = {chain.last: chain for node in graph.nodes if (chain := _chain_at(graph, node))}
    new: dict[Value, Value] = {}

    def rule(node: Node, operands: Sequence[Value]) -> Value | None:
        new.update(zip(node.inputs, operands, strict=True))
        return _blocked(chains[node], new) if node in chains else None

    return rule


def _chain_at(graph: Graph, first: Node) -> _Chain | None:
    value = first.outputs[0]
    batch = _batch_rank(first)
    if batch is None or not core.is_static(value.shape) or value.size < _WORTHWHILE:
        return None
    softmax, middle = core.Softmax(value.rank - 1), []
    while (user := only_user(graph, value)) and (isinstance(user.op, core.Elementwise) or user.op == softmax):
        middle.append(user)
        value = user.outputs[0]
    if user is None or _batch_rank(user) != batch or user.inputs[0] is not value:
        return None
    return _Chain(first, middle, user, batch) if any(node.op == softmax for node in middle) else None


def _batch_rank(node: Node) -> int | None:
    """For a product of [*batch, *rows, k] with a matrix for each batch element, the number of batch axes."""
    if not isinstance(node.op, Dot):
        return None
    (left, right), batch = node.inputs, tuple(range(len(node.op.batch[0])))
    fits = node.op.batch == (batch, batch) and node.op.contract[0] == (left.rank - 1,)
    return len(batch) if fits and left.rank >= right.rank == len(batch) + 2 else None


def _block_sizes(rows: Sequence[int], keys: int) -> list[int]:
    """Whole inner axes while they fit, then a run of the next, then one element of each outer axis.

    The first of several axes is the batch. It stays whole, so that a sharded batch stays sharded.
    """
    whole = rows[:1] if len(rows) > 1 else []
    sizes, room = [], max(_BLOCK // (keys * prod(whole)), _MIN_QUERIES)
    for size in reversed(rows[len(whole) :]):
        sizes.append(-(-size // -(-size // room)))
        room = max(room // size, 1)
    return [*whole, *reversed(sizes)]


def _blocked(chain: _Chain, new: dict[Value, Value]) -> Value:
    *rows, keys = core.static(chain.first.outputs[0].shape)
    sizes = _block_sizes(rows, keys)
    counts = [-(-whole // size) for whole, size in zip(rows, sizes, strict=True)]

    def body(index: Value) -> list[Value]:
        # The last block of an axis is moved back to fit, as DynamicSlice does by itself.
        starts = [
            core.binary("rem", index / core.product(counts[axis + 1 :]), n) * sizes[axis]
            for axis, n in enumerate(counts)
        ]

        def block(x: Value, axes: Sequence[int]) -> Value:
            """`axes` says which axis of the scores each leading axis of `x` is."""
            if isinstance(x.op, core.Broadcast):
                inner = [axes[axis] for axis in x.op.axes if axis < len(axes)]
                shape = (*(sizes[axis] for axis in axes), *x.shape[len(axes) :])
                return core.apply(replace(x.op, shape=shape), block(x.node.inputs[0], inner))
            for position, axis in enumerate(axes):
                if counts[axis] > 1 and x.shape[position] != 1:
                    x = core.dynamic_slice(x, position, starts[axis], sizes[axis])
            return x

        def product(node: Node, left: Value) -> Value:
            return core.apply(node.op, left, block(new[node.inputs[1]], range(chain.batch_rank)))

        everything = range(len(rows))
        old, value = (
            chain.first.outputs[0],
            product(chain.first, block(new[chain.first.inputs[0]], everything)),
        )
        for node in chain.middle:
            value = core.apply(
                node.op, *(value if x is old else block(new[x], everything) for x in node.inputs)
            )
            old = node.outputs[0]
        return [product(chain.last, value)]

    total = core.product(counts)
    (blocks,) = core.scan(body, [], [core.iota(total, core.dtypes.INT32)], total, recompute=True)
    return _assembled(core.reshape(blocks, (*counts, *blocks.shape[1:])), rows)


def _assembled(blocks: Value, rows: Sequence[int]) -> Value:
    """From [*counts, *sizes, width], dropping what the last block of an axis repeats."""
    rank = len(rows)
    pairs = list(zip(blocks.shape[:rank], blocks.shape[rank:-1], strict=True))
    paired = core.transpose(blocks, [*(axis for i in range(rank) for axis in (i, rank + i)), -1])
    result = core.reshape(paired, (*(count * size for count, size in pairs), blocks.shape[-1]))
    for axis, ((count, size), whole) in enumerate(zip(pairs, rows, strict=True)):
        if overlap := count * size - whole:
            head = core.narrow(result, axis, 0, (count - 1) * size)
            result = core.concat(
                [head, core.narrow(result, axis, (count - 1) * size + overlap, size - overlap)], axis
            )
    return result
