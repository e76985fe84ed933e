"""Turns IR into machine code with LLVM, and makes that code runnable."""

from collections.abc import Iterable
from functools import cache
from typing import TypeAlias

import llvmlite.binding as llvm

from onnx2jax.core.kernels.ops import Processor

PLAIN = Processor(8, False, 1)
Engine: TypeAlias = llvm.ExecutionEngine


def _machine(processor: Processor) -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    level, vnni = ("x86-64-v4", "+avx512vnni") if processor.lanes == 16 else ("x86-64-v3", "+avxvnni")
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(level, vnni if processor.has_vnni else "", opt=2, jit=True)


_generator = cache(_machine)


def compiled(definitions: Iterable[str], processor: Processor) -> bytes:
    """An object file of some definitions, which may repeat. The IR is final, so no optimiser runs on it."""
    text = "\n".join(dict.fromkeys(definitions))
    # The global context would keep every constant for ever.
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        code: bytes = _generator(processor).emit_object(module)
    return code


def linked(code: bytes) -> Engine:
    """Makes an object file runnable, for as long as the result lasts."""
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(PLAIN))
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine
