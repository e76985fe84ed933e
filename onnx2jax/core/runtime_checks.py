"""Conditions on a tensor's values that only a run can decide, such as that an index is in range."""

from dataclasses import dataclass

from onnx2jax.core.checks import check_shape
from onnx2jax.core.dtypes import Array
from onnx2jax.core.elementwise import Elementwise, check_kind
from onnx2jax.core.errors import ShapeError
from onnx2jax.core.graph import Node, TensorType, Value, apply


@dataclass(frozen=True)
class Check(Elementwise):
    """Returns its first operand. The call is in error wherever the second, a boolean, is false.

    `problem` is a sentence with one `{}` for the offending element. A check counts only if its code runs, so
    it never leaves its loop or branch. `numerics.discharge_checks` turns a graph's checks into an output.
    """

    problem: str

    def infer(self, *operands: TensorType) -> TensorType:
        x, ok = operands
        check_kind("a condition", ok, "b")
        check_shape("the condition of a check", ok, x.shape)
        return x

    def fold(self, *operands: Array) -> Array | None:
        x, ok = operands
        return x if ok.all() else None

    def message(self, element: object) -> str:
        return self.problem.replace("{}", str(element))


def check(x: Value, ok: Value, problem: str) -> Value:
    """`x`, with a Check that `ok` holds for each element. If it is known not to, this raises ShapeError.

    A known `x` is returned as it is, so that it goes on folding. If `ok` then depends on a symbolic size,
    the expansion on concrete sizes decides it.
    """
    op = Check(problem)
    op.infer(x.type, ok.type)
    if ok.data is not None and not ok.data.all():
        raise ShapeError(op.message("a value" if x.data is None else x.data[~ok.data].flat[0]))
    return x if x.data is not None or ok.data is not None else apply(op, x, ok)


def holds_check(node: Node) -> bool:
    """True if the node is a Check, or has one in a body at any depth."""
    if isinstance(node.op, Check):
        return True
    return any(holds_check(inner) for body in node.op.bodies.values() for inner in body.nodes)
