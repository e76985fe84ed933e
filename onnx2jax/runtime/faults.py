"""What becomes of a failed check, such as an index out of range, where no error can be raised.

It is the outputs that are marked, since a NaN further in is lost in a comparison, a cast or a shape.
"""

from collections.abc import Sequence
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap
from jax.experimental import checkify
from jax.extend.core import Primitive, no_effects

from onnx2jax import core
from onnx2jax.core import InputError, Node, dtypes
from onnx2jax.core.text import plain
from onnx2jax.lowering.deferred import Deferred, Use

_Tree = TypeVar("_Tree")


def describe(check: Node, value: str = "(traced)") -> str:
    """The message of a failed check, with its node's name."""
    assert isinstance(check.op, core.Check)
    problem = check.op.problem.replace("{}", value, 1)
    return f'node "{plain(check.origin)}": {problem}' if check.origin else problem


def shows_marks(dtype: dtypes.DType) -> bool:
    """Whether a mark stands out. A narrow integer's extremes are ordinary values, such as a white pixel."""
    return dtype in dtypes.STANDARD_FLOATS or (dtype.kind in "iuc" and dtype.itemsize >= 4)


def marked(y: jax.Array, valid: jax.Array) -> jax.Array:
    """`y`, or where `valid` is false, NaN or the extreme of a type that has none."""
    if y.dtype in dtypes.STANDARD_FLOATS or y.dtype.kind == "c":
        return y * jnp.where(valid, 1, np.nan).astype(y.dtype)  # a product, so that gradients are NaN too
    if dtypes.is_float(y.dtype):
        return jnp.where(valid, y, np.array(np.nan).astype(y.dtype))
    return jnp.where(valid, y, np.array(dtypes.finite_range(y.dtype)[not dtypes.is_signed(y.dtype)], y.dtype))


def marked_outputs(outputs: _Tree, faults: Sequence[tuple[jax.Array, Sequence[Node]]]) -> _Tree:
    """Marks all of a call's outputs. If none could show that, the program stops with an error instead."""
    is_visible = any(isinstance(y, jax.Array) and shows_marks(y.dtype) for y in jax.tree.leaves(outputs))
    codes = [
        reported(code if is_visible else _raising(tuple(map(describe, checks)), code), checks)
        for code, checks in faults
    ]
    valid = jnp.stack(codes).max() == 0
    result: _Tree = jax.tree.map(lambda y: marked(y, valid) if isinstance(y, jax.Array) else y, outputs)
    return result


@partial(jax.jit, static_argnums=0)
def _raising(messages: Sequence[str], code: jax.Array) -> jax.Array:
    """Passes the code through a callback that raises on a fault. An export can hold no callback."""

    def callback(codes: dtypes.Array) -> dtypes.Array:
        if worst := np.asarray(codes).max(initial=0):
            raise InputError(messages[worst - 1])
        return codes

    def check(use: Use, codes: Sequence[jax.Array]) -> Sequence[jax.Array]:
        if use.is_export:
            return codes
        return [jax.pure_callback(callback, *codes, *codes, vmap_method="expand_dims")]

    return Deferred(check, "cpu", watches_program=True)(code)[0]


def reported(code: jax.Array, checks: Sequence[Node]) -> jax.Array:
    """Tells `checkify` of a fault's code, and returns the code."""
    _report(tuple(map(describe, checks)), code)
    return code


class _Twin(Primitive):
    """Stands for checkify's own primitive, whose effect would slow every `jit` around it and stop an export.

    It is equal to that primitive, so checkify finds its rule. Elsewhere it is dead code.
    """

    multiple_results = True

    def __init__(self, original: Primitive) -> None:
        self._original = original
        super().__init__(original.name)
        for define in (self.def_impl, self.def_abstract_eval):
            define(lambda *_, **__: [])  # type: ignore[no-untyped-call]

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._original

    def __hash__(self) -> int:
        return hash(self._original)


@custom_vmap
def _over_batch(code: jax.Array) -> jax.Array:
    """One code for a whole batch, since mapping a `_Twin` would bring back the original."""
    return code


_over_batch.def_vmap(lambda size, batched, codes: (_over_batch(codes.max(initial=0)), False))


@partial(jax.jit, static_argnums=0)
def _report(messages: Sequence[str], code: jax.Array) -> None:
    def check(code: jax.Array) -> None:
        for number, message in enumerate(messages, start=1):
            checkify.debug_check(code != number, message.replace("{", "{{").replace("}", "}}"))

    code = _over_batch(code)
    traced = jax.make_jaxpr(check)(code)
    steps = [
        x.replace(primitive=_Twin(x.primitive), effects=no_effects) if x.effects else x for x in traced.eqns
    ]
    jax.core.eval_jaxpr(traced.jaxpr.replace(eqns=steps, effects=no_effects), traced.consts, code)
