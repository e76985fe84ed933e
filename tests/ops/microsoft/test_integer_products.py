import numpy as np
import pytest

from tests.models import check, f32, integers, normal


def operands(shape, b_shape=(9, 4)):
    """Seven-bit weights, since ONNX Runtime's AVX2 kernel saturates on larger ones."""
    return {
        "sa": f32(0.02), "za": np.uint8(120), "b": integers(-64, 64, *b_shape, dtype=np.int8),
        "sb": f32(integers(10, 30, *shape) / 1000), "zb": integers(-5, 5, *shape, dtype=np.int8),
        "bias": normal(4), "c": integers(-900, 900, 4, dtype=np.int32), "sy": f32(0.11), "zy": np.uint8(99),
    }  # fmt: skip


@pytest.mark.parametrize("shape", [(), (4,)])
def test_products_with_float_results(shape):
    a = {"a": integers(0, 256, 2, 3, 9, dtype=np.uint8)}
    check("y = com.microsoft.MatMulIntegerToFloat(a, b, sa, sb, za, zb, bias)", a, operands(shape))
    check("y = com.microsoft.MatMulIntegerToFloat(a, b, sa, sb)", a, operands(shape))
    check("y = com.microsoft.DynamicQuantizeMatMul(a, b, sb, zb, bias)", {"a": normal(3, 9)}, operands(shape))


@pytest.mark.parametrize(("a_shape", "b_shape"), [((4,), ()), ((4, 1), (4,)), ((1, 4), (4, 1))])
def test_either_scale_may_be_of_the_rows_or_of_the_columns(a_shape, b_shape):
    constants = operands(b_shape) | {"sa": normal(*a_shape)}
    a = {"a": integers(0, 256, 4, 9, dtype=np.uint8)}
    check("y = com.microsoft.MatMulIntegerToFloat(a, b, sa, sb)", a, constants)


@pytest.mark.parametrize("rest", ["", ", c", ", c, sy, zy"])
@pytest.mark.parametrize(("flip", "shape"), [(0, ()), (1, (4,))])
def test_gemm(rest, flip, shape):
    body = f"y = com.microsoft.QGemm<alpha=0.7, transA={flip}, transB={flip}>(a, sa, za, b, sb, zb{rest})"
    a = integers(0, 256, *((9, 3) if flip else (3, 9)), dtype=np.uint8)
    check(body, {"a": a}, operands(shape, (4, 9) if flip else (9, 4)))


def test_16_bit_product():
    a, b = (integers(-9000, 9000, *shape, dtype=np.int16) for shape in [(3, 9), (9, 4)])
    check("y = com.microsoft.MatMulInteger16(a, b)", {"a": a}, {"b": b})
