import pytest

import onnx2jax
from onnx2jax.ops.text.regex import Regex
from tests.models import build, onnxruntime
from tests.ops.ml.nodes import node, strings

TEXTS = strings(
    [
        *"aAbcéÉß٣7_-].\n\v ",
        "",
        "ab",
        "aB",
        "aa",
        "aaa",
        "aaaa",
        "a\n",
        "a\nb",
        "a b",
        "a.b",
        "a{,2}",
        "a*",
        "éa",
    ]
)
PATTERNS = r"""
    a|b| a* a+? a{2} a{2,} a{1,3} a{,2} (a|ab)(b?) (?:a*)* (?P<name>a)b . (?s).
    \d \w+ \W \s \S [^a] [a-c-] []a] [\d\-.] [^\W_] [[:alpha:]]+ [[:^punct:]] [[:space:]]
    \pL+ \p{Lu} \PL \p{^Nd} \p{Any} (?i)é (?i)[^a] a(?i)b|c
    (?i:a)b (?i)a(?-i)b ^a$ a$\n (?m)a$\n^b \Aa\z a\b.\bb a\Bb é\ba \Qa.\Eb \Qa* \x61 \x{e9} \141 \n \.
"""
INVALID = r"( ) [a * a** a{2,1} a{1001} [b-a] (a)\1 (?=a) (?<!a) \Z [[:no:]]"


@pytest.mark.parametrize("pattern", PATTERNS.split())
def test_against_re2(pattern):
    (want,) = onnxruntime(
        build([node("RegexFullMatch", domain="", pattern=pattern)], {"x": TEXTS}), {"x": TEXTS}
    )
    assert [*filter(Regex(pattern).matches, TEXTS)] == TEXTS[want].tolist()


@pytest.mark.parametrize("pattern", INVALID.split())
def test_invalid_patterns(pattern):
    with pytest.raises(onnx2jax.InvalidModelError, match="not valid RE2"):
        Regex(pattern)


@pytest.mark.parametrize("pattern", [r"\p{Greek}", r"\C", "((a{999}){999})", "(" * 99 + ")" * 99])
def test_unsupported_patterns(pattern):
    with pytest.raises(onnx2jax.UnsupportedError):
        Regex(pattern)
