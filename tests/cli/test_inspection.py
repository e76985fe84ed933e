import numpy as np
import pytest

from tests.models import build, normal


def test_summary(cli, dense):
    data = cli("inspect m.onnx --json --shapes --dim batch=4", dense).json
    assert data["outputs"] == [{"name": "y", "kind": "tensor", "dtype": "float32", "shape": ["batch", 5]}]
    assert data["parameters"] == {"tensors": 1, "elements": 15, "bytes": 60}
    assert data["flops"] == {"count": 2 * 4 * 3 * 5, "is_complete": True}
    assert (data["operators"], data["unsupported"]) == ({"MatMul": 1, "Relu": 1}, {})
    assert data["jit"]["possible"] is True
    assert [x["name"] for x in data["tensors"]] == ["x", "w", "h", "y"]
    assert "y: float32[batch, 5]" in cli("inspect m.onnx").out


@pytest.mark.parametrize(
    ("body", "x", "w", "multiply_adds"),
    [
        ("y = Conv<group=2>(x, w)", (1, 4, 7, 7), (6, 2, 3, 3), 5 * 5 * 6 * 2 * 9),
        ("y = ConvTranspose<strides=[2]>(x, w)", (1, 4, 7), (4, 6, 3), 7 * 4 * 6 * 3),
        (
            "y = Scan<num_scan_inputs=1, body=b (float[3] r) => (float[5] s) { s = MatMul(r, w) }>(x)",
            (7, 3),
            (3, 5),
            7 * 3 * 5,
        ),
    ],
)
def test_flops(cli, body, x, w, multiply_adds):
    model = build(body, {"x": normal(*x)}, {"w": normal(*w)}, symbolic=False)
    assert cli("inspect m.onnx --json", model).json["flops"] == {
        "count": 2 * multiply_adds,
        "is_complete": True,
    }


def test_unsupported_operators_are_listed_with_all_else(cli):
    body = "h = MatMul(x, w)  a = com.microsoft.Mystery(h)  y = Relu(a)"
    model = build(body, {"x": normal(2, 3)}, {"w": normal(3, 5)}, symbolic=False)
    data = cli("inspect m.onnx --json --shapes", model).json
    assert data["unsupported"] == {"com.microsoft.Mystery": 1}
    assert data["flops"] == {"count": 60, "is_complete": False}
    assert data["jit"]["possible"] is False
    assert {x["name"]: x["shape"] for x in data["tensors"]}["h"] == [2, 5]


@pytest.mark.parametrize(
    ("body", "x", "reason"),
    [("y = NonZero(x)", normal(3), "NonZero"), ("y = StringConcat(x, x)", np.array(["a"], object), "string")],
)
def test_why_a_model_cannot_be_jitted(cli, body, x, reason):
    jit = cli("inspect m.onnx --json", build(body, {"x": x})).json["jit"]
    assert jit["possible"] is False and reason in jit["reason"]


def test_sizes_that_do_not_fit_leave_answers_open(cli):
    data = cli("inspect m.onnx --json", build("y = Add(x, w)", {"x": normal(1, 3)}, {"w": normal(3, 5)})).json
    assert data["flops"] is None and data["jit"]["possible"] is None


@pytest.mark.parametrize(
    ("stage", "text"), [("core", "float32[2, 5] = Dot"), ("jaxpr", "dot_general"), ("stablehlo", "2x5xf32")]
)
def test_emit(cli, dense, stage, text):
    assert text in cli(f"inspect m.onnx --dim batch=2 --emit {stage}", dense).out


def test_emit_says_which_rewrites_fired_and_why_a_composite_stayed_plain(cli):
    body = "s = MatMul(x, x) p = Softmax(s) a = MatMul(p, x) y = Gelu(a)"
    out = cli(
        "inspect m.onnx --emit rewrites --no-kernels", build(body, {"x": normal(4, 4)}, symbolic=False)
    ).out
    assert "phase recognise\n     1 x recognise fired on Dot  # a" in out
    assert "declined Attention: its scores fit in" in out
    assert "Gelu keeps its plain form: this target has no other  # y" in out


def test_emit_shows_each_stage_of_a_dynamic_model(cli):
    assert (
        "# stage 2 of 2" in cli("inspect m.onnx --emit core", build("y = NonZero(x)", {"x": normal(3)})).out
    )


def test_whether_a_model_can_be_padded(cli):
    counted = build("n = ArgMax(x)  [grow] y = ConstantOfShape(n)", {"x": normal(3)})
    assert "padding      yes; model.padded needs bounds for grow_size" in cli("inspect m.onnx", counted).out
    padding = cli("inspect m.onnx --json", build("[det] y = Det(x)", {"x": normal(2, 2)})).json["padding"]
    assert padding["possible"] is False and 'node "det"' in padding["reason"]


def test_modules_are_shown_whatever_the_operators(cli):
    body = (
        '["/fc/MatMul"] h = MatMul(x, val_1)  ["/fc/Neg"] a = Neg(h)  ["/odd/M"] y = com.microsoft.Mystery(a)'
    )
    model = build(body, {"x": normal(2, 3)}, {"val_1": normal(3, 5)}, symbolic=False)
    rows = [line.split() for line in cli("inspect m.onnx", model).out.splitlines()]
    assert rows[-3:] == [
        ["fc", "[2,", "5]", "15", "a"],
        ["weight", "[3,", "5]", "15", "val_1"],
        ["odd", "[...]", "y"],
    ]
    fc, _ = cli("inspect m.onnx --json", model).json["modules"]
    assert (fc["name"], fc["output"]["name"], fc["weights"]) == ("fc", "a", ["val_1"])
    assert cli("inspect m.onnx --module fc", model).out.split()[-4:] == ["(MatMul)", "[2,", "5]", "h"]
