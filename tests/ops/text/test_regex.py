import pytest
from onnx import helper

import onnx2jax
from onnx2jax.ops.text.regex import Regex
from tests.ops.ml.nodes import check_node, load_node, strings

TEXTS = strings(
    [*"aAbcéÉßλ٣7_-].\n\v ", "", "ab", "aB", "aa", "aaa", "a\n", "a\nb", "a b", "a.b", "a{,2}", "a*", "éa"]
)
VALID = r"""
    a|b| a* a+? a{2} a{2,} a{1,3} (a|ab)(b?) a(?:\.b)? . \d \w+ \W \s \S [^a] [a-c-] [\d\-.] [^\W_] [^\S\n]
    ^a$ a$\n \Aa\z a\b.\bb a\Bb \B é\ba \x61 \n \. ]
    a{,2} (?:a*)* (?P<name>a)b (?s). []a] [[:alpha:]]+ \pL+ \p{Greek} (?i)é (?m)a$\n^b \Qa.\Eb \x{e9} \141 \C
"""
INVALID = r"( ) [a * a** a*+ a{2,1} a{1001} [b-a] [\n-\t] [a-\d] (a)\1 (?=a) (?<!a) \Z [[:no:]]"


def full_match(pattern):
    return helper.make_node("RegexFullMatch", ["x"], ["y"], name="matcher", pattern=pattern)


@pytest.mark.parametrize("pattern", VALID.split())
def test_valid_patterns(pattern):
    check_node(full_match(pattern), TEXTS)


@pytest.mark.parametrize("pattern", INVALID.split())
def test_invalid_patterns_are_refused_at_load(pattern):
    with pytest.raises(onnx2jax.InvalidModelError, match=r"matcher.*not valid RE2"):
        load_node(full_match(pattern), TEXTS)


def test_a_pattern_that_is_too_large():
    with pytest.raises(onnx2jax.UnsupportedError, match="too large"):
        Regex(r"\pL{1000}")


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
    assert list(Regex(pattern).spans(text, min_length)) == want


def test_a_token_cannot_end_inside_a_character():
    with pytest.raises(onnx2jax.UnsupportedError, match="inside a character"):
        list(Regex(r"\C").spans("é"))


@pytest.mark.parametrize("pattern", ["(a*)*b", "(a|aa)+b"])
def test_patterns_that_make_backtracking_exponential(pattern):
    assert not Regex(pattern).matches("a" * 5000)
