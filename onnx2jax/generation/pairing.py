"""Pairs each input of a decoder's cache with the output that is its next value."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from onnx2jax.reader import Declared, OnnxGraph, OnnxNode

_BEFORE_OR_AFTER = {
    "past", "prev", "previous", "old", "in", "input",
    "present", "next", "new", "updated", "out", "output",
}  # fmt: skip
_OF_A_STATE = {"past", "prev", "previous", "cache", "caches", "kv", "state"}
_OF_AN_ENCODER = {"cross", "encoder", "enc"}


def paired_states(
    graph: OnnxGraph, inputs: Sequence[Declared], outputs: Sequence[Declared]
) -> dict[str, str]:
    """Pairs by names that differ only as "past" and "present" do, and the rest by the flow of data."""
    stems = Counter(_stem(y.name) for y in outputs)
    by_stem = {_stem(y.name): y for y in outputs if stems[_stem(y.name)] == 1}
    pairs = {}
    for x in inputs:
        # Without a stem, as with "input" and "output", only a word such as "past" tells a state.
        is_telling = _stem(x.name) or _OF_A_STATE & set(_words(x.name))
        if is_telling and (y := by_stem.get(_stem(x.name))) and _alike(x, y):
            pairs[x.name] = by_stem.pop(_stem(x.name)).name
    inputs = [x for x in inputs if x.name not in pairs]
    makers = {name: node for node in graph.nodes for name in node.outputs if not node.subgraphs}
    pairs |= _by_flow(makers, inputs, [y for y in outputs if y.name not in pairs.values()])
    return {x: y for x, y in pairs.items() if not _is_given(x, y, makers)}


def _is_given(x: str, y: str, makers: Mapping[str, OnnxNode]) -> bool:
    """Whether input `x` has to come from the user, as an encoder's keys do if the file cannot make them."""
    source = y
    while source in makers and makers[source].op_type == "Identity":
        source = makers[source].inputs[0]
    grows = y in makers and makers[y].op_type == "Concat"
    return source == x or (bool(_OF_AN_ENCODER & set(_words(x))) and not grows and x in _distances(y, makers))


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z]+|\d+", name.lower())


def _stem(name: str) -> tuple[str, ...]:
    """The words that identify a state, which "past_key_values.0.key" and "present.0.key" share."""
    words = _words(re.sub("key_?values", "", name.lower()))
    return tuple(sorted(w for w in words if w not in _BEFORE_OR_AFTER and not w.isdigit())) + tuple(
        filter(str.isdigit, words)
    )


def _alike(x: Declared, y: Declared) -> bool:
    if x.kinds != ("tensor",) or (x.dtype is not None and y.dtype is not None and x.dtype != y.dtype):
        return False
    return x.shape is None or y.shape is None or len(x.shape) == len(y.shape)


def _can_follow(x: Declared, y: Declared) -> bool:
    """Whether `y` can be the next value of `x`: fixed sizes agree, and no named size changes its axis."""
    if x.shape is None or y.shape is None or not _alike(x, y):
        return _alike(x, y)
    return not any(
        a != b and ((isinstance(a, int) and isinstance(b, int)) or (isinstance(a, str) and a in y.shape))
        for a, b in zip(x.shape, y.shape, strict=True)
    )


def _by_flow(
    makers: Mapping[str, OnnxNode], inputs: Sequence[Declared], outputs: Sequence[Declared]
) -> dict[str, str]:
    """Pairs each output with the nearest input that it is computed from, the nearest pairs first.

    An input must be named like a state, or else be what a Concat appends to. An operator that takes and gives
    several, such as keys and values, has them in one order. A subgraph need not, so none is crossed.
    """
    states = {x.name: x for x in inputs if _OF_A_STATE & set(_words(x.name))}
    candidates = []
    for y in (y for y in outputs if y.name in makers):
        node = makers[y.name]
        extended = {x.name: x for x in inputs if node.op_type == "Concat" and x.name == node.inputs[0]}
        sources = extended or states
        for order, (name, distance) in enumerate(_distances(y.name, makers).items() if sources else ()):
            if name in sources and _can_follow(sources[name], y):
                candidates.append((distance, node.outputs.index(y.name), order, name, y.name))
    pairs: dict[str, str] = {}
    for *_, name, output in sorted(candidates):
        if name not in pairs and output not in pairs.values():
            pairs[name] = output
    return pairs


def _distances(name: str, makers: Mapping[str, OnnxNode]) -> dict[str, int]:
    """The distance in nodes to each tensor whose elements `name` is computed from, the nearest first."""
    distances, pending = {name: 0}, [name]
    for tensor in pending:
        if (node := makers.get(tensor)) is not None and node.op_type not in ("Shape", "Size"):
            fresh = [x for x in node.inputs if x and x not in distances]
            distances |= dict.fromkeys(fresh, distances[tensor] + 1)
            pending += fresh
    return distances
