"""The path of a repeated direct call: one look-up by the arguments' types, then the compiled program."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeAlias, cast

import jax
import numpy as np

from onnx2jax.core import TensorType
from onnx2jax.runtime.call import Runtime
from onnx2jax.runtime.inputs import Arguments, Tensor, converted
from onnx2jax.runtime.plan import MAX_SIGNATURES, Step
from onnx2jax.runtime.stage import DeviceStage, target_of
from onnx2jax.runtime.weights import Weights

Shortcut: TypeAlias = Callable[..., Sequence[object]]
_Tracer = jax.core.Tracer


class Shortcuts:
    """Calls a model, and remembers for each kind of call that is a single program how to skip the checks."""

    def __init__(self, runtime: Runtime, weights: Weights) -> None:
        self._runtime, self._weights = runtime, weights
        self._known: dict[Hashable, Shortcut] = {}

    def call(self, args: Sequence[object], kwargs: Mapping[str, object], key: object) -> Sequence[object]:
        given = (*args, *kwargs.values()) if kwargs else args
        signature = _signature(given, kwargs) if key is None else None
        if (shortcut := self._known.get(signature)) is not None:
            outputs = shortcut(*given)
            if not isinstance(outputs[0], _Tracer):  # or else a trace is on, and its target is unknown
                return outputs
        inputs = self._runtime.named(args, kwargs)
        arguments = self._runtime.arguments(inputs)
        outputs, steps = self._runtime.call(self._weights, arguments, key)
        if signature is not None and (shortcut := self._shortcut(inputs, arguments, steps, outputs)):
            if len(self._known) >= MAX_SIGNATURES:
                self._known = {}
            self._known[signature] = shortcut
        return outputs

    def _shortcut(
        self,
        inputs: Mapping[str, object],
        arguments: Arguments,
        steps: Sequence[Step],
        outputs: Sequence[object],
    ) -> Shortcut | None:
        if len(steps) != 1 or not isinstance(stage := steps[0].stage, DeviceStage):
            return None
        types = {name: form for name, form in arguments.forms.items() if isinstance(form, TensorType)}
        results = arguments.arrays[len(types) + 1 :]  # after the inputs and the key
        if steps[0].reads or steps[0].uses_key or self._weights.any_traced() or types.keys() != inputs.keys():
            return None
        if not outputs or list(map(id, results)) != list(map(id, outputs)):
            return None
        program = stage.bound(self._weights, target_of((*inputs.values(), *self._weights.arrays.values())))
        names, context = list(types), self._runtime.program.options.context
        order = [list(inputs).index(names[cast(int, place)]) for place in steps[0].operands]
        checked = dict(zip(names, arguments.arrays, strict=False))
        conversions = [(i, name) for i, (name, x) in enumerate(inputs.items()) if x is not checked[name]]
        if not conversions and order == list(range(len(inputs))):
            return program

        def shortcut(*given: Tensor) -> Sequence[object]:
            arrays = list(given)
            for i, name in conversions:
                arrays[i] = converted(name, arrays[i], types[name].dtype, context)
            return program(*[arrays[i] for i in order])

        return shortcut


def _signature(given: Sequence[object], kwargs: Mapping[str, object]) -> Hashable:
    """All that the checks and the choice of target depend on, or None unless all are concrete arrays."""
    parts: list[object] = [jax.enable_x64.value, jax.default_device.value, *kwargs]
    for x in given:
        if type(x) is np.ndarray:
            parts += x.shape, x.dtype
        elif not isinstance(x, _Tracer) and isinstance(x, jax.Array):
            parts += x.aval, x.sharding
        else:
            return None
    return tuple(parts)
