"""Makes each kernel's code, and keeps it for as long as a program needs it.

LLVM works in a thread of its own while JAX and XLA go on, and a program that starts too early waits in the
handler. That thread compiles all waiting kernels as one object file, since after each call of LLVM it has to
wait its turn in Python. It ends when none are left.
"""

import ctypes
import hashlib
import os
import threading
import weakref
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import jax

from onnx2jax.core.kernels.ops import Kernel, Processor
from onnx2jax.lowering import disk
from onnx2jax.lowering.kernels import ffi, handler
from onnx2jax.lowering.kernels.machine_code import PLAIN, Engine, compiled, linked

TARGET = "onnx2jax_kernel"  # the name of the custom call
_MAX_TOGETHER = 64  # kernels in one object file, which is freed only when none of them is used
_ENOUGH = 6  # kernels, which keep LLVM busy while Python writes the others
_PATIENCE = 0.005  # seconds between two looks for so many
# It keeps the GIL, since to drop that for a moment would restart the wait of the thread that compiles.
_calloc = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)(("calloc", ctypes.PyDLL(None)))


@dataclass(eq=False)
class Lease:
    """Keeps a kernel's code between its lowering and the moment that XLA's executable holds it."""

    digest: int
    scratch: int  # bytes


class _Order(NamedTuple):
    """A kernel that waits for LLVM."""

    lease: Lease
    processor: Processor
    definitions: list[str]


def _symbol(digest: int) -> str:
    return f"kernel{digest % 2**64:x}"


class Library:
    """The handler, and the code of the kernels that are in use."""

    def __init__(self) -> None:
        engine = linked(disk.remembered(lambda: TARGET, lambda: compiled(handler.definitions(), PLAIN)))
        self._first = ctypes.c_int64.from_address(engine.get_global_value_address("first"))
        self._type = ffi.TypeInfo(ctypes.sizeof(ffi.TypeInfo), 0, engine.get_function_address("release"))
        self._entries: dict[int, handler.Entry] = {}
        self.code: dict[int, tuple[Engine | None, int]] = {}  # with its scratch; None while LLVM is at work
        self._files = weakref.WeakValueDictionary[bytes, Engine]()  # by the hash of an object file
        self._leases = weakref.WeakValueDictionary[int, Lease]()
        self._orders = deque[_Order]()
        self._thread: threading.Thread | None = None
        state = {
            "type_id": engine.get_global_value_address("type_id"),
            "type_info": ctypes.addressof(self._type),
        }
        stages = {name: engine.get_function_address(name) for name in ("instantiate", "execute")}
        engine.detach()  # it is never freed, since a helper may be inside it at any time
        jax.devices("cpu")  # until the backend has started, XLA would only queue what is registered
        jax.ffi.register_ffi_type(TARGET, _capsules(state), platform="cpu")  # type: ignore[arg-type]
        jax.ffi.register_ffi_target(TARGET, _capsules(stages), platform="cpu")
        os.register_at_fork(before=self.wait)  # the child would inherit llvmlite's lock, taken

    def lease(self, kernel: Kernel, operands: int) -> Lease:
        text = repr((kernel, operands)).encode()
        digest = int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), signed=True)
        if digest not in self.code:
            self.sweep()
            if not self._recall(digest):
                return self._order(digest, kernel, operands)
        return self._leases.setdefault(digest, Lease(digest, self.code[digest][1]))

    def wait(self) -> None:
        """Returns when LLVM has nothing left to do."""
        if thread := self._thread:
            thread.join()

    def sweep(self) -> None:
        """Frees the code that neither a lowered program nor an executable uses."""
        for digest in [x for x in self.code if x not in self._leases and not self._entries[x].users]:
            self._forget(digest)

    def _recall(self, digest: int) -> bool:
        """Loads the code that an earlier process has stored, and tells whether there was any."""
        if (stored := disk.recalled((TARGET, digest))) is None:
            return False
        name, scratch = stored
        if (engine := self._files.get(name)) is None:
            if (code := disk.recalled((TARGET, name))) is None:
                return False
            engine = self._files[name] = linked(code)
        self._publish(digest, engine, scratch, engine.get_function_address(_symbol(digest)))
        return True

    def _order(self, digest: int, kernel: Kernel, operands: int) -> Lease:
        from onnx2jax.lowering.kernels.writers import planned

        plan = planned(kernel, operands, _symbol(digest))
        order = _Order(Lease(digest, plan.scratch_bytes), kernel.processor, plan.definitions())
        if self._thread is None:
            (thread := threading.Thread(target=self._work, name="onnx2jax kernels", daemon=False)).start()
            self._thread = thread
        self._orders.append(order)
        self._publish(digest, None, plan.scratch_bytes, handler.COMING)
        return self._leases.setdefault(digest, order.lease)

    def _work(self) -> None:
        while orders := self._take():
            try:
                self._compile(orders)
            except BaseException:  # no program may wait for ever
                with _LOCK:
                    for order in (*orders, *self._orders):
                        self._forget(order.lease.digest)
                    self._orders.clear()
                    self._thread = None
                raise

    def _take(self) -> list[_Order]:
        """The next orders. If there are none, the thread counts as ended."""
        while not _LOCK.acquire(timeout=_PATIENCE):  # more are being written
            if len(self._orders) >= _ENOUGH:
                return self._popped()
        try:
            if not self._orders:
                self._thread = None
            return self._popped()
        finally:
            _LOCK.release()

    def _popped(self) -> list[_Order]:
        """Removes the first orders that are for one processor. Other threads only add at the other end."""
        waiting, taken = self._orders, list[_Order]()
        while waiting and len(taken) < _MAX_TOGETHER:
            if taken and taken[0].processor != waiting[0].processor:
                break
            taken.append(waiting.popleft())
        return taken

    def _compile(self, orders: list[_Order]) -> None:
        code = compiled((x for order in orders for x in order.definitions), orders[0].processor)
        engine, name = linked(code), hashlib.blake2b(code).digest()
        addresses = {x.lease: engine.get_function_address(_symbol(x.lease.digest)) for x in orders}
        disk.keep((TARGET, name), code)
        for lease in addresses:
            disk.keep((TARGET, lease.digest), (name, lease.scratch))
        with _LOCK:
            self._files[name] = engine
            for lease, address in addresses.items():
                self._publish(lease.digest, engine, lease.scratch, address)

    def _publish(self, digest: int, engine: Engine | None, scratch: int, run: int) -> None:
        self._entry(digest).run, self.code[digest] = run, (engine, scratch)

    def _forget(self, digest: int) -> None:
        self._entries[digest].run = 0
        del self.code[digest]

    def _entry(self, digest: int) -> handler.Entry:
        """A kernel's entry. It stays when the code goes, since the handler reads the list without a lock."""
        if digest not in self._entries:
            entry = handler.Entry.from_address(_calloc(1, ctypes.sizeof(handler.Entry)))
            entry.next, entry.digest = self._first.value, digest
            self._entries[digest], self._first.value = entry, ctypes.addressof(entry)
        return self._entries[digest]


def _capsules(addresses: dict[str, int]) -> dict[str, object]:
    return {name: jax.ffi.pycapsule(ctypes.c_void_p(address)) for name, address in addresses.items()}


_LOCK = threading.Lock()
library = cache(Library)


def leases(calls: Iterable[tuple[Kernel, int]]) -> list[Lease]:
    """Has the code made of those kernels that have none. Each comes with the number of its operands."""
    with _LOCK:
        return [library().lease(*call) for call in calls]
