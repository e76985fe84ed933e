"""The operator TfIdfVectorizer, which counts how often each of a fixed list of n-grams occurs.

Strings are counted on the host, and integers in the compiled program.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnx2jax import core
from onnx2jax.core import InvalidModelError, Value
from onnx2jax.core.dtypes import FLOAT32, INT32, INT64, STRING, Array
from onnx2jax.ops.attributes import as_indices, check_length, one_of
from onnx2jax.ops.registry import operator
from onnx2jax.ops.text.host_arrays import host_array
from onnx2jax.ops.text.key_lookup import find_rows


@dataclass(frozen=True, eq=False)
class _Grams:
    """The n-grams of one length, with the output column and the weight of each."""

    items: Array  # [count, n]
    columns: Array
    weights: Array
    max_stride: int


@operator("TfIdfVectorizer", since=9)
def tfidf_vectorizer(
    x: Value,
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: str,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] = (),
) -> Value:
    core.check_choice("mode", mode, ("TF", "IDF", "TFIDF"))
    core.check_rank("the input", x, 1, 2)
    if not 1 <= min_gram_length <= max_gram_length or max_skip_count < 0:
        raise InvalidModelError(
            f"no n-gram has {min_gram_length} to {max_gram_length} items and {max_skip_count} skips"
        )
    pool = one_of(pool_int64s=pool_int64s, pool_strings=pool_strings)
    core.check_kind(f"a pool of {core.dtypes.dtype_name(pool.dtype)}", x.type, pool.dtype.kind)
    by_length = _split_pool(pool, ngram_counts)
    ends = np.cumsum([len(items) for items in by_length])
    columns = as_indices("ngram_indexes", ngram_indexes)
    check_length("ngram_indexes", columns, int(ends[-1]))
    check_length("weights", weights, 0, len(columns))
    scales = np.array(weights if weights and mode != "TF" else np.ones(len(columns)), FLOAT32)
    grams = []
    for n, (items, end) in enumerate(zip(by_length, ends, strict=True), start=1):
        if min_gram_length <= n <= max_gram_length and len(items):
            own = slice(end - len(items), end)
            grams.append(_Grams(items, columns[own], scales[own], max_skip_count + 1 if n > 1 else 1))
    count = _count_strings if x.dtype == STRING else _count_integers
    y = count(x if x.rank == 2 else x[None], grams, int(columns.max()) + 1, only_once=mode == "IDF")
    return y if x.rank == 2 else y[0]


def _split_pool(pool: Array, starts: Sequence[int]) -> list[Array]:
    """The unigrams, the bigrams and so on, each as a matrix."""
    sizes = np.diff([*starts, len(pool)])
    if not starts or starts[0] != 0 or (sizes < 0).any() or (sizes % np.arange(1, len(sizes) + 1)).any():
        raise InvalidModelError(f"ngram_counts {list(starts)} does not split {len(pool)} items into n-grams")
    return [items.reshape(-1, n) for n, items in enumerate(np.split(pool, starts[1:]), start=1)]


def _count_integers(x: Value, grams: Sequence[_Grams], width: int, *, only_once: bool) -> Value:
    x, (rows, length) = core.convert(x, INT64), x.shape
    y = core.full((rows, width), 0, FLOAT32)
    if length == 0:
        return y
    for group in grams:
        count, n = group.items.shape
        strides = core.iota(int(min(group.max_stride, core.bounds(length)[1])), INT32)[:, None] + 1
        places = [core.iota(length, INT32) + strides * i for i in range(n)]
        items = [core.gather(x, [core.minimum(place, length - 1)], 1, in_range=True) for place in places]
        found = core.where(places[-1] < length, find_rows(items, group.items), count)
        # One more entry, for no match, has a column that the scatter drops.
        column = core.gather(core.constant(np.append(group.columns, [width]), INT32), [found], in_range=True)
        weight = core.gather(core.constant(np.pad(group.weights, (0, 1)), FLOAT32), [found], in_range=True)
        y = core.scatter(y, [column], weight, 1, batch=1, mode="set" if only_once else "add")
    return y


def _count_strings(x: Value, grams: Sequence[_Grams], width: int, *, only_once: bool) -> Value:
    numbers = [{tuple(gram): i for i, gram in enumerate(group.items.tolist())} for group in grams]

    def count(documents: Array) -> Array:
        y = np.zeros((len(documents), width), FLOAT32)
        for row, words in zip(y, documents.tolist(), strict=True):
            for group, number in zip(grams, numbers, strict=True):
                found = [
                    number[gram]
                    for stride in range(1, min(group.max_stride, len(words)) + 1)
                    for gram in zip(*(words[i * stride :] for i in range(group.items.shape[1])), strict=False)
                    if gram in number
                ]
                if only_once:
                    row[group.columns[found]] = group.weights[found]
                else:
                    np.add.at(row, group.columns[found], group.weights[found])
        return y

    return host_array(count, x, FLOAT32, (x.shape[0], width))
