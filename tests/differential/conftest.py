from collections import Counter

import pytest


@pytest.fixture
def tally(request):
    """Counts of cases, which are printed at the end of the run."""
    counts = Counter()
    yield counts
    request.node.user_properties.append(("tally", dict(counts)))
