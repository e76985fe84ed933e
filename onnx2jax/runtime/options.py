"""The options that a model was loaded with, and what they mean for its programs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeAlias, TypeVar

import jax

from onnx2jax import core, numerics
from onnx2jax.core import Graph, InputError, Item, Value, dtypes
from onnx2jax.core.collector import uncollected
from onnx2jax.core.dtypes import DType
from onnx2jax.lowering import Context, types
from onnx2jax.reader import OnnxGraph
from onnx2jax.rewrite.choice import Tuner
from onnx2jax.rewrite.rules import Note
from onnx2jax.rewrite.target import Target

CustomOps: TypeAlias = Mapping[tuple[str, str], Callable[..., object]]
DeclaredShape: TypeAlias = tuple[int | str | None, ...]

_LONG_GRAPH = 1000  # nodes
_Key = TypeVar("_Key")
_Entry = TypeVar("_Entry")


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
    kernels: bool = True
    remat: core.Remat | None = None

    @uncollected()
    def rewritten(self, graph: Graph, target: Target, notes: dict[str, list[Note]] | None = None) -> Graph:
        from onnx2jax.rewrite.phases import rewrite

        tuned = replace(target, tuner=self.tuner) if target.platform == "cpu" else target
        graph = rewrite(graph, tuned, optimize=self.optimize, product_type=self.product_type, notes=notes)
        graph = numerics.narrow_integers(graph, narrow_weights=not jax.enable_x64.value)
        if not target.is_lean and not (self.optimize and len(graph.nodes) > _LONG_GRAPH):
            return graph
        from onnx2jax.layers.regions import with_checkpoints, with_half_residuals, with_loops

        if not target.is_lean:
            return with_loops(graph)
        return with_checkpoints(graph, self.remat) if self.remat else with_half_residuals(graph)

    @property
    def is_storable(self) -> bool:
        """Whether another process could have equal options. Functions and tuners are known by address."""
        return not (self.custom_ops or self.tuner)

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
            case core.Maybe(item=Value() | core.TensorList() as inner):
                narrowed = self.at_edge(name, inner) if isinstance(inner, Value) else self.output(name, inner)
                return replace(item, item=narrowed)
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
