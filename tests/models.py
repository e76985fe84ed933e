"""Tiny ONNX models for tests, and independent answers to compare with."""

import jax
import numpy as np
import onnx
import onnx.parser
import onnxruntime as ort
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import onnx2jax
from tests.closeness import allowed_errors, assert_within

rng = np.random.default_rng(0)


def reseed():
    rng.bit_generator.state = np.random.default_rng(0).bit_generator.state


def f32(values):
    return np.array(values, np.float32)


def normal(*shape, dtype=np.float32):
    return np.asarray(rng.standard_normal(shape)).astype(dtype)


def integers(low, high, *shape, dtype=np.int64):
    return np.asarray(rng.integers(low, high, shape)).astype(dtype)


def build(body, inputs, constants=None, *, outputs="y", opset=21, ml_opset=3, symbolic=True):
    """A model from ONNX text, such as "y = Softmax<axis=0>(x)", or from a list of NodeProtos.

    `inputs` maps names to sample arrays. With `symbolic`, axis 1 of "x" is declared as "x1".
    `constants` become initializers, and `outputs` is a string of names.
    """
    imports = f'"" : {opset}, "ai.onnx.ml" : {ml_opset}, "com.microsoft" : 1'
    text = body if isinstance(body, str) else ""
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> g () => () {{ {text} }}")
    if not isinstance(body, str):
        model.graph.node.extend(body)
    for name, value in inputs.items():
        value = np.asarray(value)
        dims = [f"{name}{axis}" for axis in range(value.ndim)] if symbolic else value.shape
        dtype = helper.np_dtype_to_tensor_dtype(value.dtype)
        model.graph.input.append(helper.make_tensor_value_info(name, dtype, dims))
    for name, value in (constants or {}).items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    model.graph.output.extend(helper.make_empty_tensor_value_info(name) for name in outputs.split())
    return model


def session(model):
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return ort.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def onnxruntime(model, inputs):
    return session(model).run(None, {name: _feed(value) for name, value in inputs.items()})


def reference(model, inputs):
    return ReferenceEvaluator(model).run(None, {name: _feed(value) for name, value in inputs.items()})


def _feed(value):
    return np.asarray(value) if isinstance(value, np.generic) else value


def assert_close(got, want, tolerance=1e-5):
    """Same shape, and each float within `tolerance` of its own size. All else must be equal."""
    got, want = np.asarray(got), np.asarray(want)
    assert got.shape == want.shape
    if "float" not in got.dtype.name:
        np.testing.assert_array_equal(got, want)
        return
    got, want = got.astype(np.float64), want.astype(np.float64)
    assert_within(got, want, allowed_errors(want, tolerance))


def assert_spec_fits(loaded, inputs, results):
    """Every size that the signature can evaluate is the real one, and so is every dtype."""
    sizes = {
        str(dim): size
        for spec in loaded.inputs
        if spec.kind == "tensor" and spec.shape is not None
        for dim, size in zip(spec.shape, np.shape(inputs[spec.name]), strict=True)
    }
    for spec, result in zip(loaded.outputs, results, strict=True):
        if spec.kind != "tensor":
            continue
        if spec.dtype is not None and spec.dtype.kind != "O":
            assert result.dtype == jax.dtypes.canonicalize_dtype(spec.dtype), spec
        for dim, size in zip(spec.shape, result.shape, strict=True) if spec.shape is not None else ():
            if isinstance(dim, int) or dim.symbols <= sizes.keys():
                assert size == (dim if isinstance(dim, int) else dim.evaluate(sizes)), spec


def check(body, inputs, constants=None, *, want=onnxruntime, tolerance=1e-5, **options):
    """Run a model from `build`, and compare its results and its symbolic shapes with `want`.

    `want` is `onnxruntime`, `reference`, or the expected value (a tuple for several outputs).
    Returns the loaded model.
    """
    model = build(body, inputs, constants, **options)
    loaded = onnx2jax.load(model)
    results = list(loaded.run(inputs).values())
    expected = want(model, inputs) if callable(want) else want if isinstance(want, tuple) else (want,)
    for got, value in zip(results, expected, strict=True):
        assert_close(got, value, tolerance)
        if callable(want) and value.dtype.kind not in "OU":
            assert got.dtype == jax.dtypes.canonicalize_dtype(value.dtype)
    assert_spec_fits(loaded, inputs, results)
    return loaded


def mlp(**options):
    """A two-layer network exported at batch 1: its ONNX model, an input, and the same thing in JAX."""
    x, weights = normal(1, 3), {"w": normal(4, 3), "b": normal(4), "v": normal(4, 3)}
    body = "h = Gemm<transB=1>(x, w, b) t = Tanh(h) y = MatMul(t, v)"

    def by_hand(params, x):
        return jax.numpy.tanh(x @ params["w"].T + params["b"]) @ params["v"]

    return build(body, {"x": x}, weights, **{"symbolic": False, **options}), x, by_hand
