"""Counts, never times."""

import pytest

from benchmarks.counts import STEP, copies_held, count
from benchmarks.scale import one_step, store_traffic
from benchmarks.speed.cases import Case


@pytest.mark.slow
@pytest.mark.parametrize("deterministic", [False, True])
def test_a_ranks_work_does_not_grow_with_the_job(deterministic):
    few, more, many = (one_step(ranks, deterministic) for ranks in (8, 32, 256))
    assert many["collectives"] == few["collectives"]
    assert (few["votes sent"], many["votes sent"]) == (4 * 3, 4 * 8)
    assert many["operations"] <= 1.03 * few["operations"]
    # Three more doublings against two. Growth in proportion to the ranks would make that 9 to 1.
    calls = [counts["Python calls"] for counts in (few, more, many)]
    assert calls[2] - calls[1] <= 2 * (calls[1] - calls[0])


def test_a_rank_asks_the_store_equally_often_in_any_job():
    assert store_traffic(64)["store requests"] == store_traffic(2)["store requests"]


@pytest.mark.slow
@pytest.mark.parametrize(("deterministic", "most"), [(False, 5.01), (True, 8)])
def test_a_rank_holds_few_copies_of_the_parameters(deterministic, most):
    assert 4 < copies_held(deterministic, rank=1) < most


@pytest.mark.slow
def test_a_step_is_counted_with_its_phases():
    counts = count(Case("biggan", "smoke"))
    step = counts.pop(STEP)
    assert [phase["host waits"] for phase in counts.values()] == [1, 1]
    for column in ("launches", "GB moved"):
        assert 0 < sum(phase[column] for phase in counts.values()) < step[column]
