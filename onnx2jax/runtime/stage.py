"""A stage is one XLA program, or one run of host ops between two."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial

import jax
import numpy as np
from jax import lax

from onnx2jax import core
from onnx2jax.core import Graph, UnsupportedError
from onnx2jax.core.dtypes import Array
from onnx2jax.lowering import Context, types
from onnx2jax.rewrite import Target, rewrite
from onnx2jax.runtime.inputs import Tensor, is_traced
from onnx2jax.runtime.options import Options
from onnx2jax.runtime.variant import Variant
from onnx2jax.runtime.weights import Weights


def target_of(arrays: Iterable[object]) -> Target:
    """Where JAX would run a program on these: with a committed array, or else on the default device."""
    placed = (x for x in arrays if isinstance(x, jax.Array) and not is_traced(x) and x.committed)
    device = next((next(iter(x.sharding.device_set)) for x in placed), jax.default_device.value)
    platform = jax.default_backend() if device is None else getattr(device, "platform", device)
    return "cpu" if platform == "cpu" else "accelerator"


class DeviceStage:
    def __init__(self, graph: Graph, options: Options) -> None:
        self.graph = graph
        self._options = options
        self._variants: dict[Target, Variant] = {}
        self._weights = [node.op.name for node in graph.nodes if isinstance(node.op, core.Weight)]

    def variant(self, target: Target) -> Variant:
        if target not in self._variants:
            graph = rewrite(self.graph, target, self._options.optimize, self._options.product_type)
            self._variants.setdefault(target, Variant(graph, self._options.context))
        return self._variants[target]

    def bound(self, weights: Weights, target: Target) -> Callable[..., list[jax.Array]]:
        """The program for a direct call, which takes the stage's inputs."""
        variant = self.variant(target)
        ready = weights.prepared(variant)
        return partial(variant.compiled, *(ready[p.key] for p in variant.prepared))

    def __call__(
        self, weights: Weights, inputs: Sequence[Tensor], sizes: Mapping[str, int]
    ) -> Sequence[Tensor]:
        raw = {name: weights.arrays[name] for name in self._weights}
        target = target_of((*inputs, *raw.values()))
        if not sizes and not any(map(is_traced, (*inputs, *raw.values()))):
            with jax.core.eval_context():  # concrete even inside a trace, so that a shape can depend on it
                return self.bound(weights, target)(*inputs)
        ready = weights.prepared(self.variant(target))
        if sizes:
            return self._on_any_target(replace(self._options.context, sizes=sizes), ready, raw, inputs)
        return self._traced(ready, raw, inputs)

    @cached_property
    def _traced(self) -> Callable[..., list[jax.Array]]:
        def onnx_model(
            ready: Mapping[str, Tensor], raw: Mapping[str, Tensor], inputs: Sequence[Tensor]
        ) -> list[jax.Array]:
            return self._on_any_target(self._options.context, ready, raw, inputs)

        return jax.jit(onnx_model)

    def _on_any_target(
        self,
        context: Context,
        ready: Mapping[str, Tensor],
        raw: Mapping[str, Tensor],
        inputs: Sequence[Tensor],
    ) -> list[jax.Array]:
        """A trace does not know where it will run, so JAX picks the variant when it lowers."""
        cpu, other = self.variant("cpu"), self.variant("accelerator")
        if cpu.graph.digest == other.graph.digest:
            return cpu.run(context, ready, raw, inputs)
        results: list[jax.Array] = lax.platform_dependent(
            cpu=partial(cpu.run, context, ready, raw, inputs),
            default=partial(other.run, context, ready, raw, inputs),
        )
        return results


class HostStage:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def __call__(
        self, weights: Weights, inputs: Sequence[Tensor], sizes: Mapping[str, int]
    ) -> Sequence[Tensor]:
        if sizes or any(map(is_traced, inputs)):
            node = next(node for node in self.graph.nodes if node.inputs)
            raise UnsupportedError(
                f'node "{node.origin}" works on strings, maps or images, so it runs on the host and cannot '
                "be under jit, vmap or grad. Call the model directly, or select numeric tensors with "
                "load(..., outputs=[...])"
            )
        arrays = {
            x: np.asarray(array).astype(x.dtype) for x, array in zip(self.graph.inputs, inputs, strict=True)
        }
        for node in self.graph.nodes:
            try:
                results = _run_on_host(node, [arrays[x] for x in node.inputs])
            except core.Error as error:
                raise type(error)(f'node "{node.origin}": {error}') from None
            arrays.update(zip(node.outputs, results, strict=True))
        return [_from_host(arrays[y]) for y in self.graph.outputs]


def _run_on_host(node: core.Node, operands: list[Array]) -> Sequence[Array]:
    if isinstance(node.op, core.Host):
        results = node.op.function(*operands)
        return [np.asarray(y, value.dtype) for y, value in zip(results, node.outputs, strict=True)]
    result = node.outputs[0].data if isinstance(node.op, core.Constant) else node.op.fold(*operands)
    if result is None:
        raise UnsupportedError(
            f"cannot apply {type(node.op).__name__} to these strings; is an index out of range?"
        )
    return [np.asarray(result, node.outputs[0].dtype)]


def _from_host(array: Array) -> Tensor:
    if array.dtype == core.dtypes.STRING:
        return array
    with jax.core.eval_context():
        return jax.numpy.asarray(types.narrowed(array, types.runtime_dtype(array.dtype)))
