"""A valid model with damaged bytes or fields loads and runs, or else raises our error."""

import math
from contextlib import suppress

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import onnx2jax
from tests.reader.samples import function, parsed

pytestmark = pytest.mark.filterwarnings("ignore:the model")

MODELS = [
    parsed("""g (float[n, 1, 4, 4] x) => (float[n, 2] y)
        <float[2, 1, 2, 2] w = {1, 2, 3, 4, 5, 6, 7, 8}, float[2] b = {1, 2}, float[4] up = {1, 1, 2, 2}> {
        c = Conv<pads = [1, 1, 0, 0], strides = [1, 1], group = 1>(x, w, b)
        bn = BatchNormalization<epsilon = 0.1>(c, b, b, b, b)
        p = MaxPool<kernel_shape = [2, 2], strides = [2, 2], dilations = [1, 1]>(bn)
        r = Resize<mode = "linear">(p, , up)
        a = AveragePool<kernel_shape = [4, 4], ceil_mode = 1>(r)
        f = Flatten<axis = 1>(a)
        y = Softmax<axis = -1>(f) }"""),
    parsed("""g (int64[n, m] ids) => (y, z)
        <float[3, 2] table = {1, 2, 3, 4, 5, 6},
         int64[1] zero = {0}, int64[1] one = {1}, int64[1] rest = {-1}> {
        e = Gather<axis = 0>(table, ids)
        s = Shape(e)
        batch = Slice(s, zero, one)
        shape = Concat<axis = 0>(batch, rest)
        flat = Reshape(e, shape)
        t = Transpose<perm = [1, 0]>(flat)
        p = MatMul(t, flat)
        a, b = Split<num_outputs = 2>(p)
        y = ReduceSum<keepdims = 0>(a, one)
        k = Cast<to = 6>(b)
        v, z = TopK<axis = 1>(k, one) }"""),
    parsed(
        """g (float[2] x, bool c) => (y, z) {
        trips = Constant<value = int64 {3}>()
        a = If(c) <then_branch = t () => (r) { r = acme.Leak<slope = 0.5>(x) },
                   else_branch = e () => (r) <float[2] w = {1, 2}> { r = Mul(x, w) }>
        y, rows = Loop(trips, , a) <body = b (int64 i, bool go, float[2] s) => (go, next, s) {
            next = Add(s, x) }>
        z = Scan(rows) <num_scan_inputs = 1, body = b (float[2] row) => (r) { r = Neg(row) }> }"""
        + function("Leak <slope> (x) => (y) { y = LeakyRelu<alpha: float = @slope>(x) }")
    ),
    parsed("""g (float[n, 2] x) => (y, z, k)
        <float scale = {0.5}, uint8 zero = {3}, int64[4] pads = {0, 1, 0, 1}, float[4] g = {1, 2, 3, 4}> {
        q = QuantizeLinear(x, scale, zero)
        d = DequantizeLinear(q, scale, zero)
        p = Pad<mode = "reflect">(d, pads)
        l = LayerNormalization<axis = -1>(p, g)
        f = com.microsoft.QuickGelu<alpha = 1.5>(l)
        items = SplitToSequence<axis = 1>(f)
        y = ConcatFromSequence<axis = 0>(items)
        z = Einsum<equation = "ij,ik->jk">(p, x)
        k = NonZero(x) }"""),
]
NUMBERS = [*range(-3, 29), 64, 2**31 - 1, 2**31, 2**40, 2**63 - 1, -(2**63)]
OPERATORS = sorted({schema.name for schema in onnx.defs.get_all_schemas()})
MAX_ELEMENTS = 10_000  # a valid mutant may ask for any amount of memory, and is then not called


def fields_in(message):
    for field, value in message.ListFields():
        yield message, field
        if field.message_type:
            for inner in value if field.is_repeated else [value]:
                yield from fields_in(inner)


def other_value(field, old, model, rng):
    if field.type == field.TYPE_STRING:
        nearby = [name for node in model.graph.node for name in (*node.input, *node.output)]
        return rng.choice(OPERATORS if field.name == "op_type" else ["", "?", *nearby])
    if field.type == field.TYPE_BYTES:
        return rng.choice([b"", b"\xff", old[1:], old * 2])
    if field.type == field.TYPE_FLOAT:
        return rng.choice([0, -1, 0.3, 1e30, math.inf, math.nan])
    return rng.choice([old - 1, old + 1, rng.choice(NUMBERS)])


def with_other_fields(rng):
    model = onnx.ModelProto.FromString(rng.choice(MODELS).SerializeToString())
    for _ in range(rng.choice([1, 1, 2])):
        message, field = rng.choice(list(fields_in(model)))
        value, action = getattr(message, field.name), rng.choice(["drop", "repeat", "change", "change"])
        with suppress(ValueError):  # a number that the field cannot hold
            if not field.is_repeated:
                if action == "drop" or field.message_type:
                    message.ClearField(field.name)
                else:
                    setattr(message, field.name, other_value(field, value, model, rng))
            elif action == "repeat":
                value.append(value[rng.randrange(len(value))])
            elif action == "drop" or field.message_type:
                del value[rng.randrange(len(value))]
            else:
                index = rng.randrange(len(value))
                value[index] = other_value(field, value[index], model, rng)
    return model.SerializeToString()


def with_other_bytes(rng):
    content = bytearray(rng.choice(MODELS).SerializeToString())
    for _ in range(rng.choice([1, 1, 3])):
        at = rng.randrange(len(content))
        flipped = bytes([content[at] ^ 1 << rng.randrange(8)])
        content[at : at + 1] = rng.choice([flipped] * 6 + [b"", b"\xff", b"\0\0"])
    return bytes(content)


def call(model, content):
    specs = onnx2jax.infer_shapes(content).values()
    sizes = [[n if isinstance(n, int) else 2 for n in spec.shape or ()] for spec in specs]
    numbers = (abs(n) for graph in [onnx.load_from_string(content)] for n in integers_in(graph))
    if max(map(math.prod, sizes)) <= MAX_ELEMENTS and max(numbers) <= MAX_ELEMENTS:
        shapes = dict(zip((spec.name for spec in specs), sizes, strict=True))
        results = model.run({x.name: np.ones(shapes[x.name], x.dtype) for x in model.inputs})
        assert results.keys() == {y.name for y in model.outputs}


def integers_in(model):
    for message, field in fields_in(model):
        if field.type == field.TYPE_INT64:
            value = getattr(message, field.name)
            yield from value if field.is_repeated else [value]


mutants = st.builds(
    lambda mutate, rng: mutate(rng),
    st.sampled_from([with_other_fields, with_other_bytes]),
    st.randoms(use_true_random=True),
)


@pytest.mark.parametrize("model", MODELS, ids=["image", "shapes", "control", "mixed"])
def test_the_originals_run(model):
    call(onnx2jax.load(model), model.SerializeToString())


@settings(max_examples=3 * settings().max_examples)
@given(mutants)
def test_a_mutant_loads_or_raises_our_error(content):
    with suppress(onnx2jax.Error):
        assert repr(onnx2jax.load(content)).startswith("Model(")


@settings(max_examples=settings().max_examples // 2)
@given(mutants)
def test_a_mutant_that_loads_runs_or_raises_our_error(content):
    with suppress(onnx2jax.Error):
        call(onnx2jax.load(content), content)
