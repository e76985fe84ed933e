"""Error messages for symbolic sizes that JAX refuses. Where possible they name a constraint to add."""

import re
from collections.abc import Mapping
from contextlib import suppress

import jax

from onnx2jax import core
from onnx2jax.core import Size
from onnx2jax.lowering import symbolic

_COMPARISON = re.compile(r"comparison '([^']*)' ([<>]=?) '([^']*)' is inconclusive")
_WANTED = {"<=": "<=", ">=": ">=", "<": ">=", ">": "<="}  # a strict one tests for a fault, so it is negated


def unproved(node: core.Node, sizes: Mapping[str, int], error: Exception) -> str:
    """The message for a node whose sizes JAX refuses."""
    reason = str(error).splitlines()[0].rstrip(".")
    if comparison := _COMPARISON.search(reason):
        left, relation, right = comparison.groups()
        return needs(f"{left} {_WANTED[relation]} {right}")
    if constraint := _settling(node, sizes):
        return needs(constraint)
    return (
        f"cannot tell that the symbolic sizes fit ({reason}). "
        "Fix those sizes, or give them expressions such as 32*h, or constraints that settle it"
    )


def needs(constraint: str) -> str:
    return f'cannot tell that the symbolic sizes fit. Fix them, or add the constraint "{constraint}"'


def _settling(node: core.Node, sizes: Mapping[str, int]) -> str | None:
    """A constraint that decides a min or max so that two of the node's sizes become equal, or None."""
    dims: list[Size] = list(dict.fromkeys(n for x in (*node.inputs, *node.outputs) for n in x.shape))
    open_pairs: dict[tuple[int, int], None] = {}

    def distinct(assumed: tuple[int, int] | None) -> int:
        def combine(kind: str, a: int, b: int) -> int:
            if kind != "broadcast" and assumed is not None and {a, b} == set(assumed):
                return assumed[kind == "max"]
            result = symbolic.combine(kind, a, b)
            if result not in (a, b) and kind != "broadcast":
                open_pairs.update({(a, b): None, (b, a): None})
            return result

        with suppress(jax.errors.InconclusiveDimensionOperation):
            return len({symbolic.evaluate(n, sizes, combine) for n in dims})
        return len(dims) + 1

    count = distinct(None)
    for small, large in list(open_pairs):
        if distinct((small, large)) < count:
            return f"{large} >= {small}" if isinstance(small, int) else f"{small} <= {large}"
    return None
