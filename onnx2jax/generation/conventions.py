"""Works out what a decoder's inputs are for: which are the tokens, the mask, the positions and the cache."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, TypeAlias, cast, get_args

from onnx2jax.core import InputError, dtypes
from onnx2jax.generation.pairing import paired_states
from onnx2jax.reader import Declared
from onnx2jax.runtime.options import checked_dict
from onnx2jax.runtime.program import Program, check_names

Role: TypeAlias = Literal[
    "tokens", "mask", "positions", "past_length", "total_length", "last_position", "use_cache", "last_only",
    "other",
]  # fmt: skip

# What exporters call them. Where several names fit the tokens, the first one wins.
_TOKENS = ("decoder_input_ids", "decoder_inputs_embeds", "input_ids", "inputs_embeds", "tokens", "token_ids")
_NAMES: Mapping[Role, str] = {
    "mask": "(attention|attn)_mask",
    "positions": "position_ids?|positions?|cache_positions?|input_pos",
    "past_length": "past_(seq(uence)?_)?len(gth)?|start_pos|offset|write_indices",
    "total_length": "total_(seq(uence)?_)?len(gth)?|nonpad_kv_seqlen",
    "last_position": "seqlens_k",
    "use_cache": "use_cache(_branch)?|use_past",
    "last_only": "(num_)?logits_to_keep",
}


@dataclass(frozen=True)
class Conventions:
    """What each input is: the tokens, a state, one that is `made` from the count of tokens, or the user's."""

    tokens: str
    made: tuple[tuple[str, Role], ...]
    states: tuple[tuple[str, str], ...]  # each input, and the output that is its next value
    others: tuple[str, ...]
    logits: str


def detect(
    program: Program, roles: Mapping[str, str] | None, states: Mapping[str, str] | None, logits: str | None
) -> Conventions:
    """Finds a file's conventions from its names, types and graph, where the user has not given them."""
    inputs, outputs = program.accepted, [y.name for y in program.graph.outputs]
    named, pairs = _checked_roles(roles, inputs), dict(checked_dict("states", states))
    check_names("states= names an unknown input,", pairs, inputs)
    check_names("states= names an unknown output,", pairs.values(), outputs)
    check_names("logits= names an unknown output,", [] if logits is None else [logits], outputs)
    if both := named.keys() & pairs.keys():
        raise InputError(f'input "{min(both)}" is in both roles= and states=')

    def unnamed() -> list[Declared]:
        return [x for x in inputs.values() if x.name not in named and x.name not in pairs]

    tokens = [name for name, role in named.items() if role == "tokens"]
    tokens = tokens or [name for name in _TOKENS if name in {x.name for x in unnamed()}][:1]
    named |= dict.fromkeys(tokens, "tokens")
    # Beside "decoder_input_ids", a plain "attention_mask" is the encoder's.
    prefix = "decoder_" if any(name.startswith("decoder_") for name in tokens) else ""
    named |= dict(_roles_by_name(unnamed(), prefix, set(named.values())))
    free = [y for y in program.graph.outputs if y.name not in (*pairs.values(), logits)]
    pairs |= paired_states(program.graph, unnamed(), [y for y in free if "logits" not in y.name.lower()])
    tokens = tokens or [x.name for x in unnamed() if _could_be_tokens(x)]
    if len(tokens) != 1:
        raise InputError(
            f"cannot tell which input takes the tokens, among {_listed(tokens or inputs)}. "
            'Name one with Decoder(..., roles={name: "tokens"})'
        )
    made = tuple((name, role) for name, role in named.items() if role not in ("tokens", "other"))
    taken = {*tokens, *dict(made), *pairs}
    return Conventions(
        tokens[0],
        made,
        tuple((name, pairs[name]) for name in inputs if name in pairs),
        tuple(name for name in inputs if name not in taken),
        logits or _logits([name for name in outputs if name not in pairs.values()]),
    )


def batch_axis(x: Declared, tokens: Declared) -> int | None:
    """The batch axis of an input: the one named as the tokens' is, or else the first that could be it."""
    batch = tokens.shape[0] if tokens.shape else None
    if x.shape is None:
        return 0
    if isinstance(batch, str) and batch in x.shape:
        return x.shape.index(batch)
    fits = (size == 1 or not (batch == 1 or isinstance(size, int)) for size in x.shape)
    return next((axis for axis, fit in enumerate(fits) if fit), None)


def _checked_roles(roles: Mapping[str, str] | None, inputs: Collection[str]) -> dict[str, Role]:
    given = checked_dict("roles", roles)
    check_names("roles= names an unknown input,", given, inputs)
    if wrong := [role for role in given.values() if role not in get_args(Role)]:
        raise InputError(f"roles= holds {wrong[0]!r}, which is not one of {_listed(get_args(Role))}")
    return cast(dict[str, Role], dict(given))


def _roles_by_name(inputs: list[Declared], prefix: str, named: set[Role]) -> Iterator[tuple[str, Role]]:
    for x in inputs:
        for role, pattern in _NAMES.items():
            if role == "mask":  # one with more axes may be a bias to add, and nothing says so
                start, fits = f"({prefix}|decoder_)", "mask" not in named and len(x.shape or ()) <= 2
            else:
                start, fits = "(decoder_)?", not _is_float(x)
            if fits and re.fullmatch(f"{start}({pattern})", x.name):
                yield x.name, role


def _is_float(x: Declared) -> bool:
    return x.dtype is not None and dtypes.is_float(x.dtype)


def _could_be_tokens(x: Declared) -> bool:
    return x.dtype is not None and dtypes.is_integer(x.dtype) and (x.shape is None or len(x.shape) == 2)


def _logits(outputs: list[str]) -> str:
    if not outputs:
        raise InputError("every output of the model is a part of its cache, so there are no logits")
    return next((name for name in outputs if "logits" in name.lower()), outputs[0])


def _listed(names: Collection[str]) -> str:
    return ", ".join(f'"{name}"' for name in list(names)[:10]) + (" ..." if len(names) > 10 else "")
