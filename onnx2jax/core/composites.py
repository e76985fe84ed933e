"""Composites: single nodes for groups of core ops that have a meaning together.

Operators that mean one emit it, and `rewrite/common/recognise.py` finds those that a file spells out.
A pass either knows a composite or inlines its body, so an unknown one can cost speed, but never a result.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from onnx2jax.core.dim import Size
from onnx2jax.core.graph import Graph, Op, TensorType, Value, apply


@dataclass(frozen=True)
class Attention:
    """A product of queries and keys, a softmax over `keys` of them, and a product with the values.

    The operands are the queries, the keys and the values, then the masks, biases and scales that the steps
    around the softmax use. `value_axes` are the axes of the result that come from the values alone.
    Along each of the others, a part of the result needs only that part of the scores.
    """

    keys: Size
    value_axes: tuple[int, ...]


@dataclass(frozen=True)
class LayerNorm:
    """(x - mean) / sqrt(variance + epsilon) over `axes`, from x and epsilon."""

    axes: tuple[int, ...]


@dataclass(frozen=True)
class RmsNorm:
    """x / sqrt(mean(x²) + epsilon) over `axes`, from x and epsilon."""

    axes: tuple[int, ...]


@dataclass(frozen=True)
class Gelu:
    """x times the normal distribution function of x, or times its approximation by tanh."""

    approximate: bool


@dataclass(frozen=True)
class Dequantized:
    """A weight, from its codes, its scale and perhaps its zero point, as DequantizeLinear takes them."""

    axis: int
    block_size: Size


Meaning: TypeAlias = Attention | LayerNorm | RmsNorm | Gelu | Dequantized


@dataclass(frozen=True)
class Composite(Op):
    """It computes exactly what `body` does, whose inputs are the operands."""

    meaning: Meaning
    body: Graph

    def infer(self, *operands: TensorType) -> TensorType:
        return self.body.outputs[0].type


def composite(meaning: Meaning, result: Value, operands: Sequence[Value]) -> Value:
    """`result` as one node. It must be built from `operands` and constants alone."""
    if result.data is not None:
        return result
    return apply(Composite(meaning, Graph(tuple(operands), (result,))), *operands)
