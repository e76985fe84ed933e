"""Runs core graphs, to compare a rewritten one with the original in values and gradients."""

import jax
import numpy as np
from hypothesis import Phase, settings
from hypothesis import strategies as st

from onnx2jax import core
from onnx2jax.core import dtypes
from onnx2jax.lowering import Context, evaluate
from onnx2jax.rewrite.rules import apply_rewrite
from onnx2jax.rewrite.target import CPU
from tests.models import assert_close, normal

few_examples = settings(
    max_examples=8, deadline=None, derandomize=True, database=None, phases=[Phase.generate]
)


def tensor(*shape, dtype=dtypes.FLOAT32):
    return core.parameter(core.TensorType(dtype, shape))


def weight(name, *shape):
    return core.apply(core.Weight(name, core.TensorType(dtypes.FLOAT32, shape)))


def graph_of(*outputs):
    nodes = core.ancestors(outputs)
    return core.Graph(tuple(n.outputs[0] for n in nodes if isinstance(n.op, core.Parameter)), outputs)


def count(graph, kind):
    return sum(isinstance(node.op, kind) for node in graph.nodes)


def run(graph, *inputs):
    return jax.jit(lambda *xs: evaluate(graph, Context(), xs))(*inputs)


def assert_equivalent(original, rewritten, tolerance=1e-5):
    """In values, and in the gradients of inputs and weights along a random direction."""
    assert [y.type for y in rewritten.outputs] == [y.type for y in original.outputs]
    inputs = [normal(*x.shape) for x in original.inputs]
    weights = {n.op.name: normal(*n.op.type.shape) for n in original.nodes if isinstance(n.op, core.Weight)}
    directions = [normal(*y.shape) for y in original.outputs]

    def values_and_gradients(graph):
        def both(inputs, weights):
            values, pull_back = jax.vjp(lambda xs, ws: evaluate(graph, Context(), xs, ws), inputs, weights)
            return values, pull_back(directions)

        return jax.tree.leaves(jax.jit(both)(inputs, weights))

    for got, want in zip(values_and_gradients(rewritten), values_and_gradients(original), strict=True):
        assert np.isfinite(want).all()
        assert_close(got, want, tolerance)


def checked(rules, *outputs, tolerance=1e-5, target=CPU):
    """The graph after one rewrite or a list of them, which must not change what it computes."""
    original = rewritten = graph_of(*outputs)
    for rule in rules if isinstance(rules, list) else [rules]:
        rewritten = apply_rewrite(rewritten, rule, target)
    assert_equivalent(original, rewritten, tolerance)
    return rewritten


def meanings(graph):
    return [node.op.meaning for node in graph.nodes if isinstance(node.op, core.Composite)]


def sizes(draw, rank, low, high):
    return tuple(draw(st.integers(low, high)) for _ in range(rank))


def paddings(draw, rank, low=0):
    return tuple(sizes(draw, 2, low, 2) for _ in range(rank))
