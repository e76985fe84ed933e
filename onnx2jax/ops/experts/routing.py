"""How a token chooses its experts, and what share of the result each one gets."""

from math import inf

from onnx2jax import core
from onnx2jax.core import InvalidModelError, Value
from onnx2jax.core.dtypes import BOOL

_MIXER_MARGIN = 0.02  # twice the jitter that Phi-3.5-MoE was trained with, which ONNX Runtime fixes


def route(
    logits: Value, k: int, normalize: int, sparse_mixer: int, weights: Value | None = None
) -> tuple[Value, Value]:
    """The chosen experts and their shares, both [tokens, k].

    The shares come from `weights` if they are given, and otherwise from the softmax of `logits`.
    """
    if not 1 <= k <= logits.shape[1]:
        raise InvalidModelError(f"k is {k}, but must be from 1 to the number of experts, {logits.shape[1]}")
    logits = core.widen(logits)
    best, choices = core.top_k(logits, k)
    if sparse_mixer:
        if k != 2 or weights is not None:
            raise InvalidModelError("use_sparse_mixer needs k=2, and takes no router_weights")
        return choices, _mixer_shares(logits, best, choices)
    if weights is None:
        return choices, core.softmax(best, 1) if normalize else _at(core.softmax(logits, 1), choices)
    core.check_shape("router_weights", weights, logits.shape)
    shares = _at(core.widen(weights), choices)
    if not normalize:
        return choices, shares
    total = core.reduce_sum(shares, 1, keepdims=True)
    return choices, shares / core.where(core.equal(total, 0), inf, total)


def _at(scores: Value, choices: Value) -> Value:
    return core.gather(scores, [choices], 1, batch=1, in_range=True)


def _mixer_shares(logits: Value, best: Value, choices: Value) -> Value:
    """The shares of the sparse mixer: for each choice, a softmax over the free experts that score near it."""
    scores, top = logits[:, None], best[..., None]
    is_far = top - scores > _MIXER_MARGIN * core.maximum(abs(scores), top)
    is_taken = core.one_hot(choices[:, :1], logits.shape[1], 2, BOOL) & core.constant([[False], [True]])
    return 1 / core.reduce_sum(core.exp(core.where(is_far | is_taken, -inf, scores - top)), 2)
