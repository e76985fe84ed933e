"""The public description of a tensor."""

from dataclasses import dataclass

from onnx2jax import core
from onnx2jax.core import Item, Kind, Shape
from onnx2jax.core.dtypes import DType, dtype_name
from onnx2jax.core.text import plain
from onnx2jax.reader import Declared


@dataclass(frozen=True)
class TensorSpec:
    """`dtype` is the one that ONNX declares, and `shape` is None for an unknown rank.

    For a sequence, an optional or a map they describe the elements. `dtype` is None only where
    neither the operators nor the file tell it.
    """

    name: str
    dtype: DType | None
    shape: Shape | None
    kind: Kind = "tensor"

    def __str__(self) -> str:
        dtype = "?" if self.dtype is None else dtype_name(self.dtype)
        text = f"{dtype}[{'...' if self.shape is None else ', '.join(map(str, self.shape))}]"
        return plain(f"{self.name}: {text if self.kind == 'tensor' else f'{self.kind} of {text}'}")


def spec_of(name: str, item: Item | Declared) -> TensorSpec:
    match item:
        case Declared():
            return TensorSpec(name, item.dtype, None, item.kinds[0])
        case core.TensorList():
            shapes = {x.shape for x in item.items}
            return TensorSpec(name, item.dtype, shapes.pop() if len(shapes) == 1 else None, "sequence")
        case core.Maybe():
            shape = None if item.item is None else spec_of(name, item.item).shape
            return TensorSpec(name, item.dtype, shape, "optional")
        case core.Boxed():
            return TensorSpec(name, item.dtype, None, item.kind)
    return TensorSpec(name, item.dtype, item.shape)
