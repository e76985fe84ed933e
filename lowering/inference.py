"""A JAX primitive for a function that has a faster form for inference on one CPU device.

Each form closes over its own weights, and prepares them only when it is first traced. So a program holds no
weights of the form that it does not run, and a derivative never makes those of the fast one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from onnx2jax.lowering.deferred import Arrays, Deferred, Platform, Use, replacing, transpose, use_of


@dataclass(frozen=True, eq=False, repr=False)
class TwoForms:
    """Two functions of a list of arrays that give the same. `general` serves every other use."""

    fast: Callable[[Arrays], Arrays]
    general: Callable[[Arrays], Arrays]
    types: list[object] = field(default_factory=list)  # of the arrays, once it has been traced

    def __call__(self, arrays: Arrays) -> list[jax.Array]:
        return list(_primitive.bind(*arrays, forms=self))

    def __repr__(self) -> str:
        """The fast form's program, which a printed jaxpr so shows."""
        return str(jax.make_jaxpr(self.fast)(self.types))


def _types(*operands: object, forms: TwoForms) -> tuple[object, object]:
    jaxpr, forms.types[:] = jax.make_jaxpr(forms.fast)(operands), operands
    return jaxpr.out_avals, jaxpr.effects


def _lower(platform: Platform, ctx: mlir.LoweringRuleContext, *operands: Any, forms: TwoForms) -> Any:
    function = forms.fast if use_of(platform, ctx) == Use("cpu") else forms.general
    return mlir.lower_fun(lambda *arrays: function(arrays), multiple_results=True)(ctx, *operands)


def _batch(arrays: Arrays, axes: Sequence[int | None], *, forms: TwoForms) -> tuple[Arrays, Sequence[int]]:
    def mapped(function: Callable[[Arrays], Arrays], arrays: Arrays) -> Arrays:
        return jax.vmap(function, [list(axes)])(list(arrays))

    if any(not jax.typeof(x).sharding.mesh.empty for x in arrays):
        results = mapped(forms.general, arrays)
    else:
        results = TwoForms(partial(mapped, forms.fast), partial(mapped, forms.general))(arrays)
    return results, [0] * len(results)


def _jvp(primals: Arrays, tangents: Arrays, *, forms: TwoForms) -> tuple[Arrays, list[Any]]:
    moving = [i for i, change in enumerate(tangents) if not isinstance(change, ad.Zero)]
    point, change = ([[arrays[i] for i in moving]] for arrays in (primals, tangents))
    results, changes = jax.jvp(lambda moved: forms.general(replacing(primals, moving, moved)), point, change)
    return results, [ad.Zero(jax.typeof(x)) if x.dtype == jax.dtypes.float0 else x for x in changes]


def _transpose(cotangents: Arrays, *operands: Any, forms: TwoForms) -> list[Any]:
    return transpose(cotangents, *operands, deferred=Deferred(lambda _, xs: forms.general(xs), "cpu"))


_primitive = Primitive("inference")
_primitive.multiple_results = True
_primitive.def_impl(lambda *arrays, forms: forms.fast(arrays))
_primitive.def_effectful_abstract_eval(_types)
# Calls that are not inlined share one copy of the weights.
mlir.register_lowering(_primitive, partial(_lower, "gpu"), inline=False)
mlir.register_lowering(_primitive, partial(_lower, "cpu"), platform="cpu", inline=False)
batching.primitive_batchers[_primitive] = _batch
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
