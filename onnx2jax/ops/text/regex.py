"""Matching regular expressions as RE2 does: the longest match, without backtracking.

Python's `re` reads several constructs differently, prefers the first alternative to the longest, and
can take exponential time.
"""

from collections.abc import Iterator
from functools import lru_cache

from onnx2jax.ops.text.regex_syntax import State, is_word, parse


class Regex:
    def __init__(self, pattern: str) -> None:
        self._end = State()
        self._start = frozenset([parse(pattern, self._end)])
        self._step = lru_cache(maxsize=2**14)(self._advance)

    def matches(self, text: str) -> bool:
        """Whether the whole text matches."""
        return self._longest(text, 0) == len(text)

    def spans(self, text: str, min_length: int = 0) -> Iterator[tuple[int, int]]:
        """The matches of at least `min_length` characters, from the left and without overlaps."""
        start = 0
        while start <= len(text):
            end = self._longest(text, start)
            if end is not None and end - start >= min_length:
                yield start, end
                start = max(end, start + 1)
            else:
                start += 1

    def _longest(self, text: str, start: int) -> int | None:
        states, end = self._start, None
        before = _kind(text[start - 1]) if start else ""
        for position in range(start, len(text) + 1):
            has_matched, states, before = self._step(states, before, text[position : position + 1])
            if has_matched:
                end = position
            if not states:
                break
        return end

    def _advance(
        self, states: frozenset[State], before: str, char: str
    ) -> tuple[bool, frozenset[State], str]:
        """Whether a match ends just before `char`, and the states and the context after it."""
        seen, pending, following = set[State](), list(states), set[State]()
        while pending:
            if (state := pending.pop()) in seen:
                continue
            seen.add(state)
            if state.reads is None:
                pending.extend(state.next if state.asserts(before, char) else ())
            elif char and state.reads(char):
                following.update(state.next)
        return self._end in seen, frozenset(following), _kind(char)


def _kind(char: str) -> str:
    """A character that no assertion can tell from `char`, so that few steps need caching."""
    return char if char == "\n" else "a" if is_word(char) else " "
