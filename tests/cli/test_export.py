from pathlib import Path

import jax
import numpy as np
import pytest

from tests.models import assert_close, build, normal, onnxruntime


def artifact():
    return jax.export.deserialize(bytearray(Path("m.jax").read_bytes()))


@pytest.mark.parametrize("symbol", ["batch", "batch size", "max"])
def test_free_axes_stay_symbolic(cli, dense, symbol):
    dense.graph.input[0].type.tensor_type.shape.dim[0].dim_param = symbol
    assert cli("export m.onnx -o m.jax --platform cpu --platform cuda", dense).status == 0
    assert artifact().platforms == ("cpu", "cuda")
    for x in (normal(1, 3), normal(6, 3)):
        assert_close(artifact().call(x), onnxruntime(dense, {"x": x})[0])


def test_an_axis_can_be_an_expression(cli):
    model = build("y = MaxPool<kernel_shape=[2], strides=[2]>(x)", {"x": (x := normal(1, 2, 6))})
    assert "--dim takes" in cli("export m.onnx -o m.jax --dim x2=2*", model).error
    assert cli("export m.onnx -o m.jax --dim x2=2*n --json").json["outputs"] == ["float32[x0,x1,n]"]
    assert_close(artifact().call(x), onnxruntime(model, {"x": x})[0])


def test_weights_apart(cli, dense):
    dense.graph.initializer[0].name = dense.graph.node[0].input[1] = "/layer/w"
    data = cli("export m.onnx -o m.jax --weights w.npz --dim batch=2 --json", dense).json
    assert (data["inputs"], data["outputs"]) == (["float32[2,3]"], ["float32[2,5]"])
    x = normal(2, 3)
    assert_close(artifact().call(dict(np.load("w.npz")), x), onnxruntime(dense, {"x": x})[0])


def test_stablehlo_for_an_absent_device_keeps_its_convolution(cli):
    model = build(
        "y = Conv<group=4>(x, w)", {"x": normal(1, 4, 6, 6)}, {"w": normal(4, 1, 3, 3)}, symbolic=False
    )
    assert cli("export m.onnx -o m.mlir --platform tpu", model).status == 0
    assert "stablehlo.convolution" in Path("m.mlir").read_text()


def test_a_shape_that_depends_on_data_is_refused(cli):
    assert (
        "NonZero" in cli("export m.onnx -o m.jax --dim x0=3", build("y = NonZero(x)", {"x": normal(3)})).error
    )
    assert not Path("m.jax").exists()
