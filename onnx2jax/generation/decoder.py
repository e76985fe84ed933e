"""`Decoder`: a model that generates, with its cache, as pure functions of fixed shapes."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from math import prod
from typing import NoReturn, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from onnx2jax.core import DynamicShapeError, InputError, TensorType, dtypes
from onnx2jax.generation import arguments, programs
from onnx2jax.generation.cache import DecoderCache
from onnx2jax.generation.calls import DecoderSetup
from onnx2jax.generation.conventions import Conventions, detect
from onnx2jax.generation.graphs import DecoderGraphs, RowProgram
from onnx2jax.generation.others import row_types, stacked_others
from onnx2jax.generation.sampling import check_tokens, checked_sampler
from onnx2jax.model import Model
from onnx2jax.runtime.bounded.buckets import Buckets
from onnx2jax.runtime.bounded.resizing import cropped, refitted
from onnx2jax.runtime.executable import Bound, jitted, run_checked
from onnx2jax.runtime.inputs import Tensor, in_trace, is_traced, moving_freely
from onnx2jax.runtime.keys import FIXED_KEY, KEY, SEEDED_KEY, Slots
from onnx2jax.runtime.store import Store, store_for

# The least bound of a prompt or a cache, and how many of its tokens cost as much as the rest of a call.
_PROMPT_SIZES, _CACHE_SIZES = (16, 64), (128, 1024)
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class _Structure:
    """A decoder without its model. It holds the store, which so lasts through JAX's transformations."""

    max_length: int
    conventions: Conventions
    store: Store = field(repr=False)


@jax.tree_util.register_pytree_with_keys_class
class Decoder:
    """Runs a language or speech decoder token by token. It is a pytree, whose leaves are the model's.

    Args:
        model: From `onnx2jax.load`.
        max_length: How many tokens the cache holds: the prompt, and all that follow.
        roles: `{input name: role}`, for inputs whose names do not tell. A role is "tokens", "mask",
            "positions", "past_length", "total_length", "last_position", "use_cache", "last_only" or "other".
        states: `{input name: output name}`, for parts of the cache that it does not pair by itself.
        logits: The name of that output.
    """

    model: Model
    max_length: int
    _static: _Structure

    def __init__(
        self,
        model: Model,
        max_length: int,
        *,
        roles: Mapping[str, str] | None = None,
        states: Mapping[str, str] | None = None,
        logits: str | None = None,
    ) -> None:
        if not isinstance(model, Model):
            raise InputError(f"Decoder takes a model from onnx2jax.load, not {type(model).__name__}")
        if not isinstance(max_length, int | np.integer) or max_length < 2:
            raise InputError(f"max_length is {max_length!r}, but must be an int of at least 2")
        conventions = detect(model._program, roles, states, logits)
        arguments.token_type(model._program, conventions)
        store = store_for((model._program.digest, int(max_length), conventions))
        vars(self).update(
            model=model, max_length=int(max_length), _static=_Structure(int(max_length), conventions, store)
        )

    @moving_freely
    def prefill(
        self,
        ids: ArrayLike,
        lengths: ArrayLike | None = None,
        *,
        rng_key: jax.Array | None = None,
        **others: object,
    ) -> tuple[jax.Array, DecoderCache]:
        """The logits after each prompt's last token, as [batch, vocabulary], and the cache.

        `ids` is [batch, n], padded on the right to the given `lengths`. `others` are the model's remaining
        inputs, such as `encoder_hidden_states`, which the cache carries on. `rng_key` is for a model that
        draws random numbers itself.
        """
        return self._prefill(*self._prompts(ids, lengths), others, self.max_length, rng_key)

    @moving_freely
    def step(
        self, tokens: ArrayLike, cache: DecoderCache, *, rng_key: jax.Array | None = None
    ) -> tuple[jax.Array, DecoderCache]:
        """The logits after one more token for each row, and the next cache.

        Inside a compiled loop, or if `jax.jit` donates it, the cache is updated in place.
        """
        if not isinstance(cache, DecoderCache):
            raise InputError(
                f"step takes the tokens, and then a cache from prefill, not {type(cache).__name__}"
            )
        given = arguments.checked_tokens(self.model._program, "tokens", tokens, self._token, ("batch",))
        if cache.lengths.shape != given.shape[:1]:
            raise InputError(
                f"there are {len(given)} tokens, but the cache has rows {list(cache.lengths.shape)}"
            )
        graphs = self._graphs(cache, self.max_length)
        sizes = {name: x.size // len(given) for name, x in cache.states.items()}
        if sizes != {name: prod(shape) for name, shape in graphs.buffers.items()}:
            raise InputError("the cache is from another model, or from a decoder with another max_length")
        logits, changes = self._run(programs.step, [graphs], None, graphs.step, rng_key, given, cache)
        return logits, programs.updated(cache, changes)

    @moving_freely
    def generate(
        self,
        ids: ArrayLike,
        steps: int,
        lengths: ArrayLike | None = None,
        stop: ArrayLike | Iterable[int] = (),
        temperature: ArrayLike = 0.0,
        top_k: int | None = None,
        top_p: ArrayLike | None = None,
        rng_key: jax.Array | None = None,
        **others: object,
    ) -> jax.Array:
        """The next `steps` tokens of each prompt, as [batch, steps], from one compiled loop.

        A row that reaches a token in `stop` repeats it, and the loop ends once all have. A `temperature`
        above 0 samples, and needs `rng_key`. Under a trace, a row that is not valid gives -1 from there on.
        """
        if not dtypes.is_integer(self._token.dtype) or self._token.shape:
            raise InputError(
                f'generate feeds ids back, but a token of "{self._static.conventions.tokens}" is '
                f"{self._token}. Call step in a loop, and embed each token yourself"
            )
        if not isinstance(steps, int | np.integer) or steps < 0:
            raise InputError(
                f"steps is {steps!r}, but must be an int that is not negative, and static under jit"
            )
        sampler, stops = checked_sampler(temperature, top_k, top_p, rng_key), arguments.checked_stop(stop)
        tokens, counts = self._prompts(ids, lengths)
        longest = tokens.shape[1] if is_traced(counts) else int(counts.max())
        needed = longest + steps - 1  # the last token is never fed
        if needed > self.max_length and not is_traced(counts):
            raise InputError(
                f"a prompt of {longest} tokens and {steps} steps need a max_length of {needed}, "
                f"but it is {self.max_length}"
            )
        if steps == 0:
            return jnp.zeros((len(tokens), 0), np.int32)
        # A step's attention costs as much as the cache is long, so it is no longer than it must be.
        needed = min(max(needed, 2), self.max_length)
        room = min(self._bound("cache", needed, _CACHE_SIZES), self.max_length)
        logits, cache = self._prefill(tokens, counts, others, room, rng_key)
        width = steps if steps == 1 or is_traced(logits) else room  # so that other counts share the program
        graphs, rest = self._graphs(cache, room), (cache, sampler, stops, np.int32(steps))
        step = graphs.step if width > 1 else None
        new = self._run(programs.generate, [graphs, width], None, step, rng_key, logits, *rest)
        if is_traced(new):
            return new[:, :steps]
        new = cropped(new, (len(tokens), steps))
        if new.is_fully_addressable:
            check_tokens(np.asarray(new), np.asarray(counts))
        return new

    @property
    def _token(self) -> TensorType:
        return arguments.token_type(self.model._program, self._static.conventions)

    def _prompts(self, ids: ArrayLike, lengths: ArrayLike | None) -> tuple[Tensor, Tensor]:
        tokens = arguments.checked_tokens(self.model._program, "ids", ids, self._token, ("batch", "length"))
        counts = arguments.checked_lengths(lengths, *tokens.shape[:2])
        if not is_traced(tokens) and not is_traced(counts) and counts.max() > self.max_length:
            raise InputError(f"a prompt has {counts.max()} tokens, but max_length is {self.max_length}")
        return tokens, counts

    def _bound(self, what: str, length: int, sizes: tuple[int, int] = _PROMPT_SIZES) -> int:
        """The bucket for the length of a prompt, a cache or another input."""
        if length == 1 or not self.model._program.options.buckets:
            return length
        buckets = self._static.store.planned((Buckets, what), partial(Buckets.linear, sizes[1]))
        return buckets.choose((max(length, sizes[0]),))[0]

    def _other_bound(self, axis: str, length: int) -> int | None:
        """The bucket for another input's axis, or None for its first size: some never change."""
        is_first = self._static.store.planned(axis, lambda: length) == length
        return None if is_first or not self.model._program.options.buckets else self._bound(axis, length)

    def _prefill(
        self, tokens: Tensor, counts: Tensor, others: Mapping[str, object], room: int, key: object
    ) -> tuple[jax.Array, DecoderCache]:
        program, conventions = self.model._program, self._static.conventions
        stacks, sizes = stacked_others(program, conventions, others, len(tokens), self._other_bound)
        if is_traced(tokens) or is_traced(counts):
            tokens = tokens[:, :room]
        else:
            bound = min(self._bound("prompt", int(counts.max())), room)
            tokens = refitted(tokens, (len(tokens), bound, *tokens.shape[2:]))
        start = DecoderCache({}, stacks, sizes, counts, np.ones(len(tokens), bool))  # type: ignore[arg-type]
        graphs = self._graphs(start, room)
        prompt = graphs.prompt(tokens.shape[1] if graphs.takes_prompts else 1)
        step = None if graphs.takes_prompts or tokens.shape[1] == 1 else graphs.step
        logits, cache = self._run(programs.prefill, [graphs], prompt, step, key, tokens, start)
        if not is_traced(cache.valid_rows) and cache.valid_rows.is_fully_addressable:
            for row in np.flatnonzero(~np.asarray(cache.valid_rows))[:1]:
                self._refuse(graphs, *jax.tree.map(lambda x, row=row: np.asarray(x)[row], (tokens, start)))
        return logits, cache

    def _refuse(self, graphs: DecoderGraphs, tokens: Tensor, row: DecoderCache) -> NoReturn:
        """Raises the error of a prompt whose result is not valid."""
        store, options, length = self._static.store, self.model._program.options, int(row.lengths)
        for piece in [tokens] if graphs.takes_prompts else tokens[:length, None]:
            prompt, keys = graphs.prompt(len(piece)), dict.fromkeys((KEY, SEEDED_KEY), FIXED_KEY)
            tensors, sizes = prompt.inputs(keys, piece, row._replace(lengths=np.minimum(length, len(piece))))
            inputs = [*tensors, np.array(sizes, np.int32)]
            executable = prompt.bounded.executable(store, options)
            run_checked(store, options, executable, self.model._weights, inputs)
        raise DynamicShapeError(
            f"the model cannot run on a prompt of {length} tokens. Call it directly to see why"
        )

    def _graphs(self, cache: DecoderCache, room: int) -> DecoderGraphs:
        program, conventions = self.model._program, self._static.conventions
        others, bounds = row_types(program, cache.others, cache.sizes)
        setup = DecoderSetup(program, conventions, room, self._token, others, bounds, jax.enable_x64.value)
        return self._static.store.planned(setup, partial(DecoderGraphs, setup), 8 * len(program.graph.nodes))

    def _run(
        self,
        function: Callable[..., _Result],
        static: Sequence[object],
        prompt: RowProgram | None,
        step: RowProgram | None,
        key: object,
        rows: Tensor,
        *rest: object,
    ) -> _Result:
        """Compiles and runs a function of `programs`. Weights are prepared outside it, and so only once."""
        store, model, slots = self._static.store, self.model, Slots({}, key)

        def bind(program: RowProgram) -> Bound:
            executable = program.bounded.executable(store, model._program.options)
            return executable.bound(model._weights, [rows], is_direct=not in_trace())

        keys = {slot: slots[slot] for x in (prompt, step) if x for slot in x.call.model.keys}
        bound = [bind(x) if x else None for x in (prompt, step)]
        run = jitted(store, function, static, list(filter(None, bound)), rows.shape)
        return run(programs.Runners(bound[0], bound[1], keys), rows, *rest)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[object, Model]], _Structure]:
        return [(jax.tree_util.GetAttrKey("model"), self.model)], self._static

    @classmethod
    def tree_unflatten(cls, static: _Structure, children: Sequence[Model]) -> "Decoder":
        decoder = object.__new__(cls)
        vars(decoder).update(model=children[0], max_length=static.max_length, _static=static)
        return decoder

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError("a Decoder never changes: make another with Decoder(model, max_length)")

    def __repr__(self) -> str:
        found = self._static.conventions
        inputs = [f"{found.tokens}: tokens", *(f"{name}: {role}" for name, role in found.made)]
        inputs += [f"{name}: other" for name in found.others]
        inputs += [f"{name}: state, from {output}" for name, output in found.states[:4]]
        inputs += [f"... and {len(found.states) - 4} more states"] if found.states[4:] else []
        lines = [f"Decoder(max_length={self.max_length})", *(f"  in  {x}" for x in inputs)]
        return "\n".join([*lines, f"  out {found.logits}: logits"])
