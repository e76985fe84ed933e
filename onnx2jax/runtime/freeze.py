"""Frozen models, whose leaves include their prepared weights, and the test that those are still current."""

import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

import jax
import numpy as np

from onnx2jax import core
from onnx2jax.core import Graph
from onnx2jax.rewrite.target import Target
from onnx2jax.runtime.exact import exact_run
from onnx2jax.runtime.executable import Executable, executable_for, target_of
from onnx2jax.runtime.inputs import Tensor, is_traced
from onnx2jax.runtime.program import Program
from onnx2jax.runtime.weights import Weights

# A leaf beside the prepared weights. It is a scalar while they are current, and gets an axis once they are
# stale. So `jit` tells the two apart, while `jax.tree.map` takes them together.
SEAL = "seal"
_ARRAY = jax.Array | np.ndarray

# A batch, and a size for the other free axes, in each regime that the rewrites tell apart.
_PRODUCT_SAMPLES = ((1, 1), (1, 7), (1, 8), (2, 16), (1024, 1024))
_IMAGE_SAMPLES = ((1, 32), (1, 224), (2, 224), (32, 256))


@dataclass(frozen=True)
class FrozenStructure:
    """The tree structure of a frozen model, which remembers the model that it was taken from."""

    program: Program
    source: "weakref.ref[object]" = field(compare=False, repr=False)

    def sealed(self, children: Sequence[Mapping[str, Tensor]]) -> Mapping[str, Tensor]:
        """The prepared weights of a model with these leaves, with a broken seal if any leaf has changed."""
        frozen, new, old = children[-1], jax.tree.leaves(children), jax.tree.leaves(self.source())
        is_model = isinstance(frozen[SEAL], _ARRAY) and all(isinstance(x, _ARRAY) for x in new)
        if not is_model or frozen[SEAL].shape[-1:] == (1,):
            return frozen
        # `jit` and `scan` put their own arguments in the place of all leaves.
        are_arguments = all(is_traced(x) and getattr(x, "parent", x) is None for x in new)
        if are_arguments and not {*map(id, new)} & {*map(id, old)}:
            return frozen
        if len(old) == len(new) and all(map(_is_same, old, new)):
            return frozen
        return {**frozen, SEAL: frozen[SEAL][..., None]}


def _is_same(a: object, b: Tensor) -> bool:
    """Whether a leaf is as it was, though it may have moved to another device."""
    is_readable = all(
        isinstance(x, np.ndarray)
        or (isinstance(x, jax.Array) and not is_traced(x) and x.is_fully_addressable)
        for x in (a, b)
    )
    return a is b or (is_readable and np.array_equal(np.asarray(a), np.asarray(b), equal_nan=True))


def current(frozen: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """The prepared weights that a call may use."""
    return frozen if frozen and not np.ndim(frozen[SEAL]) else {}


def frozen_weights(
    program: Program, weights: Weights, inputs: Mapping[str, object] | None
) -> dict[str, Tensor]:
    """Prepares the weights, by expression. A call that wants another form derives it, as if not frozen."""
    from onnx2jax.rewrite.phases import normalized

    target, executable = target_of(weights.committed), partial(executable_for, program.store, program.options)
    if inputs is not None:
        graphs = [x.graph for x in exact_run(program, weights, inputs).steps if not x.on_host]
    else:
        graphs = [program.loaded_graph(program.expand_symbolic())]

    def sized(graph: Graph, target: Target) -> Executable:
        needs_samples = inputs is None and program.options.optimize
        return executable(_with_sample_sizes(normalized(graph, target)) if needs_samples else graph)

    frozen: dict[str, Tensor] = {SEAL: jax.device_put(np.float32(0))}
    for graph in graphs:
        plain = sized(graph, target)  # derivatives need this one
        for each in dict.fromkeys((target, plain.with_kernels(target))):
            preparation = (plain if each == target else sized(graph, each)).variant(each).preparation
            ready = weights.prepared(preparation).items()
            frozen |= {key: x for key, x in ready if not isinstance(preparation.values[key].op, core.Weight)}
    return frozen


def _with_sample_sizes(graph: Graph) -> Graph:
    """Adds each product of a weight and a symbolic tensor again, at a few sizes. The result never runs."""
    outputs = list(graph.outputs)
    samples: dict[tuple[core.Value, core.Shape], core.Value] = {}  # products of one tensor share them

    def rule(node: core.Node, operands: Sequence[core.Value]) -> None:
        op = node.op
        if not isinstance(op, core.Dot | core.Conv | core.ConvTranspose | core.PackedDot):
            return
        x, weight, *parts = operands
        if weight.node.varies or core.is_static(x.shape) or not core.dtypes.is_float(x.dtype):
            return
        if isinstance(op, core.Dot | core.PackedDot):
            shapes = [
                [n if isinstance(n, int) else size if axis else batch for axis, n in enumerate(x.shape)]
                for batch, size in _PRODUCT_SAMPLES
            ]
        else:
            op = replace(op, pads=tuple(pair if core.is_static(pair) else (0, 0) for pair in op.pads))
            shapes = [_image_shape(x.shape, batch, size) for batch, size in _IMAGE_SAMPLES]
        for shape in shapes:
            sample = core.parameter(core.TensorType(x.dtype, tuple(shape)))
            with suppress(core.ShapeError):
                outputs.append(core.apply(op, samples.setdefault((x, sample.shape), sample), weight, *parts))

    core.apply_rule(graph, lambda _: rule)
    return Graph((*graph.inputs, *samples.values()), tuple(outputs))


def _image_shape(shape: core.Shape, batch: int, size: int) -> list[int]:
    """The shape that a layer gets if the model's own image has that size."""

    def sample(n: core.Size, value: int) -> int:
        with suppress(core.ShapeError, ZeroDivisionError):
            return n if isinstance(n, int) else max(n.evaluate(dict.fromkeys(n.symbols, value)), 1)
        return value

    return [sample(n, size if axis else batch) for axis, n in enumerate(shape)]
