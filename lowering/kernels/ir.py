"""Writes a function in LLVM's IR, from Python code that reads as the function's own loops and arithmetic.

Only integers and the bit patterns of floats go into the text.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, MutableSequence, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from typing import Self, TypeAlias, TypeVar


@dataclass(frozen=True, eq=False)
class Term:
    """A value of the function that is being written."""

    code: Code
    type: str
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def named(self, name: str) -> Self:
        """A value of the same kind. This is `dataclasses.replace`, at a third of its time."""
        term = object.__new__(type(self))
        vars(term).update(vars(self), name=name)
        return term

    def pinned(self) -> Self:
        """The same value in a register of its own, whose origin LLVM does not see and so does not study."""
        return self.code.call(self, 'asm "", "=r,0"', self)


_Term = TypeVar("_Term", bound=Term)


class Bit(Term):
    """A condition."""

    def __and__(self, other: Bit) -> Bit:
        return self.code.like(self, f"and {self}, {other.name}")

    def __or__(self, other: Bit) -> Bit:
        return self.code.like(self, f"or {self}, {other.name}")

    def __invert__(self) -> Bit:
        return self.code.like(self, f"xor {self}, true")

    def choose(self, a: _Term, b: _Term) -> _Term:
        return self.code.like(a, f"select {self}, {a}, {b}")


class Int(Term):
    """A 64-bit integer. Only those that are not negative may be divided."""

    def _apply(self, op: str, other: Index) -> Int:
        return self.code.like(self, f"{op} {self}, {self.code.integer(other).name}")

    def _compare(self, test: str, other: Index) -> Bit:
        return self.code.make(Bit, "i1", f"icmp {test} {self}, {self.code.integer(other).name}")

    def __add__(self, other: Index) -> Int:
        return self if other == 0 else self._apply("add nsw", other)

    def __sub__(self, other: Index) -> Int:
        return self if other == 0 else self._apply("sub nsw", other)

    def __rsub__(self, other: int) -> Int:
        return self.code.integer(other) - self

    def __mul__(self, other: Index) -> Index:
        return 0 if other == 0 else self if other == 1 else self._apply("mul nsw", other)

    def __floordiv__(self, other: Index) -> Int:
        return self if other == 1 else self._apply("udiv", other)

    def __rfloordiv__(self, other: int) -> Int:
        return self.code.integer(other) // self

    def __mod__(self, other: Index) -> Index:
        return 0 if other == 1 else self._apply("urem", other)

    def __lt__(self, other: Index) -> Bit:
        return self._compare("slt", other)

    def __gt__(self, other: Index) -> Bit:
        return self._compare("sgt", other)

    __radd__, __rmul__ = __add__, __mul__


Index: TypeAlias = Int | int  # arithmetic on plain ints happens now, and writes nothing


def least(a: Index, b: Index) -> Index:
    if isinstance(a, Int):
        return a.code.call(a, "@llvm.smin.i64", a, a.code.integer(b))
    return least(b, a) if isinstance(b, Int) else min(a, b)


def most(a: Index, b: Index) -> Index:
    if isinstance(a, Int):
        return a.code.call(a, "@llvm.smax.i64", a, a.code.integer(b))
    return most(b, a) if isinstance(b, Int) else max(a, b)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def digits(index: Index, sizes: Sequence[int]) -> list[Index]:
    """The position along each axis of a shape that a flat index stands for."""
    result: list[Index] = []
    for size in sizes[:0:-1]:
        result.insert(0, index % size)
        index //= size
    return [index, *result] if sizes else []


class Code:
    """One function. Its parameters are 64-bit integers, and addresses are passed as such."""

    def __init__(self, name: str, parameters: int, lanes: int = 1) -> None:
        self.name, self.lanes = name, lanes
        self.parameters = [Int(self, "i64", f"%p{i}") for i in range(parameters)]
        self.declarations: set[str] = set()
        self._lines, self._block, self._numbers = list[str](), "entry", itertools.count()

    def text(self, result: Index = 0) -> str:
        head = f"define i64 @{self.name}({', '.join(map(str, self.parameters))}) nounwind "
        head += '"min-legal-vector-width"="512" {\nentry:'
        return "\n".join([head, *self._lines, f"ret {self.integer(result)}", "}"])

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def make(self, kind: type[_Term], type_: str, instruction: str) -> _Term:
        return self.like(kind(self, type_, ""), instruction)

    def like(self, model: _Term, instruction: str) -> _Term:
        """The result of an instruction, which has the type of `model`."""
        name = self._fresh("%t")
        self.do(f"{name} = {instruction}")
        return model.named(name)

    def call(self, model: _Term, function: str, *arguments: Term) -> _Term:
        if function.startswith("@llvm.x86"):  # LLVM upgrades a declaration whose types it has since changed
            self.declarations.add(f"declare {model.type} {function}({', '.join(x.type for x in arguments)})")
        return self.like(model, f"call {model.type} {function}({', '.join(map(str, arguments))})")

    def invoke(self, function: Index, *arguments: Index) -> Int:
        """Calls the function at an address."""
        target = self.make(Term, "ptr", f"inttoptr {self.integer(function)} to ptr")
        return self.call(self.integer(0), target.name, *map(self.integer, arguments))

    def integer(self, value: Index) -> Int:
        return value if isinstance(value, Int) else Int(self, "i64", str(int(value)))

    def address_of(self, symbol: str) -> Int:
        return self.make(Int, "i64", f"ptrtoint ptr @{symbol} to i64")

    def stack(self, size: int) -> Int:
        """The address of so many bytes on the stack."""
        name = self._fresh("%t")
        self._lines.insert(0, f"{name} = alloca [{size} x i8], align 64")
        return self.make(Int, "i64", f"ptrtoint ptr {name} to i64")

    def equal(self, a: Index, b: Index) -> Bit:
        return self.all([]) if a == b else self.integer(a)._compare("eq", b)

    def inside(self, index: Index, size: Index) -> Bit:
        """Whether 0 ≤ index < size."""
        return self.integer(index)._compare("ult", size)

    def all(self, conditions: Sequence[Bit]) -> Bit:
        return reduce(Bit.__and__, conditions) if conditions else Bit(self, "i1", "true")

    def leave(self, result: Index = 0) -> None:
        """Returns from the function."""
        self.do(f"ret {self.integer(result)}")
        self._begin(self._fresh("b"))

    @contextmanager
    def when(self, condition: Bit, carry: MutableSequence[_Term] | None = None) -> Iterator[None]:
        """Runs the body if the condition holds. The body may replace the items of `carry`."""
        if condition.name == "true":
            yield
            return
        carry = [] if carry is None else carry
        before, skipped, body, after = list(carry), self._block, self._fresh("b"), self._fresh("b")
        self.do(f"br {condition}, label %{body}, label %{after}")
        self._begin(body)
        yield
        last = self._block
        self.do(f"br label %{after}")
        self._begin(after)
        carry[:] = [
            self.like(new, f"phi {new.type} [{old.name}, %{skipped}], [{new.name}, %{last}]")
            for old, new in zip(before, carry, strict=True)
        ]

    @contextmanager
    def repeat(self, *carries: MutableSequence[Term]) -> Iterator[list[Bit]]:
        """Runs the body again for as long as the condition holds that it appends to the list."""
        entered, body, after, again = self._block, self._fresh("b"), self._fresh("b"), list[Bit]()
        self.do(f"br label %{body}")
        self._begin(body)
        first = [x for carry in carries for x in carry]
        for carry in carries:
            carry[:] = [x.named(self._fresh("%t")) for x in carry]
        current, hole = [x for carry in carries for x in carry], f"; {body}"
        self.do(hole)
        yield again
        following = [x for carry in carries for x in carry]
        self._lines[self._lines.index(hole)] = "\n".join(
            f"{x.name} = phi {x.type} [{old.name}, %{entered}], [{new.name}, %{self._block}]"
            for x, old, new in zip(current, first, following, strict=True)
        )
        self.do(f"br {again[0]}, label %{body}, label %{after}")
        self._begin(after)

    def range(
        self,
        start: Index,
        stop: Index,
        step: int = 1,
        carry: MutableSequence[_Term] | None = None,
        *,
        is_tight: bool = False,
    ) -> Iterator[Index]:
        """A loop at run time. Python goes through its body once, and may replace the items of `carry`.

        LLVM takes long to find the best counters for a loop's addresses. It is left to try only where the
        loop `is_tight`, so that each instruction counts.
        """
        loop = self._loop(start, stop, step, carry, is_tight)
        if isinstance(start, int) and isinstance(stop, int):
            yield from range(start, stop, step) if stop <= start + step else loop
        else:
            with self.when(self.integer(start) < stop, carry):
                yield from loop

    def _loop(
        self, start: Index, stop: Index, step: int, carry: MutableSequence[_Term] | None, is_tight: bool
    ) -> Iterator[Int]:
        counter = [self.integer(start)]
        with self.repeat(counter, [] if carry is None else carry) as again:  # type: ignore[arg-type]
            yield counter[0]
            counter[0] = counter[0] + step if is_tight else (counter[0] + step).pinned()
            again.append(counter[0] < stop)

    def _fresh(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"

    def _begin(self, block: str) -> None:
        self.do(f"{block}:")
        self._block = block
