"""Compares kernels with the `lax` graph that they replace, with guard pages around each buffer."""

import ctypes
import mmap
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import jax
import numpy as np
import pytest

from onnx2jax import core, numerics
from onnx2jax.core.kernels.ops import Kernel
from onnx2jax.lowering import Context, evaluate
from onnx2jax.lowering.kernels import host, primitive
from onnx2jax.rewrite.phases import rewrite
from onnx2jax.rewrite.target import CPU
from tests.models import assert_close, normal
from tests.rewrite.graphs import graph_of

PROCESSORS = host.processors(cores=3)
WIDTHS = list({x.lanes: x for x in PROCESSORS}.values())  # one processor of each vector width
needs_kernels = pytest.mark.skipif(not PROCESSORS, reason="this machine runs no kernels")
_WORDS = partial(ctypes.CFUNCTYPE, ctypes.c_int64)


def on_each(processors):
    names = [f"{x.lanes} lanes{', vnni' * x.has_vnni}" if x else "no kernels" for x in processors]
    return pytest.mark.parametrize("processor", processors, ids=names)


def _protect(address, size, access):
    assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(address), ctypes.c_size_t(size), access)


def _fenced(size, at_end):
    """Bytes that read as NaN, with a page that cannot be touched right before them, or right after."""
    page, room = mmap.PAGESIZE, -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    whole = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    whole[:] = 255
    for start in (0, page + room):
        _protect(whole.ctypes.data + start, page, 0)
    return whole[page + (room - size) * at_end :][:size]


def _run_fenced(op, *operands):
    """Runs a kernel's tasks backwards, once against each guard page. The operands must stay as they are."""
    from onnx2jax.lowering.kernels.machine_code import compiled, linked
    from onnx2jax.lowering.kernels.writers import planned

    def share(frame, buffers, task, count, workers):
        for index in reversed(range(count)):
            _WORDS(*[ctypes.c_int64] * 3)(task)(buffers, index, index % workers)
        return 0

    plan, runs = planned(op, len(operands), "run"), []
    engine, callback = (
        linked(compiled(plan.definitions(), op.processor)),
        _WORDS(*[ctypes.c_int64] * 5)(share),
    )
    given = [np.frombuffer(np.asarray(x).tobytes(), np.uint8) for x in operands]
    sizes = [
        *map(len, given),
        *(core.product(y.shape) * y.dtype.itemsize for y in op.results),
        plan.scratch_bytes,
    ]
    for at_end in (False, True):
        buffers = [_fenced(size, at_end) for size in sizes]
        for buffer, x in zip(buffers, given, strict=False):
            buffer[:] = x
        table = np.array([x.ctypes.data for x in buffers], np.uint64)
        run = _WORDS(*[ctypes.c_void_p] * 3)(engine.get_function_address("run"))
        run(0, table.ctypes.data, ctypes.cast(callback, ctypes.c_void_p))
        assert all(map(np.array_equal, buffers, given))
        runs.append(
            [
                x.view(y.dtype).reshape(y.shape)
                for x, y in zip(buffers[len(given) :], op.results, strict=False)
            ]
        )
    for first, second in zip(*runs, strict=True):
        np.testing.assert_array_equal(first, second)
    return [np.array(y) for y in runs[0]]


def _bind_fenced(*operands, op):
    types = [jax.ShapeDtypeStruct(y.shape, y.dtype) for y in op.results]
    return jax.pure_callback(partial(_run_fenced, op), types, *operands)


def with_kernels(graph, processor):
    with (
        patch("onnx2jax.rewrite.kernels.fusing.MIN_WORK", 1),
        patch("onnx2jax.rewrite.kernels.fusing.MIN_ELEMENTS", (1, 1)),
    ):
        return rewrite(graph, replace(CPU, kernels=processor))


def kinds(graph):
    return [type(node.op).__name__ for node in graph.all_nodes() if isinstance(node.op, Kernel)]


def random_array(x, rng):
    if x.dtype.kind == "f":
        return rng.standard_normal(x.shape, np.float32).astype(x.dtype)
    return rng.integers(-256, 256, x.shape).astype(x.dtype) if x.dtype != bool else rng.random(x.shape) < 0.7


def agree(processor, *outputs, given=None, kind=None, tolerance=2e-5, mapped=False):
    """Requires the same results with kernels as without, and gives the rewritten graph.

    `given` has arrays for some inputs or weights. With `mapped`, XLA runs the kernels too, under `vmap`.
    """
    graph, rng, given = graph_of(*outputs), np.random.default_rng(normal(1).view(np.uint32)), given or {}
    sources = [*graph.inputs, *(x.outputs[0] for x in graph.nodes if isinstance(x.op, core.Weight))]
    arrays = {x: given[x] if x in given else random_array(x, rng) for x in sources}
    inputs, weights = [arrays.pop(x) for x in graph.inputs], {x.op.name: array for x, array in arrays.items()}
    fast = with_kernels(graph, processor)
    assert kind is None or kind in kinds(fast), fast.listing()

    def run(graph, inputs, weights):
        return evaluate(graph, Context(), inputs, weights)

    want = jax.jit(partial(run, numerics.widen_halves(graph)))(inputs, weights)
    with patch.object(primitive, "_primitive", SimpleNamespace(bind=_bind_fenced)):
        results = [jax.jit(partial(run, fast))(inputs, weights)]
    if mapped:
        stacked = [
            np.stack([random_array(x, rng), array]) for x, array in zip(graph.inputs, inputs, strict=True)
        ]
        results.append([y[1] for y in jax.jit(jax.vmap(partial(run, fast), (0, None)))(stacked, weights)])
    for got in results:
        for a, b in zip(got, want, strict=True):
            try:
                assert_close(a, np.asarray(b), tolerance)
            except AssertionError as error:
                raise AssertionError(f"{error}\n{graph.listing()}\n{fast.listing()}") from None
    return fast
