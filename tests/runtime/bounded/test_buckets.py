from math import prod

import numpy as np

from onnx2jax.runtime.bounded.buckets import Buckets, rounded_up


def heavy(bucket):
    return 1e9 * prod(bucket)


def chosen(buckets, stream):
    result = [buckets.choose(tuple(map(int, sizes))) for sizes in stream]
    assert (np.array(result) >= stream).all()
    return np.array(result)


def test_the_grid_has_two_steps_to_an_octave():
    assert sorted(set(map(rounded_up, range(100)))) == [4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128]


def test_a_long_stream_ends_up_wasting_little():
    stream = np.random.default_rng(0).integers(16, 512, (1000, 1))
    buckets = chosen(Buckets(heavy), stream)
    assert len(np.unique(buckets)) <= 11 and buckets[500:].sum() < 1.25 * stream[500:].sum()


def test_two_symbols_do_not_cost_the_square_of_the_compilations():
    stream = np.random.default_rng(0).integers(64, 1024, (64, 2))
    buckets = chosen(Buckets(heavy), stream)
    assert len(np.unique(buckets, axis=0)) <= 12 < len({tuple(map(rounded_up, x.tolist())) for x in stream})
    assert buckets.prod(1).sum() < 2.5 * stream.prod(1).sum()


def test_a_size_that_costs_little_gets_one_roomy_bucket():
    assert len(np.unique(chosen(Buckets(lambda bucket: 1e9 + bucket[0]), np.arange(100)[:, None]))) == 1


def test_one_huge_call_does_not_slow_the_later_ones():
    assert chosen(Buckets(heavy), [[10_000]] * 20 + [[10]])[-1] == 12
