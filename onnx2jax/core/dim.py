"""Symbolic sizes: polynomials over symbols, floor divisions, min, max and broadcast."""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, reduce
from typing import Literal, NoReturn, Protocol, Self, TypeAlias, TypeVar, cast

import numpy as np

from onnx2jax.core.errors import ShapeError, Undecided
from onnx2jax.core.guards import equalities, guide

# A longer size expression raises Undecided, so that no file can make the simplifier slow.
MAX_TEXT = 2000
MAX_TERMS = 64
_PROOF_DEPTH = 3

_Kind: TypeAlias = Literal["symbol", "//", "min", "max", "broadcast"]
_Monomial: TypeAlias = "tuple[_Atom, ...]"
_Terms: TypeAlias = "dict[_Monomial, int]"
_Number = TypeVar("_Number")


@dataclass(frozen=True)
class _Atom:
    """An indivisible factor of a polynomial: a symbol, a floor division, a min, a max or a broadcast."""

    kind: _Kind
    text: str
    args: tuple[Size, ...] = field(hash=False)
    low: float = field(hash=False)
    high: float = field(hash=False)


class Arithmetic(Protocol):
    def __add__(self, other: Self, /) -> Self: ...
    def __mul__(self, other: Self, /) -> Self: ...


_Term = TypeVar("_Term", bound=Arithmetic)


class Dim:
    """A size that is not known until the model is called. Its symbols stand for integers ≥ 0.

    `==` compares expressions, so False only means "not provably equal". `<`, `<=`, `>` and `>=` give
    a proven answer or raise Undecided. Any use that needs an int raises it too.
    """

    def __init__(self, terms: _Terms) -> None:
        self._terms = dict(sorted(terms.items(), key=lambda term: _order(term[0])))
        self._text = _format(self._terms)
        if len(terms) > MAX_TERMS or len(self._text) > MAX_TEXT:
            raise Undecided("a size expression grew too large")

    def evaluate(self, sizes: Mapping[str, _Number]) -> _Number:
        """Computes the size from its symbols' values: ints, or JAX's dims. KeyError if one is missing."""
        return cast(_Number, substitute(self, cast(Mapping[str, int], sizes)))

    @cached_property
    def symbols(self) -> frozenset[str]:
        """The names of all symbols in the expression."""
        atoms = [atom for monomial in self._terms for atom in monomial]
        inner = (arg.symbols for atom in atoms for arg in atom.args if isinstance(arg, Dim))
        return frozenset(atom.text for atom in atoms if atom.kind == "symbol").union(*inner)

    @cached_property
    def _bounds(self) -> tuple[float, float]:
        return _lower_bound(self, _PROOF_DEPTH), -_lower_bound(-self, _PROOF_DEPTH)

    def __repr__(self) -> str:
        return self._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Dim) and self._terms == other._terms)

    def __add__(self, other: Size) -> Size:
        if not isinstance(other, _OPERANDS):
            return NotImplemented
        return self if other == 0 else _sum(self, other)

    def __mul__(self, other: Size) -> Size:
        if not isinstance(other, _OPERANDS):
            return NotImplemented
        return self if other == 1 else _product(self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return _floor_divide(other, self)

    def __mod__(self, other: Size) -> Size:
        return self - self // other * other

    def __rmod__(self, other: Size) -> Size:
        return other - other // self * self

    def __le__(self, other: Size) -> bool:
        return _decided(other - self, f"{self} <= {other}")

    def __ge__(self, other: Size) -> bool:
        return _decided(self - other, f"{self} >= {other}")

    def __lt__(self, other: Size) -> bool:
        return not self >= other

    def __gt__(self, other: Size) -> bool:
        return not self <= other

    def __bool__(self) -> bool:
        return same_size(self, 0) is False or not _decided(-_distance(self, 0), f"{self} is 0")

    def __index__(self) -> NoReturn:
        raise Undecided(f"the size {self} is needed as a number")


Size: TypeAlias = int | Dim
Shape: TypeAlias = tuple[Size, ...]
_OPERANDS = (int, np.integer, Dim)


def symbol(name: str, low: float = 0, high: float = math.inf) -> Dim:
    return Dim({(_Atom("symbol", name, (), low, high),): 1})


def bounds(size: Size) -> tuple[float, float]:
    """An interval that holds every value `size` can take."""
    return size._bounds if isinstance(size, Dim) else (size, size)


def at_most(a: Size, b: Size) -> bool | None:
    """Whether a ≤ b, or None if that is unknown."""
    low, high = (0, 0) if a == b else bounds(b - a)
    return True if low >= 0 else False if high < 0 else None


def same_size(a: Size, b: Size) -> bool | None:
    """Whether a = b, or None if that is unknown."""
    if a == b:
        return True
    low, high = bounds(a - b)
    return False if low > 0 or high < 0 else None


def require(margin: Size) -> None:
    """On bounded sizes, records the guard that `margin` ≥ 0. Elsewhere a concrete call will check it."""
    if (current := guide.get()) is not None and isinstance(margin, Dim) and bounds(margin)[0] < 0:
        current.require(margin)


def differ(a: Size, b: Size) -> bool:
    """True if the sizes provably differ, in which case the caller raises a ShapeError.

    If that is unknown they are taken to be equal, which on bounded sizes becomes a guard.
    """
    if (answer := same_size(a, b)) is None:
        require(a - b)
        require(b - a)
        if (noted := equalities.get()) is not None and isinstance(gap := a - b, Dim):
            noted.add(gap)
    return answer is False


def exceeds(a: Size, b: Size) -> bool:
    """True if a > b provably, in which case the caller raises a ShapeError.

    If that is unknown a ≤ b is assumed, which on bounded sizes becomes a guard.
    """
    if (answer := at_most(a, b)) is None:
        require(b - a)
    return answer is False


def is_none_of(size: Size, *options: Size) -> bool:
    """True if `size` provably equals none of `options`, in which case the caller raises a ShapeError.

    If that is unknown it is taken to equal one of them, which on bounded sizes becomes a guard.
    """
    if size in options:
        return False
    possible = [option for option in options if same_size(size, option) is not False]
    if len(possible) == 1:
        return differ(size, *possible)
    if possible and guide.get() is not None:
        require(-reduce(min_size, (_distance(size, option) for option in possible)))
    return not possible


def _distance(a: Size, b: Size) -> Size:
    return max_size(a - b, b - a)


def min_size(a: Size, b: Size) -> Size:
    if at_most(a, b):
        return a
    if at_most(b, a):
        return b
    (a_low, a_high), (b_low, b_high) = bounds(a), bounds(b)
    return _call("min", (a, b), min(a_low, b_low), min(a_high, b_high))


def max_size(a: Size, b: Size) -> Size:
    if at_most(b, a):
        return a
    if at_most(a, b):
        return b
    (a_low, a_high), (b_low, b_high) = bounds(a), bounds(b)
    return _call("max", (a, b), max(a_low, b_low), max(a_high, b_high))


def broadcast_size(a: Size, b: Size) -> Size | None:
    """The size that `a` and `b` broadcast to, assuming that they can. None if they provably cannot."""
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    if same_size(a, 1) is False and same_size(b, 1) is False:
        return None if differ(a, b) else a if isinstance(a, int) else b
    for one, other in ((a, b), (b, a)):
        if same_size(one, 1) is False or _is_capped(other, one):
            return one
    parts = {part for size in (a, b) for part in _args(size, "broadcast") or (size,)}
    return _call("broadcast", parts, 0, max(bounds(a)[1], bounds(b)[1]))


def ceil_div(a: Size, b: Size) -> Size:
    return (a + b - 1) // b


def product(sizes: Iterable[Size]) -> Size:
    return math.prod(cast("Iterable[int]", sizes))


def is_static(sizes: Iterable[Size]) -> bool:
    return Dim not in map(type, sizes)


def static(sizes: Iterable[Size]) -> tuple[int, ...]:
    """The sizes as ints. Raises Undecided if one is symbolic."""
    return tuple(map(int, sizes))


def interpret(
    size: Size,
    number: Callable[[int], _Term],
    symbol: Callable[[str, float], _Term],
    functions: Mapping[str, Callable[[_Term, _Term], _Term]],
) -> _Term:
    """Evaluates `size` on another kind of number, such as intervals, arrays or core values.

    `number` converts an int, and `symbol` converts a symbol, given its name and its least value. `functions`
    has "//", which rounds down, "min", "max" and "broadcast".
    """

    def factor(atom: _Atom) -> _Term:
        if atom.kind == "symbol":
            return symbol(atom.text, atom.low)
        return reduce(functions[atom.kind], (interpret(arg, number, symbol, functions) for arg in atom.args))

    terms = (
        reduce(lambda a, b: a * b, [*map(factor, monomial), *[number(c)] * (c != 1 or not monomial)])
        for monomial, c in _terms(size).items()
    )
    return reduce(lambda a, b: a + b, terms)


def substitute(size: Size, sizes: Mapping[str, Size]) -> Size:
    """Replaces every symbol in `size` with its entry in `sizes`."""
    return interpret(size, int, lambda name, _: cast(int, sizes[name]), _ON_SIZES)


def limits_from(margin: Dim) -> dict[str, Size]:
    """The upper limits on symbols that follow from `margin` ≥ 0, by name.

    Where symbols are multiplied together, each one's limit assumes that the others are at least 1.
    """
    negative = {m: c for m, c in _terms(margin).items() if m and c < 0}
    if any(atom.low < 0 for monomial in negative for atom in monomial):
        return {}
    rest = _collect(term for term in _terms(margin).items() if term[0] not in negative)
    return {atom.text: rest // -c for m, c in negative.items() for atom in m if atom.kind == "symbol"}


def _decided(margin: Size, question: str) -> bool:
    """Whether `margin` ≥ 0. On bounded sizes, a typical call decides what cannot be proved."""
    if (answer := at_most(0, margin)) is not None:
        return answer
    if (current := guide.get()) is None:
        raise Undecided(f"cannot tell whether {question}")
    answer = current.hint(cast(Dim, margin)) >= 0
    require(margin if answer else -1 - margin)
    return answer


def _terms(size: Size) -> _Terms:
    return size._terms if isinstance(size, Dim) else {(): int(size)}


def _collect(terms: Iterable[tuple[_Monomial, int]]) -> Size:
    total: _Terms = {}
    for monomial, coefficient in terms:
        total[monomial] = total.get(monomial, 0) + coefficient
    total = {monomial: coefficient for monomial, coefficient in total.items() if coefficient}
    return Dim(total) if any(total) else total.get((), 0)


# A model asks the same few questions in every layer, and a result that is shared keeps its bounds.
@lru_cache(maxsize=1024)
def _sum(a: Dim, b: Size) -> Size:
    return _collect([*a._terms.items(), *_terms(b).items()])


@lru_cache(maxsize=1024)
def _product(a: Dim, b: Size) -> Size:
    pairs = ((m + n, c * d) for m, c in a._terms.items() for n, d in _terms(b).items())
    return _collect((tuple(sorted(atoms, key=_atom_order)), c) for atoms, c in pairs)


def _atom_order(atom: _Atom) -> tuple[str, str]:
    return atom.text, atom.kind


def _order(monomial: _Monomial) -> tuple[int, list[tuple[str, str]]]:
    return -len(monomial), [_atom_order(atom) for atom in monomial]


def _lone_atom(size: Size) -> _Atom | None:
    (monomial, coefficient), *rest = _terms(size).items()
    return monomial[0] if not rest and coefficient == 1 and len(monomial) == 1 else None


def _args(size: Size, kind: _Kind) -> tuple[Size, ...]:
    atom = _lone_atom(size)
    return atom.args if atom and atom.kind == kind else ()


def _is_capped(size: Size, whole: Size) -> bool:
    """Whether `size` is min(whole, k) for a k > 1, as a table sliced to a sequence's length is."""
    args = _args(size, "min")
    return whole in args and any(isinstance(arg, int) and arg > 1 for arg in args)


def _call(kind: _Kind, args: Iterable[Size], low: float, high: float) -> Dim:
    ordered = tuple(sorted(args, key=lambda arg: (isinstance(arg, int), str(arg))))
    return Dim({(_Atom(kind, f"{kind}({', '.join(map(str, ordered))})", ordered, low, high),): 1})


def _format(terms: _Terms) -> str:
    def factor(atom: _Atom, alone: bool) -> str:
        loose = atom.kind == "//" or (atom.kind == "symbol" and not atom.text.isidentifier())
        return f"({atom.text})" if loose and not alone else atom.text

    text = ""
    for monomial, coefficient in sorted(terms.items(), key=lambda term: term[1] < 0):
        alone = len(monomial) == 1 and (coefficient == 1 or (coefficient == -1 and bool(text)))
        factors = [factor(a, alone and (a.kind == "//" or len(terms) == 1)) for a in monomial]
        if abs(coefficient) != 1 or not factors:
            factors.insert(0, str(abs(coefficient)))
        sign = (" - " if coefficient < 0 else " + ") if text else "-" if coefficient < 0 else ""
        text += sign + "*".join(factors)
    return text


def _grouped(size: Size) -> str:
    return str(size) if str(size).isidentifier() or isinstance(size, int) else f"({size})"


def _floor_divide(a: Size, b: Size) -> Size:
    if isinstance(b, Dim):
        exact = _divide_exactly(a, b)
        return _quotient(a, b) if exact is None else exact
    b = int(b)
    if b == 0:
        raise ShapeError(f"cannot divide the size {a} by 0")
    if b < 0:
        return -a // -b
    constant = _terms(a).get((), 0)
    whole = _collect((m, c // b) for m, c in _terms(a).items() if m and c % b == 0) + constant // b
    rest = {m: c for m, c in _terms(a).items() if m and c % b}
    if not rest:
        return whole
    common = math.gcd(b, *rest.values())
    numerator = _collect((m, c // common) for m, c in rest.items()) + constant % b // common
    b //= common
    for monomial, coefficient in _terms(numerator).items():
        inner = Dim({monomial: 1}) if monomial and coefficient == 1 else 0
        if (args := _args(inner, "//")) and isinstance(args[1], int):
            return whole + (args[0] + args[1] * (numerator - inner)) // (args[1] * b)
    return whole + _quotient(numerator, b)


def _quotient(a: Size, b: Size) -> Size:
    low, high = bounds(a)
    if isinstance(b, int):
        low, high = (limit if math.isinf(limit) else limit // b for limit in (low, high))
    elif bounds(b)[0] >= 0:
        low, high = min(low, 0), max(high, 0)
    else:
        low, high = -math.inf, math.inf
    if low == high:
        return int(low)
    return Dim({(_Atom("//", f"{_grouped(a)}//{_grouped(b)}", (a, b), low, high),): 1})


def _divide_exactly(a: Size, b: Dim) -> Size | None:
    """Long division of polynomials. None if something remains."""
    divisor, scale = next(iter(b._terms.items()))
    result: Size = 0
    for _ in range(MAX_TERMS):
        if a == 0:
            return result
        monomial, coefficient = next(iter(_terms(a).items()))
        if coefficient % scale or Counter(divisor) - Counter(monomial):
            return None
        step = _collect([(tuple((Counter(monomial) - Counter(divisor)).elements()), coefficient // scale)])
        result, a = result + step, a - step * b
    return None


def _interval(monomial: _Monomial, coefficient: int) -> tuple[float, float]:
    low = high = cast(float, coefficient)
    for atom in monomial:
        corners = [x * y if x and y else 0 for x in (low, high) for y in (atom.low, atom.high)]
        low, high = min(corners), max(corners)
    return low, high


def _lower_bound(size: Size, depth: int) -> float:
    """A lower bound on `size`, by interval arithmetic.

    To sharpen it, up to `depth` minima, maxima or quotients are replaced by their arguments, one at a time,
    so that related terms cancel.
    """
    terms = _terms(size)
    best = sum(_interval(*term)[0] for term in terms.items())
    if depth == 0 or sum(map(bool, terms)) < 2:
        return best
    # A min or a max is replaced before a quotient is, since its arguments may cancel the whole quotient.
    for monomial, c in sorted(terms.items(), key=lambda term: any(x.kind == "//" for x in term[0])):
        if len(monomial) != 1 or (atom := monomial[0]).kind in ("symbol", "broadcast"):
            continue
        rest, (a, b) = _collect(term for term in terms.items() if term[0] != monomial), atom.args
        if atom.kind != "//":
            cases = [_lower_bound(rest + c * arg, depth - 1) for arg in (a, b)]
            return max(best, min(cases) if (atom.kind == "min") == (c > 0) else max(cases))
        if isinstance(b, int):
            scaled = _lower_bound(b * rest + c * (a - (b - 1) * (c > 0)), depth - 1)
            return best if math.isinf(scaled) else max(best, -(-scaled // b))
    return best


def _least(a: int, b: int) -> int:
    if isinstance(a, Dim) or isinstance(b, Dim):
        return cast(int, min_size(a, b))
    try:
        return a if a <= b else b
    except Exception:  # JAX's dims may prove only the converse, and their error class is not ours to import
        return b if b <= a else a


def _stretched(a: int, b: int) -> int:
    if isinstance(a, Dim) or isinstance(b, Dim):
        size = cast(int | None, broadcast_size(a, b))
    else:
        size = b if a == 1 else a if b in (1, a) else None
    if size is None:
        raise ShapeError(f"cannot broadcast the sizes {a} and {b}")
    return size


# The functions that `interpret` needs for ints, and for what acts as one: a Dim, or a JAX symbolic dim.
_ON_SIZES: Mapping[str, Callable[[int, int], int]] = {
    "//": operator.floordiv,
    "min": _least,
    "max": lambda a, b: cast(int, max_size(a, b)) if isinstance(a - b, Dim) else a + b - _least(a, b),
    "broadcast": _stretched,
}
