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


def check_lengths(name: str, lengths: Value, most: Size) -> Value:
    """The lengths, with a check that each is from 0 to `most`."""
    lengths = core.check_range(lengths, 0, most + 1, f"{name} holds {{}}, but must be from 0 to {most}")
    if lengths.data is not None or lengths.dtype != dtypes.INT64:
        return lengths
    return core.clip(lengths, 0, most)  # so that arithmetic on them provably fits in 32 bits
