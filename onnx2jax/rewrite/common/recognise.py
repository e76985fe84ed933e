"""Finds what a file spells out in small operators: softmax, normalisations, GELU and attention.

A softmax becomes the core op, which keeps small log-probabilities that the spelled-out sum rounds away.
The others become composites whose bodies are the file's own steps, so their results stay as they are.
"""

from collections import Counter
from math import pi, sqrt

from onnx2jax import core
from onnx2jax.core import Binary, Dot, Node, Op, Value
from onnx2jax.rewrite.common.patterns import Formula, Match, find
from onnx2jax.rewrite.rules import Declined, Site, only_on

_SHIFTED = ("sub", "x", ("max", "x"))
_SOFTMAX = ("div", ("exp", _SHIFTED), ("sum", ("exp", _SHIFTED)))
_LOG_SOFTMAX = ("sub", _SHIFTED, ("log", ("sum", ("exp", _SHIFTED))))

_MEAN_SQUARE: Formula = ("add", ("mean", [("power2", "x"), ("mul", "x", "x")]), "epsilon")
_RMS_NORM: Formula = [
    ("div", "x", ("sqrt", _MEAN_SQUARE)),
    ("mul", "x", ("div", 1.0, ("sqrt", _MEAN_SQUARE))),
]
_CENTRED = ("sub", "x", ("mean", "x"))

_CUBE: Formula = [("power3", "x"), ("mul", "x", ("mul", "x", "x"))]
_GATES: dict[bool, Formula] = {
    False: ("add", 1.0, ("erf", [("div", "x", sqrt(2)), ("mul", "x", sqrt(0.5))])),
    True: ("add", 1.0, ("tanh", ("mul", sqrt(2 / pi), ("add", "x", ("mul", 0.044715, _CUBE))))),
}
_GELUS: dict[bool, Formula] = {
    approximate: [
        ("mul", a, ("mul", b, c)) for a, b, c in (("x", 0.5, gate), (0.5, "x", gate), (gate, "x", 0.5))
    ]
    for approximate, gate in _GATES.items()
}

# The ops that exporters put between the products of attention, and the most that may come in a row.
_STEPS = core.Elementwise | core.Reshape | core.Transpose | core.Concat | core.Slice | core.Pad
_MAX_STEPS = 16


@only_on(Dot, Binary)
def recognise(node: Node, site: Site) -> Value | Declined | None:
    y = node.outputs[0]
    match node.op:
        case Dot():
            return _attention(y, 0, site) if _softmax_before(node.inputs[0]) else _attention(y, 1, site)
        case Binary("div" | "sub" | "mul") if core.dtypes.is_float(y.dtype):
            looks = (look for look, needs in _LOOKS if not site.functions.isdisjoint(needs))
            return next((z for look in looks if (z := look(y)) is not None), None)
    return None


def _softmax(y: Value) -> Value | None:
    log = y.op == Binary("sub")
    match find(_LOG_SOFTMAX if log else _SOFTMAX, y):
        case Match({"x": x}, (axis,)) if x.type == y.type:
            is_cast = any(isinstance(node.op, core.Convert) for node in core.ancestors([y], [x]))
            return None if is_cast else core.softmax(x, axis, log)
    return None


def _norm(y: Value) -> Value | None:
    match find(_RMS_NORM, y):
        case Match({"x": x, "epsilon": epsilon}, axes) if x.shape == y.shape:
            if (centred := find(_CENTRED, x)) and centred.axes == axes:
                return core.composite(core.LayerNorm(axes), y, [centred.values["x"], epsilon])
            return core.composite(core.RmsNorm(axes), y, [x, epsilon])
    return None


def _gelu(y: Value) -> Value | None:
    for approximate, formula in _GELUS.items():
        if found := find(formula, y):
            return core.composite(core.Gelu(approximate), y, [found.values["x"]])
    return None


_LOOKS = (_softmax, ["exp"]), (_norm, ["sqrt"]), (_gelu, ["erf", "tanh"])  # each needs one of its functions


def _attention(y: Value, side: int, site: Site) -> Value | Declined | None:
    """Recognises the attention that ends in the product `y`, whose operand `side` is the probabilities."""
    op, probabilities, values = y.op, y.inputs[side], y.inputs[1 - side]
    softmax = _softmax_before(probabilities)
    first = softmax and _nearest(softmax.inputs[0], Dot)
    if not first or not isinstance(op, Dot):
        return None
    inside = {first: None}
    for node in core.ancestors([y], among=lambda node: node.serial > first.serial):
        if any(x.node in inside for x in node.inputs):
            inside[node] = None
    if values.node in inside or not any(isinstance(node.op, core.Softmax | core.Reduce) for node in inside):
        return None
    uses = Counter(x for node in inside for x in node.inputs)
    if any(x.node in inside and len(site.users.get(x, ())) > count for x, count in uses.items()):
        return Declined("it is attention, but its scores or probabilities are needed whole elsewhere")
    main = (*first.inputs, values)
    free = values.rank - len(op.batch[0]) - len(op.contract[0])
    start = len(op.batch[0]) if side else y.rank - free
    keys = core.product(probabilities.shape[axis] for axis in op.contract[side])
    terms = [x for x in uses if x.node not in inside and x not in main]
    return core.composite(core.Attention(keys, tuple(range(start, start + free))), y, [*main, *terms])


def _softmax_before(x: Value) -> Node | None:
    """The nearest softmax before `x`, or else an exponential, as in a softmax spelled some other way."""
    return _nearest(x, core.Softmax) or _nearest(x, core.Unary("exp"))


def _nearest(x: Value, wanted: Op | type[Op]) -> Node | None:
    """The node of that op or kind which is fewest steps before `x`."""
    level = [x.node]
    for _ in range(_MAX_STEPS):
        if found := [node for node in level if wanted in (node.op, type(node.op))]:
            return found[0]
        level = list({y.node: None for node in level if isinstance(node.op, _STEPS) for y in node.inputs})
    return None
