"""One call of the file, for one row, as a symbolic graph: its inputs made, and its outputs checked."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from onnx2jax import core
from onnx2jax.core import InputError, Item, Shape, ShapeError, Size, TensorType, Value
from onnx2jax.expand.bounded import BoundedExpansion
from onnx2jax.generation.conventions import Conventions
from onnx2jax.generation.feeds import made_input
from onnx2jax.generation.last_row import last_row
from onnx2jax.lowering.types import edge_dtype
from onnx2jax.runtime.bounded.program import BoundedModel, bounded_model, key_slots
from onnx2jax.runtime.program import Program


@dataclass(frozen=True)
class DecoderSetup:
    """All that a decoder's graphs depend on."""

    program: Program
    conventions: Conventions
    max_length: int  # of the cache
    token: TensorType  # of one, as it is passed: a scalar, or an embedding
    others: tuple[tuple[str, TensorType], ...]  # for one row, with a symbol for each axis that is padded
    bounds: tuple[tuple[str, int], ...]  # of those symbols
    x64: bool


class Call(NamedTuple):
    """A graph from the keys, tokens, other inputs and states `read`, to the logits and states `written`."""

    model: BoundedModel
    read: Mapping[str, Value]
    written: Mapping[str, Value]


def expand_call(
    setup: DecoderSetup,
    past: Size,
    new: Size,
    before: Mapping[str, TensorType],
    after: Mapping[str, TensorType] | None,
    hints: Mapping[str, int],
    *,
    all_logits: bool = False,
) -> Call:
    """Expands the file for `new` tokens after `past` others.

    `before` and `after` are the types that its states begin and end with. With no past they begin as zeros.
    The logits are the last token's, or with `all_logits` as many of the new tokens' as the file gives.
    """
    program, conventions = setup.program, setup.conventions
    expansion, keys, options = BoundedExpansion(program.operators, hints), key_slots(), program.options
    tokens = core.parameter(TensorType(setup.token.dtype, (1, new, *setup.token.shape)))
    items, others = program.items_for(setup.others)
    read = {} if past == 0 else {name: core.parameter(passed_type(x), name) for name, x in before.items()}
    past_states = {name: core.convert(x, before[name].dtype) for name, x in read.items()}
    items = {name: core.full(x.shape, 0, x.dtype) for name, x in before.items()} | items | past_states
    with expansion.guiding(*keys):
        fed = core.convert(tokens, program.accepted[conventions.tokens].dtype or core.dtypes.INT64)
        # A file without a cache starts anew on each step, and its only state is the tokens so far.
        fed = fed if conventions.states else core.concat([*past_states.values(), fed], 1)
        items[conventions.tokens], count = fed, fed.shape[1]
        for name, role in conventions.made:
            items[name] = made_input(
                program.accepted[name], role, past + new - count, count, all_logits=all_logits
            )
        results = expansion.run(program.graph, items)
        states = {name: _tensor(output, results[output]) for name, output in conventions.states}
        written = {
            name: y if after is None else _as_expected(name, y, after[name].shape)
            for name, y in (states or {conventions.tokens: fed}).items()
            if name not in read or not _is_left_out(y, past_states[name])
        }
        scores = options.output(conventions.logits, results[conventions.logits])
        logits = _last_logits(conventions.logits, scores)
        logits = _new_logits(_tensor(conventions.logits, scores), logits, new) if all_logits else logits
        outputs = [logits, *map(options.at_edge, written, written.values())]
    slots = keys | {tokens: (conventions.tokens, 0)} | others | {x: (name, 1) for name, x in read.items()}
    return Call(bounded_model(program, expansion, slots, outputs), read, written)


def passed_type(x: TensorType) -> TensorType:
    """The type in which a caller holds a tensor. With x64 off, 64-bit integers have 32 bits."""
    is_long = x.dtype in (core.dtypes.INT64, core.dtypes.UINT64)
    return TensorType(edge_dtype(x.dtype), x.shape) if is_long else x


def _tensor(name: str, item: Item) -> Value:
    if not isinstance(item, Value):
        raise InputError(f'output "{name}" must be a tensor, to serve as logits or in a cache')
    return item


def _is_left_out(y: Value, before: Value) -> bool:
    """Whether a step gives a state back as it is, or gives a constant in its stead, as merged decoders do."""
    return y is before or (not y.node.varies and core.is_static(y.shape) and y.shape != before.shape)


def _as_expected(name: str, y: Value, shape: Shape) -> Value:
    if y.rank != len(shape) or any(map(core.differ, y.shape, shape)):
        raise ShapeError(
            f'the next value of input "{name}" is {y}, but by how it grows with a prompt it should be '
            f"{list(shape)}. Pair it with its own output, with Decoder(..., states=...)"
        )
    return core.reshape(y, shape)


def _last_logits(name: str, item: Item) -> Value:
    y = _tensor(name, item)
    y = last_row(y, y.rank - 2) if y.rank >= 2 else y
    if not y.rank or y.size != y.shape[-1] or not core.is_static(y.shape):
        raise ShapeError(
            f'output "{name}" is {item}, but logits are [batch, tokens, vocabulary] or [batch, vocabulary]. '
            "Name the right output with Decoder(..., logits=...)"
        )
    return core.flatten(y)


def _new_logits(y: Value, last: Value, new: Size) -> Value:
    """The logits of the `new` tokens as [new, vocabulary], or the `last` if the file gives no others."""
    if y.rank < 2 or y.shape[-2] == 1:
        return last
    return core.narrow(core.reshape(y, y.shape[-2:]), 0, y.shape[-2] - new, new)
