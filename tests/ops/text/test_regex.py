"""Patterns with RE2's package installed, and what must hold both with and without it."""

import sys
from types import ModuleType

import pytest
from onnx import helper

import onnx2jax
from onnx2jax.ops.text.regex import compile_regex
from tests.models import build
from tests.ops.ml.nodes import check_node, load_node, strings
from tests.ops.text.packages import either_package, without_re2  # noqa: F401

TEXTS = strings(
    [*"aAbcéÉßλ٣7_-].\n\v ", "", "ab", "aB", "aa", "aaa", "a\n", "a\nb", "a b", "a.b", "a{,2}", "a*", "éa"]
)
COMMON = r"""
    a|b| a* a+? a{2} a{2,} a{1,3} (a|ab)(b?) a(?:\.b)? . \d \w+ \W \s \S [^a] [a-c-] [\d\-.] [^\W_] [^\S\n]
    ^a$ a$\n \Aa\z a\b.\bb a\Bb \B é\ba \x61 \n \. ]
"""
UNCOMMON = r"""
    a{,2} (?:a*)* (?P<name>a)b (?s). []a] [[:alpha:]]+ \pL+ \p{Greek} (?i)é (?m)a$\n^b \Qa.\Eb \x{e9} \141 \C
"""
INVALID = r"( ) [a * a** a*+ a{2,1} a{1001} [b-a] [\n-\t] [a-\d] (a)\1 (?=a) (?<!a) \Z [[:no:]]"


def full_match(pattern):
    return helper.make_node("RegexFullMatch", ["x"], ["y"], name="matcher", pattern=pattern)


@pytest.mark.usefixtures("either_package")
@pytest.mark.parametrize("pattern", COMMON.split())
def test_common_patterns(pattern):
    check_node(full_match(pattern), TEXTS)


@pytest.mark.parametrize("pattern", UNCOMMON.split())
def test_uncommon_patterns(pattern):
    check_node(full_match(pattern), TEXTS)


@pytest.mark.usefixtures("without_re2")
@pytest.mark.parametrize("pattern", UNCOMMON.split() + INVALID.split())
def test_without_re2_other_patterns_load_and_the_call_says_what_to_install(pattern):
    model = load_node(full_match(pattern), TEXTS)
    with pytest.raises(onnx2jax.UnsupportedError, match=r"matcher.*onnx2jax\[regex\]"):
        model(TEXTS)


@pytest.mark.usefixtures("without_re2")
def test_without_re2_a_tokenizer_of_constant_text_loads_too():
    attributes = 'mark=0, mincharnum=1, pad_value="#", tokenexp="(ab)+"'
    body = f"[splitter] y = com.microsoft.Tokenizer<{attributes}>(text)"
    model = onnx2jax.load(build(body, {}, {"text": strings(["abab"])}))
    with pytest.raises(onnx2jax.UnsupportedError, match=r"splitter.*onnx2jax\[regex\]"):
        model()


def test_another_module_named_re2_is_not_used(monkeypatch):
    monkeypatch.setitem(sys.modules, "re2", ModuleType("re2"))
    assert list(compile_regex("a|ab").spans("ab")) == [(0, 2)]


@pytest.mark.parametrize("pattern", INVALID.split())
def test_invalid_patterns_are_refused_at_load(pattern):
    with pytest.raises(onnx2jax.InvalidModelError, match=r"matcher.*not valid RE2"):
        load_node(full_match(pattern), TEXTS)


def test_a_pattern_that_is_too_large():
    with pytest.raises(onnx2jax.UnsupportedError, match="too large"):
        compile_regex(r"\pL{1000}")


@pytest.mark.usefixtures("either_package")
@pytest.mark.parametrize(
    ("pattern", "text", "min_length", "want"),
    [
        ("a|ab|b+?", "abbb a", 0, [(0, 2), (2, 4), (5, 6)]),  # the longest alternative wins
        (r"^a|\bb", "aab b", 0, [(0, 1), (4, 5)]),  # assertions see the text around a match
        (r"\S+", "é λλ \ud800😀", 2, [(2, 4), (5, 7)]),  # lengths count characters
        ("ab|bcd", "abcd", 3, [(1, 4)]),  # a match that is too short hides no other
        (r"\B", "éa", 0, [(0, 0)]),  # nothing matches inside a character
    ],
)
def test_spans(pattern, text, min_length, want):
    assert list(compile_regex(pattern).spans(text, min_length)) == want


def test_a_token_cannot_end_inside_a_character():
    with pytest.raises(onnx2jax.UnsupportedError, match="inside a character"):
        list(compile_regex(r"\C").spans("é"))


@pytest.mark.parametrize("pattern", ["(a*)*b", "(a|aa)+b"])
def test_patterns_that_make_backtracking_exponential(pattern):
    assert not compile_regex(pattern).matches("a" * 5000)
