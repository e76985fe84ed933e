"""Takes a large batch through a run of layers a few images at a time.

What one layer hands to the next then stays in cache, and XLA needs so little scratch that the allocator
keeps it from call to call, where a large block would be mapped and zeroed afresh.
"""

from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import replace

from onnx2jax import core
from onnx2jax.core import Graph, Node, Op, Value
from onnx2jax.core.graph import origin
from onnx2jax.rewrite.kernels.regions import is_sized

LARGE = 2**22  # the bytes of a tensor that is worth splitting
_MIN_PRODUCTS = 3  # in a run; it copies its operands and results, which fewer would not repay
_MIN_ROWS = 128  # of a part, or its products would read their weights too often
_MAX_LEAD = 64  # the nodes that a run may take in before its first large tensor
_PRODUCTS = core.Conv | core.ConvTranspose | core.Dot | core.PackedDot


def _for_part(node: Node, batch: int, size: int) -> Op | None:
    """The node's op for `size` of the batch's examples, or None unless it keeps them apart on axis 0."""
    op, x = node.op, node.inputs[0] if node.inputs else None
    if x is None or not is_sized(node) or [y.shape[:1] for y in node.outputs] != [(batch,)]:
        return None
    if isinstance(op, core.Broadcast):
        return replace(op, shape=(size, *op.shape[1:]))
    if x.shape[:1] != (batch,):
        return None
    match op:
        case core.Reshape(shape):
            return core.Reshape((size, *shape[1:]))
        case core.Slice(_, sizes):
            return replace(op, sizes=(size, *sizes[1:]))
        case (
            core.Elementwise()
            | core.Transpose((0, *_))
            | core.Pad(((0, 0), *_))
            | core.Conv()
            | core.ConvTranspose()
        ):
            return op
        case core.ReduceWindow(_, (1, *_), _, _, ((0, 0), *_)) | core.PackedDot() if x.rank > 1:
            return op
        case core.Concat(axis) | core.Softmax(axis) | core.Gather(axis, batch=0) if axis:
            return op
        case core.Reduce(_, axes) | core.Reverse(axes) if 0 not in axes:
            return op
        case core.Dot((summed, _), ((), ()) | ((0, *_), (0, *_))) if 0 not in summed:
            return op
    return None


def _split_operands(node: Node, batch: int) -> Sequence[Value]:
    """The operands that have the batch on their first axis. The others serve all examples."""
    op, x = node.op, node.inputs[0]
    if isinstance(op, core.Broadcast):
        return [x] if op.axes[:1] == (0,) and x.shape[0] == batch else []
    is_paired = isinstance(op, core.Elementwise | core.Concat) or (isinstance(op, core.Dot) and op.batch[0])
    return node.inputs if is_paired else [x]


def _bytes(node: Node) -> int:
    made = (
        y for y in (*node.inputs, *node.outputs) if y.node.varies and not isinstance(y.op, core.Broadcast)
    )
    return max((int(y.size) * y.dtype.itemsize for y in made), default=0)


def _runs(graph: Graph) -> Iterator[list[Node]]:
    """Finds runs of nodes that start at a large tensor and keep the examples apart."""
    run, batch = dict[Node, None](), 0
    for node in (x for x in graph.nodes if x.varies):
        follows = any(x.node in run for x in node.inputs)
        if follows and _joins(node, batch, run):
            run[node] = None
        elif follows:
            yield list(run)
            run = {}
        elif is_sized(node) and _bytes(node) > LARGE and node.outputs[0].rank > 1:
            batch = batch if run else int(node.outputs[0].shape[0])
            run |= {node: None} if batch > 1 and _joins(node, batch, run) else {}
    yield list(run)


def _joins(node: Node, batch: int, run: dict[Node, None]) -> bool:
    if _for_part(node, batch, 1) is None:
        return False
    split = _split_operands(node, batch)
    return all(x not in split or node.inputs.count(x) == split.count(x) for x in node.inputs) and all(
        x in split for x in node.inputs if x.node in run
    )


def _trimmed(run: Sequence[Node]) -> list[Node]:
    """The run up to its last large tensor, and the elementwise steps after that."""
    end = max((i for i, node in enumerate(run) if _bytes(node) > LARGE), default=0) + 1
    while end < len(run) and isinstance(run[end].op, core.Elementwise | core.Broadcast):
        end += 1
    return list(run[:end])


def _rows(product: Node) -> int:
    """The rows or pixels of one example."""
    return int(core.product(product.outputs[0].shape[1:-1]))


def _part_size(run: Sequence[Node]) -> int | None:
    products = [x for x in run if isinstance(x.op, _PRODUCTS)]
    if len(products) < _MIN_PRODUCTS:
        return None
    batch, largest = int(run[0].outputs[0].shape[0]), max(map(_bytes, run))
    rows = max(map(_rows, products))
    sizes = [n for n in range(1, batch) if batch % n == 0 and n * rows >= _MIN_ROWS]
    return max((n for n in sizes if largest * n <= LARGE * batch), default=min(sizes, default=None))


def _lead(graph: Graph, run: Sequence[Node], size: int, taken: Container[Node]) -> list[Node]:
    """The nodes before a run that it should take in, so that the loop copies the least of its operands.

    A transformer's run thus starts at a layer's input, and not at its queries, keys and values.
    """
    batch, inside = int(run[0].outputs[0].shape[0]), set(run)

    def copied(nodes: Iterable[Node]) -> set[Value]:
        operands = (x for node in nodes for x in _split_operands(node, batch))
        return {x for x in operands if x.node.varies and x.node not in inside}

    def joins(x: Value) -> bool:
        node = x.node
        if node in taken or x in graph.inputs or _for_part(node, batch, size) is None:
            return False
        if isinstance(node.op, _PRODUCTS) and size * _rows(node) < _MIN_ROWS:
            return False
        return all(
            user in inside and user.inputs.count(x) == _split_operands(user, batch).count(x)
            for user in graph.users[x]
        )

    edge, lead, costs = copied(run), list[Node](), list[int]()
    while True:
        costs.append(
            sum(int(x.size) * x.dtype.itemsize for x in edge if not isinstance(x.op, core.Broadcast))
        )
        last = max(filter(joins, edge), key=lambda x: x.node.serial, default=None)
        if last is None or len(lead) == _MAX_LEAD:
            return lead[: costs.index(min(costs))][::-1]
        lead.append(last.node)
        inside.add(last.node)
        edge = edge - {last} | copied([last.node])


def _in_parts(graph: Graph, run: Sequence[Node], size: int, new: dict[Value, Value]) -> dict[Value, Value]:
    """The results of the run that others use, from a loop over parts of the batch."""
    batch, inside = int(run[0].outputs[0].shape[0]), set(run)
    results = [y for node in run for y in node.outputs if not inside.issuperset(graph.users[y])]
    needed = dict.fromkeys(x for node in run for x in _split_operands(node, batch) if x.node not in inside)
    # A broadcast is made again for each part, from the part of its operand.
    inside.update(x.node for x in needed if isinstance(x.op, core.Broadcast))
    nodes = sorted(inside, key=lambda node: node.serial)
    sliced = list(
        dict.fromkeys(x for node in nodes for x in _split_operands(node, batch) if x.node not in inside)
    )

    def body(*parts: Value) -> list[Value]:
        made = dict(zip(sliced, parts, strict=True))
        for node in nodes:
            op, split, token = (
                _for_part(node, batch, size),
                _split_operands(node, batch),
                origin.set(node.origin),
            )
            assert op is not None
            made[node.outputs[0]] = core.apply(op, *(made[x] if x in split else new[x] for x in node.inputs))
            origin.reset(token)
        return [made[y] for y in results]

    xs = [core.reshape(new[x], (batch // size, size, *x.shape[1:])) for x in sliced]
    stacked = core.scan(body, [], xs, batch // size)
    return {y: core.reshape(whole, y.shape) for y, whole in zip(results, stacked, strict=True)}


def split_batches(graph: Graph) -> Graph:
    runs = {
        run[-1]: (run, size) for run in map(_trimmed, filter(None, _runs(graph))) if (size := _part_size(run))
    }
    if not runs:
        return graph
    new, taken = {x: x for x in graph.inputs}, {node for run, _ in runs.values() for node in run}
    for node in graph.nodes:
        token = origin.set(node.origin)
        new.update(
            zip(node.outputs, core.rebuild(node, [new[x] for x in node.inputs], core.keep_all), strict=True)
        )
        origin.reset(token)
        if node in runs:
            run, size = runs[node]
            new |= _in_parts(graph, [*_lead(graph, run, size, taken), *run], size, new)
    return Graph(graph.inputs, tuple(new[y] for y in graph.outputs))
