import numpy as np

from tests.models import check, f32

EDGES = f32([-np.inf, -0.0, 0, 1, np.inf, np.nan])


def each(operators, a, b):
    check(" ".join(f"{op} = {op}(a, b)" for op in operators.split()), {"a": a, "b": b}, outputs=operators)


def test_comparisons():
    each("Equal Less Greater LessOrEqual GreaterOrEqual", EDGES[:, None], EDGES)


def test_logic():
    each("And Or Xor", np.array([[True], [False]]), np.array([True, False]))
    each("BitwiseAnd BitwiseOr BitwiseXor", np.array([[-5], [12]], np.int8), np.array([6, -1], np.int8))


def test_nan_and_infinities():
    body = "p = IsNaN(x) q = IsInf(x) r = IsInf<detect_negative=0>(x) n = Not(q) s = Where(n, x, z)"
    check(body, {"x": EDGES, "z": f32([[7], [8]])}, outputs="p q r s")


def test_shifts():
    body = 'p = BitShift<direction="LEFT">(x, n) q = BitShift<direction="RIGHT">(x, n)'
    check(body, {"x": np.array([[255], [3]], np.uint8), "n": np.array([0, 1, 7], np.uint8)}, outputs="p q")
