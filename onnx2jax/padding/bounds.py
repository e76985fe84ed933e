"""The least and the greatest value of each size, from the bounds of its symbols."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from math import prod
from typing import cast

import numpy as np

from onnx2jax import core
from onnx2jax.core import Dim, DynamicShapeError, Shape, Size, Undecided
from onnx2jax.core.dim import interpret
from onnx2jax.core.dtypes import Array
from onnx2jax.padding.symbols import Definitions, KnownSizes, symbols_of

TYPICAL = 256  # stands in for a size that nothing limits, where any guess will do
_MAX_ELEMENTS = 2**31
_MAX_GRID = 2**18  # the most combinations of symbols' values that are tried one by one
# A size that is computed from others may dip as they grow, as a remainder does. So its bound is the greatest
# of this many samples, taken at their bounds and just below.
_SAMPLES = 32

_ON_ARRAYS: Mapping[str, Callable[[Array, Array], Array]] = {
    "//": lambda a, b: a // np.where(b == 0, 1, b),
    "min": np.minimum,
    "max": np.maximum,
    "broadcast": lambda a, b: np.where(a == 1, b, a),
}
_ON_RANGES: Mapping[str, Callable[[int, int], int]] = {  # these ints may be Dims, whose symbols have limits
    "//": lambda a, b: a if b == 0 else a // b,
    "min": lambda a, b: cast(int, core.min_size(a, b)),
    "max": lambda a, b: cast(int, core.max_size(a, b)),
    "broadcast": lambda a, b: cast(int, core.symbol(f"({a}|{b})", 0, core.bounds(core.max_size(a, b))[1])),
}


class Bounds:
    """The upper bound of each symbol, and from those the range of any size.

    `given` has the bounds of the inputs' symbols, and may have others. The rest follow from `definitions`.
    With a `default`, a symbol that has no bound gets that one.
    """

    def __init__(
        self, given: Mapping[str, int], definitions: Definitions, default: int | None = None
    ) -> None:
        self.definitions, self._default = definitions, default
        self._bounds = dict(given)
        self._ranges: dict[Dim, tuple[int, int]] = {}
        self._samples = [
            KnownSizes({name: max(bound - less, 1) for name, bound in given.items()}, definitions)
            for less in range(_SAMPLES)
        ]

    def stored(self, shape: Shape) -> tuple[int, ...]:
        """The static shape at which a tensor of this symbolic shape is stored: each size at its bound."""
        stored = tuple(max(self.range(size)[1], 0) for size in shape)
        if prod(stored) >= _MAX_ELEMENTS and (names := sorted(symbols_of(shape) & self.definitions.keys())):
            raise DynamicShapeError(
                f"a tensor of shape {list(shape)} would be stored as {list(stored)}, which is too large. "
                f'Give smaller bounds, as in load(..., bounds={{"{names[0]}": ...}})'
            )
        return stored

    def varies(self, size: Size) -> bool:
        low, high = self.range(size)
        return low != high

    def same(self, a: Size, b: Size) -> bool:
        return a == b or self.range(a - b) == (0, 0)

    def range(self, size: Size) -> tuple[int, int]:
        if not isinstance(size, Dim):
            return size, size
        if size not in self._ranges:
            self._ranges[size] = self._range(size)
        return self._ranges[size]

    def _range(self, size: Dim) -> tuple[int, int]:
        """The least and the greatest value of `size`.

        They are found exactly, by trying all values of its symbols. If those are too many, interval
        arithmetic estimates them.
        """
        names = sorted(size.symbols)

        def least(name: str, low: float) -> int:
            is_bound = name in self.definitions and self.definitions[name].value is None
            return self.of(name) if is_bound else min(int(low), self.of(name))

        def axis(name: str, low: float) -> Array:
            return np.arange(least(name, low), self.of(name) + 1).reshape(-1, *[1] * names.index(name))

        def ranged(name: str, low: float) -> int:
            low, high = least(name, low), self.of(name)
            return high if low == high else cast(int, core.symbol(name, low, high))

        if prod(self.of(name) + 1 for name in names) <= _MAX_GRID:
            values = interpret(size, np.asarray, axis, _ON_ARRAYS)
            return int(values.min()), int(values.max())
        low, high = core.bounds(interpret(size, int, ranged, _ON_RANGES))
        return int(max(low, -(2**62))), int(min(high, 2**62))

    def of(self, name: str) -> int:
        """The bound of one symbol."""
        if name not in self._bounds:
            self._bounds[name] = self._derived(name)
        return self._bounds[name]

    def _derived(self, name: str) -> int:
        definition = self.definitions[name]
        with suppress(Undecided):
            return max(0, *(sizes[name] for sizes in self._samples))
        found, errors = [], []
        for limit in definition.limits:
            try:
                found.append(max(self.range(limit)[1], 0))
            except DynamicShapeError as error:
                errors.append(error)
        if found or self._default is not None:
            return min(found, default=self._default or 0)
        raise (errors or [_unbounded(name, definition.origin)])[0]


def _unbounded(name: str, origin: str) -> DynamicShapeError:
    return DynamicShapeError(
        f'node "{origin}": the size "{name}" depends on data, and nothing in the model limits it. '
        f'Give it a bound with load(..., bounds={{"{name}": ...}})'
    )
