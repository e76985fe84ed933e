import ml_dtypes
import numpy as np
import pytest

from onnx2jax.expand.tables import is_computed_table

rng = np.random.default_rng(0)


def frequencies(n, base=1e4):
    return base ** (-np.arange(n) / n)


def angles(positions, n):
    return np.outer(np.arange(positions, dtype=np.float32), frequencies(n).astype(np.float32))


def joined(positions, n):
    return np.concatenate([np.sin(angles(positions, n)), np.cos(angles(positions, n))], -1)


def patches(height, width, n=8):
    rows, columns = np.broadcast_arrays(joined(height, n)[:, None], joined(width, n))
    return np.concatenate([rows, columns], -1)


def llama3(factor=32):
    f = frequencies(32, 5e5)
    blend = np.clip((8192 * f / (2 * np.pi) - 1) / 3, 0, 1)
    return blend * f + (1 - blend) * f / factor


def yarn(factor=40):
    ramp = np.clip((np.arange(32) - 10) / 13, 0, 1)
    return frequencies(32) * (1 - ramp + ramp / factor)


def dft(n):
    basis = np.fft.rfft(np.eye(n), axis=0)
    return np.concatenate([basis.real, basis.imag])


def mel(filters, bins):
    edges = 700 * (10 ** (np.linspace(0, 2840, filters + 2) / 2595) - 1)
    hertz = np.linspace(0, 8000, bins)
    return np.stack([np.interp(hertz, edges[i : i + 3], [0, 1, 0]) for i in range(filters)])


SLOPES_12 = 2.0 ** -np.array([1, 2, 3, 4, 5, 6, 7, 8, 0.5, 1.5, 2.5, 3.5])
CAUSAL = np.tril(np.ones((16, 16)))
COMPUTED = {
    "cosines": np.cos(angles(8192, 16)),
    "sines of a short context": np.sin(angles(8, 4))[None, None],
    "scaled cosines": 1.19 * np.cos(angles(256, 16) / 8),
    "cosines beside sines": np.stack([np.cos(angles(32, 8)), np.sin(angles(32, 8))], -1),
    "concatenated": joined(1500, 24),
    "interleaved": joined(50, 8).reshape(50, 2, 8).swapaxes(1, 2).reshape(50, 1, 16),
    "channels first": joined(50, 8).T[None],
    "a padding row": joined(50, 8) * (np.arange(50) != 1)[:, None],
    "patches after a class token": np.concatenate([np.zeros((1, 32)), patches(7, 7).reshape(49, 32)])[None],
    "patches of a wide image": patches(5, 12).reshape(60, 32),
    "a grid": patches(6, 9).transpose(2, 0, 1),
    "frequencies": frequencies(32)[None, :, None],
    "few frequencies": frequencies(4),
    "frequencies twice": np.tile(frequencies(16), 2),
    "llama3": llama3(),
    "yarn": yarn(),
    "longrope": frequencies(48) / np.interp(np.arange(48), [0, 10, 20, 30, 47], [1.08, 3, 24, 55, 64]),
    "slopes": -SLOPES_12[:, None, None],
    "slopes by distance": SLOPES_12[:, None, None] * np.arange(-20, 1),
    "causal": CAUSAL[None, None],
    "causal for each head": np.stack([CAUSAL] * 3),
    "band": CAUSAL - np.tril(CAUSAL, -3),
    "additive": np.where(CAUSAL, 0, -np.inf),
    "shifted windows": np.where(rng.random((4, 9, 9)) < 0.3, -100.0, 0),
    "dft": dft(64),
    "windowed dft": (dft(64) * np.hanning(65)[:64])[:, None],
    "hann": np.hanning(401)[:400],
    "hamming": np.hamming(64),
    "mel": mel(80, 201),
    "mel by columns": mel(20, 129).T,
}
LEARNED = {
    "ones": np.ones(64),
    "zeros": np.zeros((16, 16)),
    "a constant": np.full((16, 16), 0.1),
    "a small constant": np.full(64, 1e-6),
    "identity": np.eye(16),
    "normal": rng.normal(size=(64, 48)),
    "uniform": rng.random((16, 64)),
    "a kernel": rng.normal(size=(8, 8, 2, 2)),
    "a scale": 1 + 0.1 * rng.normal(size=64),
    "sorted": np.sort(rng.random(64))[::-1],
    "a spectrum": np.arange(1, 65) ** -2.0,
    "a ramp": np.linspace(1, 1e-4, 64),
    "ramps": np.arange(256.0).reshape(16, 16),
    "one wave": np.sin(np.arange(256.0)).reshape(16, 16),
    "mamba's decay": np.log(np.tile(np.arange(1.0, 17), (8, 1))),
    "pruned": rng.random((16, 64)) * (rng.random((16, 64)) < 0.05),
    "binary": rng.integers(0, 2, (16, 16)),
    "an outlier": np.where(np.arange(256).reshape(16, 16) == 0, 50, 0.01 * rng.normal(size=(16, 16))),
    "fine-tuned positions": joined(128, 16) + 0.02 * rng.normal(size=(128, 32)),
    "positions with a learned end": np.concatenate([joined(128, 16), rng.normal(size=(4, 32))]),
    "smooth positions": np.cumsum(np.cumsum(rng.normal(size=(512, 16)), 0), 0) / 1e4,
    "not finite": np.full((8, 8), np.nan),
    "empty": np.zeros((0, 4)),
    "a scalar": np.array(0.5),
}


@pytest.mark.parametrize("name", [*COMPUTED, *LEARNED])
def test_tables_are_told_from_weights(name):
    values = (COMPUTED | LEARNED)[name]
    for dtype in (np.float64, np.float32, np.float16, ml_dtypes.bfloat16):
        assert is_computed_table(values.astype(dtype)) is (name in COMPUTED), dtype


def test_a_table_may_have_passed_through_a_narrower_type():
    assert is_computed_table(joined(100, 8).astype(np.float16).astype(np.float32))


def test_integers_are_no_tables():
    assert not is_computed_table(CAUSAL.astype(np.int8))


def test_only_a_corner_of_a_learned_weight_is_read():
    """As float64, this view would take 80 GB."""
    steps = np.lib.stride_tricks.sliding_window_view(rng.normal(size=200_000).astype(np.float32), 100_000)
    assert not is_computed_table(steps)
