"""`load(tune=True)`, with made-up times."""

import itertools
import json
import pickle

import jax
import pytest

import onnx2jax
from onnx2jax.measuring import tuner
from onnx2jax.measuring.timing import Timing
from tests.models import assert_close, build, normal

X, NUMBERS = normal(1, 8, 9, 9), itertools.count()


@pytest.fixture
def races(monkeypatch, tmp_path):
    """The names in each race. All run once, and im2col wins."""
    names = []

    def race(contenders, schedule):
        names.append(list(contenders))
        jax.tree.map(assert_close, *(contenders[name]() for name in ("direct", "im2col")))
        return {name: Timing((1.0 if name == "im2col" else 2.0,)) for name in contenders}

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(tuner, "race", race)
    monkeypatch.setattr(tuner, "_DOUBT", 100)
    return names


def tuned_form(call=lambda model: model(X)):
    """Of a program that is new each time, as in another process."""
    proto = build("y = Conv(x, w)", {"x": X}, {"w": normal(32, 8, 3, 3)})
    proto.graph.name = f"number {next(NUMBERS)}"
    model = onnx2jax.load(proto, tune=True)
    assert_close(call(pickle.loads(pickle.dumps(model))), onnx2jax.load(proto)(X))
    return "convolution" if "stablehlo.convolution" in model.lower(X).as_text() else "product"


def test_the_fastest_form_is_taken_and_timed_only_once(races):
    assert tuned_form(lambda model: jax.jit(model)(X)) == tuned_form() == "product"
    assert len(races) == 1


@pytest.mark.parametrize("damage", [b"", b"\xff{", b"[]", b'{"im2col": 1}', None])
def test_a_damaged_file_is_timed_again(races, damage):
    tuned_form()
    (path,) = tuner.cache_folder().iterdir()
    path.write_bytes(json.dumps(dict.fromkeys(races[0], "fast")).encode() if damage is None else damage)
    assert tuned_form() == "product"
    assert len(races) == 2 and json.loads(path.read_bytes())["im2col"] == 1


def test_a_folder_that_cannot_be_written_only_costs_time(races, tmp_path):
    (tmp_path / "onnx2jax").touch()
    assert tuned_form() == "product"
