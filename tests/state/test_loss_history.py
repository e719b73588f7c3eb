import pytest

from common.state.loss_history import Level, Trend


def test_the_stored_means_move_at_their_own_rates():
    trend, level = Trend(first=1, level=1, calm_step=1), Level(mean=1, deviation=1, seen=100)
    trend.observe(2, 2)
    level.observe("loss", 2)
    assert (trend.level, level.mean) == pytest.approx((1.02, 1.05))
