"""Judges which float tensors of a file were learned, and says why each other one was not.

The evidence, from the strongest to the weakest:

1. what no optimizer may touch: fill values, computed tables, whole exponents, epsilons and
   quantization scales;
2. the list of parameters that PyTorch's dynamo exporter leaves in the file;
3. whether the tensor stands where a layer has its weight or its bias;
4. its name, its use and its values together.

A tensor that nothing speaks against counts as learned.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from onnx2jax.core.dtypes import Array
from onnx2jax.expand import literals
from onnx2jax.expand.layers import Use
from onnx2jax.expand.nodes import Operators
from onnx2jax.expand.tables import is_computed_table
from onnx2jax.expand.uses import Uses
from onnx2jax.expand.weight_names import WeightName
from onnx2jax.reader import OnnxModel
from onnx2jax.reader.exporters import Notes, tidied

_FILL = "a mask or a fill value"
_TABLE = "a table that a formula gave"
_NUMBER = "a number in a formula"
_BOUND = "a bound or a threshold"
_STATISTIC = "a statistic"
_SOURCE = "a constant of the source code"
_MIN_GRID = 8  # fewer round numbers, under a name that a person chose, may well be a toy weight


@dataclass(frozen=True)
class _Tensor:
    key: str  # its weight's name
    stored_as: str  # its own name in the file
    name: WeightName
    values: Array
    uses: Sequence[Use]


class Judge:
    """Decides which float weights were learned.

    It looks at the whole file, so the answers do not depend on the outputs or names that `load` is given.
    """

    def __init__(self, model: OnnxModel, arrays: Mapping[str, Array], custom: Operators) -> None:
        self._arrays, self._notes, self._uses = arrays, Notes(model), Uses(model, arrays, custom)
        self._tensors: dict[str, list[str]] = {}
        for tensor, key in model.weights.items():
            self._tensors.setdefault(key, []).append(tensor)

    def why_not_learned(self, key: str) -> str | None:
        """The reason why a weight does not count as learned, such as "an epsilon", or None if it does."""
        x = self._tensor(key)
        with np.errstate(all="ignore"):
            if reason := self._why_untrainable(x):
                return reason
            if (is_parameter := self._is_parameter(x.stored_as)) is not None:
                return None if is_parameter else self._by_evidence(x) or "not a parameter in PyTorch"
            return self._by_evidence(x)

    def _tensor(self, key: str) -> _Tensor:
        tensors = self._tensors[key]
        name = WeightName.of(tensors[0], is_from_pytorch=self._notes.is_from_pytorch)
        return _Tensor(key, tidied(tensors[0]), name, self._arrays[key], self._uses.of(tensors))

    def _why_untrainable(self, x: _Tensor) -> str | None:
        uses, values = self._uses, x.values
        if not any(uses.is_layer(use, values) for use in x.uses) and literals.is_fill(values):
            return _FILL
        # This spares most weights the slower tests. The tables in products, such as a DFT, start smoothly.
        is_plain_weight = values.ndim == 1 or any(map(uses.is_product, x.uses))
        if not (is_plain_weight and literals.starts_like_noise(values)) and is_computed_table(values):
            return _TABLE
        if any(uses.is_exponent(use) and uses.has_signed_base(use) for use in x.uses) and literals.is_whole(
            values
        ):
            return "an exponent"
        if any(map(uses.scales_integers, x.uses)):
            return "a quantization scale"
        is_added = (use for use in x.uses if use.node.op_type in ("Add", "Clip", "Max"))
        if literals.is_tiny(values) and any(map(uses.must_stay_positive, is_added)):
            return "an epsilon"
        return None

    def _is_parameter(self, name: str) -> bool | None:
        """Whether PyTorch's notes call the tensor a parameter, or folded from one. None without a note."""
        notes = self._notes
        if self._lists_parameters and (name in notes.state or notes.sources.get(name)):
            return notes.parameter_behind(name) is not None
        return None

    @cached_property
    def _lists_parameters(self) -> bool:
        return any(x.is_parameter for x in self._notes.state.values())

    def _is_constant_node(self, x: _Tensor) -> bool:
        """Whether PyTorch wrote `x` as a Constant node, which another tool may have made an initializer."""
        notes, name = self._notes, x.name
        return name.says_constant_node or (
            name.is_made_up and notes.is_from_pytorch and x.key in notes.constant_nodes
        )

    @cached_property
    def _keeps_parameters_apart(self) -> bool:
        """Whether the file stores its parameters in another way than as Constant nodes.

        That is false for a frozen TorchScript module, whose weights are Constant nodes too.
        """
        tensors = map(self._tensor, self._tensors)
        return any(not self._is_constant_node(x) and any(map(self._uses.is_product, x.uses)) for x in tensors)

    def _by_evidence(self, x: _Tensor) -> str | None:
        uses, name, values = self._uses, x.name, x.values
        if values.size == 0:
            return "empty"
        if self._is_constant_node(x) and self._keeps_parameters_apart:
            return _SOURCE
        if any(map(uses.is_rotary_table, x.uses)) or self._is_frequencies(x):
            return _TABLE
        if any(map(uses.is_product, x.uses)):
            return "a fixed filter" if not name.says_learned and literals.is_fixed_filter(values) else None
        if name.says_fixed:
            return "a statistic, a mask or a table, by its name"
        if name.says_filled and literals.is_uniform(values):
            return _FILL
        if name.is_made_up and literals.is_uniform(values) and any(map(uses.is_spelled_group_norm, x.uses)):
            return _SOURCE
        if any(uses.is_layer(use, values) for use in x.uses):
            return None
        if x.uses and all(map(uses.is_comparison, x.uses)):
            return _BOUND
        return self._why_not_number(x) if values.size == 1 else self._why_not_array(x)

    def _is_frequencies(self, x: _Tensor) -> bool:
        """Whether `x` holds rotary frequencies, which may be too few to tell by their values alone."""
        if x.values.size < 2 or x.values.flat[0] != 1 or x.name.says_learned:
            return False
        flat = x.values.ravel().astype(np.float64)
        return bool(flat[-1] > 0 and (np.diff(flat) < 0).all()) and any(map(self._uses.is_angle, x.uses))

    def _why_not_number(self, x: _Tensor) -> str | None:
        uses, name, value = self._uses, x.name, x.values
        if literals.is_mathematical(value) and (value.dtype.itemsize > 2 or not name.says_learned):
            return _NUMBER
        if name.words[-1:] in (("eps",), ("epsilon",)) and literals.is_tiny(value):
            return "an epsilon"
        is_scale = name.words[-1:] in (("scale",), ("scaling",)) and not {"log", "logit"} & {*name.words}
        if (is_scale or not (name.says_learned or name.is_attribute)) and literals.is_root(value):
            if any(map(uses.scales_scores, x.uses)):
                return "an attention scale"
            if not literals.is_whole(value.astype(np.float64) * 16):
                return _NUMBER
        if name.says_learned:
            return None
        if name.is_made_up and any(map(uses.normalises_input, x.uses)):
            return _NUMBER
        is_plain = literals.is_plain(value)
        if x.uses and all(map(uses.is_setting, x.uses)) and (is_plain or not name.is_attribute):
            return _BOUND
        # A folded parameter gets the same kind of name as a number, but only once it has been given axes.
        is_number = name.says_number and value.ndim == 0 and (not name.is_shared or literals.is_short(value))
        if is_number or (is_plain and not self._may_be_untrained(x)):
            return "an exponent" if any(map(uses.is_exponent, x.uses)) else _NUMBER
        return None

    def _may_be_untrained(self, x: _Tensor) -> bool:
        """Whether `x` comes from a module's state, so that round values may be its initial ones."""
        # The TorchScript exporter writes numbers as nodes, and folded parameters as initializers.
        is_folded = x.stored_as.startswith("onnx::") and x.values.ndim > 0 and not self._is_constant_node(x)
        return x.name.is_attribute or (is_folded and self._notes.is_from_pytorch)

    def _why_not_array(self, x: _Tensor) -> str | None:
        uses, name, values = self._uses, x.name, x.values
        if name.says_learned:
            return None
        if any(map(uses.is_under_root, x.uses)):
            return _STATISTIC
        is_vector = max(values.shape) == values.size
        if name.is_made_up and is_vector and any(map(uses.normalises_input, x.uses)):
            return _STATISTIC
        if x.uses and name.is_made_up and all(use.node.op_type in ("Cos", "Sin") for use in x.uses):
            return _TABLE
        if literals.is_uniform(values):
            is_set = bool(x.uses) and not name.is_attribute and all(map(uses.is_setting, x.uses))
            is_mask = not (is_vector or self._may_be_untrained(x)) and any(map(uses.shifts_scores, x.uses))
            return _FILL if is_set or is_mask else None
        if (name.is_made_up or name.is_attribute or values.size >= _MIN_GRID) and literals.is_grid(values):
            return "a grid of round numbers"
        return None
