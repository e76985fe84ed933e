"""How far each element of a result may be from the expected one."""

import numpy as np


def allowed_errors(want, tolerance, least_largest=0):
    """`tolerance` times each element's own magnitude and a floor, but never times more than the largest.

    The floor is there because a sum that cancels keeps the rounding errors of its terms. They are unknown
    here, so they are taken to be of order 1, as the tests draw them, or of a typical element's size.
    With `least_largest`, even a result that has cancelled throughout is taken to have terms of that size.
    """
    sizes = np.abs(np.where(np.isfinite(want), want, 0))
    largest = max(sizes.max(initial=1e-30), least_largest)
    floor = max(min(largest / 4, 1), _typical(sizes))
    return tolerance * np.minimum(sizes + floor, largest)


def _typical(sizes):
    """The median, unless many elements are far below it. So large ones loosen nothing for small ones."""
    if not sizes.any():
        return 0
    return min(
        np.quantile(sizes, 0.5, method="lower"), 2 * np.quantile(sizes[sizes > 0], 0.25, method="lower")
    )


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
