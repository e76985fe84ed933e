import gzip
import io
import pickle
import zipfile

import onnx
import onnx_ir
import pytest

import onnx2jax
from onnx2jax import InvalidModelError
from tests.reader.samples import assert_looks_up, lookup, parsed

CONTENT = lookup().SerializeToString()


@pytest.mark.parametrize("wrap", [bytes, bytearray, memoryview, io.BytesIO, onnx.load_from_string])
def test_sources_in_memory(wrap):
    assert_looks_up(wrap(CONTENT))


def test_an_onnx_ir_model():
    assert_looks_up(onnx_ir.from_proto(lookup()))


def test_the_callers_proto_is_left_alone():
    onnx2jax.load(model := lookup())
    assert model == lookup()


@pytest.mark.parametrize("name", ["Réseau 1.ONNX", "model", "model.json", "model.onnxtxt"])
def test_a_binary_file_of_any_name(tmp_path, name):
    (tmp_path / name).write_bytes(CONTENT)
    assert_looks_up(str(tmp_path / name))


@pytest.mark.filterwarnings("ignore:The onnxtxt format")
@pytest.mark.parametrize("form", ["textproto", "json", "onnxtxt"])
@pytest.mark.parametrize("start", [b"", b"\xef\xbb\xbf\n"])
def test_text_formats_are_told_by_content(form, start):
    assert_looks_up(start + onnx.serialization.registry.get(form).serialize_proto(lookup()))


@pytest.mark.filterwarnings("ignore:The onnxtxt format")
@pytest.mark.parametrize("form", ["textproto", "onnxtxt"])
def test_text_may_begin_with_comments(form):
    assert_looks_up(b"# one\n\n# two\n" + onnx.serialization.registry.get(form).serialize_proto(lookup()))


@pytest.mark.parametrize("producer", ["ORTModule", "TFL3 converter"])
def test_a_model_that_begins_like_another_format(producer):
    model = lookup()
    model.producer_name = producer
    assert_looks_up(model.SerializeToString())


def checkpoint():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({}))
    return buffer.getvalue()


MISTAKES = {
    "is empty": b"",
    "cut short": CONTENT[:900],
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
    "HTML": b"\n<!DOCTYPE html><html></html>",
    "zip archive, such as a PyTorch": checkpoint(),
    "pickle": pickle.dumps({"weight": [1.0]}),
    r"\.ort format": b"\x14\x00\x00\x00ORTM" + bytes(40),
    "TensorFlow Lite": b"\x1c\x00\x00\x00TFL3" + bytes(40),
    "safetensors": (64).to_bytes(8, "little") + b'{"w": {}}',
    "gzip": gzip.compress(CONTENT),
    "not an ONNX model.*json": b'{"architectures": ["BertModel"]}',
    "no graph": onnx.ModelProto(ir_version=10).SerializeToString(),
    "no opset": onnx.ModelProto(ir_version=10, graph=lookup().graph).SerializeToString(),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_what_is_not_a_model_is_named(tmp_path, message):
    (tmp_path / "model.onnx").write_bytes(MISTAKES[message])
    with pytest.raises(InvalidModelError, match=f"model.onnx.*{message}") as caught:
        onnx2jax.load(tmp_path / "model.onnx")
    assert caught.value.__cause__ is None
    assert caught.value.__context__ is None or caught.value.__suppress_context__


def test_a_file_cut_anywhere_is_refused():
    model = parsed("g (float[2] x) => (y) <float[2] w = {1, 2}> { y = Add(x, w) }")
    del model.opset_import[1:]
    content = model.SerializeToString()
    for end in range(len(content)):
        with pytest.raises(InvalidModelError):
            onnx2jax.load(content[:end])


def test_nothing_is_unpickled(tmp_path):
    class Witness:
        def __reduce__(self):
            return (tmp_path / "unpickled").touch, ()

    with pytest.raises(InvalidModelError, match="pickle"):
        onnx2jax.load(pickle.dumps(Witness()))
    assert not (tmp_path / "unpickled").exists()


def test_a_missing_file_is_also_a_file_not_found_error(tmp_path):
    with pytest.raises(FileNotFoundError, match="does not exist") as caught:
        onnx2jax.load(tmp_path / "model.onnx")
    assert isinstance(caught.value, InvalidModelError)


def test_other_wrong_sources(tmp_path):
    (closed := io.BytesIO(CONTENT)).close()
    for source, message in [
        (tmp_path, "is a folder"),
        (io.StringIO(), "open as text"),
        (closed, "closed file"),
        (None, "cannot load a NoneType"),
        (lookup().graph, "cannot load a GraphProto"),
    ]:
        with pytest.raises(InvalidModelError, match=message):
            onnx2jax.load(source)
