"""Einsum, as a series of pairwise products."""

import math
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

from onnx2jax import core
from onnx2jax.core import InvalidModelError, ShapeError, Size, Value
from onnx2jax.core.dtypes import HALF_FLOATS
from onnx2jax.ops.registry import operator

_SUBSCRIPTS = re.compile(r"[A-Za-z]*(\.\.\.)?[A-Za-z]*")
_TYPICAL_SIZE = 128  # stands for a symbolic size when costs are compared
_MAX_CANDIDATES = 12  # only so many operands compete at each step, which bounds the search


@dataclass(frozen=True)
class _Term:
    """A tensor with a label for each axis. The axes of an ellipsis are "-2", "-1" and so on."""

    value: Value
    labels: tuple[str, ...]

    def axes(self, labels: Sequence[str]) -> list[int]:
        return [self.labels.index(label) for label in labels]


@operator("Einsum", since=12)
def einsum(*operands: Value, equation: str) -> Value:
    terms, output = _parse(equation, operands)
    terms = [_take_diagonals(term) for term in terms]
    sizes = _label_sizes(terms)
    terms = [_stretch(term, sizes) for term in terms]
    if operands[0].dtype in HALF_FLOATS and _multiplies_a_partial_result(terms, output):
        terms = [_Term(core.widen(term.value), term.labels) for term in terms]
    terms = [_sum_unneeded(term, _needed(terms, [i], output)) for i, term in enumerate(terms)]
    while len(terms) > 1:
        pairs = combinations(range(min(len(terms), _MAX_CANDIDATES)), 2)
        _, (i, j) = min((_cost(terms, pair, output, sizes), pair) for pair in pairs)
        terms = [_contract(terms[i], terms[j], _needed(terms, (i, j), output)), *core.without(terms, (i, j))]
    return core.convert(core.transpose(terms[0].value, terms[0].axes(output)), operands[0].dtype)


def _parse(equation: str, operands: Sequence[Value]) -> tuple[list[_Term], tuple[str, ...]]:
    left, arrow, right = equation.replace(" ", "").partition("->")
    texts = left.split(",")
    if len(texts) != len(operands) or not all(map(_SUBSCRIPTS.fullmatch, [*texts, right])):
        raise InvalidModelError(f"{equation!r} is not an equation for {len(operands)} operands")
    hidden = [x.rank - len(text.replace("...", "")) for text, x in zip(texts, operands, strict=True)]
    terms = [_Term(x, _labels(text, count)) for x, text, count in zip(operands, texts, hidden, strict=True)]
    for text, term in zip(texts, terms, strict=True):
        if len(term.labels) != term.value.rank:
            raise ShapeError(f"{text!r} in {equation!r} does not describe {term.value}")
    if not arrow:
        right = "..." + "".join(sorted(c for c, uses in Counter(left).items() if c.isalpha() and uses == 1))
    output = _labels(right, max(hidden))
    if len(set(output)) < len(output) or not set(output) <= _needed(terms, (), ()):
        raise InvalidModelError(f"the output of {equation!r} repeats a label, or has one that no input has")
    return terms, output


def _labels(text: str, hidden: int) -> tuple[str, ...]:
    before, ellipsis, after = text.partition("...")
    return (*before, *map(str, range(-hidden if ellipsis else 0, 0)), *after)


def _take_diagonals(term: _Term) -> _Term:
    for label, uses in Counter(term.labels).items():
        if uses > 1:
            axes = [axis for axis, other in enumerate(term.labels) if other == label]
            x = core.transpose(term.value, [*axes, *core.without(range(term.value.rank), axes)])
            (size,) = core.common_shape(f"the diagonal {label!r}", *((size,) for size in x.shape[:uses]))
            diagonal = core.gather(x, [core.iota(size)] * uses, in_range=True)
            term = _Term(diagonal, (label, *core.without(term.labels, axes)))
    return term


def _label_sizes(terms: Sequence[_Term]) -> dict[str, Size]:
    sizes: dict[str, Size] = {}
    for term in terms:
        for label, size in zip(term.labels, term.value.shape, strict=True):
            merged = core.broadcast_size(sizes.get(label, 1), size)
            if merged is None:
                raise ShapeError(f"the axis {label!r} has size {sizes[label]}, but {size} in {term.value}")
            sizes[label] = merged
    return sizes


def _stretch(term: _Term, sizes: Mapping[str, Size]) -> _Term:
    """Gives each axis its label's size. An axis of 1 is dropped instead, which spares the copies."""
    units = [i for i, label in enumerate(term.labels) if term.value.shape[i] == 1 and sizes[label] != 1]
    labels = core.without(term.labels, units)
    return _Term(core.broadcast_to(core.squeeze(term.value, units), [sizes[k] for k in labels]), labels)


def _needed(terms: Sequence[_Term], consumed: Sequence[int], output: Sequence[str]) -> set[str]:
    """The labels that must outlive the terms at the positions `consumed`."""
    return set(output).union(*(term.labels for term in core.without(terms, consumed)))


def _multiplies_a_partial_result(terms: Sequence[_Term], output: Sequence[str]) -> bool:
    """True if a product's operand will be an earlier sum or product.

    In 16 bits that operand would be rounded, and might overflow though the whole result does not.
    """
    is_summed_first = (not set(term.labels) <= _needed(terms, [i], output) for i, term in enumerate(terms))
    return len(terms) > 2 or (len(terms) == 2 and any(is_summed_first))


def _sum_unneeded(term: _Term, needed: Collection[str]) -> _Term:
    axes = [axis for axis, label in enumerate(term.labels) if label not in needed]
    return _Term(core.reduce_sum(term.value, axes), core.without(term.labels, axes))


def _cost(
    terms: Sequence[_Term], pair: Sequence[int], output: Sequence[str], sizes: Mapping[str, Size]
) -> tuple[bool, int]:
    """A key that orders the pairs to multiply: outer products last, and else by the memory that is freed."""

    def elements(labels: Collection[str]) -> int:
        return math.prod(size if isinstance(size := sizes[k], int) else _TYPICAL_SIZE for k in labels)

    a, b = (set(terms[i].labels) for i in pair)
    return not a & b, elements((a | b) & _needed(terms, pair, output)) - elements(a) - elements(b)


def _contract(a: _Term, b: _Term, needed: Collection[str]) -> _Term:
    shared = [label for label in a.labels if label in b.labels]
    batch = [label for label in shared if label in needed]
    summed = [label for label in shared if label not in needed]
    product = core.dot(a.value, b.value, (a.axes(summed), b.axes(summed)), (a.axes(batch), b.axes(batch)))
    return _Term(product, (*batch, *(label for label in a.labels + b.labels if label not in shared)))
