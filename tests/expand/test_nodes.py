from contextlib import suppress

import ml_dtypes
import numpy as np
import pytest
from onnx import helper

import onnx2jax
from onnx2jax import InvalidModelError, ShapeError, UnsupportedError
from onnx2jax.core import Value
from onnx2jax.expand import nodes
from onnx2jax.ops.registry import OPERATORS, Operator
from tests.crashes import Crash, explain_to_user
from tests.graphs import load
from tests.models import build, check, f32


@pytest.mark.parametrize(
    ("body", "dtype", "allowed"),
    [
        ("y = Sqrt(x)", np.int32, "floats"),
        ("y = Softmax(x)", np.int64, "floats"),
        ("y = Sigmoid(x)", np.uint8, "floats"),
        ("y = Exp(x)", ml_dtypes.float8_e4m3fn, "floats"),
        ("y = And(x, x)", np.int32, "booleans"),
        ("y = Not(x)", np.float32, "booleans"),
        ("y = BitwiseXor(x, x)", np.float32, "integers"),
        ("y = Add(x, x)", np.bool_, "floats or integers"),
        ("y = Add(x, x)", object, "floats or integers"),
        ("y = Less(x, x)", np.complex64, "floats or integers"),
        ("y = Gather(x, x)", np.float32, "integers"),
        ("y = Reshape(x, x)", np.float32, "integers"),
        ("y = Where(x, x, x)", np.float32, "booleans"),
    ],
)
def test_a_kind_of_operand_that_the_schema_forbids(body, dtype, allowed):
    with pytest.raises(
        ShapeError, match=rf'node "y".*\("x"\) is \w+, but the operator takes {allowed} there'
    ):
        onnx2jax.load(build(body, {"x": np.ones(2, dtype)}))


def test_operands_are_checked_in_a_call_if_their_rank_was_unknown_at_load():
    model = build("y = Sqrt(x)", {"x": np.int32(4)})
    model.graph.input[0].type.tensor_type.ClearField("shape")
    with pytest.raises(ShapeError, match="takes floats"):
        onnx2jax.load(model)(4)


def test_a_type_that_a_later_opset_allows():
    check("y = Relu(x)", {"x": np.array([-1, 2], np.int32)}, opset=6, want=np.array([0, 2]))


def test_a_users_operator_takes_any_type():
    model = build("y = Sqrt(x)", {"x": np.int32(4)})
    assert onnx2jax.load(model, custom_ops={("", "Sqrt"): lambda x: x // 2})(4) == 2


@pytest.mark.parametrize("value", ['"0.5"', "[0.5]"])
def test_attribute_types_of_an_operator_without_a_schema(value):
    with pytest.raises(InvalidModelError, match='"alpha" has the wrong type'):
        onnx2jax.load(build(f"y = com.microsoft.QuickGelu<alpha = {value}>(x)", {"x": f32([1])}))


def test_all_unknown_operators_are_listed_at_once():
    model = build("a = acme.Foo(x) b = acme.Foo(a) c = Gelu(b) y = Bar(c)", {"x": f32([1])}, opset=17)
    with pytest.raises(
        UnsupportedError, match=r"acme.Foo.* and 1 more; .*begins at opset 20; .*Bar.*custom_ops"
    ):
        onnx2jax.load(model)


def test_an_error_names_the_node_and_the_shapes():
    with pytest.raises(ShapeError, match=r'node "y" \(MatMul, opset 21\): .*float32\[2, 3\]'):
        onnx2jax.load(build("y = MatMul(x, x)", {"x": np.ones((2, 3), np.float32)}, symbolic=False))


def test_a_name_in_an_error_cannot_drive_a_terminal():
    node = helper.make_node("Sqrt", ["x"], ["y"], name="\x1b[2J")
    with pytest.raises(ShapeError) as caught:
        onnx2jax.load(build([node], {"x": np.array([1])}))
    assert str(caught.value).startswith(r'node "\x1b[2J" (Sqrt')


@pytest.fixture
def broken_neg(monkeypatch):
    def neg(x: Value) -> Value:
        return x.shape[9]

    monkeypatch.setitem(OPERATORS, ("", "Neg"), [Operator(neg, since=1)])


@pytest.mark.usefixtures("broken_neg")
def test_a_crash_reaches_a_user_as_our_error_and_admits_that_it_may_be_ours(monkeypatch):
    monkeypatch.setattr(nodes, "explain_crash", explain_to_user)
    with pytest.raises(InvalidModelError, match=r'node "y" \(Neg.*IndexError.*fault in onnx2jax') as caught:
        load("g (float[2] x) => (y) { y = Neg(x) }")
    assert isinstance(caught.value.__cause__, IndexError)


@pytest.mark.usefixtures("broken_neg")
@pytest.mark.parametrize(
    "body",
    [
        "y = Neg(x)",
        "y = If(c) <then_branch = t () => (r) { r = Neg(x) }, else_branch = e () => (r) { r = Abs(x) }>",
        "y = Loop(, c, x) <body = b (int64 i, bool go, float[2] s) => (go, r) { r = Neg(s) }>",
    ],
    ids=["node", "If", "Loop"],
)
def test_a_crash_fails_a_test_that_accepts_refusals(body):
    with pytest.raises(Crash, match="IndexError"), suppress(Exception):
        load(f"g (float[2] x, bool c) => (y) {{ {body} }}")


@pytest.mark.parametrize(
    ("operator", "task"),
    [
        ("GreedySearch<eos_token_id=0>", "text-generation"),
        ("Sampling<model_type=0>", "text-generation"),
        ("BeamSearch<model_type=1>", "text2text-generation"),
        ("WhisperBeamSearch<eos_token_id=0>", "automatic-speech-recognition"),
    ],
)
def test_a_built_in_search_says_what_to_export_instead(operator, task):
    with pytest.raises(onnx2jax.UnsupportedError, match=rf"--task {task}-with-past .*onnx2jax\.Decoder"):
        onnx2jax.load(build(f"y = com.microsoft.{operator}(x)", {"x": np.zeros((1, 2), np.int32)}))


def test_a_file_for_one_processor_says_how_to_save_it():
    proto = build("y = com.microsoft.nchwc.ReorderInput(x)", {"x": np.zeros((1, 8, 2, 2), np.float32)})
    proto.opset_import.add(domain="com.microsoft.nchwc", version=1)
    with pytest.raises(onnx2jax.UnsupportedError, match=r"ReorderInput.*ORT_ENABLE_EXTENDED"):
        onnx2jax.load(proto)
