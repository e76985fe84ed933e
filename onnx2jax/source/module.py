"""Puts a model's module together: its imports, helpers, functions and `apply`."""

import ast
import inspect
import re
import textwrap
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from onnx2jax import core
from onnx2jax.core import Dim, Graph, UnsupportedError, Value, dtypes
from onnx2jax.reader.exporters import is_generated
from onnx2jax.runtime.keys import KEY, SEEDED_KEY
from onnx2jax.runtime.program import Program
from onnx2jax.source import helpers
from onnx2jax.source.bodies import on_sizes
from onnx2jax.source.graph import SourceGraph, source_graph
from onnx2jax.source.idioms import IDIOMS
from onnx2jax.source.layout import Layout, Tree
from onnx2jax.source.names import identifier
from onnx2jax.source.printing import WIDTH, Functions, Printer, Step, wrapped
from onnx2jax.source.speller import Script, Speller
from onnx2jax.source.terms import NUMBER, Code, Level, Text, infix, term
from onnx2jax.surgery.tree import places_of

_MAX_NAMED = 6  # inputs; beyond that, those at the end that are alike become *cache
_IMPORTS = (
    {
        "partial": "from functools import partial",
        "reduce": "from functools import reduce",
        "Path": "from pathlib import Path",
    },
    {
        "jax": "import jax",
        "jnp": "import jax.numpy as jnp",
        "np": "import numpy as np",
        "lax": "from jax import lax",
    },
)


class Module(NamedTuple):
    text: str
    params: Mapping[str, Tree]  # of expressions of the model's weights
    is_wide: bool


def module_of(program: Program, sizes: Mapping[str, int]) -> Module:
    source, functions = source_graph(program, sizes), Functions()
    inputs = _Inputs(source, functions)
    paths = {
        name: path for name, path in places_of(program)[0].items() if not is_generated(".".join(path[-1:]))
    }
    script = Script(functions, paths, source.is_wide, IDIOMS, inputs.symbol)
    inputs.speller = Speller(script, Graph((), ()), [])
    outputs = _marked(Speller(script, source.graph, inputs.terms).outputs(), source.claims)
    for declared, y in zip(program.graph.outputs, outputs, strict=False):
        if (
            isinstance(y.op, Text)
            and not re.search(r"\d$", declared.name)
            and source.structure.num_nodes == len(outputs) + 1
        ):
            functions.hints[y] = re.sub(r"_\d+(?=_)", "", identifier(declared.name, "output"))
    checks = inputs.assertions()
    graph = Graph(tuple(inputs.parameters), (*(x for check in checks for x in check.inputs), *outputs))
    layout = Layout(graph, functions, inputs.members)
    printer = Printer(functions, layout.codes)
    signature = inputs.signature(printer)
    result = _result(source, layout, outputs)
    lines = printer.body([*inputs.conversions(), *_in_order(layout.steps, checks), result])
    if source.is_wide:
        lines = ["    with jax.enable_x64(True):", *(f"    {line}" for line in lines)]
    apply = [
        *wrapped(f"def apply({signature}):", ""),
        *inputs.docstring(source.graph.outputs[: len(outputs)]),
        *lines,
    ]
    return Module(_assembled(functions, apply, source.is_wide), layout.params, source.is_wide)


def _in_order(steps: Sequence[Step], checks: Sequence[Step]) -> list[Step]:
    """The steps, with the checks right after the last one that they need."""
    needed = {x for check in checks for x in check.inputs}
    place = max((i + 1 for i, step in enumerate(steps) if not needed.isdisjoint(step.outputs)), default=0)
    return [*steps[:place], *checks, *steps[place:]]


def _marked(terms: list[Value], claims: int) -> list[Value]:
    """The outputs, which are NaN where a length that had to be assumed is wrong, as under a trace."""
    outputs = terms[: len(terms) - claims]
    for claim in terms[len(outputs) :]:
        if not all(y.dtype in dtypes.STANDARD_FLOATS for y in outputs):
            raise UnsupportedError(
                f'the model has no plain JAX form: a length in node "{claim.node.origin}" depends on data. '
                "End it earlier, or leave out all but its float outputs, with load(..., outputs=[...])"
            )
        outputs = [term("jnp.where({0}, {1}, jnp.nan)", claim, y, type_=y.type) for y in outputs]
    return outputs


class _Inputs:
    """The parameters of `apply`, and the sizes that are read from them."""

    speller: Speller

    def __init__(self, source: SourceGraph, functions: Functions) -> None:
        self._source, self._functions = source, functions
        self._symbols: dict[str, Value] = {}
        self._key, self._cache = core.parameter(core.KEY), core.parameter(NUMBER)
        self.terms: list[Value] = []
        self._arrays: list[Value] = []
        for slot, x in zip(source.slots, source.graph.inputs, strict=True):
            if isinstance(slot, tuple):
                self._arrays.append(array := core.parameter(x.type))
                functions.hints[array] = identifier(slot[0], "input")
            template = "jax.random.key(0) if {0} is None else {0}" if slot == SEEDED_KEY else "{0}"
            self.terms.append(
                array
                if isinstance(slot, tuple)
                else term(template, self._key, type_=x.type, level=Level.CONDITIONAL, hint="seeded")
            )
        self.parameters = [self._key, *self._arrays]
        kinds = [(x.dtype, x.rank) for x in self._arrays]
        start = next((i for i in range(len(kinds)) if set(kinds[i:]) == {kinds[-1]}), 0)
        self._named = (
            self._arrays[:start] if len(kinds) > _MAX_NAMED and len(kinds) - start > 3 else self._arrays
        )
        self._given = [core.parameter(x.type) for x in self._named]
        self.members = {x: (self._cache, i) for i, x in enumerate(self._arrays[len(self._named) :])}

    def _places(self, name: str) -> list[tuple[Value, int]]:
        return [
            (x, i)
            for x in self._arrays
            for i, n in enumerate(x.shape)
            if isinstance(n, Dim) and str(n) == name
        ]

    def symbol(self, name: str) -> Value:
        """The term of a symbolic size."""
        if name not in self._symbols:
            if places := self._places(name):
                size = term(
                    f"{{0}}.shape[{places[0][1]}]",
                    places[0][0],
                    is_number=True,
                    hint=identifier(name, "size"),
                )
            elif (value := (definition := self._source.definitions[name]).value) is None:
                size = self.speller.size_term(definition.limits[0])
            else:
                size = on_sizes(self.speller, value)
            self._symbols[name] = size
        return self._symbols[name]

    def assertions(self) -> list[Step]:
        """Checks that the inputs' sizes are among those which the source was written for."""
        zero, source = core.constant(0), self._source
        claims = [infix(">=", self.speller.size_term(x), zero) for x in source.margins]
        claims += [on_sizes(self.speller, x) for x in source.choices]
        checks = [Step(Text("assert {0}", Level.ATOM, ()), [x], ()) for x in claims]
        for name in list(self._symbols):
            if len(places := [(x, i) for x, i in self._places(name) if x in self._named]) > 1:
                sizes = " == ".join(f"{{{n}}}.shape[{i}]" for n, (_, i) in enumerate(places))
                checks.append(Step(Text(f"assert {sizes}", Level.ATOM, ()), [x for x, _ in places], ()))
        return checks

    def signature(self, printer: Printer) -> str:
        names = ["params"]
        for given, x in zip(self._given, self._named, strict=True):
            names.append(printer.name(given, self._functions.hints[x]))
            self._functions.hints[x] = names[-1]
        if self.members:
            names.append(f"*{printer.name(self._cache, 'cache')}")
        if {KEY, SEEDED_KEY} & set(self._source.slots):
            default = "" if KEY in self._source.slots else "=None"
            names += [*["*"] * (not self.members), printer.name(self._key, "key") + default]
        return ", ".join(names)

    def conversions(self) -> list[Step]:
        """Makes JAX arrays of the inputs, since NumPy's own operators follow other rules."""
        places = ", ".join(f"{{{i}}}" for i in range(len(self._named)))
        template = f"map(jnp.asarray, ({places}))" if self._named[1:] else "jnp.asarray({0})"
        return (
            [Step(Text(template, Level.ATOM, (), pattern=places), self._given, self._named)]
            if self._named
            else []
        )

    def docstring(self, outputs: Sequence[Value]) -> list[str]:
        def described(x: Value) -> str:
            sizes = (
                n if isinstance(n, int) else identifier(str(n), "size") if self._places(str(n)) else "?"
                for n in x.shape
            )
            return f"{'int' if dtypes.is_integer(x.dtype) else x.dtype.name}[{', '.join(map(str, sizes))}]"

        given = [f"{self._functions.hints[x]}: {described(x)}" for x in self._named]
        given += (
            [f"cache: {len(self.members)} arrays, as {described(self._arrays[-1])}"] if self.members else []
        )
        made = [*map(described, outputs[:4]), *[f"{len(outputs) - 4} more"] * (len(outputs) > 4)]
        text = f"Maps {', '.join(given) or 'no input'} to {', '.join(made)}."
        return textwrap.wrap(f'"""{text}"""', WIDTH, initial_indent="    ", subsequent_indent="    ")


def _result(source: SourceGraph, layout: Layout, outputs: Sequence[Value]) -> Step:
    """The return statement. Lists that a loop has filled are unpacked in it."""
    tree = source.structure.unflatten([Code(f"{{{i}}}") for i in range(len(outputs))])
    if not all(isinstance(x, Code) for x in tree):
        items = (f"[{', '.join(map(format, x))}]" if isinstance(x, list) else format(x) for x in tree)
        return Step(Text(f"return {', '.join(items)}", Level.ATOM, ()), outputs, ())
    parts, operands, rest = list[str](), list[Value](), list(outputs)
    while rest:
        found = list(map(layout.members.get, rest))
        width = next((i for i, x in enumerate(found) if x is None or x[1]), len(found))
        lists = [x[0] for x in found[:width] if x]
        woven = [(whole, i) for i in range(layout.lengths[lists[0]]) for whole in lists] if lists else []
        is_woven = (
            len(woven) > width
            and found[: len(woven)] == woven
            and len({*map(layout.lengths.get, lists)}) == 1
        )
        places = ", ".join(f"{{{len(operands) + i}}}" for i in range(width if is_woven else 1))
        woven_text = f"*(y for ys in zip({places}, strict=True) for y in ys)" if width > 1 else f"*{places}"
        parts.append(woven_text if is_woven else places)
        operands += lists if is_woven else rest[:1]
        del rest[: len(woven) if is_woven else 1]
    text = ", ".join(parts) if parts[1:] or len(outputs) == 1 else f"({parts[0]},)"
    return Step(Text(f"return {text}", Level.ATOM, ()), operands, ())


def _helper(name: str) -> list[str]:
    """A helper's source, without its annotations."""
    text = inspect.getsource(getattr(helpers, name))
    function = ast.parse(text).body[0]
    assert isinstance(function, ast.FunctionDef)
    for argument in (x for x in ast.walk(function.args) if isinstance(x, ast.arg)):
        argument.annotation = None
    body = "\n".join(text.splitlines()[function.body[0].lineno - 1 :])
    body = re.sub(r"(\w+): \w+ = (.*)\n +return \1$", r"return \2", body)
    return [
        f"def {name}({ast.unparse(function.args)}):",
        *re.sub(r"(\w): Any = ", r"\1 = ", body).splitlines(),
    ]


def _names_in(lines: Sequence[str]) -> set[str]:
    return {x.id for x in ast.walk(ast.parse("\n".join(lines))) if isinstance(x, ast.Name)}


def _assembled(functions: Functions, apply: list[str], is_wide: bool) -> str:
    """The module's text, with only the functions and the imports that it uses."""
    offered = [x.name for x in ast.parse(inspect.getsource(helpers)).body if isinstance(x, ast.FunctionDef)]
    texts, used, pending = {"apply": apply, **functions.texts}, set[str](), ["apply", "load_params"]
    for name in pending:
        if name not in used:
            used.add(name)
            texts |= {name: _helper(name)} if name in offered else {}
            pending += _names_in(texts.get(name, ()))
    if is_wide:
        head, docstring, *lines = texts["load_params"]
        wide = (line.replace("as arrays:", "as arrays, jax.enable_x64(True):") for line in lines)
        texts["load_params"] = [head, docstring, *wide]
    groups = ([line for name, line in group.items() if name in used] for group in _IMPORTS)
    imports = "\n\n".join("\n".join(group) for group in groups)
    imports = imports.replace("partial\nfrom functools import reduce", "partial, reduce")
    head = f'"""A model in plain JAX. Run it as apply(load_params(), ...)."""\n\n{imports}'
    order = (name for name in (*offered, *functions.texts, "apply") if name in used)
    return "\n\n\n".join([head, *("\n".join(texts[name]) for name in order)]) + "\n"
