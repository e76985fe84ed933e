"""Single operators, over opsets, attributes, types and shapes."""

import pytest

from tests.differential import elementwise, indexing, products, properties, reductions, windows
from tests.differential.packs import verify

FAMILIES = (
    elementwise.FAMILIES | windows.FAMILIES | indexing.FAMILIES | reductions.FAMILIES | products.FAMILIES
)
MAKERS = tuple(dict.fromkeys(make for family in FAMILIES.values() for make in family))

pytestmark = [
    pytest.mark.usefixtures("fast_compilation"),
    pytest.mark.filterwarnings("ignore:the model is float64"),
]


@pytest.mark.parametrize("family", FAMILIES)
def test_operators_match_the_oracle(family, tally, seed):
    verify(properties.directly, FAMILIES[family], seed, tally, packs=2)


@pytest.mark.parametrize("check", properties.OTHER_WAYS)
def test_operators_match_the_oracle_however_they_are_run(check, tally, seed):
    verify(check, MAKERS, seed, tally)
