import os
import shutil
from contextlib import chdir

import ml_dtypes
import numpy as np
import onnx
import onnx_ir
import pytest

import onnx2jax
from onnx2jax import InvalidModelError
from onnx2jax.reader import read_model
from onnx2jax.reader.external import MAX_MAPPED_FILES
from tests.models import build, f32
from tests.reader.samples import IDS, TABLE, assert_looks_up, in_hub_cache, lookup, parsed


def save_apart(model, folder, **options):
    folder.mkdir(parents=True, exist_ok=True)
    options = {"location": "weights.bin", "size_threshold": 0, "convert_attribute": True} | options
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, **options)
    return folder / "model.onnx"


@pytest.fixture
def path(tmp_path):
    return save_apart(lookup(), tmp_path / "model")


def describe_data(path, **entries):
    model = onnx.load(path, load_external_data=False)
    del (described := model.graph.initializer[0].external_data)[:]
    for key, value in ({"location": "weights.bin"} | entries).items():
        described.add(key=key, value=str(value))
    path.write_bytes(model.SerializeToString())


def test_by_path_by_bare_name_and_by_open_file(path):
    assert_looks_up(path)
    with chdir(path.parent), open("model.onnx", "rb") as file:
        assert_looks_up("model.onnx")
        assert_looks_up(file)


def test_data_is_mapped_and_not_read(path):
    _, arrays = read_model(path)
    with path.with_name("weights.bin").open("r+b") as file:
        file.write(f32(-1).tobytes())
    assert arrays["table"][0, 0] == -1


def test_a_loaded_model_needs_its_files_no_longer(path):
    model = onnx2jax.load(path)
    path.with_name("weights.bin").write_bytes(bytes(TABLE.nbytes))
    shutil.rmtree(path.parent)
    np.testing.assert_array_equal(model(IDS), TABLE[IDS])


@pytest.mark.parametrize("one_file", [True, False])
def test_more_tensors_than_a_process_may_have_open_files(tmp_path, one_file):
    weights = {f"w{i}": np.full(4096, i, np.float32) for i in range(3 * MAX_MAPPED_FILES)}
    model = build(f"y = Sum({', '.join(weights)})", {}, weights)
    path = save_apart(model, tmp_path, all_tensors_to_one_file=one_file)
    before = len(os.listdir("/dev/fd"))
    _, arrays = read_model(path)
    assert len(os.listdir("/dev/fd")) - before <= MAX_MAPPED_FILES
    np.testing.assert_equal(arrays, weights)


@pytest.mark.parametrize("dtype", [np.bool_, np.int64, np.complex64, ml_dtypes.bfloat16, ml_dtypes.int4])
@pytest.mark.parametrize("shape", [(), (0, 3), (3,), (9001,)])
def test_types_and_shapes(tmp_path, dtype, shape):
    weight = (np.arange(np.prod(shape)) % 7 + 1).reshape(shape).astype(dtype)
    _, arrays = read_model(save_apart(build("y = Identity(w)", {}, {"w": weight}), tmp_path))
    np.testing.assert_array_equal(arrays["w"], weight, strict=True)


def test_an_odd_offset_in_a_subfolder(path):
    (path.parent / "data").mkdir()
    (path.parent / "data/all.bin").write_bytes(b"abc" + TABLE.tobytes())
    describe_data(path, location="data/all.bin", offset=3)
    assert_looks_up(path)


def test_constants_in_branches(tmp_path):
    def branch(value):
        node = onnx.helper.make_node("Constant", [], ["k"], value=onnx.numpy_helper.from_array(f32(value)))
        return onnx.helper.make_graph([node], "b", [], [onnx.helper.make_empty_tensor_value_info("k")])

    model = parsed("g (bool c) => (y) {}")
    branches = {"then_branch": branch([1, 2]), "else_branch": branch([3])}
    model.graph.node.append(onnx.helper.make_node("If", ["c"], ["y"], **branches))
    path = save_apart(model, tmp_path)
    for loaded in map(onnx2jax.load, (path, onnx_ir.load(path))):
        assert (loaded(True).tolist(), loaded(False).tolist()) == ([1, 2], [3])


def test_the_links_of_the_hugging_face_cache(tmp_path):
    blobs, snapshot = save_apart(lookup(), tmp_path / "blobs").parent, tmp_path / "snapshots/main/onnx"
    snapshot.mkdir(parents=True)
    for name, digest in [("model.onnx", "1a2b"), ("weights.bin", "3c4d")]:
        (blobs / name).rename(blobs / digest)
        (snapshot / name).symlink_to(f"../../../blobs/{digest}")
    assert_looks_up(snapshot / "model.onnx")


@pytest.mark.parametrize("shared", [["model.onnx"], ["weights.bin"], ["model.onnx", "weights.bin"]])
def test_blobs_that_repositories_share(tmp_path, shared):
    path = in_hub_cache(save_apart(lookup(), tmp_path / "model"), tmp_path / "hub", shared)
    assert_looks_up(path)
    assert_looks_up(onnx_ir.load(path))


@pytest.mark.parametrize("moved", ["blobs", "blobs/3c"])
def test_blobs_that_lead_out_of_the_cache_are_refused(tmp_path, path, moved):
    path = in_hub_cache(path, tmp_path / "hub", ["weights.bin"])
    (tmp_path / "hub" / moved).rename(tmp_path / "elsewhere")
    (tmp_path / "hub" / moved).symlink_to(tmp_path / "elsewhere")
    with pytest.raises(InvalidModelError, match="outside the model's folder"):
        onnx2jax.load(path)


def test_an_onnx_ir_model_knows_its_folder(path):
    model = onnx_ir.load(path)
    assert_looks_up(model)
    assert isinstance(model.graph.initializers["table"].const_value, onnx_ir.ExternalTensor)
    with chdir(path.parent):
        assert_looks_up(onnx_ir.load("model.onnx"))


def test_an_onnx_ir_model_with_data_in_two_folders(tmp_path):
    first, second = (
        onnx_ir.load(
            save_apart(build("y = Sub(a, b)", {}, {"a": f32([k]), "b": f32([k])}), tmp_path / f"{k}")
        )
        for k in (5, 2)
    )
    first.graph.initializers["b"].const_value = second.graph.initializers["b"].const_value
    with pytest.raises(InvalidModelError, match="load_to_model"):
        onnx2jax.load(first)
    assert onnx2jax.load(onnx_ir.external_data.load_to_model(first))().tolist() == [3]


def test_a_link_to_the_model_alone_or_to_its_folder(tmp_path, path):
    (tmp_path / "latest.onnx").symlink_to(path)
    (tmp_path / "latest").symlink_to(path.parent)
    assert_looks_up(tmp_path / "latest.onnx")
    assert_looks_up(tmp_path / "latest/model.onnx")


@pytest.mark.parametrize("location", ["../{other}/w.bin", "{absolute}", "file_link", "folder_link/w.bin"])
def test_data_outside_the_folder_is_refused(tmp_path, path, location):
    (outside := tmp_path / "model2/w.bin").parent.mkdir()
    outside.write_bytes(TABLE.tobytes())
    (path.parent / "file_link").symlink_to(outside)
    (path.parent / "folder_link").symlink_to(outside.parent)
    describe_data(path, location=location.format(other=outside.parent.name, absolute=outside))
    with chdir(path.parent), pytest.raises(InvalidModelError, match="outside the model's folder"):
        onnx2jax.load("model.onnx")


def test_a_source_with_no_folder_gets_no_data(path):
    for source in (path.read_bytes(), onnx.load(path, load_external_data=False)):
        with chdir(path.parent), pytest.raises(InvalidModelError, match="Load the model by its path"):
            onnx2jax.load(source)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "other.bin"}, '"other.bin", which is missing'),
        ({"location": ""}, "missing"),
        ({"location": "a\0b"}, "table"),
        ({"location": "a" * 5000}, "table"),
        ({"offset": 4}, '"weights.bin" is cut short'),
        ({"offset": -4}, "wrong offset or length"),
        ({"offset": "four"}, "damaged"),
        ({"length": TABLE.nbytes - 4}, "wrong offset or length"),
        ({"length": TABLE.nbytes * 2}, "wrong offset or length"),
    ],
)
def test_a_wrong_description(path, entries, message):
    describe_data(path, **entries)
    with pytest.raises(InvalidModelError, match=message):
        onnx2jax.load(path)


def test_a_git_lfs_pointer_is_not_taken_for_weights(tmp_path):
    path = save_apart(build("y = Relu(w)", {}, {"w": f32([1, 2])}), tmp_path)
    path.with_name("weights.bin").write_bytes(b"version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(InvalidModelError, match="git lfs pull"):
        onnx2jax.load(path)
