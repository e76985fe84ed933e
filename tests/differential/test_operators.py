"""Single operators, over opsets, attributes, types and shapes."""

import pytest

from tests.differential import elementwise, indexing, products, properties, reductions, windows
from tests.differential.packs import for_seeds, verify

FAMILIES = (
    elementwise.FAMILIES | windows.FAMILIES | indexing.FAMILIES | reductions.FAMILIES | products.FAMILIES
)
MAKERS = tuple(dict.fromkeys(make for family in FAMILIES.values() for make in family))

pytestmark = [
    pytest.mark.usefixtures("fast_compilation"),
    pytest.mark.filterwarnings("ignore:the model is float64"),
]


@pytest.mark.parametrize("family", FAMILIES)
@for_seeds(2)
def test_operators_match_the_oracle(family, tally, seed):
    verify(properties.matches_the_oracle, FAMILIES[family], seed, tally)


@pytest.mark.parametrize("check", properties.EQUIVALENCES)
@for_seeds(1)
def test_two_ways_to_run_an_operator_agree(check, tally, seed):
    verify(check, MAKERS, seed, tally)
