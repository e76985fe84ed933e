"""Composites: single nodes for groups of core ops that have a meaning together.

Operators that mean one emit it, and `rewrite/common/recognise.py` finds those that a file spells out.
A pass either knows a composite or inlines its body, so an unknown one can cost speed, but never a result.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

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
    """(x - mean) / sqrt(variance + epsilon) over `axes`. The operands are x and epsilon."""

    axes: tuple[int, ...]


@dataclass(frozen=True)
class RmsNorm:
    """x / sqrt(mean(x²) + epsilon) over `axes`. The operands are x and epsilon."""

    axes: tuple[int, ...]


@dataclass(frozen=True)
class Gelu:
    """x times the normal distribution function of x, or times its approximation by tanh."""

    approximate: bool


Part: TypeAlias = Literal["scales", "zeros", "offsets", "levels", "groups"]


@dataclass(frozen=True)
class Dequantized:
    """A weight, (codes - zeros) * scales + offsets. The operands are the codes, and then `parts`.

    Scales, zeros and offsets are laid out as DequantizeLinear's scale is. A code is `least` plus a whole
    number of `bits` bits, unless it is a float of that width. With "levels" it stands for its entry in that
    vector. With "groups", that vector names the block of each index along `axis`.
    """

    axis: int
    block_size: Size
    bits: int
    least: float
    parts: tuple[Part, ...]


Meaning: TypeAlias = Attention | LayerNorm | RmsNorm | Gelu | Dequantized


@dataclass(frozen=True)
class Composite(Op):
    """One node for a group of ops with a known `meaning`. It computes exactly `body` of its operands."""

    meaning: Meaning
    body: Graph
    body_names = ("body",)

    def infer(self, *operands: TensorType) -> TensorType:
        return self.body.outputs[0].type


def composite(meaning: Meaning, result: Value, operands: Sequence[Value]) -> Value:
    """Wraps the ops that compute `result` in a Composite. They may use only `operands` and constants."""
    if result.data is not None:
        return result
    return apply(Composite(meaning, Graph(tuple(operands), (result,))), *operands)


def dequantized(
    result: Value,
    codes: Value,
    parts: Mapping[Part, Value | None],
    *,
    axis: int,
    block_size: Size,
    bits: int,
    least: float = 0,
) -> Value:
    """Wraps `result` in a `Dequantized` composite, unless it depends on an input.

    Parts that are None are left out.
    """
    if result.node.varies:
        return result
    given = {name: part for name, part in parts.items() if part is not None}
    return composite(
        Dequantized(axis, block_size, bits, least, tuple(given)), result, [codes, *given.values()]
    )
