import math

import ml_dtypes
import numpy as np
import onnx
import pytest

from onnx2jax.cli import reference
from onnx2jax.cli.reference import difference
from tests.models import build, f32, integers, normal
from tests.reader.samples import in_hub_cache


@pytest.fixture(params=["ONNX Runtime", "reference evaluator"])
def engine(request, monkeypatch):
    monkeypatch.setattr(reference, "has_onnxruntime", lambda: request.param == "ONNX Runtime")
    return request.param


def test_a_match_with_external_data_in_another_folder(cli, dense, engine, tmp_path):
    (tmp_path / "models").mkdir()
    onnx.save(dense, "models/m.onnx", save_as_external_data=True, size_threshold=0)
    for options in ("--dim batch=9", "--tensor h"):
        outcome = cli(f"check models/m.onnx --json {options}")
        assert outcome.status == 0 and outcome.json["matches"] and engine in outcome.json["reference"]


@pytest.mark.parametrize("shared", [[], ["m.data", "m.onnx"]])
def test_a_match_in_the_hugging_face_cache(cli, dense, engine, tmp_path, shared):
    (path := tmp_path / "model/m.onnx").parent.mkdir()
    onnx.save(dense, path, save_as_external_data=True, location="m.data", size_threshold=0)
    outcome = cli(f"check {in_hub_cache(path, tmp_path / 'hub', shared).relative_to(tmp_path)} --json")
    assert outcome.json["matches"] and engine in outcome.json["reference"]


def test_the_reference_does_not_round_activations(cli):
    body = "y = com.microsoft.MatMulNBits<K=64, N=8, bits=4, block_size=32, accuracy_level=4>(x, w, s)"
    weights = {"w": integers(0, 256, 8, 2, 16, dtype=np.uint8), "s": normal(16)}
    outcome = cli("check m.onnx --json", build(body, {"x": normal(3, 64)}, weights, symbolic=False))
    assert outcome.json["matches"] and "ONNX Runtime" in outcome.json["reference"]


def test_the_first_node_that_differs_is_named(cli, engine):
    """No two engines draw the same noise. The first draw does not reach the output that is checked."""
    body = "z = RandomNormalLike(x)  a = Relu(x)  [noise] b = RandomUniformLike(a)  y = Add(a, b)"
    outcome = cli("check m.onnx --json --tensor y --tensor a", build(body, {"x": normal(8)}, outputs="y z"))
    assert outcome.status == 1
    assert [x["matches"] for x in outcome.json["outputs"]] == [False, True]
    assert outcome.json["first_difference"]["node"] == "noise"


def test_the_evaluator_stands_in_where_onnxruntime_cannot_load(cli):
    outcome = cli("check m.onnx --json", build("y = Neg(x)", {"x": normal(2, dtype=ml_dtypes.bfloat16)}))
    assert outcome.json["matches"] and "evaluator" in outcome.json["reference"]
    assert "ONNX Runtime fails" in outcome.err


def test_a_model_that_the_reference_refuses(cli):
    """ONNX Runtime does not reflect a tensor more than once."""
    model = build('y = Pad<mode="reflect">(x, pads)', {"x": normal(2)}, {"pads": [5, 5]}, symbolic=False)
    assert "ONNX Runtime (CPU) fails" in cli("check m.onnx", model).error


@pytest.mark.parametrize(
    ("got", "want", "error"),
    [
        (f32([1, 5]), f32([1, 4]), 0.25),
        (f32([np.nan, np.inf, 2]), f32([np.nan, np.inf, 1]), 1),
        (f32([np.nan]), f32([1]), math.inf),
        (f32([1]), f32([np.nan]), math.inf),
        (f32([np.inf]), f32([-np.inf]), math.inf),
        (f32([1, 1]), f32([1]), math.inf),
        (f32([]), f32([]), 0),
        (np.int32([10**9]), np.int64([10**9]), 0),
        (np.int32([10**9]), np.int64([10**9 + 1]), math.inf),
        (np.array(["a"], object), np.array(["b"], object), math.inf),
        ([{1: 0.5}], [{1: 1.0}], 0.5),
        ([{1: 0.5}], [{2: 0.5}], math.inf),
        ([f32(1)], [], math.inf),
        (None, None, 0),
        (None, f32(1), math.inf),
    ],
)
def test_difference(got, want, error):
    assert difference(got, want) == error
