"""Runs a core graph on JAX arrays, which under `jit` lowers it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial, singledispatch
from typing import TypeAlias

import jax
import numpy as np
from jax.typing import ArrayLike

from onnx2jax import core
from onnx2jax.core import Dim, Error, Size, UnsupportedError, dtypes
from onnx2jax.core.dtypes import DType
from onnx2jax.lowering import constraints, sharding, symbolic, types
from onnx2jax.lowering.deferred import Deferred
from onnx2jax.lowering.repeats import Repeat, in_steps
from onnx2jax.lowering.sub_byte import CARRIERS

Lowered: TypeAlias = jax.Array | Sequence[jax.Array]


@dataclass(frozen=True)
class Context:
    precision: str = "highest"
    float_type: DType | None = None  # if set, every standard float type is computed in this one
    sizes: Mapping[str, int] = field(default_factory=dict)  # JAX's dims, in a shape-polymorphic export

    def dtype(self, dtype: DType) -> DType:
        """The type that holds a core type's values at run time."""
        if self.float_type is not None and dtype in dtypes.STANDARD_FLOATS:
            dtype = self.float_type
        elif self.float_type is not None and dtype.kind == "c":
            dtype = np.result_type(self.float_type, np.complex64)
        return CARRIERS.get(dtype, dtype)

    def is_wide(self, x: core.Value) -> bool:
        """Whether a value is held in a 64-bit type."""
        return types.is_wide(self.dtype(x.dtype))

    def size(self, size: Size) -> int:
        return symbolic.evaluate(size, self.sizes) if isinstance(size, Dim) else size

    def length(self, size: Size) -> int:
        """Evaluates the size of an axis, clamped at 0.

        A symbolic count of windows may seem negative, which JAX would refuse.
        """
        length: int = jax.core.max_dim(self.size(size), 0) if isinstance(size, Dim) else size
        return length

    def shape(self, sizes: Iterable[Size]) -> tuple[int, ...]:
        return tuple(map(self.length, sizes))

    def pads(self, pads: Iterable[tuple[Size, Size]]) -> list[tuple[int, int]]:
        return [(self.size(low), self.size(high)) for low, high in pads]


@singledispatch
def lower(op: core.Op, context: Context, *operands: jax.Array) -> Lowered:
    raise UnsupportedError(f"{type(op).__name__} cannot run inside an XLA program")


def evaluate(
    graph: core.Graph,
    context: Context,
    inputs: Sequence[ArrayLike],
    weights: Mapping[str, ArrayLike] | None = None,
) -> list[jax.Array]:
    """Computes the graph's outputs.

    On Explicit mesh axes JAX wants a sharding for every ambiguous op. There we let XLA choose them.
    """
    placed = sharding.on_explicit_axes((*inputs, *(weights or {}).values()))
    if not placed:
        return _evaluate(graph, context, inputs, weights)
    data = [array for x, array in zip(graph.inputs, inputs, strict=True) if isinstance(x.op, core.Parameter)]
    sources, mesh = sharding.on_explicit_axes(data) if data else placed, jax.typeof(placed[0]).sharding.mesh
    shardings = [sharding.sharding_like(context.shape(y.shape), sources, mesh) for y in graph.outputs]
    automatic = jax.sharding.auto_axes(
        partial(_evaluate, graph, context), axes=mesh.explicit_axes, out_sharding=shardings
    )
    results: list[jax.Array] = automatic(inputs, weights)
    return results


def _evaluate(
    graph: core.Graph, context: Context, inputs: Sequence[ArrayLike], weights: Mapping[str, ArrayLike] | None
) -> list[jax.Array]:
    arrays = {
        x: types.enter(array, context.dtype(x.dtype)) for x, array in zip(graph.inputs, inputs, strict=True)
    }
    if context.sizes:
        arrays = {x: symbolic.respelled(array, context.shape(x.shape)) for x, array in arrays.items()}
    uses = {value: len(users) for value, users in graph.users.items()}
    traced: dict[str, Callable[..., list[jax.Array]]] = {}
    # Repeated nodes share no trace with symbolic sizes or jax_debug_nans, whose errors must name their node.
    for step in graph.nodes if context.sizes or jax.debug_nans.value else in_steps(graph):
        if isinstance(step, Repeat):
            body = step.body
            if body.digest not in traced:
                traced[body.digest] = _jitted(step, context)
            with jax.named_scope(scope_name(step.origin)):
                results = traced[body.digest](*(arrays[x] for x in body.inputs))
            made, read = body.outputs, [x for x in body.inputs for _ in body.users[x]]
        elif isinstance(step.op, core.Weight) and weights is not None:
            results = [types.enter(weights[step.op.name], context.dtype(step.op.type.dtype))]
            made, read = step.outputs, []
        else:
            with _blamed_on(origin := _origin(graph, step)), jax.named_scope(scope_name(origin)):
                lowered = _lower_blamed if jax.debug_nans.value else _lower_node
                results = lowered(step, context, [arrays[x] for x in step.inputs])
            made, read = step.outputs, list(step.inputs)
        arrays.update(zip(made, results, strict=True))
        for x in read:  # free each array after its last use, since with jit disabled it is a real buffer
            uses[x] -= 1
            if not uses[x]:
                del arrays[x]
    return [arrays[y] for y in graph.outputs]


def _jitted(repeat: Repeat, context: Context) -> Callable[..., list[jax.Array]]:
    """One jitted function for the repeated nodes. Its ops get no scope name, since each call adds its own."""

    def layer(*inputs: jax.Array) -> list[jax.Array]:
        arrays = dict(zip(repeat.body.inputs, inputs, strict=True))
        for node in repeat.body.nodes:
            with _blamed_on(repeat.origin):
                results = _lower_node(node, context, [arrays[x] for x in node.inputs])
            arrays.update(zip(node.outputs, results, strict=True))
        return [arrays[y] for y in repeat.body.outputs]

    return jax.jit(layer)


def _origin(graph: core.Graph, node: core.Node) -> str:
    """The name of the ONNX node that `node` came from. A constant of the file takes its first user's."""
    user = graph.users.get(node.outputs[0], [None])[0]
    return node.origin or (user.origin if user else "")


@contextmanager
def _blamed_on(origin: str) -> Iterator[None]:
    try:
        yield
    except (Error, FloatingPointError) as error:  # the second is from jax_debug_nans
        raise type(error)(f'node "{origin}": {error}') from None


def _lower_blamed(node: core.Node, context: Context, operands: Sequence[jax.Array]) -> list[jax.Array]:
    """Lowers a node as one primitive, whose derivatives name it if they make a NaN."""
    if context.sizes or node.op.body_names or not any(dtypes.is_float(x.dtype) for x in node.inputs):
        return _lower_node(node, context, operands)
    is_wide = any(map(context.is_wide, (*node.inputs, *node.outputs)))
    return Deferred(lambda _, xs: _lower_node(node, context, xs), "cpu", is_wide, node=node.origin)(*operands)


def _lower_node(node: core.Node, context: Context, operands: Sequence[jax.Array]) -> list[jax.Array]:
    """Lowers one node. With x64 off, a node on 64-bit values goes into a primitive that turns it on."""
    if not jax.enable_x64.value and any(map(context.is_wide, (*node.inputs, *node.outputs))):
        return Deferred(lambda _, xs: _lower_node(node, context, xs), "cpu", x64=True)(*operands)
    if context.sizes:
        return _lower_symbolic(node, context, operands)
    results = lower(node.op, context, *operands)
    return list(results) if isinstance(results, Sequence) else [results]


def _lower_symbolic(node: core.Node, context: Context, operands: Sequence[jax.Array]) -> list[jax.Array]:
    """Lowers a node with symbolic sizes, and respells each result's shape as its core type has it."""
    try:
        shapes = [context.shape(y.shape) for y in node.outputs]
        if isinstance(node.op, core.Slice):
            _check_slice(node.op, node.inputs[0].shape, context)
        try:
            results = lower(node.op, context, *operands)
        except (
            TypeError,
            ValueError,
        ):  # proofs are slow, so only a refusal leads to a search for equal sizes
            results = lower(node.op, context, *symbolic.aligned(operands, shapes))
        return list(map(symbolic.respelled, results if isinstance(results, Sequence) else [results], shapes))
    except (TypeError, ValueError, jax.errors.InconclusiveDimensionOperation) as error:
        raise core.ShapeError(constraints.unproved(node, context.sizes, error)) from None


def _check_slice(op: core.Slice, shape: core.Shape, context: Context) -> None:
    """Raises unless either we or JAX can prove that a slice lies inside its operand."""
    for whole, start, size, step in zip(shape, op.starts, op.sizes, op.steps, strict=True):
        end = start + (size - 1) * step + 1
        if not (core.at_most(end, whole) or symbolic.at_most(context.size(end), context.length(whole))):
            raise core.ShapeError(constraints.needs(f"{context.size(whole)} >= {context.size(end)}"))


def scope_name(origin: str) -> str:
    return "".join(c if c.isprintable() else "_" for c in origin.strip("/")) or "onnx"
