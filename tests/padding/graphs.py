"""Compares a padded graph with the exact ones, for several sizes."""

from functools import partial

import jax
import numpy as np

from onnx2jax import core
from onnx2jax.core import TensorType, dtypes
from onnx2jax.expand.bounded import BoundedExpansion
from onnx2jax.lowering import Context, evaluate
from onnx2jax.padding import Bounds, GuardedGraph, pad_graph
from onnx2jax.rewrite.phases import rewrite
from onnx2jax.rewrite.target import CPU
from tests.models import assert_close, normal, rng
from tests.padded import poisoned
from tests.rewrite.graphs import run

BOUNDS = {"m": 5, "n": 7}
m, n = map(core.symbol, BOUNDS)


def guarded(function, shapes):
    """`function` of float tensors of these symbolic shapes."""
    expansion = BoundedExpansion({}, BOUNDS)
    with expansion.guiding(key := core.constant([1, 2], dtypes.UINT32), key):
        graph = _graph(function, shapes)
    return GuardedGraph(graph, expansion.definitions, expansion.guards, expansion.choices, expansion.claims)


def _graph(function, shapes):
    inputs = tuple(core.parameter(TensorType(dtypes.FLOAT32, tuple(shape))) for shape in shapes)
    results = function(*inputs)
    return core.Graph(inputs, (results,) if isinstance(results, core.Value) else tuple(results))


def padded_graph(symbolic, **options):
    return pad_graph(
        symbolic.graph, list(BOUNDS), symbolic.conditions, Bounds(BOUNDS, symbolic.definitions), **options
    )


def _at(shape, sizes):
    return tuple(size if isinstance(size, int) else size.evaluate(sizes) for size in shape)


def _with_gradients(graph, count):
    """The outputs, and the gradients of the first `count` inputs from cotangents that differ by position."""

    def run(*arrays):
        def loss(*xs):
            ys = evaluate(graph, Context(), [*xs, *arrays[count:]])
            total = sum((y * _pattern(y.shape)).sum() for y in ys if y.dtype.kind == "f")
            return np.float32(0) + total, ys

        gradients, ys = jax.grad(loss, range(count), has_aux=True)(*arrays[:count])
        return ys, gradients

    return jax.jit(run)


def _pattern(shape):
    return np.float32(np.cos(sum((i + 1) * x for i, x in enumerate(np.indices(shape)))))


def check(function, *shapes, least=0, has_gradient=True):
    """At the least size, at the bounds, and between. The padding holds NaN.

    Below `least` the exact graph must be an error, and the padded one not valid.
    """
    symbolic = guarded(function, shapes)
    fast, safe = (
        rewrite(padded_graph(symbolic, for_gradients=x, zero_outputs=x), CPU) for x in (False, True)
    )
    count = len(shapes)
    forward, backward = jax.jit(partial(run, fast)), _with_gradients(safe, count)
    between = {name: int(rng.integers(least + 1, bound)) for name, bound in BOUNDS.items()}
    for sizes in (
        dict.fromkeys(BOUNDS, least),
        between,
        BOUNDS,
        *[dict.fromkeys(BOUNDS, least - 1)] * (least > 0),
    ):
        xs = [normal(*_at(shape, sizes)) for shape in shapes]
        stored = [poisoned(x, dict(enumerate(y.shape))).data for x, y in zip(xs, fast.inputs, strict=False)]
        *got, valid = forward(*stored, vector := np.int32(list(sizes.values())))
        assert valid == (min(sizes.values()) >= least), sizes
        if not valid:
            continue
        with core.within(core.Scope(None, core.constant([1, 2], dtypes.UINT32))):
            exact = rewrite(_graph(function, [x.shape for x in xs]), CPU, optimize=False)
        want, gradients = _with_gradients(exact, count)(*xs) if has_gradient else (run(exact, *xs), ())
        for a, b, y in zip(got, want, symbolic.graph.outputs, strict=True):
            assert _at(y.shape, sizes) == b.shape
            assert_close(np.asarray(a)[tuple(map(slice, b.shape))], b)
        if has_gradient:
            (*got, _), got_gradients = backward(*stored, vector)
            for a, b in zip((*got, *got_gradients), (*want, *gradients), strict=True):
                zeros = [(0, whole - real) for whole, real in zip(a.shape, b.shape, strict=True)]
                assert_close(a, np.pad(b, zeros) if zeros else b, 1e-4)
