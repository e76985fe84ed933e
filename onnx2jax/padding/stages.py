"""Cuts a symbolic graph where a direct call does better to read a size than to run at its bound.

That is so if nothing limits the size, or if its limit would mean much work, as NonZero's over an image does.
The stages after the read then get a bucket for that size, as they do for the inputs' sizes.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from onnx2jax import core
from onnx2jax.core import DynamicShapeError, Graph, Node, Value
from onnx2jax.core.dtypes import INT64
from onnx2jax.padding.bounds import TYPICAL, Bounds
from onnx2jax.padding.symbols import Definitions, symbols_in, symbols_of
from onnx2jax.padding.work import Work

# Running at a size's natural bound is cheaper than a new stage that reads the size, if the work that depends
# on it is below this amount, or below this share of the work that depends on the inputs' sizes alone.
_SMALL_WORK = 2**22
_SMALL_SHARE = 1 / 8


@dataclass(frozen=True, eq=False)
class Stage:
    graph: Graph  # its outputs are its tensors, then the value of each symbol in `finds`
    claims: Sequence[Value]
    symbols: tuple[str, ...]  # the symbols whose values the stage is given
    bucketed: tuple[str, ...]  # the symbols whose bounds decide all other bounds in the stage
    finds: tuple[str, ...]
    work: Work


def split_into_stages(
    graph: Graph, claims: Sequence[Value], definitions: Definitions, typical: Mapping[str, int]
) -> list[Stage]:
    """Cuts the graph into stages, in running order. `typical` has a value for each symbol of the inputs."""
    nodes = _reached([*graph.outputs, *claims], definitions, (), ())
    bucketed = _worth_reading(nodes, definitions, typical)
    levels = _Levels(graph, nodes, definitions, bucketed)
    wanted = dict.fromkeys(graph.outputs)
    wanted_sizes = symbols_of(tuple(y.shape for y in graph.outputs))
    stages: list[Stage] = []
    # From the last stage back, since each says what the earlier ones must give it.
    for level in range(max(levels.stage.values()), -1, -1):
        known = {name for name in (*typical, *definitions) if levels.is_known(name, level)}
        finds = tuple(name for name in definitions if name in wanted_sizes and levels.found_in(name) == level)
        outputs = [y for y in wanted if levels.stage[y.node] == level]
        outputs += [
            core.convert(value, INT64) for name in finds if (value := definitions[name].value) is not None
        ]
        own = [claim for claim in claims if levels.stage[claim.node] == level]
        if not outputs and not own:
            continue
        given = levels.finished_before(level)
        inside = _reached([*outputs, *own], definitions, given, known)
        used = [*outputs, *own, *(x for node in inside for x in levels.needs(node, known))]
        inputs = tuple(dict.fromkeys(x for x in used if x in given))
        mentioned = symbols_of(tuple(x.type for x in inputs)).union(*map(symbols_in, inside))
        deciding = _deciding(mentioned, definitions, bucketed)
        symbols = tuple(sorted(known & (mentioned | deciding)))
        part, work = Graph(inputs, tuple(outputs)), Work(inside, (*inputs, *outputs))
        stages.append(Stage(part, own, symbols, tuple(sorted(deciding)), finds, work))
        wanted.update((x, None) for x in inputs if x not in graph.inputs)
        wanted_sizes.update(symbols)
    return stages[::-1]


def _values_of(symbols: Iterable[str], definitions: Definitions, known: Collection[str]) -> list[Value]:
    values = (
        definitions[name].value for name in sorted(symbols) if name in definitions and name not in known
    )
    return [value for value in values if value is not None]


def _reached(
    outputs: Sequence[Value], definitions: Definitions, given: Collection[Value], known: Collection[str]
) -> list[Node]:
    """The nodes needed to compute `outputs` from `given`, each after its operands.

    They include the nodes that compute each symbol in use, unless it is `known`.
    """
    seen: set[Node] = set()
    pending = list(outputs)
    while pending:
        value = pending.pop()
        if value.node not in seen and value not in given:
            seen.add(value.node)
            pending += [*value.inputs, *_values_of(symbols_in(value.node), definitions, known)]
    return sorted(seen, key=lambda node: node.serial)


def _worth_reading(nodes: Sequence[Node], definitions: Definitions, typical: Mapping[str, int]) -> set[str]:
    """The symbols that get buckets: those of the inputs, and those with no bound or a costly one."""
    mentions = {node: symbols_in(node) for node in nodes}
    given = dict(typical)
    rest = Work(node for node in nodes if mentions[node] <= given.keys()).at(Bounds(given, definitions))
    for name, definition in definitions.items():
        if definition.fits is None or definition.value is None:
            continue
        try:
            bound = Bounds(given, definitions).of(name)
        except DynamicShapeError:
            given[name] = TYPICAL
            continue
        if definition.value.node.varies:
            work = Work(node for node in nodes if name in mentions[node])
            if work.at(Bounds(given, definitions, TYPICAL)) > max(_SMALL_WORK, rest * _SMALL_SHARE):
                given[name] = min(bound, TYPICAL)
    return set(given)


def _deciding(symbols: Iterable[str], definitions: Definitions, bucketed: Collection[str]) -> set[str]:
    """The bucketed symbols from which the bounds of `symbols` follow."""
    seen: set[str] = set()
    pending = list(symbols)
    while pending:
        if (name := pending.pop()) not in seen:
            seen.add(name)
            if name not in bucketed:
                value = definitions[name].value
                nodes = [] if value is None or value.node.varies else core.ancestors([value])
                pending += symbols_of(tuple(definitions[name].limits)).union(*map(symbols_in, nodes))
    return {name for name in seen if name in bucketed}


class _Levels:
    """Assigns each node to the first stage after those that compute the bucketed symbols that it needs."""

    def __init__(
        self, graph: Graph, nodes: Sequence[Node], definitions: Definitions, bucketed: Collection[str]
    ) -> None:
        self._inputs, self._definitions, self._bucketed = graph.inputs, definitions, bucketed
        self.stage: dict[Node, int] = {}
        self._found: dict[str, int] = {}
        self._inner: set[Node] = set()  # the nodes that lie in a loop's body
        for node in nodes:
            self._place(node)

    def _place(self, node: Node) -> int:
        if node not in self.stage:
            if isinstance(node.op, core.Parameter) and node.outputs[0] not in self._inputs:
                self._inner.add(node)
            after = [*(self._place(x.node) for x in node.inputs), *map(self._usable_in, symbols_in(node))]
            self.stage[node] = max(after, default=0)
            if any(x.node in self._inner for x in node.inputs):
                self._inner.add(node)
        return self.stage[node]

    def _usable_in(self, name: str) -> int:
        return max(self.found_in(name) + (name in self._bucketed), 0)

    def found_in(self, name: str) -> int:
        """The stage that computes a symbol, or -1 if it is a size of an input."""
        if name not in self._definitions:
            return -1
        if name not in self._found:
            definition = self._definitions[name]
            values = _values_of([name], self._definitions, ())
            nodes = core.ancestors(values, among=lambda node: node not in self.stage)
            placed = [*map(self._place, nodes), *(self.stage[x.node] for x in values)]
            limits = () if name in self._bucketed else symbols_of(tuple(definition.limits))
            self._found[name] = max([0, *placed, *map(self._usable_in, limits)])
        return self._found[name]

    def is_known(self, name: str, level: int) -> bool:
        """True if the host has the symbol's value before stage `level` runs.

        A symbol that is defined inside a loop or a branch never reaches the host.
        """
        is_outer = name not in self._definitions or self._definitions[name].fits is not None
        return is_outer and self.found_in(name) < level

    def finished_before(self, level: int) -> set[Value]:
        """The tensors that stage `level` may take from the graph's inputs and from earlier stages.

        Broadcasts are left out, since they are cheaper to repeat.
        """
        done = (
            node
            for node, stage in self.stage.items()
            if stage < level and node.varies and node not in self._inner
        )
        return {
            *self._inputs,
            *(y for node in done if not isinstance(node.op, core.Broadcast) for y in node.outputs),
        }

    def needs(self, node: Node, known: Collection[str]) -> list[Value]:
        return [*node.inputs, *_values_of(symbols_in(node), self._definitions, known)]
