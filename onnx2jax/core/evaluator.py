"""Runs core ops in NumPy, for work that XLA cannot do or that is too small to be worth a compilation.

It serves large constant tables, small weights, and the ops on strings that run between programs. Each op's
arithmetic is its `fold`, which `apply` also uses on small known operands.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from onnx2jax.core.dim import is_static
from onnx2jax.core.dtypes import Array
from onnx2jax.core.errors import Error
from onnx2jax.core.escape import Barrier, Host
from onnx2jax.core.graph import (
    MAX_PRECOMPUTED_SIZE,
    Constant,
    Node,
    Value,
    ancestors,
    apply,
    holds_dims,
)
from onnx2jax.core.linear import Dot


def evaluate_in_numpy(
    outputs: Iterable[Value], given: Mapping[Value, Array], admits: Callable[[Value], bool]
) -> dict[Value, Array]:
    """Computes as much of `outputs` as NumPy can, starting from the arrays in `given`.

    The result holds `given`, and each value on the way that NumPy has a rule for and that `admits` accepts.
    """
    arrays = dict(given)
    for node in ancestors(outputs, given):
        if all(x in arrays for x in node.inputs) and all(map(admits, node.outputs)):
            try:
                with np.errstate(all="ignore"):
                    results = zip(node.outputs, _run(node, [arrays[x] for x in node.inputs]), strict=False)
                    arrays.update(
                        (y, np.asarray(array, y.dtype)) for y, array in results if array is not None
                    )
            except Error as error:
                raise type(error)(f'node "{node.origin}": {error}') from None
    return arrays


def _run(node: Node, operands: Sequence[Array]) -> Sequence[Array | None]:
    """Computes one node in NumPy. The ops that `apply` must not fold have no `fold`, and are handled here."""
    match node.op:
        case Host(function):
            return function(*operands)
        case Constant():
            return [node.outputs[0].data]
        case Barrier():
            return operands
        case Dot(contract, batch=((), ()), dtype=None):
            return [np.tensordot(operands[0], operands[1], contract)]
    return [node.op.fold(*operands)]


def precompute(value: Value) -> Value:
    """`value` as a constant, if NumPy can compute it: for a table larger than `apply` folds."""

    def is_table(x: Value) -> bool:
        fits = is_static(x.shape) and max((x.size, *x.shape)) <= MAX_PRECOMPUTED_SIZE
        return fits and not holds_dims(x) and not isinstance(x.op, Host)

    if value.data is not None or value.node.varies:
        return value
    data = evaluate_in_numpy([value], {}, is_table).get(value)
    return value if data is None else apply(Constant(data, value.dtype))
