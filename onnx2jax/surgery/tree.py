"""A model as a tree of modules, each with its weights, its tensors and the one that it returns."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from onnx2jax.core import dtypes
from onnx2jax.reader import Declared, OnnxModel, OnnxNode
from onnx2jax.reader.exporters import ModulePath, Notes, common_path, path_of
from onnx2jax.runtime.program import Program
from onnx2jax.runtime.specs import TensorSpec
from onnx2jax.surgery.names import module_names
from onnx2jax.surgery.scopes import node_modules

_MAX_DEPTH = 32  # a file's names must not decide how deep Python recurses


@dataclass(frozen=True)
class Weight:
    label: str  # the last part of its module name
    spec: TensorSpec  # with its key in `params` or `buffers`
    is_param: bool

    @property
    def size(self) -> int:
        return math.prod(map(int, self.spec.shape or ()))


@dataclass(frozen=True)
class Tensor:
    label: str  # the operator that makes it
    spec: TensorSpec


@dataclass(frozen=True)
class Module:
    """A node of the tree. Its `members` are in the order in which the model first needs them."""

    path: ModulePath
    members: tuple[Module | Weight | Tensor, ...]
    output: TensorSpec | None
    reasons: Mapping[str, str]  # why each float weight in it, or in its children, is not a param

    @cached_property
    def children(self) -> list[Module]:
        return [x for x in self.members if isinstance(x, Module)]

    @cached_property
    def weights(self) -> list[Weight]:
        """The module's own weights and those of its children."""
        parts = (
            x.weights if isinstance(x, Module) else [x] for x in self.members if not isinstance(x, Tensor)
        )
        return [weight for part in parts for weight in part]

    @cached_property
    def form(self) -> tuple[object, ...]:
        """A key that is equal for repeated layers.

        It is made of the weights if there are any, since the first layer often has nodes that all share.
        """
        if not self.weights:
            return tuple(x.form if isinstance(x, Module) else x.label for x in self.members)
        own = [(x.spec.dtype, x.spec.shape, x.is_param) for x in self.members if isinstance(x, Weight)]
        return (*own, *((x.path[-1], x.form) for x in self.children if x.weights))


def module_tree(
    program: Program, paths: Mapping[str, ModulePath], modules: Mapping[OnnxNode, ModulePath]
) -> Module:
    """Builds a model's tree. It lists only the main graph's tensors, since no others can be asked for."""
    model, nodes = program.model, program.graph.all_nodes()
    symbolic, declared = program.expand_symbolic(), {y.name: y for y in program.graph.outputs}
    specs = {
        y: symbolic.spec(declared.get(y, Declared(y))) for n in program.graph.nodes for y in n.outputs if y
    }
    members: defaultdict[ModulePath, dict[object, ModulePath | Weight | Tensor]] = defaultdict(dict)
    params = set(program.roles.params)
    reasons: defaultdict[ModulePath, dict[str, str]] = defaultdict(dict)

    def add(path: ModulePath, member: Weight | Tensor) -> None:
        path = path[:_MAX_DEPTH]
        for depth in range(len(path)):
            members[path[:depth]].setdefault(path[: depth + 1], path[: depth + 1])
        members[path].setdefault((type(member), member.spec.name), member)

    def add_weight(key: str) -> None:
        spec = TensorSpec(key, program.types[key].dtype, program.types[key].shape)
        add(paths[key][:-1], Weight(paths[key][-1], spec, key in params))

    for node in nodes:
        for key in filter(paths.__contains__, (program.model.weights.get(x, "") for x in node.inputs)):
            add_weight(key)
        for y in filter(specs.__contains__, node.outputs if node.operator != "Constant" else ()):
            add(modules[node], Tensor(node.op_type, specs[y]))
    for key in paths:
        add_weight(key)
    for node in nodes:
        for key in filter(
            program.roles.reasons.__contains__, (model.weights.get(x, "") for x in node.inputs)
        ):
            home = paths[key][:-1][:_MAX_DEPTH] if key in paths else modules[node]
            for depth in range(1, len(home) + 1):
                reasons[home[:depth]][key] = program.roles.reasons[key]
    reasons[()].update(program.roles.reasons)
    outputs = _outputs(program, modules, specs)

    def built(path: ModulePath) -> Module:
        parts = (built(x) if isinstance(x, tuple) else x for x in members[path].values())
        return Module(path, tuple(parts), outputs.get(path), reasons[path])

    return built(())


def places_of(program: Program) -> tuple[dict[str, ModulePath], dict[OnnxNode, ModulePath]]:
    """The path of each param and buffer, and the module of each node."""
    # Names come from the file, since a cut or an adapter takes away some of what tells them.
    model = program.model
    file = OnnxModel.from_skeleton(model.skeleton, program.options.custom_ops) if model.changes else model
    names = module_names(file)
    paths = {key: _weight_path(key, names) for key in program.types}
    return paths, _placed(program, file, {key: path[:-1] for key, path in paths.items()})


def _weight_path(key: str, names: Mapping[str, str]) -> ModulePath:
    """A weight's place in the tree. An adapter stands beside the weight whose name it extends."""
    base, mark, suffix = key.rpartition("_lora_")
    if key in names or base not in names:
        return path_of(names.get(key, key)) or (key,)
    *module, label = _weight_path(base, names)
    return (*module, f"{label}{mark}{suffix}")


def _placed(program: Program, file: OnnxModel, homes: Mapping[str, ModulePath]) -> dict[OnnxNode, ModulePath]:
    """The module of every node.

    A node that does not name its module is in that of its weights. A node that surgery added is in the
    module of the tensor whose name its output has or extends.
    """
    named, made_in = node_modules(file, Notes(file)), dict[str, ModulePath]()
    for node in file.graph.all_nodes():
        keys = (file.weights.get(x, "") for x in node.inputs if node.operator != "Identity")
        module = named[node] if node in named else common_path(homes[key] for key in keys if key in homes)
        made_in.update(dict.fromkeys(filter(None, node.outputs), module[:_MAX_DEPTH]))
    modules = {}
    for node in program.graph.all_nodes():
        output = next(filter(None, node.outputs), "")
        modules[node] = made_in.get(output, made_in.get(output.rpartition(".")[0], ()))
    return modules


def _outputs(
    program: Program, modules: Mapping[OnnxNode, ModulePath], specs: Mapping[str, TensorSpec]
) -> dict[ModulePath, TensorSpec]:
    """For each module, the last tensor of its own that is used outside it, and a float if there is one."""
    readers: defaultdict[str, list[ModulePath]] = defaultdict(
        list, {y.name: [()] for y in program.graph.outputs}
    )
    for node in program.graph.nodes:
        for name in node.needs:
            readers[name].append(modules[node])
    outputs: dict[ModulePath, TensorSpec] = {}
    for node in program.graph.nodes:
        module = modules[node]
        for y in filter(readers.__contains__, reversed(node.outputs)):
            for depth in range(len(common_path([module, *readers[y]])) + 1, len(module) + 1):
                if _is_float(specs[y]) or not _is_float(outputs.get(module[:depth])):
                    outputs[module[:depth]] = specs[y]
    return outputs


def _is_float(spec: TensorSpec | None) -> bool:
    return spec is not None and spec.dtype in dtypes.STANDARD_FLOATS
