"""A model holds each weight once, and does not depend on its file."""

import jax
import numpy as np
import onnx
import pytest

import onnx2jax
from tests.models import assert_close, build, normal

X, W = normal(3, 512), normal(512, 520)


def test_params_come_back_whole_after_a_call_and_a_change_of_the_file(tmp_path):
    proto, path = build("y = MatMul(x, w)", {"x": X}, {"w": W}), tmp_path / "m.onnx"
    onnx.save(proto, path, save_as_external_data=True, location="m.data")
    model = onnx2jax.load(path)
    with (tmp_path / "m.data").open("r+b") as file:
        file.write(bytes(W.nbytes))
    before = sum(x.nbytes for x in jax.live_arrays())
    assert_close(model(X), X @ W, 1e-3)
    assert sum(x.nbytes for x in jax.live_arrays()) - before < W.nbytes / 2
    np.testing.assert_array_equal(model.params["w"], W)
    assert_close(model(X), X @ W, 1e-3)


def test_sharding_places_each_weight():
    proto, seen = build("y = MatMul(x, w)", {"x": X}, {"w": W}), []
    place = jax.sharding.SingleDeviceSharding(jax.devices()[-1])
    model = onnx2jax.load(proto, sharding=lambda *weight: seen.append(weight) or place)
    assert seen == [("w", W.shape)] and model.params["w"].committed and model.params["w"].sharding == place
    with pytest.raises(onnx2jax.InputError, match="sharding"):
        onnx2jax.load(proto, sharding="data")
