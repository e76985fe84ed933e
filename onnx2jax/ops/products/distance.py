"""Distances between the rows of two matrices."""

from onnx2jax import core
from onnx2jax.core import Value
from onnx2jax.ops.reductions.reduce import guarded_sqrt
from onnx2jax.ops.registry import MICROSOFT, operator


def squared_distances(a: Value, b: Value) -> Value:
    """The squared distance from each row of `a` to each row of `b`, summed a feature at a time.

    In a matrix product, the distance of near rows would cancel to noise.
    """

    def add_feature(total: Value, of_a: Value, of_b: Value) -> list[Value]:
        return [total + core.integer_pow(of_a[:, None] - of_b, 2)]

    zeros = core.full((a.shape[0], b.shape[0]), 0, a.dtype)
    features = [core.transpose(x, (1, 0)) for x in (a, b)]
    # A gradient would otherwise keep the differences of every pair of rows in every feature.
    return core.scan(add_feature, [zeros], features, b.shape[1], recompute=True)[0]


@operator("CDist", domain=MICROSOFT)
def cdist(a: Value, b: Value, *, metric: str = "sqeuclidean") -> Value:
    core.check_choice("metric", metric, ("sqeuclidean", "euclidean"))
    core.check_kind("CDist", a.type, "f")
    dtype = core.common_dtype("CDist", a.type, b.type)
    core.check_rank("A", a, 2)
    core.check_rank("B", b, 2)
    core.check_shape("B", b, (b.shape[0], a.shape[1]))
    squares = squared_distances(core.widen(a), core.widen(b))
    return core.convert(guarded_sqrt(squares) if metric == "euclidean" else squares, dtype)
