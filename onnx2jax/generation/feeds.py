"""The inputs that a decoder makes for itself, from how many tokens came before and how many are new."""

from onnx2jax import core
from onnx2jax.core import InputError, Size, Value
from onnx2jax.core.dtypes import BOOL, INT64
from onnx2jax.generation.conventions import Role
from onnx2jax.reader import Declared


def made_input(x: Declared, role: Role, past: Size, new: Size, *, all_logits: bool) -> Value:
    """Builds an input for one row. It is a constant, so the file's work on it folds into sizes."""
    dtype = x.dtype or (BOOL if role == "use_cache" else INT64)
    is_vector = role in ("mask", "positions")
    declared = ((None, None) if is_vector else (1,)) if x.shape is None else x.shape
    shape = [size if isinstance(size, int) else 1 for size in declared]
    total = past + new
    match role:
        case "mask" if not 1 <= len(shape) <= 2:
            raise InputError(f'input "{x.name}" has rank {len(shape)}, but a mask is [batch, tokens]')
        case "mask" if isinstance(width := declared[-1], int):
            if core.exceeds(total, width):
                raise InputError(f'input "{x.name}" is fixed at {width} tokens, so max_length is too large')
            return core.broadcast_to(core.convert(core.iota(width) < total, dtype), shape)
        case "mask":
            return core.full((*shape[:-1], total), 1, dtype)
        case "positions" if shape:
            return core.broadcast_to(core.convert(core.iota(new) + past, dtype), (*shape[:-1], new))
    numbers: dict[Role, Size] = {
        "positions": past,
        "past_length": past,
        "total_length": total,
        "last_position": total - 1,
        "use_cache": int(past != 0),
        "last_only": new if all_logits else 1,
    }
    return core.broadcast_to(core.convert(core.constant(numbers[role], INT64), dtype), shape)
