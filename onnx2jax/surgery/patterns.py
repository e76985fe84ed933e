"""Finds tensors and weights by `fnmatch` patterns, and says what is near when one matches nothing."""

import difflib
import fnmatch
import re
from collections.abc import Collection, Iterable

from onnx2jax.core import InputError
from onnx2jax.reader.building import all_tensors
from onnx2jax.reader.exporters import is_generated
from onnx2jax.runtime.program import Program


def checked_patterns(option: str, given: object) -> tuple[str, ...]:
    """The patterns that were given for an option, as a tuple. One string counts as a list of one."""
    patterns = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if wrong := [x for x in patterns if not isinstance(x, str)]:
        raise InputError(f"{option} takes names or patterns, not {type(wrong[0]).__name__}")
    if not patterns:
        raise InputError(f"{option} is empty: give at least one name or pattern")
    return tuple(map(str, patterns))


def matches(pattern: str, known: Collection[str]) -> list[str]:
    """The names in `known` that a pattern matches, in order. An exact name matches itself alone.

    The reader numbers a name that functions or branches repeat, and a pattern need not allow for that.
    """
    if pattern in known:
        return [pattern]
    fits = re.compile(fnmatch.translate(pattern)).match
    return [x for x in known if fits(x) or ("#" in x and fits(re.sub(r"(#\d+)+$", "", x)))]


def nearest(pattern: str, known: Collection[str], *, of_weights: bool = True) -> str:
    """The end of an error message, which lists the names that are nearest to a pattern.

    A name is near if it holds much of the pattern, however long the rest is.
    """
    words = re.sub(r"[*?]", "", pattern).lower()
    pieces = {words[i : i + 3] for i in range(max(len(words) - 2, 1))}
    likely = sorted(known, key=lambda name: -sum(piece in name.lower() for piece in pieces))[:30]

    def distance(name: str) -> tuple[int, int]:
        blocks = difflib.SequenceMatcher(None, words, name.lower(), autojunk=False).get_matching_blocks()
        return -sum(block.size for block in blocks if block.size > 1), len(name)

    listed = ", ".join(f'"{name}"' for name in sorted(likely, key=distance)[:3])
    is_nameless = any(is_generated(name) for name in known)
    advice = '. For the names that weights have in their modules, use load(..., names="module")'
    return f"the closest are: {listed}{advice * (of_weights and is_nameless)}" if known else "there are none"


def matching_tensors(option: str, pattern: str, program: Program) -> dict[str, list[str]]:
    """Maps each name that matches to its tensors. The name of a weight may stand for several."""
    graph, weights = program.graph, program.model.weights
    known = {name: [name] for name in graph.defined if name not in weights}
    for tensor in filter(graph.last_use.__contains__, weights):
        known.setdefault(weights[tensor], []).append(tensor)
    if pattern not in known and pattern in weights and pattern in graph.last_use:
        return {pattern: [pattern]}
    if found := matches(pattern, known):
        return {name: known[name] for name in found}
    for node in graph.nodes:
        if inner := matches(pattern, sorted({x for body in node.subgraphs for x in all_tensors(body)})):
            advice = ", or fix the condition with load(..., constants=...)" if node.operator == "If" else ""
            raise InputError(
                f'{option} names "{inner[0]}", which lies inside {node}, and so may have no value or '
                f"several. Use a tensor that goes into that node or comes out of it{advice}"
            )
    if unused := matches(pattern, program.model.graph.defined):
        raise InputError(
            f'{option} names "{unused[0]}", which no output of this model needs. '
            f'Keep it with load(..., outputs=[..., "{unused[0]}"])'
        )
    close = nearest(pattern, known, of_weights=False)
    raise InputError(f'{option} has "{pattern}", which matches no tensor; {close}')


def chosen_tensors(option: str, patterns: Iterable[str], program: Program) -> dict[str, str]:
    """Maps each name that some pattern matches to its tensor, in the order of the patterns."""
    found = (matching_tensors(option, pattern, program) for pattern in patterns)
    return {name: tensors[0] for each in found for name, tensors in each.items()}
