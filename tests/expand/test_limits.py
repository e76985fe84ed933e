import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import onnx2jax
from onnx2jax.expand import budget
from tests.expand.oversized import FILES, IF, calls, graph, nested
from tests.models import f32


@pytest.fixture(scope="module")
def capped():
    if sys.platform != "linux":
        pytest.skip("the caps are Linux's")
    command = [sys.executable, "-m", "tests.expand.oversized"]
    return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)


def test_oversized_files_are_refused_or_left_open_within_the_caps(capped):
    outcomes = dict(line.split("\t", 1) for line in capped.stdout.splitlines())
    assert list(outcomes) == list(FILES), f"status {capped.returncode}: {capped.stderr[-2000:]}"
    assert {name: text for name, text in outcomes.items() if not re.search(FILES[name][1], text)} == {}
    assert "MemoryError" not in capped.stdout


def test_functions_nested_within_the_limit_run():
    assert onnx2jax.load(calls(30, "y = NEXT(x)"))(f32([2])).tolist() == [-2]


def test_a_call_does_not_double_its_work_at_each_level_of_if():
    expansions = []
    custom_ops = {("acme", "Count"): lambda x: expansions.append(None) or x}
    model = onnx2jax.load(nested(IF, 10, "seen = acme.Count(x) y{0} = NonZero(seen)"), custom_ops=custom_ops)
    assert model(f32([0, 3]), True).tolist() == [[1]]
    assert len(expansions) < 20


def test_a_node_left_open_at_load_runs_all_the_same(monkeypatch):
    monkeypatch.setattr(budget, "FREE_STEPS", 0)
    model = onnx2jax.load(graph("items = SplitToSequence(x) y = SequenceAt(items, k)", "float[500] x", k=-2))
    assert str(model.outputs[0]) == "y: float32[...]"
    assert model(np.arange(500)).tolist() == [498]
