import io
import os
import shlex
import signal
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

from onnx2jax.cli.main import _parser
from onnx2jax.runtime.program import Program, warn
from tests.models import build, f32, normal

ROOT = Path(__file__).parents[2]
COMMANDS = ["inspect", "run", "check", "bench", "tune", "generate", "export"]


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_the_examples_in_the_help_parse(cli, command):
    outcome = cli(f"{command} --help")
    examples = [x for x in outcome.out.splitlines() if x.startswith("  onnx2jax ") and "--help" not in x]
    assert outcome.status == 0 and examples
    for example in examples:
        assert _parser().parse_args(shlex.split(example)[1:]).command in COMMANDS


@pytest.mark.parametrize(
    "line",
    [
        "",
        "walk m.onnx",
        "run",
        "run m.onnx --dim batch",
        "export m.onnx",
        "bench m.onnx --rounds 0",
        "check m.onnx --tolerance nan",
    ],
)
def test_a_malformed_command_exits_with_2(cli, line):
    assert cli(line).status == 2


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("inspect absent.onnx", "does not exist"),
        ("run m.onnx --dim bach=2", '"batch"'),
        ("run m.onnx --dim batch=-1", "NAME=SIZE"),
        (f"run m.onnx --dim batch={2**70}", "too large"),
        ("run m.onnx -i m.onnx", "not an .npy, .npz or .pb file"),
        ("run m.onnx --device cpu:99", "no device"),
        ("run m.onnx --device abacus", "no device"),
        ("run m.onnx --tensor z", "unknown tensor"),
        ("run m.onnx -o absent/y.npz", "No such file"),
    ],
)
def test_an_error_is_one_line(cli, dense, line, message):
    assert message in cli(line, dense).error


@pytest.mark.parametrize(
    "line", ["inspect --shapes", "inspect --json", "inspect --emit core", "run", "check"]
)
def test_names_cannot_drive_a_terminal(cli, line):
    name = "\x1b[2J\x9b\u202e"
    node = helper.make_node("Relu", [f"x{name}"], [f"y{name}"], name=name)
    outcome = cli(f"{line} m.onnx", build([node], {f"x{name}": normal(2)}, outputs=f"y{name}"))
    assert outcome.status == 0 and "[2J" in outcome.out
    assert (outcome.out + outcome.err).replace("\n", "").isprintable()


def test_a_name_stays_on_its_line(cli):
    node = helper.make_node("Relu", ["x"], ["y"], name="a\nb")
    assert r"# a\nb" in cli("inspect m.onnx --emit core", build([node], {"x": normal(2)})).out


def test_a_name_that_the_output_cannot_encode(cli):
    model = build([helper.make_node("Relu", ["图"], ["y"])], {"图": normal(2)})
    with redirect_stdout(io.TextIOWrapper(written := io.BytesIO(), "ascii")):
        assert cli("inspect m.onnx", model).status == 0
        assert rb"\u56fe: float32" in written.getvalue()


@pytest.mark.parametrize("command", ["run", "check", "bench", "inspect --emit jaxpr"])
def test_sizes_that_were_made_up_and_do_not_fit_come_with_advice(cli, command):
    model = build("y = Add(x, w)", {"x": normal(1, 3)}, {"w": normal(3)})
    error = cli(f"{command} m.onnx", model).error
    assert "64 is not 3" in error and "--dim" in error


def test_a_warning_is_one_line(cli, monkeypatch):
    monkeypatch.setattr(
        Program, "checked", lambda *args, own=Program.checked: warn("take care") or own(*args)
    )
    outcome = cli("run m.onnx", build("y = Neg(x)", {"x": normal(2)}))
    assert "onnx2jax: warning: take care" in outcome.err.splitlines()


def test_advice_on_64_bit_types_names_the_option(cli):
    model = build("y = Add(x, large)", {"x": np.array([1])}, {"large": np.array([2**40])})
    assert "with --x64" in cli("run m.onnx", model).error


def test_python_dash_m(tmp_path):
    command = [sys.executable, "-m", "onnx2jax", "inspect", str(tmp_path / "absent.onnx")]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 1 and "does not exist" in done.stderr and "Traceback" not in done.stderr


def test_streams_that_were_closed_from_the_start(cli, dense):
    with redirect_stdout(None), redirect_stderr(None):
        assert cli("run m.onnx -o y.npz", dense).status == 0
    assert Path("y.npz").exists()


def test_a_closed_pipe_ends_it_quietly():
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as pipe:
        command = [sys.executable, "-m", "onnx2jax", "--help"]
        done = subprocess.run(command, cwd=ROOT, stdout=pipe, stderr=subprocess.PIPE, text=True)
    assert done.returncode == -signal.SIGPIPE and "BrokenPipe" not in done.stderr


def test_ctrl_c_ends_an_endless_loop(tmp_path):
    body = """y = Loop("", "", x) <body = b (int64 i, bool c, float s) => (bool go, float t) {
        t = Sin(s) go = Less(t, two) }>"""
    onnx.save(build(body, {"x": normal()}, {"two": f32(2)}), tmp_path / "m.onnx")
    # The handler is set first because a test run in the background passes on an ignored SIGINT.
    script = """import runpy, signal
signal.signal(signal.SIGINT, signal.default_int_handler)
runpy.run_module("onnx2jax")"""
    command = [sys.executable, "-c", script, "run", str(tmp_path / "m.onnx")]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any("running" in line for line in process.stderr)
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == -signal.SIGINT
        finally:
            process.kill()
