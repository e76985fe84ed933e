"""Finds where a sequence repeats itself."""

from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

_LONG_PERIOD = 16


class Periodic(NamedTuple):
    """The items from `start` up to `end`, which repeat every `period` items, at least twice."""

    start: int
    end: int
    period: int


def periodic_parts(items: Iterable[Hashable]) -> list[Periodic]:
    """The longest stretches that repeat, with those that repeat the most items first."""
    numbers: dict[Hashable, int] = {}
    found = list(_stretches([numbers.setdefault(item, len(numbers)) for item in items]))
    long = [x for x in found if x.end - x.start >= 3 * x.period]
    return sorted(found, key=lambda x: (_is_pair_of_runs(x, long), x.start + x.period - x.end))


def _is_pair_of_runs(part: Periodic, long: list[Periodic]) -> bool:
    """Whether it repeats just once, and is mostly a repeat itself, as two stages of a ResNet are."""
    if part.end - part.start >= 3 * part.period or part.period < _LONG_PERIOD:
        return False
    return any(2 * (min(x.end, part.end) - max(x.start, part.start)) > part.period > x.period for x in long)


def _stretches(items: list[int]) -> Iterator[Periodic]:
    """Looks for periods of about 1, 2, 4 and so on, where a window of that size next recurs."""
    windows, size, count = np.array(items, np.int64), 1, len(items)
    while 2 * size <= count:
        order = np.argsort(windows, kind="stable")
        gaps = np.diff(order)
        recurs = (np.diff(windows[order]) == 0) & (gaps >= size) & (gaps < 2 * size)
        reached: dict[int, int] = {}
        for start, period in sorted(zip(order[:-1][recurs].tolist(), gaps[recurs].tolist(), strict=True)):
            if start >= reached.get(period, 0):
                end = start + size
                while start and items[start - 1] == items[start - 1 + period]:
                    start -= 1
                while end + period < count and items[end] == items[end + period]:
                    end += 1
                reached[period] = end
                if end - start >= period:
                    yield Periodic(start, end + period, period)
        windows = np.unique(windows[:-size] * count + windows[size:], return_inverse=True)[1]
        size *= 2
