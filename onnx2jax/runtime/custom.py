"""A user's JAX function as an operator, with its shapes from `jax.eval_shape`."""

from collections.abc import Callable, Sequence

import jax

from onnx2jax import core
from onnx2jax.core import Dim, InputError, Size, TensorType, Undecided, Value
from onnx2jax.lowering import Context
from onnx2jax.lowering.types import edge_dtype, is_wide
from onnx2jax.ops.registry import Operator


def custom_operator(function: Callable[..., object]) -> Operator:
    def expand(*inputs: Value | None, output_count: int, **attributes: object) -> tuple[Value, ...]:
        present = [x for x in inputs if x is not None]

        def call(*arrays: jax.Array) -> Sequence[object]:
            rest = iter(arrays)
            results = function(*(None if x is None else next(rest) for x in inputs), **attributes)
            return results if isinstance(results, tuple | list) else [results]

        results = _result_types(call, present)
        if len(results) < output_count:
            raise InputError(f"its function in custom_ops returns {len(results)} values, not {output_count}")
        return core.apply_many(core.Custom(call, results), *present)

    return Operator(expand, since=1)


def _result_types(call: Callable[..., Sequence[object]], inputs: Sequence[Value]) -> tuple[TensorType, ...]:
    dims = list({size: None for x in inputs for size in x.shape if isinstance(size, Dim)})
    stand_ins = jax.export.symbolic_shape(",".join(f"d{i}" for i in range(len(dims)))) if dims else ()
    forth: dict[Size, object] = dict(zip(dims, stand_ins, strict=True))
    back = {str(stand_in): dim for dim, stand_in in forth.items()}
    specs = [
        jax.ShapeDtypeStruct([forth.get(n, n) for n in x.shape], Context().dtype(x.dtype)) for x in inputs
    ]
    try:
        with jax.enable_x64(jax.enable_x64.value or any(is_wide(x.dtype) for x in inputs)):
            results = jax.eval_shape(call, *specs)
    except Exception as error:
        if dims:  # the function may need concrete sizes, which a call will have
            raise Undecided("its function in custom_ops does not take symbolic sizes") from error
        raise InputError(f"its function in custom_ops failed: {error!r}") from error
    # With x64 off a result has 64 bits only if an input of its kind does.
    declared = {edge_dtype(x.dtype): x.dtype for x in reversed(inputs)}
    declared |= {x.dtype: x.dtype for x in inputs if is_wide(x.dtype)}

    def size(n: object) -> Size:
        return n if isinstance(n, int) else back[str(n)] if str(n) in back else core.unknown_size()

    return tuple(
        TensorType(declared.get(y.dtype, edge_dtype(y.dtype)), tuple(map(size, y.shape))) for y in results
    )
