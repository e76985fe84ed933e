"""Checks and converts the arguments of a call."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import wraps
from typing import ParamSpec, TypeAlias, TypeVar

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state

from onnx2jax import core
from onnx2jax.core import InputError, Item, Size, TensorType, Value, dtypes
from onnx2jax.core.dtypes import Array, DType
from onnx2jax.core.memory import ALIGNMENT, aligned_copy
from onnx2jax.lowering import Context, sub_byte, symbolic, types
from onnx2jax.reader import Declared

Tensor: TypeAlias = jax.Array | Array
# What a plan depends on: a tensor's type, a tuple of them for a sequence, or None for an empty optional.
Form: TypeAlias = TensorType | tuple[TensorType, ...] | None
Forms: TypeAlias = tuple[tuple[str, Form], ...]  # each input's, maybe with symbols for the sizes that vary
# All that a plan depends on: each input's name and form, and whether JAX has 64-bit types on.
Signature: TypeAlias = tuple[Forms, bool]
# Where a call keeps an array: an input's name and which of its tensors it is, a key's name, or a number.
Slot: TypeAlias = tuple[str, int] | str | int

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_CHEAP_TO_COPY = 2**16  # bytes
_NARROW = {dtypes.INT64: dtypes.INT32, dtypes.UINT64: dtypes.UINT32}

with jax.core.eval_context():
    _NO_TRACE = get_opaque_trace_state()


def in_trace() -> bool:
    """Whether `jit`, `vmap`, `grad` or another transformation is around the caller."""
    return bool(get_opaque_trace_state() != _NO_TRACE)


def moving_freely(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Lifts JAX's transfer guard in a function, which moves sizes, keys and padded inputs on purpose."""

    @wraps(function)
    def unguarded(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        with jax.transfer_guard("allow"):
            return function(*args, **kwargs)

    return unguarded


def is_traced(array: object) -> bool:
    return isinstance(array, jax.core.Tracer)


def is_sharded(array: object) -> bool:
    return isinstance(array, jax.Array) and not is_traced(array) and len(array.sharding.device_set) > 1


def is_on_accelerator(array: object) -> bool:
    if not isinstance(array, jax.Array) or is_traced(array):
        return False
    return any(device.platform != "cpu" for device in array.devices())


def on_device(array: Array) -> jax.Array:
    """Gives JAX an array that nobody else holds. On a CPU it takes no copy of one that is aligned."""
    if not array.flags.c_contiguous or array.ctypes.data % ALIGNMENT:
        array = aligned_copy(array)
    with jax.core.eval_context(), jax.enable_x64(types.is_wide(array.dtype)), jax.transfer_guard("allow"):
        result: jax.Array = jax.device_put(array)
        return result


def protected(array: Tensor, can_wait: bool) -> tuple[Tensor, bool]:
    """Makes an input safe to refill once the call returns. It also tells whether the call must first finish.

    JAX reads a NumPy array in place, and later than that. A small one is copied, but not a large one.
    """
    if not isinstance(array, np.ndarray):
        return array, False
    return (array, True) if can_wait and array.nbytes > _CHEAP_TO_COPY else (array.copy(), False)


@dataclass
class Arguments:
    """A call's checked inputs. `sizes` has JAX's dims, in a shape-polymorphic export."""

    context: Context | None  # None keeps the declared types, as constants of the program do
    forms: dict[str, Form] = field(default_factory=dict)
    arrays: dict[Slot, Tensor] = field(default_factory=dict)
    sizes: dict[str, int] = field(default_factory=dict)

    @property
    def signature(self) -> Signature:
        return tuple(self.forms.items()), jax.enable_x64.value

    def add(self, declared: Declared, given: object) -> None:
        kinds = declared.kinds[1:] if declared.kinds[0] == "optional" else declared.kinds
        if given is None and declared.kinds[0] == "optional":
            self.forms[declared.name] = None
        elif "map" in kinds:
            self.forms[declared.name] = self._boxed(declared, given, Mapping if kinds[0] == "map" else list)
        elif kinds[0] == "sequence":
            if not isinstance(given, list | tuple):
                raise InputError(f'input "{declared.name}" is a sequence: pass a list of arrays')
            self.forms[declared.name] = tuple(self._tensor(declared, x, i) for i, x in enumerate(given))
        else:
            self.forms[declared.name] = self._tensor(declared, given, 0)

    def _boxed(self, declared: Declared, given: object, expected: type) -> TensorType:
        if not isinstance(given, expected):
            raise InputError(
                f'input "{declared.name}" takes a {"list of dicts" if expected is list else "dict"}'
            )
        box = np.empty((), object)
        box[()] = given
        self.arrays[declared.name, 0] = box
        return core.OBJECT

    def _tensor(self, declared: Declared, given: object, index: int) -> TensorType:
        array = as_array(declared, given)
        dtype = array.dtype if declared.dtype is None else declared.dtype
        if "sequence" not in declared.kinds:
            _check_shape(declared, array.shape)
        if declared.dtype is not None or dtype == dtypes.STRING or dtype in sub_byte.CARRIERS:
            array = converted(declared.name, array, dtype, self.context)
        self.arrays[declared.name, index] = array
        return self.type_of(array, dtype)

    def type_of(self, array: Tensor, dtype: DType) -> TensorType:
        """The type of a tensor in a plan. An int64 that came in 32 bits says so, which proves its range."""
        return TensorType(array.dtype if dtype in _NARROW else dtype, tuple(map(self._size, array.shape)))

    def _size(self, size: int) -> Size:
        if isinstance(size, int):
            return size
        low, high = symbolic.bounds(size)
        # Executables are found by a graph's text, so the name has to show what the constraints say.
        name = str(size) if (low, high) == (1, np.inf) else f"{size} in {low}..{high}"
        self.sizes[name] = size
        return core.symbol(name, low, high)


def item_of(declared: Declared, form: Form, values: Iterator[Value]) -> Item:
    """The input as operators see it, taking a value for each of its tensors."""
    dtype = dtypes.FLOAT32 if declared.dtype is None else declared.dtype
    item: Item | None = None
    if dtype in _NARROW and "map" not in declared.kinds:
        values = (core.convert(x, dtype) for x in values)
    if "map" in declared.kinds and form is not None:
        item = core.Boxed(next(values), "sequence" if "sequence" in declared.kinds else "map", dtype)
    elif isinstance(form, tuple):
        item = core.TensorList(tuple(next(values) for _ in form), dtype)
    elif form is not None:
        item = next(values)
    return core.Maybe(item, dtype) if item is None or declared.kinds[0] == "optional" else item


def types_in(form: Form) -> tuple[TensorType, ...]:
    return () if form is None else form if isinstance(form, tuple) else (form,)


def as_array(declared: Declared, given: object) -> Tensor:
    if isinstance(given, jax.Array):
        return given
    try:
        if isinstance(given, list | tuple) and any(map(is_traced, jax.tree.leaves(given))):
            return jax.numpy.asarray(given)
        array = np.asarray(given, object if declared.dtype == dtypes.STRING else None)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f'input "{declared.name}" cannot be made an array: {error}') from None
    if not array.size and isinstance(given, list | tuple) and declared.dtype is not None:
        return array.astype(declared.dtype)
    if array.dtype == dtypes.STRING and declared.dtype != dtypes.STRING:
        advice = ". Pass a dict of inputs to model.run" if isinstance(given, Mapping) else ""
        advice = ". Pass it to model.padded" if type(given).__name__ == "Padded" else advice
        raise InputError(
            f'input "{declared.name}" must be an array of numbers, not {type(given).__name__}{advice}'
        )
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())


def _check_shape(declared: Declared, shape: tuple[int, ...]) -> None:
    want = declared.shape
    if want is None or _fits(shape, want):
        return
    advice = ""
    if shape and want[:1] == (1,) and _fits(shape[1:], want[1:]):
        advice = ". The model is fixed at batch 1: to run a batch, use jax.vmap(model)(x[:, None])"
    elif shape[:1] == (1,) and _fits(shape[1:], want):
        advice = ". Drop the leading axis with x[0], or map over it with jax.vmap"
    elif shape and _fits(shape[1:], want):
        advice = ". To run a batch, map the model over the leading axis with jax.vmap"
    elif _fits((1, *shape), want):
        advice = ". Add the batch axis with x[None]"
    elif len(shape) == len(want):
        advice = ". If the graph allows other sizes, declare them with load(..., input_shapes=...)"
    listed = ", ".join("?" if size is None else str(size) for size in want)
    raise InputError(f'input "{declared.name}" must have shape [{listed}], not {list(shape)}{advice}')


def _fits(shape: tuple[int, ...], want: tuple[int | str | None, ...]) -> bool:
    return len(shape) == len(want) and all(
        not isinstance(w, int) or n == w for n, w in zip(shape, want, strict=True)
    )


def converted(name: str, array: Tensor, dtype: DType, context: Context | None) -> Tensor:
    """Converts an input to a type that holds `dtype`. Floats may be rounded; nothing else may change.

    With x64 off, 64-bit integers come in 32 bits if they fit, and a JAX array is widened inside the program.
    """
    if dtype == dtypes.STRING:
        return _strings(name, array)
    if context is not None and dtype in sub_byte.CARRIERS:
        return _carried(name, array, dtype)
    source, target = array.dtype, dtype if context is None else context.dtype(dtype)
    is_integer = source == dtypes.BOOL or dtypes.is_integer(source)
    both_float = dtypes.is_float(source) and dtypes.is_float(dtype)
    if not (is_integer or both_float or (dtype.kind == "c" and source.kind in "fc")):
        raise InputError(
            f'input "{name}" must be {dtype}, not {source}. Convert it with astype, if that is meant'
        )
    if context is not None and types.is_wide(target) and not jax.enable_x64.value:
        if target in _NARROW and _misfit(array, _NARROW[target]) is None and not _is_wide_tracer(array):
            return array if source == _NARROW[target] else array.astype(_NARROW[target])
        if isinstance(array, jax.Array) and (target not in _NARROW or np.can_cast(source, target)):
            return array
        array = array if is_traced(array) else np.asarray(array)
    both_whole = is_integer and (dtype == dtypes.BOOL or dtypes.is_integer(dtype))
    if both_whole and (value := _misfit(array, target)):
        raise InputError(f'input "{name}" holds {value}, which does not fit in {target}')
    with np.errstate(over="ignore"):
        return array if source == target else array.astype(target)


def at_edge(name: str, array: Tensor) -> Tensor:
    """Narrows a 64-bit array that the caller will get back, such as a part of a cache, if x64 is off."""
    if not types.is_wide(array.dtype) or jax.enable_x64.value:
        return array
    if array.dtype in _NARROW and (value := _misfit(array, _NARROW[array.dtype])):
        raise InputError(f'"{name}" holds {value}, which does not fit in 32 bits. {types.X64_ADVICE}')
    return array.astype(types.edge_dtype(array.dtype))


def _is_wide_tracer(array: Tensor) -> bool:
    """Whether it is traced, and its type has values that an int32 may lack."""
    return is_traced(array) and (array.dtype == dtypes.UINT32 or types.is_wide(array.dtype))


def _misfit(array: Tensor, dtype: DType) -> int | None:
    """An element that `dtype` cannot hold. Looking for one waits for the device that has the array."""
    (least, most), (low, high) = dtypes.finite_range(array.dtype), dtypes.finite_range(dtype)
    must_fit = low <= least and most <= high
    return None if must_fit or is_traced(array) else types.misfit(_extremes(array), dtype)


def _extremes(array: Tensor) -> Array:
    """Enough of an array to check its range. An accelerator or other processes may hold its elements."""
    is_near = not isinstance(array, jax.Array) or (
        array.is_fully_addressable and not is_on_accelerator(array)
    )
    if is_near or not array.size:
        return np.asarray(array)
    with jax.core.eval_context():
        return np.array([array.min(), array.max()])


def _carried(name: str, array: Tensor, dtype: DType) -> Tensor:
    if isinstance(array, jax.Array) and (
        is_traced(array) or (array.dtype == dtype and is_on_accelerator(array))
    ):
        return sub_byte.convert(array, dtype)
    return converted(name, np.asarray(array), dtype, None).astype(sub_byte.CARRIERS[dtype])


def _strings(name: str, array: Tensor) -> Array:
    if isinstance(array, jax.Array) or not all(isinstance(x, str | bytes) for x in array.flat):
        raise InputError(f'input "{name}" must hold strings')
    texts = [x.decode(errors="replace") if isinstance(x, bytes) else str(x) for x in array.flat]
    return np.array(texts, object).reshape(array.shape)
