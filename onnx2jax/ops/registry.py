"""The table of operators. An operator is a function, and its signature is its schema.

Inputs are positional; an omitted optional one is None. Attributes are keywords: ints, floats and
strs, tuples of them, NumPy arrays for tensors, and Subgraphs. The keyword `output_count`, if the
function has it, receives the node's number of outputs. A function may return more outputs than
the node uses, at no cost. If one would cost a read, the keyword `used_outputs` gives the positions
of those that are needed, and the others may be None. Optional attributes that several operators share
may be a TypedDict, taken as `**attributes: Unpack[...]`.

A function serves from its `since` opset until the next one registered. Attributes are checked
against the node's own schema version first, so a version that only adds some needs no adapter.

The annotations below mark inputs with a special role. All but Fixed say that the input decides a
shape, so that constants which feed it are part of the program and not weights.
"""

import importlib
import inspect
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Annotated, Protocol, TypeAlias, TypeVar, Unpack, get_args, get_origin, get_type_hints

from onnx2jax import core
from onnx2jax.core import Item, ShapeError, Size, Value

MICROSOFT = "com.microsoft"
ML = "ai.onnx.ml"
TRAINING = "ai.onnx.preview.training"

Result: TypeAlias = Item | Sequence[Item | None]
_Function = TypeVar("_Function", bound=Callable[..., Result])


@dataclass(frozen=True, eq=False)
class Role:
    """Marks an input that has a special use. `convert` turns the input into what the function receives."""

    convert: Callable[[Value], object] = lambda value: value
    decides_shape: bool = True


def _read_int(value: Value) -> int:
    numbers = core.read_ints(value)
    if len(numbers) != 1:
        raise ShapeError(f"expected one number, not {value}")
    return numbers[0]


Int: TypeAlias = Annotated[int, Role(_read_int)]
Ints: TypeAlias = Annotated[Sequence[int], Role(core.read_ints)]
Dims: TypeAlias = Annotated[Sequence[Size], Role(core.read_dims)]  # of either sign, maybe symbolic
Sizes: TypeAlias = Annotated[Sequence[Size], Role(core.read_sizes)]  # never negative, maybe symbolic
Count: TypeAlias = Annotated[int | core.Dim, Role(core.read_size)]  # one such size
Static: TypeAlias = Annotated[Value, Role()]  # the function reads it, if and when it must
Fixed: TypeAlias = Annotated[Value, Role(decides_shape=False)]  # a statistic or a scale: not trainable


class Subgraph(Protocol):
    """A graph attribute. Calling it expands the graph on these inputs, with outer names in scope."""

    def __call__(self, *inputs: Item) -> list[Item]: ...

    @property
    def input_ranks(self) -> Sequence[int | None]:
        """The rank that the file declares for each input, or None."""

    @property
    def output_dtypes(self) -> Sequence[core.dtypes.DType | None]:
        """The element type that the file declares for each output, or None."""


@dataclass(frozen=True)
class Operator:
    function: Callable[..., Result]
    since: int

    @cached_property
    def hints(self) -> dict[str, object]:
        """Each parameter's annotation, with the keys of an unpacked TypedDict in its place."""
        hints: dict[str, object] = {}
        for name, hint in get_type_hints(self.function, include_extras=True).items():
            hints |= get_type_hints(get_args(hint)[0]) if get_origin(hint) is Unpack else {name: hint}
        hints.pop("return", None)
        return hints

    @cached_property
    def signature(self) -> inspect.Signature:
        """The function's signature, with the keys of an unpacked TypedDict as optional keywords."""
        declared = inspect.signature(self.function).parameters
        keys = [name for name in self.hints if name not in declared]
        kept = [p for p in declared.values() if not (keys and p.kind == p.VAR_KEYWORD)]
        added = [inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, default=None) for key in keys]
        return inspect.Signature(kept + added)

    @cached_property
    def inputs(self) -> list[inspect.Parameter]:
        return [p for p in self.signature.parameters.values() if p.kind < p.KEYWORD_ONLY]

    @cached_property
    def keywords(self) -> dict[str, bool]:
        """For each attribute that the function names, whether it is required."""
        named = (p for p in self.signature.parameters.values() if p.kind == p.KEYWORD_ONLY)
        return {p.name: p.default is p.empty for p in named}

    @cached_property
    def _parts(self) -> dict[str, tuple[object, ...]]:
        """For each input: its annotation, the members of that if it is a union, and their Role marks."""
        members = {p.name: (self.hints[p.name], *get_args(self.hints[p.name])) for p in self.inputs}
        return {name: (*ms, *(mark for m in ms for mark in get_args(m))) for name, ms in members.items()}

    @cached_property
    def _roles(self) -> dict[str, Role]:
        marks = ((name, x) for name, parts in self._parts.items() for x in reversed(parts))
        return {name: x for name, x in marks if isinstance(x, Role)}

    def input(self, index: int) -> inspect.Parameter | None:
        if index < len(self.inputs):
            return self.inputs[index]
        return next((p for p in self.inputs if p.kind == p.VAR_POSITIONAL), None)

    def role(self, index: int) -> Role | None:
        parameter = self.input(index)
        return self._roles.get(parameter.name) if parameter else None

    def accepts(self, index: int, item: Item | None) -> bool:
        """Whether input `index` may be a value of this kind. An input with a role must be a tensor."""
        parameter = self.input(index)
        if parameter is None:
            return item is None
        return type(item) in self._parts[parameter.name] or (
            isinstance(item, Value) and bool(self.role(index))
        )


OPERATORS: dict[tuple[str, str], list[Operator]] = {}  # those that have been imported
_COMPLETE: set[tuple[str, str]] = set()  # those of which all versions are there
_COMMON = ("elementwise", "tensors", "products", "reductions", "windows", "quantization", "attention")


def operator(name: str, *, since: int = 1, domain: str = "") -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        versions = OPERATORS.setdefault((domain, name), [])
        assert all(known.since != since for known in versions), f"{name} {since} is registered twice"
        versions.append(Operator(function, since))
        versions.sort(key=lambda known: known.since)
        return function

    return register


@cache
def _files() -> list[str]:
    """The names of the modules of operators, with the subjects that most models need first."""
    root = Path(__file__).parent
    folders = sorted(x.name for x in pkgutil.iter_modules([str(root)]) if x.ispkg)
    return [
        ".".join(filter(None, (__package__, folder, file.name)))
        for folder in dict.fromkeys((*_COMMON, *folders, ""))
        for file in pkgutil.iter_modules([str(root / folder)])
        if not file.ispkg
    ]


def all_operators() -> dict[tuple[str, str], list[Operator]]:
    for name in _files():
        importlib.import_module(name)
    return OPERATORS


def find_operator(domain: str, name: str, opset: int) -> Operator | None:
    """The version of an operator for an opset. All its versions are in one file."""
    if (domain, name) not in _COMPLETE:
        for module in _files():
            importlib.import_module(module)
            if versions := OPERATORS.get((domain, name)):
                importlib.import_module(versions[0].function.__module__)  # another thread may be inside it
                _COMPLETE.add((domain, name))
                break
    for version in reversed(OPERATORS.get((domain, name), ())):
        if version.since <= opset:
            return version
    return None
