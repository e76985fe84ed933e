from itertools import groupby

from onnx2jax.cli import reference
from onnx2jax.cli.timing import Schedule, Timing, race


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
