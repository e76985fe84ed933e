"""The comparison that the other tests rely on."""

import numpy as np
import pytest

from tests.models import assert_close, f32


@pytest.mark.parametrize(
    ("got", "want"),
    [
        ([1e6, 1.001, 2, 3], [1e6, 1, 2, 3]),
        ([1e6, 1e-3], [1e6, 0]),
        ([1e6, 1e6, 1e6, 1.001], [1e6, 1e6, 1e6, 1]),
        ([1e6, 0, 0, 0], [1e6, 0.1, 0.1, 0.1]),
        ([1e-9, 2.001e-9], [1e-9, 2e-9]),
        ([1e-20], [0]),
        ([np.nan, 1], [0, 1]),
        ([0, 1], [np.nan, 1]),
        ([np.inf, 1], [-np.inf, 1]),
        ([3e38, 1], [np.inf, 1]),
        ([np.inf, 1.001], [np.inf, 1]),
        ([[1, 2]], [1, 2]),
    ],
)
def test_an_error_in_any_element_is_caught(got, want):
    with pytest.raises(AssertionError):
        assert_close(f32(got), f32(want))


def test_rounding_errors_pass_even_where_a_sum_has_cancelled():
    assert_close(f32([1e6 + 1, 1 + 1e-6, 1e-7, np.nan, -np.inf]), f32([1e6, 1, 0, np.nan, -np.inf]))
