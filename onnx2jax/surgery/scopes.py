"""Finds the module that each node came from."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from onnx2jax.reader import OnnxModel, OnnxNode
from onnx2jax.reader.exporters import ModulePath, Notes, is_generated, path_of, scope_in, tidied

_Scope = tuple[str, ...]  # as a node's name spells it, which leaves out the modules that were never called
_NO_MODULE = "_empty_nn_module_stack_from_metadata_hook"  # for the nodes that PyTorch's own passes add


def node_modules(model: OnnxModel, notes: Notes) -> dict[OnnxNode, ModulePath]:
    """The module of each node whose metadata, name or output tells it."""
    nodes = model.graph.all_nodes()
    modules: dict[OnnxNode, ModulePath] = {}
    scopes: dict[OnnxNode, _Scope] = {}
    for node in nodes:
        name = _name_in_file(node, notes)
        if len(noted := notes.scopes.get(name, ())) > 1 and noted[-2] != _NO_MODULE:
            modules[node] = path_of(noted[-2])
        elif scope := scope_in(name) or _scope_of_output(node):
            scopes[node] = scope
    known = _known_scopes(model, nodes, scopes)
    for node, scope in scopes.items():
        depth = next((n for n in range(len(scope), 0, -1) if scope[:n] in known), 0)
        modules[node] = (*known.get(scope[:depth], ()), *path_of(".".join(scope[depth:])))
    return modules


def _name_in_file(node: OnnxNode, notes: Notes) -> str:
    """The node's name, or for a node of an inlined function, the name of the call."""
    prefixes = (node.name[: slash.start()] for slash in re.finditer("/", node.name) if notes.calls)
    return next((prefix for prefix in prefixes if prefix in notes.calls), node.name)


def _scope_of_output(node: OnnxNode) -> _Scope:
    """The scope in the name of a node's output. A fused node keeps that of the last node it replaced."""
    output = next(iter(node.outputs), "")
    return scope_in(output) if output.startswith("/") else ()


def _known_scopes(
    model: OnnxModel, nodes: Sequence[OnnxNode], scopes: Mapping[OnnxNode, _Scope]
) -> dict[_Scope, ModulePath]:
    """The full paths of scopes, as the named weights in them tell: "/a/Add" may use "heads.a.bias"."""
    weights = {name: name for name in model.weights}  # for each tensor, the name that tells its module
    users: defaultdict[str, set[_Scope]] = defaultdict(set)
    for node in nodes:
        used = [weights[name] for name in node.inputs if name in weights]
        if used and node.operator == "Identity":
            # Of two equal weights, one is stored and both keep their names.
            weights.update((name, name) for name in node.outputs)
        elif used and node.op_type == "DequantizeLinear" and node.inputs[0] in weights:
            weights.update(dict.fromkeys(node.outputs, used[0]))
        elif node in scopes:
            for name in used:
                users[name].add(scopes[node])
    found: defaultdict[_Scope, set[ModulePath]] = defaultdict(set)
    for name, (scope, *others) in users.items():
        if not others and not is_generated(tidied(name)):
            paths = list(_aligned(scope, path_of(tidied(name))[:-1]))
            for depth, path in enumerate(paths if len(paths) == len(scope) else (), 1):
                found[scope[:depth]].add(path)
    return {scope: path for scope, (path, *others) in found.items() if not others}


def _aligned(scope: _Scope, module: ModulePath) -> Iterator[ModulePath]:
    """For each part of `scope` in turn, the path in `module` up to that part, until one is missing."""
    end = 0
    for part in scope:
        # A scope that is entered again gets a number.
        spellings = [path_of(part), path_of(re.sub(r"_\d+$", "", part))]
        ends = (i + len(x) for x in spellings for i in range(end, len(module)) if module[i : i + len(x)] == x)
        if not (end := next(ends, 0)):
            return
        yield module[:end]
