"""Counts, never times."""

import sys

import pytest

from benchmarks.counts import STEP, copies_held, count
from benchmarks.scale import Meter, one_step, store_traffic
from benchmarks.small_step import in_turns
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


def counts_between_marks(layers, micro_batches):
    """Our Python calls in a step, and its launches beyond a plain step's."""
    calls, launches, ours = [0], [], str(REPOSITORY / "common")

    def count(frame, event, _):
        calls[-1] += event == "call" and frame.f_code.co_filename.startswith(ours)

    def note_calls(name):
        if name == "plain":
            calls.append(0)
            sys.setprofile(count if len(calls) < 8 else None)

    def note_launches(name):
        if name in ("plain", "ours"):
            launches.append(meter.counts["operations"])

    in_turns(layers, micro_batches, 8, note_calls, device="cpu")
    with Meter() as meter:
        in_turns(layers, micro_batches, 6, note_launches, device="cpu")
    first, second, third = launches[-3:]
    # The clock adds calls to some steps, for the status file.
    return min(calls[4:7]), (second - first) - (third - second)


@pytest.mark.parametrize(("micro_batches", "calls", "launches"), [(1, 520, 16), (4, 830, 38)])
def test_the_hosts_work_does_not_creep_back_or_grow_with_the_model(micro_batches, calls, launches):
    """Lower these when you can."""
    small, large = (counts_between_marks(layers, micro_batches) for layers in (1, 6))
    assert small == large
    assert 0 < small[0] <= calls and 0 < small[1] <= launches
