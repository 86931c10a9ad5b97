import math
import random

import pytest

from hpu_tp.plans.search import NoPlanError, Search

SITES = [f"model.py:7#{number}" for number in range(1, 126)]


def search(fails, sites=SITES, repeats=20, earlier=()):
    """`fails(relaxed)` stands for one run. Gives what was found, and the runs that it took."""
    made = []

    def run(relaxed, times, note):
        for _ in range(times):
            made.append((relaxed, failure := "it broke" if fails(relaxed) else None))
            note(failure)
            if failure:
                return

    searching = Search(sites, run, repeats)
    for relaxed, failure in earlier:
        searching.remember(relaxed, failure)
    return searching.finish(), made


def test_a_sound_workload_takes_only_the_repeats():
    found, made = search(lambda relaxed: False)
    assert (found.pinned, found.clean_runs, len(made)) == ({}, 20, 20)


@pytest.mark.parametrize("count", [1, 2, 125, 1000])
@pytest.mark.parametrize("where", [0, 0.37, 0.999])
def test_a_steady_fault_takes_a_logarithmic_number_of_runs(count, where):
    sites = [str(number) for number in range(count)]
    faulty = sites[int(where * count)]
    found, made = search(lambda relaxed: faulty in relaxed, sites, repeats=1)
    assert found.pinned == {faulty: "it broke"}
    assert len(made) <= math.log2(count) + 8


def test_a_fault_that_takes_two_sites_costs_one_pin():
    found, _ = search(lambda relaxed: {SITES[20], SITES[90]} <= relaxed)
    assert list(found.pinned) == [SITES[90]]


def test_every_site_may_be_faulty():
    assert list(search(bool, SITES[:9])[0].pinned) == SITES[:9]


@pytest.mark.parametrize("seed", range(12))
def test_intermittent_faults_are_found_beside_a_steady_one(seed):
    draw = random.Random(seed)
    steady, *flaky = draw.sample(SITES, 3)
    found, _ = search(lambda relaxed: steady in relaxed or any(draw.random() < 0.2 for s in flaky if s in relaxed))
    assert found.pinned.keys() == {steady, *flaky}


def test_a_search_resumes_from_any_point_without_repeating_its_work():
    def fails(relaxed):
        return bool({SITES[3], SITES[70]} & relaxed)

    whole, made = search(fails)
    for cut in range(len(made) + 1):
        found, rest = search(fails, earlier=made[:cut])
        assert found.pinned == whole.pinned
        assert cut + len(rest) <= len(made)


def test_no_site_is_blamed_for_a_workload_that_always_fails():
    with pytest.raises(NoPlanError, match=r"every break kept.*it broke"):
        search(lambda relaxed: True)


def test_a_failure_that_never_comes_back_gives_no_plan():
    outcomes = iter([True])
    with pytest.raises(NoPlanError, match="did not come back"):
        search(lambda relaxed: next(outcomes, False))
