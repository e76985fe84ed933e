"""The JAX primitive of a kernel. LLVM is imported only when the first kernel needs its code.

It has no derivative. Derivatives, exports and other platforms get a graph that has no kernels.
"""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from onnx2jax import core
from onnx2jax.core.collector import uncollected
from onnx2jax.core.kernels.ops import Kernel, Panels, ToPanels, ToWinograd
from onnx2jax.core.kernels.views import RESULT, Run, View, merged
from onnx2jax.lowering.context import Context, Lowered, lower

_Part = TypeVar("_Part")
_primitive = Primitive("kernel")
_primitive.multiple_results = True


def kernel_calls(graph: core.Graph) -> list[tuple[Kernel, int]]:
    """The distinct kernels of a graph, each with the number of its operands."""
    return list({(x.op, len(x.inputs)): None for x in graph.all_nodes() if isinstance(x.op, Kernel)})


class OrderedCode:
    """Starts to make the code of some kernels, and keeps it for as long as this object lasts."""

    @uncollected()
    def __init__(self, calls: Sequence[tuple[Kernel, int]]) -> None:
        self._leases: Sequence[object] = ()
        if calls:
            from onnx2jax.lowering.kernels.library import leases

            self._leases = leases(calls)

    def wait(self) -> None:
        """Returns when the code has been made."""
        if self._leases:
            from onnx2jax.lowering.kernels.library import library

            library().wait()


@lower.register
def _kernel(op: Kernel, context: Context, *operands: jax.Array) -> Lowered:
    return list(_primitive.bind(*operands, op=op))


@lower.register
def _to_panels(op: ToPanels, context: Context, x: jax.Array) -> Lowered:
    x = x.reshape(len(x), -1, x.shape[-1])
    groups, rows, columns = x.shape
    if columns < op.width:
        x = jnp.pad(x, ((0, 0), (0, 0), (0, op.width - columns)))
    elif columns % op.width:
        x = jnp.concatenate([x[..., : columns - columns % op.width], x[..., -op.width :]], 2)
    return x.reshape(groups, rows // op.word, op.word, -1, op.width).transpose(0, 3, 1, 4, 2)


@lower.register
def _to_winograd(op: ToWinograd, context: Context, x: jax.Array) -> Lowered:
    taps = x.reshape(x.shape[1], 9, -1, x.shape[3]).astype(np.float32)
    return jnp.einsum("mt,ptdc->pmdc", op.factors(), taps, precision="highest")


def _types(*operands: object, op: Kernel) -> list[jax.core.ShapedArray]:
    return [jax.core.ShapedArray(core.static(y.shape), y.dtype) for y in op.results]


def _run(*operands: jax.Array, op: Kernel) -> Sequence[jax.Array]:
    with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        results: Sequence[jax.Array] = jax.jit(partial(_primitive.bind, op=op))(*operands)
    return results


def _lower(ctx: mlir.LoweringRuleContext, *operands: Any, op: Kernel) -> Any:
    from onnx2jax.lowering.kernels import library

    (lease,) = library.leases([(op, len(operands))])
    ctx.module_context.add_keepalive(lease)
    ctx = ctx.replace(avals_out=[*ctx.avals_out, jax.core.ShapedArray((lease.scratch,), np.uint8)])
    return jax.ffi.ffi_lowering(library.TARGET)(ctx, *operands, digest=np.int64(lease.digest))[:-1]


def _batch(
    operands: Sequence[jax.Array], axes: Sequence[int | None], *, op: Kernel
) -> tuple[Sequence[jax.Array], Sequence[int]]:
    """A batch adds to the kernel's count. If its weights differ, the kernel runs once for each example."""
    arrays = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(operands, axes, strict=True)]
    mapped = {i: arrays[i] for i, axis in enumerate(axes) if axis is not None}
    size, has_mapped_weights = len(next(iter(mapped.values()))), False
    steps = {i: x.size // max(size, 1) for i, x in mapped.items()}
    steps |= {RESULT - i: int(core.product(y.shape)) for i, y in enumerate(op.results)}

    def batched(part: _Part) -> _Part:
        nonlocal has_mapped_weights
        if isinstance(part, View):
            rows = merged([Run(size, steps.get(part.operand, 0)), *part.rows])
            return cast(_Part, dataclasses.replace(part, rows=rows))
        has_mapped_weights |= isinstance(part, Panels) and part.operand in mapped
        if isinstance(part, tuple):
            return cast(_Part, getattr(part, "_make", tuple)(map(batched, part)))
        if dataclasses.is_dataclass(part) and not isinstance(part, type):
            return dataclasses.replace(
                part, **{x.name: batched(getattr(part, x.name)) for x in dataclasses.fields(part)}
            )
        return part

    def one(example: dict[int, jax.Array]) -> Sequence[jax.Array]:
        return list(_primitive.bind(*(example.get(i, x) for i, x in enumerate(arrays)), op=op))

    types = tuple(core.TensorType(y.dtype, (size, *y.shape)) for y in op.results)
    whole = dataclasses.replace(batched(op), count=size * op.count, results=types)
    results = (
        jax.lax.map(one, mapped) if has_mapped_weights or not size else _primitive.bind(*arrays, op=whole)
    )
    return results, [0] * len(results)


_primitive.def_impl(_run)
_primitive.def_abstract_eval(_types)
mlir.register_lowering(_primitive, _lower, platform="cpu")
batching.primitive_batchers[_primitive] = _batch
