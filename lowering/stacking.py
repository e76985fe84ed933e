"""Stacks the weights of many layers, and takes their gradients apart again, in a program that compiles fast.

Each is one primitive, and the other's transpose. XLA on a CPU takes about 10 ms for each distinct slice, so
there all slices of one shape are the same kernel, with its position as data.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from onnx2jax import core
from onnx2jax.lowering.checkpoints import KEEPS_BARRIERS
from onnx2jax.lowering.context import Context, Lowered, lower
from onnx2jax.lowering.sharding import varying_like

_stack, _unstack = Primitive("stack_layers"), Primitive("unstack_layers")
_unstack.multiple_results = True


@lower.register
def _stack_layers(op: core.StackLayers, context: Context, *parts: jax.Array) -> Lowered:
    result: jax.Array = _stack.bind(*varying_like(parts, parts))
    return result


def _joined(*parts: jax.Array) -> jax.Array:
    if not parts[0].ndim:
        return jnp.stack(parts)
    return lax.concatenate(parts, 0).reshape(len(parts), *parts[0].shape)


def _parts(whole: jax.Array) -> list[jax.Array]:
    return list(jnp.unstack(whole))


def _parts_at_hidden_places(whole: jax.Array) -> list[jax.Array]:
    places = list(np.arange(len(whole), dtype=np.int32))
    if KEEPS_BARRIERS:
        hidden = lax.optimization_barrier(places)
    else:
        hidden = lax.cond(lax.optimization_barrier(np.True_), lambda: places, lambda: places[::-1])
    take = jax.jit(lambda x, i: lax.dynamic_index_in_dim(x, i, keepdims=False, allow_negative_indices=False))
    return [take(whole, place) for place in hidden]


def _stack_type(*parts: Any) -> Any:
    return jax.make_jaxpr(lambda x: lax.broadcast(x, [len(parts)]))(parts[0]).out_avals[0]


def _part_types(whole: Any) -> Any:
    return jax.make_jaxpr(lambda x: x[0])(whole).out_avals * whole.shape[0]


def _stack_mapped(parts: Sequence[jax.Array], axes: Sequence[int | None]) -> tuple[jax.Array, int]:
    return jax.vmap(_joined, tuple(axes))(*parts), 0


def _unstack_mapped(wholes: Sequence[jax.Array], axes: Sequence[int]) -> tuple[list[jax.Array], list[int]]:
    parts = list(_unstack.bind(jnp.moveaxis(wholes[0], axes[0], 1)))
    return parts, [0] * len(parts)


def _stack_transposed(cotangent: jax.Array, *parts: object) -> list[jax.Array | None]:
    pairs = zip(parts, _unstack.bind(cotangent), strict=True)
    return [x if ad.is_undefined_primal(part) else None for part, x in pairs]


for _primitive, _function in ((_stack, _joined), (_unstack, _parts)):
    _primitive.def_impl(_function)
    mlir.register_lowering(_primitive, mlir.lower_fun(_function, _primitive.multiple_results))
mlir.register_lowering(_unstack, mlir.lower_fun(_parts_at_hidden_places, True), platform="cpu")
_stack.def_abstract_eval(_stack_type)
_unstack.def_abstract_eval(_part_types)
batching.primitive_batchers[_stack], batching.primitive_batchers[_unstack] = _stack_mapped, _unstack_mapped
ad.deflinear2(_stack, _stack_transposed)
ad.deflinear2(_unstack, lambda parts, _: [_stack.bind(*map(ad.instantiate_zeros, parts))])
