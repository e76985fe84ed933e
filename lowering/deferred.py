"""A JAX primitive for a function whose form is chosen when JAX lowers it, and which may use 64-bit types.

A trace does not know its platform, and JAX keeps traces and lowers them again for each export. So the
primitive holds the function itself. It is traced at once for the likeliest platform, which gives its types,
and for another platform only when a program is lowered for that one.

JAX applies its rules for `vmap`, derivatives and lowering under the caller's `jax_enable_x64`, and with that
off they narrow 64-bit values. The primitive's rules turn it on while they work on a function that needs it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Primitive, jaxpr_as_fun
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import ad, batching, mlir
from jax.typing import ArrayLike

from onnx2jax.core.collector import uncollected

Platform: TypeAlias = Literal["cpu", "gpu", "tpu"]
Arrays: TypeAlias = Sequence[jax.Array]


class Use(NamedTuple):
    """What a deferred function is being traced for."""

    platform: Platform
    for_gradients: bool = False
    # These two are set only if the Deferred has `watches_program`.
    is_export: bool = False
    is_partitioned: bool = False  # whether the program runs on several devices


@dataclass(frozen=True, eq=False, repr=False)
class Deferred:
    """A function of a `Use` and a list of arrays, whose results have the same types for every use."""

    function: Callable[[Use, Arrays], Arrays]
    platform: Platform  # the platform that it will most likely be lowered for
    x64: bool = False  # whether it needs 64-bit types
    # Whether derivatives may trace it into the caller's program. JAX then keeps what the backward pass needs.
    # Otherwise that pass repeats the forward one, and XLA merges the two where they are in one program.
    opens: bool = False
    watches_program: bool = False
    node: str | None = None  # the ONNX node to name if jax_debug_nans stops in a derivative
    is_derivative: bool = False

    def __call__(self, *arrays: ArrayLike) -> list[jax.Array]:
        own, operands = replace(self, x64=self.x64 or jax.enable_x64.value), list(map(as_operand, arrays))
        with jax.enable_x64(own.x64):
            jaxpr = jax.make_jaxpr(partial(self.function, Use(self.platform)))(operands)
        return list(_primitive.bind(*operands, deferred=own, jaxpr=jaxpr))

    def of(self, function: Callable[[Use, Arrays], Arrays]) -> "Deferred":
        """A Deferred of another function with the same settings, except that `opens` is off."""
        return replace(self, function=function, opens=False)

    def __repr__(self) -> str:
        return self.platform


def as_operand(x: ArrayLike) -> jax.Array:
    return x if isinstance(x, jax.Array) else jnp.asarray(x)


_primitive = Primitive("deferred")
_primitive.multiple_results = True


def _run(*arrays: jax.Array, deferred: Deferred, jaxpr: ClosedJaxpr) -> Arrays:
    try:
        with jax.enable_x64(deferred.x64):
            return deferred.function(Use(deferred.platform), arrays)
    except FloatingPointError as error:
        if deferred.node is None or not deferred.is_derivative:
            raise
        raise FloatingPointError(f'the derivative of node "{deferred.node}": {error}') from None


def _types(*_: object, deferred: Deferred, jaxpr: ClosedJaxpr) -> tuple[object, object]:
    return jaxpr.out_avals, jaxpr.effects


def use_of(platform: Platform, ctx: mlir.LoweringRuleContext) -> Use:
    """The use of the program that is being lowered."""
    module = ctx.module_context
    is_partitioned = getattr(module.axis_context, "num_devices", None) != 1  # `shard_map` has a mesh instead
    return Use(platform, is_export=module.lowering_parameters.for_export, is_partitioned=is_partitioned)


@uncollected()
def _lower(
    platform: Platform, ctx: mlir.LoweringRuleContext, *operands: Any, deferred: Deferred, jaxpr: ClosedJaxpr
) -> Any:
    use = use_of(platform, ctx) if deferred.watches_program else Use(platform)

    def function(*arrays: jax.Array) -> Arrays:
        traced: Callable[..., Arrays] = jaxpr_as_fun(jaxpr)
        return traced(*arrays) if use == Use(deferred.platform) else deferred.function(use, arrays)

    if ctx.dim_var_values and deferred.x64 != jax.enable_x64.value:
        ctx = _with_sizes_of(64 if deferred.x64 else 32, ctx)
    with jax.enable_x64(deferred.x64):
        return mlir.lower_fun(function, multiple_results=True)(ctx, *operands)


def _with_sizes_of(bits: int, ctx: mlir.LoweringRuleContext) -> mlir.LoweringRuleContext:
    """The lowering context with its symbolic sizes converted to integers of `bits` bits.

    An export passes its symbolic sizes and its platform to each function as the default integer type, which
    changes with x64.
    """
    scalar = ir.RankedTensorType.get([], ir.IntegerType.get_signless(bits))
    result: mlir.LoweringRuleContext = ctx.replace(
        dim_var_values=[stablehlo.convert(scalar, size) for size in ctx.dim_var_values],
        module_context=ctx.module_context.replace(lowering_cache={}, cached_primitive_lowerings={}),
    )
    return result


mlir.register_lowering(_primitive, partial(_lower, "gpu"))
mlir.register_lowering(_primitive, partial(_lower, "cpu"), platform="cpu")
mlir.register_lowering(_primitive, partial(_lower, "tpu"), platform="tpu")


def _batch(
    arrays: Arrays, axes: Sequence[int | None], *, deferred: Deferred, jaxpr: ClosedJaxpr
) -> tuple[Arrays, Sequence[int]]:
    def mapped(use: Use, arrays: Arrays) -> Arrays:
        return jax.vmap(partial(deferred.function, use), [list(axes)])(list(arrays))

    results = replace(deferred, function=mapped)(*arrays)
    return results, [0] * len(results)


def replacing(arrays: Arrays, places: Sequence[int], others: Arrays) -> list[jax.Array]:
    """A copy of `arrays` in which `others` replace the items at the indices `places`."""
    given = dict(zip(places, others, strict=True))
    return [given.get(i, x) for i, x in enumerate(arrays)]


@uncollected()
def _jvp(
    primals: Arrays, tangents: Arrays, *, deferred: Deferred, jaxpr: ClosedJaxpr
) -> tuple[Arrays, Arrays]:
    moving = [i for i, change in enumerate(tangents) if not isinstance(change, ad.Zero)]
    floats = [i for i, y in enumerate(jaxpr.out_avals) if jnp.issubdtype(y.dtype, jnp.inexact)]
    changes, count, end = [tangents[i] for i in moving], len(primals), len(primals) + len(moving)

    def values(use: Use, arrays: Arrays) -> Arrays:
        return deferred.function(use._replace(for_gradients=True), arrays[:count])

    def both(use: Use, arrays: Arrays) -> tuple[Arrays, Arrays]:
        def by_moving(moved: Arrays) -> tuple[Arrays, Arrays]:
            results = values(use, replacing(arrays, moving, moved))
            return [results[i] for i in floats], results

        _, moved, results = jax.jvp(
            by_moving, ([arrays[i] for i in moving],), (list(arrays[count:end]),), has_aux=True
        )
        return results, moved

    def derivatives(use: Use, arrays: Arrays) -> Arrays:
        return both(use, arrays)[1]

    def routed(use: Use, arrays: Arrays) -> Arrays:
        """The tangents for the likeliest platform, and then the derivatives on any other. The rest are 0."""
        if use.platform == deferred.platform:
            return [*arrays[count:], *(ad.zeros_like_aval(jaxpr.out_avals[i]) for i in floats)]
        return [*map(jnp.zeros_like, arrays[count:]), *derivatives(use, arrays)]

    def unless_likely(function: Callable[[Use, Arrays], Arrays], start: int) -> Deferred:
        """Defers `function`, but on the likeliest platform just returns the operands from `start` on."""
        return deferred.of(
            lambda use, xs: xs[start:] if use.platform == deferred.platform else function(use, xs)
        )

    results: Arrays
    moved: Arrays
    if not floats:
        results, moved = deferred(*primals), ()
    elif not deferred.opens:
        results = deferred.of(values)(*primals)
        moved = replace(deferred.of(derivatives), is_derivative=True)(*primals, *changes)
    else:
        # The function is traced into the caller's program for the likeliest platform. On any other, that
        # trace gets zero tangents and its results are replaced, so it is dead code.
        passed = deferred.of(routed)(*primals, *changes)
        results, moved = both(Use(deferred.platform), [*primals, *passed[: len(moving)]])
        results = unless_likely(values, count)(*primals, *results)
        elsewhere = unless_likely(lambda _, xs: xs[: len(floats)], len(floats))
        moved = elsewhere(*passed[len(moving) :], *moved)
    zeros: Any = [ad.Zero(jax.typeof(y).to_tangent_aval()) for y in results]
    return results, replacing(zeros, floats, moved)


@uncollected()
def transpose(cotangents: Arrays, *operands: Any, deferred: Deferred, **_: object) -> list[Any]:
    linear = {i: x.aval for i, x in enumerate(operands) if ad.is_undefined_primal(x)}
    known = [i for i in range(len(operands)) if i not in linear]
    used = [i for i, cotangent in enumerate(cotangents) if not isinstance(cotangent, ad.Zero)]
    nothing: list[Any] = [None] * len(operands)

    def transposed(use: Use, arrays: Arrays) -> Arrays:
        def by_linear(*xs: jax.Array) -> Arrays:
            results = deferred.function(
                use, replacing(replacing(nothing, known, arrays[: len(known)]), list(linear), xs)
            )
            return [results[i] for i in used]

        return list(jax.linear_transpose(by_linear, *linear.values())(list(arrays[len(known) :])))

    if not used:
        return nothing
    results = deferred.of(transposed)(*(operands[i] for i in known), *(cotangents[i] for i in used))
    return replacing(nothing, list(linear), results)


_primitive.def_impl(_run)
_primitive.def_effectful_abstract_eval(_types)
batching.primitive_batchers[_primitive] = _batch
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = transpose
