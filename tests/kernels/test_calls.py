"""The custom call: XLA's interface, its threads, and the life of the code."""

import ctypes
import gc
import multiprocessing
import os
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial, reduce
from itertools import pairwise

import jax
import numpy as np
import pytest

import onnx2jax
from onnx2jax.lowering import disk
from onnx2jax.lowering.kernels import ffi, host
from tests.kernels.harness import needs_kernels
from tests.models import assert_close, build, normal

pytestmark = needs_kernels
SIZES = {"int32_t": 4, "uint32_t": 4, "XLA_FFI_Handler_Traits": 4}


def layer(rows=300, columns=200):
    x, w = normal(rows, 96), normal(96, columns)
    return build("h = MatMul(x, w) y = Relu(h)", {"x": x}, {"w": w}), x, np.maximum(x @ w, 0)


def layout(name, text):
    """The offset of each field of a C structure, and its size and alignment."""
    body = re.search(rf"struct {name} \{{(.*?)\}}", text, re.S)[1]
    fields = re.findall(r"FIELD\(XLA_FFI_(\w+)\)|([\w\s*]+?)(?:\(\*(\w+)\)\(.*?\)|(\w+));", body)
    offsets, end, widest = {}, 0, 1
    for function, kind, pointer, field in fields:
        kind = "*" if function or pointer else kind.strip().removeprefix("const ")
        if "*" not in kind and f"struct {kind} {{" in text:
            inner, size, alignment = layout(kind, text)
            offsets |= {key: at for key, at in inner.items() if field == "extension_base"}
        else:
            size = alignment = 4 if kind in SIZES or kind == "int" or f"}} {kind};" in text else 8
        start = -(-end // alignment) * alignment
        offsets[function or pointer or field] = start
        end, widest = start + size, max(widest, alignment)
    return offsets, -(-end // widest) * widest, widest


def test_our_structures_are_those_of_the_header():
    text = re.sub(r"//.*|#define(?:.*\\\n)*.*|#undef.*", "", ffi.header())
    ours = {
        name: x for name, x in vars(ffi).items() if isinstance(x, type) and issubclass(x, ctypes.Structure)
    }
    assert len(ours) > 15
    for name, structure in ours.items():
        offsets = layout(f"XLA_FFI_{name}", text)[0]
        for field, _ in structure._fields_:
            # These two have had other names, in the same places.
            spellings = {
                "Error_GetDetails": ["Error_GetMessage"],
                "InvokeContext_Get": ["ExecutionContext_Get"],
            }
            (want,) = {offsets[x] for x in (field, *spellings.get(field, ())) if x in offsets}
            assert getattr(structure, field).offset == want, (name, field)


def test_an_unknown_interface_gets_no_kernels(monkeypatch):
    monkeypatch.setattr(ffi, "header", lambda: "#define XLA_FFI_API_MAJOR 1\n#define XLA_FFI_API_MINOR 0")
    assert host.processors(2) == []


def test_many_threads_at_once_get_the_same_bits():
    models = [(onnx2jax.load(proto), x, want) for proto, x, want in map(layer, (300, 41, 1000))]
    first = [np.asarray(model(x)) for model, x, _ in models]

    def work(i):
        model, x, want = models[i % 3]
        assert_close(first[i % 3], want)
        return all(np.array_equal(model(x), first[i % 3]) for _ in range(20))

    with ThreadPoolExecutor(48) as threads:
        assert all(threads.map(work, range(96)))


def test_one_core_gets_the_same_bits(tmp_path):
    proto, x, _ = layer()
    (tmp_path / "model.onnx").write_bytes(proto.SerializeToString())
    np.save(tmp_path / "x.npy", x)
    code = f"""
import os; os.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}])
import numpy as np, onnx2jax
np.save("y.npy", onnx2jax.load("model.onnx")(np.load("x.npy")))
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), onnx2jax.load(proto)(x))


def test_a_spawned_worker_makes_its_own_code():
    proto, x, want = layer()
    model = onnx2jax.load(proto)
    model(x)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert_close(pool.apply(model, [x]), want)


def test_a_worker_that_is_forked_before_jax_starts_runs_kernels(tmp_path):
    proto, x, want = layer()
    (tmp_path / "model.onnx").write_bytes(proto.SerializeToString())
    np.save(tmp_path / "x.npy", x)
    code = """
import multiprocessing, numpy as np, onnx2jax
def work(): np.save("y.npy", onnx2jax.load("model.onnx")(np.load("x.npy")))
with multiprocessing.get_context("fork").Pool(1) as pool: pool.apply(work)
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True, timeout=120)
    assert_close(np.load(tmp_path / "y.npy"), want)


def mappings():
    gc.collect()
    with open("/proc/self/maps") as lines, open("/proc/self/statm") as pages:
        return np.array([len(list(lines)), int(pages.read().split()[1]) * 4096])


def test_loads_and_deletes_leave_no_code_behind(request, library):
    """`make fuzz` makes 1,000 of them."""

    def cycle(columns):
        proto, x, want = layer(8, columns)
        assert_close(onnx2jax.load(proto)(x), want)
        gc.collect()

    count = 10 * request.config.getoption("rounds")
    list(map(cycle, range(16, 22)))
    before, held = mappings(), len(library.library().code)
    list(map(cycle, range(22, 22 + count)))
    assert len(library.library().code) <= held + 1
    assert (mappings() - before < [60, 2**25 + 2**15 * count]).all()


def test_code_lasts_as_long_as_a_compiled_program():
    proto, x, want = layer(8, 31)
    compiled = jax.jit(partial(onnx2jax.load(proto).__call__)).lower(x).compile()
    jax.clear_caches()
    gc.collect()
    other, y, _ = layer(8, 33)
    onnx2jax.load(other)(y)  # a new kernel frees the code that nothing uses
    assert_close(compiled(x), want)


def chain(*widths):
    """A model with one kernel for each step between these widths."""
    x, weights = normal(40, widths[0]), {f"w{i}": normal(*pair) for i, pair in enumerate(pairwise(widths))}
    body = " ".join(f"t{i + 1} = MatMul(t{i}, w{i})" for i in range(len(weights)))
    model = onnx2jax.load(build(f"{body} y = Relu(t{len(weights)})", {"t0": x}, weights))
    return model, x, np.maximum(reduce(np.matmul, weights.values(), x), 0)


@pytest.fixture
def library():
    from onnx2jax.lowering.kernels import library

    library.library().wait()
    return library


def test_a_program_waits_for_code_that_is_still_being_made(library, monkeypatch):
    may_compile, compiled = threading.Event(), library.compiled
    monkeypatch.setattr(library, "compiled", lambda *x: may_compile.wait(60) and compiled(*x))
    model, x, want = chain(37, 38, 39)
    program = jax.jit(partial(model.__call__)).lower(x).compile()
    threading.Timer(0.2, may_compile.set).start()
    assert_close(program(x), want, 1e-4)
    library.library().wait()
    assert not [x for x in threading.enumerate() if "onnx2jax" in x.name]


def test_a_program_whose_code_cannot_be_made_raises_and_is_tried_again(library, monkeypatch):
    failures = []
    with monkeypatch.context() as patch:
        patch.setattr(library, "compiled", lambda *_: 1 / 0)
        patch.setattr(threading, "excepthook", failures.append)
        model, x, _ = chain(43, 44, 45)
        with pytest.raises(jax.errors.JaxRuntimeError, match="has not made"):
            model(x).block_until_ready()
        for thread in [x for x in threading.enumerate() if "onnx2jax" in x.name]:
            thread.join()
    assert {x.exc_type for x in failures} == {ZeroDivisionError}
    model, x, want = chain(43, 44, 45, 46)
    assert_close(model(x), want, 1e-4)


def test_llvm_starts_while_later_kernels_are_being_written(library, monkeypatch):
    from onnx2jax.lowering.kernels import writers

    started, compiled, planned, waits = threading.Event(), library.compiled, writers.planned, []

    def slowly_planned(*arguments):
        waits.append(len(waits) > library._ENOUGH and started.wait(60))
        return planned(*arguments)

    library.library()
    monkeypatch.setattr(library, "compiled", lambda *x: started.set() or compiled(*x))
    monkeypatch.setattr(writers, "planned", slowly_planned)
    model, x, want = chain(*range(70, 74 + library._ENOUGH))
    assert_close(model(x), want, 1e-3)
    assert waits[-1]


def test_a_kernel_outlives_those_that_were_compiled_with_it(library):
    first, x, _ = chain(50, 51, 52, 53)
    first(x).block_until_ready()
    second, y, want = chain(52, 53)
    assert_close(second(y), want, 1e-4)
    del first
    gc.collect()
    held = len(library.library().code)
    library.library().sweep()
    assert len(library.library().code) <= held - 2
    assert_close(second(y), want, 1e-4)


def test_stored_kernels_need_no_compiler_in_another_model(library, monkeypatch, tmp_path):
    monkeypatch.setattr(disk, "folder", lambda: tmp_path)
    first, x, _ = chain(55, 56, 57, 58)
    first(x).block_until_ready()
    del first
    gc.collect()
    library.library().wait()
    library.library().sweep()
    monkeypatch.delattr(library, "compiled")
    second, y, want = chain(56, 57, 58)
    assert_close(second(y), want, 1e-4)


@pytest.mark.parametrize("option", [{"kernels": False}, {"optimize": False}])
def test_llvm_is_imported_only_for_a_kernel(option, tmp_path):
    (tmp_path / "model.onnx").write_bytes(layer()[0].SerializeToString())
    code = f"""
import sys, numpy as np, onnx2jax
onnx2jax.load("model.onnx", **{option})(np.ones((300, 96), np.float32))
assert "llvmlite" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
