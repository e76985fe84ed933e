import html
import re

import jax
import numpy as np
import pytest
from onnx import helper

import onnx2jax
from onnx2jax.surgery.summary import summarize
from tests.models import build, normal


def summary_of(nodes, weights):
    model = build(nodes, {"x": normal(2, 4)}, weights, outputs=nodes[-1].output[0], symbolic=False)
    return summarize(onnx2jax.load(model)._program)


def stack(widths):
    """Layers of a linear module and a softmax, as the TorchScript exporter names them."""
    nodes, weights, x = [], {}, "x"
    for i, shape in enumerate(zip([4, *widths], widths, strict=False)):
        weights |= {f"onnx::MatMul_{i}": normal(*shape), f"net.layers.{i}.fc.bias": normal(shape[1])}
        steps = [("fc/MatMul", [f"onnx::MatMul_{i}"]), ("fc/Add", [f"net.layers.{i}.fc.bias"])]
        for step, others in [*steps, ("Softmax", []), ("Neg", [])]:
            name = f"/net/layers.{i}/{step}"
            nodes.append(helper.make_node(step.split("/")[-1], [x, *others], [x := f"{name}_0"], name))
    return summary_of(nodes, weights)


def cells(text):
    return [re.split(r"\s{2,}", line.strip()) for line in str(text).splitlines()]


def test_the_table_shows_one_of_the_repeated_layers():
    assert cells(stack([4] * 30))[1:] == [
        ["net.layers", "[2, 4]", "600", "/net/layers.29/Neg_0"],
        ["0", "[2, 4]", "20", "/net/layers.0/Neg_0"],
        ["fc", "[2, 4]", "20", "/net/layers.0/fc/Add_0"],
        ["weight", "[4, 4]", "16", "onnx::MatMul_0"],
        ["bias", "[4]", "4", "net.layers.0.fc.bias"],
        ["(Softmax)", "[2, 4]", "/net/layers.0/Softmax_0"],
        ["1-29: like 0", "580"],
        [""],
        ["layers", "shape", "weights of each"],
        ["layers × 30", "[2, 4]", "20"],
        ["600 in params"],
    ]


def test_layers_of_another_shape_are_not_folded_in():
    labels = [row[0] for row in cells(stack([4, 4, 5, 4, 4, 4]))]
    assert [x for x in labels if x[0].isdigit()] == ["0", "1, 4-5: like 0", "2", "3", "129 in params"]


def test_a_module_is_looked_up_by_name():
    summary = stack([4, 4, 3])
    layer = summary["net.layers.2"]
    assert (layer.output.name, layer.output.shape) == ("/net/layers.2/Neg_0", (2, 3))
    assert list(layer.weights) == ["onnx::MatMul_2", "net.layers.2.fc.bias"]
    assert list(layer.modules) == ["fc"] and "net.layers.2.fc" in summary
    assert ["(MatMul)", "[2, 3]", "/net/layers.2/fc/MatMul_0"] in cells(layer)
    with pytest.raises(onnx2jax.InputError, match=r'no module "net.layer.2".*"net.layers.2"'):
        summary["net.layer.2"]


def test_nodes_without_scopes_go_with_their_weights():
    weights = {
        "bn.w_0": normal(4),
        "bn.b_0": normal(4),
        "bn.w_1": normal(4),
        "bn.w_2": np.ones(4, np.float32),
    }
    summary = summary_of([helper.make_node("BatchNormalization", ["x", *weights], ["y"])], weights)
    assert summary["bn"].output.name == "y"
    assert ["w_2 (buffer)", "[4]", "4", "bn.w_2"] in cells(summary)
    assert cells(summary)[-1] == ["8 in params, 8 in buffers"]


def test_the_reasons_for_not_being_a_param_follow_the_table():
    numbers = {f"val_{i}": np.float32(i) for i in range(10)}
    nodes = [
        helper.make_node("Sum", ["x", *numbers], ["h"], "/first/Sum"),
        helper.make_node("Pow", ["h", "<two>"], ["y"], "/second/Pow"),
    ]
    summary = summary_of(nodes, numbers | {"<two>": np.float32(2)})
    assert repr(summary).splitlines()[-4:-1] == [
        "not params",
        f"  a number in a formula: {', '.join(list(numbers)[:8])} and 2 more",
        "  an exponent: <two>",
    ]
    assert summary["second"].not_params == {"<two>": "an exponent"}
    assert "val_9</div><div>  an exponent: &lt;two&gt;" in summary._repr_html_()


def test_a_long_flat_list_is_cut_short_in_a_terminal_alone():
    weights = {f"w{i}": normal(4) for i in range(100)}
    summary = summary_of([helper.make_node("Sum", ["x", *weights], ["y"])], weights)
    assert len(cells(summary)) == 42 and ["... 61 more"] in cells(summary)
    assert all(f" {name}<" in summary._repr_html_() for name in weights)


@pytest.mark.parametrize(("names", "key"), [("file", "val_1"), ("module", "fc.weight")])
def test_adapters_stand_beside_their_weight(names, key):
    body = 'h = MatMul(x, val_1)  a = Add(h, "fc.bias")  y = Neg(a)'
    file = build(body, {"x": normal(2, 4)}, {"val_1": normal(4, 3), "fc.bias": normal(3)}, symbolic=False)
    model = onnx2jax.load(file, names=names).with_lora([key], rank=1, rng_key=jax.random.key(0))
    summary = model.summary()
    assert list(summary.modules) == ["fc"] and summary["fc"].output.name == "a"
    assert ["weight_lora_B", "[1, 3]", "3", f"{key}_lora_B"] in cells(summary)
    assert list(model.cut(outputs=["h"]).summary()["fc"].weights) == [key, *model.params]


def test_html_holds_every_layer_with_the_repeats_closed():
    page = stack([4, 4, 4])._repr_html_()
    assert "onnx::MatMul_2" in page and page.count("<details>") == 2


def test_html_opens_no_more_than_fits_on_a_screen():
    weights = {f"net.{i}.w{j}": normal(*[1] * i, 4) for i in range(2) for j in range(40)}
    page = summary_of([helper.make_node("Sum", ["x", *weights], ["y"])], weights)._repr_html_()
    assert (page.count("<details open>"), page.count("<details>")) == (1, 2)


def test_names_cannot_drive_a_terminal_or_a_page():
    name = "<script>\x1b[2J.<b>"
    summary = summary_of([helper.make_node("Add", ["x", name], ["y"])], {name: normal(4)})
    assert "\x1b" not in repr(summary)
    assert "<script>" not in summary._repr_html_() and html.escape("<script>") in summary._repr_html_()


def test_a_name_of_very_many_parts():
    name = "a." * 3000 + "w"
    assert list(summary_of([helper.make_node("Add", ["x", name], ["y"])], {name: normal(4)}).weights) == [
        name
    ]
