"""Gives weights the names that they had in their modules, where an exporter has made up others.

A weight gets the first of these that no other weight has or wants:

1. its own name, if its author chose it;
2. that of the one parameter which PyTorch notes that it was folded from;
3. that of the bias beside it, or its node's module, followed by its part in the layer;
4. its module, followed by the made-up name, which says where it is and not what;
5. the name that it has in the file.

A quantized weight is named as the weight that it stands for, and its scale and zero point follow it.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from onnx2jax.expand.layers import FUSED_ATTENTION, LAYERS, PRODUCTS, QUANTIZED, RECURRENT, Flow, Use
from onnx2jax.reader import OnnxModel, OnnxNode
from onnx2jax.reader.exporters import (
    ModulePath,
    Notes,
    common_path,
    is_generated,
    is_moved,
    path_of,
    scope_in,
    tidied,
)
from onnx2jax.surgery.scopes import node_modules

_PACKED = re.compile(r"(_Transposed)?_(quantized|Q\d|Bnb4)(?=(_merged_\d+)?$)")
_COMPANION = re.compile(r"(?:_Transposed)?(?:_quantized)?(_scales?|_zero_points?|_absmax)(?=(_merged_\d+)?$)")


def module_names(model: OnnxModel) -> dict[str, str]:
    """Maps each weight's name in the file to its name in its module. No two weights get the same name."""
    evidence = _Evidence(model, Notes(model))
    keys = list(evidence.tensors)
    companions = _companions(model, evidence.nodes)
    names = _settled({key: evidence.candidates(key) for key in keys if key not in companions}, keys)
    following = {
        key: [names[owner] + suffix] if names[owner] != owner else []
        for key, (owner, suffix) in companions.items()
    }
    names |= _settled(following, [*keys, *names.values()])
    return {key: names[key] for key in keys}


def _settled(candidates: Mapping[str, Sequence[str | None]], reserved: Iterable[str]) -> dict[str, str]:
    """Gives each weight the first of its candidate names that is free.

    There is a round for each kind of evidence. A name that two weights want in one round goes to neither.
    """
    names, taken = dict[str, str](), set(reserved)
    for round_ in range(max(map(len, candidates.values()), default=0)):
        wanted = {key: x[round_] for key, x in candidates.items() if key not in names and round_ < len(x)}
        counts = Counter(wanted.values())
        for key, name in wanted.items():
            if name == key or (name and counts[name] == 1 and name not in taken):
                names[key] = name
        taken.update(filter(None, counts))
    return {key: names.get(key, key) for key in candidates}


def _companions(model: OnnxModel, nodes: Sequence[OnnxNode]) -> dict[str, tuple[str, str]]:
    """Maps each scale, zero point and saved adapter to the weight that it belongs to, and to a suffix."""
    keys = dict.fromkeys(model.weights.values())
    packed = {_PACKED.sub("", key): key for key in keys if _PACKED.search(key)}
    owners: defaultdict[str, set[tuple[str, str]]] = defaultdict(set)
    for node in nodes:
        inputs = {i: model.weights[name] for i, name in enumerate(node.inputs) if name in model.weights}
        for data, scale, zero_point in QUANTIZED.get(node.op_type, ()):
            for position, suffix in ((scale, "_scale"), (zero_point, "_zero_point")):
                if position in inputs and (
                    is_generated(inputs[position]) or _COMPANION.search(inputs[position])
                ):
                    owners[inputs[position]].add((inputs.get(data, ""), suffix))
    found = {key: owner for key, (owner, *others) in owners.items() if owner[0] and not others}
    for key in keys:
        if (match := _COMPANION.search(key)) and (stem := _COMPANION.sub("", key)) in packed:
            found[key] = packed[stem], match[1]
        elif (match := re.fullmatch(r"(.+)(_lora_[AB])", key)) and match[1] in keys:  # a saved adapter
            found[key] = match[1], match[2]
    return {key: (owner, suffix) for key, (owner, suffix) in found.items() if owner not in found}


def _stem(key: str) -> str:
    return _PACKED.sub("", tidied(key))


def _joined(module: ModulePath, last: str) -> str | None:
    return ".".join((*module, last)) if module else None


class _Evidence:
    """What a file tells of the module and the part that each weight had."""

    def __init__(self, model: OnnxModel, notes: Notes) -> None:
        self.nodes = model.graph.all_nodes()
        self.tensors: dict[str, list[str]] = {}  # of each weight
        for tensor, key in model.weights.items():
            self.tensors.setdefault(key, []).append(tensor)
        self._notes, self._flow = notes, Flow.of(self.nodes)
        self._modules = node_modules(model, notes)
        self._uses = {
            key: [use for x in tensors for use in self._flow.uses(x, also_through=["Transpose"])]
            for key, tensors in self.tensors.items()
        }
        self._weight_at = {use: key for key, uses in self._uses.items() for use in uses}
        self._named = {key: path_of(_stem(key)) for key in self.tensors if not self._is_nameless(key)}
        self._members: defaultdict[ModulePath, list[OnnxNode]] = defaultdict(list)
        for node in filter(self._modules.__contains__, self.nodes):
            self._members[self._modules[node]].append(node)
        # A module with children, or with parameters of other names, is no Linear or Conv2d.
        paths = [*self._members, *(path[:-1] for path in self._named.values())]
        self._composite = {path[:n] for path in paths for n in range(len(path))}
        usual = ("weight", "bias", "running_mean", "running_var")
        self._composite.update(x[:-1] for x in self._named.values() if x and not x[-1].startswith(usual))
        self._bias_of = {
            use: node for node in self.nodes if node.op_type in PRODUCTS for use in self._biases(node)
        }
        self._before = self._nearest_named(self.nodes, forward=True)
        self._after = self._nearest_named(self.nodes[::-1], forward=False)

    def candidates(self, key: str) -> list[str | None]:
        stem = _stem(key)
        if key in self._named:
            # The dynamo exporter calls the bias that it folds into a convolution "conv.weight_bias".
            is_bias = any(use in self._bias_of for use in self._uses[key])
            return [re.sub(r"\.weight_bias$", ".bias", stem) if is_bias else stem]
        if not self._uses[key] or (math.prod(self._notes.shapes[key]) < 2 and not self._is_in_layer(key)):
            return []
        sources = self._sources(key)
        if stem in self._notes.sources and not sources:
            return []  # it was folded from constants alone
        use = self._uses[key][0]
        return [None, self._folded(key), self._by_bias(use), self._by_module(use), self._placed(key)]

    def _is_nameless(self, key: str) -> bool:
        return is_generated(stem := _stem(key)) or (stem in self._notes.sources and "." not in stem)

    def _is_in_layer(self, key: str) -> bool:
        return any(self._part(use) for use in self._uses[key])

    def _sources(self, key: str) -> list[str]:
        """The parameters that a weight was folded from, as far as names tell them from other tensors."""
        sources = self._notes.sources.get(_stem(key), ())
        return [x for x in sources if "." in x or (len(sources) == 1 and not re.search(r"_\d+$", x))]

    def _folded(self, key: str) -> str | None:
        """The parameter that a folded weight is, in another layout. None if it is a table or a slice."""
        sources, use = self._sources(key), self._uses[key][0]
        if use.node.op_type in RECURRENT:  # it stacks both directions, and both biases
            sources = list({re.sub(r"_reverse$|(?<=bias)_[ih]h", "", x) for x in sources})
        if len(sources) != 1 or is_generated(sources[0]):
            return None
        is_whole = len(self._notes.sources[_stem(key)]) == 1 or self._is_vector(key)
        return sources[0] if (is_moved(_stem(key)) and is_whole) or use.node.op_type in RECURRENT else None

    def _is_vector(self, key: str) -> bool:
        return sum(n > 1 for n in self._notes.shapes[key]) <= 1

    def _biases(self, product: OnnxNode) -> Iterator[Use]:
        own = [Use(product, i) for i, part in PRODUCTS[product.op_type].items() if part == "bias"]
        own = [use for use in own if use in self._weight_at]
        for use in own or (self._flow.added_to(product) if product.outputs else ()):
            if use in self._weight_at and self._is_vector(self._weight_at[use]):
                yield use

    def _part(self, use: Use) -> str | None:
        """What PyTorch would call the weight, if its node's module were a single layer."""
        node, position = use
        siblings = self._members[self._modules[node]] if node in self._modules else [node]
        if node.op_type in RECURRENT and (part := RECURRENT[node.op_type].get(position)):
            layers = [self._weight_at.get(Use(x, 1)) for x in siblings if x.op_type in RECURRENT]
            return f"{part}_l{list(dict.fromkeys(layers)).index(self._weight_at.get(Use(node, 1)))}"
        if node.operator in FUSED_ATTENTION:
            return FUSED_ATTENTION[node.operator].get(position)
        if use in self._bias_of:
            return "bias" if self._modules.get(self._bias_of[use]) == self._modules.get(node) else None
        # GroupNorm is spelled as an InstanceNormalization by constants, and then its own scale and bias.
        if {"InstanceNormalization", "Reshape"} <= {x.op_type for x in siblings}:
            return {"Mul": "weight", "Add": "bias"}.get(node.op_type)
        if node.op_type == "Gather" and len(self._notes.shapes[self._weight_at[use]]) != 2:
            return None
        return LAYERS.get(node.op_type, {}).get(position)

    def _by_bias(self, use: Use) -> str | None:
        """Names the weight of a product after its bias, unless the node's own module says otherwise."""
        node, key = use.node, self._weight_at[use]
        if PRODUCTS.get(node.op_type, {}).get(use.position) != "weight":
            return None
        for added in self._biases(node):
            # An Identity of a weight bears the name of an equal weight that the exporter left out.
            tensor, stored = added.node.inputs[added.position], self._weight_at[added]
            is_alias = tensor not in self.tensors[stored] and _stem(tensor).endswith("bias")
            readers = self._flow.uses(tensor) if is_alias else self._direct_uses(stored)
            bias = _stem(tensor if is_alias else stored)
            products = [self._bias_of.get(reader) for reader in readers]
            is_private = all(x and self._weight_at.get(Use(x, use.position)) == key for x in products)
            agrees = self._modules.get(node, path_of(bias)[:-1]) == path_of(bias)[:-1]
            if is_private and agrees and re.search(r"(^|[._])bias$", bias) and not is_generated(bias):
                return bias.removesuffix("bias") + "weight"
        return None

    def _direct_uses(self, key: str) -> list[Use]:
        """The uses of a weight, except through an Identity, which stands for another with equal values."""
        readers = [use for tensor in self.tensors[key] for use in self._flow.readers.get(tensor, ())]
        copies = [use.node.outputs[0] for use in readers if use.node.operator == "Identity"]
        others = {use for copy in copies for use in self._flow.uses(copy)}
        return [use for use in self._uses[key] if use not in others]

    def _by_module(self, use: Use) -> str | None:
        node, part = use.node, self._part(use)
        module = self._modules.get(node, ())
        if part is None or (module in self._composite and node.operator not in FUSED_ATTENTION):
            return None
        # A convolution with a BatchNorm folded into it has the metadata of the BatchNorm.
        operation = "".join(self._notes.scopes.get(node.name, ())[-1:])
        return None if node.op_type in PRODUCTS and "batch_norm" in operation else _joined(module, part)

    def _placed(self, key: str) -> str | None:
        stem, nodes = _stem(key), [use.node for use in self._uses[key]]
        if "/ReadVariableOp" in stem:
            operation = stem.partition("/ReadVariableOp")[0].rpartition("/")[2]
            number = re.search(r"ReadVariableOp(_\d+)?", stem)
            return _joined(path_of(".".join(scope_in(stem))), operation + ((number and number[1]) or ""))
        sources = self._sources(key)
        if not (sources or stem.startswith("onnx::") or self._is_in_layer(key)):
            # It may well be a constant, which a pattern for the module's weights should not match.
            return None
        if sources:
            module = common_path(path_of(source)[:-1] for source in sources)
        else:
            module = common_path(self._module_around(node) for node in nodes)
        return _joined(module, re.split(r"::|/", stem)[-1])

    def _module_around(self, node: OnnxNode) -> ModulePath:
        """A node's own module, or else the one that holds the named weights on either side of it."""
        if node in self._modules:
            return self._modules[node]
        return common_path([self._before.get(node, ()), self._after.get(node, ())])

    def _nearest_named(self, nodes: Sequence[OnnxNode], *, forward: bool) -> dict[OnnxNode, ModulePath]:
        """For each node, the module of the last named weight that the data met on its way from either end."""
        met: dict[str, tuple[int, ModulePath]] = {}
        nearest = {}
        for order, node in enumerate(nodes):
            ends = (node.inputs, node.outputs) if forward else (node.outputs, node.inputs)
            keys = (self._weight_at.get(Use(node, i), "") for i in range(len(node.inputs)))
            paths = [self._named[x][:-1] for x in keys if x in self._named and len(self._uses[x]) == 1]
            own = list(filter(None, paths))  # a name without a module is often a tool's constant
            earlier = [met[name] for name in ends[0] if name in met]
            if latest := (order, common_path(own)) if own else max(earlier, default=None):
                nearest[node] = latest[1]
                met.update((name, max(latest, met.get(name, latest))) for name in ends[1] if name)
        return nearest
