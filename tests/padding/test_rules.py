"""Each core op's padding rule gives the values and the gradients of the unpadded op."""

import pytest

from onnx2jax import core
from onnx2jax.core import Undecided
from onnx2jax.core.dtypes import FLOAT32, INT64
from onnx2jax.padding.padder import rule
from tests.padding.graphs import check, guarded, m, n, padded_graph


def size(x, axis=0):
    return x.shape[axis]


def positions(x, count):
    """Indices from 0 to `count` - 1 that depend on data."""
    return core.binary("rem", core.convert(abs(core.stop_gradient(x)) * 10, INT64), core.max_size(count, 1))


def log_of(x):
    """Its derivative is infinite at a zero, as in the padding."""
    return core.log(abs(x))


def attention(q, k):
    weights = core.softmax(core.dot(q, k, ([1], [1])), 1)
    return core.composite(core.Attention(size(k), (1,)), weights @ k, [q, k])


def normalised(x):
    centred, epsilon = x - core.reduce_mean(x, 1, keepdims=True), core.constant(0.5, FLOAT32)
    y = centred * core.rsqrt(core.reduce_mean(centred * centred, 1, keepdims=True) + epsilon)
    return core.composite(core.LayerNorm((1,)), y, [x, epsilon])


def recurrence(x, state, reverse=False):
    def step(h, row):
        return [y := core.tanh(h + log_of(row)), y * core.reduce_sum(h)]

    return core.scan(step, [state], [x], size(x), reverse)


def halving(x):
    def step(go, y):
        return [core.reduce_sum(abs(y)) > 1, y / 2]

    return core.while_loop(step, [core.constant(True), x])[1]


def spectrum(x):
    return core.unary("real", core.fft(core.binary("complex", x, x * x)))


def halved(x):
    return size(x, 1) // 2


# A function, the shapes of its operands, and the least size for which it is defined.
RULES = {
    "elementwise": (
        lambda x, y: core.where(x > 0, log_of(x) / y, core.integer_pow(y, -2)),
        [m, n],
        [m, n],
        0,
    ),
    "barrier": (lambda x: core.stored(log_of(x)), [n], 0),
    "transpose": (lambda x: core.transpose(x, (1, 0)), [m, n], 0),
    "constant": (lambda x: x * core.constant([size(x), size(x) // 2 - 1], FLOAT32), [n, 2], 0),
    "iota": (lambda x: x * core.iota(size(x), FLOAT32), [n], 0),
    "random": (lambda x: x * core.random("normal", x.shape, FLOAT32), [m, 2, n], 0),
    "broadcast": (lambda x, y: log_of(x)[:, None] * y, [m], [n], 0),
    "broadcast if 1": (lambda x: x + core.narrow(x, 0, 0, 1 + (size(x) - 1) * (size(x) // 7)), [n], 1),
    "slice": (lambda x: [x[1::2], x[-2:], x[size(x) // 2 :, :-1]], [n, m], 2),
    "reverse": (lambda x: core.reverse(x, [0, 2]), [m, 2, n], 0),
    "concat": (
        lambda x, y: core.concat([x[:0], y, core.full([2, 2], 3, FLOAT32), x, y], 0),
        [m, 2],
        [n, 2],
        0,
    ),
    "pad": (lambda x, y: core.pad(x, [(1, 2), (size(x), size(x) % 3)], y), [m, n], [], 0),
    "crop": (lambda x: core.pad(x, [(-1, 2), (1, -3)], 5), [m, n], 2),
    "merge": (lambda x: [core.flatten(x), core.reshape(x, (size(x) * 2, size(x, 2)))], [m, 2, n], 0),
    "split": (lambda x, y: core.reshape(x, (size(y), 2, size(y, 1))), [2 * m * n], [m, n], 0),
    "regroup": (lambda x: core.reshape(x, (size(x, 1), size(x))), [m, n], 0),
    "gather": (lambda x, y: core.take(x, positions(y, 2 * size(x, 1)) - size(x, 1), 1), [2, n + 1], [m], 0),
    "gather by batch": (lambda x: core.gather(x, [positions(x, size(x, 1))], 1, batch=1), [m, n], 0),
    "gather past the end": (lambda x: core.gather(x, [core.convert(x * 0, INT64) + 6]), [n], 0),
    "scatter": (lambda x, y: core.scatter(x, [positions(y, size(x))], y, mode="add"), [n], [m], 0),
    "scatter by batch": (
        lambda x: core.scatter(x, [positions(x, size(x, 1))], x * 2, 1, batch=1, mode="max"),
        [m, n],
        0,
    ),
    "dynamic slice": (lambda x, y: core.dynamic_slice(x, 1, positions(y, 9), halved(x)), [m, n], [], 0),
    "dynamic update": (
        lambda x, y: core.dynamic_update(x, 1, positions(y, 9), -x[:, : halved(x)]),
        [m, n],
        [],
        0,
    ),
    "dynamic update of 2": (lambda x, y: core.dynamic_update(x, 0, positions(y[0], 9), y), [n], [2], 2),
    "reduce": (lambda x: [core.reduce(name, log_of(x), 1) for name in ("sum", "prod")], [m, n], 0),
    "extremes": (
        lambda x: [core.reduce_max(-abs(x), 0), core.reduce_min(x > -9), core.reduce_min(x)],
        [m, n],
        0,
    ),
    "arg reduce": (lambda x: [core.argmax(-abs(x), 1), core.argmin(x * 0, 0)], [m, n], 1),
    "cumulative": (
        lambda x: [core.cumulative(name, x, 1, back) for name in ("sum", "prod") for back in (False, True)],
        [m, n],
        0,
    ),
    "cumulative logsumexp": (lambda x: core.cumulative("logsumexp", x, 0, reverse=True), [n], 0),
    "reduce window": (
        lambda x: [
            core.reduce_window(name, -abs(x), [2, 3], [1, 2], [1, 1], [(0, 1), (size(x, 1) % 2, 2)])
            for name in ("sum", "max")
        ],
        [m, n],
        0,
    ),
    "softmax": (lambda x: [core.softmax(x, 0), core.softmax(x, 1, log=True)], [m, n], 0),
    "sort": (lambda x, y: core.sort([core.floor(x), y], 1), [m, n], [m, n], 0),
    "top k": (lambda x: [*core.top_k(-abs(x), 2), *core.top_k(x, halved(x))], [m, n], 2),
    "dot": (lambda x, y: log_of(x) @ y, [2, m, n], [2, n, m], 0),
    "conv": (
        lambda x, w: core.conv(log_of(x), w, [2, 1], [1, 2], [(1, 1), (2, 2)]),
        [2, m, n, 2],
        [3, 3, 2, 3],
        0,
    ),
    "conv with pads by size": (
        lambda x, w: core.conv(x, w, [2], [1], [(size(x, 1) % 2, 1)]),
        [m, n, 2],
        [2, 2, 3],
        0,
    ),
    "conv with a padded kernel": (
        lambda x, w: core.conv(x, w, [1], [1], [(2, 2)]),
        [1, n, m],
        [m + 1, m, n],
        0,
    ),
    "grouped conv": (lambda x, w: core.conv(x, w, [1], [1], [(0, 0)], 2), [m, n, 2], [3, 1, 2], 2),
    "conv transpose": (
        lambda x, w: core.conv(x, w, [2, 2], [1, 1], [(1, -1), (size(x, 2) % 2, 0)], transposed=True),
        [1, m, n, 2],
        [3, 3, 2, 2],
        0,
    ),
    "fft": (spectrum, [n, 4], 0),
    "det": (core.det, [n, 2, 2], 0),
    "attention": (attention, [m, 2], [n, 2], 0),
    "normalisation": (normalised, [m, n], 0),
    "cond": (
        lambda x: core.cond(
            core.reduce_sum(x) > 0, lambda: [core.softmax(x, 0)], lambda: [core.reverse(x, 0)]
        ),
        [n],
        0,
    ),
    "scan": (recurrence, [m, n], [n], 0),
    "scan in reverse": (lambda x, h: recurrence(x, h, reverse=True), [m, n], [n], 0),
    "grad": (lambda x: core.grad(lambda y: [core.softmax(log_of(y), 0) * y], [x]), [n], 0),
}
# These have no operand or result of a symbolic size, come only after the pass, or have no padded form.
WITHOUT_RULE = {
    "Parameter",
    "Weight",
    "FoldIn",
    "Region",
    "Checkpoint",
    "HalfResiduals",
    "StackLayers",
    "Bilinear",
    "InAllExamples",
    "Extremes",
    "Pack",
    "PackedDot",
    "Words",
    "Custom",
    "Host",
}


@pytest.mark.parametrize("name", RULES)
def test_a_rule_gives_the_exact_values_and_gradients(name):
    function, *shapes, least = RULES[name]
    check(function, *shapes, least=least)


def test_a_while_loop_ends_by_the_real_part():
    check(halving, [m, n], has_gradient=False)


def test_a_while_loop_does_not_start_in_the_padding_of_a_scan():
    """On NaN it would never end."""

    def countdown(row):
        return core.while_loop(lambda go, y: [~(y < 1), y - 1], [core.constant(True), row])[1:]

    check(lambda x: core.scan(countdown, [], [x], size(x)), [n], has_gradient=False)


def test_every_core_op_has_a_rule():
    ops = {x for x in vars(core).values() if isinstance(x, type) and issubclass(x, core.Op)} - {core.Op}
    assert {op.__name__ for op in ops if rule.dispatch(op) is rule.dispatch(core.Op)} == WITHOUT_RULE


@pytest.mark.parametrize(("function", "shape"), [(spectrum, [2, n]), (core.det, [n, n])])
def test_a_transform_along_a_padded_axis_is_refused(function, shape):
    with pytest.raises(Undecided, match="of a size that changes cannot be padded"):
        padded_graph(guarded(function, [shape]))


def test_an_elementwise_chain_needs_no_masks():
    graph = padded_graph(guarded(lambda x, w: core.tanh(x @ w) * 2, [[m, n, 3], [3, 4]]))
    assert not any(isinstance(node.op, core.Select) for node in graph.nodes)
