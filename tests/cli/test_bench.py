from itertools import groupby

import pytest

import onnx2jax
from onnx2jax.cli import reference, sweep
from onnx2jax.measuring.timing import Schedule, Timing, race
from tests.models import build, normal


def test_bench_beside_onnxruntime(cli, dense):
    data = cli("bench m.onnx --json --rounds 1 --seconds 0", dense).json
    assert data["seconds"].keys() == {"load", "compile", "latency"}
    assert data["onnxruntime"]["time_ratio"] == data["seconds"]["latency"] / data["onnxruntime"]["latency"]
    assert data["onnxruntime"]["difference"] < 1e-5


def test_bench_alone(cli, dense, monkeypatch):
    monkeypatch.setattr(reference, "has_onnxruntime", lambda: False)
    outcome = cli("bench m.onnx --rounds 1 --seconds 0", dense)
    assert (
        "latency" in outcome.out and "ratio" not in outcome.out and "pip install onnxruntime" in outcome.err
    )


def test_contenders_alternate_after_a_warm_up():
    calls = []
    times = race({"a": lambda: calls.append("a"), "b": lambda: calls.append("b")}, Schedule(2, 0))
    assert "".join(name for name, _ in groupby(calls)) == "ababab"
    assert [len(timing.rounds) for timing in times.values()] == [2, 2]


def test_a_ratio_is_taken_within_rounds():
    assert Timing((2, 20, 30)).over(Timing((1, 10, 1))) == 2


def test_a_sweep_beside_onnxruntime(cli, dense):
    data = cli("bench m.onnx --json --dim batch=2:10 --sizes 3", dense).json
    calls = data["sweep"]
    assert sorted(call["sizes"]["batch"] for call in calls) == [2, 6, 10]
    assert calls[0]["compiled"] and data["seconds"]["compile"] == sum(call["compile"] for call in calls)
    ratio = sum(call["latency"] for call in calls) / sum(call["onnxruntime"] for call in calls)
    assert data["onnxruntime"]["time_ratio"] == pytest.approx(ratio)
    assert data["onnxruntime"]["difference"] < 1e-5


def test_a_sweep_of_two_axes_alone(cli, monkeypatch):
    monkeypatch.setattr(reference, "has_onnxruntime", lambda: False)
    model = build("y = Neg(x)", {"x": normal(1, 1, 1)})
    outcome = cli("bench m.onnx --dim x0=1:2 --dim x1=4:11:8 --dim x2=3", model)
    head, *rows = (line.split() for line in outcome.out.splitlines()[:3])
    assert head == ["x0", "x1", "compile", "latency"]
    assert sorted(row[:2] for row in rows) == [["1", "4"], ["2", "4"]]
    assert "x2=3" in outcome.err and "ratio" not in outcome.out


@pytest.mark.parametrize("size", ["5:2", "2:", ":4", "1:4:0", "1:2:3:4", "-1:4", "a:b"])
def test_a_bad_range(cli, dense, size):
    assert "LOW:HIGH" in cli(f"bench m.onnx --dim batch={size}", dense).error


def test_a_sweep_names_the_size_that_fails(cli):
    model = build("y = Reshape(x, pairs)", {"x": normal(2)}, {"pairs": [-1, 2]})
    assert "at x0=3" in cli("bench m.onnx --dim x0=2:3", model).error
    assert "no free axis" in cli("bench m.onnx --dim seq=2:3").error


@pytest.mark.parametrize(("count", "expected"), [(1, 1), (5, 5), (11, 11), (99, 12)])
def test_drawn_sizes_never_repeat(count, expected):
    points = sweep.draw({"a": range(3), "b": range(8, 40, 8)}, count, seed=0)
    assert len({(x["a"], x["b"]) for x in points}) == len(points) == expected
    assert all(x["a"] in range(3) and x["b"] in range(8, 40, 8) for x in points)


def test_only_a_call_that_compiles_is_repeated(dense):
    model, inputs = onnx2jax.load(dense), {"x": normal(2, 3)}
    (new, _), (known, _) = sweep.visit(model, inputs), sweep.visit(model, inputs)
    assert (new.compiled, len(new.calls)) == (True, 2)
    assert (known.compiled, len(known.calls), known.compile) == (False, 1, 0)
