import jax
import numpy as np
import pytest
from jax.test_util import check_grads

import onnx2jax
from tests.models import build, check, f32, normal, reference


def as_complex(x):
    return x[..., 0] + 1j * x[..., 1:].sum(-1)


def as_parts(z):
    return np.stack([z.real, z.imag], -1) if np.iscomplexobj(z) else z[..., None]


@pytest.mark.parametrize("length", [None, 1, 4, 11])
@pytest.mark.parametrize(
    ("attributes", "parts", "transform"),
    [
        ("inverse=0", 1, np.fft.fft),
        ("inverse=1", 2, np.fft.ifft),
        ("onesided=1", 1, lambda z, *rest: np.fft.rfft(z.real, *rest)),
        ("onesided=1, inverse=1", 2, np.fft.irfft),
    ],
)
def test_dft(attributes, parts, transform, length):
    x = normal(2, 5, 3, parts)
    operands, constants = ('x, "", a', {}) if length is None else ("x, n, a", {"n": length})
    want = as_parts(transform(as_complex(x), length, 1))
    model = check(f"y = DFT<{attributes}>({operands})", {"x": x}, constants | {"a": -3}, want=want)
    assert model.outputs[0].shape is not None


@pytest.mark.parametrize("opset", [17, 20])
def test_dft_default_axis(opset):
    check("y = DFT(x)", {"x": normal(2, 4, 6, 2)}, opset=opset)


def test_the_first_and_the_middle_bin_of_a_real_signal_are_exactly_real():
    x = normal(8, 10, 1)
    assert not np.asarray(onnx2jax.load(build("y = DFT(x)", {"x": x}))(x))[:, [0, 5], 1].any()


def test_dft_of_half_precision_and_of_an_empty_batch():
    for x in (normal(2, 6, 2, dtype=np.float16), normal(0, 6, 2)):
        check("y = DFT(x)", {"x": x}, want=as_parts(np.fft.fft(as_complex(f32(x)))), tolerance=1e-3)


@pytest.mark.parametrize(
    ("body", "shape", "message"),
    [
        ("y = DFT(x)", (1, 4, 3), "size 1 or 2"),
        ("y = DFT<onesided=1>(x)", (1, 4, 2), "size 1"),
        ("y = DFT<axis=-1>(x)", (1, 4, 2), "last axis"),
        ("y = DFT(x, zero)", (1, 4, 2), "must be positive"),
        ("y = STFT(x, zero)", (1, 4, 1), "frame_step is 0"),
        ('y = STFT(x, five, "", five)', (1, 4, 1), "does not fit"),
        ("y = STFT(x, five, w, five)", (1, 8, 1), "the window is"),
    ],
)
def test_errors(body, shape, message):
    model = build(
        body, {"x": normal(*shape)}, {"zero": 0, "five": 5, "w": normal(4)}, opset=17, symbolic=False
    )
    with pytest.raises(onnx2jax.ShapeError, match=message):
        onnx2jax.load(model)


@pytest.mark.parametrize(
    ("call", "parts"),
    [
        ("STFT(x, step, w)", 1),
        ("STFT<onesided=0>(x, step, w, n)", 2),
        ('STFT(x, step, "", n)', 1),
        ("STFT(x, step)", 1),
    ],
)
def test_stft(call, parts):
    constants = {"step": 3, "w": normal(7), "n": 7}
    check(f"y = {call}", {"x": normal(2, 20, parts)}, constants, want=reference)


def test_stft_of_a_real_signal_without_its_last_axis():
    check("y = STFT(x, step, w)", {"x": normal(2, 20)}, {"step": 3, "w": normal(8)})


def test_stft_of_long_frames():
    check("y = STFT(x, step, w)", {"x": normal(2, 90, 1)}, {"step": 7, "w": normal(40)}, want=reference)


def test_a_short_constant_frame_has_a_phase():
    window = np.hanning(21)[:-1].astype(np.float32)
    x = np.full((1, 20), 0.3, np.float32)
    spectrum = np.asarray(onnx2jax.load(build("y = STFT(x, step, w)", {"x": x}, {"step": 5, "w": window}))(x))
    assert spectrum.any(-1).all()


def test_stft_counts_frames_symbolically():
    model = onnx2jax.load(build("y = STFT(x, step, w)", {"x": normal(1, 9, 1)}, {"step": 4, "w": normal(8)}))
    assert str(model.outputs[0].shape) == "(x0, x1//4 - 1, 5, 2)"


@pytest.mark.parametrize(("call", "parts"), [("STFT(x, step, w)", 1), ("DFT<inverse=1, onesided=1>(x)", 2)])
def test_gradients(call, parts):
    with jax.enable_x64(True):
        x = normal(2, 9, parts, dtype=np.float64)
        model = onnx2jax.load(build(f"y = {call}", {"x": x}, {"step": 2, "w": normal(4, dtype=np.float64)}))
        check_grads(model.apply, (model.params, x), order=1)


@pytest.mark.parametrize("periodic", [0, 1])
@pytest.mark.parametrize(
    ("op", "opset", "symmetric"),
    [
        ("HannWindow", 17, np.hanning),
        ("BlackmanWindow", 17, np.blackman),
        ("HammingWindow", 29, np.hamming),
        ("HammingWindow", 17, lambda n: (4 + 42 * np.hanning(n)) / 46),
    ],
)
def test_windows_of_a_symbolic_size(op, opset, symmetric, periodic):
    body = f"n = Size(x) y = {op}<periodic={periodic}>(n)"
    model = check(body, {"x": normal(9)}, opset=opset, want=symmetric(9 + periodic)[:9])
    assert str(model.outputs[0].shape) == "(x0,)"


def test_a_long_half_precision_window():
    body = "y = HannWindow<periodic=0, output_datatype=10>(n)"
    check(body, {}, {"n": 70_000}, want=np.hanning(70_000), tolerance=1e-3)


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize(("bands", "length", "low"), [(8, 16, 0), (80, 400, 20), (40, 511, 125)])
def test_mel_weight_matrix(bands, length, low, traced):
    hertz = {"rate": np.array(16_000), "low": f32(low), "high": f32(7600)}
    sizes = {"bands": bands, "length": length}
    inputs, constants = (hertz, sizes) if traced else ({}, sizes | hertz)
    assert not check("y = MelWeightMatrix(bands, length, rate, low, high)", inputs, constants).params
