"""Lets generated code read and write C structures, and share them between threads."""

import ctypes
from dataclasses import dataclass

from onnx2jax.core.dtypes import INT32, INT64
from onnx2jax.lowering.kernels.ir import Bit, Code, Index, Int, Term
from onnx2jax.lowering.kernels.vectors import Pointer


@dataclass(frozen=True)
class Record:
    """A structure at an address. Its fields are integers of 32 or 64 bits, addresses, or structures."""

    kind: type[ctypes.Structure]
    address: Int

    @staticmethod
    def on_stack(code: Code, kind: type[ctypes.Structure], **fields: Index) -> "Record":
        record = Record(kind, code.stack(ctypes.sizeof(kind)))
        for name, value in fields.items():
            record[name] = value
        return record

    def address_of(self, field: str) -> Int:
        offset: int = getattr(self.kind, field).offset
        return self.address + offset

    def _pointer(self, field: str) -> Pointer:
        return Pointer.at(self.address_of(field), INT64 if getattr(self.kind, field).size == 8 else INT32)

    def __getitem__(self, field: str) -> Int:
        return self._pointer(field).read()

    def __setitem__(self, field: str, value: Index) -> None:
        self._pointer(field).write(value)

    def peek(self, field: str) -> Int:
        """Reads a field that another thread may write, and sees all that it wrote before."""
        code = self.address.code
        return code.make(Int, "i64", f"load atomic i64, {self._pointer(field)} acquire, align 8")

    def publish(self, field: str, value: Index) -> None:
        code = self.address.code
        code.do(f"store atomic {code.integer(value)}, {self._pointer(field)} release, align 8")

    def update(self, field: str, how: str, value: Index) -> Int:
        """Adds to a field ("add") or replaces it ("xchg") in one step, and gives what it held."""
        code = self.address.code
        return code.make(Int, "i64", f"atomicrmw {how} {self._pointer(field)}, {code.integer(value)} seq_cst")

    def change(self, field: str, old: int, new: int) -> Bit:
        """Sets a field to `new` if it holds `old`, in one step, and tells whether it did."""
        code = self.address.code
        text = f"cmpxchg {self._pointer(field)}, i64 {old}, i64 {new} seq_cst seq_cst"
        return code.make(Bit, "i1", f"extractvalue {code.make(Term, '{i64, i1}', text)}, 1")


def item(array: Int, index: Index) -> Pointer:
    """The place of an item in an array of addresses or of 64-bit integers."""
    return Pointer.at(array, INT64) + index
