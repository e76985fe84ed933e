"""LinearAttention: a matrix of state for each head, updated token by token."""

from onnx2jax import core
from onnx2jax.core import InvalidModelError, Value
from onnx2jax.ops.attention.dot_product import divide_evenly, scale_queries, unpack_heads
from onnx2jax.ops.registry import operator

_RULES = {"linear": (), "gated": ("decay",), "delta": ("beta",), "gated_delta": ("decay", "beta")}
_HEADS = ((0, 1), (0, 1))  # the batch axes of a product with the state


def gates_of(update_rule: str) -> tuple[str, ...]:
    core.check_choice("update_rule", update_rule, _RULES)
    return _RULES[update_rule]


def check_gates(update_rule: str, **gates: Value | None) -> None:
    for name, gate in gates.items():
        if (gate is None) == (name in gates_of(update_rule)):
            verb = "needs" if gate is None else "takes no"
            raise InvalidModelError(f"the update_rule {update_rule!r} {verb} {name}")


def repeat_heads(x: Value, heads: int) -> Value:
    batch, length, have, size = x.shape
    repeated = (batch, length, have, divide_evenly("value heads", heads, have), size)
    return core.reshape(core.broadcast_to(x, repeated, (0, 1, 2, 4)), (batch, length, heads, size))


def _recur(state: Value, tokens: dict[str, Value], latest: int, keep_states: bool) -> list[Value]:
    """Updates the state token by token. Each of `tokens` is [batch, time, heads, ...].

    It returns the outputs, the `latest` states and, with `keep_states`, the state after every token.
    """

    def step(*own: Value) -> list[Value]:
        state, slices = own[0], own[latest:]
        token = dict(zip(tokens, slices, strict=True))
        key, update = token["key"], token["value"]
        if "retained" in token:
            state *= token["retained"][..., None]
        if "beta" in token:
            update = token["beta"] * (update - core.dot(key, state, ([2], [2]), _HEADS))
        state += key[..., None] * update[..., None, :]
        output = core.dot(token["query"], state, ([3], [2]), _HEADS)
        return [state, *own[: latest - 1], output, *[state] * keep_states]

    by_time = [core.moveaxis(x, 1, 0) for x in tokens.values()]
    results = core.scan(step, [state] * latest, by_time, by_time[0].shape[0])
    y, *every = (core.moveaxis(x, 0, 1) for x in results[latest:])
    return [y, *results[:latest], *every]


def attend_linearly(
    q: Value,
    k: Value,
    v: Value,
    past_state: Value,
    decay: Value | None,
    beta: Value | None,
    *,
    latest: int = 1,
    keep_states: bool = False,
) -> list[Value]:
    """Runs linear attention, and returns its packed output and its `latest` states, the last one first.

    With `keep_states` it also returns the state after every token. The scaled `q`, `k` and `v` are [batch,
    time, heads, size]. `q` may have a multiple of the others' heads.
    """
    (batch, length, heads, value_size), key_size = v.shape, q.shape[3]
    group = divide_evenly("query heads", q.shape[2], heads)
    tokens = {"query": core.reshape(q, (batch, length, heads, group, key_size)), "key": k, "value": v}
    if decay is not None:
        retained = core.exp(unpack_heads("decay", core.widen(decay), int(heads)))
        if retained.shape[3] != 1:
            retained = core.broadcast_to(retained, k.shape)
        tokens["retained"] = retained
    if beta is not None:
        core.check_rank("beta", beta, 3)
        tokens["beta"] = core.broadcast_to(core.widen(beta), (batch, length, heads))[..., None]
    core.check_shape("past_state", past_state, (batch, heads, key_size, value_size))

    y, *states = _recur(core.convert(past_state, q.dtype), tokens, latest, keep_states)
    y = core.reshape(y, (batch, length, heads * group * value_size))
    return [y, *(core.convert(x, past_state.dtype) for x in states)]


@operator("LinearAttention", since=27)
def linear_attention(
    query: Value,
    key: Value,
    value: Value,
    past_state: Value | None = None,
    decay: Value | None = None,
    beta: Value | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    v_num_heads: int = 0,
    update_rule: str = "gated_delta",
    scale: float = 0.0,
    chunk_size: int = 64,
    output_count: int = 2,
) -> list[Value]:
    """Attention through a recurrent state. `chunk_size` is a tuning hint, and changes no result."""
    check_gates(update_rule, decay=decay, beta=beta)
    if v_num_heads and q_num_heads != kv_num_heads:
        raise InvalidModelError(f"with v_num_heads, {q_num_heads=} must equal {kv_num_heads=}")
    heads = v_num_heads or kv_num_heads
    q = scale_queries(unpack_heads("query", core.widen(query), q_num_heads), scale or None)
    k = unpack_heads("key", core.widen(key), kv_num_heads)
    v = unpack_heads("value", core.widen(value), heads)
    (batch, length, _, key_size), value_size = q.shape, v.shape[3]
    core.check_shape("key", key, (batch, length, kv_num_heads * key_size))
    core.check_shape("value", value, (batch, length, heads * value_size))
    if v_num_heads:
        q, k = repeat_heads(q, heads), repeat_heads(k, heads)
    if past_state is None:
        past_state = core.full((batch, heads, key_size, value_size), 0, query.dtype)
    y, *states = attend_linearly(q, k, v, past_state, decay, beta, keep_states=output_count > 2)
    return [core.convert(y, query.dtype), *states]
