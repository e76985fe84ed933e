"""The inputs that the user gives once, and that every step gets again, such as an encoder's states."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from onnx2jax import core
from onnx2jax.core import InputError, TensorType
from onnx2jax.generation.arguments import checked_array
from onnx2jax.generation.cache import HISTORY
from onnx2jax.generation.calls import passed_type
from onnx2jax.generation.conventions import Conventions, batch_axis
from onnx2jax.reader import Declared
from onnx2jax.runtime.bounded.resizing import refitted
from onnx2jax.runtime.inputs import Tensor, is_traced
from onnx2jax.runtime.program import Program, check_names


def stacked_others(
    program: Program,
    conventions: Conventions,
    given: Mapping[str, object],
    batch: int,
    bound_of: Callable[[str, int], int | None],
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Stacks each input as the model takes it for one row, and gives the real size of each padded axis.

    `bound_of` gives the bound for an axis's name and size, or None to leave it as it is.
    """
    _check_names(program, conventions, given)
    tokens = program.accepted[conventions.tokens]
    stacks = {name: _stacked(program, program.accepted[name], x, tokens, batch) for name, x in given.items()}
    seen: dict[str, set[int]] = {}
    for name, stack in stacks.items():
        for symbol, size in zip(_symbols(program.accepted[name]), stack.shape[1:], strict=False):
            seen.setdefault(symbol, set()).add(size)
    real = {symbol: size for symbol, (size, *unlike) in seen.items() if symbol and size > 1 and not unlike}
    is_concrete = not any(map(is_traced, stacks.values()))
    bounds = {
        symbol: bound for symbol, size in real.items() if is_concrete and (bound := bound_of(symbol, size))
    }
    for name, stack in stacks.items() if bounds else ():
        row = map(bounds.get, _symbols(program.accepted[name]), stack.shape[1:])
        stacks[name] = refitted(stack, (batch, *row)) if program.accepted[name].shape else stack
    return stacks, {symbol: np.full(batch, real[symbol], np.int32) for symbol in bounds}


def row_types(
    program: Program, stacks: Mapping[str, Tensor], sizes: Mapping[str, Tensor]
) -> tuple[tuple[tuple[str, TensorType], ...], tuple[tuple[str, int], ...]]:
    """The type of each stacked input for one row, and the bounds of their symbols."""
    types, bounds = {}, {}
    for name, stack in sorted(x for x in stacks.items() if x[0] != HISTORY):
        x, shape = program.accepted[name], list[core.Size](stack.shape[1:])
        for axis, symbol in enumerate(_symbols(x)):
            if symbol in sizes:
                bounds[symbol], shape[axis] = stack.shape[axis + 1], core.symbol(symbol, 1)
        types[name] = passed_type(TensorType(x.dtype or stack.dtype, tuple(shape)))
    return tuple(types.items()), tuple(sorted(bounds.items()))


def _symbols(x: Declared) -> list[str]:
    """A name for each open axis, and "" for a fixed one."""
    return [
        "" if isinstance(size, int) else f"[{size}]" if size else f"{x.name}[{axis}]"
        for axis, size in enumerate(x.shape or ())
    ]


def _check_names(program: Program, conventions: Conventions, given: Mapping[str, object]) -> None:
    if own := [name for name in given if name in program.accepted and name not in conventions.others]:
        raise InputError(
            f'the decoder makes input "{own[0]}" itself, so leave it out. For padded prompts pass lengths=. '
            f'If it is the same on every step, say so with Decoder(..., roles={{"{own[0]}": "other"}})'
        )
    check_names("the decoder takes no other input", given, conventions.others)
    needed = {*conventions.others} & {*program.required} & program.graph.last_use.keys() - given.keys()
    for x in (x for x in program.signature[0] if x.name in needed):
        raise InputError(
            f'the decoder does not understand input "{x.name}". If it is the same on every step, pass {x} '
            "by name. Otherwise say what it is: a part of the cache with Decoder(..., states="
            f'{{"{x.name}": output}}), or with roles={{"{x.name}": "mask"}}, "positions" and so on'
        )


def _stacked(program: Program, x: Declared, given: object, tokens: Declared, batch: int) -> Tensor:
    """Gives an input an entry for each row. One with no batch axis, or with one of size 1, serves all."""
    axis = batch_axis(x, tokens)
    if x.shape is not None and axis is not None:
        x = replace(x, shape=(*x.shape[:axis], None, *x.shape[axis + 1 :]))
    array = checked_array(program, x, given)
    # JAX would compile each move for each new shape.
    array, xp = (array, jnp) if is_traced(array) else (np.asarray(array), np)
    rows = array[None]
    if axis is not None and array.ndim:
        if array.shape[axis] not in (1, batch):
            raise InputError(
                f'input "{x.name}" has {array.shape[axis]} rows on axis {axis}, but there are {batch} prompts'
            )
        rows = xp.swapaxes(rows, 0, axis + 1)
    stack: Tensor = xp.broadcast_to(rows, (batch, *rows.shape[1:]))
    return stack
