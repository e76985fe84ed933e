"""Optionals. Whether one is empty is known during expansion, like a shape."""

from onnx2jax import core
from onnx2jax.core import Item, Maybe, ShapeError, TensorList, Value
from onnx2jax.core.dtypes import FLOAT32, DType
from onnx2jax.ops.registry import operator


@operator("Optional", since=15)
def optional(item: Value | TensorList | None = None, *, type: DType | None = None) -> Maybe:
    """The attribute `type` arrives as just its element type, to which the reader has reduced it."""
    return Maybe(item, item.dtype if item is not None else FLOAT32 if type is None else type)


@operator("OptionalHasElement", since=15)
def optional_has_element(item: Item | None = None) -> Value:
    return core.constant((item.item if isinstance(item, Maybe) else item) is not None)


@operator("OptionalGetElement", since=15)
def optional_get_element(item: Item) -> Item:
    if not isinstance(item, Maybe):
        return item
    if item.item is None:
        raise ShapeError("the optional is empty")
    return item.item
