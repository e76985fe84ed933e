import jax
import numpy as np
import pytest

import onnx2jax
from tests.models import build, check, normal
from tests.ops.ml.nodes import strings


def test_concat_broadcasts():
    check("y = StringConcat(a, b)", {"a": strings([["a"], ["é"]]), "b": strings(["", "x", "yz"])})
    check("y = StringConcat(a, a)", {"a": strings("ab")}, want=strings("abab"))


@pytest.mark.parametrize(
    "attributes", ["", "<maxsplit=1>", '<delimiter=",">', '<delimiter=", ", maxsplit=0>']
)
def test_split(attributes):
    x = strings([["a, b,,c", ""], ["  one  two three ", ","]])
    check(f"y, n = StringSplit{attributes}(x)", {"x": x}, outputs="y n")


def test_split_gives_each_call_its_own_width():
    model = check("y, n = StringSplit(x)", {"x": strings(["a\tb"])}, want=strings([["a", "b"]]))
    assert model(strings(["a b c"])).tolist() == [["a", "b", "c"]]
    assert model(strings([" "])).shape == (1, 0)


@pytest.mark.parametrize(
    ("attributes", "want"),
    [
        ('case_change_action="UPPER"', ["THE", "STRAßE", "", "ÉTÉ I"]),
        ('case_change_action="UPPER", locale="tr_TR", stopwords=["the"]', ["STRAßE", "", "ÉTÉ İ"]),
        (
            'case_change_action="LOWER", stopwords=["the"], is_case_sensitive=1',
            ["the", "straße", "", "été i"],
        ),
        ('stopwords=["THE", "straße", "", "ÉTÉ I"]', [""]),
    ],
)
def test_normalizer(attributes, want):
    x = strings(["The", "Straße", "", "Été i"])
    check(f"y = StringNormalizer<{attributes}>(x)", {"x": x}, want=strings(want))
    check(f"y = StringNormalizer<{attributes}>(x)", {"x": x[None]}, want=strings([want]))


def test_numbers_are_refused():
    with pytest.raises(onnx2jax.ShapeError, match="takes strings"):
        onnx2jax.load(build("y = StringConcat(x, x)", {"x": normal(2)}))


def test_strings_from_traced_values_are_a_clear_error():
    x = np.array([0])
    model = onnx2jax.load(build("s = Gather(t, x) y = StringConcat(s, s)", {"x": x}, {"t": strings(["a"])}))
    with pytest.raises(onnx2jax.Error, match="host"):
        jax.jit(model)(x)
