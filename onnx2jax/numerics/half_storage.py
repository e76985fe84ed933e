"""Keeps in 16 bits the activations that a GPU writes to memory, which halves that traffic.

Elementwise work between two products is fused, so its width costs nothing. What is written is a value that is
read again after a later product, as a residual is, what a pool reads, and what a loop reads and stacks.
"""

from collections.abc import Sequence

from onnx2jax import core
from onnx2jax.core import Graph, Node, Value
from onnx2jax.core.dtypes import BFLOAT16, FLOAT32, HALF_FLOATS, DType, is_integer
from onnx2jax.numerics.kinds import PRODUCTS, only_picks

_HUGE = 1e4  # a constant this large is a mask, or a scale that leaves the range of float16
_GROWING = ("exp", "expm1", "pow", "sinh", "cosh", "tan")
_BOUNDED = ("logistic", "tanh", "erf", "erfc", "sign", "sin", "cos", "atan")
_SENSITIVE = ("floor", "ceil", "round", "rem", "sin", "cos", "tan")  # ops that take positions or angles
_WHOLE = core.Convert | core.Reshape | core.Transpose | core.Reverse | core.Concat | core.Pad


def store_halves(graph: Graph, product_type: DType | None) -> Graph:
    """Rounds to 16 bits the activations that would be written to memory.

    It rounds tensors that are declared 16 bits wide. With `product_type` it also rounds float32 tensors, to
    that type.
    """
    if not any(map(_is_half_product, graph.all_nodes())):
        return graph

    def make_rule(body: Graph) -> core.Rule:
        chosen = _chosen(body, product_type)

        def rule(node: Node, operands: Sequence[Value]) -> Value | Sequence[Value] | None:
            if isinstance(node.op, core.Scan):
                types = [_always_narrowed(body, y) for y in node.outputs[node.op.carries :]]
                return _narrow_scan(node.op, operands, types, make_rule)
            if (y := node.outputs[0]) not in chosen:
                return None
            narrow = core.convert(core.apply(node.op, *operands), chosen[y])
            return core.convert(core.rounded(narrow), y.dtype)

        return rule

    return core.apply_rule(graph, make_rule)


def _crossing(graph: Graph) -> set[Value]:
    """The values that are likely to be written to memory.

    They are those that an op other than a product reads after a later product or loop than the one they come
    from, those that a pool reads, and the 16-bit operands of an op with a body.
    """
    depth: dict[Node, int] = {}
    found: set[Value] = set()
    for node in graph.nodes:
        operands = {x: depth.get(x.node, 0) for x in node.inputs if x.node.varies}
        is_product = isinstance(node.op, PRODUCTS)
        depth[node] = max(operands.values(), default=0) + (is_product or bool(node.op.bodies))
        if node.op.bodies:  # a float32 operand, if rounded, would only be widened again before the loop
            found.update(x for x in operands if x.dtype in HALF_FLOATS)
        elif not is_product:
            is_pool = isinstance(node.op, core.ReduceWindow)
            found.update(x for x, own in operands.items() if is_pool or own < depth[node])
    return found


def _chosen(graph: Graph, product_type: DType | None) -> dict[Value, DType]:
    """The activations to round, each with its 16-bit type.

    An activation comes from 16-bit products by elementwise steps and moves, so masks, positions and
    statistics are not activations. Two kinds are rounded only if a product takes them anyway: one that may be
    far larger than a product's result, and a float32 one that would have to fit in float16.
    """
    stored, chosen = _crossing(graph) - _sensitive(graph), {}
    activations: set[Value] = set()
    large: set[Value] = set()
    for node in graph.nodes:
        y = node.outputs[0]
        is_step = isinstance(node.op, core.Elementwise | core.ReduceWindow) or only_picks(node.op)
        if _may_grow(node) or (is_step and _name(node) not in _BOUNDED and _inherits(node, large)):
            large.add(y)
        if any(
            map(_is_half_product, [node, *(x for body in node.op.bodies.values() for x in body.all_nodes())])
        ):
            activations.update(node.outputs)
        elif is_step and not activations.isdisjoint(node.inputs):
            activations.add(y)
            dtype = y.dtype if y.dtype in HALF_FLOATS else product_type if y.dtype == FLOAT32 else None
            if dtype is not None and y in stored and not _is_as_stored(y):
                fits = y not in large and dtype in (BFLOAT16, y.dtype)
                if fits or _feeds_product(graph, y):
                    chosen[y] = dtype
                    large.discard(y)
    return chosen


def _is_half_product(node: Node) -> bool:
    return isinstance(node.op, PRODUCTS) and node.inputs[0].dtype in HALF_FLOATS


def _name(node: Node) -> str | None:
    return node.op.name if isinstance(node.op, core.Unary | core.Binary) else None


def _may_grow(node: Node) -> bool:
    match node:
        case Node(core.Constant(value, dtype)) if core.dtypes.is_float(dtype) and value.dtype != object:
            return bool((abs(value.astype(float)) >= _HUGE).any())
        case Node(
            core.Weight(_, type_)
        ):  # files store masks and scales as one-element weights, whose values are not known here
            return core.product(type_.shape) == 1
        case Node(core.Binary("mul"), (a, b)):
            return a is b
        case Node(core.Binary("div"), (_, divisor)):
            return divisor.node.varies
    return isinstance(node.op, core.IntegerPow) or _name(node) in _GROWING


def _inherits(node: Node, large: set[Value]) -> bool:
    """True if the node has an operand in `large`, other than a fixed limit that it clips a tensor to."""
    is_clip = _name(node) in ("max", "min")
    return any(x in large and (x.node.varies or not is_clip) for x in node.inputs)


def _sensitive(graph: Graph) -> set[Value]:
    """The values that must not be rounded.

    They are scores, positions and angles, which would amplify a rounding, and values such as states that
    leave the graph in more than 16 bits.
    """
    amplified: set[Value] = set()
    leaving = {y for y in graph.outputs if y.dtype not in HALF_FLOATS}
    for node in reversed(graph.nodes):
        op, y = node.op, node.outputs[0]
        is_index = isinstance(op, core.Convert) and is_integer(op.dtype)
        passes_on = y in amplified and (isinstance(op, core.Elementwise) or only_picks(op))
        if passes_on or is_index or isinstance(op, core.Softmax) or _name(node) in _SENSITIVE:
            amplified.update(node.inputs)
        if y in leaving and only_picks(op):
            leaving.update(node.inputs)
    return amplified | leaving


def _is_as_stored(x: Value) -> bool:
    """Whether `x` is only another view of a product's result or of a Cast's, whose width is settled."""
    while isinstance(x.op, core.Convert | core.Reshape | core.Transpose | core.Slice | core.Broadcast):
        x = x.inputs[0]
    return isinstance(x.op, PRODUCTS) or x.op == core.Unary("rounded")


def _feeds_product(graph: Graph, x: Value) -> bool:
    return any(
        _is_half_product(user) or (isinstance(user.op, _WHOLE) and _feeds_product(graph, user.outputs[0]))
        for user in graph.users.get(x, ())
        if user is not None
    )


def _always_narrowed(graph: Graph, x: Value) -> DType | None:
    """The 16-bit type that every use of a float32 value converts it to, if there is one."""
    found: set[DType] = set()
    pending, seen = [x], {x}
    while pending:
        for user in graph.users.get(pending.pop(), ()):
            if user is None or not (only_picks(user.op) or isinstance(user.op, core.Convert)):
                return None
            if isinstance(user.op, core.Convert):
                found.add(user.op.dtype)
            elif user.outputs[0] not in seen:
                seen.add(user.outputs[0])
                pending.append(user.outputs[0])
    return found.pop() if x.dtype == FLOAT32 and len(found) == 1 and found <= HALF_FLOATS else None


def _narrow_scan(
    op: core.Scan, operands: Sequence[Value], types: Sequence[DType | None], make_rule: core.RuleMaker
) -> list[Value]:
    """Rebuilds a Scan so that it reads and stacks 16-bit tensors where it can.

    Each step widens its own input slices, and narrows each output slice whose entry in `types` is not None.
    """
    end = op.carries + op.scanned

    def unwidened(x: Value) -> Value:
        is_widened = x.op == core.Convert(FLOAT32) and x.inputs[0].dtype in HALF_FLOATS
        return x.inputs[0] if is_widened and isinstance(x.inputs[0].op, PRODUCTS) else x

    def step(*own: Value) -> list[Value]:
        wide = [core.convert(x, old.dtype) for x, old in zip(own, operands, strict=False)]
        results = core.replay(op.body, [*wide, *operands[end:]], make_rule)
        slices = zip(results[op.carries :], types, strict=True)
        return [*results[: op.carries], *(y if to is None else core.convert(y, to) for y, to in slices)]

    xs = [unwidened(x) for x in operands[op.carries : end]]
    results = core.scan(step, operands[: op.carries], xs, op.length, op.reverse, op.recompute)
    return [core.convert(y, old.dtype) for y, old in zip(results, op.body.outputs, strict=True)]
