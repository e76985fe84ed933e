"""Chooses the bounds at which a stage runs, so that few are compiled and little work is wasted."""

import threading
from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache
from operator import le
from typing import TypeAlias

from onnx2jax import core

Bucket: TypeAlias = tuple[int, ...]  # a bound for each symbol

_SMALLEST = 4
_CALL_WORK = 2**18  # what any call costs, in the units of `padding.Work`
_FREE = 1.05  # so much more work is spent on room for later calls
_NEGLIGIBLE = 1.1  # so much more work is never worth a compilation
_INTOLERABLE = 4  # and so much more always is
_MAX_GROWTH = 16  # of a bound that costs next to nothing, over the size that it was made for
# A stage's first calls compile whatever suits them. Later, a bucket must have been missed for long enough.
_EAGER_CALLS, _EAGER_BUCKETS = 16, 6
_COMPILATION = 16  # calls' worth of wasted work
_MAX_BUCKETS = 32


def rounded_up(size: int) -> int:
    """The next size that is a power of two, or one and a half times one."""
    power = 1 << (max(size, _SMALLEST) - 1).bit_length()
    return power * 3 // 4 if size <= power * 3 // 4 and power > _SMALLEST else power


class Buckets:
    """The buckets of one program, and the policy that adds to them. `work` gives its work at some bounds."""

    def __init__(self, work: Callable[[Bucket], float]) -> None:
        self._work = lru_cache(maxsize=1024)(lambda bucket: work(bucket) + _CALL_WORK)
        self._calls = 0
        self._wasted: dict[Bucket, float] = defaultdict(float)  # for want of each bucket
        self.used: list[Bucket] = []
        self._lock = threading.Lock()

    @staticmethod
    def linear(overhead: int) -> "Buckets":
        """Buckets for one size, of a program whose fixed work is that of `overhead` elements."""
        return Buckets(lambda bucket: bucket[0] * _CALL_WORK / overhead)

    def choose(self, sizes: Bucket) -> Bucket:
        with self._lock:
            return self._choose(sizes)

    def _choose(self, sizes: Bucket) -> Bucket:
        self._calls += 1
        own = tuple(map(rounded_up, sizes))
        is_eager = self._calls <= _EAGER_CALLS and len(self.used) < _EAGER_BUCKETS
        best = min((x for x in self.used if all(map(le, sizes, x))), key=self._work, default=None)
        if best is None:
            return self._add(own if is_eager or not self.used else self._covering(own))
        waste = self._work(best) / self._work(own)
        if waste <= _NEGLIGIBLE:
            return best
        self._wasted[own] += waste - 1
        if is_eager or waste > _INTOLERABLE or self._wasted[own] >= _COMPILATION:
            del self._wasted[own]
            return self._add(own)
        return best

    def _covering(self, own: Bucket) -> Bucket:
        """A bucket that also serves all earlier calls, so that few combinations of sizes are compiled."""
        cover = tuple(map(max, own, *self.used))
        return cover if self._work(cover) <= _INTOLERABLE * self._work(own) else own

    def _add(self, own: Bucket) -> Bucket:
        """Adds a bucket. A bound that costs next to nothing is raised, for later calls."""
        bucket, limit = own, _FREE * self._work(own)
        while True:
            before = bucket
            for i, size in enumerate(own):
                larger = core.replaced(bucket, i, rounded_up(bucket[i] + 1))
                if larger[i] <= _MAX_GROWTH * max(size, _MAX_GROWTH) and self._work(larger) <= limit:
                    bucket = larger
            if bucket == before:
                self.used = [*self.used[1 - _MAX_BUCKETS :], bucket]
                return bucket
