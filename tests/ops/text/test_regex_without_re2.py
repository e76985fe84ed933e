"""Python's `re` must agree with RE2 on every pattern that it is given, and never backtrack for long."""

import random

import pytest

import onnx2jax
from onnx2jax.ops.text.regex import compile_regex
from onnx2jax.ops.text.regex_without_re2 import PythonRegex

FRAGMENTS = r"""
    a a b b é - . ^ $ | | ( ) (?: )? [ [^ ] * + ? *? {2} {1,2} {0,} { } , : & ~ \b \B \A \z \s \S \w \W \d
    \n \- \] \\ \x61 [ab] [^a] [a-] [\s-] [^\S] [+--] (a|ab) (b|) (ab)? a* b+ \w?
"""


def answers(regex, texts):
    return [(regex.matches(text), [*regex.spans(text)], [*regex.spans(text, 2)]) for text in texts]


@pytest.mark.filterwarnings("error")
def test_random_patterns_agree_with_re2_or_are_refused():
    draw, compared = random.Random(0), 0
    for _ in range(3000):
        pattern = "".join(draw.choices(FRAGMENTS.split(), k=draw.randint(1, 6)))
        texts = ["".join(draw.choices("aaabbb -,]é7\n\v", k=length)) for length in (0, 1, 1, 2, 3, 12, 30)]
        try:
            got = answers(PythonRegex(pattern), texts)
        except onnx2jax.UnsupportedError:
            continue
        assert got == answers(compile_regex(pattern), texts), pattern
        compared += 1
    assert compared > 1000


@pytest.mark.parametrize(
    ("pattern", "text", "want"),
    [
        (r"www\.[\w.-]+\.\bcom\b", "www.my-site.com", True),
        (r"(\W|^)[\w.\-]{0,25}@(yahoo|gmail)\.com(\W|$)", "someone@gmail.com", True),
        (r"[\w.+-]+@[\w.-]+\.[a-z]{2,}", "first.last@example", False),
        ("|".join(f"word{i}" for i in range(1000)), "word999", True),
    ],
    ids=["site", "mailbox", "address", "word list"],
)
def test_everyday_patterns(pattern, text, want):
    assert PythonRegex(pattern).matches(text) == want


def test_a_long_text_of_short_words():
    assert len([*PythonRegex(r"\b\w\w+(?:'\w+)?\b").spans("we can't go " * 10_000)]) == 30_000


@pytest.mark.parametrize(
    "pattern",
    [
        "(a*)*b",
        "(a|aa)+b",
        "a*" * 5 + "b",
        "a?" * 40 + "b",
        "(a|a)" * 40,
        "(" * 5000 + ")" * 5000,
        "|" * 10**5,
    ],
    ids=range(7),
)
def test_patterns_that_would_take_too_long_are_refused(pattern):
    with pytest.raises(onnx2jax.UnsupportedError, match="needs RE2"):
        PythonRegex(pattern).matches("a" * 5000)
