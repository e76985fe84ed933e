"""Graphs of many operators, which XLA compiles as it does for users."""

import pytest

from tests.differential import graphs, properties
from tests.differential.packs import for_seeds, verify


@for_seeds(2)
def test_random_graphs_match_the_oracle(tally, seed):
    verify(properties.matches_the_oracle, [graphs.random_graph], seed, tally, 12, graphs.OPSETS)


@pytest.mark.usefixtures("fast_compilation")
@pytest.mark.parametrize("check", properties.EQUIVALENCES)
@for_seeds(1)
def test_two_ways_to_run_a_graph_agree(check, tally, seed):
    verify(check, [graphs.random_graph], seed, tally, 5, graphs.OPSETS)


@pytest.mark.parametrize("make", graphs.WIDE)
@for_seeds(1)
def test_layers_wide_enough_for_each_strategy_match_the_oracle(make, tally, seed):
    verify(properties.matches_the_oracle, [make], seed, tally, 1, graphs.OPSETS)
