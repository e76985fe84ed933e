"""Shares a kernel's tasks among the threads of XLA's own pool.

A call takes a free *team*, and is its worker 0. Each other worker is a helper: a task on XLA's pool, which
stays for a moment after its work, since the next kernel mostly follows at once. Each worker starts on its own
range of tasks, so that it mostly finds in its cache what it wrote before, and then takes what others left.

A call never waits for a helper that has not started, so a busy pool costs only speed. Teams are never freed,
so a helper that starts late finds its place and leaves again.
"""

import ctypes
from ctypes import c_int64

from onnx2jax.lowering.kernels import ffi
from onnx2jax.lowering.kernels.ir import Code, Index, Int, least
from onnx2jax.lowering.kernels.records import Record

MAX_WORKERS = 64
_TEAMS = 32  # a call that finds all of them taken works alone
_LINGER = 600_000  # how long a helper waits for more work, in ticks of the processor's clock
_PATIENCE = 20_000  # after so many ticks, a thread that waits lets any other have its core
_AWAY, _IDLE, _OFFERED, _WORKING = range(4)  # the states of a helper


class Worker(ctypes.Structure):
    """A worker's state, and the range of tasks that it has left. The two have a cache line each."""

    _fields_ = (
        *((name, c_int64) for name in ("state", "team", "number")),
        ("_gap", c_int64 * 5),
        *((name, c_int64) for name in ("next", "end")),
        ("_end", c_int64 * 6),
    )


class Team(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in ("is_taken", "task", "buffers", "size")),
        ("_gap", c_int64 * 4),
        ("workers", Worker * MAX_WORKERS),
    )


def call_xla(frame: Record, function: str, **fields: Index) -> tuple[Int, Record]:
    """Calls a function of XLA's interface. It gives the error, or 0, and the arguments."""
    code, kind = frame.address.code, getattr(ffi, f"{function}_Args")
    arguments = Record.on_stack(code, kind, struct_size=ctypes.sizeof(kind), extension_start=0, **fields)
    return code.invoke(Record(ffi.Api, frame["api"])[function], arguments.address), arguments


def _worker(team: Record, number: Index) -> Record:
    return Record(Worker, team.address_of("workers") + number * ctypes.sizeof(Worker))


def _now(code: Code) -> Int:
    return code.call(code.integer(0), "@llvm.readcyclecounter")


def _wait(code: Code, waited: Int) -> None:
    code.do("call void @llvm.x86.sse2.pause()")
    with code.when(waited > _PATIENCE):
        code.do("call i32 @sched_yield()")


def _work() -> str:
    """work(team, number) runs tasks until no worker has any left."""
    code = Code("work", 2)
    team, number = Record(Team, code.parameters[0]), code.parameters[1]
    task, buffers, size = team["task"], team["buffers"], team["size"]
    for i in code.range(0, size):
        owner = _worker(team, (number + i) % size)
        with code.repeat() as again:
            index = owner.update("next", "add", 1)
            again.append(index < owner["end"])
            with code.when(again[0]):
                code.invoke(task, buffers, index, number)
    return code.text()


def _help() -> str:
    """help(worker) takes the work that it is offered, until none has come for a while."""
    code = Code("help", 1)
    worker = Record(Worker, code.parameters[0])
    since = [_now(code)]
    with code.repeat(since) as again:  # type: ignore[arg-type]
        with code.when(code.equal(worker.peek("state"), _OFFERED), since):
            with code.when(worker.change("state", _OFFERED, _WORKING)):
                code.invoke(code.address_of("work"), worker["team"], worker["number"])
                worker.publish("state", _IDLE)
            since[0] = _now(code)
        _wait(code, waited := _now(code) - since[0])
        with code.when(~code.inside(waited, _LINGER)), code.when(worker.change("state", _IDLE, _AWAY)):
            code.leave()
        again.append(code.all([]))
    return code.text()


def _share() -> str:
    """share(frame, buffers, task, count, workers) runs task(buffers, index, worker) for each index."""
    code = Code("share", 5)
    address, buffers, task, count, workers = code.parameters
    frame, size = Record(ffi.CallFrame, address), code.integer(least(count, workers))
    with code.when(size > 1):
        size = _pool_size(frame, size)
        for i in code.range(0, (size > 1).choose(code.integer(_TEAMS), code.integer(0))):
            team = Record(Team, code.address_of("teams") + i * ctypes.sizeof(Team))
            with code.when(team.change("is_taken", 0, 1)):
                team["task"], team["buffers"], team["size"] = task, buffers, size
                _run_together(frame, team, count, size)
                team.publish("is_taken", 0)
                code.leave()
    for index in code.range(0, count):
        code.invoke(task, buffers, index, 0)
    return code.text()


def _pool_size(frame: Record, limit: Int) -> Int:
    """The number of XLA's threads, up to `limit`. It is 1 if XLA has no pool."""
    code = limit.code
    answer = Record.on_stack(code, Worker, number=1)
    error, _ = call_xla(
        frame, "ThreadPool_NumThreads", ctx=frame["ctx"], num_threads=answer.address_of("number")
    )
    with code.when(~code.equal(error, 0)):
        call_xla(frame, "Error_Destroy", error=error)
    return code.integer(least(answer["number"], limit))


def _run_together(frame: Record, team: Record, count: Int, size: Int) -> None:
    code = count.code
    for number in code.range(0, size):
        worker = _worker(team, number)
        worker["next"], worker["end"] = count * number // size, count * (number + 1) // size
    for number in code.range(1, size):
        worker = _worker(team, number)
        with code.when(code.equal(worker.update("state", "xchg", _OFFERED), _AWAY)):
            worker["team"], worker["number"] = team.address, number
            start = {"task": code.address_of("help"), "data": worker.address}
            error, _ = call_xla(frame, "ThreadPool_Schedule", ctx=frame["ctx"], **start)
            with code.when(~code.equal(error, 0)):
                call_xla(frame, "Error_Destroy", error=error)
                worker.publish("state", _AWAY)
    code.invoke(code.address_of("work"), team.address, 0)
    for number in code.range(1, size):
        worker, since = _worker(team, number), _now(code)
        with code.when(~worker.change("state", _OFFERED, _IDLE)), code.repeat() as again:
            _wait(code, _now(code) - since)
            again.append(code.equal(worker.peek("state"), _WORKING))


def functions() -> list[str]:
    """The IR of `share`, with all that it needs."""
    teams = f"@teams = global [{_TEAMS * ctypes.sizeof(Team)} x i8] zeroinitializer, align 64"
    return [teams, "declare i32 @sched_yield()", _work(), _help(), _share()]
