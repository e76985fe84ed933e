"""Arranges a model's terms: a function for each distinct layer, a loop for each stack, and the params."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import TypeAlias

from onnx2jax import core
from onnx2jax.core import Graph, Node, Value
from onnx2jax.layers.blocks import between_narrow_places
from onnx2jax.layers.stacks import Column, Finder, Layer, Stack
from onnx2jax.reader.exporters import ModulePath, common_path
from onnx2jax.source.names import identifier, short_keys
from onnx2jax.source.printing import Functions, Loop, Step
from onnx2jax.source.terms import NUMBER, Code, Leaf, Level, Text, is_literal

Tree: TypeAlias = "Value | Mapping[str, Tree] | Sequence[Tree]"
_LEAST_REPEATED = 6  # terms; fewer are clearer as they are than in a loop


def _weighs(node: Node) -> bool:
    return any(isinstance(x.op, Leaf) for x in node.inputs)


def _token(node: Node) -> Hashable:
    return node.op, *(isinstance(x.op, Leaf) for x in node.inputs)


def _path(leaves: Sequence[Value]) -> ModulePath:
    return common_path(x.op.path for x in leaves if isinstance(x.op, Leaf) and x.op.path)


def _content(x: Value) -> Tree:
    return x.op.content if isinstance(x.op, Leaf) else x


def _keys(leaves: Sequence[Value]) -> list[str]:
    ops = [x.op if isinstance(x.op, Leaf) else Leaf(x, (), "number") for x in leaves]
    return short_keys([op.path for op in ops], [op.kind for op in ops])


def _function_name(path: ModulePath, default: str) -> str:
    word = identifier(next((x for x in reversed(path) if not x.isdecimal()), ""), default)
    return word.removesuffix("s") if len(word) > 2 else default


def _text(template: str, inputs: Sequence[Value], outputs: Sequence[Value], pattern: str = "") -> Step:
    return Step(Text(template, Level.ATOM, (), pattern=pattern), inputs, outputs)


class Layout:
    """The `steps` of `apply`, and the tree of `params` that they read by the `codes`.

    `members` has, for each value that is an item of a Python list, that list and the item's index.
    """

    def __init__(
        self, graph: Graph, functions: Functions, members: Mapping[Value, tuple[Value, int]]
    ) -> None:
        self._graph, self._functions, self.members = graph, functions, dict(members)
        self.lengths = Counter(whole for whole, _ in members.values())
        self._entries: dict[Value, tuple[ModulePath, str, Tree]] = {}
        self.steps = [_text(f"{{0}}[{i}]", [whole], [x]) for x, (whole, i) in members.items()]
        terms = [node for node in graph.nodes if isinstance(node.op, Text)]
        stacks = Finder(graph, terms, _token, _weighs, _LEAST_REPEATED).stacks()
        pieces = {x: between_narrow_places(graph, x.nodes) for x in stacks if not x.layers[1:]}
        forms = Counter(tuple(map(_token, piece)) for own in pieces.values() for piece in own)
        for stack in stacks:
            if stack not in pieces:
                self._add_loop(stack)
            for piece in pieces.get(stack, ()):
                has_twin = forms[tuple(map(_token, piece))] > 1 and len(piece) >= _LEAST_REPEATED
                is_part = sum(map(_weighs, piece)) > 1 and _LEAST_REPEATED <= len(piece) < len(terms) / 2
                if (has_twin or is_part) and any(map(_weighs, piece)):
                    self._add_call(piece)
                else:
                    self.steps += map(Step.of, piece)
        for x in (*(x for step in self.steps for x in step.inputs), *graph.outputs):
            if isinstance(x.op, Leaf):
                self._entries[x] = x.op.path, x.op.kind, x.op.content
        paths, kinds, contents = zip(*self._entries.values(), strict=True) if self._entries else ((), (), ())
        keys = short_keys(paths, kinds)
        self.params: dict[str, Tree] = dict(zip(keys, contents, strict=True))
        self.codes = {x: Code(f'params["{key}"]') for x, key in zip(self._entries, keys, strict=True)}

    def _entry(self, path: ModulePath, kind: str, content: Tree) -> Value:
        self._entries[place := core.parameter(NUMBER)] = path, kind, content
        return place

    def _is_private(self, x: Value, layer: Layer) -> bool:
        return isinstance(x.op, Leaf) and set(layer).issuperset(self._graph.users[x])

    def _add_call(self, piece: Layer) -> None:
        inside = set(piece)
        read = dict.fromkeys(
            x for node in piece for x in node.inputs if x.node not in inside and not is_literal(x)
        )
        leaves = [x for x in read if self._is_private(x, piece)]
        others = sorted((x for x in read if x not in leaves), key=lambda x: x in self._functions.hints)
        made = (y for node in piece for y in node.outputs)
        results = [y for y in made if not inside.issuperset(self._graph.users.get(y, ()))]
        path, wanted = _path(leaves), dict(zip(leaves, _keys(leaves), strict=True))
        name, keys = self._functions.define(
            _function_name(path, "block"), others, list(map(Step.of, piece)), results, wanted
        )
        own = (
            [self._entry(path, "block", dict(zip(keys, map(_content, leaves), strict=True)))]
            if leaves
            else []
        )
        places = [f"{{{i}}}" for i in range(max(len(own) + len(others), len(results)))]
        call = f"{name}({', '.join(places[: len(own) + len(others)])})"
        self.steps.append(_text(call, [*own, *others], results, ", ".join(places[: len(results)])))

    def _add_loop(self, stack: Stack) -> None:
        (carried, shared, own), results, hints = (
            stack.operands,
            stack.results(self._graph),
            self._functions.hints,
        )
        shared = [x for x in shared if not is_literal(x)]
        stored = [x for x in own if all(map(is_literal, x)) or all(map(self._is_private, x, stack.layers))]
        passed = [x for x in own if x not in stored]
        places = {column: core.parameter(column[0].type) for column in (*carried, *own)}
        hints |= {places[x]: self._item_name(x[0]) for x in passed}
        steps = [
            Step.of(node)._replace(inputs=[places.get(x, x[0]) for x in stack.reads(i)])
            for i, node in enumerate(stack.layers[0])
        ]
        lists = [core.parameter(NUMBER) for _ in results]
        for whole, (y, *_) in zip(lists, results, strict=True):
            sources = (f"next_{hints[places[x]].removeprefix('past_')}" for x in passed if x[0] in y.inputs)
            hints[y] = hints.get(y) or next(sources, "output")
            hints[whole] = f"{hints[y]}s"
        signature = [*map(places.__getitem__, carried), *shared, *map(places.__getitem__, passed)]
        path = _path([x for column in stored for x in column])
        wanted = dict(zip(map(places.__getitem__, stored), _keys([x[0] for x in stored]), strict=True))
        ends = [column[0] for column in (*carried.values(), *results)]
        name, keys = self._functions.define(_function_name(path, "layer"), signature, steps, ends, wanted)
        layers = [dict(zip(keys, map(_content, row), strict=True)) for row in zip(*stored, strict=True)]
        entry = [self._entry(path, "layers", layers)] if stored else []
        states = [core.parameter(x[0].type) for x in carried]
        self.steps += [_text("{0}", x[:1], [state], "{0}") for x, state in zip(carried, states, strict=True)]
        sequences = [*entry, *map(self._sequence, passed)]
        items = [*["p"] * len(entry), *(hints[places[x]] for x in passed)]
        loop = Loop(name, len(stack.layers), len(carried), len(shared), items)
        lasts = [column[-1] for column in carried.values()]
        self.steps.append(Step(loop, [*states, *shared, *sequences], [*lasts, *lists]))
        for whole, column in zip(lists, results, strict=True):
            self.lengths[whole] = len(column)
            for i, y in enumerate(column):
                if y not in lasts:
                    self.members[y] = whole, i
                    self.steps.append(_text(f"{{0}}[{i}]", [whole], [y]))

    def _item_name(self, x: Value) -> str:
        """A name for the items of a sequence that starts with `x`, with no number of a layer in it."""
        words = self._functions.hints.get(x, "item").split("_")
        return "_".join(word for word in words if not word.isdecimal())

    def _sequence(self, column: Column) -> Value:
        """The term of a list of these values: a slice of a list that has them, if there is one."""
        result, (whole, first) = core.parameter(NUMBER), self.members.get(column[0], (None, 0))
        step = self.members.get(column[1], (None, first))[1] - first
        indices = [first + i * step for i in range(len(column))]
        if whole is None or not step or list(map(self.members.get, column)) != [(whole, i) for i in indices]:
            self.steps.append(
                _text(f"[{', '.join(f'{{{i}}}' for i in range(len(column)))}]", column, [result])
            )
            return result
        end = indices[-1] + step
        stop = end if 0 <= end < self.lengths[whole] else ""
        self.steps.append(_text(f"{{0}}[{first}:{stop}{f':{step}' * (step != 1)}]", [whole], [result]))
        return result
