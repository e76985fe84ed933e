import os

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest

import onnx2jax
from onnx2jax import saving
from tests.models import assert_close, build, integers, mlp, normal, onnxruntime

INPUTS = {"x": normal(1, 32), "flag": np.array(True)}
BODY = """
    c = DequantizeLinear(codes, step) a = MatMul(x, w) b = MatMul(a, c)
    k = Constant<value_floats=[1.0, 2.0]>() d = Add(b, k)
    y = If<
        then_branch = t () => (float[1, 2] u) { inner = Constant<value=float[2] {3, 4}>() u = Mul(d, inner) },
        else_branch = e () => (float[1, 2] v) { v = Identity(d) }
    >(flag)
"""
WEIGHTS = {"w": normal(32, 600), "codes": integers(-9, 9, 600, 2, dtype=np.int8), "step": np.float32(0.5)}
PROTO = build(BODY, INPUTS, WEIGHTS)


def tuned(model):
    return model.with_params(jax.tree.map(lambda w: np.asarray(w) / 2 + 1, model.params))


def files_in(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.fixture(params=[False, True], ids=["inline", "external"])
def external(request, monkeypatch):
    if request.param:
        monkeypatch.setattr(saving, "MAX_INLINE_BYTES", 1000)
    return request.param


def test_onnx_runtime_reproduces_our_outputs(tmp_path, external):
    """The second save is over the file that the model came from."""
    path = tmp_path / "model.onnx"
    onnx2jax.load(PROTO).save(path)
    model = tuned(onnx2jax.load(path))
    model.save(str(path))
    assert model.params.keys() == {"w", "k", "inner"}
    assert len(files_in(tmp_path)) == 1 + external
    assert_close(*onnxruntime(path, INPUTS), model(**INPUTS))
    assert_close(onnx2jax.load(path)(**INPUTS), model(**INPUTS), 0)


@pytest.mark.parametrize("failure", [KeyboardInterrupt, OSError])
@pytest.mark.parametrize("survivors", [0, 1])
def test_an_interrupted_save_leaves_the_old_files_whole(tmp_path, monkeypatch, external, failure, survivors):
    path = tmp_path / "model.onnx"
    onnx2jax.load(PROTO).save(path)
    before, outcomes = files_in(tmp_path), iter([os.fsync] * survivors * external)

    def fsync(descriptor):
        if next(outcomes, None) is None:
            raise failure

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(failure):
        tuned(onnx2jax.load(path)).save(path)
    after = files_in(tmp_path)
    assert before.items() <= after.items()
    assert not [name for name in after if name.endswith(".partial")]


def test_a_renamed_checkpoint_keeps_its_data(tmp_path, external):
    model = onnx2jax.load(PROTO)
    model.save(tmp_path / "last.onnx")
    (tmp_path / "last.onnx").rename(tmp_path / "best.onnx")
    tuned(model).save(tmp_path / "last.onnx")
    assert_close(*onnxruntime(tmp_path / "best.onnx", INPUTS), model(**INPUTS))


@pytest.mark.parametrize(
    "options",
    [
        {"outputs": ["h"]},
        {"dtype": jnp.bfloat16},
        {"dtype": np.float64},
        {"constants": {"x": np.zeros((1, 3))}},
        {"input_shapes": {"x": ("n", 3)}},
        {"trainable": lambda name: name == "b"},
    ],
)
def test_saves_the_original_graph_whatever_the_options(tmp_path, options):
    proto, *_ = mlp()
    with jax.enable_x64(True):
        model = tuned(onnx2jax.load(proto, **options))
        model.save(tmp_path / "model.onnx")
    for tensor in proto.graph.initializer:
        if tensor.name in model.params:
            tensor.raw_data = model.params[tensor.name].astype(np.float32).tobytes()
    assert onnx.load(tmp_path / "model.onnx") == proto


def test_wide_weights_survive_without_x64(tmp_path):
    weights = {"w": normal(4, dtype=np.float64), "ids": np.arange(200), "hashes": 2**40 + np.arange(200)}
    proto = build("y = Add(x, w) z = Add(ids, hashes)", {"x": weights["w"]}, weights, outputs="y z")
    onnx2jax.load(proto).save(tmp_path / "model.onnx")
    assert onnx.load(tmp_path / "model.onnx") == proto


def test_refusals(tmp_path):
    model = onnx2jax.load(PROTO)
    with pytest.raises(onnx2jax.InputError, match="cannot save to"):
        model.save(tmp_path / "missing" / "model.onnx")
    with pytest.raises(onnx2jax.InputError, match="concrete"):
        jax.jit(lambda m: m.save(tmp_path / "model.onnx"))(model)
    assert not files_in(tmp_path)


@pytest.mark.parametrize("path", ["", ".", "absent/", "a\0b", "~no such user/m.onnx", None, 3, b"m.onnx"])
def test_what_is_not_the_path_of_a_file(tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(onnx2jax.InputError, match=r"cannot save to|save takes the path"):
        onnx2jax.load(PROTO).save(path)
    assert not files_in(tmp_path)


def test_an_open_file_is_refused(tmp_path):
    with (tmp_path / "m.onnx").open("wb") as file, pytest.raises(onnx2jax.InputError, match="takes the path"):
        onnx2jax.load(PROTO).save(file)


def test_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(onnx2jax.InputError, match="not a file"):
        onnx2jax.load(PROTO).save(pipe)
    assert pipe.is_fifo()
