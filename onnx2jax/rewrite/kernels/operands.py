"""Collects the operands of a kernel while it is being built."""

from collections.abc import Callable, Sequence

from onnx2jax import core
from onnx2jax.core import Value
from onnx2jax.core.dtypes import FLOAT32, INT32, DType
from onnx2jax.core.kernels.ops import Kernel, Panels, Processor, ToPanels
from onnx2jax.core.kernels.views import View
from onnx2jax.rewrite.kernels.strides import readings

MAX_OPERANDS = 120  # with the results, they must fit in the handler's table


def panel_width(processor: Processor, columns: int) -> int:
    """The width of a weight's panels that wastes the least. A narrow one needs more loads."""
    slowdown = {4: 1, 3: 1.01, 2: 1.04, 1: 1.3} if processor.lanes == 16 else {2: 1, 3: 1.04, 1: 1.5}
    widths = {count * processor.lanes: factor for count, factor in slowdown.items()}
    return min(widths, key=lambda width: -(-columns // width) * width * widths[width])


def unwidened(x: Value, dtype: DType) -> Value:
    """The value of that type from which `x` has been widened, or else `x` itself.

    An operand may no longer be the conversion that it was, since another kernel may have taken that in.
    """
    widening = core.Convert(FLOAT32 if dtype.kind == "f" else INT32)
    return x.inputs[0] if x.op == widening and x.inputs[0].dtype == dtype else x


class Operands:
    def __init__(self, processor: Processor) -> None:
        self.processor, self._places = processor, dict[Value, int]()

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, place: int) -> Value:
        return list(self._places)[place]

    def add(self, x: Value) -> int:
        return self._places.setdefault(x, len(self._places))

    def view(
        self,
        x: Value,
        inner: Sequence[int],
        suits: Callable[[tuple[int, ...]], bool] = lambda steps: steps[-1] == 1,
    ) -> View:
        """Reads `x` as rows of the shape `inner`, from the earliest source whose steps suit the kernel."""
        for reading in readings(x):
            if (found := reading.with_inner(inner)) and (reading.source is x or suits(found[1])):
                return View(self.add(reading.source), x.dtype, reading.start, *found)
        raise AssertionError(f"{x} has no rows of {inner}")

    def panels(self, weight: Value, word: int = 1, width: int | None = None) -> Panels:
        """Adds a weight [group, *rows, column] as panels."""
        columns = int(weight.shape[-1])
        width = width or panel_width(self.processor, columns)
        return Panels(self.add(core.apply(ToPanels(width, word), weight)), weight.dtype, columns, width)

    def apply(self, kernel: Kernel) -> tuple[Value, ...]:
        return core.apply_many(kernel, *self._places)
