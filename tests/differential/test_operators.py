"""Single operators, over opsets, attributes, types and shapes."""

import pytest

from tests.differential import elementwise, indexing, products, properties, reductions, windows
from tests.differential.packs import OPSETS, verify

FAMILIES = (
    elementwise.FAMILIES | windows.FAMILIES | indexing.FAMILIES | reductions.FAMILIES | products.FAMILIES
)
MAKERS = tuple(dict.fromkeys(make for family in FAMILIES.values() for make in family))

pytestmark = pytest.mark.filterwarnings("ignore:the model is float64")


@pytest.fixture
def mostly_fast_compilation(request, seed):
    """In every tenth round, but not in the default one, XLA compiles as it does for users."""
    if seed % 10 != 9:
        request.getfixturevalue("fast_compilation")


@pytest.mark.usefixtures("mostly_fast_compilation")
@pytest.mark.parametrize("family", FAMILIES)
def test_operators_match_the_oracle(family, tally, seed):
    verify(properties.directly, FAMILIES[family], seed, tally, packs=2)


@pytest.mark.usefixtures("fast_compilation")
@pytest.mark.parametrize("check", properties.OTHER_WAYS)
def test_operators_match_the_oracle_however_they_are_run(check, tally, seed):
    verify(check, MAKERS, seed, tally)


@pytest.mark.parametrize("check", [properties.directly, properties.all_constant, properties.none_constant])
def test_casts_to_narrow_floats_match_the_oracle(check, tally, seed):
    """Fast compilation gets some of these wrong."""
    verify(check, [elementwise.narrow_float_cast], seed, tally, 4, [n for n in OPSETS if n >= 13])
