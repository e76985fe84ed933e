"""What exporters write into a file: the forms of their names, and the notes that PyTorch leaves."""

import re
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import NamedTuple, TypeAlias

import onnx

from onnx2jax.reader.graph import OnnxNode
from onnx2jax.reader.model import OnnxModel
from onnx2jax.reader.skeleton import holders, marked_tensors, marker_of, text_of

ModulePath: TypeAlias = tuple[str, ...]

# The dynamo exporter names a folded weight after the last operation on it.
_MOVED = "val|t|transpose|permute|view|_unsafe_view|reshape|unsqueeze|squeeze|expand|clone|_to_copy|to"
_COMPUTED = "add|sub|mul|div|neg|exp|cat|slice|select|split|getitem|embedding|_weight_norm"
_GENERATED = re.compile(
    rf"""onnx::.* | (_v_)?\d+ | /.*_output_\d+.*        # PyTorch's TorchScript exporter
    | ({_MOVED}|{_COMPUTED})(_\d+)*                      # its dynamo exporter
    | \w+_qkv_(weight|bias)                              # ONNX Runtime's fusions
    | const_fold_opt_+\d+.* | .*/ReadVariableOp.* | .*_(weights|bias)_fused_bn.*  # tf2onnx
    """,
    re.VERBOSE,
)
_COPY = re.compile(r"#\d+'*$")  # the reader's mark on a name that two subgraphs use
_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_STATE = re.compile(r"^(\w+): (PARAMETER|BUFFER|CONSTANT_TENSOR) target='([^'\n]*)'", re.MULTILINE)


class State(NamedTuple):
    """A parameter, a buffer or a constant tensor of a PyTorch module."""

    is_parameter: bool
    argument: str  # its name in `traced_arguments`


class Notes:
    """What a file says beside its graph. Each part is read when it is first wanted."""

    def __init__(self, model: OnnxModel) -> None:
        self._proto = onnx.ModelProto.FromString(model.skeleton)

    @property
    def is_from_pytorch(self) -> bool:
        return self._proto.producer_name == "pytorch"

    @cached_property
    def shapes(self) -> Mapping[str, tuple[int, ...]]:
        """The shape of each weight."""
        return {name: tuple(tensor.dims) for name, tensor in marked_tensors(self._proto)}

    @cached_property
    def constant_nodes(self) -> frozenset[str]:
        """The weights that are the values of Constant nodes, and not initializers."""
        initializers = {marker_of(tensor) for graph in self._graphs for tensor in graph.initializer}
        return frozenset(self.shapes.keys() - initializers)

    @cached_property
    def scopes(self) -> Mapping[str, tuple[str, ...]]:
        """For each node, the PyTorch modules around it, and then its operation."""
        return _listed((node for graph in self._graphs for node in graph.node), "pkg.torch.onnx.name_scopes")

    @cached_property
    def sources(self) -> Mapping[str, tuple[str, ...]]:
        """For each tensor that the dynamo exporter folded, the tensors that it was computed from."""
        values = (value for graph in self._graphs for value in graph.value_info)
        return _listed(values, "pkg.onnxscript.optimizer.folded_from")

    @cached_property
    def calls(self) -> frozenset[str]:
        """The names of the nodes that call a function."""
        functions = {(f.domain, f.name) for f in self._proto.functions}
        nodes = (node for graph in self._graphs for node in graph.node)
        return frozenset(text_of(node.name) for node in nodes if (node.domain, node.op_type) in functions)

    @cached_property
    def state(self) -> Mapping[str, State]:
        """The tensors of the module that the dynamo exporter was given, by their names in that module."""
        texts = (text_of(x.value) for x in self._proto.graph.metadata_props if x.key == _SIGNATURE)
        found = (match for text in texts for match in _STATE.findall(text))
        return {name: State(kind == "PARAMETER", argument) for argument, kind, name in found}

    def parameter_behind(self, name: str) -> str | None:
        """The parameter that a stored tensor is, or the first that the dynamo exporter folded it from."""
        origins = [name] if name in self.state else [name, *self.sources.get(name, ())]
        # The bias that a BatchNorm leaves in the convolution before it is named after the kernel.
        names = (x if x in self.state else x.removesuffix("_bias") for x in origins)
        return next((x for x in names if x in self.state and self.state[x].is_parameter), None)

    @cached_property
    def _graphs(self) -> list[onnx.GraphProto]:
        return [holder.graph for holder in holders(self._proto) if holder.graph]


def traced_arguments(node: OnnxNode) -> list[str]:
    """The tensors that the PyTorch call behind a node was given, as the dynamo exporter notes them."""
    calls = (text_of(entry.value) for entry in node.notes if entry.key == "pkg.torch.onnx.fx_node")
    return [name for call in calls for name in re.findall(r"%(\w+)", call)[1:]]


def _listed(protos: Iterable[onnx.NodeProto | onnx.ValueInfoProto], key: str) -> dict[str, tuple[str, ...]]:
    """For each node or value, by name, the list of strings that its metadata has under `key`.

    A name with two different lists gets an empty one.
    """
    lists: dict[str, tuple[str, ...]] = {}
    for proto in protos:
        for entry in proto.metadata_props:
            if entry.key == key:
                name, found = text_of(proto.name), tuple(re.findall(r"'([^']*)'", text_of(entry.value)))
                lists[name] = found if lists.get(name, found) == found else ()
    return lists


def is_generated(name: str) -> bool:
    """Whether an exporter made the name up, in place of one that the model's author chose."""
    return bool(_GENERATED.fullmatch(name))


def is_moved(name: str) -> bool:
    """Whether the name is one that the dynamo exporter gives to a weight in another layout."""
    return bool(re.fullmatch(rf"({_MOVED})(_\d+)*", name))


def tidied(name: str) -> str:
    """A name without the marks of copies and of merging, or the operator that GenAI puts before `weight`."""
    name = re.sub(r"_merged_\d+(?=_|$)", "", _COPY.sub("", name))
    return re.sub(r"\.(?:MatMul(?:NBits)?|Add)\.(?=(?:q?weight|bias|scales|qzeros)\w*$)", ".", name)


def path_of(name: str) -> ModulePath:
    """The parts of a module's or a weight's name."""
    return tuple(filter(None, re.split(r"[./]", name)))


def scope_in(name: str) -> tuple[str, ...]:
    """The modules in the name of a node or a tensor: ("layer.0", "fc") for "/layer.0/fc/MatMul"."""
    parts = [part for part in name.partition(";")[0].split("/") if part]
    while parts and re.fullmatch(r"\w*Fusion\w*|output_\d+|ReadVariableOp.*", parts[-1]):
        parts.pop()
    scope: list[str] = []
    for part in parts[:-1]:
        if scope and re.fullmatch(rf"{re.escape(scope[-1])}(\.\d+)+(_\d+)?", part):
            scope[-1] = part  # the child of a Sequential repeats its parent: "/layer1/layer1.0/"
        elif not re.fullmatch(r"(Stateful)?PartitionedCall(_\d+)?|Tensordot", part):
            scope.append(part.replace("_._", "."))
    return tuple(scope)


def common_path(paths: Iterable[ModulePath]) -> ModulePath:
    """The innermost module that holds all of these modules."""
    shared = []
    for parts in zip(*paths, strict=False):
        if len(set(parts)) > 1:
            break
        shared.append(parts[0])
    return tuple(shared)
