"""Draws cases and checks them in packs, since one compilation for many is far cheaper than one for each.

In place of shrinking, a pack that fails is tried again a case at a time.
"""

import zlib

import jax
import numpy as np

from tests.crashes import Crash
from tests.differential.case import Case, Excluded
from tests.differential.oracle import Unanswered, consult

OPSETS = (7, 9, 10, 11, 12, 13, 14, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25)
PACK_SIZE = 25
_MAX_DRAWS = 200  # for one case


def draw_pack(makers, rng, tally, size, opsets):
    """Cases of one opset, each with its expected outputs."""
    opset = int(rng.choice(opsets))
    return [_draw(makers, rng, tally, opset, f"c{i}_") for i in range(size)]


def _draw(makers, rng, tally, opset, prefix):
    for _ in range(_MAX_DRAWS):
        case = Case(rng, opset, prefix)
        try:
            case.pick(*makers)(case)
            consult(case)
        except Excluded:
            tally["draws excluded, each for its stated reason"] += 1
        except Unanswered:
            tally["draws that ONNX Runtime cannot run"] += 1
        else:
            return case
    raise AssertionError(f"{_MAX_DRAWS} draws at opset {opset} gave no case")


def verify(check, makers, seed, tally, size=PACK_SIZE, opsets=OPSETS, packs=1):
    """Gives `check` packs of cases from `makers`. A failure shows the guilty one as ONNX text."""
    salt = zlib.crc32(" ".join(f.__name__ for f in (check, *makers)).encode())  # tests share their seeds
    rng = np.random.default_rng([seed, salt])
    for _ in range(packs):
        _check_pack(check, draw_pack(makers, rng, tally, size, opsets))
        tally["model cases compared"] += size


def _check_pack(check, cases):
    try:
        check(cases)
    except (Exception, Crash):
        for case in cases:
            try:
                check([case])
            except (Exception, Crash) as error:
                raise AssertionError(f"{error}\n\nin this case:\n{case}") from error
        raise
    finally:
        jax.clear_caches()
