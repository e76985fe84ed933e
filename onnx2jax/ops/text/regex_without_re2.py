"""Running the common RE2 patterns with Python's `re`, where RE2's package is not installed.

The two libraries spell a few things differently, `re` takes the first match where RE2 takes the longest,
and `re` can backtrack for an exponential time. So a pattern is multiplied out into alternatives that each
are a plain chain of repeated characters and assertions: `(a|b+)c` becomes `ac` and `b+c`. In such a chain
the greedy match is the longest, since taking the later of two matches' positions after each piece gives a
match again. How far a chain can backtrack is known before it runs.

Any other pattern is refused when it is first used, so that its model still loads.
"""

import math
import re
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple, NoReturn, TypeAlias

from onnx2jax.core import UnsupportedError

_MAX_PIECES = 20_000  # in all chains together
_MAX_NESTING = 50
_MAX_REPEAT = 1000  # RE2's own limit
_MAX_ATTEMPTS = 10**6  # ways to match at one place, besides those that grow linearly with the text

# RE2's syntax, as far as it is taken.
_CHAR = r"\\x[0-9A-Fa-f]{2}|\\[afnrtv]|\\[ -/:-@\[-`{-~]"  # these escapes are the same in `re`
_COUNT = r"(?:0|[1-9][0-9]{0,3})"
_TOKEN = re.compile(
    r"(?P<open>\((?:\?:)?)|(?P<bar>\|)|(?P<close>\)\?{0,2})|(?P<assertion>[$^]|\\[AzbB])"
    rf"|(?:\[(?P<negated>\^?+)(?P<members>(?:\\.|[^\]\\])++)\]|(?P<single>{_CHAR}|\\[dDsSwW]|[^\\\[{{*+?]))"
    rf"(?:(?P<repeat>[*+?]|\{{(?P<least>{_COUNT})(?:,(?P<most>{_COUNT})?)?\}})\??)?|(?P<other>.)",
    re.DOTALL,
)
_MEMBER_CHAR = rf"{_CHAR}|(?!\[:)[^\\]"
_MEMBER = re.compile(
    rf"(?P<named>\\[dDsSwW])|(?P<low>{_MEMBER_CHAR})(?:-(?P<high>{_MEMBER_CHAR})|(?!-.))|(?P<other>.)",
    re.DOTALL,
)

# RE2's $ does not match before a final newline, its \B matches in an empty text, and its \s lacks \v.
_ASSERTIONS = {"$": r"\Z", r"\z": r"\Z", r"\B": r"(?!\b)"}
_SPACES = {r"\s": r"\t\n\f\r ", r"\S": r"\x00-\x08\v\x0e-\x1f!-\U0010ffff"}


class _Piece(NamedTuple):
    """An assertion, or one character with its repetition, as `re` spells them."""

    atom: str
    repeat: str = ""
    slack: float = 0  # the most repetitions less the fewest


_Chain: TypeAlias = tuple[_Piece, ...]


class PythonRegex:
    """See `Regex` in regex.py."""

    def __init__(self, pattern: str) -> None:
        self._pattern = pattern

    def matches(self, text: str) -> bool:
        self._check_backtracking(text)
        return self._any_chain.fullmatch(text) is not None

    def spans(self, text: str, min_length: int = 0) -> Iterator[tuple[int, int]]:
        self._check_backtracking(text)
        position = 0
        while position <= len(text) and (found := self._any_chain.search(text, position)):
            start, position = found.start(), found.start() + 1
            end = max(match.end() for chain in self._each_chain if (match := chain.match(text, start)))
            if end - start >= min_length:
                yield start, end
                position = max(position, end)

    @cached_property
    def _chains(self) -> list[_Chain]:
        return self._alternatives(_TOKEN.finditer(self._pattern), 0)[0]

    @cached_property
    def _each_chain(self) -> list[re.Pattern[str]]:
        spelled = ("".join(piece.atom + piece.repeat for piece in chain) for chain in self._chains)
        return [re.compile(chain, re.ASCII) for chain in spelled]

    @cached_property
    def _any_chain(self) -> re.Pattern[str]:
        return re.compile("|".join(chain.pattern for chain in self._each_chain), re.ASCII)

    def _alternatives(self, tokens: Iterator[re.Match[str]], nesting: int) -> tuple[list[_Chain], bool]:
        """The chains up to the end of the group or the pattern, and whether a ? follows the group."""
        if nesting > _MAX_NESTING:
            self._refuse("is nested too deeply")
        finished: list[_Chain] = []
        finished_size = 0
        chains: list[_Chain] = [()]
        for token in tokens:
            if token["close"] and nesting:
                return finished + chains, "?" in token[0]
            if token["bar"]:
                finished += chains
                finished_size += _size(chains)
                chains, tails = [()], list[_Chain]([()])
            elif token["open"]:
                tails, is_optional = self._alternatives(tokens, nesting + 1)
                tails += [()] * is_optional
            else:
                tails = [(self._piece(token),)]
            if finished_size + _size(chains) * len(tails) + _size(tails) * len(chains) > _MAX_PIECES:
                self._refuse("is too large")
            chains = [chain + tail for chain in chains for tail in tails]
        if nesting:
            self._refuse("has a ( that is not closed")
        return finished + chains, False

    def _piece(self, token: re.Match[str]) -> _Piece:
        if token["assertion"]:
            return _Piece(_ASSERTIONS.get(token[0], token[0]))
        least, most = int(token["least"] or 0), int(token["most"] or token["least"] or 0)
        if token["other"] or token["close"] or not least <= most <= _MAX_REPEAT:
            self._refuse(f"has {self._pattern[token.start() :][:12]!r}")
        if token["members"]:
            atom = f"[{token['negated']}{''.join(map(self._member, _MEMBER.finditer(token['members'])))}]"
        else:
            atom = "." if token["single"] == "." else f"[{_spelled(token['single'])}]"
        repeat = token["repeat"] or ""  # laziness is dropped: it changes neither a full nor a longest match
        is_endless = repeat.endswith(("*", "+", ",}"))
        return _Piece(atom, repeat, math.inf if is_endless else 1 if repeat == "?" else most - least)

    def _member(self, member: re.Match[str]) -> str:
        """A character, a range or a named class from between square brackets."""
        is_backwards = member["high"] and _code(member["high"]) < _code(member["low"])
        if member["other"] or is_backwards:
            self._refuse(f"has {member.string[member.start() :][:12]!r} in a class")
        return "-".join(map(_spelled, filter(None, member.group("named", "low", "high"))))

    def _check_backtracking(self, text: str) -> None:
        """A repeated character can stop at no more places than its longest run in the text has."""

        def stops(piece: _Piece) -> int:
            runs = re.findall(f"{piece.atom}+", text, re.ASCII)
            return int(min(piece.slack, max(map(len, runs), default=0))) + 1

        if self._repeats:
            counts = {piece: stops(piece) for piece in {piece for chain in self._repeats for piece in chain}}
            attempts = sum(math.prod(counts[piece] for piece in chain) for chain in self._repeats)
            if attempts > _MAX_ATTEMPTS + 100 * len(text):
                self._refuse("could take Python's `re` too long on this text")

    @cached_property
    def _repeats(self) -> list[_Chain]:
        """The pieces of varying length, for each chain that has several. One alone takes linear time."""
        varying = (tuple(piece for piece in chain if piece.slack) for chain in self._chains)
        return [pieces for pieces in varying if len(pieces) > 1]

    def _refuse(self, reason: str) -> NoReturn:
        raise UnsupportedError(
            f"the pattern {self._pattern!r} {reason}, so it needs RE2: pip install 'onnx2jax[regex]'"
        )


def _size(chains: list[_Chain]) -> int:
    return len(chains) + sum(map(len, chains))


def _code(char: str) -> int:
    """The code point of a character or of its escape."""
    return ord(char.encode().decode("unicode_escape") if re.match(r"\\[a-z]", char) else char[-1])


def _spelled(char: str) -> str:
    """A character or an escape as it is written between square brackets in `re`."""
    return _SPACES.get(char, char) if len(char) > 1 else re.escape(char)
