"""Vectors in registers, and the memory that they are loaded from."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from onnx2jax.core.dtypes import BOOL, FLOAT16, FLOAT32, DType
from onnx2jax.lowering.kernels.ir import Bit, Code, Index, Int, Term

Operand: TypeAlias = "Vector | float"
_TESTS = {"eq": ("oeq", "eq"), "ne": ("une", "ne"), "lt": ("olt", "slt"), "le": ("ole", "sle")}


class Vector(Term):
    """A register of floats, of 32-bit integers or of conditions."""

    @property
    def element(self) -> str:
        return self.type[:-1].rpartition(" ")[2]

    def of(self, value: Operand) -> Vector:
        """A number as a vector of this one's type."""
        return value if isinstance(value, Vector) else full(self.code, value, self.element)

    def apply(self, op: str, other: Operand) -> Vector:
        return self.code.like(self, f"{op} {self}, {self.of(other).name}")

    def intrinsic(self, name: str, *others: Operand) -> Vector:
        suffix = f"v{self.code.lanes}{'f32' if self.element == 'float' else self.element}"
        return self.code.call(self, f"@llvm.{name}.{suffix}", self, *map(self.of, others))

    def cast(self, how: str, element: str, lanes: int | None = None) -> Vector:
        type_ = f"<{lanes or self.code.lanes} x {element}>"
        return self if type_ == self.type else self.code.make(Vector, type_, f"{how} {self} to {type_}")

    def _arithmetic(self, op: str, other: Operand) -> Vector:
        return self.apply(f"f{op}" if self.element == "float" else op, other)

    def __add__(self, other: Operand) -> Vector:
        return self._arithmetic("add", other)

    def __sub__(self, other: Operand) -> Vector:
        return self._arithmetic("sub", other)

    def __mul__(self, other: Operand) -> Vector:
        return self._arithmetic("mul", other)

    def __truediv__(self, other: Operand) -> Vector:
        return self.apply("fdiv", other)

    def __rtruediv__(self, other: float) -> Vector:
        return self.of(other) / self

    def __neg__(self) -> Vector:
        return self.code.like(self, f"fneg {self}")

    def __abs__(self) -> Vector:
        return self.intrinsic("fabs")

    def fma(self, factor: Operand, term: Operand) -> Vector:
        """self × factor + term, rounded once."""
        return self.intrinsic("fma", factor, term)

    def compare(self, name: str, other: Operand) -> Vector:
        test = f"fcmp {_TESTS[name][0]}" if self.element == "float" else f"icmp {_TESTS[name][1]}"
        return self.code.make(Vector, f"<{self.code.lanes} x i1>", f"{test} {self}, {self.of(other).name}")

    def __lt__(self, other: Operand) -> Vector:
        return self.compare("lt", other)

    def __gt__(self, other: Operand) -> Vector:
        return self.of(other) < self

    def choose(self, a: Vector, b: Operand) -> Vector:
        """`a` in the lanes where this condition holds, and `b` in the others."""
        return self.code.like(a, f"select {self}, {a}, {a.of(b)}")

    def at_least(self, low: Operand) -> Vector:
        """The greater of the two. A NaN of this vector stays, and one of `low` is passed over."""
        return (self < low).choose(self.of(low), self)

    def at_most(self, high: Operand) -> Vector:
        return (self > high).choose(self.of(high), self)

    def shuffle(self, other: Vector, places: Sequence[int]) -> Vector:
        """The elements at `places`, which count through this vector and then the other."""
        mask = f"<{len(places)} x i32> <{', '.join(f'i32 {i}' for i in places)}>"
        return self.code.make(
            Vector, f"<{len(places)} x {self.element}>", f"shufflevector {self}, {other}, {mask}"
        )

    def reduce(self, combine: Callable[[Vector, Vector], Vector]) -> Vector:
        """Combines all lanes, and has the result in each."""
        x, lanes = self, self.code.lanes
        for bit in range(lanes.bit_length() - 1):
            x = combine(x, x.shuffle(x, [i ^ 1 << bit for i in range(lanes)]))
        return x

    def first(self) -> Bit:
        """The condition in the first lane."""
        return self.code.make(Bit, "i1", f"extractelement {self}, i32 0")


def transposed(rows: Sequence[Vector]) -> list[Vector]:
    """Transposes a square of vectors, by swapping ever larger blocks across its diagonal."""
    result, count = list(rows), len(rows)
    for size in (1 << bit for bit in range(count.bit_length() - 1)):
        for i in (i for i in range(count) if not i & size):
            a, b = result[i], result[i + size]
            result[i] = a.shuffle(b, [count + j - size if j & size else j for j in range(count)])
            result[i + size] = a.shuffle(b, [count + j if j & size else j + size for j in range(count)])
    return result


def _float(value: float) -> str:
    """IR spells a float by the bits of the equal double."""
    return "float 0x" + struct.pack(">d", np.float32(value)).hex().upper()


def full(code: Code, value: float, element: str = "float") -> Vector:
    text = _float(value) if element == "float" else f"{element} {int(value)}"
    return Vector(code, f"<{code.lanes} x {element}>", f"splat ({text})")


def floats(code: Code, values: Sequence[float]) -> Vector:
    """A vector of the first of these numbers."""
    return Vector(code, f"<{code.lanes} x float>", f"<{', '.join(map(_float, values[: code.lanes]))}>")


def first_lanes(code: Code, count: int) -> Vector:
    """The condition that holds in the first `count` lanes."""
    flags = ", ".join(f"i1 {int(i < count)}" for i in range(code.lanes))
    return Vector(code, f"<{code.lanes} x i1>", f"<{flags}>")


@dataclass(frozen=True, eq=False)
class Pointer(Term):
    """The address of elements of a type. In a register, floats have 32 bits and so have integers."""

    dtype: DType = FLOAT32

    @staticmethod
    def at(address: Int, dtype: DType = FLOAT32) -> Pointer:
        return address.code.like(Pointer(address.code, "ptr", "", dtype), f"inttoptr {address} to ptr")

    @property
    def address(self) -> Int:
        return self.code.make(Int, "i64", f"ptrtoint {self} to i64")

    @property
    def _element(self) -> str:
        return {FLOAT32: "float", FLOAT16: "half"}.get(self.dtype, f"i{8 * self.dtype.itemsize}")

    def __add__(self, offset: Index) -> Pointer:
        if offset == 0:
            return self
        return self.code.like(self, f"getelementptr {self._element}, {self}, {self.code.integer(offset)}")

    def apart(self, step: int, count: int) -> list[Pointer]:
        """So many addresses from this one on, which share its register."""
        return [self + i * step for i in range(count)]

    def viewed(self, dtype: DType) -> Pointer:
        return replace(self, dtype=dtype)

    def read(self) -> Int:
        """The integer that it points to."""
        x = self.code.make(Int, self._element, f"load {self._element}, {self}")
        return x if x.type == "i64" else self.code.make(Int, "i64", f"sext {x} to i64")

    def write(self, value: Index) -> None:
        x = self.code.integer(value)
        if self._element != "i64":
            x = self.code.make(Int, self._element, f"trunc {x} to {self._element}")
        self.code.do(f"store {x}, {self}")

    def raw(self, count: int) -> Vector:
        """So many elements, as they are stored."""
        type_ = f"<{count} x {self._element}>"
        return self.code.make(Vector, type_, f"load {type_}, {self}, align 1")

    def load(self, live: int | None = None) -> Vector:
        """A vector of elements. With `live`, it reads only so many, and the other lanes hold anything."""
        lanes = self.code.lanes
        if live in (None, lanes):
            return self._widened(self.raw(lanes))
        if self.dtype.itemsize != 4:
            x = self.raw(live)
            return self._widened(x.shuffle(x, [i % live for i in range(lanes)]))
        zeros, name = full(self.code, 0, self._element), f"@llvm.masked.load.{self._suffix}"
        return self.code.call(
            zeros, name, self, Term(self.code, "i32", "1"), first_lanes(self.code, live), zeros
        )

    def splat(self) -> Vector:
        """One element, in every lane."""
        x = self.raw(1)
        return self._widened(x.shuffle(x, [0] * self.code.lanes))

    def store(self, x: Vector, live: int | None = None) -> None:
        """Writes a vector, or only its first `live` lanes."""
        code, x = (
            self.code,
            x.cast({"b": "zext", "f": "fptrunc"}.get(self.dtype.kind, "trunc"), self._element),
        )
        if live not in (None, code.lanes):
            if code.lanes == 16 and self.dtype.itemsize == 4:  # AVX2's masked stores are slow
                mask = first_lanes(code, live)
                return code.do(f"call void @llvm.masked.store.{self._suffix}({x}, {self}, i32 1, {mask})")
            x = x.shuffle(x, range(live))
        code.do(f"store {x}, {self}, align 1")

    def prefetch(self) -> None:
        """Starts to bring its cache line into the second-level cache. Any address will do."""
        self.code.do(f"call void @llvm.prefetch.p0({self}, i32 0, i32 2, i32 1)")

    @property
    def _suffix(self) -> str:
        return f"v{self.code.lanes}{'f32' if self.dtype == FLOAT32 else 'i32'}.p0"

    def _widened(self, x: Vector) -> Vector:
        if self.dtype == BOOL:
            return x.compare("ne", 0)
        if self.dtype.kind == "f":
            return x.cast("fpext", "float")
        return x.cast("zext" if self.dtype.kind == "u" else "sext", "i32")
