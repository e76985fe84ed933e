"""The kernel that copies, and the rule that gives kernels all that is left of a graph."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from onnx2jax import core
from onnx2jax.core.kernels.formulas import TYPES
from onnx2jax.core.kernels.ops import Copy
from onnx2jax.lowering import Context, evaluate
from onnx2jax.rewrite.phases import rewrite
from onnx2jax.rewrite.target import CPU
from tests.kernels.harness import WIDTHS, agree, kinds, on_each, with_kernels
from tests.kernels.test_products import pick
from tests.rewrite.graphs import graph_of, tensor, weight


def product():
    """A kernel, without which a graph gets no copies."""
    return tensor(8, 32) @ weight("w", 32, 32)


def moved(rng, shape, dtype):
    """A tensor of this shape, which may be a move of another."""
    perm = rng.permutation(len(shape)).tolist()
    return pick(
        rng,
        lambda: tensor(*shape, dtype=dtype),
        lambda: core.transpose(tensor(*(shape[i] for i in np.argsort(perm)), dtype=dtype), perm),
        lambda: tensor(*shape[:-1], 2 * shape[-1] + 1, dtype=dtype)[..., 1::2],
        lambda: tensor(shape[0] + 2, *shape[1:], dtype=dtype)[1:-1],
        lambda: core.broadcast_to(tensor(*(pick(rng, 1, n) for n in shape), dtype=dtype), shape),
    )()


def some_shape(rng):
    return [pick(rng, 1, 2, 5) for _ in range(pick(rng, 0, 1, 2))] + [pick(rng, 1, 3, 8, 19, 64)]


@on_each(WIDTHS)
@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_joins_pads_and_moves(processor, dtype, rng):
    shape = some_shape(rng)
    axis = int(rng.integers(len(shape)))
    parts = [moved(rng, core.replaced(shape, axis, pick(rng, 1, 2, 17)), dtype) for _ in range(3)]
    inner = moved(rng, some_shape(rng), dtype)
    pads = [(pick(rng, 0, 1, 9), pick(rng, 0, 2)) for _ in inner.shape]
    padded = core.apply(core.Pad(tuple(pads)), inner, tensor(dtype=dtype))
    outputs = core.concat([*parts, parts[0]], axis), padded, moved(rng, some_shape(rng), dtype)
    fast = agree(processor, product(), *outputs, kind="Copy", mapped=True)
    assert not fast.nodes_of(core.Concat, core.Pad, core.Slice, core.Broadcast)


@on_each(WIDTHS)
def test_transposes_in_squares(processor, rng):
    shape = pick(rng, 1, 3), pick(rng, 16, 17, 49, 530), pick(rng, 16, 31, 100)
    x = core.transpose(tensor(*shape, dtype=pick(rng, *TYPES)), (0, 2, 1))
    fast = agree(processor, product(), core.concat([x, x], pick(rng, 0, 1, 2)), mapped=True)
    assert any(piece.is_turned for copy in fast.nodes_of(Copy) for piece in copy.op.pieces)


@on_each(WIDTHS)
def test_a_copy_keeps_every_bit(processor, rng):
    bits = rng.integers(0, 2**32, (40, 21), np.uint32)
    bits[:, :3] = 0x7F800001, 1, 0x80000000  # a signalling NaN, the least number, and -0
    x = tensor(40, 21)
    fast = with_kernels(
        graph_of(core.concat([x, x], 1), core.transpose(x, (1, 0)), core.softmax(x, 1)), processor
    )
    joined, turned, _ = jax.jit(lambda x: evaluate(fast, Context(), [x]))(bits.view(np.float32))
    assert kinds(fast).count("Copy") == 2
    np.testing.assert_array_equal(np.asarray(joined).view(np.uint32), np.hstack([bits, bits]))
    np.testing.assert_array_equal(np.asarray(turned).view(np.uint32), bits.T)


@on_each(WIDTHS)
def test_cores_share_a_long_row(processor):
    fast = agree(processor, product(), core.concat([tensor(1, 768), tensor(196, 768)], 0), mapped=True)
    (copy,) = fast.nodes_of(Copy)
    assert [piece.rows > 1 for piece in copy.op.pieces] == [False, True]


def classifier():
    image = core.transpose(tensor(1, 3, 40, 40), (0, 2, 3, 1))
    features = core.conv(image, weight("k", 3, 3, 3, 32), (1, 1), (1, 1), [(1, 1)] * 2)
    return core.softmax(core.reduce_mean(features, (1, 2)) @ weight("w", 32, 200), 1)


@on_each(WIDTHS)
def test_a_classifier_leaves_xla_no_loop(processor):
    agree(processor, classifier(), mapped=True)
    fast = rewrite(graph_of(classifier()), replace(CPU, kernels=processor))
    assert sorted(kinds(fast)) == ["ColumnSums"] * 2 + ["Copy"] + ["Product"] * 2 + ["Rows"] * 2
    assert not fast.nodes_of(core.Pad, core.Reduce, core.Softmax, core.Binary)


@on_each(WIDTHS[:1])
@pytest.mark.parametrize(
    "last",
    [
        lambda y: core.unary("sin", y),
        lambda y: core.pad(y, [(0, 0), (-1, 2)]),
        lambda y: core.reduce_prod(y, 1),
        lambda y: core.broadcast_to(y, (999, 8, 64))[..., ::2],
    ],
    ids=["sine", "crop", "product", "many single elements"],
)
def test_xla_keeps_all_the_rest_if_it_must_keep_any(processor, last):
    y, notes = product(), {}
    fast = rewrite(graph_of(last(core.concat([y, y], 1))), replace(CPU, kernels=processor), notes=notes)
    assert kinds(fast) == ["Product"]
    assert [note.rewrite for note in notes["generated"]] == ["fuse_products"]


@on_each(WIDTHS[:1])
def test_a_graph_with_no_kernel_gets_no_copy(processor):
    x = tensor(8, 8)
    assert not kinds(rewrite(graph_of(core.concat([x, x], 1)), replace(CPU, kernels=processor)))
