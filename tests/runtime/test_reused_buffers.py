"""A caller may refill a NumPy array as soon as the call that took it returns."""

import jax
import numpy as np
import pytest

import onnx2jax
from tests.models import assert_close, build, normal

W = normal(256, 256) / 16
# The input is read again last, long after an asynchronous call would have returned.
PROTO = build("a = MatMul(w, v) b = MatMul(a, a) c = Tanh(b) y = MatMul(x, c)", {"x": W, "v": W}, {"w": W})
MODEL = onnx2jax.load(PROTO)


def aligned(shape):
    """JAX reads an array at a multiple of 64 bytes in place."""
    room = np.empty(np.prod(shape) + 16, np.float32)
    return room[-room.ctypes.data % 64 // 4 :][: np.prod(shape)].reshape(shape)


@pytest.mark.parametrize("rows", [8, 512])
@pytest.mark.parametrize(
    "run",
    [
        lambda x, v: MODEL(x, v),
        lambda x, v: MODEL(x, v, rng_key=jax.random.key(0)),
        lambda x, v: MODEL.apply(MODEL.params, x, v),
        lambda x, v: jax.vmap(lambda v: MODEL(x, v))(v[None]),
    ],
    ids=["repeated", "with a key", "apply", "closed over by vmap"],
)
def test_a_later_frame_leaves_earlier_results_alone(run, rows):
    frames, buffer, v = normal(6, rows, 256), aligned((rows, 256)), jax.device_put(W)
    want = [np.asarray(run(frame, v)) for frame in frames]
    got = []
    for frame in frames:
        buffer[:] = frame
        got.append(run(buffer, v))
    buffer[:] = 0
    assert_close(got, want)


def test_a_large_input_is_not_copied(monkeypatch):
    x, seen = aligned((512, 256)), []
    x[:] = 1
    monkeypatch.setattr(
        "onnx2jax.runtime.exact.run_checked", lambda *arguments: seen.extend(arguments[-1]) or [W]
    )
    MODEL(x, W, rng_key=jax.random.key(0))
    assert any(given is x for given in seen)
