"""Folds low-rank adapters into their weights, which gives the graph from before `with_lora`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from types import ModuleType
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax import core
from onnx2jax.core import TensorType, UnsupportedError, dtypes
from onnx2jax.expand import WeightRoles
from onnx2jax.lowering.types import whole
from onnx2jax.reader import OnnxModel, OnnxNode
from onnx2jax.runtime.inputs import Tensor, is_traced
from onnx2jax.runtime.program import Program
from onnx2jax.surgery.lora import FROZEN, Adapter, AddAdapters
from onnx2jax.surgery.products import CARRIERS, Product, fixed_values, weight_products

_KEEP = "Save the model with its adapters instead"


def merged(program: Program, arrays: Mapping[str, Tensor]) -> tuple[Program, dict[str, Tensor]]:
    """The program without its adapters, and the new value of each weight that had one."""
    changes = [x for x in program.model.changes if isinstance(x, AddAdapters)]
    adapters = [(x, change.scale) for change in changes for x in change.adapters if x.down in arrays]
    base = _without_adapters(program, [x.products[0].weight for x, _ in adapters])
    routes, new = _Routes(base), dict[str, Tensor]()
    for adapter, scale in adapters:
        name = adapter.products[0].weight
        weight = new.get(name, arrays[name] if name in arrays else program.arrays[name])
        parts = weight, arrays[adapter.down], arrays[adapter.up]
        # JAX would compile a program for every shape.
        xp = jnp if any(map(is_traced, parts)) else np
        order, wide = routes.order(name, adapter.products[0]), dtypes.at_least_float32(weight.dtype)
        stored, down, up = (xp.asarray(x, wide) for x in parts)
        total = (stored + scale * _change(xp, adapter, down, up).reshape(-1)[order]).astype(weight.dtype)
        place = weight.sharding if xp is np and isinstance(weight, jax.Array) and weight.committed else None
        with jax.enable_x64(True):  # which keeps the type
            new[name] = whole(jax.device_put(total, place))
    return base, new


def _change(xp: ModuleType, adapter: Adapter, down: Tensor, up: Tensor) -> Tensor:
    """What an adapter adds to its first product's kernel, or to its matrix of [inputs, outputs]."""
    product = np.matmul if xp is np else lambda a, b: jnp.matmul(a, b, precision="highest")
    if groups := adapter.products[0].groups:
        down, up = up.reshape(groups, -1, adapter.rank), down.reshape(groups, adapter.rank, -1)
    result: Tensor = product(down, up)
    return result


def _without_adapters(program: Program, adapted: Sequence[str]) -> Program:
    old, roles = program.model, program.roles
    changes = [x for x in old.changes if not isinstance(x, AddAdapters)]
    model = reduce(
        OnnxModel.changed, changes, OnnxModel.from_skeleton(old.skeleton, program.options.custom_ops)
    )
    kept = set(model.weights.values()) & set(old.weights.values())
    params = tuple(
        x for x in (*roles.params, *roles.buffers) if x in roles.params or roles.reasons.get(x) == FROZEN
    )
    # A small weight may have been a constant of the program, which a traced value cannot be.
    small = {
        x: TensorType(program.arrays[x].dtype, program.arrays[x].shape)
        for x in adapted
        if x in program.arrays
    }
    buffers = (*(x for x in roles.buffers if x not in params), *small)
    reasons = {x: why for x, why in roles.reasons.items() if why != FROZEN}
    return replace(
        program,
        model=model,
        roles=WeightRoles(params, buffers, reasons).only(kept),
        types={name: x for name, x in {**program.types, **small}.items() if name in kept},
        arrays={name: x for name, x in program.arrays.items() if name not in small},
    ).with_options(program.options)


class _Routes:
    """Follows each weight to the products that read it."""

    def __init__(self, program: Program) -> None:
        self._program, nodes = program, program.model.graph.all_nodes()
        self._values, self._makers = fixed_values(program, nodes), {y: x for x in nodes for y in x.outputs}
        self._products: dict[str, list[Product]] = {}
        self._readers: dict[str, list[OnnxNode]] = {}
        for product in weight_products(program):
            self._products.setdefault(product.weight, []).append(product)
        for node in nodes:
            for name in node.inputs:
                self._readers.setdefault(name, []).append(node)
        graphs = (program.model.graph, *(body for node in nodes for body in node.subgraphs))
        self._outputs = {y.name for graph in graphs for y in graph.outputs}

    def order(self, weight: str, first: Product) -> dtypes.Array:
        """For each element of a weight, its place in the kernel or the matrix of the `first` product."""
        self._check(weight)
        order, *others = (self._order(x, first) for x in self._products[weight])
        if not all(np.array_equal(order, x) for x in others):
            _refuse(weight, "its products read it in layouts that one change cannot serve")
        return order

    def _check(self, weight: str) -> None:
        """Raises unless the weight is in floats all the way to its products, and nothing else reads it."""
        operands = {(x.result, x.operand) for x in self._products.get(weight, ())}
        tensors = [name for name, x in self._program.model.weights.items() if x == weight]
        for name in tensors:
            if name in self._values and self._values[name].dtype not in dtypes.STANDARD_FLOATS:
                _refuse(
                    weight, "it is quantized, and rounding the sum to its codes would lose most of the change"
                )
            if name in self._outputs:
                _refuse(weight, f'it is also the output "{name}", which would change with it')
            for node in self._readers.get(name, ()):
                if node.operator in CARRIERS and node.inputs[0] == name:
                    tensors += node.outputs
                elif node.operator not in ("Shape", "Size", "CastLike") and (
                    (node.outputs[0], name) not in operands or node.inputs.count(name) > 1
                ):
                    _refuse(
                        weight, f'node "{node.name}" ({node.op_type}) also reads it, and would change with it'
                    )
        if not operands:
            _refuse(weight, "the model has been cut inside its adapter")

    def _order(self, product: Product, first: Product) -> dtypes.Array:
        shape, name, way = core.static(first.type.shape), product.operand, []
        while name in self._makers:
            way.append(self._makers[name])
            name = way[-1].inputs[0]
        order = np.arange(np.prod(shape), dtype=np.min_scalar_type(np.prod(shape))).reshape(shape)
        flips = sum(x.operator == "Transpose" and x.attributes.get("perm", (1, 0)) == (1, 0) for x in way)
        # The operand is the first product's matrix, turned as the weight is stored and then by the carriers.
        order = order.T if not first.groups and first.transposes_weight != bool(flips % 2) else order
        for node in way:
            order = order.reshape(core.static(self._values[node.outputs[0]].shape))
            if node.operator == "Transpose":
                perm = node.attributes.get("perm")
                order = order.transpose(np.argsort(perm) if isinstance(perm, tuple) else None)
        return order.reshape(core.static(self._values[name].shape))


def _refuse(weight: str, reason: str) -> NoReturn:
    raise UnsupportedError(f'the adapter of "{weight}" cannot be merged, since {reason}. {_KEEP}')
