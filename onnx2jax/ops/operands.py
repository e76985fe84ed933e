"""Checks and adjustments of inputs that several families of operators share."""

from onnx2jax import core
from onnx2jax.core import InvalidModelError, ShapeError, Size, Value, dtypes


def check_together(**inputs: Value | None) -> None:
    if len({x is None for x in inputs.values()}) > 1:
        raise InvalidModelError(f"{' and '.join(inputs)} must be given together")


def scalar(name: str, x: Value) -> Value:
    """A tensor of one element as a scalar. Exporters often give a vector where a scalar is specified."""
    if core.differ(x.size, 1):
        raise ShapeError(f"{name} is {x}, but must be one number")
    return core.reshape(x, ())


def zero(dtype: dtypes.DType) -> Value:
    return core.constant("" if dtype == dtypes.STRING else 0, dtype)


def fit_axis(x: Value, axis: int, size: Size, filling: float = 0) -> Value:
    """`x` cut or padded at the end of `axis`, to `size`."""
    return core.pad_axis(x, axis, 0, size - x.shape[axis], filling)
