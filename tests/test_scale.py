"""Counts, never times."""

import pytest

from benchmarks.scale import one_step, store_traffic


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_ranks_work_does_not_grow_with_the_job(deterministic):
    few, many = one_step(8, deterministic), one_step(256, deterministic)
    assert many["collectives"] == few["collectives"]
    assert (few["votes sent"], many["votes sent"]) == (4 * 3, 4 * 8)
    assert many["operations"] <= 1.03 * few["operations"]
    assert many["Python calls"] <= 1.05 * few["Python calls"]


def test_a_rank_asks_the_store_equally_often_in_any_job():
    assert store_traffic(64)["store requests"] == store_traffic(2)["store requests"]
