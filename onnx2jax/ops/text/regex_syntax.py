"""RE2's syntax, parsed into a nondeterministic automaton."""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import reduce
from typing import NoReturn, TypeAlias

from onnx2jax.core import InvalidModelError, UnsupportedError

_MAX_STATES = 100_000
_MAX_REPEAT = 1000
_MAX_NESTING = 50

_CharTest: TypeAlias = Callable[[str], bool]
_Assertion: TypeAlias = Callable[[str, str], bool]  # of the characters on either side, or "" at an end


@dataclass(eq=False)
class State:
    """Leads to all of `next`: past a character that it `reads`, or else in place where it `asserts`."""

    next: list["State"] = field(default_factory=list)
    reads: _CharTest | None = None
    asserts: _Assertion = lambda before, after: True


# Part of a pattern. Given the state that follows it, it builds a copy of itself and returns the first state.
_Piece: TypeAlias = Callable[[State], State]


def _among(ranges: str) -> _CharTest:
    expression = re.compile(f"[{ranges}]")
    return lambda char: expression.match(char) is not None


is_word = _among("0-9A-Za-z_")

_POSIX_CLASSES = {
    "alnum": "0-9A-Za-z", "alpha": "A-Za-z", "ascii": r"\x00-\x7f", "blank": r"\t ",
    "cntrl": r"\x00-\x1f\x7f", "digit": "0-9", "graph": "!-~", "lower": "a-z", "print": " -~",
    "punct": r"!-/:-@\[-`{-~", "space": r"\t-\r ", "upper": "A-Z",
    "word": "0-9A-Za-z_", "xdigit": "0-9A-Fa-f",
}  # fmt: skip
_PERL_CLASSES = {"d": _among("0-9"), "s": _among(r"\t\n\f\r "), "w": is_word}
_CATEGORY = re.compile("C[cfos]?|L[lmotu]?|M[cen]?|N[dlo]?|P[cdefios]?|S[ckmo]?|Z[lps]?")
_CONTROLS = dict(zip("afnrtv", "\a\f\n\r\t\v", strict=True))
_ASSERTIONS: dict[str, _Assertion] = {
    r"\A": lambda before, after: not before,
    r"\z": lambda before, after: not after,
    "^": lambda before, after: before in ("", "\n"),
    "$": lambda before, after: after in ("", "\n"),
    r"\b": lambda before, after: is_word(before) != is_word(after),
    r"\B": lambda before, after: is_word(before) == is_word(after),
}
_REPEAT = r"(?:([*+?])|\{(\d{1,9})(,(\d{1,9})?)?\})\??"  # laziness changes neither a full nor a longest match


def parse(pattern: str, end: State) -> State:
    """The first state of an automaton that reaches `end` after each match."""
    quoted = re.sub(
        r"(?s)\\Q(.*?)(?:\\E|\Z)|\\.", lambda m: m[0] if m[1] is None else re.escape(m[1]), pattern
    )
    parser = _Parser(quoted)
    piece = parser.alternatives(0)
    if parser.take(r"\)"):
        parser.fail("a ) closes nothing")
    return piece(end)


@dataclass
class _Parser:
    pattern: str
    position: int = 0
    flags: frozenset[str] = frozenset()
    states: int = 0

    def take(self, syntax: str) -> re.Match[str] | None:
        if found := re.compile(syntax, re.DOTALL | re.ASCII).match(self.pattern, self.position):
            self.position = found.end()
        return found

    def fail(self, reason: str) -> NoReturn:
        raise InvalidModelError(f"{self.pattern!r} is not valid RE2 syntax: {reason}")

    def counted(self, state: State) -> State:
        self.states += 1
        if self.states > _MAX_STATES:
            raise UnsupportedError(f"the pattern {self.pattern!r} is too large")
        return state

    def alternatives(self, nesting: int) -> _Piece:
        if nesting > _MAX_NESTING:
            raise UnsupportedError(f"the pattern {self.pattern!r} is nested too deeply")
        options: list[list[_Piece]] = [[]]
        while not self.take(r"(?=\))|\Z"):
            if self.take(r"\|"):
                options.append([])
            elif found := self.take(r"\(\?([imsU]*)(?:-([imsU]+))?\)"):
                self.set_flags(found)
            else:
                options[-1].append(self.repeated(self.atom(nesting)))
        return lambda after: self.counted(State([_chain(pieces, after) for pieces in options]))

    def set_flags(self, found: re.Match[str]) -> None:
        self.flags = self.flags.union(found[1]).difference(found[2] or "")

    def repeated(self, piece: _Piece) -> _Piece:
        if not (found := self.take(_REPEAT)):
            return piece
        symbol, first, comma, last = found.groups()
        least = int(symbol == "+") if symbol else int(first)
        is_endless = symbol in ("*", "+") or bool(comma and not last)
        most = least if is_endless else 1 if symbol else int(last or first)
        if not least <= most <= _MAX_REPEAT:
            self.fail(f"{found[0]} is not a possible count")

        def build(after: State) -> State:
            state = self.counted(State([after]))
            if is_endless:
                state.next.append(piece(state))
            for _ in range(most - least):
                state = self.counted(State([piece(state), after]))
            return _chain([piece] * least, state)

        return build

    def atom(self, nesting: int) -> _Piece:
        if self.take(_REPEAT):
            self.fail("a repetition has nothing to repeat")
        if self.take(r"\("):
            return self.group(nesting)
        if found := self.take(r"[$^]|\\[AzbB]"):
            name = found[0] if "m" in self.flags else {"^": r"\A", "$": r"\z"}.get(found[0], found[0])
            return lambda after: self.counted(State([after], asserts=_ASSERTIONS[name]))
        if self.take(r"\."):
            test = _among(r"\s\S" if "s" in self.flags else r"^\n")
        elif self.take(r"\["):
            test = self.bracket()
        else:
            test = self.named_class() or self.folded(self.literal().__eq__)
        return lambda after: self.counted(State([after], reads=test))

    def group(self, nesting: int) -> _Piece:
        outer = self.flags
        if found := self.take(r"\?([imsU]*)(?:-([imsU]+))?:"):
            self.set_flags(found)
        elif not self.take(r"\?P?<\w+>|(?!\?)"):
            self.fail("(? starts an unknown kind of group")
        piece = self.alternatives(nesting + 1)
        if not self.take(r"\)"):
            self.fail("a ( is not closed")
        self.flags = outer
        return piece

    def bracket(self) -> _CharTest:
        negated, tests = bool(self.take(r"\^")), list[_CharTest]()
        while not (tests and self.take("]")):
            if found := self.take(r"\[:(\^?)(\w+):]"):
                if found[2] not in _POSIX_CLASSES:
                    self.fail(f"there is no class {found[0]}")
                tests.append(self.folded(_among(_POSIX_CLASSES[found[2]]), negated=bool(found[1])))
            else:
                tests.append(self.named_class() or self.char_range())
        return lambda char: any(test(char) for test in tests) != negated

    def char_range(self) -> _CharTest:
        low = self.literal()
        high = self.literal() if self.take("-(?!])") else low
        if high < low:
            self.fail(f"the range {low}-{high} is backwards")
        return self.folded(lambda char: low <= char <= high)

    def named_class(self) -> _CharTest | None:
        if found := self.take(r"\\([dswDSW])"):
            return self.folded(_PERL_CLASSES[found[1].lower()], negated=found[1].isupper())
        if not (found := self.take(r"\\([pP])(?:(\w)|\{(\^?)(\w+)\})")):
            return None
        name, negated = found[2] or found[4], (found[1] == "P") != bool(found[3])
        if name != "Any" and not _CATEGORY.fullmatch(name):
            raise UnsupportedError(
                f"{found[0]} is not a Unicode general category, and scripts are not supported"
            )
        return self.folded(lambda char: name == "Any" or unicodedata.category(char).startswith(name), negated)

    def literal(self) -> str:
        if found := self.take(r"([^\\])|\\([^0-9A-Za-z])"):
            return found[1] or found[2]
        if found := self.take(r"\\([afnrtv])"):
            return _CONTROLS[found[1]]
        if found := self.take(r"\\(0[0-7]{0,2}|[1-7][0-7]{1,2})"):
            return chr(int(found[1], 8))
        if found := self.take(r"\\x(?i:([\da-f]{2})|\{0*((?:10|[\da-f])?[\da-f]{1,4})\})"):
            return chr(int(found[1] or found[2], 16))
        if self.take(r"\\C"):
            raise UnsupportedError(r"\C, which matches one byte of a character, is not supported")
        rest = self.pattern[self.position :]
        self.fail(f"{rest[:2]} is not an escape" if rest else "a [ is not closed")

    def folded(self, test: _CharTest, negated: bool = False) -> _CharTest:
        """`test`, blind to case if the flag i is on."""
        if "i" not in self.flags:
            return lambda char: test(char) != negated
        return lambda char: any(map(test, _cases(char))) != negated


def _cases(char: str) -> set[str]:
    return {form for form in (char, char.lower(), char.upper(), char.casefold()) if len(form) == 1}


def _chain(pieces: list[_Piece], after: State) -> State:
    return reduce(lambda state, piece: piece(state), reversed(pieces), after)
