"""Softmax and its kin."""

from collections.abc import Callable

from onnx2jax import core
from onnx2jax.core import Value
from onnx2jax.ops.registry import operator


@operator("Softmax", since=13)
def softmax(x: Value, *, axis: int = -1) -> Value:
    return core.softmax(x, axis)


@operator("LogSoftmax", since=13)
def log_softmax(x: Value, *, axis: int = -1) -> Value:
    return core.softmax(x, axis, log=True)


@operator("Hardmax", since=13)
def hardmax(x: Value, *, axis: int = -1) -> Value:
    size = x.shape[core.normalize_axis(axis, x.rank)]
    return x if size == 0 else core.one_hot(core.argmax(x, axis), size, axis, x.dtype)


def _register_flattening(name: str, along_last_axis: Callable[[Value], Value]) -> None:
    @operator(name, since=1)
    def flattening(x: Value, *, axis: int = 1) -> Value:
        """Before opset 13, all axes from `axis` on count as one."""
        axis = core.normalize_axis(axis, x.rank)
        rows = core.reshape(x, (*x.shape[:axis], core.product(x.shape[axis:])))
        return core.reshape(along_last_axis(rows), x.shape)


_register_flattening("Softmax", softmax)
_register_flattening("LogSoftmax", log_softmax)
_register_flattening("Hardmax", hardmax)
