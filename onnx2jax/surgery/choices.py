"""What `load` is told about a file's weights: what to call them, and which of them to train."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Literal, TypeAlias

import jax
import onnx

from onnx2jax.core import InputError
from onnx2jax.core.dtypes import Array
from onnx2jax.expand.roles import DECIDES_SHAPE, FIXED_INPUT, WeightRoles
from onnx2jax.reader import OnnxModel
from onnx2jax.reader.building import Names
from onnx2jax.reader.skeleton import mark, marked_tensors
from onnx2jax.runtime.options import Options
from onnx2jax.runtime.program import Program, warn
from onnx2jax.surgery.patterns import checked_patterns, matches, nearest

Trainable: TypeAlias = Callable[[str], bool] | Literal["learned"] | Sequence[str] | None


def named(model: OnnxModel, arrays: dict[str, Array], names: object) -> tuple[OnnxModel, dict[str, Array]]:
    """Renames the weights as `names=` asks. Tensors keep their names, so a saved file has the old ones."""
    if not isinstance(names, str) or names not in ("file", "module"):
        raise InputError(f'names={names!r} is neither "file" nor "module"')
    if names == "file":
        return model, arrays
    from onnx2jax.surgery.names import module_names

    new = module_names(model)
    others = Names(new.values())  # those in a function that is not inlined
    new |= {name: others.new(name) for name in arrays if name not in new}
    proto = onnx.ModelProto.FromString(model.skeleton)
    for name, tensor in marked_tensors(proto):
        mark(tensor, new[name])
    weights = {tensor: new[name] for tensor, name in model.weights.items()}
    model = replace(model, skeleton=proto.SerializeToString(deterministic=True), weights=weights)
    return model, {new[name]: array for name, array in arrays.items()}


def program_with_params(
    model: OnnxModel, arrays: Mapping[str, Array], options: Options, trainable: Trainable
) -> Program:
    """The program whose params are those that `trainable` chooses."""
    if trainable is None or (isinstance(trainable, str) and trainable == "learned"):
        return Program.create(model, arrays, options, None)
    if callable(trainable):
        return _by_function(model, arrays, options, trainable)
    if not isinstance(trainable, Iterable) or isinstance(trainable, str):
        raise InputError(
            f'trainable={trainable!r} is not a list of patterns, "learned", or a function from a '
            "weight's name to True or False"
        )
    patterns = (given := tuple(trainable)) and checked_patterns("trainable=", given)
    learned = Program.create(model, arrays, options, None).roles
    chosen = {name for pattern in patterns for name in _matching_weights(pattern, learned)}
    return Program.create(model, arrays, options, chosen.__contains__)


def _matching_weights(pattern: str, learned: WeightRoles) -> list[str]:
    """The learned weights that match, or failing that other float ones. A statistic needs its exact name."""
    if learned.reasons.get(pattern) == DECIDES_SHAPE:
        raise InputError(f'trainable= names "{pattern}", which decides a shape and so cannot be trained')
    if pattern in learned.reasons:
        return [pattern]
    others = [name for name, why in learned.reasons.items() if why not in (DECIDES_SHAPE, FIXED_INPUT)]
    if found := matches(pattern, learned.params) or matches(pattern, others):
        return found
    close = nearest(pattern, [*learned.params, *others])
    raise InputError(f'trainable= has "{pattern}", which matches no param; {close}')


def _by_function(
    model: OnnxModel, arrays: Mapping[str, Array], options: Options, trainable: Callable[[str], bool]
) -> Program:
    asked: list[str] = []

    def noting(name: str) -> bool:
        asked.append(name)
        return trainable(name)

    program = Program.create(model, arrays, options, noting)
    if asked and not program.roles.params:
        warn(
            f"trainable= is true of no weight, so the model has no params; "
            f"{nearest(_words(trainable), asked)}. If that is meant, pass trainable=[]"
        )
    return program


def _words(function: Callable[[str], bool]) -> str:
    """The strings in a function's code, which are likely the names that it looks for."""
    constants = getattr(getattr(function, "__code__", None), "co_consts", ())
    return " ".join(x for x in jax.tree.leaves(constants) if isinstance(x, str))
