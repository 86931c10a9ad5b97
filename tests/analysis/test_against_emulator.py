"""A few hundred seeded random programs. scripts/fuzz runs 100,000."""

from collections import Counter

import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from tests.fuzz import programs
from tests.fuzz.campaign import FAULTS, examine, on_a_pair

CASES = 150


def search(pair, random_seed):
    total = Counter()

    @seed(random_seed)
    @settings(max_examples=CASES, deadline=None, database=None, suppress_health_check=list(HealthCheck))
    @given(st.randoms(use_true_random=False))
    def holds(random):
        program = programs.generate(random)
        tally = examine(pair, program, thorough=True)
        assert not [fault for fault in FAULTS if tally[fault]], programs.source_of(program)
        total.update(tally)

    holds()
    return total


@pytest.fixture(scope="module")
def total():
    return on_a_pair(search, 1) + on_a_pair(search, 2, flags={"PT_HPU_ENABLE_SFG": "1"})


def test_verdicts_are_safe_and_launches_are_predicted_where_blind_removal_fails(total):
    assert total["right with all breaks"] > 1.7 * CASES
    assert total["blind removal fails"] > 10
    assert total["launches after"] < total["launches before"]


def test_nearly_every_break_that_can_go_is_removed(total):
    assert total["of those, removed"] >= 0.95 * total["breaks that can go"] > CASES
