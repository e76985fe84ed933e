"""The one custom call through which XLA runs every kernel.

A call has the kernel's digest as its only attribute. When XLA builds an executable, the handler finds the
kernel's entry and counts the executable as a user, until XLA drops it. So code is never freed under a program
that still runs.
"""

import ctypes
from ctypes import c_int64

from onnx2jax.lowering.kernels import ffi, threads
from onnx2jax.lowering.kernels.ir import Code, Int
from onnx2jax.lowering.kernels.records import Record, item
from onnx2jax.lowering.kernels.threads import call_xla

MAX_BUFFERS = 128
COMING = 1  # stands for the address of code that is still being compiled
_NAP = 500  # microseconds between two looks for that code
_MISSING = (
    "the program calls a kernel that this process has not made: compile it here, or load with kernels=False"
)


class Entry(ctypes.Structure):
    """A kernel in the list that starts at `first`. Its `run` is an address, COMING, or 0 for no code."""

    _fields_ = tuple((name, c_int64) for name in ("next", "digest", "users", "run"))


def _frame(code: Code) -> Record:
    """The call's frame. A call that only asks for the handler's version and type of state ends here."""
    frame = Record(ffi.CallFrame, code.parameters[0])
    extension = Record(ffi.Metadata_Extension, frame["extension_start"])
    with code.when(~code.equal(extension.address, 0)), code.when(code.equal(extension["type"], ffi.METADATA)):
        metadata = Record(ffi.Metadata, extension["metadata"])
        version = Record(ffi.Api_Version, metadata.address_of("api_version"))
        version["struct_size"], version["extension_start"] = ctypes.sizeof(ffi.Api_Version), 0
        version["major_version"], version["minor_version"] = ffi.VERSION
        metadata["traits"], metadata["state_type_id"] = 0, item(code.address_of("type_id"), 0).read()
        code.leave()
    return frame


def _state(frame: Record, function: str, state: Int) -> Record:
    code = state.code
    fields = {"ctx": frame["ctx"], "type_id": code.address_of("type_id"), "state": state}
    error, arguments = call_xla(frame, function, stage=ffi.INSTANTIATE, **fields)
    with code.when(~code.equal(error, 0)):
        code.leave(error)
    return arguments


def _fail_if_zero(frame: Record, value: Int) -> None:
    code = value.code
    with code.when(code.equal(value, 0)):
        code.leave(
            call_xla(frame, "Error_Create", message=code.address_of("missing"), errc=ffi.INTERNAL_ERROR)[0]
        )


def _instantiate() -> str:
    code = Code("instantiate", 1)
    frame = _frame(code)
    attribute = Record(ffi.Scalar, item(Record(ffi.Attrs, frame.address_of("attrs"))["attrs"], 0).read())
    digest, entry = item(attribute["value"], 0).read(), [code.address_of("first")]
    with code.repeat(entry) as again:  # type: ignore[arg-type]
        entry[0] = Record(Entry, entry[0]).peek("next")
        _fail_if_zero(frame, entry[0])
        again.append(~code.equal(Record(Entry, entry[0])["digest"], digest))
    _state(frame, "State_Set", entry[0])
    Record(Entry, entry[0]).update("users", "add", 1)
    return code.text()


def _release() -> str:
    code = Code("release", 1)
    Record(Entry, code.parameters[0]).update("users", "add", -1)
    return code.text()


def _execute() -> str:
    """Calls run(frame, buffers, share). The buffers are the operands, then the results, then the scratch."""
    code = Code("execute", 1)
    frame = _frame(code)
    entry = Record(Entry, _state(frame, "State_Get", code.integer(0))["state"])
    with code.repeat() as again:
        again.append(code.equal(run := entry.peek("run"), COMING))
        with code.when(again[0]):
            code.invoke(code.address_of("usleep"), _NAP)
    _fail_if_zero(frame, run)
    buffers, start = code.stack(8 * MAX_BUFFERS), code.integer(0)
    for name, kind in (("args", ffi.Args), ("rets", ffi.Rets)):
        group = Record(kind, frame.address_of(name))
        for i in code.range(0, group["size"]):
            item(buffers, start + i).write(Record(ffi.Buffer, item(group[name], i).read())["data"])
        start += group["size"]
    code.invoke(run, frame.address, buffers, code.address_of("share"))
    return code.text()


def definitions() -> list[str]:
    return [
        "declare i32 @usleep(i32)",
        "@first = global i64 0",
        "@type_id = global i64 0",
        f'@missing = constant [{len(_MISSING) + 1} x i8] c"{_MISSING}\\00"',
        *threads.functions(),
        *(_instantiate(), _release(), _execute()),
    ]
