"""Executables: one stage's graph, rewritten for each target that it meets and compiled by XLA."""

import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple, TypeVar

import jax

from onnx2jax import core, numerics
from onnx2jax.core import Graph, InputError
from onnx2jax.core.collector import uncollected
from onnx2jax.lowering import disk, types
from onnx2jax.lowering.deferred import Deferred, Use, as_operand
from onnx2jax.lowering.inference import TwoForms
from onnx2jax.lowering.kernels import host
from onnx2jax.rewrite.target import CPU, GPU, TPU, Target
from onnx2jax.runtime import faults
from onnx2jax.runtime.inputs import Tensor, is_traced
from onnx2jax.runtime.options import Options
from onnx2jax.runtime.prepared import Preparation
from onnx2jax.runtime.store import MAX_COMPILED_NODES, Store
from onnx2jax.runtime.stored import StoredProgram
from onnx2jax.runtime.variant import Variant, compiler_options, onnx_model_traced
from onnx2jax.runtime.weights import Weights

TARGETS = {"cpu": CPU, "gpu": GPU, "tpu": TPU}
MAX_EXECUTABLES = 512  # in the process, however small they are
_LARGE_WEIGHT = 2**16  # a smaller one, such as an adapter, costs little to rearrange on every call
# Bytes. A weight is held twice while it is packed, so LLVM's own memory is not put on top of such a one.
_LARGE_PACKING = 2**26
_Result = TypeVar("_Result")


def target_of(arrays: Iterable[object]) -> Target:
    """Where JAX would run a program on these: with a committed array, or else on the default device."""
    placed = (x for x in arrays if isinstance(x, jax.Array) and not is_traced(x) and x.committed)
    device, *others = next((x.sharding.device_set for x in placed), [jax.default_device.value])
    platform = jax.default_backend() if device is None else getattr(device, "platform", device)
    target = TARGETS.get(platform, GPU)
    return replace(target, is_partitioned=True) if others and platform == "cpu" else target


class Executable:
    """A stage under JAX's present settings. If it has `checks`, its last output is the code of a fault.

    `differentiable` builds a graph with the same results, which derivatives use in its place.
    """

    def __init__(
        self, graph: Graph, options: Options, differentiable: Callable[[], Graph] | None = None
    ) -> None:
        self.source, self._options, self._differentiable = graph, options, differentiable
        self.graph, self.checks = numerics.discharge_checks(graph)
        self.context, self.x64 = options.context, jax.enable_x64.value
        self._variants: dict[tuple[Target, bool], Variant] = {}
        self._stored: dict[Target, tuple[Preparation, StoredProgram]] = {}

    def variant(self, target: Target, for_gradients: bool = False) -> Variant:
        key = target, for_gradients and self._differentiable is not None
        if key not in self._variants:
            with jax.enable_x64(self.x64):
                graph = self._options.rewritten(self._for_gradients() if key[1] else self.graph, target)
            self._variants.setdefault(key, Variant(graph, target, self.context))
        return self._variants[key]

    def direct(self, target: Target, arrays: Sequence[Tensor]) -> Callable[..., Sequence[jax.Array]]:
        """The program of a direct call on arrays like these: the prepared weights, and then the inputs."""
        stored = self._from_disk(target)
        return (stored and stored[1].compiled_for(arrays)) or self.variant(target).ready_for(arrays)

    def _from_disk(self, target: Target) -> tuple[Preparation, StoredProgram] | None:
        """What a direct call prepares, and its program, if the disk may keep them."""
        options, is_debugging = self._options, jax.debug_nans.value or jax.debug_infs.value
        if is_debugging or getattr(jax.config, "jax_disable_jit", False) or not options.is_storable:
            return None
        if not (disk.folder() and jax.sharding.get_abstract_mesh().empty):
            return None
        if target not in self._stored:
            key = self.source.digest, target, self.context, self.x64, options.dtype, options.optimize
            values = disk.remembered(lambda: key, lambda: self.variant(target).preparation.values)
            source = partial(Executable.variant, weakref.proxy(self), target)
            self._stored.setdefault(target, (Preparation(values, self.context), StoredProgram(key, source)))
        return self._stored[target]

    def _for_gradients(self) -> Graph:
        assert self._differentiable is not None
        count, (graph, _) = len(self.source.outputs), numerics.discharge_checks(self._differentiable())
        code = core.replay(Graph(self.graph.inputs, self.graph.outputs[count:]), graph.inputs)
        return Graph(graph.inputs, (*graph.outputs[:count], *code))

    def with_kernels(self, target: Target) -> Target:
        """The target with generated kernels, if this machine, the options and JAX's settings allow them."""
        options, is_debugging = self._options, jax.debug_nans.value or jax.debug_infs.value
        if not (options.kernels and options.optimize and self._keeps_types):
            return target
        if target.platform != "cpu" or target.is_partitioned or not jax.sharding.get_abstract_mesh().empty:
            return target
        return (
            target
            if is_debugging or self._has_gradient
            else replace(target, kernels=host.processor(target.cores))
        )

    @cached_property
    def _keeps_types(self) -> bool:
        """Whether each tensor that a kernel could take has its declared type, and not the one of `dtype=`."""
        dtype = self._options.dtype
        return dtype is None or (dtype == core.dtypes.FLOAT32 and not numerics.has_float16(self.graph))

    @cached_property
    def _has_gradient(self) -> bool:
        return any(isinstance(node.op, core.Grad) for node in self.graph.all_nodes())

    def bound(
        self, weights: Weights, inputs: Iterable[object], *, is_direct: bool, runs_next: bool = False
    ) -> "Bound":
        """Picks the likeliest target, and prepares the weights for it.

        `runs_next` says that the direct program is about to run as it is, and not under `vmap`.
        Under a trace only a frozen model gets kernels here. It also gets the weights that derivatives use.
        """
        target = target_of((*inputs, *weights.committed))
        if is_direct:
            target = self.with_kernels(target)
            stored = self._from_disk(target)
            preparation = stored[0] if stored else self.variant(target).preparation
            variant = self._variants.get((target, False))  # the disk may have spared it
            if runs_next and variant and preparation.largest < _LARGE_PACKING:
                variant.order_kernels()
            return Bound(weights.prepared(preparation), {}, self, target, is_direct)
        raw, options = weights.raw(self.graph, self.context), self._options
        target = replace(target, is_lean=options.remat is not None or options.product_type is not None)
        is_frozen = any(x.size >= _LARGE_WEIGHT for x in weights.frozen.values())
        if not is_frozen and any(is_traced(x) and x.size >= _LARGE_WEIGHT for x in raw.values()):
            target = replace(target, keeps_weights=False)
        prepared = weights.prepared(self.variant(target).preparation)
        if weights.frozen and weights.is_traced and target.keeps_weights and not target.is_lean:
            target = self.with_kernels(target)
            prepared = prepared | weights.prepared(self.variant(target).preparation)
        return Bound(prepared, raw, self, target, is_direct)

    def split(self, results: Sequence[jax.Array]) -> "Results":
        outputs = list(results)
        return Results(outputs, outputs.pop() if self.checks else None)


class Results(NamedTuple):
    outputs: list[jax.Array]
    fault: jax.Array | None  # 0, or the number of the check that failed. None if there are no checks


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Bound:
    """An executable with its weights, as a pytree and a function of its inputs."""

    prepared: Mapping[str, Tensor]  # by expression key
    raw: Mapping[str, Tensor]  # by name
    executable: Executable = field(metadata={"static": True})
    target: Target = field(metadata={"static": True})
    is_direct: bool = field(metadata={"static": True})  # no trace is around, so the target is certain

    def __call__(self, inputs: Sequence[Tensor], sizes: Mapping[str, int] | None = None) -> Results:
        """Adds the stage to the current trace. `sizes` has JAX's dims, in a shape-polymorphic export."""
        executable, likeliest = self.executable, self.target
        variant = executable.variant(likeliest)
        if self.is_direct:
            prepared = (self.prepared[key] for key in variant.preparation.values)
            return executable.split(variant.flat(*prepared, *inputs))
        leaves, tree = jax.tree.flatten((list(inputs), self.prepared, self.raw))

        def onnx_model(use: Use, arrays: Sequence[jax.Array]) -> Sequence[jax.Array]:
            other = replace(
                TARGETS[use.platform], keeps_weights=likeliest.keeps_weights, is_lean=likeliest.is_lean
            )
            target = likeliest if use.platform == likeliest.platform else other
            if use.is_partitioned and use.platform == "cpu":
                target = replace(target, is_partitioned=True)
            if use != Use("cpu"):
                target = replace(target, kernels=None)
            own = executable.variant(target, use.for_gradients)
            sized = partial(onnx_model_traced, own.graph, replace(executable.context, sizes=sizes or {}))
            results: list[jax.Array] = (sized if sizes else own.traced)(*jax.tree.unflatten(tree, arrays))
            return results

        opens = executable.x64 or not variant.has_wide_derivatives
        stage = Deferred(onnx_model, likeliest.platform, variant.is_wide, opens, watches_program=True)
        return executable.split(stage(*leaves))


@dataclass(frozen=True)
class LateBound:
    """An executable with concrete weights, for a trace. It binds them once it knows what the trace is for."""

    store: Store
    executable: Executable
    weights: Weights

    @staticmethod
    def of(
        store: Store, executable: Executable, weights: Weights, inputs: Sequence[Tensor]
    ) -> "LateBound | None":
        """None if the stage can have no kernels in this trace."""
        traced = [x for x in inputs if is_traced(x)]
        if weights.is_traced or any(types.is_wide(x.dtype) and not executable.x64 for x in traced):
            return None
        if any(not jax.typeof(x).sharding.mesh.empty for x in traced):
            return None
        target = executable.with_kernels(target_of((*inputs, *weights.committed)))
        return LateBound(store, executable, weights) if target.kernels else None

    def __call__(self, inputs: Sequence[Tensor]) -> Results:
        forms = TwoForms(partial(self._run, is_fast=True), partial(self._run, is_fast=False))
        return self.executable.split(
            self.weights.forms.setdefault(self.executable, forms)(list(map(as_operand, inputs)))
        )

    def _run(self, inputs: Sequence[jax.Array], *, is_fast: bool) -> list[jax.Array]:
        bound = self.executable.bound(self.weights, inputs, is_direct=is_fast)
        outputs, fault = jitted(self.store, Bound.__call__, [], [bound], is_nested=True)(bound, list(inputs))
        return outputs if fault is None else [*outputs, fault]


def executable_for(
    store: Store, options: Options, graph: Graph, differentiable: Callable[[], Graph] | None = None
) -> Executable:
    key = graph.digest, differentiable is None, jax.enable_x64.value, options.context.precision
    return store.compiled(key, lambda: Executable(graph, options, differentiable), partial(_size, graph))


def _size(*graphs: Graph) -> int:
    """The cost of a program in the store, in core nodes."""
    return max(sum(1 for graph in graphs for _ in graph.all_nodes()), MAX_COMPILED_NODES // MAX_EXECUTABLES)


def run_directly(executable: Executable, weights: Weights, inputs: Sequence[Tensor]) -> Results:
    """Runs on concrete arrays. It does so even inside a trace, so that a shape can depend on the results."""
    with jax.core.eval_context():
        bound = executable.bound(weights, inputs, is_direct=True, runs_next=True)
        arrays = [*bound.prepared.values(), *map(types.whole, inputs)]
        return executable.split(executable.direct(bound.target, arrays)(*arrays))


@uncollected()
def run_traced(
    store: Store, executable: Executable, weights: Weights, inputs: Sequence[Tensor], sizes: Mapping[str, int]
) -> Results:
    """Adds a stage to the caller's trace."""
    inputs = list(map(types.whole, inputs))
    if not sizes and (late := LateBound.of(store, executable, weights, inputs)):
        return late(inputs)
    bound = executable.bound(weights, inputs, is_direct=False)
    return bound(inputs, sizes) if sizes else jitted(store, Bound.__call__, [], [bound])(bound, inputs)


def run_checked(
    store: Store, options: Options, executable: Executable, weights: Weights, inputs: Sequence[Tensor]
) -> list[jax.Array]:
    """Runs directly, and raises if a check fails. Only then does a second program look for the value."""
    outputs, fault = run_directly(executable, weights, inputs)
    if fault is not None and (code := fault.item()):
        search = executable_for(store, options, numerics.offending_value(executable.source, code))
        (value,), _ = run_directly(search, weights, inputs)
        raise InputError(faults.describe(executable.checks[code - 1], str(value.item())))
    return outputs


def jitted(
    store: Store,
    function: Callable[..., _Result],
    static: Sequence[Hashable],
    uses: Sequence[Bound],
    *key: Hashable,
    is_nested: bool = False,
) -> Callable[..., _Result]:
    """Compiles a function of its `static` first arguments and some executables, for the store to own.

    `key` has what else would compile it again.
    """
    options = compiler_options(uses[0].target) if uses and uses[0].is_direct and not is_nested else None

    def onnx_model(*arguments: object) -> _Result:  # a new function, since JAX's programs last as long as it
        return function(*static, *arguments)

    stages = tuple((x.executable, x.target, x.is_direct) for x in uses)
    nodes = partial(_size, *(x.executable.graph for x in uses))
    return store.compiled(
        (function, *static, stages, is_nested, *key),
        partial(jax.jit, onnx_model, compiler_options=options),
        nodes,
    )
