"""The benchmarks still run and still refuse a wrong result. No time is asserted."""

import json
import subprocess
import sys
from pathlib import Path

import jax
import onnx
import pytest

import onnx2jax
from benchmarks import operators, packed, sizes, suppression, zoo
from benchmarks.harness import Setting
from onnx2jax.measuring.timing import Schedule
from tests.models import build, normal


def test_the_suite_on_a_right_model_and_a_wrong_one(tmp_path):
    bodies = {tmp_path / "right.onnx": "y = Mul(x, w)", tmp_path / "wrong.onnx": "y = RandomNormalLike(x)"}
    for path, body in bodies.items():
        onnx.save(build(body, {"x": normal(2, 3)}, {"w": normal(3)}), path)
    flags = ["--rounds=1", "--seconds=0", "--dim=x0=2", "--dim=x1=3", f"--json={tmp_path / 'out.json'}"]
    command = [sys.executable, "-m", "benchmarks", *bodies, *flags]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 1 and "FAILED" in done.stdout, done.stderr
    right, wrong = json.loads((tmp_path / "out.json").read_text())["models"]
    assert list(right["figures"]) == ["accuracy", "latency", "throughput", "training", "startup"]
    assert (right["figures"]["throughput"]["batch"], right["figures"]["startup"]["weight_bytes"]) == (16, 12)
    assert not wrong["figures"] and "a wrong result" in wrong["failed"]["accuracy"]


def test_each_strategy_is_checked_and_timed(tmp_path):
    setting = Setting(jax.devices()[0], "highest", Schedule(1, 0), tmp_path)
    chosen, seconds = operators.time_forms(operators.Convolution(6, 2, 4, 3).choice(), setting.schedule)
    assert {chosen, "direct", "im2col", "by_taps"} <= seconds.keys()


def test_a_stream_of_sizes_on_a_right_model_and_a_wrong_one(tmp_path):
    setting = Setting(jax.devices()[0], "highest", Schedule(1, 0), tmp_path)
    stream = sizes.Stream(range(2, 6), lambda rng, n: {"x": normal(n)})

    def measure(body):
        onnx.save(build(body, {"x": normal(2)}), tmp_path / "m.onnx")
        return sizes.measure(zoo.Case("m", tmp_path / "m.onnx", ()), stream, 48, setting)

    figures = measure("y = Relu(x)")
    assert figures["calls"] == 4 and figures["compiled_in_warm_up"] >= 1 and "full_over_exact" in figures
    with pytest.raises(onnx2jax.Error, match="a wrong result"):
        measure("y = RandomNormalLike(x)")
    assert sizes.STREAMS.keys() <= zoo.MODELS.keys()


def test_a_scene_of_boxes_is_checked_and_timed(tmp_path):
    setting = Setting(jax.devices()[0], "highest", Schedule(1, 0), tmp_path)
    (row,) = suppression.suppression(["few_classes"], setting).data["scenes"]
    assert row.keys() == {"scene", "onnx2jax", "onnxruntime", "over_onnxruntime"}


def test_packed_products_are_checked_and_timed(tmp_path, monkeypatch):
    monkeypatch.setattr(packed, "SHAPES", packed.SHAPES[:1])
    setting = Setting(jax.devices()[0], "highest", Schedule(1, 0), tmp_path)
    (row,) = packed.packed(["4"], setting).data["products"]
    assert row.keys() == {"rows", "onnx2jax", "over_float32", "over_onnxruntime"}
