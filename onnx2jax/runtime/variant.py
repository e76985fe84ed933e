"""A stage's graph for one target, with its programs for a direct call and for a trace."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import jax

from onnx2jax import core, numerics
from onnx2jax.core import Graph
from onnx2jax.core.collector import uncollected
from onnx2jax.lowering import Context, evaluate
from onnx2jax.lowering.deferred import Deferred, Use
from onnx2jax.lowering.kernels.primitive import OrderedCode, kernel_calls
from onnx2jax.rewrite.target import Target
from onnx2jax.runtime.heap import trim_heap
from onnx2jax.runtime.inputs import Tensor
from onnx2jax.runtime.prepared import Preparation, expression_keys, to_prepare


def compiler_options(target: Target) -> dict[str, int] | None:
    """The options that let XLA's loops use 512-bit vectors. Only an outermost `jit` takes such options."""
    return {"xla_cpu_prefer_vector_width": 512} if (target.platform, target.lanes) == ("cpu", 16) else None


class Variant:
    """A graph that has been rewritten for one target.

    `direct` is its program, of the prepared weights and then the inputs. `traced` is the same inside another
    program, where it derives the weights that are not prepared, and keeps what derivatives need.
    """

    def __init__(self, graph: Graph, target: Target, context: Context) -> None:
        forward = numerics.without_surrogates(graph)
        self.graph, keys = graph, to_prepare(forward)
        self.preparation = Preparation({key: x for x, key in keys.items()}, context)
        order = tuple(self.preparation.values)
        flat = Graph((*keys, *forward.inputs), forward.outputs)
        values = (*graph.inputs, *(y for node in graph.all_nodes() for y in node.outputs))
        wide = list(filter(context.is_wide, values))
        self.is_wide = is_wide = bool(wide)
        self.has_wide_derivatives = any(
            x.dtype.kind in "fc" and (x.node.varies or isinstance(x.op, core.Weight)) for x in wide
        )

        def run(_: Use | None, arrays: Sequence[Tensor]) -> list[jax.Array]:
            prepared, inputs = dict(zip(order, arrays, strict=False)), arrays[len(order) :]
            return evaluate(flat, context, [*(prepared[key] for key in keys.values()), *inputs])

        def onnx_model(*arrays: Tensor) -> list[jax.Array]:
            return Deferred(run, target.platform, x64=True)(*arrays) if is_wide else run(None, arrays)

        self.flat, self.direct = onnx_model, jax.jit(onnx_model, compiler_options=compiler_options(target))
        self.traced = jax.jit(partial(onnx_model_traced, graph, context))
        self._is_compiled = False
        self._code: OrderedCode | None = None

    def order_kernels(self) -> OrderedCode:
        """Sets LLVM to work on the direct program's kernels, so that it need not wait for the lowering."""
        self._code = self._code or OrderedCode(kernel_calls(self.graph))
        return self._code

    def compiled(self, arrays: Sequence[Tensor]) -> jax.stages.Compiled:
        """Compiles the direct program and its kernels, and frees the compilers' memory before it runs."""
        with uncollected():
            code, lowered = self.order_kernels(), self.direct.lower(*arrays)
        program = lowered.compile()
        code.wait()
        self._is_compiled = True
        trim_heap()
        return program

    def ready_for(self, arrays: Sequence[Tensor]) -> Callable[..., Sequence[jax.Array]]:
        """The direct program, which the first call compiles for arrays like these."""
        if not (self._is_compiled or getattr(jax.config, "jax_disable_jit", False)):
            self.compiled(arrays)
        return self.direct


def onnx_model_traced(
    graph: Graph,
    context: Context,
    inputs: Sequence[Tensor],
    prepared: Mapping[str, Tensor],
    raw: Mapping[str, Tensor],
) -> list[jax.Array]:
    ready = {x: prepared[key] for x, key in expression_keys(graph).items() if key in prepared}
    return evaluate(Graph((*ready, *graph.inputs), graph.outputs), context, [*ready.values(), *inputs], raw)
