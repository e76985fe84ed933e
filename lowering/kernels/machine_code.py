"""Compiles kernels with LLVM, and keeps each one's code for as long as a program needs it."""

import ctypes
import hashlib
import threading
import weakref
from functools import cache, partial

import jax
import llvmlite.binding as llvm

from onnx2jax.core.kernels.ops import Kernel, Processor
from onnx2jax.lowering import disk
from onnx2jax.lowering.kernels import ffi, handler

TARGET = "onnx2jax_kernel"  # the name of the custom call
_PLAIN = Processor(8, False, 1)


def _machine(processor: Processor) -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    level, vnni = ("x86-64-v4", "+avx512vnni") if processor.lanes == 16 else ("x86-64-v3", "+avxvnni")
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(level, vnni if processor.has_vnni else "", opt=2, jit=True)


_generator = cache(_machine)


def compiled(text: str, processor: Processor) -> bytes:
    """An object file. The IR is final, so only the code generator runs."""
    # The global context would keep every constant for ever.
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        code: bytes = _generator(processor).emit_object(module)
    return code


def linked(code: bytes) -> llvm.ExecutionEngine:
    """Makes an object file runnable, for as long as the result lasts."""
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(_PLAIN))
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine


def _handler_code() -> bytes:
    return compiled(handler.module(), _PLAIN)


def _kernel_code(kernel: Kernel, operands: int) -> tuple[bytes, int]:
    """A kernel's object file, and the bytes of scratch memory that it needs."""
    from onnx2jax.lowering.kernels.writers import planned

    plan = planned(kernel, operands)
    return compiled(plan.module(), kernel.processor), plan.scratch_bytes


class Lease:
    """Keeps a kernel's code between its lowering and the moment that XLA's executable holds it."""

    def __init__(self, digest: int, scratch: int) -> None:
        self.digest, self.scratch = digest, scratch


class Library:
    """The handler, and the code of the kernels that are in use."""

    def __init__(self) -> None:
        engine = linked(disk.remembered(lambda: TARGET, _handler_code))
        self._first = ctypes.c_int64.from_address(engine.get_global_value_address("first"))
        self._type = ffi.TypeInfo(ctypes.sizeof(ffi.TypeInfo), 0, engine.get_function_address("release"))
        self._entries: dict[int, handler.Entry] = {}
        self.code: dict[int, tuple[llvm.ExecutionEngine, int]] = {}
        self._leases = weakref.WeakValueDictionary[int, Lease]()
        state = {
            "type_id": engine.get_global_value_address("type_id"),
            "type_info": ctypes.addressof(self._type),
        }
        stages = {name: engine.get_function_address(name) for name in ("instantiate", "execute")}
        engine.detach()  # it is never freed, since a helper may be inside it at any time
        jax.devices("cpu")  # until the backend has started, XLA would only queue what is registered
        jax.ffi.register_ffi_type(TARGET, _capsules(state), platform="cpu")  # type: ignore[arg-type]
        jax.ffi.register_ffi_target(TARGET, _capsules(stages), platform="cpu")

    def lease(self, kernel: Kernel, operands: int) -> Lease:
        text = repr((kernel, operands)).encode()
        digest = int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), signed=True)
        if digest not in self.code:
            self.sweep()
            code, scratch = disk.remembered(lambda: text, partial(_kernel_code, kernel, operands))
            self.code[digest] = (engine := linked(code)), scratch
            self._entry(digest).run = engine.get_function_address("run")
        return self._leases.setdefault(digest, Lease(digest, self.code[digest][1]))

    def sweep(self) -> None:
        """Frees the code that neither a lowered program nor an executable uses."""
        for digest in [x for x in self.code if x not in self._leases and not self._entries[x].users]:
            self._entries[digest].run = 0
            self.code.pop(digest)[0].close()

    def _entry(self, digest: int) -> handler.Entry:
        """A kernel's entry. It stays when the code goes, since the handler reads the list without a lock."""
        if digest not in self._entries:
            allocate = ctypes.CDLL(None).calloc
            allocate.restype = ctypes.c_void_p
            entry = handler.Entry.from_address(allocate(1, ctypes.sizeof(handler.Entry)))
            entry.next, entry.digest = self._first.value, digest
            self._entries[digest], self._first.value = entry, ctypes.addressof(entry)
        return self._entries[digest]


def _capsules(addresses: dict[str, int]) -> dict[str, object]:
    return {name: jax.ffi.pycapsule(ctypes.c_void_p(address)) for name, address in addresses.items()}


_LOCK = threading.Lock()
library = cache(Library)


def lease(kernel: Kernel, operands: int) -> Lease:
    """Makes a kernel's code, unless it exists."""
    with _LOCK:
        return library().lease(kernel, operands)
