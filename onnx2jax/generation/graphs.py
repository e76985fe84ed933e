"""The two graphs of a decoder, for one row: a prompt's, and a step's. Each is the file's own graph, padded.

The prompt's graph tells how each state's shape depends on the number of tokens. It may grow with them, stop
at a window, or not change. The step's graph takes states of those shapes, and checks that they go on so.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import NamedTuple

from onnx2jax import core
from onnx2jax.core import Dim, DynamicShapeError, InputError, ShapeError, Size, TensorType, Undecided
from onnx2jax.generation.cache import DecoderCache
from onnx2jax.generation.calls import Call, DecoderSetup, expand_call
from onnx2jax.generation.conventions import batch_axis
from onnx2jax.padding import Bounds
from onnx2jax.runtime.bounded.program import BoundedProgram
from onnx2jax.runtime.inputs import Slot, Tensor

_COUNT = "tokens"  # a prompt's length, or how many tokens came before a step
_TYPICAL_COUNT = 16


class RowProgram(NamedTuple):
    """The bounded program of a prompt or a step, and the call that it was made from."""

    bounded: BoundedProgram
    call: Call

    def inputs(
        self, keys: Mapping[Slot, Tensor], tokens: Tensor, row: DecoderCache
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The program's tensors and sizes, from one row of a cache."""
        arrays: dict[Slot, Tensor] = {(name, 0): x for name, x in row.others.items()}
        arrays |= keys
        arrays |= {(name, 1): x for name, x in row.states.items()}
        pairs = zip(self.call.model.slots.values(), self.bounded.graph.inputs, strict=False)
        tensors = [arrays.get(slot, tokens).reshape(core.static(stored.shape)) for slot, stored in pairs]
        return tensors, [row.lengths, *(row.sizes[name] for name in self.bounded.symbols[1:])]


class DecoderGraphs:
    """Makes a decoder's bounded programs on first use. Their first size is the count of tokens."""

    def __init__(self, setup: DecoderSetup) -> None:
        self.setup, self.token = setup, setup.token
        self._count = core.symbol(_COUNT, 1, setup.max_length)
        self._hints = {**dict(setup.bounds), _COUNT: min(_TYPICAL_COUNT, setup.max_length - 1)}
        self._tokens = setup.program.accepted[setup.conventions.tokens]
        self._prompts: dict[int, RowProgram] = {}
        # False for a file that takes one token at a time.
        self.takes_prompts = self._tokens.shape is None or self._tokens.shape[1] != 1

    def prompt(self, bound: int) -> RowProgram:
        if bound not in self._prompts:
            call = self._one_token if bound == 1 else self._first[1]
            self._prompts.setdefault(bound, self._bounded(call, bound))
        return self._prompts[bound]

    @cached_property
    def step(self) -> RowProgram:
        """A step's program. States that it does not write, such as an encoder's keys, stay as they are."""
        past = core.symbol(_COUNT, 1, self.setup.max_length - 1)
        with _explained():
            call = expand_call(self.setup, past, 1, self._after(past), self._after(past + 1), self._hints)
        return self._bounded(call, self.setup.max_length - 1)

    @cached_property
    def buffers(self) -> dict[str, tuple[int, ...]]:
        """The shape at which each state is stored."""
        bounds = Bounds({**dict(self.setup.bounds), _COUNT: self.setup.max_length}, {})
        return {name: bounds.stored(x.shape) for name, x in self._states.items()}

    def _bounded(self, call: Call, bound: int) -> RowProgram:
        guarded, given = call.model.guarded, {_COUNT: bound, **dict(self.setup.bounds)}
        bounds = Bounds(guarded.named_bounds(self.setup.program.options.bounds) | given, guarded.definitions)
        states = (*call.read.items(), *zip(call.written, guarded.graph.outputs[1:], strict=True))
        buffers = {x: self.buffers[name] for name, x in states}
        bounded = BoundedProgram(guarded.graph, list(given), guarded.conditions, bounds, buffers=buffers)
        with _explained():
            _ = bounded.graph
        return RowProgram(bounded, call)

    @cached_property
    def _one_token(self) -> Call:
        """The call on a prompt of one token, which a file may treat in its own way."""
        with _explained():
            return expand_call(self.setup, 0, 1, self._first[0], self._after(1), self._hints)

    @cached_property
    def _first(self) -> tuple[Mapping[str, TensorType], Call]:
        """The states before any token, and the call on a prompt.

        They begin as small as the operators allow. Most open axes are empty, but a head or a window has a
        size, which the guards of a call on symbols tell.
        """
        states, least = self._open_states()

        def attempt() -> tuple[Mapping[str, TensorType], Call]:
            first, new = _substituted(states, least), self._count if self.takes_prompts else 1
            return first, expand_call(self.setup, 0, new, first, None, self._hints)

        with _explained():
            try:
                return attempt()
            except ShapeError:
                guards = expand_call(self.setup, 0, 1, states, None, self._hints | least).model.guarded.guards
            for margin in guards:
                for name in margin.symbols & least.keys():
                    if isinstance(size := core.symbol(name) - margin, int):
                        least[name] = max(least[name], size)
            return attempt()

    def _open_states(self) -> tuple[dict[str, TensorType], dict[str, int]]:
        """The states with a symbol for each open size, and each symbol's least value: 0, or 1 for a batch."""
        states, least = {}, {}
        for x in (self.setup.program.accepted[name] for name, _ in self.setup.conventions.states):
            if x.shape is None or x.dtype is None:
                raise InputError(
                    f'input "{x.name}" is a part of the cache, but has no shape. '
                    "Give one with load(..., input_shapes=...)"
                )
            shape: list[Size] = []
            for axis, size in enumerate(x.shape):
                is_batch, name = axis == batch_axis(x, self._tokens), f"{x.name}[{axis}]"
                least[name] = int(is_batch)
                shape.append(size if isinstance(size, int) else core.symbol(name))
            states[x.name] = TensorType(x.dtype, tuple(shape))
        return states, least

    @cached_property
    def _states(self) -> dict[str, TensorType]:
        """The states' types after a count of tokens. A size that a prompt leaves open is that count."""
        first, call = self._first

        def size(before: Size, after: Size) -> Size:
            if isinstance(after, Dim):
                return after if after.symbols <= self._hints.keys() else self._count
            return self._count if (before, after) == (0, 1) and not self.takes_prompts else after

        def type_of(name: str, y: core.Value) -> TensorType:
            before = first[name].shape if name in first else (1, 0, *y.shape[2:])
            if len(before) != y.rank or (name in first and first[name].dtype != y.dtype):
                raise ShapeError(f'input "{name}" is {first[name]}, so its next value cannot be {y}')
            return TensorType(y.dtype, tuple(map(size, before, y.shape)))

        return {name: type_of(name, y) for name, y in call.written.items()}

    def _after(self, count: Size) -> dict[str, TensorType]:
        others = {name: core.symbol(name, 1) for name, _ in self.setup.bounds}
        return _substituted(self._states, {**others, _COUNT: count})


def _substituted(types: Mapping[str, TensorType], sizes: Mapping[str, Size]) -> dict[str, TensorType]:
    return {
        name: TensorType(x.dtype, tuple(core.substitute(size, sizes) for size in x.shape))
        for name, x in types.items()
    }


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except Undecided as error:
        raise DynamicShapeError(
            f"the decoder cannot be compiled for a cache of any length: {error}. "
            "Call the model directly in a loop, or fix what decides that size with load(..., constants=...)"
        ) from None
