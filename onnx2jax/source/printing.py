"""Writes terms as functions: it decides what gets a variable, and what that is called."""

import re
import textwrap
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from onnx2jax import core
from onnx2jax.core import Node, Value
from onnx2jax.source import helpers
from onnx2jax.source.names import RESERVED, unused
from onnx2jax.source.terms import Code, Level, Text, is_literal, literal

WIDTH = 110
_MAX_INLINED = 88  # characters of an expression that takes in its operands
_MAX_OPERAND = 64  # and of one such operand
_PLAIN_NAMES = ("x", "h", "y", "z", "u", "v", "w")
Group: TypeAlias = Value | tuple[str, Sequence[Value]]  # one value, or a tuple of them with its name


@dataclass(frozen=True)
class Loop:
    """A loop that calls a function on each layer. Its operands are the states, shared values and sequences.

    Its results are the last states, and then a list for each other result of the function.
    """

    function: str
    count: int
    states: int
    shared: int
    items: Sequence[str]  # a name for each sequence's items; "p" for the first, if that has the params


class Step(NamedTuple):
    op: Text | Loop
    inputs: Sequence[Value]
    outputs: Sequence[Value]

    @staticmethod
    def of(node: Node) -> "Step":
        assert isinstance(node.op, Text)
        return Step(node.op, node.inputs, node.outputs)


def _flat(groups: Iterable[Group]) -> list[Value]:
    return [x for group in groups for x in ((group,) if isinstance(group, Value) else group[1])]


def _own_hint(x: Value) -> str:
    """The name that a term suggests for itself, or that the term which it only indexes does."""
    while isinstance(x.op, Text) and not x.op.hint and x.op.template.startswith("{0:9}["):
        x = x.inputs[0]
    return x.op.hint if isinstance(x.op, Text) else ""


def wrapped(line: str, indent: str = "    ") -> list[str]:
    """A statement, broken inside parentheses where it is too long. None holds a string with a space."""
    if len(indent + line) <= WIDTH:
        return [indent + line]
    head, value = re.fullmatch(r"(return |assert |[^=]* = |def \w+\(|for .* in )?(.*)", line).groups("")  # type: ignore[union-attr]
    if head.startswith("def"):
        head, value, tail = head, value.removesuffix("):"), "):"
    else:
        head, value, tail = f"{head}(", value.removesuffix(":"), "):" if head.startswith("for") else ")"
    if len(indent + head) > WIDTH:
        targets = _filled(head.removesuffix(" = ("), indent)
        return [f"{indent}(", *targets, f"{indent}) = (", *_filled(value, indent), indent + tail]
    return [indent + head, *_filled(value, indent), indent + tail]


def _filled(text: str, indent: str) -> list[str]:
    inner = f"{indent}    "
    options = {"break_long_words": False, "break_on_hyphens": False}
    return [inner + line for line in textwrap.wrap(text, WIDTH - len(inner), **options)]  # type: ignore[arg-type]


@dataclass
class Functions:
    """The functions of a module. Two that do the same are one."""

    hints: dict[Value, str] = field(default_factory=dict)  # names for values
    texts: dict[str, list[str]] = field(default_factory=dict)
    _known: dict[Hashable, tuple[str, Sequence[str]]] = field(default_factory=dict)

    @property
    def reserved(self) -> set[str]:
        return {*RESERVED, *vars(helpers), "apply", "partial", *self.texts}

    def define(
        self,
        name: str,
        signature: Sequence[Group],
        steps: Sequence[Step],
        results: Sequence[Group],
        keys: Mapping[Value, str] | None = None,
    ) -> tuple[str, Sequence[str]]:
        """Adds a function, and gives its name. With `keys`, it first takes a dict that holds those values.

        An equal function may be there already, so it also gives the keys that the dict must have.
        """
        keys = keys or {}
        values = (*keys, *_flat(signature), *(y for step in steps for y in step.outputs))
        numbers: dict[Value, Hashable] = {x: i for i, x in enumerate(values)}

        def form(parts: Iterable[Group]) -> Hashable:
            return tuple(numbers.get(x, x.op) if isinstance(x, Value) else form(x[1]) for x in parts)

        key = len(keys), form(signature), tuple((x.op, form(x.inputs)) for x in steps), form(results)
        if key not in self._known:
            name = unused(name, self.reserved)
            self.texts[name] = []
            printer = Printer(self, {x: Code(f'p["{own}"]') for x, own in keys.items()})
            parameters = [*["p"] * bool(keys), *map(printer.parameter, signature)]
            lines = printer.body([*steps, printer.returning(results)])
            self.texts[name] = [*wrapped(f"def {name}({', '.join(parameters)}):", ""), *lines]
            self._known[key] = name, list(keys.values())
        return self._known[key]


class Printer:
    """Writes the body of one function. `codes` has the expression of each value that needs no step."""

    def __init__(self, functions: Functions, codes: Mapping[Value, Code]) -> None:
        self._hints, self._reserved, self.codes = functions.hints, functions.reserved, dict(codes)
        self._holders: dict[str, Value | None] = {}  # the variables in use
        self._inlined: dict[Value, Step] = {}
        self._lines: list[str] = []

    def parameter(self, group: Group) -> str:
        """Names a parameter. A tuple is unpacked at once."""
        if isinstance(group, Value):
            return self.name(group)
        self._holders[name := unused(group[0], self._holders)] = None
        if names := list(map(self.name, group[1])):
            self._lines += wrapped(f"{', '.join(names) if names[1:] else self._tuple(names)} = {name}")
        return name

    def name(self, x: Value, hint: str = "") -> str:
        """Gives a value a variable that is free."""
        hint = self._hints.get(x) or _own_hint(x) or hint
        hint = hint or next((name for name in _PLAIN_NAMES if name not in self._holders), "t")
        self._holders[name := unused(hint, self._holders, self._reserved)] = x
        self.codes[x] = Code(name)
        return name

    def code(self, x: Value) -> Code:
        if x in self.codes:
            return self.codes[x]
        if is_literal(x):
            text = literal(x.data, x.dtype)
            return Code(text, Level.UNARY if text.startswith("-") else Level.ATOM)
        return self._expression(self._inlined[x]) if x in self._inlined else Code("value")

    def _expression(self, step: Step) -> Code:
        assert isinstance(step.op, Text)
        return Code(step.op.template.format(*map(self.code, step.inputs)), step.op.level)

    @staticmethod
    def _tuple(items: Sequence[str]) -> str:
        return f"({', '.join(items)}{',' * (len(items) == 1)})"

    def returning(self, results: Sequence[Group]) -> Step:
        items = ("{}" if isinstance(x, Value) else self._tuple(["{}"] * len(x[1])) for x in results)
        listed = ", ".join(items).format(*(f"{{{i}}}" for i in range(len(_flat(results)))))
        return Step(Text(f"return {listed}", Level.ATOM, ()), _flat(results), ())

    def body(self, steps: Sequence[Step]) -> list[str]:
        """The lines of these steps, of which the last returns."""
        statements = self._statements(steps)
        reads = [self._variables(step) for step in statements]
        last = {x: i for i, own in enumerate(reads) for x in own}
        for i, step in enumerate(statements):
            dying = {x for x in reads[i] if last[x] == i}
            if isinstance(step.op, Loop):
                self._loop(step.op, step, dying)
            else:
                self._assignment(step.op, step, dying, last)
        return self._lines

    def _statements(self, steps: Sequence[Step]) -> list[Step]:
        """The steps that are needed and not inlined. One with no result, such as an assertion, is needed."""
        uses, needed = Counter[Value](), list[Step]()
        for step in reversed(steps):
            if not step.outputs or any(uses[y] for y in step.outputs):
                needed.append(step)
                if isinstance(op := step.op, Text):
                    uses.update(step.inputs[int(i)] for i in re.findall(r"\{(\d+)", op.template))
                else:
                    uses.update([*step.inputs, *step.inputs[: op.states + op.shared]])
        candidates: dict[Value, Step] = {}
        for step in reversed(needed):
            offered = {x: candidates[x] for x in step.inputs if x in candidates}
            self._inlined |= offered
            limit = _MAX_INLINED if step.outputs else WIDTH - 8
            while offered and isinstance(step.op, Text) and len(self._expression(step).text) > limit:
                del (
                    offered[longest := max(offered, key=lambda x: len(self.code(x).text))],
                    self._inlined[longest],
                )
            is_simple = isinstance(step.op, Text) and len(step.outputs) == 1 and not step.op.pattern
            if is_simple and uses[y := step.outputs[0]] == 1:
                is_short = len(self._expression(step).text) <= _MAX_OPERAND and y not in self._hints
                candidates |= {y: step} if is_short or list(steps[-1].inputs) == [y] else {}
        return [x for x in reversed(needed) if not (x.outputs and x.outputs[0] in self._inlined)]

    def _variables(self, step: Step) -> list[Value]:
        return [
            y for x in step.inputs for y in (self._variables(self._inlined[x]) if x in self._inlined else [x])
        ]

    def _free(self, values: set[Value]) -> None:
        self._holders = {name: x for name, x in self._holders.items() if x not in values}

    def _assignment(self, op: Text, step: Step, dying: set[Value], used: Mapping[Value, int]) -> None:
        value = self._expression(step).text
        own = [self.codes[x].text for x in step.inputs if x in dying and x in self._holders.values()]
        self._free(dying)
        keys = re.findall(r'\bp(?:arams)?\["(\w+)"\]', value)
        if op.template == "{0}":
            hint = "".join(own)
        else:
            hint = (
                keys[0] if len(keys) == 1 and len(keys[0]) < 9 and self._holders.keys() >= {"x", "h"} else ""
            )
        names = [self.name(y, hint) if y in used else "_" for y in step.outputs]
        targets = op.pattern.format(*names) if op.pattern else ", ".join(names)
        if targets != value:
            self._lines += wrapped(f"{targets} = {value}" if names else value)

    def _loop(self, op: Loop, step: Step, dying: set[Value]) -> None:
        given = [self.code(x).text for x in step.inputs]
        states, shared, sequences = (
            given[: op.states],
            given[op.states :][: op.shared],
            given[op.states + op.shared :],
        )
        lists = [self.name(y) for y in step.outputs[op.states :]]
        temporaries = [
            core.parameter(x.type)
            for x in (*step.inputs[op.states + op.shared :], *step.outputs[op.states :])
        ]
        hints = [*op.items, *(re.sub(r"s(_\d+)?$", r"\1", name) for name in lists)]
        names = [
            "p" if hint == "p" else self.name(x, hint) for x, hint in zip(temporaries, hints, strict=True)
        ]
        items, made = names[: len(sequences)], names[len(sequences) :]
        own = int("p" in items)
        source = (
            f"zip({', '.join(sequences)}, strict=True)"
            if sequences[1:]
            else (*sequences, f"range({op.count})")[0]
        )
        arguments = ", ".join([*items[:own], *states, *shared, *items[own:]])
        self._lines += wrapped(f"{', '.join(lists)} = {', '.join(['[]'] * len(lists))}") if lists else []
        self._lines += wrapped(f"for {', '.join(items) or '_'} in {source}:")
        self._lines += wrapped(f"{', '.join([*states, *made])} = {op.function}({arguments})", " " * 8)
        self._lines += [f"        {name}.append({item})" for name, item in zip(lists, made, strict=True)]
        self._free({*dying, *temporaries})
        for name, y in zip(states, step.outputs, strict=False):
            self._holders[name], self.codes[y] = y, Code(name)
