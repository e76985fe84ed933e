import pytest

import onnx2jax
from tests.ops.ml.nodes import check_node, load_node, node, strings

TEXTS = strings([["a cat; the  café", ""], ["ab;abc", "x\ny"]])


def tokenizer(**changes):
    return node(
        "Tokenizer", domain="com.microsoft", **{"mark": 0, "mincharnum": 1, "pad_value": "#"} | changes
    )


@pytest.mark.parametrize("mark", [0, 1])
@pytest.mark.parametrize(
    "rule",
    [
        {"tokenexp": "[a-zA-Z0-9_]+", "mincharnum": 2},
        {"tokenexp": r"a|ab|\b\w\w\w\b"},
        {"tokenexp": "."},
        {"tokenexp": "nowhere"},
        {"separators": [""]},
        {"separators": [";", " +"], "mincharnum": 3},
        {
            "separators": [
                " ",
                "[.]",
                r"\?",
                ",",
                ";",
                ":",
                r"\!",
                r"\(",
                r"\)",
                "\n",
                r"\"",
                "'",
                "-",
                r"\[",
                "@",
            ]
        },
    ],
)
def test_tokens(rule, mark):
    check_node(tokenizer(mark=mark, **rule), TEXTS)


def test_a_rule_is_needed():
    with pytest.raises(onnx2jax.InvalidModelError, match="separators and tokenexp"):
        load_node(tokenizer(), TEXTS)
