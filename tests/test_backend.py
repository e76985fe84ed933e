"""onnx2jax.backend, and the onnx package's own suite run against it."""

import os
import unittest
import warnings
from unittest import mock

import jax
import numpy as np
import onnx.backend.test
import pytest
from onnx import helper
from onnx.backend.test.loader import load_model_tests

import onnx2jax
from onnx2jax import backend
from tests.models import build, f32

# Generating the node cases takes ten seconds, so their names are not known when tests are collected.
# A test runs a share of them instead.
SHARES = 32
DEVICES = list(filter(backend.supports_device, ["CPU", "CUDA"]))
LIGHT = sorted(load_model_tests(kind="real"), key=lambda case: case.name)

QUICK_MODELS = ("shufflenet", "squeezenet")

NUMPY_STREAM = "it expects the very numbers that NumPy's generator drew, which ONNX does not specify"
EXPECTED_FAILURES = {
    "test_attention_4d_causal_fp16_expanded": (
        "it expects, to the last place, a Softmax that rounds every step to float16; ours works in float32"
    ),
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "it counts ceil_mode's overhang as padding, which neither the specification nor ONNX Runtime does"
    ),
    "test_bernoulli": NUMPY_STREAM,
    "test_bernoulli_double": NUMPY_STREAM,
    "test_bernoulli_double_expanded": NUMPY_STREAM,
    "test_bernoulli_expanded": NUMPY_STREAM,
    "test_bernoulli_seed": NUMPY_STREAM,
    "test_bernoulli_seed_expanded": NUMPY_STREAM,
    "test_loop16_seq_none": "the suite takes len() of each item of a sequence, and one is a scalar",
    "test_training_dropout": NUMPY_STREAM,
    "test_training_dropout_default": NUMPY_STREAM,
    "test_training_dropout_default_mask": NUMPY_STREAM,
    "test_training_dropout_mask": NUMPY_STREAM,
}
# These expect 1.9e-7, the rounding noise of NumPy's float32 FFT, where the answer is 0, and allow 1e-7.
# JAX 0.10 leaves the same noise, and JAX 0.12 gives 0.
NOISY_REFERENCES = ["test_dft_inverse", "test_dft_inverse_opset19"]


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    """A unittest.TestCase with a method for each case and device."""
    with warnings.catch_warnings(action="ignore"):  # some cases overflow on purpose as they are made
        cases = onnx.backend.test.BackendTest(backend).tests
    with mock.patch.dict(os.environ, ONNX_MODELS=str(tmp_path_factory.mktemp("light"))):
        yield cases


def run_cases(suite, names):
    """Run on every device there is. A skip, or a pass that was expected to fail, is a fault too."""
    faults = []
    for device in DEVICES:
        for name in names:
            try:
                suite(f"{name}_{device.lower()}").debug()
            except Exception as error:
                if name not in EXPECTED_FAILURES or isinstance(error, onnx2jax.Error | unittest.SkipTest):
                    faults.append(f"{name} on {device}: {type(error).__name__}: {error}")
            else:
                if name in EXPECTED_FAILURES:
                    faults.append(f"{name} on {device} passes, but is listed as a failure")
    jax.clear_caches()  # or thousands of compiled programs stay in memory
    assert not faults, "\n".join(faults)


def names_of(kind):
    return sorted(case.name for case in load_model_tests(kind=kind))


@pytest.mark.filterwarnings("ignore:.*rng_key")
@pytest.mark.parametrize("share", range(SHARES))
def test_node_cases(suite, share, pytestconfig):
    """Only `make fuzz` runs them all. A case that spells out an operator's function body is the slowest."""
    names = names_of("node")[share::SHARES]
    if pytestconfig.getoption("rounds") == 1:
        spelled_out = [name for name in names if "_expanded" in name]
        names = [name for name in names if name not in spelled_out][::3] + spelled_out[::16]
    run_cases(suite, [name for name in names if name not in NOISY_REFERENCES and "FNUZ" not in name])


@pytest.mark.as_users
def test_node_cases_that_fast_compilation_gets_wrong(suite):
    run_cases(suite, [name for name in names_of("node") if "FNUZ" in name])


@pytest.mark.usefixtures("suite")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", NOISY_REFERENCES)
def test_an_inverse_transform_matches_its_case_or_the_exact_answer(name, device):
    (case,) = (case for case in load_model_tests(kind="node") if case.name == name)
    ((inputs, (stored,)),) = case.data_sets
    spectrum = np.fft.ifft(inputs[0].astype(np.float64) @ [1, 1j], axis=1)
    exact = np.stack([spectrum.real, spectrum.imag], -1)
    (got,) = backend.run_model(case.model, inputs, device)
    assert (got.shape, got.dtype) == (stored.shape, stored.dtype)
    assert any(np.allclose(got, want, case.rtol, case.atol) for want in (stored, exact))


def test_simple_cases(suite):
    run_cases(suite, names_of("simple"))


@pytest.mark.parametrize("case", LIGHT, ids=lambda case: case.model_name)
def test_light_models(suite, case, pytestconfig):
    if pytestconfig.getoption("rounds") == 1 and case.model_name not in QUICK_MODELS:
        pytest.skip("make fuzz runs it")
    assert case.url.startswith("onnx/backend/test/data/light/"), "it would be downloaded"
    run_cases(suite, [case.name])


def test_expected_failures_exist(suite):
    assert EXPECTED_FAILURES.keys() <= set(names_of("node"))


@pytest.mark.parametrize("pack", [lambda x: x, lambda x: [x], lambda x: {"x": x}])
def test_results_are_numpy_arrays_of_the_declared_types(pack):
    x = np.array([2**40 + 1, -3])
    model = build("y = Neg(x) z = Cast<to=11>(x)", {"x": x}, outputs="y z")
    with jax.enable_x64(False):
        outputs = backend.run_model(model, pack(x))
        assert not jax.config.jax_enable_x64
    assert all(type(y) is np.ndarray and y.flags.writeable for y in outputs)
    np.testing.assert_array_equal(outputs[0], -x, strict=True)
    np.testing.assert_array_equal(outputs["z"], x.astype(np.float64), strict=True)


def test_keywords_reach_load_and_run():
    model = build("u = RandomUniformLike(x) y = Neg(u)", {"x": f32([0])})
    prepared = backend.prepare(model, outputs=["u"])
    first, second = (prepared.run(f32([0]), rng_key=jax.random.key(seed))["u"] for seed in (0, 1))
    assert first != second


def test_unknown_keywords_are_ignored():
    model, key = build("y = RandomUniformLike(x)", {"x": f32([0])}), jax.random.key(1)
    (want,) = backend.prepare(model, strict=False, source="x").run(f32([0]), rng_key=key, verbose=True)
    assert backend.run_model(model, f32([0]), strict=False, rng_key=key)[0] == want
    assert backend.is_compatible(model, strict=False)


def test_the_number_of_inputs_is_checked():
    with pytest.raises(onnx2jax.InputError, match="got 2"):
        backend.run_model(build("y = Neg(x)", {"x": f32(1)}), [f32(1), f32(2)])


@pytest.mark.parametrize(
    ("node", "inputs", "options", "want"),
    [
        (helper.make_node("Clip", ["x", "", "high"], ["y"]), [f32([1, 5]), f32(2)], {}, [1, 2]),
        (helper.make_node("Clip", ["x"], ["y"], max=2.0), f32([1, 5]), {"opset_version": 6}, [1, 2]),
        (helper.make_node("Add", ["x", "x"], ["y"]), {"x": f32([1, 5])}, {}, [2, 10]),
        (helper.make_node("SequenceLength", ["s"], ["y"]), [[f32([1]), f32([2, 3])]], {}, 2),
        (helper.make_node("Binarizer", ["x"], ["y"], domain="ai.onnx.ml"), [f32([-1, 5])], {}, [0, 1]),
        (helper.make_node("Gelu", ["x"], ["y"], domain="com.microsoft"), [f32([0, 50])], {}, [0, 50]),
    ],
)
def test_run_node(node, inputs, options, want):
    (y,) = backend.run_node(node, inputs, **options)
    assert y.tolist() == want


@pytest.mark.parametrize("device", ["CPU:999", "CPU:-1", "CUDA:999", "abacus"])
def test_a_missing_device_is_refused(device):
    model = build("y = Neg(x)", {"x": f32(1)})
    assert not backend.supports_device(device)
    assert not backend.is_compatible(model, device)
    with pytest.raises(onnx2jax.UnsupportedError, match="no device"):
        backend.prepare(model, device)


def test_is_compatible():
    assert backend.is_compatible(build("y = Neg(x)", {"x": f32(1)}), "CPU:0")
    assert not backend.is_compatible(build("y = com.microsoft.Unheard(x)", {"x": f32(1)}))
