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


@pytest.fixture
def positional():
    """Adds the first rows of a table of 6 to its input."""
    body = "n = Shape(x) t = Slice(table, zero, n) y = Add(x, t)"
    return build(body, {"x": normal(2)}, {"table": normal(6), "zero": [0]})


def test_a_missing_constraint_is_named(cli, positional):
    error = cli("export m.onnx -o m.jax", positional).error
    assert '"x0 <= 6"' in error and "--constraint" in error


@pytest.mark.parametrize(
    ("symbol", "options"),
    [
        ("seq", "--constraint seq<=6"),
        ("seq.len", "--constraint 1<seq.len<7"),
        ("max", "--constraint max(max,2)<=6"),
        ("seq", "--dim seq=2*n+2 --constraint 2*(seq-1)<=10"),
        ("seq", "--dim seq=2*n --constraint n>=1 --constraint n<=3"),
    ],
)
def test_a_constraint_is_used_and_kept(cli, positional, symbol, options):
    positional.graph.input[0].type.tensor_type.shape.dim[0].dim_param = symbol
    assert cli(f"export m.onnx -o m.jax {options}", positional).status == 0
    x = normal(6)
    assert_close(artifact().call(x), onnxruntime(positional, {"x": x})[0])
    with pytest.raises(ValueError):
        artifact().call(normal(8))


@pytest.mark.parametrize("constraint", ["x0%2==0", "x0==2*(x0//2)", "x0>3", "4==x0"])
def test_an_artifact_checks_its_constraints(cli, constraint):
    model = build("y = Neg(x)", {"x": (x := normal(4))})
    assert cli(f"export m.onnx -o m.jax --constraint {constraint}", model).status == 0
    assert_close(artifact().call(x), -x)
    with pytest.raises(ValueError):
        artifact().call(normal(3))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--constraint x0", "takes a comparison"),
        ("--constraint x0=4", "takes a comparison"),
        ("--constraint x0<=", "takes a comparison"),
        ("--constraint x0<=1.5", "takes a comparison"),
        ("--constraint x0<=4//0", "takes a comparison"),
        ("--constraint seq<=4", 'no size "seq"'),
        ("--constraint x0<=0", "no sizes of 1 or more"),
        ("--constraint x0<=4 --constraint x0>=5", '"x0>=5" cannot be used'),
        ("--dim x0=8 --constraint x0<=6", "no sizes of 1 or more"),
        ("--constraint x0+1==3", "the left of =="),
        ("--constraint x0!=3", "takes a comparison"),
        ("--dim x0=a*b --constraint x0<=6", "JAX cannot export"),
    ],
)
def test_bad_constraints(cli, positional, options, message):
    assert message in cli(f"export m.onnx -o m.jax {options}", positional).error


def test_a_padded_program_takes_and_gives_real_sizes(cli):
    model = build("s = Relu(x)  y = NonZero(s)", {"x": normal(2, 3)})
    assert "no axis can stay symbolic" in cli("export m.onnx -o m.jax --bound x1=4", model).error
    assert "unknown size" in cli("export m.onnx -o m.jax --bound x9=4").error
    assert cli("export m.onnx -o m.jax --bound x1").status == 2
    assert cli("export m.onnx -o m.jax --dim x0=1 --bound x1=4").status == 0
    y, shape, valid = artifact().call(np.float32([[1, 0, 1, 1]]), np.int32(3))
    assert (y.tolist(), shape.tolist(), valid) == ([[0, 0, 0, 0], [0, 2, 0, 0]], [2, 2], True)
    assert cli("export m.onnx -o m.jax --dim x0=1 --dim x1=2 --padded").status == 0
    assert artifact().call(np.float32([[0, 1]]))[1].tolist() == [2, 1]
