import jax
import numpy as np
import pytest

import onnx2jax
from tests.models import assert_close, f32, integers
from tests.ops.ml.nodes import check_node, floats, load_node, node

POOL = [2, 0, *(0, 1, 1, 1, 2, 0), *(1, 0, 2, 0, 0, 0)]


def vectorizer(as_strings=False, **changes):
    attributes = {
        "mode": "TF",
        "min_gram_length": 1,
        "max_gram_length": 3,
        "max_skip_count": 2,
        "ngram_counts": [0, 2, 8],
        "ngram_indexes": list(range(7)),
        "weights": floats(7),
    }
    pool = {"pool_strings": [*map(str, POOL)]} if as_strings else {"pool_int64s": POOL}
    return node("TfIdfVectorizer", domain="", **attributes | pool | changes)


def tokens(x, as_strings):
    return x.astype(str).astype(object) if as_strings else x


@pytest.mark.parametrize("as_strings", [False, True])
@pytest.mark.parametrize(
    ("shape", "changes"),
    [
        ((3, 12), {}),
        ((12,), {"mode": "IDF"}),
        ((3, 12), {"mode": "TFIDF", "min_gram_length": 2, "max_gram_length": 2, "max_skip_count": 50}),
        ((3, 2), {"ngram_indexes": [8, 1, 0, 3, 2, 5, 4]}),
        ((2, 0), {}),
    ],
)
def test_counts(shape, changes, as_strings):
    check_node(vectorizer(as_strings, **changes), tokens(integers(0, 3, *shape), as_strings))


@pytest.mark.parametrize("as_strings", [False, True])
def test_weights_are_in_the_order_of_the_pool(as_strings):
    changes = {"mode": "TFIDF", "ngram_indexes": [1, 0, 2, 3, 4, 5, 6], "weights": [10.0, *[1.0] * 6]}
    x = tokens(np.array([2, 2]), as_strings)
    check_node(vectorizer(as_strings, **changes), x, want=f32([0, 20, 0, 0, 0, 0, 0]))


def test_integers_jit_and_vmap():
    x = integers(0, 3, 4, 9, dtype=np.int32)
    model = load_node(vectorizer(), x[0])
    assert_close(jax.jit(jax.vmap(model))(x), np.stack([model(row) for row in x]))


def test_a_pool_that_does_not_split():
    with pytest.raises(onnx2jax.InvalidModelError, match="does not split"):
        load_node(vectorizer(ngram_counts=[0, 3, 8]), integers(0, 3, 4))
