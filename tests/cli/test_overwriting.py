import os
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.models import normal


def files():
    return {file: file.read_bytes() for file in Path().iterdir()}


@pytest.fixture(autouse=True)
def sources(cli, dense):
    onnx.save(dense, "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    np.savez("x.npz", x=normal(1, 3))
    Path("link").symlink_to("m.onnx")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("export m.onnx -o m.onnx", "is the model,"),
        ("export m.onnx -o link", "is the model,"),
        ("export link -o ./m.onnx", "is the model,"),
        ("export m.onnx -o m.mlir --weights m.data", "external data"),
        ("export m.onnx -o m.mlir --weights ./m.mlir", "two results"),
        ("run m.onnx -o m.onnx", "is the model,"),
        ("run m.onnx -i x=x.npz -o x.npz", "is an input"),
    ],
)
def test_nothing_that_is_read_is_overwritten(cli, line, message):
    before = files()
    assert message in cli(line).error
    assert files() == before


def test_an_earlier_result_is_replaced(cli):
    assert cli("run m.onnx -o x.npz").status == 0
    assert list(np.load("x.npz")) == ["y"]


def test_a_device_takes_several_results(cli):
    assert cli(f"export m.onnx --format stablehlo -o {os.devnull} --weights {os.devnull}").status == 0
