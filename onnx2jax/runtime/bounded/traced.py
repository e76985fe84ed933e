"""`Model.padded`: one bounded program, which takes the real sizes as arrays and so can be traced."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax import core
from onnx2jax.core import Dim, DynamicShapeError, InputError, TensorType, Undecided, dtypes
from onnx2jax.lowering.types import edge_dtype, whole
from onnx2jax.padding import Bounds
from onnx2jax.runtime.bounded.padded import Padded
from onnx2jax.runtime.bounded.program import (
    BoundedModel,
    BoundedProgram,
    expand_bounded,
    exposed,
    trace_bounded,
)
from onnx2jax.runtime.executable import Bound, LateBound, jitted
from onnx2jax.runtime.faults import marked
from onnx2jax.runtime.inputs import Forms, Tensor, in_trace, is_traced, moving_freely, protected
from onnx2jax.runtime.keys import Slots
from onnx2jax.runtime.program import Program
from onnx2jax.runtime.weights import Weights


class _PaddedModel(NamedTuple):
    model: BoundedModel
    program: BoundedProgram  # after the model's outputs, it gives the sizes in `varying`
    varying: Sequence[Dim]


@moving_freely
def call_padded(
    program: Program, weights: Weights, given: Mapping[str, object], key: object
) -> Sequence[object]:
    """Runs a model at fixed bounds, and gives each output as a Padded."""
    padded = {name: x for name, x in given.items() if isinstance(x, Padded)}
    for name, x in padded.items():
        if np.ndim(x.valid) or any(map(np.ndim, x.sizes.values())):
            raise InputError(f'input "{name}" is a stack of padded arrays. Map over it with jax.vmap')
    arguments = program.checked({**given, **{name: _without_junk(x) for name, x in padded.items()}})
    if arguments.sizes:
        raise InputError(
            "padded needs fixed bounds, but an input has a symbolic size. Add a batch with jax.vmap"
        )
    slots, forms = Slots(arguments.arrays, key), dict(arguments.forms)
    bounds, sizes = dict[str, int](), dict[str, list[Tensor]]()  # several axes may have one symbol
    for name, form in arguments.forms.items():
        if isinstance(form, TensorType) and form.dtype != dtypes.STRING:
            real = dict(padded[name].sizes) if name in padded else {}
            slots[name, 0] = _to_bounds(program, name, slots[name, 0], real)
            shape = list[core.Size](slots[name, 0].shape)
            for axis in sorted(real):
                symbol = _symbol(program, name, axis, int(shape[axis]), bounds)
                sizes.setdefault(symbol, []).append(_as_size(real[axis]))
                shape[axis] = core.symbol(symbol)
            forms[name] = TensorType(form.dtype, tuple(shape))
    signature = tuple(forms.items()), tuple(bounds.items()), jax.enable_x64.value
    model, bounded, varying = program.store.planned(
        signature, partial(_padded_model, program, signature[0], bounds), 16 * len(program.graph.nodes)
    )
    tensors = [whole(protected(slots[slot], can_wait=False)[0]) for slot in model.slots.values()]
    executable = bounded.executable(program.store, program.options)
    rest = tensors, list(sizes.values()), [x.valid for x in padded.values()]
    if any(map(is_traced, tensors)) and (late := LateBound.of(program.store, executable, weights, tensors)):
        data, lengths, valid = _marked_results(len(model.outputs), late, *rest)
    else:
        bound = executable.bound(weights, tensors, is_direct=not in_trace())
        data, lengths, valid = jitted(program.store, _marked_results, [len(model.outputs)], [bound])(
            bound, *rest
        )
    found = dict(zip(varying, lengths, strict=True))
    outputs = [
        Padded(exposed(array, y), {i: found[n] for i, n in enumerate(y.shape) if isinstance(n, Dim)}, valid)
        for y, array in zip(model.outputs, data, strict=True)
    ]
    return list(model.structure.unflatten(outputs))


def _marked_results(
    count: int,
    program: Bound | LateBound,
    tensors: list[Tensor],
    sizes: list[list[Tensor]],
    flags: list[Tensor],
) -> tuple[list[jax.Array], list[jax.Array], jax.Array]:
    """Runs the program, and gives its `count` outputs, their sizes, and whether they are valid."""
    results, valid = trace_bounded(program, tensors, [same[0] for same in sizes])
    for flag in (*flags, *(size == same[0] for same in sizes for size in same[1:])):
        valid &= jnp.asarray(flag, bool)
    return [marked(y, valid) for y in results[:count]], results[count:], valid


def _padded_model(program: Program, forms: Forms, given: Mapping[str, int]) -> _PaddedModel:
    try:
        model = expand_bounded(program, forms, given)
        guarded = model.guarded
        varying = list({size: None for y in model.outputs for size in y.shape if isinstance(size, Dim)})
        sizes = (core.constant(size, edge_dtype(dtypes.INT64)) for size in varying)
        bounds = Bounds({**guarded.named_bounds(program.options.bounds), **given}, guarded.definitions)
        graph = replace(guarded.graph, outputs=(*model.outputs, *sizes))
        bounded = BoundedProgram(graph, list(given), guarded.conditions, bounds)
        _ = bounded.graph
    except Undecided as error:
        raise DynamicShapeError(
            f"the model cannot be padded: {error}. Call it directly, fix what decides that size with "
            "load(..., constants=...), or end the model earlier with load(..., outputs=[...])"
        ) from None
    return _PaddedModel(model, bounded, varying)


def _declared(program: Program, name: str, axis: int) -> int | str | None:
    """The size of an input's axis in the model's signature."""
    shape = next((x.shape for x in program.signature[0] if x.name == name), program.accepted[name].shape)
    size = None if shape is None else shape[axis]
    return str(size) if isinstance(size, Dim) else size


def _symbol(program: Program, name: str, axis: int, bound: int, bounds: dict[str, int]) -> str:
    """Names a padded axis, and adds it to `bounds`. Axes with one declared name and bound share a symbol."""
    symbol = _declared(program, name, axis)
    if isinstance(symbol, int):
        raise InputError(
            f'axis {axis} of input "{name}" is fixed at {symbol}, so it cannot be padded. '
            "If the graph allows other sizes, declare them with load(..., input_shapes=...)"
        )
    if symbol is None or bounds.get(symbol, bound) != bound:
        symbol = f"{name[-100:]}_dim{axis}_{len(bounds)}"
    bounds[symbol] = bound
    return symbol


def _without_junk(x: Padded) -> Tensor:
    """The data, with zeros in the padding of concrete integers, whose range is checked."""
    is_concrete = not any(map(is_traced, jax.tree.leaves(x)))
    if not (is_concrete and isinstance(x.data, np.ndarray) and x.data.dtype.kind in "iu"):
        return x.data
    corner = tuple(slice(int(x.sizes.get(axis, size))) for axis, size in enumerate(x.data.shape))
    data = np.zeros_like(x.data)
    data[corner] = x.data[corner]
    return data


def _to_bounds(program: Program, name: str, array: Tensor, real: dict[int, Tensor]) -> Tensor:
    """Pads each axis that is not in `real`, and for which `bounds=` has a bound. It is added to `real`."""
    widths = [(0, 0)] * array.ndim
    for axis, size in enumerate(array.shape):
        symbol = _declared(program, name, axis)
        if axis not in real and isinstance(symbol, str) and symbol in program.options.bounds:
            if size > (bound := program.options.bounds[symbol]):
                raise DynamicShapeError(
                    f'axis {axis} of input "{name}" has size {size}, which is over its bound of {bound}. '
                    "Raise it with load(..., bounds=...), or call the model directly"
                )
            real[axis], widths[axis] = np.array(size), (0, bound - size)
    if not any(after for _, after in widths):
        return array
    return jnp.pad(array, widths) if is_traced(array) else np.pad(array, widths)


def _as_size(x: Tensor) -> Tensor:
    return (x if isinstance(x, jax.Array) else np.asarray(x)).astype(np.int32)
