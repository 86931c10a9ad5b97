"""A few hundred seeded random programs. scripts/fuzz runs 100,000."""

from collections import Counter

import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from tests.fuzz import programs
from tests.fuzz.campaign import FAULTS, examine, examine_seeds, on_a_pair

CASES = 100
RACING = {"PT_HPU_ENABLE_SFG": "1"}


def search(pair, random_seed):
    total = Counter()

    @seed(random_seed)
    @settings(max_examples=CASES, deadline=None, database=None, suppress_health_check=list(HealthCheck))
    @given(st.randoms(use_true_random=False))
    def holds(random):
        _, program = programs.generate(random)
        tally = examine(pair, program, thorough=False)
        assert not [fault for fault in FAULTS if tally[fault]], programs.source_of(program)
        total.update(tally)

    holds()
    return total


@pytest.mark.parametrize("flags", [{}, RACING])
def test_verdicts_are_safe_and_launches_are_predicted(flags):
    total = on_a_pair(search, len(flags), flags=flags)
    # Only right programs test the verdicts. 89% of evenly drawn ones are, and Hypothesis favours the extremes.
    assert total["right with all breaks"] > 0.7 * CASES
    assert total["launches after"] < total["launches before"]


def test_nearly_every_break_that_can_go_is_removed_and_blind_removal_fails():
    """Shares are taken over evenly drawn programs, since hypothesis favours the extremes."""
    total, failures = on_a_pair(examine_seeds, range(200), 1, False, flags=RACING)
    assert failures == []
    assert (total["of those, removed"], total["breaks that can go"]) == (316, 337)
    assert total["blind removal fails"] == 48


RARE = {
    "an alias made before the wait": [2495, 3423, 12119],
    "a copy back into permuted memory": [14041, 14715],
    "a hazard that the bridge's own break hides": [45696, 65718, 76571, 81544],
}


def test_rare_programs():
    total, failures = on_a_pair(
        examine_seeds, [seed for seeds in RARE.values() for seed in seeds], 1, False, flags=RACING
    )
    assert (total["right with all breaks"], failures) == (9, [])


def test_rare_faults_of_graphs_are_found():
    """Returned and rebound globals, skipped assignments and branches, and an argument that the wrapper overwrites."""
    total, failures = on_a_pair(examine_seeds, [97, 771, 868, 4724, 15591, 1016598, 2001193, 3008990], 1)
    assert (total["wrong as written"], failures) == (8, [])


@pytest.mark.parametrize(("number", "flags"), [(4024453, {}), (6079388, RACING)])
def test_advice_exposes_no_race_that_luck_hides(number, flags):
    """An isolated result is a view, for which the bridge breaks in new places."""
    total, failures = on_a_pair(examine_seeds, [number], 1, flags=flags)
    assert (total["right with all breaks"], failures) == (1, [])


def test_advice_holds_when_an_isolated_result_is_copied_back():
    """The copy is pending work, which lets a later collective with no break start before its operand's reader."""
    total, failures = on_a_pair(examine_seeds, [5009496], 1, flags=RACING)
    assert (total["right with all breaks"], failures) == (1, [])


def test_a_reader_that_never_runs_hides_no_overwritten_input():
    total, failures = on_a_pair(examine_seeds, [28871, 60837, 64473], 1, False)
    assert (total["right with all breaks"], failures) == (0, [])
