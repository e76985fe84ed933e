"""The static part of a model: its graph, its options and its signature. It is a Model's tree structure."""

import difflib
import hashlib
import inspect
import itertools
import pickle
import warnings
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import Any, cast

import numpy as np

from onnx2jax import core
from onnx2jax.core import InputError, Item, TensorType, Value
from onnx2jax.core.dtypes import Array
from onnx2jax.expand import (
    Operators,
    SymbolicExpansion,
    WeightRoles,
    check_supported,
    size_stem,
    weight_roles,
)
from onnx2jax.reader import Change, Declared, OnnxGraph, OnnxModel, pruned
from onnx2jax.runtime.custom import custom_operator
from onnx2jax.runtime.inputs import Arguments, Form, Slot, item_of, types_in
from onnx2jax.runtime.options import Options
from onnx2jax.runtime.specs import TensorSpec, spec_of
from onnx2jax.runtime.store import Lru, Store, store_for

_LIBRARIES = ("onnx2jax", "jax", "contextlib")  # whose frames lie between the user's call and a warning
_MAX_VIEWS = 256


@dataclass(frozen=True)
class Symbolic:
    """The results of the expansion on symbolic shapes."""

    inputs: tuple[TensorSpec, ...]
    items: Mapping[str, Item]
    unknown: Mapping[str, Declared]
    reads: list[tuple[str, Value]]
    symbols: Collection[str]

    def spec(self, declared: Declared) -> TensorSpec:
        name = declared.name
        spec = spec_of(name, self.items[name] if name in self.items else self.unknown.get(name, declared))
        return spec if spec.dtype is not None else spec_of(name, declared)


@dataclass(frozen=True, eq=False)
class Program:
    """A model without the values of its params and buffers. Equal programs share what they compile."""

    model: OnnxModel
    options: Options
    graph: OnnxGraph  # the part of the model that the options select
    roles: WeightRoles
    types: Mapping[str, TensorType]  # of the params and buffers
    arrays: Mapping[str, Array]  # all other weights: constants of the program, or unused
    expansions: Iterator[int] = field(default_factory=lambda: itertools.count(1))  # counts those for calls
    _warned: set[str] = field(default_factory=set)

    @staticmethod
    def create(
        model: OnnxModel,
        arrays: Mapping[str, Array],
        options: Options,
        trainable: Callable[[str], bool] | None,
        *,
        runnable: bool = True,
    ) -> "Program":
        """Selects the graph and sorts its weights. Unless `runnable`, it may have unsupported operators."""
        graph, custom = _selected(model, options), _operators(options)
        if runnable:
            check_supported(graph, custom)
        roles = weight_roles(model, graph, arrays, options.constants, custom, trainable)
        types = {
            name: TensorType(arrays[name].dtype, arrays[name].shape) for name in roles.params + roles.buffers
        }
        # Copies, so that no file stays mapped.
        rest = {name: x if x.flags.owndata else x.copy() for name, x in arrays.items() if name not in types}
        return Program(model, options, graph, roles, types, rest)

    def with_options(self, options: Options) -> "Program":
        """A program with other options, which takes the same params and buffers even if it needs fewer."""
        graph = _selected(self.model, options)
        return replace(self, options=options, graph=graph, expansions=itertools.count(1))

    def viewed(self, **changes: Any) -> "Program":
        """This program with some options changed. It keeps that one, and so what that one compiles."""
        key = tuple(changes.items())
        found = self.views.get(key) or self.views.add(
            key, self.with_options(replace(self.options, **changes))
        )
        return cast(Program, found)

    def changed(
        self, change: Change, options: Options, roles: WeightRoles, added: Mapping[str, TensorType]
    ) -> "Program":
        """A program with another graph. It keeps those weights in `roles` that the graph still has."""
        model = self.model.changed(change)
        kept = set(model.weights.values())
        roles = roles.only(kept)
        types = {name: added.get(name) or self.types[name] for name in roles.params + roles.buffers}
        gone = set(self.model.weights.values()) - kept
        arrays = {name: x for name, x in self.arrays.items() if name not in gone}
        return Program(model, options, _selected(model, options), roles, types, arrays)

    @cached_property
    def operators(self) -> Operators:
        return _operators(self.options)

    @cached_property
    def accepted(self) -> dict[str, Declared]:
        """The inputs that a call may name, with those that have an initializer as their default."""
        return {x.name: x for x in self.graph.inputs if x.name not in self.options.constants}

    @cached_property
    def positional(self) -> tuple[str, ...]:
        return tuple(name for name in self.accepted if name not in self.model.weights)

    @cached_property
    def required(self) -> tuple[str, ...]:
        """The inputs that a call must give: no optionals, nor any that `outputs=` or `training=` cut off."""
        is_whole = self.options.outputs is None and self.options.mode is None
        used = self.accepted if is_whole else self.graph.last_use
        return tuple(x for x in self.positional if x in used and self.accepted[x].kinds[0] != "optional")

    @cached_property
    def signature(self) -> tuple[tuple[TensorSpec, ...], tuple[TensorSpec, ...]]:
        symbolic = self.expand_symbolic()
        return symbolic.inputs, tuple(map(symbolic.spec, self.graph.outputs))

    @cached_property
    def store(self) -> Store:
        """Its plans and executables, which all models with this digest share."""
        return store_for(self.digest)

    @cached_property
    def views(self) -> Lru[Hashable, object]:
        """The programs that have been derived from this one for single calls, which keeps their plans."""
        return Lru(_MAX_VIEWS)

    def named(self, args: Sequence[object], kwargs: Mapping[str, object]) -> dict[str, object]:
        names = self.positional
        if len(args) > len(names):
            raise InputError(f"the model takes {len(names)} inputs ({', '.join(names)}), but got {len(args)}")
        if twice := kwargs.keys() & names[: len(args)]:
            raise InputError(f'input "{min(twice)}" is given both by position and by name')
        return dict(zip(names, args, strict=False)) | dict(kwargs)

    def checked(self, inputs: Mapping[str, object]) -> Arguments:
        if fixed := inputs.keys() & self.options.constants.keys():
            raise InputError(f'input "{min(fixed)}" was fixed by load(..., constants=...), so leave it out')
        check_names("the model has no input", inputs, self.accepted)
        if missing := [name for name in self.required if name not in inputs]:
            specs = "; ".join(str(spec) for spec in self.signature[0] if spec.name in missing)
            raise InputError(f"missing input{'s' if len(missing) > 1 else ''} {specs}")
        arguments = Arguments(self.options.context)
        for name, declared in self.accepted.items():
            if name in inputs or (declared.kinds[0] == "optional" and name in self.positional):
                arguments.add(declared, inputs.get(name))
        return arguments

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn(message)

    def check_bounds(self) -> None:
        """Raises unless each name in `bounds=` is a symbol of the model, or one that a node may make."""
        stems = {size_stem(node.name) for node in self.graph.all_nodes()} if self.options.bounds else ()
        if others := [name for name in self.options.bounds if name.rstrip("0123456789") not in stems]:
            check_names("bounds= names an unknown size,", others, self.expand_symbolic().symbols)

    def known_items(self) -> dict[str, Item]:
        """Weights and constants, by their tensors' names."""
        items: dict[str, Item] = {}
        params = set(self.roles.params)
        for name, weight in self.model.weights.items():
            if weight in self.types:
                items[name] = core.apply(core.Weight(weight, self.types[weight], weight in params))
            elif name in self.graph.last_use:
                items[name] = core.constant(self.arrays[weight])
        for declared in self.graph.inputs:
            if declared.name in self.options.constants:
                items[declared.name] = _constant_item(declared, self.options.constants[declared.name])
        return items

    def items_for(self, forms: Iterable[tuple[str, Form]]) -> tuple[dict[str, Item], dict[Value, Slot]]:
        """The known items and a call's inputs, and where the call keeps each tensor of those inputs."""
        items, slots = self.known_items(), dict[Value, Slot]()
        for name, form in forms:
            values = [core.parameter(type_, name) for type_ in types_in(form)]
            slots.update((x, (name, i)) for i, x in enumerate(values))
            items[name] = item_of(self.accepted[name], form, iter(values))
        return items, slots

    def expand_symbolic(self, expansion: SymbolicExpansion | None = None) -> Symbolic:
        expansion = expansion or SymbolicExpansion(self.operators)
        inputs = [self.accepted[name] for name in self.positional]
        shapes = expansion.input_shapes(inputs)
        items = self.known_items()
        for x in inputs:
            if x.kinds == ("tensor",) and x.dtype is not None and x.name in shapes:
                items[x.name] = core.parameter(TensorType(x.dtype, shapes[x.name]), x.name)
            else:
                expansion.unknown[x.name] = x
        with core.within(core.Scope(expansion, core.parameter(core.KEY))):
            expanded = expansion.run(self.graph, items)
        specs = tuple(TensorSpec(x.name, x.dtype, shapes.get(x.name), x.kinds[0]) for x in inputs)
        return Symbolic(specs, expanded, expansion.unknown, expansion.reads, expansion.symbols)

    def loaded_graph(self, symbolic: Symbolic) -> core.Graph:
        """Everything that the expansion at load could build. It never runs."""
        graph = self.graph
        stuck = [x for x in graph.nodes if not all(name in symbolic.items for name in x.outputs if name)]
        names = [*(y.name for y in graph.outputs), *(name for node in stuck for name in node.inputs)]
        ends = [x for name in names for x in core.tensors_in(symbolic.items.get(name))]
        ends += [x for _, x in symbolic.reads]
        inputs = [node.outputs[0] for node in core.ancestors(ends) if isinstance(node.op, core.Parameter)]
        return core.Graph(tuple(inputs), tuple(ends))

    @cached_property
    def digest(self) -> str:
        """A hash of everything but the values of the params and buffers."""
        options = replace(self.options, constants={}, custom_ops={})
        functions = {key: id(function) for key, function in self.options.custom_ops.items()}
        digest = hashlib.blake2b(self.model.skeleton)
        digest.update(repr((self.model.changes, options, self.roles, functions)).encode())
        digest.update(pickle.dumps(sorted(self.options.constants.items())))
        for array in self.arrays.values():
            digest.update(repr(array.tolist()).encode() if array.dtype == object else array.tobytes())
        return digest.hexdigest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"Program(#{self.digest[:12]})"

    def __reduce__(self) -> tuple[object, ...]:
        model = self.model
        return _unpickle, (model.skeleton, model.changes, self.options, self.roles, self.types, self.arrays)


def _unpickle(
    skeleton: bytes,
    changes: Sequence[Change],
    options: Options,
    roles: WeightRoles,
    types: Mapping[str, TensorType],
    arrays: Mapping[str, Array],
) -> Program:
    model = reduce(OnnxModel.changed, changes, OnnxModel.from_skeleton(skeleton, options.custom_ops))
    return Program(model, options, _selected(model, options), roles, types, arrays)


def _operators(options: Options) -> Operators:
    return {key: custom_operator(function) for key, function in options.custom_ops.items()}


def warn(message: str) -> None:
    """Warns, and points to the user's own line."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def check_names(what: str, given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            close = list(known) if len(known) <= 8 else difflib.get_close_matches(str(name), known, 3, 0)
            listed = ", ".join(f'"{other}"' for other in close) or "none"
            raise InputError(
                f'{what} "{name}"; {"there are" if len(known) <= 8 else "the closest are"}: {listed}'
            )


def _selected(model: OnnxModel, options: Options) -> OnnxGraph:
    """The graph with the options' input shapes, outputs and mode."""
    graph = model.graph
    names = [x.name for x in graph.inputs]
    check_names("constants= names an unknown input,", options.constants, names)
    check_names("input_shapes= names an unknown input,", options.input_shapes, names)
    inputs = tuple(replace(x, shape=options.input_shapes.get(x.name, x.shape)) for x in graph.inputs)
    outputs = graph.outputs
    if options.outputs is not None:
        check_names("outputs= names an unknown tensor,", options.outputs, {*graph.defined, *model.weights})
        declared = {y.name: y for y in graph.outputs}
        outputs = tuple(declared.get(name, Declared(name)) for name in options.outputs)
    if not outputs:
        raise core.InvalidModelError("the graph has no outputs: it is empty or cut short")
    graph = pruned(OnnxGraph(inputs, graph.nodes, outputs))
    return graph if options.mode is None else pruned(options.mode(graph))


def _constant_item(declared: Declared, given: object) -> Item:
    arguments = Arguments(None)
    arguments.add(declared, given)
    form = arguments.forms[declared.name]
    pairs = zip(arguments.arrays.values(), types_in(form), strict=True)
    return item_of(declared, form, (core.constant(np.asarray(array), type_.dtype) for array, type_ in pairs))
