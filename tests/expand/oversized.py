"""Small files that ask for a great deal. Run as a program, it loads them under caps on memory and time."""

import resource
import sys

import jax
import onnx
from onnx import helper

import onnx2jax
from tests.crashes import fail_on_crashes
from tests.reader.samples import function, parsed

HUGE = 2**40
MEMORY_BYTES = 2**30  # beyond what the imports take
CPU_SECONDS = 30  # for each file, so many times what it needs that only a runaway reaches it


def graph(body, inputs="float[1] x", **constants):
    lines = [
        f"{name} = Constant<value_int{'s' * isinstance(value, list)} = {value}>()"
        for name, value in constants.items()
    ]
    return parsed(f"g ({inputs}) => (y) {{ {' '.join(lines)} {body} }}")


def chain(step, count, first="t0 = Identity(x)", last="y = Identity({})", **options):
    """`step` makes the tensor {1} from the tensor {0}."""
    steps = " ".join(step.format(f"t{i}", f"t{i + 1}") for i in range(count))
    return graph(f"{first} {steps} {last.format(f't{count}')}", **options)


def calls(depth, body, leaf="y = Neg(x)", attributes="", start="", inputs="float[1] x"):
    """Function F{i} has `body`, in which NEXT is F{i + 1}."""
    bodies = [*(body.replace("NEXT", f"acme.F{i + 1}") for i in range(depth)), leaf]
    functions = [function(f"F{i} {attributes} (x) => (y) {{ {text} }}") for i, text in enumerate(bodies)]
    return parsed(f"g ({inputs}) => (y) {{ y = acme.F0{start}(x) }} {' '.join(functions)}")


def nested(template, depth, leaf="y{0} = NonZero(x)", inputs="float[n] x, bool c"):
    """`template` makes y{0} from y{1}, which the nodes {2} make."""
    text = leaf.format(depth)
    for level in reversed(range(depth)):
        text = template.format(level, level + 1, text)
    return graph(f"{text} y = Identity(y0)", inputs)


IF = "y{0} = If(c) <then_branch = t () => (y{1}) {{ {2} }}, else_branch = e () => (z) {{ z = NonZero(x) }}>"
GROWING_LOOP = """y{0} = Loop(, c, x) <body = b (i, go, s) => (go, grown) {{
    {2} grown = Concat<axis = 0>(s, y{1}) }}>"""
SEQUENCE_MAP = """q{0} = SequenceConstruct(x, x, x)
    r{0} = SequenceMap(q{0}) <body = b (e) => (y{1}) {{ {2} }}>
    y{0} = ConcatFromSequence<axis = 0>(r{0})"""
TWICE = "a = NEXT(x) y = NEXT(a)"
PICK = "c = IsNaN(x) y = If(c) <then_branch: graph = @side, else_branch: graph = @side>"
DOUBLED_SIDE = """c = IsNaN(x) y = NEXT<side = s () => (z) {
    z = If(c) <then_branch: graph = @side, else_branch: graph = @side> }>(x)"""


def deep_subgraphs():
    model = graph("", "bool c")
    inner = model.graph
    for _ in range(500):
        node = inner.node.add(op_type="If", input=["c"], output=["y"])
        inner = node.attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
    return model


def deep_type():
    model = graph("y = Identity(x)")
    inner = model.graph.input[0].type
    for _ in range(500):
        inner = inner.sequence_type.elem_type
    inner.tensor_type.elem_type = 1
    return model


def deep_text():
    type_ = "seq(" * 100_000 + "float" + ")" * 100_000
    return f'<ir_version: 10, opset_import: ["" : 21]> g ({type_} x) => (x) {{}}'.encode()


def huge_sparse():
    model = graph("y = Identity(w)")
    values, indices = helper.make_tensor("w", 1, [1], [1]), helper.make_tensor("", 7, [1], [0])
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [HUGE]))
    return model


def many_gradients():
    steps = 'g{1} = ai.onnx.preview.training.Gradient<xs = ["x"], y = "t0">(x) {1} = Add({0}, g{1})'
    model = chain(steps, 2000)
    model.opset_import.add(domain="ai.onnx.preview.training", version=1)
    return model


def pool(operator, outputs="y"):
    attributes = f"kernel_shape = [{HUGE}], pads = [{HUGE - 1}, {HUGE - 1}]"
    return graph(f"x = ConstantOfShape(s) {outputs} = {operator}<{attributes}>(x)", "", s=[1, 1, 4])


# For each file: how to make it, and a part of the refusal or of the output's description.
FILES = {
    "deep subgraphs": (deep_subgraphs, "levels of nested"),
    "deep subgraphs, as bytes": (lambda: deep_subgraphs().SerializeToString(), "UnsupportedError|corrupt"),
    "deep functions": (lambda: calls(2000, "y = NEXT(x)"), "levels of nested"),
    "deep type": (deep_type, "nested too deeply"),
    "deep text": (deep_text, "Error"),
    "doubling functions": (lambda: calls(30, TWICE), "nodes after inlining"),
    "doubling attributes": (
        lambda: calls(14, TWICE, f"y = Constant<value_ints = {[1] * 100_000}>()"),
        "nodes after",
    ),
    "doubling subgraph arguments": (
        lambda: calls(24, DOUBLED_SIDE, PICK, "<side>", "<side = s () => (z) { z = Neg(x) }>"),
        "nodes after inlining",
    ),
    "many gradients": (many_gradients, "nodes after inlining"),
    "sparse tensor": (huge_sparse, "bytes of sparse tensors"),
    "declared rank": (lambda: graph("y = Relu(x)", f"float{[1] * 65} x"), "64 axes"),
    "doubling rank": (lambda: chain("{1} = Gather({0}, {0})", 40, inputs="int64[1, 1] x"), "64 axes"),
    "rank from a shape": (lambda: graph("y = ConstantOfShape(s)", s=[2**62] * 5000), "64 axes"),
    "rank from an input": (lambda: graph("y = ConstantOfShape(x)", f"int64[{HUGE}] x"), r"float32\[\.\.\.\]"),
    "doubling size": (lambda: chain("{1} = Concat<axis = 0>({0}, {0})", 99), "not a possible shape"),
    "squaring a symbolic size": (
        lambda: chain(
            "a{1} = Add({0}, one) {1} = Mul(a{1}, a{1})",
            60,
            "t0 = Shape(x)",
            "y = ConstantOfShape({})",
            inputs="float[n, m] x",
            one=1,
        ),
        r"y: float32\[\w+, \w+\]",
    ),
    "nesting a symbolic size": (
        lambda: chain(
            "a{1} = Mul({0}, three) {1} = Div(a{1}, two)",
            400,
            "t0 = Shape(x)",
            "y = ConstantOfShape({})",
            inputs="float[n] x",
            two=2,
            three=3,
        ),
        r"y: float32\[",
    ),
    "doubling a constant": (
        lambda: chain("{1} = Concat<axis = 0>({0}, {0})", 40, inputs="", x=[1]),
        f"{HUGE}",
    ),
    "doubling a string": (
        lambda: chain("{1} = StringConcat({0}, {0})", 60, 't0 = Constant<value_string = "ab">()'),
        "y: string",
    ),
    "ConstantOfShape": (lambda: graph("y = ConstantOfShape(s)", s=[HUGE]), f"{HUGE}"),
    "Range": (lambda: graph("y = Range(zero, n, one)", zero=0, one=1, n=HUGE), f"{HUGE}"),
    "Tile": (lambda: graph("y = Tile(n, n)", n=[HUGE]), f"{HUGE}"),
    "Pad": (lambda: graph("y = Pad(k, pads)", k=[1], pads=[HUGE, -HUGE]), r"\[1\]|ShapeError"),
    "Pad by reflection": (
        lambda: graph('y = Pad<mode = "reflect">(k, p)', k=[1, 2], p=[HUGE, 0]),
        f"{HUGE + 2}",
    ),
    "OneHot": (lambda: graph("y = OneHot(k, n, k)", k=[0, 1], n=HUGE), f"{HUGE}"),
    "Resize": (
        lambda: graph('y = Resize<mode = "cubic", antialias = 1>(x, , , n)', f"float[{HUGE}] x", n=[2]),
        r"\[2\]",
    ),
    "Split": (lambda: graph(f"y = Split<num_outputs = {HUGE}>(x)"), "num_outputs"),
    "SplitToSequence": (lambda: graph("y = SplitToSequence(x)", f"float[{HUGE}] x"), "sequence"),
    "SplitToSequence, squeezed": (
        lambda: graph("y = SplitToSequence<keepdims = 0>(x)", f"float[{HUGE}] x"),
        "sequence",
    ),
    "MaxPool": (lambda: pool("MaxPool", "z, y"), f"{HUGE + 3}"),
    "AveragePool": (lambda: pool("AveragePool"), f"{HUGE + 3}"),
    "LRN": (lambda: graph(f"y = LRN<size = {HUGE}>(x)", "float[1, 2, 3, 3] x"), r"\[1, 2, 3, 3\]"),
    "Scan": (
        lambda: graph(
            "y = Scan(x) <num_scan_inputs = 1, body = b (e) => (z) { z = NonZero(e) }>", f"float[{HUGE}, 2] x"
        ),
        "y: ",
    ),
    "Loop": (
        lambda: graph("y = Loop(n, , x) <body = b (i, c, s) => (c, z) { z = Neg(s) }>", n=HUGE),
        r"\[1\]",
    ),
    "Loop that fills a sequence": (
        lambda: graph(
            "e = SequenceEmpty() "
            "y = Loop(n, , e) <body = b (i, c, s) => (c, z) { z = SequenceInsert(s, x) }>",
            n=2**30,
        ),
        "y: ",
    ),
    "nested If": (lambda: nested(IF, 30), "y: int64"),
    "nested Loop": (lambda: nested(GROWING_LOOP, 30, "y{0} = Neg(x)"), "y: "),
    "nested SequenceMap": (lambda: nested(SEQUENCE_MAP, 30), "y: "),
}


def set_cap(kind, value):
    resource.setrlimit(kind, (value, resource.getrlimit(kind)[1]))


def main(names):
    fail_on_crashes()
    jax.device_put(0).block_until_ready()  # starts the threads, whose stacks count as memory
    set_cap(resource.RLIMIT_CORE, 0)
    with open("/proc/self/statm") as sizes:
        set_cap(resource.RLIMIT_DATA, int(sizes.read().split()[5]) * resource.getpagesize() + MEMORY_BYTES)
    for name in names:
        set_cap(resource.RLIMIT_CPU, int(sum(resource.getrusage(resource.RUSAGE_SELF)[:2])) + CPU_SECONDS)
        try:
            outcome = str(onnx2jax.load(FILES[name][0]()).outputs[0])
        except onnx2jax.Error as error:
            outcome = repr(error)
        print(f"{name}\t{outcome}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or FILES)
