import pytest

from onnx2jax.ops.text.regex import Regex


def test_the_longest_alternative_wins():
    assert list(Regex("a|ab|b+?").spans("abbb a")) == [(0, 2), (2, 4), (5, 6)]


def test_assertions_see_the_text_around_a_match():
    assert list(Regex(r"^a|\bb").spans("aab b")) == [(0, 1), (4, 5)]


@pytest.mark.parametrize("pattern", ["(a*)*b", "(a|aa)+b"])
def test_patterns_that_make_backtracking_exponential(pattern):
    assert not Regex(pattern).matches("a" * 5000)
