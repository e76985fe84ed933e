"""The commands for people who look inside a model, or benchmark XLA."""

import runpy

import pytest

from tests.models import normal

QUICK = "--rounds 1 --seconds 0"


def test_a_profile_as_json(cli, dense):
    data = cli("profile m.onnx --dim batch=64 --json", dense).json
    assert sum(x["seconds"] for x in data["nodes"]) == pytest.approx(data["seconds"])
    assert sum(x["flops"] for x in data["layers"]) == 2 * 64 * 3 * 5


def test_hlo_a_picture_and_source(cli, dense):
    assert "HloModule" in cli("inspect m.onnx --emit hlo", dense).out
    assert cli("inspect m.onnx --emit svg").out.startswith("<svg")
    assert cli("export m.onnx -o net.py").status == 0
    net = runpy.run_path("net.py")
    assert net["apply"](net["load_params"](), normal(7, 3)).shape == (7, 5)


def test_bench_of_a_gradient_in_16_bits(cli, dense):
    assert cli(f"bench m.onnx --grad --dtype bfloat16 {QUICK} --json", dense).json["seconds"]["latency"] > 0


def test_xla_flags_reach_a_fresh_process(cli, dense):
    assert "no_such_flag" in cli(f"bench m.onnx {QUICK} --xla-flags=--no_such_flag --xla-flags=", dense).error


def test_two_sets_of_xla_flags_are_compared(cli, dense, pytestconfig):
    if not pytestconfig.getoption("as_users"):
        pytest.skip("make fuzz runs it")
    line = f"bench m.onnx --no-kernels {QUICK} --json --xla-flags=--xla_cpu_enable_fast_math=true"
    rows = cli(line, dense).json["xla_flags"]
    assert [x["flags"] for x in rows] == ["", "--xla_cpu_enable_fast_math=true"] and rows[0][
        "time_ratio"
    ] == 1
