"""Draws cases and checks them in packs, since one compilation for many is far cheaper than one for each.

Hypothesis draws a pack's seed. In place of shrinking, a pack that fails is tried again a case at a time.
"""

import zlib

import jax
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.differential.case import Case, Excluded, feeds, packed
from tests.models import onnxruntime

OPSETS = (7, 9, 10, 11, 12, 13, 14, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25)
PACK_SIZE = 25
# Relative to the largest element or to 1, whichever is more: operands are of order 1, and sums cancel.
_TOLERANCES = {"float16": 4e-3, "float32": 2e-5, "float64": 2e-5}


def for_seeds(count):
    """Runs a test on `count` seeds in the quick profile, and on proportionally more in the long one."""
    scaled = settings(max_examples=count * settings().max_examples // 100)
    return lambda test: scaled(given(seed=st.integers(0, 2**32 - 1))(test))


def draw_pack(makers, rng, tally, size, opsets):
    """Cases of one opset, each with its expected outputs."""
    opset, cases, refused = int(rng.choice(opsets)), [], 0
    while len(cases) < size:
        case = Case(rng, opset, f"c{len(cases)}_")
        try:
            case.pick(*makers)(case)
        except Excluded:
            continue
        try:
            case.expected = onnxruntime(packed([case]), feeds([case]))
        except Exception:  # its errors share no base class
            refused += 1
            assert refused < 10 * size, f"ONNX Runtime refuses nearly every case, such as:\n{case}"
        else:
            cases.append(case)
    tally["model cases skipped, as ONNX Runtime refuses them"] += refused
    return cases


def verify(check, makers, seed, tally, size=PACK_SIZE, opsets=OPSETS):
    """Gives `check` a pack of cases from `makers`. A failure shows the guilty one as ONNX text."""
    salt = zlib.crc32(" ".join(f.__name__ for f in (check, *makers)).encode())  # tests share their seeds
    cases = draw_pack(makers, np.random.default_rng([seed, salt]), tally, size, opsets)
    try:
        check(cases)
    except Exception:
        for case in cases:
            try:
                check([case])
            except Exception as error:
                raise AssertionError(f"{error}\n\nin this case:\n{case}") from error
        raise
    finally:
        jax.clear_caches()
    tally["model cases compared"] += len(cases)


def assert_same(got, want):
    """Lists of arrays. Types may differ only as they do with x64 off."""
    for a, b in zip(map(np.asarray, got), map(np.asarray, want), strict=True):
        assert a.shape == b.shape, f"the shape is {a.shape}, not {b.shape}"
        assert a.dtype in (b.dtype, jax.dtypes.canonicalize_dtype(b.dtype)), f"{a.dtype} is not {b.dtype}"
        if a.dtype.kind == "f":
            scale = float(np.abs(b[np.isfinite(b)]).max(initial=1))
            tolerance = _TOLERANCES[a.dtype.name] * scale
            np.testing.assert_allclose(a.astype(float), b.astype(float), rtol=0, atol=tolerance)
        else:
            np.testing.assert_array_equal(a, b)
