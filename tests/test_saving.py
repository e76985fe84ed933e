import os
import shutil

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
    assert files_in(tmp_path) == before


def test_a_renamed_checkpoint_keeps_its_data(tmp_path, external):
    model = onnx2jax.load(PROTO)
    model.save(tmp_path / "last.onnx")
    (tmp_path / "last.onnx").rename(tmp_path / "best.onnx")
    tuned(model).save(tmp_path / "last.onnx")
    assert_close(*onnxruntime(tmp_path / "best.onnx", INPUTS), model(**INPUTS))


@pytest.fixture
def last(tmp_path, monkeypatch):
    """A saved model with external data."""
    monkeypatch.setattr(saving, "MAX_INLINE_BYTES", 1000)
    onnx2jax.load(PROTO).save(path := tmp_path / "lást.onnx")
    return path


def as_text(source, destination):
    onnx.save(onnx.load(source, load_external_data=False), destination)


@pytest.mark.parametrize(
    ("name", "copy"),
    [("best.onnx", shutil.copy), (".bak", os.link), ("best.json", as_text), ("best.textproto", as_text)],
)
@pytest.mark.parametrize("limit", [1000, 2**30], ids=["external", "inline"])
def test_a_copied_checkpoint_keeps_its_data(last, monkeypatch, name, copy, limit):
    model = onnx2jax.load(last)
    copy(last, best := last.with_name(name))
    monkeypatch.setattr(saving, "MAX_INLINE_BYTES", limit)
    tuned(model).save(last)
    tuned(tuned(model)).save(last)
    assert len(files_in(last.parent)) == 3 + (limit == 1000)
    assert_close(onnx2jax.load(best)(**INPUTS), model(**INPUTS), 0)


def test_data_that_a_link_leads_to_is_kept(last):
    (data,) = last.parent.glob("*.data")
    (link := last.with_name("weights")).symlink_to(data.name)
    tuned(onnx2jax.load(last)).save(last)
    assert link.is_file()


def test_equal_weights_share_a_data_file_unless_it_has_changed(last):
    (data,), before = last.parent.glob("*.data"), files_in(last.parent)
    onnx2jax.load(PROTO).save(last)
    assert files_in(last.parent) == before
    shutil.copy(last, last.with_name("best.onnx"))
    data.write_bytes(changed := bytes(data.stat().st_size))
    onnx2jax.load(PROTO).save(last)
    assert data.read_bytes() == changed
    assert_close(*onnxruntime(last, INPUTS), *onnxruntime(PROTO, INPUTS))


@pytest.mark.parametrize("location", ["weights.bin", "weights.pb"])
def test_the_data_of_another_model_is_not_replaced(tmp_path, location):
    proto = onnx.ModelProto.FromString(PROTO.SerializeToString())
    onnx.save(proto, tmp_path / "other.onnx", save_as_external_data=True, location=location)
    before = files_in(tmp_path)
    with pytest.raises(onnx2jax.InputError, match=r'weights of "other\.onnx"'):
        onnx2jax.load(PROTO).save(tmp_path / location)
    assert files_in(tmp_path) == before
    for _ in range(2):
        onnx2jax.load(PROTO).save(tmp_path / "weights")


def test_a_read_only_file_is_refused(last):
    last.chmod(0o444)
    before = files_in(last.parent)
    with pytest.raises(OSError, match="read-only"):
        tuned(onnx2jax.load(last)).save(last)
    assert files_in(last.parent) == before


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
