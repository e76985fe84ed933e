from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnx2jax import core
from onnx2jax.core.dtypes import FLOAT32, INT8, INT32, UINT8
from onnx2jax.rewrite.common.integer_products import integer_products
from onnx2jax.rewrite.cpu.byte_products import byte_products
from onnx2jax.rewrite.cpu.few_rows import few_rows, product_choice
from onnx2jax.rewrite.rules import apply_rewrite
from onnx2jax.rewrite.target import CPU
from tests.rewrite.graphs import checked, count, few_examples, graph_of, run, tensor, weight


def operand_types(graph):
    return {node.inputs[0].dtype for node in graph.nodes if isinstance(node.op, core.Dot | core.Conv)}


@pytest.mark.parametrize(("rule", "computed_in"), [(byte_products, INT8), (integer_products, FLOAT32)])
@few_examples
@given(
    types=st.tuples(*[st.sampled_from([INT8, UINT8])] * 2),
    zeros=st.tuples(st.sampled_from([None, (), (3, 1)]), st.sampled_from([None, (), (20,)])),
    length=st.sampled_from([2, 300, 4099]),
    extreme=st.booleans(),
)
def test_integer_products_are_exact(rule, computed_in, types, zeros, length, extreme):
    rng, arrays, operands, centred = np.random.default_rng(0), [], [], []

    def given_as(shape, dtype, end):
        low, high = core.dtypes.finite_range(dtype)
        arrays.append(
            np.full(shape, (low, high)[end], dtype) if extreme else rng.integers(low, high + 1, shape, dtype)
        )
        return core.convert(tensor(*shape, dtype=dtype), INT32), arrays[-1].astype(np.int64)

    for shape, dtype, zero in zip([(3, length), (length, 20)], types, zeros, strict=True):
        value, array = given_as(shape, dtype, 1)
        if zero is not None:
            offset, offset_array = given_as(zero, dtype, 0)
            value, array = value - offset, array - offset_array
        operands.append(value)
        centred.append(array)
    rewritten = apply_rewrite(graph_of(operands[0] @ operands[1]), rule, CPU)
    assert operand_types(rewritten) == {computed_in}
    np.testing.assert_array_equal(run(rewritten, *arrays)[0], centred[0] @ centred[1])


@pytest.mark.parametrize("rule", [byte_products, integer_products])
def test_integers_of_unknown_size_stay_integers(rule):
    graph = graph_of(tensor(2, 3, dtype=INT32) @ tensor(3, 2, dtype=INT32))
    assert operand_types(apply_rewrite(graph, rule, CPU)) == {INT32}


TARGET = replace(CPU, lanes=16, cores=2)


def only_product(y, form):
    rewritten = checked(few_rows, y, target=replace(TARGET, tuner=lambda choice: form))
    (product,) = (node for node in rewritten.nodes if isinstance(node.op, core.Dot))
    return product, rewritten


@pytest.mark.parametrize(
    ("form", "side", "shape"),
    [("weight_left", 0, (512, 1024)), ("weight_right", 1, (1024, 512)), ("weight_turned", 1, (512, 1024))],
)
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("stack", [(), (2,)])
def test_a_weight_goes_on_either_side(form, side, shape, axis, stack):
    w, batch = weight("w", *stack, *((1024, 512) if axis == 0 else (512, 1024))), [0] * len(stack)
    y = core.dot(tensor(2, 2, 3, 1024), w, ([3], [len(stack) + axis]), (batch, batch))
    assert only_product(y, form)[0].inputs[side].shape == (*stack, *shape)


@pytest.mark.parametrize(
    ("rows", "shape", "with_avx2", "with_avx512"),
    [
        (1, (256, 128), "whole", "whole"),
        (1, (768, 3072), "halves", "halves"),
        (1, (769, 3073), "whole", "whole"),
        (16, (128, 512), "weight_left", "weight_right"),
        (16, (3072, 768), "weight_left", "weight_left"),
        (49, (2048, 512), "weight_turned", "weight_right"),
        (196, (96, 576), "weight_right", "weight_right"),
        (197, (768, 3072), "weight_turned", "weight_right"),
    ],
)
def test_the_choice_follows_the_shapes(rows, shape, with_avx2, with_avx512):
    product = core.Dot(((1,), (0,))), tensor(rows, shape[0]), weight("w", *shape)
    picks = [product_choice(replace(TARGET, lanes=lanes), *product).cheapest for lanes in (8, 16)]
    assert picks == [with_avx2, with_avx512]


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("axis", [0, 1])
def test_one_row_reads_the_halves_of_a_weight_in_place(axis, transposed):
    w = weight("w", 128, 131)
    w = core.transpose(w, (1, 0)) if transposed else w
    product, rewritten = only_product(core.dot(tensor(1, 1, w.shape[axis]), w, ([2], [axis])), "halves")
    assert product.op.batch[0] and count(rewritten, core.Transpose) == 0


@pytest.mark.parametrize("zero", [0, 3])
def test_a_known_zero_point_of_0_needs_no_row_sums(zero):
    rng = np.random.default_rng(0)
    a, b = rng.integers(0, 256, (3, 5), np.uint8), rng.integers(-128, 128, (5, 2000), np.int8)
    x, w = (core.convert(tensor(*array.shape, dtype=array.dtype), INT32) for array in (a, b))
    zeros = core.convert(core.constant(np.full((1, 2000), zero, np.int8)), INT32)
    rewritten = apply_rewrite(graph_of((x - 7) @ (w - zeros)), byte_products, CPU)
    assert count(rewritten, core.Pad) == bool(zero)
    np.testing.assert_array_equal(run(rewritten, a, b)[0], (a.astype(int) - 7) @ (b.astype(int) - zero))


def test_one_row_reads_a_large_weight_along_its_rows():
    product, _ = only_product(core.dot(tensor(1, 1024), weight("w", 1024, 512), ([1], [0])), "halves")
    assert product.inputs[0].shape == (2, 256, 1024)
