import subprocess
import sys

import pytest

from onnx2jax.measuring import tuner
from onnx2jax.measuring.timing import Schedule
from tests.models import build, normal


@pytest.fixture
def convolution(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(tuner, "_SCHEDULE", Schedule(1, 0))
    return build("y = Conv(x, w)", {"x": normal(1, 8, 9, 9)}, {"w": normal(32, 8, 3, 3)}, symbolic=False)


def test_tune_lists_its_choices_and_other_commands_use_them(cli, convolution):
    (choice,) = cli("tune m.onnx --json", convolution).json["choices"]
    assert {choice["estimated"], choice["chosen"]} <= choice["seconds"].keys()
    assert len(list(tuner.cache_folder().iterdir())) == 1
    assert "of 1 choices" in cli("tune m.onnx").out
    assert cli("check m.onnx --tune").status == 0


def test_there_is_nothing_to_tune_without_rewrites(cli, convolution):
    assert "--no-optimize" in cli("tune m.onnx --no-optimize", convolution).error


def test_the_command_starts_beside_the_folder_of_times(convolution, tmp_path):
    """In an editable install, that folder would hide a package of the same name."""
    tuner.cache_folder().mkdir(parents=True)
    subprocess.run([sys.executable, "-m", "onnx2jax", "tune", "--help"], cwd=tmp_path, check=True)
