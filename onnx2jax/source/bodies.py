"""How the ops with a body are spelled: each body becomes a function."""

from collections.abc import Sequence
from typing import NamedTuple

from onnx2jax import core
from onnx2jax.core import Graph, Node, Value
from onnx2jax.source.printing import Step
from onnx2jax.source.speller import Speller, Terms, spell
from onnx2jax.source.terms import Level, Text, is_literal, is_number, term

_NAMES = {
    core.Attention: "attention", core.Dequantized: "dequantize", core.Gelu: "gelu",
    core.LayerNorm: "normalize", core.RmsNorm: "normalize",
}  # fmt: skip


class _Body(NamedTuple):
    steps: list[Step]
    results: list[Value]
    outer: list[Value]  # the terms that it reads, apart from its own parameters


def _body(s: Speller, graph: Graph, inputs: Sequence[Value], own: Sequence[Value]) -> _Body:
    """Spells a graph on these terms. What does not depend on those in `own` stays outside."""
    return _depending(Speller(s.script, graph, inputs).outputs(), own)


def _depending(results: list[Value], own: Sequence[Value]) -> _Body:
    inside, start = dict[Node, None](), min((x.node.serial for x in own), default=None)
    for node in core.ancestors(results, among=lambda node: start is not None and node.serial > start):
        if any(x in own or x.node in inside for x in node.inputs):
            inside[node] = None
    read = dict.fromkeys((*(x for node in inside for x in node.inputs), *results))
    outer = [x for x in read if x.node not in inside and x not in own and not is_literal(x)]
    return _Body(list(map(Step.of, inside)), results, outer)


def _parameters(s: Speller, operands: Sequence[Value]) -> tuple[list[Value], dict[Value, Value]]:
    """A parameter in place of each operand that is an array, and the term to pass for each parameter."""
    terms = list(map(s.loose, operands))
    new = {x: core.parameter(x.type) for x in terms if not is_number(x)}
    return [new.get(x, x) for x in terms], {parameter: x for x, parameter in new.items()}


def _places(start: int, count: int) -> str:
    return ", ".join(f"{{{i}}}" for i in range(start, start + count))


def _tuple(start: int, count: int) -> str:
    return f"({_places(start, count)}{',' * (count == 1)})"


def _bound(name: str, count: int) -> str:
    return f"partial({name}, {_places(0, count)})" if count else name


def _results(y: Value, template: str, operands: Sequence[Value], pattern: str) -> Terms:
    types = tuple(x.type for x in y.node.outputs)
    return core.apply_many(Text(template, Level.ATOM, types, pattern=pattern), *operands)


@spell.register
def _composite(op: core.Composite, s: Speller, y: Value, *operands: Value) -> Terms:
    inputs, given = _parameters(s, operands)
    if isinstance(op.meaning, core.Attention):
        for x, name in zip(inputs, ("query", "key", "value", *["mask"] * len(inputs)), strict=False):
            s.script.functions.hints.update({x: name, given[x]: name} if x in given else {})
    steps, results, outer = _body(s, op.body, inputs, list(given))
    name, _ = s.script.functions.define(_NAMES[type(op.meaning)], [*given, *outer], steps, results)
    return term(f"{name}({_places(0, len(given) + len(outer))})", *given.values(), *outer, type_=y.type)


@spell.register
def _cond(op: core.Cond, s: Speller, y: Value, predicate: Value, *operands: Value) -> Terms:
    inputs, given = _parameters(s, operands)
    sides, arguments = [], [s.loose(predicate)]
    for name, graph in (("if_true", op.if_true), ("if_false", op.if_false)):
        steps, results, outer = _body(s, graph, inputs, list(given))
        read = {*results, *(x for step in steps for x in step.inputs)}
        used = [*filter(read.__contains__, given), *outer]
        function, _ = s.script.functions.define(name, used, steps, results)
        sides.append(f"lambda: {function}({_places(len(arguments), len(used))})")
        arguments += [given.get(x, x) for x in used]
    return _results(y, f"lax.cond({{0}}, {', '.join(sides)})", arguments, _places(0, len(y.node.outputs)))


def _loop_body(s: Speller, graph: Graph, count: int, operands: Sequence[Value]) -> tuple[list[Value], _Body]:
    own = [core.parameter(x.type) for x in graph.inputs[:count]]
    return own, _body(s, graph, [*own, *map(s.loose, operands[count:])], own)


@spell.register
def _while(op: core.While, s: Speller, y: Value, *operands: Value) -> Terms:
    count = len(op.body.outputs)
    own, (steps, results, outer) = _loop_body(s, op.body, count, operands)
    name, _ = s.script.functions.define("step", [*outer, ("state", own)], steps, [("", results)])
    template = (
        f"lax.while_loop(lambda state: state[0], {_bound(name, len(outer))}, {_tuple(len(outer), count)})"
    )
    return _results(y, template, [*outer, *map(s.full, operands[:count])], _tuple(0, count))


@spell.register
def _scan(op: core.Scan, s: Speller, y: Value, *operands: Value) -> Terms:
    carries, count = op.carries, op.carries + op.scanned
    own, (steps, results, outer) = _loop_body(s, op.body, count, operands)
    signature: list[Value | tuple[str, Sequence[Value]]] = [
        *outer,
        ("state", own[:carries]),
        ("slices", own[carries:]),
    ]
    name, _ = s.script.functions.define(
        "step", signature, steps, [("", results[:carries]), ("", results[carries:])]
    )
    arguments = [*outer, *map(s.full, operands[:count])]
    options = ("" if op.scanned else f", {s.size(op.length, arguments)}") + ", reverse=True" * op.reverse
    given = f"{_tuple(len(outer), carries)}, {_tuple(len(outer) + carries, op.scanned)}"
    pattern = f"{_tuple(0, carries)}, {_tuple(carries, len(results) - carries)}".replace("()", "_")
    return _results(y, f"lax.scan({_bound(name, len(outer))}, {given}{options})", arguments, pattern)


@spell.register
def _grad(op: core.Grad, s: Speller, y: Value, *operands: Value) -> Terms:
    own = [core.parameter(x.type) for x in op.body.inputs[: op.count]]
    (result,) = Speller(s.script, op.body, [*own, *map(s.loose, operands[op.count :])]).outputs()
    steps, results, outer = _depending([term("{0:9}.sum()", result)], own)
    name, _ = s.script.functions.define("total", [*outer, ("point", own)], steps, results)
    template = f"jax.grad({_bound(name, len(outer))})({_tuple(len(outer), op.count)})"
    return _results(y, template, [*outer, *map(s.full, operands[: op.count])], _tuple(0, op.count))


def on_sizes(s: Speller, x: Value) -> Value:
    """The term of a Python number for a scalar that sizes alone decide."""
    if x.data is not None:
        return Speller(s.script, Graph((), (x,)), []).loose(x)
    (result,) = Speller(s.script, Graph((), (x,)), [], has_params=False).outputs()
    nodes = core.ancestors([result], among=lambda node: not is_number(node.outputs[0]))
    sizes = list(
        dict.fromkeys(z for node in nodes for z in node.inputs if is_number(z) and not is_literal(z))
    )
    name, _ = s.script.functions.define("of_sizes", sizes, list(map(Step.of, nodes)), [result])
    return term(f"static({', '.join(filter(None, [name, _places(0, len(sizes))]))})", *sizes, is_number=True)
