"""How far each element of a result may be from the expected one."""

import numpy as np

# A sum that cancels keeps the rounding errors of its terms, so no element is held to less than the error
# of one this much smaller than an ordinary element.
_FLOOR = 1 / 4


def allowed_errors(want, tolerance, least_largest=0):
    """`tolerance` times each element's own magnitude and a floor, but never times more than the largest.

    The terms of a sum are unknown here. They are taken to be of order 1, as the tests draw them, unless all
    elements are smaller or three quarters are larger. So a few large elements loosen nothing for the rest.
    With `least_largest`, even a result that has cancelled throughout is taken to have terms of that size.
    """
    sizes = np.abs(np.where(np.isfinite(want), want, 0))
    largest = max(sizes.max(initial=1e-30), least_largest)
    ordinary = max(min(largest, 1), np.quantile(sizes, 0.25, method="lower") if sizes.size else 0)
    return tolerance * np.minimum(sizes + _FLOOR * ordinary, largest)


def assert_within(got, want, allowed):
    """Infinities and NaNs must be in the same places."""
    with np.errstate(invalid="ignore"):
        errors = np.abs(got - want)
    wrong = ~((errors <= allowed) | (got == want) | (np.isnan(got) & np.isnan(want)))
    if wrong.any():
        allowed = np.broadcast_to(allowed, want.shape)
        lines = [
            f"at {at}: {got[*at]:.9g} is not {want[*at]:.9g} ± {allowed[*at]:.2g}"
            for at in np.argwhere(wrong)[:5].tolist()
        ]
        raise AssertionError("\n".join([f"{wrong.sum()} of {want.size} elements differ", *lines]))
