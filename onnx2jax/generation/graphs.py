"""A decoder's graphs for one row: a prompt's, a step's, and one for several tokens onto a cache.

Each is the file's own graph, padded.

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
NEW = "new tokens"  # how many go onto a cache at once
_TYPICAL_COUNT = 16


class Reading(NamedTuple):
    """What a call that reads several tokens does."""

    is_first: bool  # whether no token came before them
    all_logits: bool  # whether it gives each one's logits, or only the last one's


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
        self._readers: dict[tuple[Reading, int], RowProgram] = {}
        self._calls: dict[Reading, Call | None] = {}
        # False for a file that takes one token at a time.
        self.takes_prompts = self._tokens.shape is None or self._tokens.shape[1] != 1

    def reader(self, reading: Reading, width: int) -> tuple[RowProgram | None, int]:
        """The program that reads the first of `width` tokens, and how many it takes. Steps read the rest."""
        call = self._whole_call(reading) if width > 1 and self.takes_prompts else None
        if call is None and not reading.is_first:
            return None, 0
        key = (reading, width) if call else (Reading(is_first=True, all_logits=False), 1)
        if key not in self._readers:
            sizes = {_COUNT: key[1]} if reading.is_first else {_COUNT: self.setup.max_length - 1, NEW: width}
            self._readers.setdefault(key, self._bounded(call or self._one_token, sizes))
        return self._readers[key], key[1]

    def _whole_call(self, reading: Reading) -> Call | None:
        """The call that reads all tokens at once, or None if the file cannot."""
        if reading.is_first and not reading.all_logits:
            return self._first[1]
        if reading not in self._calls:
            call: Call | None
            if reading.is_first:
                types, count = self._first[0], self._count
                with _explained():
                    call = expand_call(self.setup, 0, count, types, None, self._hints, all_logits=True)
            else:
                call = self._onto_cache(all_logits=reading.all_logits)
            lacks_logits = call and reading.all_logits and call.model.outputs[0].rank == 1
            self._calls.setdefault(reading, None if lacks_logits else call)
        return self._calls[reading]

    def _onto_cache(self, *, all_logits: bool) -> Call | None:
        """The call on several tokens after others, unless the file seems to be made for one at a time.

        Exporters trace a merged decoder's later branch on one token, which may leave out its causal mask. And
        a file may take several tokens for a prompt, and so ignore a part of its cache.
        """
        if "use_cache" in dict(self.setup.conventions.made).values():
            return None
        past, new = (core.symbol(name, 1, self.setup.max_length - 1) for name in (_COUNT, NEW))
        types, hints = (self._after(past), self._after(past + new)), self._hints | {NEW: 2}
        try:
            call = expand_call(self.setup, past, new, *types, hints, all_logits=all_logits)
        except (ShapeError, Undecided):
            return None
        return call if _states_in_use(call) >= _states_in_use(self.step.call) else None

    @cached_property
    def step(self) -> RowProgram:
        """A step's program. States that it does not write, such as an encoder's keys, stay as they are."""
        past = core.symbol(_COUNT, 1, self.setup.max_length - 1)
        with _explained():
            call = expand_call(self.setup, past, 1, self._after(past), self._after(past + 1), self._hints)
        return self._bounded(call, {_COUNT: self.setup.max_length - 1})

    @cached_property
    def buffers(self) -> dict[str, tuple[int, ...]]:
        """The shape at which each state is stored."""
        bounds = Bounds({**dict(self.setup.bounds), _COUNT: self.setup.max_length}, {})
        return {name: bounds.stored(x.shape) for name, x in self._states.items()}

    def _bounded(self, call: Call, sizes: Mapping[str, int]) -> RowProgram:
        guarded, given = call.model.guarded, {**sizes, **dict(self.setup.bounds)}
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


def _states_in_use(call: Call) -> set[str]:
    nodes = set(core.ancestors(call.model.outputs[:1]))
    return {name for name, x in call.read.items() if x.node in nodes}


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
