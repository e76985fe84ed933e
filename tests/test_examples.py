"""The demo, and the model that it comes with."""

import re
import runpy
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnx2jax
from tests.models import assert_close, normal, onnxruntime

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture(autouse=True)
def as_a_script(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)


def test_demo_finds_the_shapes(capsys):
    runpy.run_path(str(EXAMPLES / "demo.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert "probabilities: float32[batch, 3, height, width]" in printed
    assert float(re.search(r"labels ([\d.]+)%", printed)[1]) > 95


def test_model_equals_onnxruntime_at_odd_sizes():
    path, inputs = EXAMPLES / "shapes.onnx", {"image": normal(2, 1, 13, 18)}
    assert_close(onnx2jax.load(path)(**inputs), onnxruntime(path, inputs)[0])


def test_model_is_the_one_that_the_script_trains():
    built = runpy.run_path(str(EXAMPLES / "train.py"))["untrained"](np.random.default_rng(0))
    saved = onnx.load(EXAMPLES / "shapes.onnx")
    onnx.checker.check_model(saved, full_check=True)
    assert list(saved.graph.node) == list(built.graph.node)
