"""Ops that the compiler cannot see into."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from onnx2jax.core.dtypes import STRING, Array
from onnx2jax.core.elementwise import Elementwise
from onnx2jax.core.graph import Graph, Node, Op, TensorType, Value, apply, apply_many


@dataclass(frozen=True)
class Host(Op):
    """Runs NumPy code between XLA programs, for what XLA cannot handle: strings, maps and images."""

    function: Callable[..., Sequence[Array]]
    results: tuple[TensorType, ...]

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return self.results


@dataclass(frozen=True)
class Custom(Op):
    """A user's JAX function, from arrays to a tuple of arrays."""

    function: Callable[..., Sequence[object]]
    results: tuple[TensorType, ...]

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return self.results


@dataclass(frozen=True)
class Barrier(Op):
    """The identity, but XLA must store the tensor rather than recompute it inside each user."""

    def infer(self, *operands: TensorType) -> TensorType:
        return operands[0]


@dataclass(frozen=True)
class Float32Output(Elementwise):
    """The identity, whose result is held in 32 bits even where all other floats are widened to 64."""

    def infer(self, *operands: TensorType) -> TensorType:
        return operands[0]


@dataclass(frozen=True)
class InAllExamples(Op):
    """A boolean scalar, which under `vmap` is true only if it is true in every example.

    A branch on it thus stays a branch, where one on a mapped condition would run both of its sides.
    """

    def infer(self, *operands: TensorType) -> TensorType:
        return operands[0]


@dataclass(frozen=True)
class Bilinear(Op):
    """Returns its first operand, which is `product` of the other two, with explicit graphs for gradients.

    `by_first` builds, only if it is needed, the graph from the result's gradient and the second factor to the
    first factor's gradient. `by_second` does the same for the second factor.
    """

    product: Op
    by_first: Callable[[], Graph] = field(compare=False, repr=False)
    by_second: Callable[[], Graph] = field(compare=False, repr=False)

    def infer(self, *operands: TensorType) -> TensorType:
        return operands[0]


def stored(x: Value) -> Value:
    """Makes XLA compute `x` once and keep it. It may otherwise recompute `x` in every loop that reads it."""
    return apply(Barrier(), x)


def host(
    function: Callable[..., Sequence[Array]], inputs: Sequence[Value], results: Sequence[TensorType]
) -> tuple[Value, ...]:
    """Builds a Host op. `function` takes NumPy arrays and returns one for each of `results`.

    Strings are object arrays of str. For a result whose size depends on the data, compute the size in a first
    call and `read_sizes` it.
    """
    return apply_many(Host(function, tuple(results)), *inputs)


def runs_on_host(node: Node) -> bool:
    """True for a Host op, and for any op that moves or compares strings, which runs through its `fold`."""
    return isinstance(node.op, Host) or any(x.dtype == STRING for x in (*node.inputs, *node.outputs))
