import jax
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import onnx2jax
from onnx2jax import InvalidModelError, UnsupportedError
from tests.models import build, f32
from tests.reader.samples import TABLE, assert_looks_up, function, lookup, parsed

X = f32([1, 2])


def test_old_files_list_weights_as_inputs():
    model = lookup(opset=7, ir_version=3)
    model.graph.input.insert(0, helper.make_tensor_value_info("table", TensorProto.FLOAT, TABLE.shape))
    assert_looks_up(model)
    assert [x.name for x in onnx2jax.load(model).inputs] == ["ids"]


def test_files_from_before_opsets():
    model = lookup(ir_version=2)
    del model.opset_import[:]
    assert_looks_up(model)


def test_unsorted_nodes():
    assert_looks_up(lookup("y = Relu(same) same = Identity(rows) rows = Gather(table, ids)"))


def test_a_branch_may_use_what_a_later_node_makes():
    model = parsed("""g (bool c, float[2] x) => (y) {
        y = If(c) <then_branch = t () => (a) { a = Neg(late) }, else_branch = e () => (a) { a = Abs(x) }>
        late = Add(x, x) }""")
    assert onnx2jax.load(model)(True, X).tolist() == [-2, -4]


def test_stale_annotations_are_ignored():
    model = lookup()
    model.graph.value_info.append(helper.make_tensor_value_info("rows", TensorProto.INT8, [1, 9]))
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", TensorProto.FLOAT, [1]))
    assert_looks_up(model)
    assert str(onnx2jax.load(model).outputs[0]) == "y: float32[n, 4]"


@pytest.mark.parametrize("name", ["", "same"])
def test_repeated_or_empty_node_names(name):
    model = lookup()
    for node in model.graph.node:
        node.name = name
    assert_looks_up(model)


@pytest.mark.parametrize(
    "name",
    ["input.1", "/a/b:0", "../w", "名前 ü", "a\nb\0", "{0}%s'\"\\", "self", "rng_key", "#1", "9", "n" * 3000],
    ids=lambda name: ascii(name[:12]),
)
def test_any_characters_in_names_survive_running_and_saving(tmp_path, name):
    weight, output = f"{name}/w", f"{name}/y"
    model = build([helper.make_node("Mul", [name, weight], [output])], {name: X}, {weight: X})
    model.graph.output[0].name = output
    loaded = onnx2jax.load(model)
    assert jax.jit(loaded.run)({name: X})[output].tolist() == [1, 4]
    loaded.with_params({weight: -X}).save(tmp_path / "saved.onnx")
    (saved,) = onnx.load(tmp_path / "saved.onnx").graph.initializer
    assert (saved.name, numpy_helper.to_array(saved).tolist()) == (weight, [-1, -2])


def test_names_that_are_not_utf8(tmp_path):
    content = build("y = Mul(input, weight)", {"input": X}, {"weight": X}).SerializeToString()
    loaded = onnx2jax.load(content.replace(b"input", b"inp\xfft").replace(b"weight", b"w\xe9ight"))
    loaded.with_params({"w\\xe9ight": -X}).save(tmp_path / "saved.onnx")
    assert onnx2jax.load(tmp_path / "saved.onnx").run({"inp\\xfft": X})["y"].tolist() == [-1, -4]


def test_weights_of_one_name_in_two_branches_stay_apart(tmp_path):
    model = parsed("""g (bool c) => (y) { y = If(c) <
        then_branch = t () => (a) <float[2] w = {1, 2}> { a = Identity(w) },
        else_branch = e () => (a) <float[2] w = {3, 4}> { a = Identity(w) }> }""")
    loaded = onnx2jax.load(model)
    loaded.with_params({name: -w for name, w in loaded.params.items()}).save(tmp_path / "saved.onnx")
    again = onnx2jax.load(tmp_path / "saved.onnx")
    assert (again(True).tolist(), again(False).tolist()) == ([-1, -2], [-3, -4])


def test_functions_with_defaults_forwarded_attributes_and_omitted_inputs():
    model = parsed(
        "g (float[2] x) => (y) { a = acme.Outer<slope = 0.5>(x) y = acme.Outer(a) }"
        + function("Outer <slope> (x) => (y) { y = acme.Inner<alpha: float = @slope>(x) }")
        + function("""Inner <alpha: float = 0.25> (x, low) => (y) {
            a = LeakyRelu<alpha: float = @alpha>(x) y = Clip(a, low) }""")
    )
    assert onnx2jax.load(model)(f32([-8, 8])).tolist() == [-1, 8]


def test_a_default_subgraph_may_have_weights():
    model = parsed(
        "g (bool c) => (y) { y = acme.Pick(c) }"
        + function("Pick (c) => (y) { y = If(c) <then_branch: graph = @side, else_branch: graph = @side> }")
    )
    side = parsed("b () => (a) <float[2] w = {1, 2}> { a = Neg(w) }").graph
    model.functions[0].attribute_proto.append(helper.make_attribute("side", side))
    assert onnx2jax.load(model)(True).tolist() == [-1, -2]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("a = Relu(y) y = Relu(a)", "cycle"),
        ("y = Relu(y)", "cycle"),
        ("y = Relu(ghost)", '"ghost", an input of node "y" .Relu., is undefined'),
        ("z = Relu(table)", '"y", an output of the graph, is undefined'),
        ("y = Relu(table) y = Abs(table)", '"y" is defined twice'),
        ("y = Softmax<axes = 1>(table)", 'unknown attribute "axes"; this version has: axis'),
        ("y = Softmax<axis = 1.0>(table)", '"axis" must be INT, not FLOAT'),
        ("y = Softmax<axis = 1, axis = 0>(table)", '"axis" twice'),
        ("y = Cast(table)", '"to" is missing'),
        ("y = Relu(table, table)", "2 inputs"),
        ("y = Add(table)", "input 1 .* is missing"),
        ("y, z = Relu(table)", "2 outputs"),
        (
            "y = If(ids) <then_branch = t () => (ids, ids) {}, else_branch = e () => (ids) {}>",
            "different numbers",
        ),
    ],
)
def test_a_broken_graph(body, message):
    with pytest.raises(InvalidModelError, match=message):
        onnx2jax.load(lookup(body))


def test_a_function_that_calls_itself():
    model = parsed(
        "g (float x) => (y) { y = acme.A(x) }"
        + function("A (x) => (y) { y = acme.B(x) }")
        + function("B (x) => (y) { y = acme.A(x) }")
    )
    with pytest.raises(InvalidModelError, match="function A calls itself"):
        onnx2jax.load(model)


def test_an_opset_from_the_future():
    with pytest.raises(UnsupportedError, match=r"opset 99 .* export with an older opset"):
        onnx2jax.load(lookup(opset=99))


def test_no_pass_recurses_over_the_length_of_the_graph():
    length = 1100  # beyond Python's limit on recursion
    nodes = [helper.make_node("Neg", [f"t{i}"], [f"t{i + 1}"]) for i in range(length)]
    nodes += [helper.make_node("Neg", [f"w{i}"], [f"w{i + 1}"]) for i in range(length)]
    nodes.append(helper.make_node("Mul", [f"t{length}", f"w{length}"], ["y"]))
    loaded = onnx2jax.load(build(nodes[::-1], {"t0": X}, {"w0": X}))
    np.testing.assert_array_equal(loaded(X), X * X)


def test_a_file_cannot_write_the_readers_own_markers():
    model = parsed(
        "g () => (y) { y = acme.F() }" + function("F () => (y) { y = Constant<value: tensor = @k>() }")
    )
    forged = TensorProto(data_type=TensorProto.FLOAT, float_data=[3])
    forged.external_data.add(key="onnx2jax.weight", value="ghost")
    model.functions[0].attribute_proto.append(helper.make_attribute("k", forged))
    assert onnx2jax.load(model)() == 3


@pytest.mark.parametrize("is_input", [False, True])
@pytest.mark.parametrize("value", [np.float32([1, np.nan]), np.array(["some", "words"], object)])
def test_an_initializer_listed_twice(value, is_input):
    proto = build("y = Concat<axis=0>(w, v)", {"w": value} if is_input else {}, {"w": value})
    proto.graph.initializer.extend(numpy_helper.from_array(*x) for x in [(value, "w"), (value[:1], "v")])
    np.testing.assert_array_equal(onnx2jax.load(proto)(), value[[0, 1, 0]])


@pytest.mark.parametrize("other", [np.float32([0, 1]), np.float32([[0, 0]]), np.int32([0, 0])])
def test_an_initializer_with_two_values(other):
    proto = build("y = Neg(w)", {}, {"w": np.float32([0, 0])})
    proto.graph.initializer.append(numpy_helper.from_array(other, "w"))
    with pytest.raises(onnx2jax.InvalidModelError, match='"w" is defined twice'):
        onnx2jax.load(proto)


@pytest.mark.parametrize(
    "node",
    [
        "Scaler<offset=[1.0], scale=[2.0]>",
        "LabelEncoder<keys_floats=[3.0], values_floats=[4.0]>",
        """TreeEnsembleRegressor<n_targets=1, nodes_treeids=[0], nodes_nodeids=[0], nodes_featureids=[0],
            nodes_modes=["LEAF"], nodes_values=[0.0], nodes_truenodeids=[0], nodes_falsenodeids=[0],
            target_treeids=[0], target_nodeids=[0], target_ids=[0], target_weights=[4.0]>""",
    ],
)
def test_ai_onnx_ml_need_not_be_imported(node):
    model = onnx2jax.load(parsed(f"g (float[1, 1] x) => (y) {{ y = ai.onnx.ml.{node}(x) }}"))
    assert model(np.float32([[3]])).tolist() == [[4]]


def test_attributes_that_are_notes_of_tools():
    body = """k = Constant<value_floats=[1.0, 2.0], __a=1>() g = com.microsoft.Gelu<__b="c">(x)
        s = Add<__d=[1.0]>(g, k) y = acme.Leak<__e=1, __slope=0.5>(s)"""
    leak = function("Leak <__slope> (x) => (y) { n = Neg(x) y = LeakyRelu<alpha: float = @__slope>(n) }")
    model = onnx2jax.load(parsed(f"g (float[2] x) => (y) {{ {body} }} {leak}"))
    assert model(np.float32([0, 0])).tolist() == [-0.5, -1]
