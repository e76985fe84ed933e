"""A call with inputs on an accelerator leaves them there. Here the arrays of the CPU stand in for such."""

import sys
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import jax
import numpy as np
import pytest

import onnx2jax
from onnx2jax.runtime import inputs
from onnx2jax.runtime.bounded import resizing, staged
from tests.graphs import stages
from tests.models import assert_close, build, integers, normal, onnxruntime
from tests.targets import pretending


@contextmanager
def on_accelerator():
    """Lists the arrays that are read or awaited, since `transfer_guard` lets the host read a CPU's memory."""
    seen, array_type = [], type(jax.device_put(0))

    def spy(function):
        def spying(x, *args, **kwargs):
            seen.extend([x] * isinstance(x, array_type))
            return function(x, *args, **kwargs)

        return spying

    with ExitStack() as stack:
        stack.enter_context(pretending("gpu"))
        for module in (inputs, resizing, staged):
            stack.enter_context(patch.object(module, "is_on_accelerator", lambda x: isinstance(x, jax.Array)))
        for name in ("block_until_ready", "__array__", "__bool__", "__int__", "tolist"):
            stack.enter_context(patch.object(array_type, name, spy(getattr(array_type, name))))
        stack.enter_context(patch.object(np, "asarray", spy(np.asarray)))
        yield seen


def reads_of(model, proto, x):
    """What a call reads that is not a weight. Its result is checked."""
    given = jax.device_put(x)
    with on_accelerator() as seen, jax.transfer_guard("disallow"):
        got = model(given)
    assert_close(got, onnxruntime(proto, {"x": x})[0])
    return [array for array in seen if not any(array is leaf for leaf in jax.tree.leaves(model))]


def test_neither_exact_calls_nor_those_in_buckets_read_anything():
    proto = build("y = Softmax(x)", {"x": normal(3, 2)})
    model = onnx2jax.load(proto)
    for n in (2, 2, 3, 5, 7):
        assert not reads_of(model, proto, normal(3, n))
    assert stages(model) == 2


def test_the_host_checks_positions_by_itself():
    """As in BERT, the positions are the start of a buffer, and must lie inside a table."""
    body = "n = Shape(x) at = Slice(positions, zero, n) rows = Gather(table, at) y = Add(x, rows)"
    proto = build(body, {"x": normal(2)}, {"positions": np.arange(200), "zero": [0], "table": normal(9)})
    model = onnx2jax.load(proto)
    for n in (2, 3):  # an exact call reads whether its check has failed
        assert len(reads_of(model, proto, normal(n))) == 1
    for n in (5, 9):
        assert not reads_of(model, proto, normal(n))
    assert stages(model) == 2
    reads_of(model, proto, normal(7))
    with on_accelerator(), pytest.raises(onnx2jax.InputError, match="index 9 is out of range"):
        model(jax.device_put(normal(10)))


def test_a_size_that_depends_on_data_reads_only_scalars():
    proto = build("keep = Greater(x, zero) y = Compress(x, keep)", {"x": normal(2)}, {"zero": np.float32(0)})
    model = onnx2jax.load(proto)
    assert {array.size for n in (8, 9, 10, 11) for array in reads_of(model, proto, normal(n))} == {1}


def test_integers_are_checked_only_if_their_type_is_too_wide():
    proto = build("y = Identity(x)", {"x": integers(0, 9, 5, dtype=np.int16)})
    model, narrow, wide = onnx2jax.load(proto), *(jax.numpy.arange(5, dtype=t) for t in (np.uint8, np.int32))
    with on_accelerator() as seen:
        model(narrow)
        assert not seen
        with pytest.raises(onnx2jax.InputError, match="holds 40000"):
            model(wide * 10000)
    assert {array.size for array in seen} == {1}


@pytest.mark.parametrize("way", ["repeated", "with a key", "in a bucket"])
def test_the_python_work_of_a_call_does_not_grow_with_the_weights(way):
    def function_calls(layers):
        body = " ".join(f"h{i + 1} = Add(h{i}, w{i})" for i in range(layers))
        weights = {f"w{i}": normal(2) for i in range(layers)}
        model = onnx2jax.load(build(body, {"h0": normal(1, 2)}, weights, outputs=f"h{layers}"))
        key, events = jax.random.key(0) if way == "with a key" else None, []
        *earlier, x = (
            jax.device_put(normal(n, 2)) for n in ((2, 3, 5, 5, 5) if way == "in a bucket" else (2,) * 3)
        )
        for each in earlier:
            model(each, rng_key=key)
        sys.setprofile(lambda frame, event, _: events.append(event))
        try:
            model(x, rng_key=key)
        finally:
            sys.setprofile(None)
        return len(events)

    assert function_calls(60) < function_calls(2) + 58
