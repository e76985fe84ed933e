"""The right answers for a float16 case, and how far the roundings that it may make can move them.

A float16 graph is computed in float32, and rounded only around its products and at its outputs. Its answers
are therefore those of the same graph in float32. What those roundings do to an output element depends on
all that lies between, so it is measured: the graph runs several times with noise in their place.
"""

import numpy as np
from onnx import TensorProto, helper

from tests.differential.case import Case, exclude, packed
from tests.models import onnxruntime, session

_PRODUCTS = ("MatMul", "Gemm", "Conv", "ConvTranspose")
# These keep a tensor that is exact in float16 so.
_MOVES = ("Concat", "Expand", "Gather", "Identity", "Pad", "Reshape", "Slice", "Transpose", "Unsqueeze")
_HALF_ROUNDING = 2**-11
_SINGLE_ROUNDINGS = 2**-22  # an operator makes a few
_LARGEST = 60_000
_RUNS = 16
_LAST_WITH_NOISE = 21  # ONNX Runtime has no RandomUniformLike in later opsets


def narrow(case):
    """Makes a float16 graph of a float32 one."""
    case.is_half_graph = True
    _retype(case, case, np.float32, np.float16)


def _widened(case, opset):
    wide = Case(case.rng, opset, case.prefix)
    wide.declared, wide.outputs = case.declared, case.outputs
    _retype(case, wide, np.float16, np.float32)
    return wide


def answers_of_sum(case):
    """The outputs of one node that sums products, and what its terms may add to the first one's errors.

    ONNX Runtime gives them in float32, since its float16 Attention rounds on the way to the scores.
    """

    def run(change=lambda name, x: x):
        wide = _widened(case, case.opset)
        for operands in (wide.inputs, wide.constants):
            operands.update({name: np.asarray(change(name, x)) for name, x in operands.items()})
        return onnxruntime(packed([wide]), wide.inputs)

    exact = run()
    terms = abs(run(lambda name, x: abs(x) if name in case.factors else x)[0])
    # An accelerator stores the product in 16 bits, and then adds the bias.
    bias = abs(run(lambda name, x: 0 * x if name == case.factors[0] else x)[0])
    is_at_the_edge = abs(abs(exact[0]) - np.finfo(np.float16).max) <= bias + 32
    exclude(is_at_the_edge.any(), "whether an element overflows depends on when it is rounded")
    with np.errstate(over="ignore"):
        return [y.astype(np.float16) for y in exact], case.term_error * terms + _HALF_ROUNDING * bias


def _retype(source, target, old, new):
    target.inputs, target.constants = (
        {name: x.astype(new) if x.dtype == old else x for name, x in operands.items()}
        for operands in (source.inputs, source.constants)
    )
    target.nodes = [
        helper.make_node("Cast", node.input, node.output, to=helper.np_dtype_to_tensor_dtype(np.dtype(new)))
        if node.op_type == "Cast"
        else node
        for node in source.nodes
    ]


def answers(case):
    """The outputs, and the standard deviation of each of their elements."""
    wide = _widened(case, min(case.opset, _LAST_WITH_NOISE))
    exact = onnxruntime(packed([wide]), wide.inputs)
    wide.nodes, rounded = _with_noise(wide, case.unrounded)
    wide.outputs = [*case.outputs, *rounded]
    noisy = session(packed([wide]))
    runs = [noisy.run(case.outputs, wide.inputs) for _ in range(_RUNS)]
    fits = all((abs(y) < _LARGEST).all() for y in noisy.run(None, wide.inputs))
    exclude(not fits, "a tensor that may be rounded is too large for float16")
    spreads = [np.sqrt(np.mean(np.square(np.array(ys) - y), 0)) for y, *ys in zip(exact, *runs, strict=True)]
    return [y.astype(np.float16) for y in exact], spreads


def _with_noise(case, unrounded):
    """The nodes, and the names of the tensors that may be rounded to float16."""
    exact = {name for name, x in (case.inputs | case.constants).items() if x.dtype == np.float32}
    floats, nodes, rounded = set(exact), [], []

    def shaken(x, amount, y=None):
        noise, y = f"noise{len(nodes)}", y or f"shaken{len(nodes)}"
        bounds = {"low": 1 - amount, "high": 1 + amount, "seed": float(case.between(1, 2**20))}
        nodes.append(helper.make_node("RandomUniformLike", [x], [noise], dtype=TensorProto.FLOAT, **bounds))
        nodes.append(helper.make_node("Mul", [x, noise], [y]))
        if amount == _HALF_ROUNDING and y not in case.outputs:
            rounded.append(y)
        return y

    for node in case.nodes:
        operator, inputs, (y,) = node.op_type, list(node.input), node.output
        is_float = operator == "Cast" or (operator != "Shape" and floats.intersection(inputs))
        floats.update([y] if is_float else [])
        if not is_float or operator in _MOVES:
            exact.update([y] if floats.intersection(inputs) <= exact else [])
            nodes.append(node)
            continue
        if operator in _PRODUCTS:  # a kernel is rounded again once the scales after it are folded in
            inputs = [
                x if x in exact and (i == 0 or "Conv" not in operator) else shaken(x, _HALF_ROUNDING)
                for i, x in enumerate(inputs)
            ]
        nodes.append(helper.make_node(operator, inputs, [f"{y}_exact"]))
        nodes[-1].attribute.extend(node.attribute)
        may_round = operator in _PRODUCTS and y not in unrounded
        shaken(f"{y}_exact", _HALF_ROUNDING if may_round else _SINGLE_ROUNDINGS, y)
    return nodes, rounded
