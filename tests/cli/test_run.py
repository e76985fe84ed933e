import io
import os
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import onnx2jax
from onnx2jax.cli.tensor_files import key_of, read_inputs, write_arrays
from tests.models import assert_close, build, f32, normal

A, B = normal(2, 3), normal(2, 3)


@pytest.fixture
def subtract(cli):
    onnx.save(build("y = Sub(a, b)", {"a": A, "b": B}), "m.onnx")
    np.save("a.npy", A)
    np.save("b.npy", B.astype(np.float64))
    np.savez("both.npz", b=B, a=A)
    np.savez("in_order.npz", A, B)
    np.savez("lone.npz", B)
    np.savez("other.npz", a=B)
    np.save("big_endian.npy", A.astype(">f4"))
    np.savez("big_endian.npz", b=B.astype(">f8"))
    for folder, tensors in {"unnamed": [(A, ""), (B, "")], "named": [(B, "b"), (A, "a")]}.items():
        Path(folder).mkdir()
        for i, (array, name) in enumerate(tensors):
            onnx.save_tensor(numpy_helper.from_array(array, name), f"{folder}/input_{i}.pb")


@pytest.mark.parametrize(
    "inputs",
    [
        "a.npy -i b.npy",
        "b=b.npy -i a.npy",
        "both.npz",
        "unnamed",
        "named",
        "a.npy -i named/input_0.pb",
        "in_order.npz",
        "a.npy -i lone.npz",
        "b=lone.npz -i a.npy",
        "b=other.npz -i a.npy",
        "big_endian.npy -i big_endian.npz",
    ],
)
def test_sources_of_inputs(cli, subtract, inputs):
    outcome = cli(f"run m.onnx -o y.npz -i {inputs}")
    assert outcome.status == 0 and "generated" not in outcome.err
    assert_close(np.load("y.npz")["y"], A - B)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ("c=a.npy", "The inputs are: a, b"),
        ("a.npy -i both.npz", "twice"),
        ("both.npz -i a.npy", "one file too many"),
        ("a.npy -i in_order.npz", "2 unnamed arrays, for 1 inputs"),
        ("~nobody-at-all/a.npy", "does not exist"),
        ("m.onnx", "cannot read"),
        ("pickled.npy", "cannot read"),
        ("pickled.npz", "cannot read"),
        ("text.npy", "cannot be strings"),
        (".", "holds 0"),
        ("a.npy --dim a0=5", "that axis is 2"),
    ],
)
def test_bad_inputs(cli, subtract, inputs, message):
    np.save("pickled.npy", np.array([{}]))
    np.savez("pickled.npz", a=np.array([{}]))
    np.save("text.npy", np.array([["a"]]))
    assert message in cli(f"run m.onnx -i {inputs}").error


def test_damage_anywhere_in_an_npz_is_noticed_or_harmless(subtract):
    specs = onnx2jax.load("m.onnx").inputs
    np.savez_compressed("good.npz", a=A)
    good, refused = Path("good.npz").read_bytes(), 0
    for place in range(len(good)):
        Path("bad.npz").write_bytes(good[:place] + bytes([good[place] ^ 0x55]) + good[place + 1 :])
        try:
            np.testing.assert_equal(read_inputs(["a=bad.npz"], specs), {"a": A})
        except onnx2jax.InputError:
            refused += 1
    assert refused > len(good) / 2


@pytest.mark.parametrize(
    ("old", "new"), [(b"}", b" "), (b"(2, 3)", b"(1, 3)"), (b"(2, 3)", b"(9, 3)"), (b"<f4", b",f4")]
)
def test_a_damaged_npy(cli, subtract, old, new):
    Path("bad.npy").write_bytes(Path("a.npy").read_bytes().replace(old, new, 1))
    assert 'cannot read "bad.npy"' in cli("run m.onnx -i bad.npy").error


def test_outputs_may_go_to_a_device_or_a_pipe(cli, subtract):
    assert cli(f"run m.onnx -i both.npz -o {os.devnull}").status == 0
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        assert cli("run m.onnx -i both.npz -o pipe").status == 0
        assert_close(np.load(io.BytesIO(pipe.read()))["y"], A - B)


def test_generated_inputs_are_announced_and_follow_the_seed(cli, dense):
    first = cli("run m.onnx --json --dim batch=4", dense)
    assert "generated x with batch=4" in first.err and first.json["outputs"][0]["shape"] == [4, 5]
    assert cli("run m.onnx --json --dim batch=4").out == first.out
    assert cli("run m.onnx --json --dim batch=4 --seed 1").out != first.out


@pytest.mark.parametrize(
    "name", ["file", "allow_pickle", "../../up", "/root", "a\\b", "a\0b", "a/b:0", "%2F"]
)
def test_odd_names_are_saved_and_read_back(cli, name):
    model = build([helper.make_node("Neg", [f"{name}_"], [name])], {f"{name}_": A}, outputs=name)
    write_arrays(Path("x.npz"), {f"{name}_": A})
    assert cli("run m.onnx -i x.npz -o y.npz --json", model).json["outputs"][0]["key"] == key_of(name)
    assert_close(np.load("y.npz")[key_of(name)], -A)
    with zipfile.ZipFile("y.npz") as archive:
        (member,) = archive.namelist()
    assert member.isprintable() and Path(member).resolve().is_relative_to(Path.cwd())


def test_outputs_that_npy_lacks_need_no_pickle(cli):
    body = "text = StringConcat(s, s)  half = Cast<to=16>(x)  list = SequenceConstruct(x, x)"
    inputs = {"s": np.array(["ab"], object), "x": f32([1.5, np.nan])}
    np.savez("x.npz", s=np.array(["ab"]), x=inputs["x"])
    data = cli("run m.onnx -i x.npz -o y.npz --json", build(body, inputs, outputs="text half list")).json
    saved = np.load("y.npz", allow_pickle=False)
    assert list(saved) == ["text", "half", "list[0]", "list[1]"] and saved["text"] == ["abab"]
    assert saved["half"].dtype == np.float32 and data["outputs"][1]["values"] == [1.5, None]


def test_x64(cli):
    np.save("x.npy", x := np.array([2**40]))
    assert "does not fit" in cli("run m.onnx -i x.npy", build("y = Neg(x)", {"x": x})).error
    assert cli("run m.onnx -i x.npy --x64 --json").json["outputs"][0]["values"] == [-(2**40)]


def test_complex_numbers_are_text_in_json(cli):
    np.save("x.npy", x := np.full(9, 1 + 2j, np.complex64))
    data = cli("run m.onnx -i x.npy --json", build("y = Identity(x)", {"x": x})).json
    assert data["outputs"][0]["first"] == ["(1+2j)"] * 8
