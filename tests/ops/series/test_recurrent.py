import jax
import numpy as np
import pytest
from jax.test_util import check_grads

import onnx2jax
from tests.models import build, check, f32, normal, onnxruntime

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
STEPS, BATCH, FEATURES, HIDDEN = 5, 3, 4, 2
every_operator = pytest.mark.parametrize("op", GATES)


def layer(op, attributes="", *, direction="bidirectional", lengths=None, steps=STEPS, dtype=np.float32):
    """The arguments of `check` for a layer with every optional input but, unless given, the lengths."""
    count, rows = 2 if direction == "bidirectional" else 1, GATES[op] * HIDDEN
    inputs = {"x": normal(steps, BATCH, FEATURES), "h": normal(count, BATCH, HIDDEN)}
    weights = {"w": normal(count, rows, FEATURES), "r": normal(count, rows, HIDDEN)}
    weights["b"] = normal(count, 2 * rows)
    operands, outputs = "x, w, r, b, " + ('""' if lengths is None else "n") + ", h", "y yh"
    if op == "LSTM":
        inputs["c"], weights["p"] = normal(count, BATCH, HIDDEN), normal(count, 3 * HIDDEN)
        operands, outputs = operands + ", c, p", "y yh yc"
    inputs, weights = ({k: (v / 2).astype(dtype) for k, v in d.items()} for d in (inputs, weights))
    if lengths is not None:
        inputs["n"] = np.int32(lengths)
    attributes = f'hidden_size={HIDDEN}, direction="{direction}"' + (attributes and f", {attributes}")
    body = f"{outputs.replace(' ', ', ')} = {op}<{attributes}>({operands})"
    return {"body": body, "inputs": inputs, "constants": weights, "outputs": outputs}


def answer(case):
    return tuple(onnxruntime(build(**case), case["inputs"]))


@every_operator
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
def test_directions(op, direction):
    check(**layer(op, direction=direction))


@every_operator
def test_each_sequence_ends_at_its_own_length(op):
    check(**layer(op, lengths=[2, STEPS, 0]))


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("GRU", "linear_before_reset=1"),
        ("GRU", "linear_before_reset=1, clip=0.4"),
        ("GRU", "clip=0.4"),
        ("RNN", "clip=0.4"),
        ("LSTM", "input_forget=1"),
        ("RNN", 'activations=["Relu", "Softsign"]'),
        ("GRU", 'activations=["HardSigmoid", "Elu", "Sigmoid", "LeakyRelu"]'),
        (
            "LSTM",
            'activations=["HardSigmoid", "Softplus", "Affine", "Sigmoid", "ThresholdedRelu", "ScaledTanh"],'
            "activation_alpha=[0.3, 0.7, 0.1, 1.5], activation_beta=[0.4, -0.2, 0.6]",
        ),
    ],
)
def test_attributes(op, attributes):
    check(**layer(op, attributes, lengths=[3, 1, STEPS]))


def test_lstm_clips_the_input_of_its_last_activation_but_not_the_state():
    """ONNX Runtime leaves this one activation's input unclipped."""
    check(
        'y, yh, yc = LSTM<hidden_size=1, clip=1.0>(x, w, w, "", "", "", c)',
        {"x": f32([[[0]]]), "c": f32([[[10]]])},
        {"w": np.zeros((1, 4, 1), np.float32)},
        outputs="yh yc",
        want=([[[np.tanh(1) / 2]]], [[[5]]]),
    )


@every_operator
def test_batch_first(op):
    y, *lasts = answer(case := layer(op, lengths=[2, STEPS, 1]))
    case["body"] = case["body"].replace("<", "<layout=1, ")
    case["inputs"] = {k: v if k == "n" else v.swapaxes(0, 1) for k, v in case["inputs"].items()}
    check(**case, want=(y.transpose(2, 0, 1, 3), *(last.swapaxes(0, 1) for last in lasts)))


@every_operator
def test_opset_1(op):
    want = answer(case := layer(op))
    check(**case | {"body": case["body"].replace("<", "<output_sequence=1, ")}, opset=1, want=want)


def test_hidden_size_comes_from_weights_that_are_inputs():
    want = answer(case := layer("GRU"))
    body = case["body"].replace(f"hidden_size={HIDDEN}, ", "")
    check(body, case["inputs"] | case["constants"], outputs="y yh", want=want)


def test_symbolic_shapes():
    model = onnx2jax.load(build(**layer("LSTM", lengths=[1, 2, 3])))
    assert [str(spec.shape) for spec in model.outputs] == ["(x0, 2, x1, 2)", "(2, x1, 2)", "(2, x1, 2)"]


def test_no_steps_keep_the_state():
    case = layer("LSTM", steps=0)
    check(**case, want=(np.zeros((0, 2, BATCH, HIDDEN)), case["inputs"]["h"], case["inputs"]["c"]))


def test_half_precision():
    check(**layer("LSTM", dtype=np.float16), tolerance=1e-3)


@pytest.mark.parametrize(("op", "attributes"), [("GRU", "linear_before_reset=1"), ("LSTM", "")])
def test_a_step_has_one_product(op, attributes):
    case = layer(op, attributes, direction="forward")
    text = onnx2jax.load(build(**case), optimize=False).lower(**case["inputs"]).as_text()
    assert (text.count("stablehlo.while"), text.count("stablehlo.dot_general")) == (1, 2)


@every_operator
def test_gradients(op):
    with jax.enable_x64(True):
        case = layer(op, direction="reverse", lengths=[2, STEPS, 0], dtype=np.float64)
        model, inputs = onnx2jax.load(build(**case)), case["inputs"]
        function = jax.jit(lambda params, x: model.apply(params, **inputs | {"x": x}))
        check_grads(function, (model.params, inputs["x"]), order=1, modes=["rev"], eps=1e-6)


def test_padding_reaches_neither_results_nor_gradients():
    want = answer(case := layer("GRU", direction="forward", lengths=[2, 2, 2]))
    case["inputs"]["x"][2:] = np.nan
    model = check(**case, want=want)
    gradients = jax.grad(lambda params: model.apply(params, **case["inputs"])[0].sum())(model.params)
    assert all(np.isfinite(gradient).all() for gradient in gradients.values())


def test_an_impossible_constant_length_is_refused():
    case = layer("RNN", lengths=[1, 2, STEPS + 1])
    case["constants"]["n"] = case["inputs"].pop("n")
    with pytest.raises(onnx2jax.ShapeError, match="sequence_lens holds 6"):
        onnx2jax.load(build(**case, symbolic=False))


@pytest.mark.parametrize(
    "attributes", ['activations=["Tanh", "Swish"]', 'activations=["Tanh"]', "layout=2", "clip=-1.0"]
)
def test_bad_attributes(attributes):
    with pytest.raises(onnx2jax.InvalidModelError):
        onnx2jax.load(build(**layer("RNN", attributes)))


@pytest.mark.parametrize("name", "wrbp")
def test_weights_for_too_few_directions(name):
    case = layer("LSTM")
    case["constants"][name] = case["constants"][name][:1]
    with pytest.raises(onnx2jax.ShapeError, match=f"{name.upper()} is"):
        onnx2jax.load(build(**case))
