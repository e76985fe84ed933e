"""ONNX's values other than tensors. They exist during expansion only: the core graph has just tensors."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from onnx2jax.core.dtypes import STRING, DType
from onnx2jax.core.graph import TensorType, Value

Kind: TypeAlias = Literal["tensor", "sequence", "optional", "map"]

# The type of a value that carries one Python object from a host op to another, or to the caller.
OBJECT = TensorType(STRING, ())


@dataclass(frozen=True, eq=False)
class TensorList:
    """An ONNX sequence of tensors, whose length is known during expansion.

    `stacked` is the items as one tensor, if that is at hand.
    """

    items: tuple[Value, ...]
    dtype: DType
    stacked: Value | None = None


@dataclass(frozen=True, eq=False)
class Tail(TensorList):
    """The items that one iteration of a compiled loop appends to the sequence `of`.

    The only operation that accepts it is appending more.
    """

    of: TensorList | None = None


@dataclass(frozen=True, eq=False)
class Maybe:
    """An ONNX optional. Whether it is empty is known during expansion."""

    item: "Item | None"
    dtype: DType


@dataclass(frozen=True, eq=False)
class Boxed:
    """A map, or a sequence of maps: a dict or a list of dicts in a value of type OBJECT.

    `dtype` is that of the maps' values.
    """

    value: Value
    kind: Kind
    dtype: DType


Item: TypeAlias = Value | TensorList | Maybe | Boxed


def tensors_in(item: Item | None) -> tuple[Value, ...]:
    match item:
        case TensorList():
            return item.items
        case Maybe():
            return tensors_in(item.item)
        case Boxed():
            return (item.value,)
    return () if item is None else (item,)
