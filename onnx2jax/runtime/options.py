"""The keyword options of `load`, checked."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeAlias, TypeVar

import jax
import numpy as np
from jax.typing import DTypeLike

from onnx2jax import core, numerics
from onnx2jax.core import Graph, InputError, Item, Value, dtypes
from onnx2jax.core.dtypes import DType
from onnx2jax.lowering import Context, types
from onnx2jax.reader import OnnxGraph
from onnx2jax.rewrite import rewrite
from onnx2jax.rewrite.choice import Tuner
from onnx2jax.rewrite.rules import Note
from onnx2jax.rewrite.target import Target

CustomOps: TypeAlias = Mapping[tuple[str, str], Callable[..., object]]
DeclaredShape: TypeAlias = tuple[int | str | None, ...]

_Key = TypeVar("_Key")
_Entry = TypeVar("_Entry")

_PRECISIONS = ("highest", "high", "default", "float32", "tensorfloat32", "bfloat16")


@dataclass(frozen=True)
class Options:
    outputs: tuple[str, ...] | None = None
    constants: Mapping[str, object] = field(default_factory=dict)
    input_shapes: Mapping[str, DeclaredShape] = field(default_factory=dict)
    precision: str | None = "highest"  # None follows JAX's setting
    dtype: DType | None = None
    optimize: bool = True
    custom_ops: CustomOps = field(default_factory=dict)
    buckets: bool = True
    bounds: Mapping[str, int] = field(default_factory=dict)
    # Switches the graph to training or to inference. It is a frozen dataclass, as a `Change` is.
    mode: Callable[[OnnxGraph], OnnxGraph] | None = None
    edited: tuple[str, ...] = ()  # the tensors that pass through a function that each call supplies
    tuner: Tuner | None = None

    def rewritten(self, graph: Graph, target: Target, notes: dict[str, list[Note]] | None = None) -> Graph:
        tuned = replace(target, tuner=self.tuner) if target.platform == "cpu" else target
        graph = rewrite(graph, tuned, optimize=self.optimize, product_type=self.product_type, notes=notes)
        return numerics.narrow_integers(graph, narrow_weights=not jax.enable_x64.value)

    @property
    def product_type(self) -> DType | None:
        """The 16-bit `dtype`, if any. Products and outputs have it, and the rest keeps its declared type."""
        return self.dtype if self.dtype is not None and self.dtype.itemsize == 2 else None

    @property
    def context(self) -> Context:
        precision = self.precision or jax.default_matmul_precision.value or "default"
        return Context(precision, self.dtype if self.product_type is None else None)

    def output(self, name: str, item: Item) -> Item:
        """Converts an output of the model to the type that `dtype` and JAX's 64-bit setting ask for."""
        match item:
            case core.TensorList():
                return core.TensorList(tuple(map(partial(self.at_edge, name), item.items)), item.dtype)
            case core.Maybe() if item.item is not None:
                return replace(item, item=self.output(name, item.item))
            case Value() if self.product_type is not None and item.dtype in dtypes.STANDARD_FLOATS:
                return core.convert(item, self.product_type)
        return self.at_edge(name, item) if isinstance(item, Value) else item

    def at_edge(self, name: str, y: Value) -> Value:
        """Narrows a 64-bit tensor that leaves the model, unless x64 is on. An integer must fit."""
        if jax.enable_x64.value or not self.context.is_wide(y):
            return y
        narrow = types.edge_dtype(self.context.dtype(y.dtype))
        if not dtypes.is_integer(narrow):
            y = core.convert(y, narrow)
            return core.apply(core.Float32Output(), y) if self.context.is_wide(y) else y
        low, high = dtypes.finite_range(narrow)
        problem = f"holds {{}}, which does not fit in {narrow}. {types.X64_ADVICE}"
        check = core.Check(f'"{name.replace("{}", "{ }")}" {problem}')
        return core.convert(core.apply(check, y, (y >= low) & (y <= high)), narrow)


def checked_dict(option: str, given: Mapping[_Key, _Entry] | None) -> Mapping[_Key, _Entry]:
    if not isinstance(given, Mapping | None):
        raise InputError(f"{option}= takes a dict, not {type(given).__name__}")
    return given or {}


def checked_outputs(outputs: Iterable[str] | None) -> tuple[str, ...] | None:
    if not isinstance(outputs, Iterable | None):
        raise InputError(f"outputs= takes a list of tensor names, not {type(outputs).__name__}")
    names = None if outputs is None else (outputs,) if isinstance(outputs, str) else tuple(outputs)
    if names == ():
        raise InputError("outputs= is empty: name at least one tensor")
    return names


def checked_shapes(shapes: Mapping[str, Sequence[object]]) -> dict[str, DeclaredShape]:
    def size(name: str, given: object) -> int | str | None:
        if isinstance(given, int | np.integer):
            return int(given) if given >= 0 else None
        if isinstance(given, float):
            raise InputError(f'input_shapes["{name}"] holds {given}, but a size is an int, a name or None')
        return None if given is None else str(given)

    for name, shape in shapes.items():
        if not isinstance(shape, Sequence) or isinstance(shape, str):
            raise InputError(f'input_shapes["{name}"] must be a tuple of sizes, such as ("batch", 3)')
    return {name: tuple(size(name, given) for given in shape) for name, shape in shapes.items()}


def checked_bounds(bounds: Mapping[str, int]) -> dict[str, int]:
    for name, bound in bounds.items():
        if not isinstance(bound, int | np.integer) or isinstance(bound, bool) or bound < 0:
            raise InputError(f'bounds["{name}"] is {bound!r}, but must be an int that is not negative')
    return {str(name): int(bound) for name, bound in bounds.items()}


def checked_precision(precision: str | jax.lax.Precision | None) -> str | None:
    if precision is None:
        return None
    name = precision.name if isinstance(precision, jax.lax.Precision) else precision
    if str(name).lower() not in _PRECISIONS:
        raise InputError(f"precision={precision!r} is not one of {', '.join(_PRECISIONS)}")
    return name.lower()


def checked_dtype(dtype: DTypeLike | None) -> DType | None:
    if dtype is None:
        return None
    try:
        result: DType = np.dtype(dtype)
    except TypeError:
        result = dtypes.STRING
    if result not in dtypes.STANDARD_FLOATS:
        raise InputError(f"dtype={dtype!r} is not one of float16, bfloat16, float32 and float64")
    return result


def checked_custom_ops(custom_ops: CustomOps) -> CustomOps:
    for key, function in custom_ops.items():
        if not (isinstance(key, tuple) and len(key) == 2 and callable(function)):
            raise InputError(f"custom_ops maps (domain, name) to a function, not {key!r} to {function!r}")
    return {("" if domain == "ai.onnx" else domain, name): f for (domain, name), f in custom_ops.items()}
