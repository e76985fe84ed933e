import json
from dataclasses import dataclass

import onnx
import pytest

from onnx2jax.cli.main import main
from tests.models import build, normal


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=pytest.fail)

    @property
    def error(self):
        """The one line that a failure ends with."""
        assert (self.status, self.out) == (1, "")
        assert self.err.splitlines()[-1].startswith("onnx2jax: error: ")
        return self.err.splitlines()[-1]


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command line in an empty folder, where a given model is saved as m.onnx."""
    monkeypatch.chdir(tmp_path)

    def run(line, model=None):
        if model is not None:
            onnx.save(model, "m.onnx")
        try:
            status = main(line.split())
        except SystemExit as stop:
            status = stop.code
        return Outcome(status, *capsys.readouterr())

    return run


@pytest.fixture
def dense():
    """y = relu(x @ w), from [batch, 3] to [batch, 5]."""
    model = build("h = MatMul(x, w)  y = Relu(h)", {"x": normal(1, 3)}, {"w": normal(3, 5)}, symbolic=False)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    return model
