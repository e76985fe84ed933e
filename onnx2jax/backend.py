"""The standard `onnx.backend` interface: NumPy in and out, on the device "CPU", "CUDA" or "CUDA:1".

It promises results of the declared types, so its calls run with JAX's 64-bit types on.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from onnx2jax.core import InputError, UnsupportedError
from onnx2jax.loading import load
from onnx2jax.model import Model
from onnx2jax.reader.schemas import NEWEST_OPSETS, domain_of


def _find_device(name: str) -> jax.Device | None:
    kind, _, number = name.partition(":")
    if kind not in ("CPU", "CUDA") or not (number or "0").isdecimal():
        return None
    try:
        return jax.local_devices(backend=kind.lower())[int(number or 0)]
    except (RuntimeError, IndexError):  # JAX has no such platform, or too few of its devices
        return None


def _by_name(names: Sequence[str], inputs: object) -> dict[str, object]:
    if isinstance(inputs, Mapping):
        return dict(inputs)
    values = inputs if isinstance(inputs, list | tuple) else [inputs]
    if len(values) != len(names):
        raise InputError(f"expected a value for each of {list(names)}, but got {len(values)}")
    return dict(zip(names, values, strict=True))


def _known_to(function: Callable[..., object], keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The `keywords` that `function` takes. The standard interface has a backend ignore all others."""
    if not keywords:
        return {}
    parameters = inspect.signature(function).parameters.values()
    return {p.name: keywords[p.name] for p in parameters if p.kind == p.KEYWORD_ONLY and p.name in keywords}


def _to_numpy(value: object) -> object:
    if isinstance(value, list):
        return [_to_numpy(item) for item in value]
    return np.array(value) if isinstance(value, jax.Array) else value


class BackendRep(base.BackendRep):
    """A model that is ready to run on one device."""

    def __init__(self, model: Model, device: jax.Device) -> None:
        self.model = model
        self.device = device
        names = [spec.name for spec in model.outputs]
        self._outputs: Callable[..., tuple[object, ...]] = base.namedtupledict("Outputs", names)

    def run(self, inputs: object, **kwargs: Any) -> tuple[object, ...]:
        """Runs the model, and returns its outputs in a tuple that can also be indexed by name.

        `inputs` is a list in the model's order, a dict by name, or a lone array.
        The keywords of `Model.run` go to it, and others are ignored.
        """
        feeds = _by_name([spec.name for spec in self.model.inputs], inputs)
        with jax.enable_x64(True), jax.default_device(self.device):
            results = self.model.run(feeds, **_known_to(Model.run, kwargs))
            return self._outputs(*(_to_numpy(results[spec.name]) for spec in self.model.outputs))


def supports_device(device: str) -> bool:
    """Whether JAX has this device."""
    return _find_device(device) is not None


def prepare(model: onnx.ModelProto, device: str = "CPU", **options: Any) -> BackendRep:
    """Load a model for repeated runs. The keywords of `onnx2jax.load` go to it, and others are ignored."""
    found = _find_device(device)
    if found is None:
        raise UnsupportedError(f'JAX has no device "{device}"; it has {jax.local_devices()}')
    with jax.enable_x64(True), jax.default_device(found):
        return BackendRep(load(model, **_known_to(load, options)), found)


def is_compatible(model: onnx.ModelProto, device: str = "CPU", **options: Any) -> bool:
    """Whether the device exists and the model needs nothing unsupported. An invalid model still raises."""
    try:
        prepare(model, device, **options)
    except UnsupportedError:
        return False
    return True


def run_model(
    model: onnx.ModelProto, inputs: object, device: str = "CPU", **options: Any
) -> tuple[object, ...]:
    """Load a model and run it once."""
    return prepare(model, device, **options).run(inputs, **options)


def _declare(name: str, value: object) -> onnx.ValueInfoProto:
    """A graph input's declaration for `value`. A list of arrays is a sequence, and all else is a tensor."""
    if isinstance(value, list) and value and isinstance(value[0], np.ndarray | jax.Array):
        code = helper.np_dtype_to_tensor_dtype(value[0].dtype)
        return helper.make_tensor_sequence_value_info(name, code, None)
    array = np.asarray(value)
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)


def run_node(
    node: onnx.NodeProto,
    inputs: object,
    device: str = "CPU",
    outputs_info: object = None,
    *,
    opset_version: int | None = None,
    **options: Any,
) -> tuple[object, ...]:
    """Run one node, on a value for each input that it names.

    `opset_version` is that of the node's domain, by default the newest. `outputs_info` is not needed.
    """
    feeds = _by_name([name for name in node.input if name], inputs)
    declared = [_declare(name, value) for name, value in feeds.items()]
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    domain = domain_of(node.domain)
    opsets = {**NEWEST_OPSETS, domain: opset_version or NEWEST_OPSETS.get(domain, 1)}
    model = helper.make_model(
        helper.make_graph([node], node.op_type, declared, outputs),
        opset_imports=[helper.make_opsetid(*opset) for opset in opsets.items()],
    )
    return run_model(model, feeds, device, **options)
