"""Counts, never times."""

import sys
from collections import Counter

import pytest

from benchmarks.counts import STEP, copies_held, count
from benchmarks.scale import Meter, one_step, store_traffic
from benchmarks.small_step import own_loop
from benchmarks.speed.cases import Case
from tests.support.processes import REPOSITORY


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
@pytest.mark.parametrize(("deterministic", "most"), [(False, 4.2), (True, 7.2)])
def test_a_rank_holds_few_copies_of_the_parameters(deterministic, most):
    assert 4 < copies_held(deterministic, rank=1) < most


@pytest.mark.slow
def test_a_step_is_counted_with_its_phases():
    counts = count(Case("biggan", "smoke"))
    step = counts.pop(STEP)
    assert [phase["host waits"] for phase in counts.values()] == [1, 1]
    for column in ("launches", "GB moved"):
        assert 0 < sum(phase[column] for phase in counts.values()) < step[column]


def our_calls_in(step):
    calls, ours = Counter(), str(REPOSITORY / "common")
    sys.setprofile(
        lambda f, event, _: calls.update([event] * f.f_code.co_filename.startswith(ours))
    )
    step()
    sys.setprofile(None)
    return calls["call"]


def launches_in(step):
    with Meter() as meter:
        step()
    return meter.counts["operations"]


@pytest.mark.parametrize(("micro_batches", "calls", "launches"), [(1, 530, 16), (4, 840, 38)])
def test_the_hosts_work_does_not_creep_back_or_grow_with_the_model(micro_batches, calls, launches):
    """Lower these when you can. Launches are those beyond a plain loop's."""
    found = []
    for layers in (1, 6):
        with own_loop(layers, micro_batches, device="cpu") as (ours, plain):
            for _ in range(4):
                ours(), plain()
            # The clock adds calls to some steps, for the status file.
            fewest = min(our_calls_in(ours) for _ in range(3))
            found.append((fewest, launches_in(ours) - launches_in(plain)))
    assert found[0] == found[1]
    assert found[0][0] <= calls and found[0][1] <= launches
