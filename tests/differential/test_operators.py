"""Single operators, over opsets, attributes, types and shapes."""

import pytest

from tests.differential import elementwise, indexing, products, properties, quotients, reductions, windows
from tests.differential.case import exclude
from tests.differential.packs import OPSETS, verify

FAMILIES = (
    elementwise.FAMILIES
    | windows.FAMILIES
    | indexing.FAMILIES
    | reductions.FAMILIES
    | products.FAMILIES
    | quotients.FAMILIES
)
MAKERS = tuple(dict.fromkeys(make for family in FAMILIES.values() for make in family))
ARITHMETIC = tuple(
    make
    for name in ("elementwise", "convolutions", "pools", "products", *reductions.FAMILIES)
    for make in FAMILIES[name]
)

pytestmark = pytest.mark.filterwarnings("ignore:the model is float64")


@pytest.mark.as_users(9)
@pytest.mark.parametrize("family", FAMILIES)
def test_operators_match_the_oracle(family, tally, seed):
    verify(properties.directly, FAMILIES[family], seed, tally, packs=2)


@pytest.mark.parametrize("check", properties.OTHER_WAYS)
def test_operators_match_the_oracle_however_they_are_run(check, tally, seed):
    verify(check, MAKERS, seed, tally)


@pytest.mark.as_users
@pytest.mark.parametrize("check", [properties.directly, properties.all_constant, properties.none_constant])
def test_casts_to_narrow_floats_match_the_oracle(check, tally, seed):
    """Fast compilation gets some of these wrong."""
    verify(check, [elementwise.narrow_float_cast], seed, tally, 4, [n for n in OPSETS if n >= 13])


def float16_operator(c):
    c.dtypes = ("float16",)
    c.pick(*ARITHMETIC)(c)
    exclude(all(x.dtype != "float16" for x in (c.inputs | c.constants).values()), "no operand is float16")


@pytest.mark.parametrize("check", [properties.directly, properties.as_on_a_gpu, properties.all_constant])
def test_float16_operators_match_the_oracle_on_large_activations(check, tally, seed):
    verify(check, [float16_operator], seed, tally, 20)
